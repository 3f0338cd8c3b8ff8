"""Image files, as the 8-bit RGB that a model's processor takes."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lean_trainer._recipes.errors import BadArgument
from lean_trainer._recipes.pixel_ranges import DEEP_MODES, Extent, Range, find_ranges, to_8_bits
from lean_trainer._recipes.pretrained import extra

#: Pillow can open some of its formats only with other programs, and they are no photographs.
_NO_IMAGES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib", ".wmf", ".emf"}
_NEEDS_PLUGIN = {".heic", ".heif", ".jxl", ".avif", ".svg", ".exr", ".hdr", ".dcm", ".nii", ".npy"}
_CAMERA_RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"}
#: These are known by their first bytes, whatever the file is called.
_USUAL_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP")
_FILES_A_TASK, _SAMPLE_FORMAT, _BITS_PER_SAMPLE, _SIGNED = 64, 339, 258, 2


def pillow() -> Any:
    return extra("PIL.Image", "images")


def images_among(files: Sequence[Path], *, strict: bool = True) -> list[Path]:
    """If `strict`, an image that Pillow cannot read is an error, unless a copy that it can read has the same stem."""
    suffixes = _suffixes(len(pillow().registered_extensions()))
    foreign = (_NEEDS_PLUGIN | _CAMERA_RAW) - suffixes
    others = {path for path in files if path.suffix.lower() in foreign}
    images = [path for path in files if path.suffix.lower() in suffixes or (path not in others and _is_image(path))]
    copies = {path.with_suffix("") for path in images} if others else set()
    if strict and (lost := sorted(path for path in others if path.with_suffix("") not in copies)):
        raise BadArgument(f"Pillow cannot read {lost[0]}. Convert such files to JPEG or PNG, or remove them.")
    return images


@functools.cache
def _suffixes(count: int) -> set[str]:
    """The `count` of all that are registered changes when a plugin is loaded."""
    return {suffix for suffix, kind in pillow().registered_extensions().items() if kind in pillow().OPEN} - _NO_IMAGES


def _is_image(path: Path) -> bool:
    try:
        pillow().open(path, formats=[kind for kind in _USUAL_FORMATS if kind in pillow().OPEN]).close()
    except (OSError, SyntaxError, ValueError, pillow().DecompressionBombError):
        return False
    return True


def check_images(paths: Sequence[Path]) -> dict[str, Range]:
    """Decodes each, so that a broken one does not stop the run hours later. Gives the range of each deep mode."""
    tasks = [paths[start : start + _FILES_A_TASK] for start in range(0, len(paths), _FILES_A_TASK)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda task: list(filter(None, map(_checked, task))), tasks)
        return find_ranges([extent for extents in found for extent in extents])


def _checked(path: Path) -> Extent | None:
    with _opened(path) as image:
        if _is_stack(image):
            raise ValueError(f"it is a stack of {image.n_frames} images, and each needs a file of its own")
        is_deep_colour = image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile)
        is_deep_colour &= image.format in ("TIFF", "PNG")
        image.draft(None, (1, 1))  # A JPEG is still read to its end, at an eighth of its size.
        if image.mode in DEEP_MODES:
            values = _values(image)
            return Extent(path, DEEP_MODES[image.mode], float(values.min()), float(values.max()))
        seen = _as_seen(image, {})
        return Extent(path, "colour", 0, float(np.asarray(seen).max())) if is_deep_colour else None


def _is_stack(image: Any) -> bool:
    """A smaller second page is only a preview."""
    if image.format != "TIFF" or not image.is_animated:
        return False
    size = image.size
    image.seek(1)
    second = image.size
    image.seek(0)
    return bool(second == size)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # Given a path, Pillow maps the file, which scrambles an uncompressed TIFF that is stored on its side.
        with path.open("rb") as file, pillow().open(file) as image:
            yield image
    except pillow().UnidentifiedImageError:
        problem = f"{path} cannot be read as an image: it is none, or Pillow lacks its format or its type of pixel"
        raise BadArgument(f"{problem}. Convert it to JPEG or PNG, or remove it.") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, pillow().DecompressionBombError) as error:
        raise BadArgument(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None


def _upright(image: Any) -> Any:
    return extra("PIL.ImageOps", "images").exif_transpose(image)


def _values(image: Any) -> np.ndarray:
    """Pillow hands a TIFF's unsigned 32 bits over as signed ones."""
    tags, values = getattr(image, "tag_v2", {}), np.asarray(_upright(image))
    is_unsigned = tags.get(_BITS_PER_SAMPLE) == (32,) and _SIGNED not in tags.get(_SAMPLE_FORMAT, ())
    return values.view(np.uint32) if image.mode == "I" and is_unsigned else values


def _as_seen(image: Any, ranges: Mapping[str, Range]) -> Any:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    if image.mode in DEEP_MODES:  # `convert` would clip it.
        return pillow().fromarray(to_8_bits(_values(image), ranges[DEEP_MODES[image.mode]])).convert("RGB")
    image = _upright(image)
    if image.has_transparency_data:
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass
class ImageBatches:
    processor: Any
    ranges: Mapping[str, Range]
    transform: Callable[[Any], Any] | None = None

    def __call__(self, samples: Sequence[tuple[Path, int]]) -> dict[str, Any]:
        images = [self._read(path) for path, _ in samples]
        images = images if self.transform is None else list(map(self.transform, images))
        return {**self.processor(images, return_tensors="pt"), "labels": torch.tensor([label for _, label in samples])}

    def _read(self, path: Path) -> Any:
        with _opened(path) as image:
            return _as_seen(image, self.ranges)
