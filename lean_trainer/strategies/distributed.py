"""The ways to train on several ranks. A plan for several has exactly one of them."""

from collections.abc import Sequence
from dataclasses import replace

from lean_trainer._core.errors import Unsuitable
from lean_trainer._planner.strategy import BuiltInStrategy, CostOrSetup, PlanSituation, Strategy
from lean_trainer._step.setup import Sharding
from lean_trainer.strategies.optimizer_memory import NEEDS_BUCKETS

_RIVAL = "each is a way to use several ranks"
#: Stands for all weights among the names of those that are gathered for a whole pass.
_ALL = "*"


class DistributedStrategy(BuiltInStrategy):
    is_distributed = sets_placement = training_only = True
    conflicts = {
        "step_in_backward": "a gradient is not complete until every rank has added to it",
        "graph_optimizer": "the gradient's own graph cannot travel between ranks",
    }
    noop_reason = "there is one process"
    _world_size = 0

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        if situation.world.joined:
            self._check(are_sharded=situation.state.weights.shards.is_open)
        return [self.with_settings(_world_size=situation.world.size, is_noop=not situation.world.joined)]

    def _check(self, *, are_sharded: bool) -> None:
        if are_sharded:
            raise Unsuitable(self.name, "the weights are sharded, which is faster here or the only way to fit")

    def default_option(self, options: Sequence[Strategy]) -> Strategy:
        """The planner offers all the ways together, the simplest first."""
        return options[0]

    def _configure(self, plan: CostOrSetup) -> None:
        plan.spread = True

    def describe(self) -> str:
        return super().describe() if self._world_size else ""


class DDP(DistributedStrategy):
    """`DistributedDataParallel`. Each rank has the whole model and all state."""

    name = "ddp"
    patches_nothing = True
    conflicts = DistributedStrategy.conflicts | {"sharded_state": "each rank now has only its shard of the state"}

    def _effect(self) -> str:
        return f"sums the gradients of {self._world_size} ranks"


class FullyShard(DistributedStrategy):
    shards = needs_recheck = True
    conflicts = DistributedStrategy.conflicts | {
        "ddp": _RIVAL,
        **NEEDS_BUCKETS,
        "whole_parameters": "the optimizer must see all rows of a weight at once",
        "factored_optimizer": "it must see all rows of a weight at once",
        "stateless_optimizer": "it must see all rows of a weight at once",
        "gradient_hook": "on_before_optimizer_step must see every gradient",
    }
    waived_alone = frozenset({"whole_parameters", "factored_optimizer", "stateless_optimizer"})
    _reshards: bool

    def _check(self, *, are_sharded: bool) -> None:
        if not are_sharded:
            raise Unsuitable(self.name, "the weights are whole, since ddp fits and is taken to be faster")

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        """A weight that its block cannot gather for itself is gathered for the whole pass."""
        names = error.modules if isinstance(error, Unsuitable) else ()
        if self.resident_names.issuperset(names):
            names = (_ALL,)
        return (
            None if _ALL in self.resident_names else self.with_settings(resident_names=self.resident_names.union(names))
        )

    def _configure(self, plan: CostOrSetup) -> None:
        in_root = None if _ALL in self.resident_names else self.resident_names
        plan.spread, plan.sharding = True, Sharding(self.name, self._reshards, in_root)
        plan.placement = replace(plan.placement, sharded=True)

    def _effect(self) -> str:
        held = "for each block" if self._reshards and _ALL not in self.resident_names else "once a pass"
        return f"weights, gradients and state are sharded over {self._world_size} ranks; weights are gathered {held}"


class ShardOptimizer(FullyShard):
    """`fully_shard` with `reshard_after_forward=False`, as in ZeRO's second stage."""

    name = "shard_optimizer"
    _reshards = False

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        """FSDP2 would take a backward pass inside the loss for the last one through a block."""
        in_root = frozenset({_ALL}) if situation.double_backward else self.resident_names
        return [option.with_settings(resident_names=in_root) for option in super().options(situation)]


class ShardWeights(FullyShard):
    """`fully_shard` on the model's blocks, as in ZeRO's third stage."""

    name = "shard_weights"
    conflicts = FullyShard.conflicts | {
        ShardOptimizer.name: _RIVAL,
        "double_backward": "the gradient's own graph would keep every weight on every rank",
    }
    _reshards = True
