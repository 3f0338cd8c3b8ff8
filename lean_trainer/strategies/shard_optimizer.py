"""ZeRO's second stage: each gradient and its state exist on one rank."""

from lean_trainer.strategies._registry import register
from lean_trainer.strategies._spreading import Spreading


@register
class ShardOptimizer(Spreading):
    """A gradient goes to its parameter's owner as soon as it is complete. The owner updates it for all."""

    name = "shard_optimizer"
    conflicts = {
        **Spreading.conflicts,
        "ddp": "each is a way to use several ranks",
        "gradient_hook": "on_before_optimizer_step must see every gradient",
        "whole_optimizer": "the optimizer must step all parameters in one call",
    }
    _sharded = True

    def _effect(self) -> str:
        return f"gradients and optimizer state are divided among {self._ranks} ranks"
