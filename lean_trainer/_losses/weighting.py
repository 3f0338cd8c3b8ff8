"""How each term of a loss goes with the rows of the batch, as seen on the same rows once and twice over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lean_trainer._losses.terms import Term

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
    #: Whether one weight for each piece of a batch can make the pieces add up.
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
                kinds[at] = SUM if summed else kinds_by_looks([term])[0]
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
        pairs = zip(fewer.divisors, more.divisors, strict=False) if len(fewer.divisors) == len(more.divisors) else ()
        growing = [at for at, (a, b) in enumerate(pairs) if not close(a, b) or (clamped and a <= 1)]
        for at, (a, b) in enumerate(zip(fewer.terms, more.terms, strict=True)):
            grows = a.count == 0 or (clamped and a.divided and a.count <= 1) or not close(a.count, b.count)
            regular &= not a.opaque and close(a.factor, b.factor)
            regular &= not (doubled and grows) or close(2 * a.count, b.count) or b.count <= 1
            once, twice = fewer.values[at], more.values[at]
            summed = not (a.opaque or grows) and a.size != b.size and close(a.factor, b.factor)
            # The entries of a sum that stays the same, or is empty, have been divided by something that grows.
            divided = (
                summed and doubled and (bool(growing) if once == 0 else not _doubles(once, twice) and once is not None)
            )
            hidden = len([at for at in divisors if at is not None])
            divisors.append(growing[hidden] if divided and hidden < len(growing) else None)
            if divided:
                kinds.append(ROWS if divisors[-1] is None else MEAN)
                regular = False
            elif doubled and _doubles(once, twice) and (a.opaque or close(2 * a.factor, b.factor)):
                kinds.append(SUM)
            elif grows:
                kinds.append(MEAN)
            elif not a.opaque and (a.size != b.size or not a.size):
                kinds.append(SUM if close(a.factor, b.factor) else INVERSE)
            else:
                kinds.append(ROWS if more.from_batch[at] else FIXED)
        means = MEAN in kinds and {*kinds} <= {MEAN, FIXED}
        adds_up = regular and (means or {*kinds} == {SUM})
        forms = tuple((term.averaged, term.factor) for term in more.terms)
        return cls(tuple(kinds), clamped=clamped, adds_up=adds_up, divisors=tuple(divisors), forms=forms)


def kinds_by_looks(terms: Sequence[Term]) -> list[str]:
    """For terms that have not been compared. `sum * 0.01` looks like `sum * (1 / rows)`, and counts as a mean."""
    return [MEAN if t.averaged or t.divided else ROWS if t.opaque or abs(t.factor) != 1 else SUM for t in terms]


def _doubles(once: float | None, twice: float | None) -> bool:
    return once is not None and twice is not None and once != 0 and math.isclose(2 * once, twice, rel_tol=0.05)


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)
