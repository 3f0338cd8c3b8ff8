"""What the ways of training on several ranks share. A plan for several has exactly one of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

from lean_trainer._costs.cost import Cost
from lean_trainer.strategies.base import Setup, Situation, Strategy


class Spreading(Strategy):
    profiled = False
    _spreads = _keeps = _training_only = _leaves_model = True
    conflicts = {
        "step_in_backward": "a gradient is not complete until every rank has added to it",
        "graph_optimizer": "the gradient's own graph cannot travel between ranks",
    }
    _sharded: ClassVar[bool]
    _ranks = 0

    def options(self, situation: Situation) -> Sequence[Strategy]:
        world = situation._world
        return [self._with(_ranks=world.size, _idle=not world.joined)]

    def estimate(self, cost: Cost) -> None:
        if not self._idle:
            cost._spread, cost._keeping = True, replace(cost._keeping, sharded=self._sharded)

    def describe(self) -> str:
        return "no effect: there is one process" if self._idle else self._effect() if self._ranks else ""

    def _effect(self) -> str:
        raise NotImplementedError

    def _customary(self, options: Sequence[Strategy]) -> Strategy:
        return options[0]

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        if not self._idle:
            setup._spread, setup._keeping = True, replace(setup._keeping, sharded=self._sharded)
        yield
