"""Which labels are one class, the classes' order and numbers, and which labels are unlikely to be classes at all."""

import itertools
import json
import re
import shlex
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import BadArgument, shown, suggestion
from lean_trainer._recipes.tables import Table

#: What R, pandas, SQL, statistics packages and spreadsheets write where a value is missing.
_MISSING = re.compile(
    r"[<(\[]?(n[./]?a|nan|nat|null|none|nil|undefined|missing|blank|empty|unlabell?ed)[>)\]]?"
    r"|\\n|\?+|[-\u2013\u2014]*|[-+]?inf(inity)?|err:\d+|#n/?[avd]|#\w+(/0)?!|#name\?"
)
_WHOLE = re.compile("-?[0-9]{1,18}")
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

#: Labels, each with what it looks like instead of a class, and the remedy if it is that.
_Suspects = Iterator[tuple[str, str, str]]
_FirstRows = dict[str | None, int]


@dataclass(frozen=True)
class KeptLabels:
    """The labels that the user has called classes, whatever they look like."""

    labels: Sequence[str] = ()
    everything: bool = False

    @classmethod
    def of(cls, keep_labels: bool | str | Sequence[str]) -> "KeptLabels":
        if isinstance(keep_labels, bool):
            return cls(everything=keep_labels)
        labels = [keep_labels] if isinstance(keep_labels, str) else keep_labels
        return cls([normalized(str(label)) for label in labels])

    def __contains__(self, label: str) -> bool:
        return self.everything or folded(label) in map(folded, self.labels)

    def setting(self, *labels: str) -> str:
        """What to add to the command, to keep these too."""
        return shlex.quote(f"data.keep_labels={json.dumps([*self.labels, *labels], ensure_ascii=False)}")


NONE_KEPT = KeptLabels()


def normalized(label: str) -> str:
    """A spreadsheet or a data frame may write the class 1 as 1.0 or 1E+00."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def folded(label: str) -> str:
    """The same for labels that differ only in case, character width or a final full stop."""
    return unicodedata.normalize("NFKC", label).replace("\u2212", "-").casefold().removesuffix(".")


def in_order(path: Path, names: Iterable[str], remedy: str) -> list[str]:
    """Numbers come first and are sorted by value, so that the class 10 is the eleventh."""
    classes = sorted(names, key=lambda n: (0, int(n), n) if _WHOLE.fullmatch(n) else (1, n.casefold(), n))
    if len(classes) < 2:
        raise BadArgument(f"{path} has only the class {shown(*classes)}. {remedy}")
    return classes


def classes_of(path: Path, labels: Iterable[str], kept: KeptLabels = NONE_KEPT) -> list[str]:
    """Spellings of one label are one class, under the commonest. Those that are kept stay apart."""
    counts, apart = Counter(labels), set(kept.labels)
    spellings: dict[str, list[str]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(folded(label), []).append(label)
    classes = []
    for usual, *others in spellings.values():
        if apart >= {usual, *others}:
            classes += [usual, *others]
            continue
        for other in others:
            # Y and y, beside N, are one class. In an alphabet, they are two.
            if len(usual) == len(other) == 1 and usual.swapcase() == other and len(spellings) > 2:
                setting = kept.setting(*(n for each in spellings.values() if each[1:] for n in each))
                remedy = f"If they are one class, write them alike. If they are two, add {setting}."
                raise BadArgument(f"{path} has the labels {usual!r} and {other!r}. {remedy}")
            warnings.warn(f"{path}: the label {other!r} is taken to be {usual!r}.", stacklevel=3)
        classes.append(usual)
    return in_order(path, classes, "Add rows of another, or name another column.")


def class_numbers(classes: Sequence[str], labels: Iterable[str], place: Callable[[str], object]) -> dict[str, int]:
    """The number of each label's class. `place` says where a label is, for the error if it has no class."""
    exact = {name: number for number, name in enumerate(classes)}
    loose, numbers = {folded(name): number for name, number in exact.items()}, {}
    for label in dict.fromkeys(labels):
        if folded(label) not in loose:
            problem = f"{place(label)} has the class {shown(label)}, which the training data lack."
            raise BadArgument(f"{problem} {suggestion(label, classes)}")
        numbers[label] = exact.get(label, loose[folded(label)])
    return numbers


def numbered(path: Path, samples: Sequence[tuple[Any, str]], classes: Sequence[str]) -> list[tuple[Any, int]]:
    numbers = class_numbers(classes, (label for _, label in samples), lambda _: path)
    return [(sample, numbers[label]) for sample, label in samples]


