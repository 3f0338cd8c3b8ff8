"""Adds the losses of several batches or pieces up to the loss of their union."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lean_trainer._losses.objective import Loss
from lean_trainer._losses.shares import Count, Pass, Shares
from lean_trainer._losses.terms import Term, terms_of
from lean_trainer._losses.weighting import FIXED, INVERSE, MEAN, ROWS, SUM, Weighting, close, kinds_by_looks


class MustWait(Exception):
    """This loss can be weighted only by a host that reads its counts."""


class UnevenTerms(Exception):
    """The terms of the loss need weights of their own, so all counts must be known before the first backward pass."""


def read_pass(loss: Loss, terms: list[Term] | None, weighting: Weighting | None, rows: Callable[[], int]) -> Pass:
    """Waits for the device."""
    value = loss.value.item()
    metrics = {name: float(metric) for name, metric in loss.metrics.items()}
    if loss.weight is None:
        return _pass_of(loss, value, metrics, terms, weighting, functools.cache(rows))
    if not 0 <= (count := float(loss.weight)) < math.inf:
        raise ValueError(f"The loss's weight is {count}. It must be the count that the loss is a mean over.")
    return Pass(value, count, [Count(MEAN, count, count)], metrics)


def _without_schedules(terms: list[Term], weighting: Weighting | None) -> list[Term]:
    """In `mean / step` the number is a factor, and no part of the count."""
    if not (weighting and weighting.scheduled):
        return terms
    return [
        term
        if term.over_numbers == 1
        else replace(term, count=term.count / term.over_numbers, factor=term.factor / term.over_numbers, over_numbers=1)
        for term in terms
    ]


def _pass_of(
    loss: Loss, value: Any, metrics: Any, terms: list[Term] | None, weighting: Weighting | None, rows: Callable[[], int]
) -> Pass:
    if not terms or (weighting and weighting.whole):
        kind = weighting.kinds[0] if weighting and weighting.whole else ROWS
        count = 1 if kind == SUM else rows()
        return Pass(value, rows(), [Count(kind, count, count)], metrics)
    known = weighting.kinds_of(terms) if weighting else None
    totals = {total.item() for total in loss.scalars.totals} if loss.scalars else set()
    counts = []
    terms = _without_schedules(terms, weighting)
    inner = dict(enumerate(loss.scalars.divisors)) if loss.scalars and known and weighting else {}
    for at, (term, kind) in enumerate(zip(terms, known or kinds_by_looks(terms), strict=True)):
        if weighting and inner and weighting.divisors and weighting.divisors[at] in inner:
            term = replace(term, count=term.count * float(inner[weighting.divisors[at] or 0]), divided=True)
        own = term.value_in(loss.scalars)
        divisor = counted = rows() if kind == ROWS else term.count
        if kind == INVERSE or (kind == SUM and term.averaged):  # The latter is a mean times its count.
            divisor = counted = term.count / abs(term.factor) if term.factor else 0
        elif kind == MEAN and term.divided and not term.averaged and term.count <= 1:
            # `mask.sum().clamp(min=1)` and `mask.sum() + eps` both stand for an empty mask.
            if (value if own is None else own) == 0:
                divisor = counted = 0
            elif term.count == 1 and 0 in totals and 1 not in totals:
                counted = 0
        counts.append(Count(MEAN if kind == INVERSE else kind, divisor, counted, own, term.identity(), not known))
    means = [count.divisor for count in counts if count.kind == MEAN]
    return Pass(value, means[0] if means else rows(), counts, metrics)


class Tally:
    """Weights each pass by its share of the count.

    The total count is known only after the last pass, so each is weighted against a guess, and `correction` then
    rescales the summed gradient once. That takes terms whose counts are in proportion, or else `known` shares.
    """

    def __init__(self, passes: int, weighting: Weighting | None, known: Sequence[list[float]] | None = None) -> None:
        self.passes: list[Pass] = []
        #: False once two pieces of one batch disagree on how their terms are normalised.
        self.consistent = True
        self.correction: Any = 1.0
        self.counted = True
        self._expected, self._weighting, self._known = passes, weighting, known
        self._guess: Any = 0.0
        self._weights: list[Any] = []
        self._terms: list[Term] = []
        self._shape: list[float] | None = None
        self._shares: Shares | None = None

    def next_batch(self) -> None:
        self._shape = None

    def add(self, loss: Loss, rows: Callable[[], int], *, piece: bool) -> None:
        if self._expected == 1:
            self._note(Pass(loss.value.detach(), 1.0, [Count(MEAN, 1.0, 1.0)], loss.metrics), None)
            return
        terms = None if loss.weight is not None else terms_of(loss.value)
        self._note(read_pass(loss, terms, self._weighting, rows), terms)
        if piece and loss.weight is None:
            self._check_piece(loss, terms)

    def _note(self, one: Pass, terms: list[Term] | None) -> None:
        self.passes.append(one)
        self._terms = terms or []
        if not isinstance(self._guess, Tensor) and not self._guess:
            self._guess = one.weight * self._expected
        nothing = not isinstance(one.weight, Tensor) and not one.weight
        self._weights.append(1.0 if one.is_sum else 0.0 if nothing else one.weight / self._guess)

    def _check_piece(self, loss: Loss, terms: list[Term] | None) -> None:
        one, weighting = self.passes[-1], self._weighting
        if not (terms and weighting and len(terms) == len(weighting.kinds)) or any(term.opaque for term in terms):
            self.consistent = False
        elif any(count.divisor for count in one.terms if count.kind != FIXED):
            if loss.scalars and weighting.clamped and any(term.divided and term.count == 1 for term in terms):
                self.consistent &= all(total.item() for total in loss.scalars.totals)  # That 1 may have been a 0.
            shape = [term.factor for term in terms]
            shape += [count.divisor / (one.weight or 1) if count.kind == MEAN else count.divisor for count in one.terms]
            self._shape = self._shape or shape
            self.consistent &= bool(one.weight) and all(map(close, shape, self._shape))

    def close(self, everyones: Sequence[Pass] = (), start: int = 0, *, apart: bool = False) -> None:
        """Call it before the last backward pass. Among ranks, this one's passes `start` somewhere in `everyones`.

        `apart` says that the terms' values have been recorded, and that no rank has another pass.
        """
        shares = self._shares = Shares(everyones := everyones or self.passes)
        own = shares.of[start : start + len(self.passes)]
        self.counted = shares.counted
        if apart:
            self._known = own
        if self._known is None:
            rows = zip(everyones, shares.of, strict=True)
            ratios = [(1.0 if one.is_sum else one.weight, each[0]) for one, each in rows]
            lead = next((share / weight for weight, share in ratios if weight), 1.0)
            if not (shares.are_even and all(close(weight * lead, share) for weight, share in ratios)):
                raise UnevenTerms
            pairs = zip(own, self._weights, strict=True)
            self.correction = next((each[0] / weight for each, weight in pairs if weight), 1.0)

    def weight(self) -> Any:
        """The factor for the last pass's backward, 0 if nothing counts in it. Hooks on its terms see to the rest."""
        terms, self._terms = self._terms, []
        if self._known is None:
            return self._weights[-1]
        shares = self._known[len(self.passes) - 1]
        if len(shares) != len(terms) or all(close(share, shares[0]) for share in shares):
            return shares[0]
        uses: dict[Any, list[tuple[float, float]]] = {}
        for term, share in zip(terms, shares, strict=True):
            uses.setdefault(term.node, []).append((share, term.scale[0] / (term.scale[1] or 1)))
        for node, pairs in uses.items():
            total = sum(scale for _, scale in pairs)
            ratio = sum(share * scale for share, scale in pairs) / total if total else 0.0
            node.register_prehook(functools.partial(_scaled, ratio))
        return 1.0

    def figures(self) -> dict[str | None, Any]:
        """The metrics by name, and the loss under None."""
        if self._expected == 1:
            return {None: self.passes[0].loss, **self.passes[0].metrics}
        assert self._shares is not None
        return self._shares.figures()

    def doubts(self) -> list[Tensor]:
        """Numbers on the device that are NaN if the weighting was wrong."""
        return []


