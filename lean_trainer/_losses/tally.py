"""Adds the losses of several batches or pieces up to the loss of their union."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lean_trainer._losses.objective import Loss
from lean_trainer._losses.terms import Term, terms_of


@dataclass(frozen=True)
class Weighting:
    """Which terms of the loss have a count that grows with the rows. If none has, the loss is a sum."""

    growing: tuple[bool, ...]
    #: Whether the user's code may raise a count of 0 to 1, as `max(count, 1)` does.
    clamped: bool = False

    @classmethod
    def compare(
        cls, fewer: list[Term] | None, more: list[Term] | None, *, doubled: bool, clamped: bool
    ) -> "Weighting | None":
        """Tells `sum / rows` from `sum / 100`, which one batch cannot."""
        if not fewer or not more or len(fewer) != len(more):
            return None
        pairs = list(zip(fewer, more, strict=True))
        if not all(_close(a.factor, b.factor) for a, b in pairs):
            return None
        growing = tuple(
            a.count == 0 or (clamped and a.divided and a.count <= 1) or not _close(a.count, b.count) for a, b in pairs
        )
        if doubled and not all(
            _close(2 * a.count, b.count) or b.count <= 1 or _close(a.count, b.count) for a, b in pairs
        ):
            return None
        # A constant count is right for a sum over rows, or beside a mean for what ignores the batch.
        constant = [a.size != b.size for (a, b), grows in zip(pairs, growing, strict=True) if not grows]
        return None if (any(constant) if any(growing) else not all(constant)) else cls(growing, clamped)


@dataclass
class _Entry:
    loss: Any
    metrics: dict[str, Any]
    count: Any


@dataclass(frozen=True)
class Sums:
    """A tally's sums, for adding to those of other ranks. Each figure has its own count, and the loss is under None."""

    count: float
    is_sum: bool
    figures: dict[str | None, tuple[float, float]]
    passes: int
    #: The count of each term that has one that grows, and whether sums had to be taken for what they may not be.
    terms: tuple[float, ...]
    unclear: bool


class Tally:
    """Weights each pass by its share of the count.

    The total count is known only after the last pass, so each is weighted against a guess, and
    `correction` then rescales the summed gradient once.
    """

    def __init__(self, passes: int, weighting: Weighting | None, *, keeps_terms: bool = False) -> None:
        self._passes = passes
        self._weighting = weighting
        self._entries: list[_Entry] = []
        self._guess: Any = 0.0
        self.is_sum = False
        self._shape: list[float] | None = None
        #: False once two pieces of one batch disagree on how their terms are normalised.
        self.consistent = True
        #: The count of the last pass that was added.
        self.count = 1.0
        self._added = 0
        self._term_counts: list[float] = []
        self._unclear = False
        self._keeps_terms = keeps_terms
        self._terms: list[Term] = []

    def take_terms(self) -> list[Term]:
        """The last pass's growing terms, which hold its graph."""
        terms, self._terms = self._terms, []
        return terms

    def next_batch(self) -> None:
        self._shape = None

    def add(self, loss: Loss, rows: Callable[[], int], *, piece: bool) -> Any:
        """Records a pass and returns the factor for its backward, which is 0 if nothing counts in it."""
        if self._passes == 1:
            self._entries.append(_Entry(loss.value.detach(), loss.metrics, 1.0))
            return 1.0
        value = loss.value.item()  # Waits for the device.
        self._added += 1
        count = (
            float(loss.weight)
            if loss.weight is not None
            else self._count(loss, terms_of(loss.value), value, rows, piece)
        )
        if count < 0 or not math.isfinite(count):
            raise ValueError(f"The loss's weight is {count}. It must be the count that the loss is a mean over.")
        self.count = count
        if count == 0:
            return 0.0
        self._entries.append(_Entry(value, loss.metrics, count))
        self._guess = self._guess or count * self._passes
        return 1.0 if self.is_sum else count / self._guess

    def _count(self, loss: Loss, terms: list[Term] | None, value: float, rows: Callable[[], int], piece: bool) -> float:
        if terms and self._weighting and len(terms) == len(self._weighting.growing):
            growing = self._weighting.growing
        elif piece or not terms:
            self.consistent &= not piece
            return rows()
        else:
            growing = tuple(term.averaged or term.divided for term in terms)
            self._unclear |= len(terms) > 1 and not any(growing)
            if not any(growing) and any(term.factor != 1 for term in terms):
                return rows()  # `sum * (1 / rows)` is a mean for all that can be seen.
        counts = [term.count for term, grows in zip(terms, growing, strict=True) if grows]
        self._term_counts = list(map(sum, itertools.zip_longest(self._term_counts, counts, fillvalue=0)))
        self._terms = list(itertools.compress(terms, growing)) if self._keeps_terms else []
        self.is_sum = not counts
        lead = counts[0] if counts else rows()
        # `mask.sum().clamp(min=1)` and `mask.sum() + eps` both stand for an empty mask.
        if counts and (max(counts) == 0 or (value == 0 and max(counts) <= 1 and not terms[0].averaged)):
            return 0
        if piece and self._weighting and self._weighting.clamped and any(t.divided and t.count == 1 for t in terms):
            totals = {total.item() for total in loss.totals}
            self.consistent &= 0 not in totals  # That 1 may have been a 0.
        shape = [term.factor for term in terms]
        shape += [t.count / (lead or 1) if grows else t.count for t, grows in zip(terms, growing, strict=True)]
        self._shape = self._shape or shape
        if piece and not (lead and all(map(_close, shape, self._shape))):
            self.consistent = False
        return lead

    @property
    def counted(self) -> bool:
        return bool(self._entries)

    @property
    def correction(self) -> Any:
        if self._passes == 1 or self.is_sum or not self._entries:
            return 1.0
        return self._guess / sum(entry.count for entry in self._entries)

    def figures(self) -> dict[str | None, Any]:
        """The metrics by name, and the loss under None. With nothing counted that is NaN, as in a plain loop."""
        entries = self._entries
        loss = sum(e.loss for e in entries) if self.is_sum else _mean([(e.loss, e.count) for e in entries])
        names = dict.fromkeys(name for entry in entries for name in entry.metrics)
        return {None: loss} | {n: _mean([(e.metrics[n], e.count) for e in entries if n in e.metrics]) for n in names}

    def sums(self) -> Sums:
        entries, means = self._entries, self.figures()
        counts = {name: sum(e.count for e in entries if name is None or name in e.metrics) for name in means}
        sums = {name: (float(means[name]) * count, count) for name, count in counts.items() if count}
        loss = {None: (float(means[None]), 1.0)} if self.is_sum and entries else {}
        return Sums(counts[None], self.is_sum, sums | loss, self._added, tuple(self._term_counts), self._unclear)

    @staticmethod
    def joined(tallies: Sequence[Sums]) -> dict[str | None, float]:
        figures: dict[str | None, float] = {None: math.nan}
        for name in dict.fromkeys(name for each in tallies for name in each.figures):
            total, count = map(sum, zip(*(each.figures[name] for each in tallies if name in each.figures), strict=True))
            figures[name] = total if name is None and any(each.is_sum for each in tallies) else total / count
        return figures

    def doubts(self) -> list[Tensor]:
        """Numbers on the device that are NaN if the weighting was wrong."""
        return []


