"""Keeps activations on the host until the backward pass needs them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lean_trainer._costs.cost import Cost
from lean_trainer._errors import Unsuitable
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer.strategies._registry import register
from lean_trainer.strategies._stash import Stash
from lean_trainer.strategies.base import Setup, Situation, Strategy

#: The milder option takes this share of what a plain pass saves.
_SHARE = 0.25


@register
class OffloadActivations(Strategy):
    """Copies what the forward pass saves, and the inputs of recomputed blocks, to the host and back."""

    name = "offload_activations"
    _training_only = True
    conflicts = {"double_backward": "the forward pass reads what it has saved"}

    def __init__(self) -> None:
        self._quota = 0.0

    def options(self, situation: Situation) -> Sequence[Strategy]:
        if not link.is_remote(situation.device):
            return [self._with(_idle=True)]
        if not situation._basis.profile.trace.hooked:
            raise Unsuitable(self.name, "the model does not allow hooks on what it saves")
        everything = situation._basis.profile.parked((), 1.0, math.inf).total
        if not everything:
            return [self._with(_idle=True)]
        return [self._with(_quota=quota) for quota in (_SHARE * everything, math.inf)]

    def estimate(self, cost: Cost) -> None:
        cost._parked = self._quota

    def describe(self) -> str:
        if self._quota in (0, math.inf):
            return "saved tensors wait on the host" if self._quota else "nothing to move"
        return f"the first {format_bytes(self._quota)} of saved tensors wait on the host"

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        if self._quota:
            stash = Stash(setup.model, setup.device, self._quota)
            setup.forward_contexts.append(stash.forward_pass)
            setup._holders.append(stash.hold)
        yield
