"""Updates each weight as soon as its gradient is complete."""

from collections.abc import Iterator
from contextlib import contextmanager

from lean_trainer._costs.cost import Cost
from lean_trainer._optim.in_backward import NAME
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Strategy


@register
class StepInBackward(Strategy):
    """The gradients never exist all at once. With `clip_norm`, a first pass measures their norm."""

    name = NAME
    _training_only = True
    _checked = True
    conflicts = {
        "microbatch": "a gradient is not complete until the last piece",
        "accumulate": "a gradient is not complete until the last batch",
        "loss_scaling": "an overflow must be known before any weight changes",
        "gradient_hook": "on_before_optimizer_step must see every gradient at once",
        "hidden_state_and_norm": "the gradient's norm would take a second pass",
        "whole_optimizer": "the optimizer must step all parameters in one call",
    }

    def estimate(self, cost: Cost) -> None:
        cost._in_backward = True

    def describe(self) -> str:
        return "frees each gradient as soon as it is used"

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        setup._in_backward = True
        yield
