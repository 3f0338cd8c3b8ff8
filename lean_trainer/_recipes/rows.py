"""What the readers of CSV and JSON share: the rows that they give, their limit, and finding a column by its name."""

import re
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import BadArgument, suggestion

#: The argument that names a column, and that name.
Column = tuple[str, str]
#: In characters. It leaves room for a whole book.
LONGEST_ROW = 10_000_000


@dataclass
class Table:
    path: Path
    #: Where in a row the wanted columns are.
    indices: Sequence[int]
    #: Of CSV, which has only strings. JSON has none.
    delimiter: str = ""
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    #: The line on which each row starts.
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    #: The rows that an unquoted delimiter may have pushed to the right, since they have more cells than the others.
    overlong: list[int] = field(default_factory=list)

    def column(self, number: int) -> list[Any]:
        return list(map(itemgetter(self.indices[number]), self.rows))

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def too_long(path: Path, line: int) -> BadArgument:
    return BadArgument(
        f"{path}, line {line} starts a row that is past the limit of {LONGEST_ROW:,} characters. "
        "Split it into several rows, or close the quote that it leaves open."
    )


def plain(name: str) -> str:
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name[:1000])).casefold()


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    exact, loose = [index for index, name in enumerate(names) if name == wanted], plain(wanted)
    return exact or [index for index, name in enumerate(names) if plain(name) == loose]


def index_of(place: str, kind: str, column: Column, names: Sequence[str]) -> int:
    argument, wanted = column
    found = matches(wanted, names)
    if len(found) > 1:
        raise BadArgument(f"{place} has the {kind} {wanted!r} twice. Rename one.", argument)
    if not found:
        hint = suggestion(wanted, [name.strip() for name in names if name.strip()])
        raise BadArgument(f"{place} has no {kind} {wanted!r}. Set data.{argument} to the right one. {hint}", argument)
    return found[0]
