"""The ladder from AdamW down to no state: other algorithms, for when nothing else fits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from torch.optim import Optimizer

from lean_trainer._costs.cost import Cost
from lean_trainer._job import Replacement
from lean_trainer._optim.normalized import Normalized
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy


class _Rung(Strategy):
    fidelity = "any"
    _permanent = True
    _training_only = True
    conflicts = {"phases": "one replacement cannot stand for all of them"}
    #: A step further from the user's algorithm is worth less, as if it took this much longer.
    _discount: ClassVar[float]

    @staticmethod
    def _replace(optimizer: Optimizer) -> Optimizer:
        raise NotImplementedError

    def options(self, situation: Situation) -> Sequence[Strategy]:
        return [self._with(_automatic=not situation._own_optimizer)]

    def estimate(self, cost: Cost) -> None:
        cost._replacement = self._replace
        cost._aversion *= self._discount

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        setup._replacement = self._replace
        yield


def replacement_by(strategy: Strategy | None) -> Replacement | None:
    return strategy._replace if isinstance(strategy, _Rung) else None


@register
class FactoredOptimizer(_Rung):
    """Replaces the optimizer by one without momentum that keeps one number a row and one a column."""

    name = "factored_optimizer"
    _discount = 1.5

    @staticmethod
    def _replace(optimizer: Optimizer) -> Optimizer:
        return Normalized(optimizer, remember=True)

    def describe(self) -> str:
        return "another optimizer: Adafactor's factored second moments, without momentum"


@register
class StatelessOptimizer(_Rung):
    """Replaces the optimizer by one that normalises each gradient by its own rows and columns."""

    name = "stateless_optimizer"
    conflicts = {**_Rung.conflicts, "factored_optimizer": "each replaces the optimizer"}
    _discount = 4.0

    @staticmethod
    def _replace(optimizer: Optimizer) -> Optimizer:
        return Normalized(optimizer, remember=False)

    def describe(self) -> str:
        return "another optimizer: normalised gradient descent, without state"