class MustWait(Exception):
    """This loss can be weighted only by a host that reads its counts."""


class QuietTally(Tally):
    """Leaves the counts on the device, in the hope that something counts in each pass."""

    def __init__(self, passes: int, weighting: Weighting | None) -> None:
        super().__init__(passes, weighting)
        self._margins: list[Tensor] = []

    def add(self, loss: Loss, rows: Callable[[], int], *, piece: bool) -> Any:
        value = loss.value.detach().reshape(()).double()
        count, least = (loss.weight, 0) if loss.weight is not None else self._quiet_count(loss, rows, piece)
        if isinstance(count, Tensor) and count.device == value.device:
            count = count.detach().reshape(()).double()
            self._margins.append(count - least)
        elif not least < (count := float(count)) < math.inf:
            raise MustWait
        if not self._entries:
            self._guess = count * self._passes
        self._entries.append(_Entry(value, loss.metrics, count))
        return 1.0 if self.is_sum else count / self._guess

    def _quiet_count(self, loss: Loss, rows: Callable[[], int], piece: bool) -> tuple[Any, int]:
        """The count, and the largest that may stand for an empty pass."""
        terms = terms_of(loss.value, waiting=False)
        if not any(isinstance(number, Tensor) for term in terms or () for number in (term.count, term.factor)):
            doubtful = terms and any(term.divided and term.count <= 1 for term in terms)
            return self._count(loss, terms, math.nan, rows, piece), 1 if doubtful else 0
        assert terms is not None
        term, weighting = terms[0], self._weighting
        grows = weighting.growing == (True,) if weighting else not piece
        if len(terms) > 1 or isinstance(term.factor, Tensor) or not grows:
            raise MustWait
        self._shape = self._shape or [term.factor, 1]
        self.consistent &= not piece or _close(term.factor, self._shape[0])
        return term.count, int(term.divided)

    def doubts(self) -> list[Tensor]:
        return [torch.stack(self._margins).log().sum() * 0] if self._margins else []


def _mean(weighted: list[tuple[Any, Any]]) -> Any:
    if len(weighted) == 1:
        return weighted[0][0]
    values = (v.reshape(()).double() if isinstance(v, Tensor) else v for v, _ in weighted)
    total = sum(value * count for value, (_, count) in zip(values, weighted, strict=True))
    return total / sum(count for _, count in weighted) if weighted else math.nan


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)
