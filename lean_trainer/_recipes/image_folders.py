"""Finds the splits, the classes and the files in a folder of images."""

import os
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from lean_trainer._recipes.errors import BadArgument, missing
from lean_trainer._recipes.images import images_among
from lean_trainer._recipes.labels import Kept, gist, in_order, numbers_of, unknown_class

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


def read_folder(folder: Path, validation: Path | None, kept: Kept) -> tuple[Samples, Samples, list[str]]:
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


def _find_splits(folder: Path, kept: Kept) -> tuple[Classes, Path | Classes | None, list[Path]]:
    """For training, for validation, and unused."""
    inner = _subfolders(folder)
    if splits := _splits_among(inner, kept):
        _note_loose(folder)
        train, validation, unused = _unwrapped(splits[0]), *splits[1:]
    else:
        # The other way round: cats/train, cats/test, dogs/train and so on.
        nested = {path.name: _subfolders(path) for path in inner}
        if any({"train"} < {_split_of(path, whole=True) for path in paths} - {None} for paths in nested.values()):
            _note_loose(folder)
            return _splits_in_classes(folder, nested)
        train, validation, unused = folder, None, []
    _refuse_splits([path for path in _subfolders(train) if path.name not in kept], kept)
    return _class_folders(train), validation, unused


def _class_folders(folder: Path) -> Classes:
    if not (classes := {path.name: path for path in _subfolders(folder)}):
        raise BadArgument(f"{folder} has no subfolder with images. {_LAYOUT}")
    _note_loose(folder)
    return classes


def _list_images(folders: Classes) -> dict[str, list[Path]]:
    found = {name: sorted(images_among(list(_files(folder)))) for name, folder in folders.items()}
    if not any(found.values()):
        raise BadArgument(f"{next(iter(folders.values())).parent} has no subfolder with images. {_LAYOUT}")
    for name in (name for name, paths in found.items() if not paths):
        warnings.warn(f"{folders[name]} has no images, so it is passed over.", stacklevel=4)
    return {name: paths for name, paths in found.items() if paths}


def _numbered(folders: Classes, images: dict[str, list[Path]], classes: list[str]) -> Samples:
    samples = []
    for name, number in numbers_of(classes, images).items():
        if number is None:
            raise unknown_class(folders[name].parent, name, classes)
        samples += [(path, number) for path in images[name]]
    return samples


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
    folders, files = [each for each in entries if each.is_dir()], [each for each in entries if each.is_file()]
    return sorted(map(Path, folders)), sorted(map(Path, files))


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


def _has_images(folder: Path) -> bool:
    return any(images_among([path], strict=False) for path in _files(folder))


def _unwrapped(folder: Path, classes: Collection[str] = ()) -> Path:
    """An unpacked archive often has one more folder around everything."""
    inner = _subfolders(folder)
    if len(inner) != 1 or gist(inner[0].name) in map(gist, classes) or not _subfolders(inner[0]):
        return folder
    _note_loose(folder)
    return _unwrapped(inner[0], classes)


def _split_of(folder: Path, *, whole: bool = False) -> str | None:
    """Such as "train" for Training, train2017 or TrainSet, and unless it must be the `whole` name, for seg_train."""
    words = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()))
    find = re.fullmatch if whole else re.search
    patterns = {split: rf"\b(({_FILLER}) ?)*({names})( ?({_FILLER}))*\b" for split, names in _SPLITS.items()}
    return next((split for split, pattern in patterns.items() if find(pattern, words)), None)


def _splits_among(folders: list[Path], kept: Kept) -> tuple[Path, Path | None, list[Path]] | None:
    """For training, for validation and unused, or None if the folders are classes."""
    splits = {path: _split_of(path) for path in folders if path.name not in kept}
    # Without class folders, train/ is a class itself, beside car/ perhaps.
    train = [path for path, split in splits.items() if split == "train" and _subfolders(path)]
    held = [path for path, split in splits.items() if split in ("validation", "test")]
    if len(train) != 1:
        return None
    others = [path for path in folders if path not in train and path not in held and _has_images(path)]
    if others and not _split_of(train[0], whole=True):
        return None  # Such as bullet_train/ and test_tube/, among other classes.
    if others and not held:
        raise BadArgument(
            f"{train[0]} may be the training data, or a class beside {others[0].name}. If it is the training data, "
            f"set data.path to it. If it is a class, add {kept.setting(train[0].name)}."
        )
    validation = [path for path in held if splits[path] == "validation" and _subfolders(path)]
    chosen = min(validation, key=lambda path: not path.name.lower().startswith("val"), default=None)
    return train[0], chosen, [*(path for path in held if path != chosen), *others]


def _splits_in_classes(folder: Path, nested: dict[str, list[Path]]) -> tuple[Classes, Classes | None, list[Path]]:
    found: dict[str | None, Classes] = {split: {} for split in _SPLITS}
    for name, paths in nested.items():
        for path in [*paths, *images_among(_entries(folder / name)[1])]:
            split = _split_of(path, whole=True) if path.is_dir() else None
            if split is None or found[split].setdefault(name, path) != path:
                raise BadArgument(
                    f"The classes in {folder} are divided into splits, but {path} is not the one folder of a split. "
                    "Move it into the class's train, validation or test."
                )
    return found["train"], found["validation"] or None, list(found["test"].values())


def _refuse_splits(folders: list[Path], kept: Kept) -> None:
    """Folders that divide the data in some other way must not pass for its classes."""
    named = {split: path for path in folders if (split := _split_of(path, whole=True))}
    inner = {path: {gist(each.name) for each in _subfolders(path)} for path in folders}
    names = {gist(path.name) for path in folders}
    shared = set.intersection(*inner.values()) if len(folders) > 1 else set()
    if len(named) > 1:
        doubted, cause = list(named.values()), "their names are those of splits"
    elif doubted := [path for path in folders if len(inner[path] & names - {gist(path.name)}) > 1]:
        cause = "the other classes have subfolders there too"
    elif len(shared) > 1 and not any(images_among(_entries(path)[1]) for path in folders):
        doubted, cause = folders, f"each has the subfolders {' and '.join(sorted(shared)[:2])}"
    else:
        return
    setting = kept.setting(*(path.name for path in doubted)) if len(doubted) < 5 else "data.keep_labels=true"
    raise BadArgument(
        f"{' and '.join(map(str, doubted[:2]))} may be parts of the data and no classes: {cause}. Set data.path, and "
        f"data.validation, to folders that have a subfolder for each class. If these are classes, add {setting}."
    )


def _note_loose(folder: Path) -> None:
    if loose := images_among(_entries(folder)[1], strict=False):
        warnings.warn(f"{folder}: left out {len(loose)} images of no class, first {loose[0].name}.", stacklevel=3)