def check_classes(table: Table, labels: Sequence[str | None], kept: KeptLabels) -> None:
    """`labels` has None for a row that is left out."""
    if kept.everything:
        return
    counts: Counter[str] = Counter(filter(None, labels))
    # Going backwards leaves the first row of each.
    first = dict(zip(reversed(labels), reversed(range(len(labels))), strict=True))
    if len(counts) > max(_FEW_CLASSES, counts.total() / 2):
        problem = f"{table.path} has {len(counts)} different labels in {counts.total()} rows, as scores or ids would"
        remedy = "Name the column of the classes. If these are classes, add data.keep_labels=true."
        raise BadArgument(f"{problem}: {shown(list(counts)[:20])}. {remedy}", "label_column")
    checks = _missing(counts), _totals(table, counts, first), _shifted(table, labels, counts, first), _slips(counts)
    for label, looks_like, remedy in itertools.chain(*checks):
        if label not in kept:
            problem = f"{table.place(first[label])} has the label {shown(label)}, which looks like {looks_like}"
            raise BadArgument(f"{problem}. {remedy} If it is a class, add {kept.setting(label)}.")


def check_last_row(table: Table, label: str | None, kept: KeptLabels) -> None:
    """A total that happens to equal a class is no sample either."""
    if label and _NUMBER.fullmatch(folded(label)) and _is_total(table, -1) and label not in kept:
        remedy = f"Remove it. If it is a sample, add {kept.setting(label)}."
        raise BadArgument(f"{table.place(-1)} looks like a row of totals. {remedy}")


def check_last_document(table: Table) -> None:
    others = [cell.strip() for cell in table.rows[-1] if cell.strip()][1:] if table.delimiter else []
    if others and all(map(_NUMBER.fullmatch, others)) and _is_total(table, -1):
        raise BadArgument(f"{table.place(-1)} looks like a row of totals. Remove it, or if it is a text, move it up.")


def _is_total(table: Table, row: int, label: str = "") -> bool:
    """Whether the row's first filled cell, its text or its label is a word such as "total"."""
    cells = [folded(str(cell)[:50].strip()) for cell in table.rows[row]]
    heads = {next(filter(None, cells), ""), cells[table.indices[0]]} - {folded(label)}
    return any(map(_STATISTIC.fullmatch, heads)) or any(map(_TOTAL.fullmatch, [*heads, folded(label)]))


def _missing(counts: Counter[str]) -> _Suspects:
    names = set(map(folded, counts))
    whole = {int(each) for each in names if re.fullmatch(r"[-+]?\d{1,18}", each)}
    # -1 is a class beside 1 alone, and on a scale that goes further down. Beside 0 and 1, it often means "unknown".
    is_scale = whole == {-1, 1} or sum(-9 < number < 0 for number in whole) > 1
    for label in counts:
        name = folded(label)
        is_placeholder = _PLACEHOLDER.fullmatch(name) and not (is_scale and (name == "-1" or int(name) + 1 in whole))
        if is_placeholder or (_MISSING.fullmatch(name) and not (name.startswith("-") and "+" in names)):
            yield label, "a missing value", _REMOVE


def _totals(table: Table, counts: Counter[str], first: _FirstRows) -> _Suspects:
    values = {label: int(label) for label in counts if _WHOLE.fullmatch(label)}
    for label in (label for label, count in counts.items() if count == 1):
        is_sum = False
        if first[label] == len(table.rows) - 1 and label in values and len(table.rows) > len(counts):
            others = [(value, counts[other]) for other, value in values.items() if other != label]
            sums = sum(value * count for value, count in others), len(table.rows) - 1
            is_sum = values[label] in sums and all(values[label] > value + 1 for value, _ in others)
        if is_sum or _is_total(table, first[label], label):
            yield label, "part of a row of totals", "Remove the row."


def _shifted(table: Table, labels: Sequence[str | None], counts: Counter[str], first: _FirstRows) -> _Suspects:
    """An unquoted delimiter has put the rest of a text in the label's column, and the label further right."""

    def cell(row: int, column: int) -> str:
        return normalized("".join(table.rows[row][column : column + 1]))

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
                yield label, f"the end of a text whose label is {shown(other)}", table.quote_remedy


def _slips(counts: Counter[str]) -> _Suspects:
    words = [label for label in counts if not _NUMBER.fullmatch(folded(label))]
    numbers = len(counts) - len(words)
    if numbers > 1 and all(counts[word] == 1 for word in words) and counts.total() - len(words) > len(counts):
        yield from ((word, "a slip, since the others are numbers", _REMOVE) for word in words)
