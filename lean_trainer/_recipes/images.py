"""Finds the splits, the classes and the files in a folder of images, and reads each as 8-bit RGB."""

import functools
import math
import os
import re
import statistics
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lean_trainer._recipes.errors import BadArgument, missing
from lean_trainer._recipes.labels import KeptLabels, class_numbers, folded, in_order
from lean_trainer._recipes.pretrained import import_extra

#: Each class's name and folder.
Classes = dict[str, Path]
#: Each image's file and the number of its class.
Samples = list[tuple[Path, int]]
_LAYOUT = "Put each class's images in a subfolder with its name, such as cats/ and dogs/."
_SYSTEM = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_SPLITS = {
    "train": "train|training|trn",
    "validation": "validation|val|valid|validate|validating|dev|eval|evaluation",
    "test": "test|testing|tst|holdout|pred|predict|prediction|unlabell?ed",
}
_FILLER = "data|dataset|set|split|images?|imgs?"

#: Pillow can open some of its formats only with other programs, and they are no photographs.
_NO_IMAGES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib", ".wmf", ".emf"}
_NEEDS_PLUGIN = {".heic", ".heif", ".jxl", ".avif", ".svg", ".exr", ".hdr", ".dcm", ".nii", ".npy"}
_CAMERA_RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"}
#: These are known by their first bytes, whatever the file is called.
_USUAL_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP")
_FILES_A_TASK, _SAMPLE_FORMAT, _BITS_PER_SAMPLE, _SIGNED = 64, 339, 258, 2

#: The values of black and white.
Range = tuple[float, float]
#: Pillow's modes of more than 8 bits, and the type of their values.
_DEEP_MODES = {"F": "float", "I": "32-bit"} | dict.fromkeys(("I;16", "I;16L", "I;16B", "I;16N"), "16-bit")
_STANDARD = ((0, 1), (0, 255), (0, 65535))
#: Of the 256 grey levels, a typical image must keep this many.
_FEWEST_LEVELS = 16
_CONVERT = "Convert the images to 8 bits, with the values of your choice for black and white."


class _Extent(NamedTuple):
    """The lowest and highest value in an image of more than 8 bits."""

    path: Path
    kind: str
    low: float
    high: float


def read_folder(folder: Path, validation: Path | None, kept: KeptLabels) -> tuple[Samples, Samples, list[str]]:
    """The samples for training and for validation, and the classes. `validation` replaces the folder's own."""
    folders, beside, unused = _find_splits(_unwrapped(folder), kept)
    found = _list_images(folders)
    classes = in_order(folder, found, "Add a subfolder for another.")
    train, held = _numbered(folders, found, classes), []
    if source := validation or beside:
        try:
            folders = source if isinstance(source, dict) else _class_folders(_unwrapped(source, classes))
            held = _numbered(folders, _list_images(folders), classes)
        except BadArgument as error:
            error.argument = "validation" if validation else ""
            raise
    if unused := [path for path in unused if not (validation and path.samefile(validation))]:
        problem = f"{', '.join(map(str, unused[:3]))}: neither trained nor validated on"
        warnings.warn(f"{problem}. To validate on a folder, set data.validation to it.", stacklevel=3)
    return train, held, classes


def _find_splits(folder: Path, kept: KeptLabels) -> tuple[Classes, Path | Classes | None, list[Path]]:
    """The folders for training, those for validation, and the unused ones."""
    inner = _subfolders(folder)
    if splits := _splits_among(inner, kept):
        _warn_of_loose(folder)
        train, validation, unused = _unwrapped(splits[0]), *splits[1:]
    else:
        # The other way round: cats/train, cats/test, dogs/train and so on.
        nested = {path.name: _subfolders(path) for path in inner}
        if any({"train"} < {_split_of(path, whole=True) for path in paths} - {None} for paths in nested.values()):
            _warn_of_loose(folder)
            return _splits_in_classes(folder, nested)
        train, validation, unused = folder, None, []
    _refuse_splits([path for path in _subfolders(train) if path.name not in kept], kept)
    return _class_folders(train), validation, unused


