"""Keeps weights on the host, so that a model larger than the budget trains."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lean_trainer._costs.cost import Cost
from lean_trainer._costs.update import fetch_window
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._optim.layout import SMALLEST_STREAMED, spread
from lean_trainer.strategies._registry import register
from lean_trainer.strategies._streaming import Streaming, movable, streamed, working_bytes
from lean_trainer.strategies._weight_sources import Source
from lean_trainer.strategies.base import Setup, Situation, Strategy

_LEVELS = 8
_FEWEST = SMALLEST_STREAMED // 4


@register
class OffloadWeights(Streaming):
    """Fetches a weight for each use, ahead of time. Its gradient and its optimizer state live with it."""

    name = "offload_weights"
    order = 15
    conflicts = {
        "whole_optimizer": "the optimizer must step all parameters in one call",
        "double_backward": "the gradient's own graph would keep every weight on the card",
    }
    _last_resort = True

    def options(self, situation: Situation) -> Sequence[Strategy]:
        found = movable(situation.model, situation._findings, _FEWEST)
        names = {parameter: name for parameter, name in found.items() if name not in self._stay}
        if not (link.is_remote(situation.device) and names):
            return [self._with(_idle=True)]
        dtypes = situation._measured.dtypes if situation._measured else {p: p.dtype for p in names}
        sizes = {parameter: parameter.numel() * dtypes[parameter].itemsize for parameter in reversed(names)}
        choices = (spread(sizes, level / _LEVELS) for level in range(1, _LEVELS + 1))
        by_size = {sum(sizes[parameter] for parameter in chosen): chosen for chosen in choices}
        return [self._with(_names=frozenset(map(names.get, by_size[size])), _bytes=size) for size in sorted(by_size)]

    def estimate(self, cost: Cost) -> None:
        cost._keeping = dataclasses.replace(cost._keeping, away=cost._basis.parameters_named(self._names))

    def describe(self) -> str:
        if not self._names:
            return "nothing to move"
        return f"{format_bytes(self._bytes)} of weights live on the host, with their gradients and state"

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        names = {p: name for p, name in movable(setup.model, setup._findings, _FEWEST).items() if name in self._names}
        if not (names and link.is_remote(setup.device)):
            yield
            return
        setup._keeping = dataclasses.replace(setup._keeping, away=frozenset(names))
        window = fetch_window(working_bytes(setup, parameter) for parameter in names)
        with streamed(setup, names, Source(self.name, setup.device), window):
            yield
