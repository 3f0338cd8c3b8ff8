"""How each term of a loss depends on the batch size, as seen on a few rows and on a batch that has each twice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lean_trainer._step.losses.terms import Term

#: A mean over its own count; a sum; a mean over the rows, for all that can be seen; and what ignores the batch.
MEAN, SUM, ROWS, FIXED = "mean", "sum", "rows", "fixed"
#: A sum times the inverse of its count.
INVERSE = "inverse"


class Reading(NamedTuple):
    """A loss, with each term's value and whether it comes from the batch."""

    loss: float
    terms: Sequence[Term]
    values: Sequence[float | None]
    from_batch: Sequence[bool]
    #: The numbers that whole tensors were divided by on the way.
    divisors: Sequence[float]


@dataclass(frozen=True)
class Weighting:
    #: One for each term, or one for the `whole` loss, where the number of its terms goes with the rows.
    kinds: tuple[str, ...]
    whole: bool = False
    #: Whether the user's code may raise a count of 0 to 1, as `max(count, 1)` does.
    clamped: bool = False
    #: Whether one weight for each microbatch can make them add up to their batch.
    adds_up: bool = True
    #: For a term that is divided before it is summed, which of the pass's divisors is its count.
    divisors: tuple[int | None, ...] = ()
    #: Whether the Python numbers that divide its means come from elsewhere than the batch, as in `mean / step`.
    scheduled: bool = False
    #: For each term as it was compared: whether its reduction was a mean, and its factor.
    forms: tuple[tuple[bool, float], ...] = ()

    def kinds_of(self, terms: Sequence[Term]) -> list[str] | None:
        """None if the loss now has other terms. One may have gone from a mean to a sum since, or back."""
        if len(terms) != len(self.kinds):
            return None
        kinds = list(self.kinds)
        for at, (term, (averaged, factor)) in enumerate(zip(terms, self.forms, strict=False)):
            if term.averaged != averaged:
                summed = averaged and not (term.divided or term.opaque) and term.factor == factor
                kinds[at] = SUM if summed else guess_kind(term)
        return kinds

    @property
    def needs_scalars(self) -> bool:
        return self.clamped or any(at is not None for at in self.divisors)

    @classmethod
    def compare(cls, fewer: Reading, more: Reading, *, doubled: bool, clamped: bool) -> "Weighting | None":
        """Tells `sum / rows` from `sum / 100`, which one batch cannot. Unless `doubled`, `more` has other rows too."""
        if not fewer.terms or len(fewer.terms) != len(more.terms):
            kind = SUM if _doubles(fewer.loss, more.loss) else ROWS
            return cls((kind,), whole=True, adds_up=False) if doubled else None
        kinds, regular, divisors = [], True, list[int | None]()
        pairs = zip(fewer.divisors, more.divisors, strict=True) if len(fewer.divisors) == len(more.divisors) else ()
        growing = [at for at, (a, b) in enumerate(pairs) if not close(a, b) or (clamped and a <= 1)]
        unclaimed = iter(growing)
        for at, (a, b) in enumerate(zip(fewer.terms, more.terms, strict=True)):
            once, twice, same_factor = fewer.values[at], more.values[at], close(a.factor, b.factor)
            grows = a.count == 0 or (clamped and a.divided and a.count <= 1) or not close(a.count, b.count)
            # The entries of a sum that stays the same, or is empty, have been divided by something that grows.
            stays = bool(growing) if once == 0 else once is not None and not _doubles(once, twice)
            divided_first = doubled and stays and same_factor and a.size != b.size and not (a.opaque or grows)
            divisors.append(next(unclaimed, None) if divided_first else None)
            regular &= same_factor and not (a.opaque or divided_first)
            regular &= not (doubled and grows) or close(2 * a.count, b.count) or b.count <= 1
            if divided_first:
                kinds.append(ROWS if divisors[-1] is None else MEAN)
            elif doubled and _doubles(once, twice) and (a.opaque or close(2 * a.factor, b.factor)):
                kinds.append(SUM)
            elif grows:
                kinds.append(MEAN)
            elif not a.opaque and (a.size != b.size or not a.size):
                kinds.append(SUM if same_factor else INVERSE)
            else:
                kinds.append(ROWS if more.from_batch[at] else FIXED)
        adds_up = regular and set(kinds) in ({MEAN}, {MEAN, FIXED}, {SUM})
        forms = tuple((term.averaged, term.factor) for term in more.terms)
        return cls(tuple(kinds), clamped=clamped, adds_up=adds_up, divisors=tuple(divisors), forms=forms)


def guess_kind(term: Term) -> str:
    """For a term that has not been compared. `sum * 0.01` looks like `sum * (1 / rows)`, and counts as a mean."""
    return MEAN if term.averaged or term.divided else ROWS if term.opaque or abs(term.factor) != 1 else SUM


def _doubles(once: float | None, twice: float | None) -> bool:
    return once is not None and twice is not None and once != 0 and math.isclose(2 * once, twice, rel_tol=0.05)


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)
