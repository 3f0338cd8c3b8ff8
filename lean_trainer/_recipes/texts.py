"""Documents, and labelled texts, from a user's file."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import BadArgument, shown, suggestion
from lean_trainer._recipes.tables import CSV_SUFFIXES, JSON_SUFFIXES, read_data, read_rows

_NO_LABEL = ("", "nan", "null", "n/a", "#n/a")
#: Beyond these, labels that hardly repeat are more likely scores, or the rows' numbers.
_FEW_CLASSES = 10


def read_documents(path: Path, fields: Sequence[str], encoding: str | None = None) -> list[str]:
    """One for each record of a table, with its fields on a line each. Any other file is one document."""
    if path.suffix.lower() not in (*JSON_SUFFIXES, *CSV_SUFFIXES):
        return [read_data(path, encoding).lstrip("\n").rstrip()]
    rows = read_rows(path, [("field", field) for field in fields], encoding)
    texts = ["\n".join(filter(None, (_text(path, place, value) for value in values))) for place, values in rows]
    _note_empty(path, [place for (place, _), text in zip(rows, texts, strict=True) if not text.strip()], len(rows))
    return [text for text in texts if text.strip()]


def read_labelled(path: Path, text: str, label: str, encoding: str | None = None) -> list[tuple[str, str]]:
    rows = read_rows(path, [("text_column", text), ("label_column", label)], encoding)
    samples, empty = [], []
    for place, (words, mark) in rows:
        name = "" if isinstance(mark, list | dict) or mark is None else _tidy(str(mark))
        if not _text(path, place, words).strip():
            empty.append(place)
        elif name.lower() in _NO_LABEL:
            raise BadArgument(f"{path}, {place} has {shown(mark)} in {label!r}. Give it one label, or remove the row.")
        else:
            samples.append((_text(path, place, words), name))
    _note_empty(path, empty, len(rows))
    return samples


def _text(path: Path, place: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadArgument(f"{path}, {place} has {shown(value)} for a text. Name a field with a string in it.")
    # JSON can hold half of a character, which a tokenizer refuses.
    return "" if value is None else str(value).encode("utf-8", "replace").decode()


def _note_empty(path: Path, places: list[str], rows: int) -> None:
    if len(places) == rows:
        raise BadArgument(f"Every text in {path} is empty. Name the column or field that has them.")
    if places:
        warnings.warn(
            f"{path}: left out {len(places)} of {rows} rows that have no text, first {places[0]}.", stacklevel=3
        )


def _tidy(label: str) -> str:
    """A spreadsheet or a data frame may write the class 1 as 1.0."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _gist(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _in_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value, so that the class 10 is the eleventh."""
    return sorted(names, key=lambda n: (0, int(n), n) if re.fullmatch("-?[0-9]{1,18}", n) else (1, 0, n.casefold()))


def classes_of(path: Path, labels: Iterable[str]) -> list[str]:
    """Labels that differ only in case, width or a full stop are one class, under its commonest spelling."""
    spellings: dict[str, str] = {}
    counts = Counter(labels)
    if len(counts) > max(_FEW_CLASSES, counts.total() / 2):
        warnings.warn(
            f"{path} has {len(counts)} classes for {counts.total()} samples. Check that these are its labels: "
            f"{shown(list(counts))}",
            stacklevel=3,
        )
    for label, _ in counts.most_common():
        if (usual := spellings.setdefault(_gist(label), label)) != label:
            warnings.warn(f"{path}: the label {label!r} is taken to be {usual!r}.", stacklevel=3)
    if len(spellings) < 2:
        raise BadArgument(
            f"{path} has only the class {shown(*spellings.values())}. Add rows of another, or name another column."
        )
    return _in_order(spellings.values())


def numbered(path: Path, samples: Sequence[tuple[Any, str]], classes: Sequence[str]) -> list[tuple[Any, int]]:
    numbers = {_gist(name): index for index, name in enumerate(classes)}
    for _, label in samples:
        if _gist(label) not in numbers:
            problem = f"{path} has the class {shown(label)}, which the training data lack."
            raise BadArgument(f"{problem} {suggestion(label, classes)}")
    return [(sample, numbers[_gist(label)]) for sample, label in samples]
