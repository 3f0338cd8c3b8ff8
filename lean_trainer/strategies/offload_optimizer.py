"""Keeps the optimizer state that does not fit in pinned host memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lean_trainer._costs.cost import Cost
from lean_trainer._errors import Unsuitable
from lean_trainer._memory.host import host_memory
from lean_trainer._memory.sizes import format_bytes
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy

_LEVELS = 24
_HOST_SHARE = 0.9


@register
class OffloadOptimizer(Strategy):
    """Streams part of the state and of the master bits through the card, which does the update."""

    name = "offload_optimizer"
    conflicts = {"whole_optimizer": "the optimizer must step all parameters in one call"}

    def __init__(self) -> None:
        self._fraction = 0.0
        self._bytes = 0

    def options(self, situation: Situation) -> Sequence[Strategy]:
        if situation.device.type == "cpu":
            return [self._with(_idle=True)]
        basis = situation._basis
        sizes = {basis.update(None, 1, level / _LEVELS).streamed: level / _LEVELS for level in range(1, _LEVELS + 1)}
        room = _HOST_SHARE * host_memory()[0] + sum(t.nbytes for t in basis.job.held() if t.is_pinned())
        if min(sizes) > room:
            raise Unsuitable(self.name, f"the host has only {format_bytes(room)} to spare")
        return [self._with(_fraction=fraction, _bytes=size) for size, fraction in sizes.items() if size <= room]

    def estimate(self, cost: Cost) -> None:
        cost._offloaded = self._fraction

    def describe(self) -> str:
        return f"{format_bytes(self._bytes)} of state lives on the host" if self._bytes else "no state to move"

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        setup._offloaded = self._fraction
        yield