def _scaled(ratio: float, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """The gradient that reaches an empty term may be infinite."""
    return tuple(grad if grad is None else grad * ratio if ratio else torch.zeros_like(grad) for grad in grads)


class QuietTally(Tally):
    """Leaves the counts on the device, in the hope that something counts in each pass."""

    def __init__(self, passes: int, weighting: Weighting | None) -> None:
        super().__init__(passes, weighting)
        self._margins: list[Tensor] = []

    def add(self, loss: Loss, rows: Callable[[], int], *, piece: bool) -> None:
        value = loss.value.detach().reshape(()).double()
        metrics = {k: v.reshape(()).double() if isinstance(v, Tensor) else v for k, v in loss.metrics.items()}
        terms = None if loss.weight is not None else terms_of(loss.value, waiting=False)
        if self._weighting and any(at is not None for at in self._weighting.divisors):
            raise MustWait
        numbers = [number for term in terms or () for number in (term.count, term.factor)]
        if loss.weight is None and not any(isinstance(number, Tensor) for number in numbers):
            if any(term.count <= term.divided for term in terms or ()):
                raise MustWait
            self._note(_pass_of(loss, value, metrics, terms, self._weighting, functools.cache(rows)), terms)
            if piece:
                self._check_piece(loss, terms)
            return
        count, least = self._count_of(terms, piece) if terms else (loss.weight, 0)
        if isinstance(count, Tensor) and count.device == value.device:
            count = count.detach().reshape(()).double()
            self._margins.append(count - least)
        elif not least < (count := float(count)) < math.inf:
            raise MustWait
        self._note(Pass(value, count, [Count(MEAN, count, count)], metrics), None)

    def _count_of(self, terms: list[Term], piece: bool) -> tuple[Any, int]:
        """The count, and the largest that may stand for an empty pass."""
        term, weighting = _without_schedules(terms, self._weighting)[0], self._weighting
        is_mean = weighting.kinds == (MEAN,) if weighting else not piece
        if len(terms) > 1 or isinstance(term.factor, Tensor) or not is_mean:
            raise MustWait
        self._shape = self._shape or [term.factor, 1]
        self.consistent &= not piece or (not term.opaque and close(term.factor, self._shape[0]))
        return term.count, int(term.divided)

    def close(self, everyones: Sequence[Pass] = (), start: int = 0, *, apart: bool = False) -> None:
        if not self._margins:
            super().close()
        elif any(len(one.terms) > 1 or one.is_sum for one in self.passes):
            raise MustWait
        else:
            self.correction = self._guess / sum(one.weight for one in self.passes)

    def figures(self) -> dict[str | None, Any]:
        if not self._margins:
            return super().figures()
        figures: list[dict[str | None, Any]] = [{None: one.loss, **one.metrics} for one in self.passes]
        means = {}
        for name in dict.fromkeys(name for each in figures for name in each):
            pairs = [(each[name], one.weight) for each, one in zip(figures, self.passes, strict=True) if name in each]
            means[name] = sum(value * count for value, count in pairs) / sum(count for _, count in pairs)
        return means

    def doubts(self) -> list[Tensor]:
        return [torch.stack(self._margins).log().sum() * 0] if self._margins else []
