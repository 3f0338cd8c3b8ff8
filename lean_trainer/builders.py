"""The models and data that the shipped recipes name in `_target_`. They work from Python too.

A data builder that has more to give than one loader returns a mapping: `train`, `validation` if there is any, the
`processor` that belongs with the trained model, and a classifier's `classes`. Its `validation` argument is the
fraction to hold out, or the path of other data. `keep_labels` names the labels that are classes although they look like
something else, such as a missing value, or is True for all.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from lean_trainer._recipes import batches as _batches
from lean_trainer._recipes import byte_model as _bytes
from lean_trainer._recipes import classifiers as _classifiers
from lean_trainer._recipes import image_folders as _folders
from lean_trainer._recipes import images as _images
from lean_trainer._recipes import labels as _labels
from lean_trainer._recipes import pretrained as _pretrained
from lean_trainer._recipes import texts as _texts
from lean_trainer._recipes.errors import BadArgument as _BadArgument
from lean_trainer._recipes.files import read_data as _read_data

__all__ = [
    "byte_data",
    "byte_lm",
    "causal_lm",
    "image_classifier",
    "image_data",
    "table_data",
    "text_classifier",
    "text_data",
]

_Path = str | os.PathLike[str]
_Validation = float | _Path | None
_Labels = bool | str | Sequence[str]
_Options = Mapping[str, Any] | None
_HEAD_WIDTH, _USUAL_LENGTH = 32, 512


def byte_lm(*, width: int = 64, depth: int = 4, length: int = 96) -> nn.Module:
    """A small transformer that predicts the next byte of up to `length`."""
    _at_least(1, depth=depth, length=length)
    if width < 1 or width % _HEAD_WIDTH:
        raise _BadArgument(f"The width {width} is no multiple of {_HEAD_WIDTH}. Write one such as 64.", "width")
    return _bytes.ByteModel(width, depth, length)


def byte_data(
    path: _Path | None = None, *, length: int = 96, batch_size: int = 32, encoding: str | None = None
) -> DataLoader[Any]:
    """Shuffled runs of a text file's bytes in UTF-8, or of the source of Python's standard library."""
    _at_least(1, length=length, batch_size=batch_size)
    with _about("path"):
        text = _bytes.library_text() if path is None else _bytes.as_tensor(_read_data(_path(path), encoding).encode())
    if len(text) <= length:
        raise _BadArgument(f"The text has only {len(text)} bytes. Name a longer one, or lower the length.", "length")
    return DataLoader(_bytes.ByteWindows(text, length), batch_size, shuffle=True)


def causal_lm(name: str, *, options: _Options = None) -> nn.Module:
    """A causal language model from the Hugging Face Hub or a folder. `options` go to `from_pretrained`."""
    return _pretrained.load("AutoModelForCausalLM", name, "name", "text", **options or {})


def text_data(
    path: _Path,
    tokenizer: str,
    *,
    field: str | Sequence[str] = "text",
    length: int | None = None,
    batch_size: int = 8,
    validation: _Validation = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """A text file, or the `field` of each record in JSON Lines or CSV, packed into rows of `length` tokens."""
    _at_least(1, batch_size=batch_size)
    fields = [field] if isinstance(field, str) else field
    documents, held = _read(path, validation, lambda file: _texts.read_documents(file, fields, encoding))
    processor = _pretrained.load_tokenizer(tokenizer)
    length, tokens = _length(length, processor), _batches.tokens_of(documents, processor)
    if len(tokens) < 2:
        raise _BadArgument(f"{path} has fewer than two tokens. Check the text and the tokenizer.", "path")
    if isinstance(validation, int | float | None):
        # The end, since rows from the middle have their context in training.
        cut = max(2, len(tokens) - _batches.share(len(tokens), validation))
        tokens, others = tokens[:cut], tokens[cut:]
    else:
        others = _batches.tokens_of(held, processor)
    parts = _batches.Windows(tokens, length), _batches.Windows(others, length)
    return _batches.loaders(*parts, batch_size, None) | {"processor": processor}


def text_classifier(
    name: str, classes: Sequence[str] | int | None = None, *, head: _classifiers.Head = "auto", options: _Options = None
) -> nn.Module:
    """A pretrained text model with a head for `classes`. Without them it loads one that has been saved.

    The head is transformers' own, which its pipeline runs, or with `head="mean"` a linear one on the mean over tokens.
    """
    return _classifiers.text_classifier(name, classes, head, options or {})


def table_data(
    path: _Path,
    tokenizer: str,
    *,
    text_column: str = "text",
    label_column: str = "label",
    length: int | None = None,
    batch_size: int = 16,
    validation: _Validation = None,
    encoding: str | None = None,
    keep_labels: _Labels = False,
) -> dict[str, Any]:
    """Texts and their classes from CSV or JSON Lines. A text is cut after `length` tokens."""
    _at_least(1, batch_size=batch_size)
    kept = _labels.Kept.of(keep_labels)
    with _about("path"):
        samples = _texts.read_labelled(file := _path(path), text_column, label_column, encoding, kept)
        classes = _labels.classes_of(file, (label for _, label in samples), kept)
        train = _labels.numbered(file, samples, classes)
    with _about("validation"):
        if isinstance(validation, int | float | None):
            train, held = _batches.held_out(train, validation)
        else:
            samples = _texts.read_labelled(
                file := _path(validation), text_column, label_column, encoding, kept, classes
            )
            held = _labels.numbered(file, samples, classes)
    processor = _pretrained.load_tokenizer(tokenizer)
    if processor.pad_token is None:
        processor.pad_token = processor.eos_token
    collate = _batches.TextBatches(processor, _length(length, processor))
    return _batches.loaders(train, held, batch_size, collate) | {"processor": processor, "classes": classes}


def image_classifier(name: str, classes: Sequence[str] | int | None = None, *, options: _Options = None) -> nn.Module:
    """A pretrained image model of transformers, with a head for `classes`."""
    settings = _pretrained.head_for(classes) | dict(options or {})
    return _pretrained.load("AutoModelForImageClassification", name, "name", "images", **settings)


def image_data(
    path: _Path,
    processor: str,
    *,
    batch_size: int = 32,
    validation: _Validation = None,
    transform: Callable[[Any], Any] | None = None,
    workers: int = 0,
    keep_labels: _Labels = False,
) -> dict[str, Any]:
    """A folder with a subfolder of images for each class, or with such a `train` and `validation`.

    `transform` changes each training image, as one of Pillow, before the model's own `processor` does.
    """
    _at_least(1, batch_size=batch_size)
    _at_least(0, workers=workers)
    _images.pillow()
    given = None if isinstance(validation, int | float | None) else _path(validation)
    with _about("path"):
        train, held, classes = _folders.read_folder(_path(path), given, _labels.Kept.of(keep_labels))
        ranges = _images.check_images([file for file, _ in (*train, *held)])
    if isinstance(validation, int | float | None) and not held:
        train, held = _batches.held_out(train, validation)
    prepare = _pretrained.load("AutoImageProcessor", processor, "processor", "images")
    collate, plain = _images.ImageBatches(prepare, ranges, transform), _images.ImageBatches(prepare, ranges)
    found = _batches.loaders(train, held, batch_size, collate, validation_collate=plain, workers=workers)
    return found | {"processor": prepare, "classes": classes}


def _path(path: _Path) -> Path:
    return Path(os.path.expanduser(path))


def _at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if count < least:
            raise _BadArgument(f"{name}={count} is too low. Write {least} or more.", name)


@contextlib.contextmanager
def _about(argument: str) -> Iterator[None]:
    try:
        yield
    except _BadArgument as error:
        error.argument = error.argument or argument
        raise


def _read(path: _Path, validation: _Validation, read: Callable[[Path], list[Any]]) -> tuple[list[Any], list[Any]]:
    with _about("path"):
        samples = read(_path(path))
    with _about("validation"):
        return samples, [] if isinstance(validation, int | float | None) else read(_path(validation))


def _length(length: int | None, tokenizer: Any) -> int:
    most = _pretrained.most_tokens(tokenizer)
    if length is None:
        return min(most, _USUAL_LENGTH)
    _at_least(2, length=length)
    if length > most:
        raise _BadArgument(f"The model takes {most} tokens, not {length}. Lower the length.", "length")
    return length
