"""A folder of images with a subfolder for each class."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lean_trainer._recipes.errors import BadArgument
from lean_trainer._recipes.files import missing
from lean_trainer._recipes.pretrained import extra

_VALIDATION = ("validation", "val", "valid")
_LAYOUT = "Put each class's images in a subfolder with its name, such as cats/ and dogs/."
#: Pillow can open some of its formats only with other programs, and they are no photographs.
_NO_IMAGES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib", ".wmf", ".emf"}
_NEEDS_PLUGIN = {".heic", ".heif", ".jxl"}


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__", "@eaDir"))


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BadArgument(f"{folder} is a file. {_LAYOUT}" if folder.exists() else missing(folder, "folder"))
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))


def splits_of(folder: Path) -> tuple[Path, Path | None]:
    """The folder itself, or its `train` and `validation`."""
    inner = {path.name.lower(): path for path in _subfolders(folder)}
    if "train" in inner and _subfolders(inner["train"]):  # Otherwise it is a class, beside "car" perhaps.
        return inner["train"], next((inner[name] for name in _VALIDATION if name in inner), None)
    return folder, None


def list_images(folder: Path) -> list[tuple[Path, str]]:
    """Opens each file's header, so that a wrong one does not stop the run hours later."""
    pillow = extra("PIL.Image", "images")
    suffixes = {suffix for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN} - _NO_IMAGES
    samples = []
    for subfolder in _subfolders(folder):
        found = []
        for place, folders, names in os.walk(subfolder):
            folders[:] = [name for name in folders if not _is_hidden(name)]
            found += [Path(place, name) for name in names if not name.startswith(".")]
        if foreign := [path for path in found if path.suffix.lower() in _NEEDS_PLUGIN - suffixes]:
            raise BadArgument(f"Pillow cannot read {foreign[0]}. Convert such files to JPEG or PNG.")
        images = sorted(path for path in found if path.suffix.lower() in suffixes)
        if not images:
            warnings.warn(f"{subfolder} has no images, so it is no class.", stacklevel=3)
        for path in images:
            _opened(path, lambda image: None)
        samples += [(path, subfolder.name) for path in images]
    if not samples:
        raise BadArgument(f"{folder} has no subfolder with images. {_LAYOUT}")
    return samples


def _opened(path: Path, use: Callable[[Any], Any]) -> Any:
    pillow = extra("PIL.Image", "images")
    try:
        with pillow.open(path) as image:
            return use(image)
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise BadArgument(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None


def _as_seen(image: Any) -> Any:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    pillow, image = extra("PIL.Image", "images"), extra("PIL.ImageOps", "images").exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass
class ImageBatches:
    processor: Any
    transform: Callable[[Any], Any] | None = None

    def __call__(self, samples: Sequence[tuple[Path, int]]) -> dict[str, Any]:
        images = [_opened(path, _as_seen) for path, _ in samples]
        images = images if self.transform is None else list(map(self.transform, images))
        return {**self.processor(images, return_tensors="pt"), "labels": torch.tensor([label for _, label in samples])}
