"""Keeps the optimizer's running averages in 8 bits."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lean_trainer._costs.cost import Cost
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy


@register
class State8Bit(Strategy):
    """The same optimizer with the same settings. It sees fp32 state, a bucket at a time."""

    name = "state_8bit"
    _keeps = _training_only = True
    fidelity = "compressed"
    conflicts = {"whole_optimizer": "the optimizer must step all parameters in one call"}

    def options(self, situation: Situation) -> Sequence[Strategy]:
        job = situation._basis.job
        footprints = job.optimizer_facts().footprints
        return [self._with(_idle=not any(footprints[parameter].packable for parameter in job.trainable()))]

    def estimate(self, cost: Cost) -> None:
        cost._keeping = dataclasses.replace(cost._keeping, packed=not self._idle)

    def describe(self) -> str:
        return (
            "no effect: there is no large, contiguous running average" if self._idle else "running averages in 8 bits"
        )

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        setup._keeping = dataclasses.replace(setup._keeping, packed=not self._idle)
        yield
