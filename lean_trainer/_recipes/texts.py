"""Documents, and labelled texts, from a user's file."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lean_trainer._recipes.csv_rows import quote_remedy
from lean_trainer._recipes.errors import BadArgument, shown
from lean_trainer._recipes.files import read_data
from lean_trainer._recipes.label_checks import check_classes, check_last_document, check_last_row
from lean_trainer._recipes.labels import Kept, numbers_of, tidy, unknown_class
from lean_trainer._recipes.rows import Table
from lean_trainer._recipes.tables import CSV_SUFFIXES, JSON_SUFFIXES, read_table


def read_documents(path: Path, fields: Sequence[str], encoding: str | None = None) -> list[str]:
    """One for each record of a table, with its fields on a line each. Any other file is one document."""
    if path.suffix.lower() not in (*JSON_SUFFIXES, *CSV_SUFFIXES):
        return [read_data(path, encoding).lstrip("\n").rstrip()]
    if not fields:
        raise BadArgument("No field is named. Name the one that has the texts.", "field")
    table = read_table(path, [("field", field) for field in fields], encoding)
    _refuse_overlong(table, table.overlong)
    parts = [_texts(table, number) for number in range(len(fields))]
    texts = parts[0] if len(parts) == 1 else ["\n".join(filter(None, row)) for row in zip(*parts, strict=True)]
    if texts[-1]:
        check_last_document(table)
    _note_empty(table, texts)
    return list(filter(None, texts))


def read_labelled(
    path: Path,
    text: str,
    label: str,
    encoding: str | None = None,
    kept: Kept | None = None,
    classes: Sequence[str] | None = None,
) -> list[tuple[str, str]]:
    """With the `classes` of the training data, every label must be one of them."""
    table, kept = read_table(path, [("text_column", text), ("label_column", label)], encoding), kept or Kept()
    texts = _texts(table, 0)
    labels = _labels(table, texts, label)
    _refuse_overlong(table, _misread(table, labels))
    check_last_row(table, labels[-1], kept)
    if classes is None:
        check_classes(table, labels, kept)
    else:
        for name, number in numbers_of(classes, filter(None, labels)).items():
            if number is None:
                raise unknown_class(table.place(labels.index(name)), name, classes)
    _note_empty(table, texts)
    table.rows.clear()  # The samples take their memory.
    return list(zip(filter(None, texts), filter(None, labels), strict=True))


def _texts(table: Table, column: int) -> list[str]:
    """A blank one is empty."""
    if table.delimiter:
        return list(map(str.strip, table.column(column)))
    return [_json_text(table, row, value) for row, value in enumerate(table.column(column))]


def _json_text(table: Table, row: int, value: Any) -> str:
    if isinstance(value, str):
        # JSON can hold half of a character, which a tokenizer refuses.
        return "" if value.isspace() else value if value.isascii() else value.encode("utf-8", "replace").decode()
    if isinstance(value, list | dict):
        raise BadArgument(f"{table.place(row)} has {shown(value)} for a text. Name a field with a string in it.")
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def _labels(table: Table, texts: Sequence[str], column: str) -> list[str | None]:
    """None for a row without a text."""
    written = values = table.column(1)
    if not table.delimiter:
        written = ["" if value is None or isinstance(value, list | dict) else str(value) for value in values]
    names = {each: tidy(each.encode("utf-8", "replace").decode()) for each in set(written)}
    labels = [names[each] if text else None for text, each in zip(texts, written, strict=True)]
    if "" in labels:
        place, value = table.place(row := labels.index("")), shown(values[row])
        raise BadArgument(f"{place} has {value} in {column!r}. Give it one label, or remove the row.")
    return labels


def _misread(table: Table, labels: Sequence[str | None]) -> Iterable[int]:
    """A label after the text, with a class in its place and none to its right, shows that nothing before it moved."""
    text, label = table.indices
    if not table.overlong or label < text:
        return table.overlong
    overlong = set(table.overlong)
    classes = {name for row, name in enumerate(labels) if row not in overlong}
    return (row for row in table.overlong if labels[row] not in classes or tidy(table.rows[row][label + 1]) in classes)


def _refuse_overlong(table: Table, rows: Iterable[int]) -> None:
    for row in itertools.islice(rows, 1):
        raise BadArgument(
            f"{table.place(row)} has {len(table.rows[row])} columns, which is more than the header and other rows. "
            f"{quote_remedy(table)} If there is none, remove the {table.delimiter!r} at the end of the row."
        )


def _note_empty(table: Table, texts: list[str]) -> None:
    empty = texts.count("")
    if empty == len(texts):
        raise BadArgument(f"Every text in {table.path} is empty. Name the column or field that has them.")
    if empty:
        first = table.lines[texts.index("")]
        warnings.warn(
            f"{table.path}: left out {empty} of {len(texts)} rows that have no text, first line {first}.", stacklevel=3
        )
