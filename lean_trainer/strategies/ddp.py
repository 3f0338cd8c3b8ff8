"""Data parallelism with everything on every rank."""

from lean_trainer.strategies._registry import register
from lean_trainer.strategies._spreading import Spreading


@register
class DDP(Spreading):
    """Each rank has the whole model and all state. Gradients are summed while the backward pass runs."""

    name = "ddp"
    conflicts = {**Spreading.conflicts, "sharded_state": "each rank has only its own share of the state by now"}
    _sharded = False

    def _effect(self) -> str:
        return f"sums the gradients of {self._ranks} ranks"
