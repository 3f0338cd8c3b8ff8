"""Named columns of a CSV or JSON Lines file, as people save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import BadArgument, shown, suggestion
from lean_trainer._recipes.files import read_text

#: A row's place, such as "line 3", and its values in the order that was asked for.
Row = tuple[str, list[Any]]
#: The argument that names a column, and that name.
Column = tuple[str, str]
JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN, _LONGEST_FIELD = 30, 2**31 - 1


def read_data(path: Path, encoding: str | None) -> str:
    text = read_text(path, encoding=encoding, remedy=", or name its encoding, such as data.encoding=cp1251")
    if not text.strip():
        raise BadArgument(f"{path} is empty. Name a file with data in it.")
    return text


def read_rows(path: Path, columns: Sequence[Column], encoding: str | None = None) -> list[Row]:
    text = read_data(path, encoding)
    is_json = path.suffix.lower() in JSON_SUFFIXES or (
        path.suffix.lower() not in CSV_SUFFIXES and text.lstrip()[0] == "{"
    )
    rows = list((_json_rows if is_json else _csv_rows)(path, text, columns))
    if not rows:
        raise BadArgument(f"{path} has no rows of data. Add some, or name another file.")
    return rows


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _matches(wanted: str, names: Sequence[str]) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if _plain(name) == _plain(wanted)]


def _index(place: str, kind: str, column: Column, names: Sequence[str]) -> int:
    argument, wanted = column
    found = _matches(wanted, names)
    if len(found) > 1:
        raise BadArgument(f"{place} has the {kind} {wanted!r} twice. Rename one.", argument)
    if not found:
        hint = suggestion(wanted, [name.strip() for name in names if name.strip()])
        raise BadArgument(f"{place} has no {kind} {wanted!r}. Set data.{argument} to the right one. {hint}", argument)
    return found[0]


def _json_rows(path: Path, text: str, columns: Sequence[Column]) -> Iterator[Row]:
    """Objects one after another, on a line each or not, or in one array."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"(?:[\s,\x1e]+|(?:#|//).*)*")
    whole = re.match(r"\s*\[(?=\s*[{\]])", text)
    position, line, counted = whole.end() if whole else 0, 1, 0
    while (position := next(gap.finditer(text, position)).end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if whole and text[position] == "]":
            position += 1
            continue
        try:
            record, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long").removesuffix(" at")
            raise BadArgument(
                f'{path}, line {line} is not JSON ({cause}). Write one object a line, such as {{"text": "..."}}.'
            ) from None
        if not isinstance(record, dict):
            raise BadArgument(f'{path}, line {line} is {shown(record)}. Write an object, such as {{"text": "..."}}.')
        names, values = list(record), list(record.values())
        yield f"line {line}", [values[_index(f"{path}, line {line}", "field", column, names)] for column in columns]


def _header(lines: list[str], columns: Sequence[Column]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give most of the wanted names. A title or a note may stand above it."""

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        index, _, names = candidate
        found = sum(bool(_matches(wanted, names)) for _, wanted in columns)
        filled = sum(bool(name.strip()) for name in names)
        return found, filled > 1, -index if filled else -len(lines), len(names)

    splits = (
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for index, line in enumerate(lines[:_HEADER_WITHIN])
        for delimiter in _DELIMITERS
        if not re.fullmatch('"?sep=."?', line.strip(" "))
    )
    return max(splits, key=merit, default=(0, ",", []))


def _csv_rows(path: Path, text: str, columns: Sequence[Column]) -> Iterator[Row]:
    usual_limit = csv.field_size_limit(_LONGEST_FIELD)
    try:
        yield from _rows_below(path, text.split("\n", _HEADER_WITHIN), columns)
    finally:
        csv.field_size_limit(usual_limit)


def _never_quotes(body: str, width: int) -> bool:
    """Many files with tabs have a whole row on each line, and quotes only as part of their texts."""
    rows = [line.split("\t") for line in body.split("\n") if line.strip()]
    quoted = (cell.strip() for row in rows for cell in row if cell.lstrip().startswith('"'))
    whole = width > 1 and all(len(row) == width for row in rows)
    return whole and any(len(cell) < 2 or cell[-1] != '"' or '"' in cell[1:-1].replace('""', "") for cell in quoted)


def _rows_below(path: Path, lines: list[str], columns: Sequence[Column]) -> Iterator[Row]:
    top, delimiter, names = _header(lines, columns)
    indices = [_index(f"The header of {path}, line {top + 1},", "column", column, names) for column in columns]
    # Spaces after a closing quote are harmless, but would fail the strict reading that finds an unclosed one.
    padded = re.compile(rf'(?<!")("(?:"")*) +(?=$|{re.escape(delimiter)})', re.MULTILINE)
    body = padded.sub(r"\1", "\n".join(lines[top + 1 :]))
    width, plain_names = len(names), list(map(_plain, names))
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _never_quotes(body, width) else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        place = f"line {top + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise BadArgument(
                f'{path}, {place} has a quote that is not closed, or text after the closing one. Put " around the '
                'whole value, and write "" for each one inside it.'
            ) from None
        if cells is None:
            return
        filled = [index for index, cell in enumerate(cells) if cell.strip()]
        if not filled or (_plain(cells[0][:200]) == plain_names[0] and list(map(_plain, cells)) == plain_names):
            continue  # Files that were joined repeat their header.
        if filled == [0] and width > 1 and cells[0].startswith("#") and len(cells) == 1:
            continue
        if filled[-1] >= width or len(cells) <= max(indices):
            remedy = (
                f"Put quotes around a value with {delimiter!r} in it." if len(cells) > width else "Fill or remove it."
            )
            raise BadArgument(f"{path}, {place} has {len(cells)} of the header's {width} columns. {remedy}")
        yield place, [cells[index].strip() for index in indices]