def _class_folders(folder: Path) -> Classes:
    if not (classes := {path.name: path for path in _subfolders(folder)}):
        raise BadArgument(f"{folder} has no subfolder with images. {_LAYOUT}")
    _warn_of_loose(folder)
    return classes


def _list_images(folders: Classes) -> dict[str, list[Path]]:
    found = {name: sorted(_images_among(list(_files(folder)))) for name, folder in folders.items()}
    if not any(found.values()):
        raise BadArgument(f"{next(iter(folders.values())).parent} has no subfolder with images. {_LAYOUT}")
    for name in (name for name, paths in found.items() if not paths):
        warnings.warn(f"{folders[name]} has no images, so it is passed over.", stacklevel=4)
    return {name: paths for name, paths in found.items() if paths}


def _numbered(folders: Classes, images: dict[str, list[Path]], classes: list[str]) -> Samples:
    numbers = class_numbers(classes, images, lambda name: folders[name].parent)
    return [(path, numbers[name]) for name, paths in images.items() for path in paths]


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The subfolders and the files, through links, without those of the operating system."""
    if not folder.is_dir():
        raise BadArgument(f"{folder} is a file. {_LAYOUT}" if folder.exists() else missing(folder, "folder"))
    try:
        with os.scandir(folder) as listing:
            entries = [each for each in listing if not each.name.startswith(".") and each.name.lower() not in _SYSTEM]
    except OSError as error:
        raise BadArgument(f"Cannot read {folder}: {error.strerror}. Mend that, or remove the folder.") from None
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):
            raise BadArgument(f"{entry.path} links to {os.readlink(entry)}, which is not there. Mend or remove it.")
    return sorted(Path(e) for e in entries if e.is_dir()), sorted(Path(e) for e in entries if e.is_file())


def _subfolders(folder: Path) -> list[Path]:
    """A link to a folder above would bring in every other class."""
    above = {folder.resolve(), *folder.resolve().parents, *(path.resolve() for path in folder.parents)}
    return [path for path in _entries(folder)[0] if path.resolve() not in above]


def _files(folder: Path) -> Iterator[Path]:
    waiting, seen = [folder], set()
    while waiting:
        if (real := (folder := waiting.pop()).resolve()) not in seen:
            seen.add(real)
            yield from _entries(folder)[1]
            waiting += reversed(_subfolders(folder))


def _unwrapped(folder: Path, classes: Collection[str] = ()) -> Path:
    """An unpacked archive often has one more folder around everything."""
    inner = _subfolders(folder)
    if len(inner) != 1 or folded(inner[0].name) in map(folded, classes) or not _subfolders(inner[0]):
        return folder
    _warn_of_loose(folder)
    return _unwrapped(inner[0], classes)


def _split_of(folder: Path, *, whole: bool = False) -> str | None:
    """Such as "train" for Training, train2017 or TrainSet, and unless it must be the `whole` name, for seg_train."""
    words = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()))
    find = re.fullmatch if whole else re.search
    patterns = {split: rf"\b(({_FILLER}) ?)*({names})( ?({_FILLER}))*\b" for split, names in _SPLITS.items()}
    return next((split for split, pattern in patterns.items() if find(pattern, words)), None)


def _splits_among(folders: list[Path], kept: KeptLabels) -> tuple[Path, Path | None, list[Path]] | None:
    """The folder for training, the one for validation and the unused ones, or None if the folders are classes."""
    splits = {path: _split_of(path) for path in folders if path.name not in kept}
    # Without class folders, train/ is a class itself, beside car/ perhaps.
    train = [path for path, split in splits.items() if split == "train" and _subfolders(path)]
    held = [path for path, split in splits.items() if split in ("validation", "test")]
    if len(train) != 1:
        return None
    rest = [path for path in folders if path not in train and path not in held]
    others = [path for path in rest if any(_images_among([file], strict=False) for file in _files(path))]
    if others and not _split_of(train[0], whole=True):
        return None  # Such as bullet_train/ and test_tube/, among other classes.
    if others and not held:
        remedy = f"If it is the training data, set data.path to it. If it is a class, add {kept.setting(train[0].name)}"
        raise BadArgument(f"{train[0]} may be the training data, or a class beside {others[0].name}. {remedy}.")
    validation = [path for path in held if splits[path] == "validation" and _subfolders(path)]
    chosen = min(validation, key=lambda path: not path.name.lower().startswith("val"), default=None)
    return train[0], chosen, [*(path for path in held if path != chosen), *others]


def _splits_in_classes(folder: Path, nested: dict[str, list[Path]]) -> tuple[Classes, Classes | None, list[Path]]:
    found: dict[str | None, Classes] = {split: {} for split in _SPLITS}
    for name, paths in nested.items():
        for path in [*paths, *_images_among(_entries(folder / name)[1])]:
            split = _split_of(path, whole=True) if path.is_dir() else None
            if split is None or found[split].setdefault(name, path) != path:
                problem = f"{path} is not the one folder of a split. Move it into the class's train, validation or test"
                raise BadArgument(f"The classes in {folder} are divided into splits, but {problem}.")
    return found["train"], found["validation"] or None, list(found["test"].values())


def _refuse_splits(folders: list[Path], kept: KeptLabels) -> None:
    """Folders that divide the data in some other way must not pass for its classes."""
    named = {split: path for path in folders if (split := _split_of(path, whole=True))}
    inner = {path: {folded(each.name) for each in _subfolders(path)} for path in folders}
    names = {folded(path.name) for path in folders}
    shared = set.intersection(*inner.values()) if len(folders) > 1 else set()
    if len(named) > 1:
        suspects, cause = list(named.values()), "their names are those of splits"
    elif suspects := [path for path in folders if len(inner[path] & names - {folded(path.name)}) > 1]:
        cause = "the other classes have subfolders there too"
    elif len(shared) > 1 and not any(_images_among(_entries(path)[1]) for path in folders):
        suspects, cause = folders, f"each has the subfolders {' and '.join(sorted(shared)[:2])}"
    else:
        return
    setting = kept.setting(*(path.name for path in suspects)) if len(suspects) < 5 else "data.keep_labels=true"
    raise BadArgument(
        f"{' and '.join(map(str, suspects[:2]))} may be parts of the data and no classes: {cause}. Set data.path, and "
        f"data.validation, to folders that have a subfolder for each class. If these are classes, add {setting}."
    )


def _warn_of_loose(folder: Path) -> None:
    if loose := _images_among(_entries(folder)[1], strict=False):
        warnings.warn(f"{folder}: left out {len(loose)} images of no class, first {loose[0].name}.", stacklevel=3)


def pillow() -> Any:
    return import_extra("PIL.Image", "images")


def _images_among(files: Sequence[Path], *, strict: bool = True) -> list[Path]:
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
    """Decodes each, so that a broken one cannot stop the run hours later. Returns a range for each type of pixel."""
    tasks = [paths[start : start + _FILES_A_TASK] for start in range(0, len(paths), _FILES_A_TASK)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda task: list(filter(None, map(_checked, task))), tasks)
        extents = [extent for task in found for extent in task]
    kinds: dict[str, list[_Extent]] = {}
    for extent in extents:
        if not math.isfinite(extent.high - extent.low):
            raise BadArgument(f"{extent.path} has pixels that are NaN or infinite. Fill them, or remove the file.")
        kinds.setdefault(extent.kind, []).append(extent)
    # Of 16 bits in colour, Pillow gives only the upper 8.
    if (colour := kinds.pop("colour", None)) and max(each.high for each in colour) < 4 * _FEWEST_LEVELS:
        raise BadArgument(f"{colour[0].path} uses few of its 16 bits a colour, and would be nearly black. {_CONVERT}")
    return {kind: _range_of(each) for kind, each in kinds.items()}


def _checked(path: Path) -> _Extent | None:
    with _opened(path) as image:
        if _is_stack(image):
            raise ValueError(f"it is a stack of {image.n_frames} images, and each needs a file of its own")
        is_deep_colour = image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile)
        is_deep_colour &= image.format in ("TIFF", "PNG")
        image.draft(None, (1, 1))  # A JPEG is still read to its end, at an eighth of its size.
        if image.mode in _DEEP_MODES:
            values = _values(image)
            return _Extent(path, _DEEP_MODES[image.mode], float(values.min()), float(values.max()))
        seen = _as_rgb(image, {})
        return _Extent(path, "colour", 0, float(np.asarray(seen).max())) if is_deep_colour else None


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
    return import_extra("PIL.ImageOps", "images").exif_transpose(image)


def _values(image: Any) -> np.ndarray:
    """Pillow hands a TIFF's unsigned 32 bits over as signed ones."""
    tags, values = getattr(image, "tag_v2", {}), np.asarray(_upright(image))
    is_unsigned = tags.get(_BITS_PER_SAMPLE) == (32,) and _SIGNED not in tags.get(_SAMPLE_FORMAT, ())
    return values.view(np.uint32) if image.mode == "I" and is_unsigned else values


