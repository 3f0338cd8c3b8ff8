"""Keeps weights on the host, so that a model larger than the budget trains."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor, nn

from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory import link
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._optim.layout import SMALLEST_STREAMED, spread
from lean_trainer._optim.weights import is_quantized
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.update import fetch_window
from lean_trainer._planner.strategy import BuiltInStrategy, PlanSituation, Strategy
from lean_trainer._step.model_state import ModelState
from lean_trainer._step.setup import StepSetup
from lean_trainer._step.weight_stream import HostSource, stream_weights
from lean_trainer.strategies.optimizer_memory import NEEDS_BUCKETS

_LEVELS = 8
_FEWEST_ELEMENTS = SMALLEST_STREAMED // 4
#: The estimate leaves out the host's time for each fetch, so streaming must be clearly faster to be chosen.
_AVERSION = 1.15


class OffloadWeights(BuiltInStrategy):
    """Prefetches a weight for each use. Its gradient and its optimizer state are offloaded with it."""

    name = "offload_weights"
    order = 15
    conflicts = NEEDS_BUCKETS | {"double_backward": "the gradient's own graph would keep every weight on the GPU"}
    needs_recheck = sets_placement = fetches_weights = is_last_resort = True
    noop_reason = "there is no GPU, or no weight large enough to offload"

    def __init__(self) -> None:
        self.streamed_names = self.resident_names = frozenset[str]()
        self._bytes = 0

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, Unsuitable) and not self.resident_names.issuperset(error.modules):
            return self.with_settings(resident_names=self.resident_names.union(error.modules))
        return None

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        if situation.state.weights.shards.shapes:
            return [self.with_settings(is_noop=True, noop_reason="the weights are sharded")]
        found = {p: name for p, name in _movable(situation.state).items() if name not in self.resident_names}
        if not (link.is_accelerator(situation.device) and found):
            return [self.with_settings(is_noop=True)]
        if situation.measured and not situation.measured.profile.trace.hooked:
            raise Unsuitable(self.name, "the model does not allow hooks on what it saves")
        dtypes = situation.measured.dtypes if situation.measured else {p: p.dtype for p in found}
        sizes = {parameter: parameter.numel() * dtypes[parameter].itemsize for parameter in reversed(found)}
        choices = (spread(sizes, level / _LEVELS) for level in range(1, _LEVELS + 1))
        names = {sum(sizes[p] for p in chosen): frozenset(found[p] for p in chosen) for chosen in choices}
        return [self.with_settings(streamed_names=names[size], _bytes=size) for size in sorted(names)]

    def estimate(self, cost: PlanCost) -> None:
        cost.placement = replace(cost.placement, offloaded_weights=cost.profiled.parameters_named(self.streamed_names))
        cost.aversion *= _AVERSION

    def _effect(self) -> str:
        text = f"offloads {format_bytes(self._bytes)} of weights, with their gradients and state"
        return text if self.streamed_names else ""

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        names = {p: name for p, name in _movable(setup.state).items() if name in self.streamed_names}
        if names and link.is_accelerator(setup.device) and not setup.state.weights.shards.shapes:
            setup.placement = replace(setup.placement, offloaded_weights=frozenset(names))
            stream_weights(setup, stack, names, HostSource(self.name, setup.device), fetch_window)


def _movable(state: ModelState) -> dict[Tensor, str]:
    """cuDNN wants a recurrent layer's weights in one buffer, and a quantized layer keeps its own."""
    fixed = {
        parameter
        for module in state.weights.modules()
        if isinstance(module, nn.RNNBase) or is_quantized(module) or getattr(module, "sparse", None) is True
        for parameter in module.parameters(recurse=False)
    }
    large = ((name, p) for p, name in state.named_parameters().items() if p.numel() >= _FEWEST_ELEMENTS)
    return {p: name for name, p in large if not (p in fixed or state.written.pins(p))}
