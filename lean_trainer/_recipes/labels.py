"""Which labels are one class, and the classes' order and numbers."""

import json
import re
import shlex
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import BadArgument, shown, suggestion


@dataclass
class Kept:
    """The labels that the user has called classes, whatever they look like."""

    labels: Sequence[str] = ()
    everything: bool = False

    @classmethod
    def of(cls, keep_labels: bool | str | Sequence[str]) -> "Kept":
        if isinstance(keep_labels, bool):
            return cls(everything=keep_labels)
        return cls([tidy(str(label)) for label in ([keep_labels] if isinstance(keep_labels, str) else keep_labels)])

    def __contains__(self, label: str) -> bool:
        return self.everything or gist(label) in map(gist, self.labels)

    def setting(self, *labels: str) -> str:
        """What to add to the command, to keep these too."""
        return shlex.quote(f"data.keep_labels={json.dumps([*self.labels, *labels], ensure_ascii=False)}")


def tidy(label: str) -> str:
    """A spreadsheet or a data frame may write the class 1 as 1.0 or 1E+00."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def gist(label: str) -> str:
    """Labels that differ only in case, width or a full stop have the same."""
    return unicodedata.normalize("NFKC", label).replace("\u2212", "-").casefold().removesuffix(".")


def in_order(path: Path, names: Iterable[str], remedy: str) -> list[str]:
    """Numbers by their value, so that the class 10 is the eleventh."""
    classes = sorted(
        names, key=lambda n: (0, int(n), n) if re.fullmatch("-?[0-9]{1,18}", n) else (1, 0, n.casefold(), n)
    )
    if len(classes) < 2:
        raise BadArgument(f"{path} has only the class {shown(*classes)}. {remedy}")
    return classes


def classes_of(path: Path, labels: Iterable[str], kept: Kept | None = None) -> list[str]:
    """Spellings of one label are one class, under the commonest. Those that are kept stay apart."""
    counts, apart = Counter(labels), set(kept.labels if kept else ())
    spellings: dict[str, list[str]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(gist(label), []).append(label)
    classes = []
    for usual, *others in spellings.values():
        if others and apart >= {usual, *others}:
            classes += others
            others = []
        for other in others:
            # Y and y, beside N, are one class. In an alphabet, they are two.
            if len(usual) == len(other) == 1 and usual.swapcase() == other and len(spellings) > 2:
                setting = (kept or Kept()).setting(*(n for each in spellings.values() if each[1:] for n in each))
                raise BadArgument(
                    f"{path} has the labels {usual!r} and {other!r}. If they are one class, write them alike. "
                    f"If they are two, add {setting}."
                )
            warnings.warn(f"{path}: the label {other!r} is taken to be {usual!r}.", stacklevel=3)
        classes.append(usual)
    return in_order(path, classes, "Add rows of another, or name another column.")


def numbers_of(classes: Sequence[str], labels: Iterable[str]) -> dict[str, int | None]:
    exact = {name: number for number, name in enumerate(classes)}
    loose = {gist(name): number for name, number in exact.items()}
    return {label: exact.get(label, loose.get(gist(label))) for label in dict.fromkeys(labels)}


def unknown_class(place: object, label: str, classes: Sequence[str]) -> BadArgument:
    problem = f"{place} has the class {shown(label)}, which the training data lack."
    return BadArgument(f"{problem} {suggestion(label, classes)}")


def numbered(path: Path, samples: Sequence[tuple[Any, str]], classes: Sequence[str]) -> list[tuple[Any, int]]:
    numbers = numbers_of(classes, (label for _, label in samples))
    if unknown := [label for label, number in numbers.items() if number is None]:
        raise unknown_class(path, unknown[0], classes)
    return [(sample, numbers[label]) for sample, label in samples]  # type: ignore[misc]