def _as_rgb(image: Any, ranges: Mapping[str, Range]) -> Any:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    if image.mode in _DEEP_MODES:  # `convert` would clip it.
        black, white = ranges[_DEEP_MODES[image.mode]]
        levels = (_values(image).astype(np.float64) - black) * (256 / (white - black))
        return pillow().fromarray(np.clip(levels, 0, 255).astype(np.uint8)).convert("RGB")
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
        images = []
        for path, _ in samples:
            with _opened(path) as image:
                images.append(_as_rgb(image, self.ranges))
        images = images if self.transform is None else list(map(self.transform, images))
        return {**self.processor(images, return_tensors="pt"), "labels": torch.tensor([label for _, label in samples])}


def _range_of(extents: list[_Extent]) -> Range:
    """The bits that are in use, or 0 to 1. If that leaves the images too little contrast, just their own values.

    Files seldom say: 12 bits are stored as 16, and floats have any unit. One range serves all the images of a type,
    since scaling each by itself would erase their differences in brightness.
    """
    lowest, highest = min(extents, key=lambda each: each.low), max(extents, key=lambda each: each.high)
    low, high, varied = lowest.low, highest.high, [each for each in extents if each.high > each.low]
    typical = statistics.median_low(each.high - each.low for each in varied) if varied else math.inf
    black, white = 0.0, 1.0 if lowest.kind == "float" and high <= 1 else 2.0 ** max(8, int(high).bit_length()) - 1
    if low < high and (low < 0 or 256 * typical < 2 * _FEWEST_LEVELS * white):
        black, white = low, high
    faintest = min(varied, key=lambda each: each.high - each.low, default=None)
    level = (white - black) / 256
    if faintest and (typical < _FEWEST_LEVELS * level or faintest.high - faintest.low < level):
        raise BadArgument(
            f"{faintest.path} has values from {faintest.low:g} to {faintest.high:g}, and would be nearly one grey "
            f"on a scale that holds {lowest.path}'s {low:g} and {highest.path}'s {high:g}. {_CONVERT}"
        )
    if (black, white) not in _STANDARD:
        images = f"{lowest.kind} images such as {highest.path}"
        remedy = "Scale images in the same way for the trained model."
        warnings.warn(f"{images} are read with {black:.10g} as black and {white:.10g} as white. {remedy}", stacklevel=3)
    return black, white
