"""Keeps the optimizer state that does not fit in pinned host memory."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lean_trainer._costs.cost import Cost
from lean_trainer._memory import link
from lean_trainer._optim.layout import Keeping
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy

_LEVELS = 32


@register
class OffloadOptimizer(Strategy):
    """Streams part of the state and of the master bits through the card, which does the update."""

    name = "offload_optimizer"
    _keeps = _training_only = True
    conflicts = {"whole_optimizer": "the optimizer must step all parameters in one call"}

    def __init__(self) -> None:
        self._fraction = 0.0

    def options(self, situation: Situation) -> Sequence[Strategy]:
        if not link.is_remote(situation.device):
            return [self._with(_idle=True)]
        if not situation._basis.update(None, 1, Keeping(1.0)).streamed:
            return [self._with(_idle=True)]
        return [self._with(_fraction=level / _LEVELS) for level in range(1, _LEVELS + 1)]

    def estimate(self, cost: Cost) -> None:
        cost._keeping = dataclasses.replace(cost._keeping, offloaded=self._fraction)

    def describe(self) -> str:
        return (
            "no state to move"
            if self._idle or not self._fraction
            else f"{self._fraction:.0%} of the state lives on the host"
        )

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        setup._keeping = dataclasses.replace(setup._keeping, offloaded=self._fraction)
        yield
