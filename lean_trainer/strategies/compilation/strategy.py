"""`compile` and `cuda_graph`, which both work on regions."""

from contextlib import ExitStack, closing

import torch

from lean_trainer._core import kernels
from lean_trainer._core.memory import link
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.strategy import PlanSituation, SpeedStrategy, Strategy
from lean_trainer._step.setup import StepSetup
from lean_trainer.strategies.compilation.compiler import FailedWithoutGrad, InnerRecomputeFailed, install_compiler
from lean_trainer.strategies.compilation.graph_runner import NAME, CudaGraphRunner
from lean_trainer.strategies.compilation.regions import COMPILE, with_regions

#: Starting the compiler, compiling one kind of region, and capturing one.
_START_SECONDS, _COMPILE_SECONDS, _CAPTURE_SECONDS = 8.0, 10.0, 2.0
#: A host that spends less of a step than this on launches does not hold the GPU up.
_BUSY_HOST = 0.35


class _TracingStrategy(SpeedStrategy):
    """Runs regions behind `torch.compile`'s guards, which notice whatever changes in the Python around them."""

    _inner_recompute = True

    def obstacle(self, situation: PlanSituation) -> str:
        return "compiled code cannot be differentiated twice" if situation.double_backward else ""

    def profiled_as(self) -> Strategy | None:
        return None

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, InnerRecomputeFailed) and self._inner_recompute:
            return self.with_settings(_inner_recompute=False)
        return super().amended_for(error, required=required)

    def _count_kinds(self, profiled: ProfiledStep) -> int:
        with_regions(profiled, self.name)
        return len(set(profiled.job.facts.compilation.regions.values()))


class Compile(_TracingStrategy):
    """Fused kernels take less time and save fewer tensors. Blocks of one kind share one compilation."""

    name = COMPILE
    order = 25
    _without_grad = _recomputing = True

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, FailedWithoutGrad) and self._without_grad:
            return self.with_settings(_without_grad=False)
        if "inplace operation" in str(error) and self._recomputing:  # As when a block's input gets its result added.
            return self.with_settings(_recomputing=False)
        return super().amended_for(error, required=required)

    def obstacle(self, situation: PlanSituation) -> str:
        missing = "" if kernels.has_compiler(situation.device) else "no compiler is installed"
        return super().obstacle(situation) or missing

    def _effect(self) -> str:
        text = "fuses the kernels of the blocks" + "; not of those under no_grad" * (not self._without_grad)
        text += "; saves each product's input" * (not self._recomputing)
        return text + "; recomputes them from outside" * (not self._inner_recompute)

    def setup_seconds(self, profiled: ProfiledStep) -> float:
        if profiled.job.facts.compilation.compiled:
            return super().setup_seconds(profiled)
        return _START_SECONDS + _COMPILE_SECONDS * self._count_kinds(profiled)

    def derive_profile(self, profiled: ProfiledStep) -> ProfiledStep:
        return profiled if self.is_noop else with_regions(profiled, self.name).fused()

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        compiler = install_compiler(setup, stack, inner_recompute=self._inner_recompute)
        compiler.fuses, compiler.without_grad, compiler.recomputing = True, self._without_grad, self._recomputing


class CudaGraph(_TracingStrategy):
    """Replays blocks as CUDA graphs. The code between them, the loss and the update still run in Python."""

    name = NAME
    order = 26
    needs_static_graph = True
    conflicts = {
        "offload_activations": "a graph keeps its own saved tensors",
        "offload_weights": "a graph reads each weight from a fixed address",
    }

    def obstacle(self, situation: PlanSituation) -> str:
        if not link.is_accelerator(situation.device):
            return "there is no GPU"
        if situation.device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
            return "only torch's own allocator keeps a graph's memory between its replays"
        if situation.state.weights.shards.shapes:
            return "a graph reads each weight from a fixed address, and a gathered weight has none"
        if situation.has_phases:
            return "several optimizers take turns"
        return "the batches vary in shape" if situation.facts.uneven else super().obstacle(situation)

    def could_help(self, cost: PlanCost) -> bool:
        return cost.times().host * cost.passes() > _BUSY_HOST * cost.seconds()

    def _effect(self) -> str:
        return "replays the blocks as CUDA graphs" + "; not those that are recomputed" * (not self._inner_recompute)

    def setup_seconds(self, profiled: ProfiledStep) -> float:
        return super().setup_seconds(profiled) + _CAPTURE_SECONDS * self._count_kinds(profiled)

    def derive_profile(self, profiled: ProfiledStep) -> ProfiledStep:
        return profiled if self.is_noop else with_regions(profiled, self.name).replayed()

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        if link.is_accelerator(setup.device):
            compiler = install_compiler(setup, stack, inner_recompute=self._inner_recompute)
            compiler.graph_runner = stack.enter_context(closing(CudaGraphRunner(setup.model, setup.device)))
            setup.forward_contexts.append(compiler.graph_runner.forward_pass)
