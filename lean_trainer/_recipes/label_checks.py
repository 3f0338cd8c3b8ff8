"""Finds labels in a table that are unlikely to be classes, and rows that are unlikely to be samples."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from lean_trainer._recipes.csv_rows import quote_remedy
from lean_trainer._recipes.errors import BadArgument, shown
from lean_trainer._recipes.labels import Kept, gist, tidy
from lean_trainer._recipes.rows import Table

#: What R, pandas, SQL, statistics packages and spreadsheets write where a value is missing.
_MISSING = re.compile(
    r"[<(\[]?(n[./]?a|nan|nat|null|none|nil|undefined|missing|blank|empty|unlabell?ed)[>)\]]?"
    r"|\\n|\?+|[-\u2013\u2014]*|[-+]?inf(inity)?|err:\d+|#n/?[avd]|#\w+(/0)?!|#name\?"
)
_PLACEHOLDER = re.compile(r"-(1|9+|100)")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*(e[-+]?\d+)?")
_TOTAL = re.compile(
    r"(grand |sub ?-?)?(tota+l[se]?|gesamt\w*|summe|somme|suma|итого|合计|总计|合計)"
    r"( (rows|count|result|general|général))?\W*\d*\)?"
)
#: These head such a row too, but are also the names of ordinary classes.
_STATISTIC = re.compile(r"(sum|count|average|mean):?")
#: Beyond these, labels that hardly repeat are more likely scores, or the rows' numbers.
_FEW_CLASSES = 10
_REMOVE = "Give it a label, or remove the row."

#: A label, what it looks like instead of a class, and the remedy if it is that.
_Doubt = tuple[str, str, str]


def check_classes(table: Table, labels: Sequence[str | None], kept: Kept) -> None:
    """`labels` has None for a row that is left out."""
    if kept.everything:
        return
    counts: Counter[str] = Counter(filter(None, labels))
    # Going backwards leaves the first row of each.
    first = dict(zip(reversed(labels), reversed(range(len(labels))), strict=True))
    doubts = itertools.chain(
        _missing(counts), _totals(table, counts, first), _shifted(table, labels, counts, first), _among_numbers(counts)
    )
    if len(counts) > max(_FEW_CLASSES, counts.total() / 2):
        raise BadArgument(
            f"{table.path} has {len(counts)} different labels in {counts.total()} rows, as scores or ids would: "
            f"{shown(list(counts)[:20])}. Name the column of the classes. If these are classes, add "
            "data.keep_labels=true.",
            "label_column",
        )
    for label, likeness, remedy in doubts:
        if label not in kept:
            raise BadArgument(
                f"{table.place(first[label])} has the label {shown(label)}, which looks like {likeness}. {remedy} "
                f"If it is a class, add {kept.setting(label)}."
            )


def check_last_row(table: Table, label: str | None, kept: Kept) -> None:
    """A total that happens to equal a class is no sample either."""
    if label and _NUMBER.fullmatch(gist(label)) and _is_total(table, -1) and label not in kept:
        raise BadArgument(
            f"{table.place(-1)} looks like a row of totals. Remove it. If it is a sample, add {kept.setting(label)}."
        )


def check_last_document(table: Table) -> None:
    others = [cell.strip() for cell in table.rows[-1] if cell.strip()][1:] if table.delimiter else []
    if others and all(map(_NUMBER.fullmatch, others)) and _is_total(table, -1):
        raise BadArgument(f"{table.place(-1)} looks like a row of totals. Remove it, or if it is a text, move it up.")


def _is_total(table: Table, row: int, label: str = "") -> bool:
    """By the row's first filled cell, its text or its label."""
    cells = [gist(str(cell)[:50].strip()) for cell in table.rows[row]]
    heads = {next(filter(None, cells), ""), cells[table.indices[0]]} - {gist(label)}
    return any(map(_STATISTIC.fullmatch, heads)) or any(map(_TOTAL.fullmatch, [*heads, gist(label)]))


def _missing(counts: Counter[str]) -> Iterator[_Doubt]:
    gists = set(map(gist, counts))
    whole = {int(each) for each in gists if re.fullmatch(r"[-+]?\d{1,18}", each)}
    # -1 is a class beside 1 alone, and on a scale that goes further down. Beside 0 and 1, it often means "unknown".
    is_scale = whole == {-1, 1} or sum(-9 < number < 0 for number in whole) > 1
    for label in counts:
        is_placeholder = _PLACEHOLDER.fullmatch(name := gist(label)) and not (is_scale and _is_on_scale(name, whole))
        if is_placeholder or (_MISSING.fullmatch(name) and not (name.startswith("-") and "+" in gists)):
            yield label, "a missing value", _REMOVE


def _is_on_scale(name: str, numbers: set[int]) -> bool:
    return name == "-1" or int(name) + 1 in numbers


def _totals(table: Table, counts: Counter[str], first: dict[str | None, int]) -> Iterator[_Doubt]:
    values = {label: int(label) for label in counts if re.fullmatch("-?[0-9]{1,18}", label)}
    for label in (label for label, count in counts.items() if count == 1):
        is_sum = False
        if first[label] == len(table.rows) - 1 and label in values and len(table.rows) > len(counts):
            others = [(value, counts[other]) for other, value in values.items() if other != label]
            sums = sum(value * count for value, count in others), len(table.rows) - 1
            is_sum = values[label] in sums and all(values[label] > value + 1 for value, _ in others)
        if is_sum or _is_total(table, first[label], label):
            yield label, "part of a row of totals", "Remove the row."


def _shifted(
    table: Table, labels: Sequence[str | None], counts: Counter[str], first: dict[str | None, int]
) -> Iterator[_Doubt]:
    """The rest of a text stands in the label's place, and the label further right, where others have none."""
    if not table.delimiter:
        return

    def cell(row: int, column: int) -> str:
        return tidy("".join(table.rows[row][column : column + 1]))

    for label, count in counts.items():
        for column in range(table.indices[1] + 1, len(table.rows[first[label]])):
            if (other := cell(first[label], column)) == label or other not in counts:
                continue
            beside = cell(first[other], column)
            if count == 1 and not _NUMBER.fullmatch(label):
                is_shifted = beside not in counts
            else:  # A number, or a label that repeats, is more likely to stand before a class by chance.
                rows = (row for row, each in enumerate(labels) if each == label)
                is_shifted = not beside and count < counts[other] and all(cell(row, column) in counts for row in rows)
            if is_shifted:
                yield label, f"the end of a text whose label is {shown(other)}", quote_remedy(table)


def _among_numbers(counts: Counter[str]) -> Iterator[_Doubt]:
    words = [label for label in counts if not _NUMBER.fullmatch(gist(label))]
    numbers = len(counts) - len(words)
    if numbers > 1 and all(counts[word] == 1 for word in words) and counts.total() - len(words) > len(counts):
        yield from ((word, "a slip, since the others are numbers", _REMOVE) for word in words)
