"""The rows of a CSV or TSV file, below its header."""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lean_trainer._recipes.errors import BadArgument
from lean_trainer._recipes.files import TextFile
from lean_trainer._recipes.rows import LONGEST_ROW, Column, Table, index_of, matches, plain, too_long

_DELIMITERS = ",;\t|"
_HEADER_WITHIN, _LONGEST_HEADER = 30, 1_000_000


@dataclass
class _Header:
    line: int
    delimiter: str
    names: list[str]
    #: Whether each line below has a whole row's tabs. Many such files have quotes only as part of their texts.
    has_a_row_a_line: bool = False


class _Misquoted(BadArgument):
    pass


def read_csv(file: TextFile, columns: Sequence[Column]) -> Table:
    usual_limit = csv.field_size_limit(LONGEST_ROW + 1)
    try:
        return _read(file, columns)
    finally:
        csv.field_size_limit(usual_limit)


def _read(file: TextFile, columns: Sequence[Column]) -> Table:
    header = _find_header(file, columns)
    place = f"The header of {file.path}, line {header.line},"
    read = functools.partial(_rows, file, header, [index_of(place, "column", each, header.names) for each in columns])
    if header.delimiter == "\t":
        tabs = len(header.names) - 1
        header.has_a_row_a_line = all(line.count("\t") == tabs or not line.strip() for line in _below(file, header))
    try:
        return read(_below(file, header))
    except _Misquoted:
        pass
    # Spaces after a closing quote are harmless, but fail the strict reading that finds an unclosed one.
    padded = re.compile(rf'(?<!")("(?:"")*) +(?=$|{re.escape(header.delimiter)})')
    try:
        return read(padded.sub(r"\1", line) if '" ' in line else line for line in _below(file, header))
    except _Misquoted:
        if not header.has_a_row_a_line:
            raise
    return read(_below(file, header), csv.QUOTE_NONE)


def _lines(file: TextFile) -> Iterator[str]:
    """Without their ends. It stops reading at a line that is too long."""
    number, rest = 1, ""
    for block in file.blocks():
        lines = block.split("\n")
        lines[0] = rest + lines[0]
        if len(lines[0]) > LONGEST_ROW:
            raise too_long(file.path, number)
        rest = lines.pop()
        number += len(lines)
        yield from lines
    yield rest


def _below(file: TextFile, header: _Header) -> Iterator[str]:
    return itertools.islice(_lines(file), header.line, None)


def _find_header(file: TextFile, columns: Sequence[Column]) -> _Header:
    """The line and the delimiter that give most of the wanted names. A title or a note may stand above it."""

    def merit(header: _Header) -> tuple[int, bool, bool, int, int]:
        found = sum(bool(matches(wanted, header.names)) for _, wanted in columns)
        filled = sum(bool(name.strip()) for name in header.names)
        return found, filled > 1, filled > 0, -header.line, len(header.names)

    def splits(line: str) -> Iterator[tuple[str, list[str]]]:
        for delimiter in _DELIMITERS:
            yield delimiter, next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])

    best = _Header(1, ",", [])
    for number, line in enumerate(itertools.islice(_lines(file), _HEADER_WITHIN), 1):
        if not re.fullmatch('"?sep=."?', line.strip(" ")):
            best = max(best, *(_Header(number, *split) for split in splits(line)), key=merit)
        if merit(best)[:2] == (len(columns), True):
            break
    return best


def _rows(
    file: TextFile, header: _Header, indices: list[int], lines: Iterable[str], quoting: Any = csv.QUOTE_MINIMAL
) -> Table:
    table, width, key = Table(file.path, indices, header.delimiter), len(header.names), indices[-1]
    # Only a row whose last wanted cell is one of these can be blank, or the header again.
    unusual = {"", header.names[key].strip().lower(), plain(header.names[key])}
    start, size = header.line + 1, 0

    def measured() -> Iterator[str]:
        """`size` is that of the row so far, so it is 0 unless a quoted value runs over the end of a line."""
        nonlocal size
        for line in lines:
            if size and size + len(line) > LONGEST_ROW:
                raise too_long(file.path, start)
            if size and header.has_a_row_a_line:
                raise csv.Error
            size += len(line) + 1
            yield line + "\n"

    reader = csv.reader(measured(), delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            is_usual = len(cells) >= width and cells[key].strip().lower() not in unusual
            if (is_usual and not any(cells[width:])) or _is_data(cells, header, table, start):
                table.rows.append(tuple(cells))
                table.lines.append(start)
            start, size = header.line + reader.line_num + 1, 0
    except csv.Error:
        raise _Misquoted(
            f'{file.path}, line {start} has a quote that is not closed, or text after the closing one. Put " around '
            'the whole value, and write "" for each one inside it.'
        ) from None
    table.overlong = _overlong(table, width)
    return table


def _is_data(cells: list[str], header: _Header, table: Table, line: int) -> bool:
    """A blank row is none, nor a comment, nor the header that joined files repeat."""
    width = len(header.names)
    if not any(map(str.strip, cells)) or (len(cells) == 1 < width and cells[0].startswith("#")):
        return False
    if len(cells) <= max(table.indices) or any(map(str.strip, cells[width:])):
        remedy = quote_remedy(table) if len(cells) > width else "Fill or remove it."
        raise BadArgument(f"{table.path}, line {line} has {len(cells)} of the header's {width} columns. {remedy}")
    return len(cells) < width or any(plain(a) != plain(b) for a, b in zip(cells, header.names, strict=False))


def _overlong(table: Table, width: int) -> list[int]:
    """An empty last column hides a cell too many. A delimiter at the end of every row is only a habit."""
    usual, after = max(width, min(map(len, table.rows), default=0)), max(table.indices) + 1
    longer = (number for number, row in enumerate(table.rows) if len(row) > usual)
    return [number for number in longer if any(map(str.strip, table.rows[number][after:]))]


def quote_remedy(table: Table) -> str:
    return f"Put quotes around a value with {table.delimiter!r} in it."
