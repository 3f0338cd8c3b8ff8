"""ZeRO's third stage, as in FSDP: each weight, its gradient and its state exist on one rank."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lean_trainer._costs.cost import Cost
from lean_trainer._costs.traffic import request_window
from lean_trainer._memory.sizes import format_bytes
from lean_trainer.strategies._registry import register
from lean_trainer.strategies._spreading import Spreading
from lean_trainer.strategies._streaming import Streaming, movable, streamed, working_bytes
from lean_trainer.strategies._weight_sources import OwnersSource
from lean_trainer.strategies.base import Setup, Situation, Strategy
from lean_trainer.strategies.shard_optimizer import ShardOptimizer

#: A smaller weight is not worth a message, and stays on every rank.
_FEWEST_ELEMENTS = {"cpu": 1 << 7, "cuda": 1 << 14}


@register
class ShardWeights(Spreading, Streaming):
    """A weight's owner sends it to all for each use, ahead of time."""

    name = "shard_weights"
    order = 16  # It leaves out what `offload_weights` has taken.
    conflicts = {
        **ShardOptimizer.conflicts,
        ShardOptimizer.name: "each is a way to use several ranks",
        "double_backward": "the gradient's own graph would keep every weight on every rank",
        "channels_last": "a weight travels in the order of its rows",
    }
    _sharded = _aside = True
    _leaves_model = False

    def options(self, situation: Situation) -> Sequence[Strategy]:
        found = movable(situation.model, situation._findings, _FEWEST_ELEMENTS[situation.device.type])
        names = {p: name for p, name in found.items() if name not in self._stay and p.is_contiguous()}
        dtypes = situation._measured.dtypes if situation._measured else {p: p.dtype for p in names}
        size = sum(parameter.numel() * dtypes[parameter].itemsize for parameter in names)
        return [option._with(_names=frozenset(names.values()), _bytes=size) for option in super().options(situation)]

    def estimate(self, cost: Cost) -> None:
        super().estimate(cost)
        if not self._idle:
            cost._keeping = dataclasses.replace(cost._keeping, fetched=cost._basis.parameters_named(self._names))

    def _effect(self) -> str:
        return (
            f"{format_bytes(self._bytes)} of weights, the gradients and the state are divided among {self._ranks} ranks"
        )

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        named = setup.model.named_parameters()
        names: dict[Tensor, str] = {
            p: name for name, p in named if name in self._names and p not in setup._keeping.away
        }
        with super().apply(setup):
            if self._idle or not names:
                yield
                return
            courier = setup._courier
            others = courier.of_others(names)
            setup._keeping = dataclasses.replace(setup._keeping, fetched=frozenset(names), elsewhere=others)

            @contextmanager
            def scattered() -> Iterator[None]:
                courier.scatter(others)
                yield

            if not setup.trial:
                setup._step_contexts.append(scattered)
            source = OwnersSource(self.name, setup.device, courier)
            window = request_window(working_bytes(setup, parameter) for parameter in names)
            with courier.carrying(names), streamed(setup, names, source, window):
                yield
