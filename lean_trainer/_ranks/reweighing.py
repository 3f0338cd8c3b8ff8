"""A rank's gradient has one weight, but each term of its loss may have another share of the joined batch's count."""

import functools
import math
import warnings
from collections.abc import Sequence

from torch import Tensor

from lean_trainer._losses.tally import Sums
from lean_trainer._losses.terms import Term


def reweigh(terms: Sequence[Term], ours: Sums, everyones: Sequence[Sums]) -> None:
    """Call it before the last backward pass. It scales each term where it enters the graph."""
    having = [sums for sums in everyones if sums.passes]
    if len(having) < 2:
        return
    if any(sums.unclear for sums in having):
        _warn("The loss adds up sums of which some may not grow with the batch, such as a penalty on the weights")
    if len({len(sums.terms) for sums in having}) > 1:
        _warn("The loss has other terms on one rank than on another")
        return
    count, totals = sum(sums.count for sums in having), list(map(sum, zip(*(s.terms for s in having), strict=True)))

    def ratios(sums: Sums) -> list[float]:
        shares = (own / total if total else sums.count / count for own, total in zip(sums.terms, totals, strict=True))
        return [share * count / sums.count if sums.count else math.inf if share else 1.0 for share in shares]

    off = [sums for sums in having if count and not all(math.isclose(r, 1, rel_tol=1e-5) for r in ratios(sums))]
    if any(sums.passes > 1 or not sums.count for sums in off):
        _warn("The terms of the loss have counts that are out of proportion between the ranks")
    elif off and terms:
        for node, ratio in dict(zip((term.node for term in terms), ratios(ours), strict=True)).items():
            node.register_prehook(functools.partial(_scaled, ratio))


def _scaled(ratio: float, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(grad * ratio for grad in grads)


def _warn(cause: str) -> None:
    warnings.warn(
        f"{cause}, so the gradient may differ from that of the joined batch. Make each term a mean over the rows, or "
        "return the count that the whole loss is a mean over as 'weight'.",
        stacklevel=2,
    )
