"""Compiles the blocks that a model repeats."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lean_trainer import _kernels
from lean_trainer._costs.basis import Basis
from lean_trainer.strategies._accelerator import Accelerator
from lean_trainer.strategies._compiler import InnerRecomputeFailed, compiler_of
from lean_trainer.strategies._regions import with_regions
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy

#: Starting the compiler, and compiling one kind of block.
_START_SECONDS, _KIND_SECONDS = 8.0, 10.0


class Tracing(Accelerator):
    """Runs blocks behind `torch.compile`'s guards, which notice whatever changes in the Python around them."""

    profiled = True
    order = 25
    _inner_recompute = True

    def _obstacle(self, situation: Situation) -> str:
        return "compiled code cannot be differentiated twice" if situation._twice else ""

    def _traced(self) -> Strategy | None:
        return None

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, InnerRecomputeFailed) and self._inner_recompute:
            return self._with(_inner_recompute=False)
        return super()._amended(error, required=required)

    def _kinds_to_compile(self, basis: Basis) -> int:
        with_regions(basis, self.name)
        return len(set(basis.job.findings.regions.values()))


@register
class Compile(Tracing):
    """Fused kernels take less time and save fewer tensors. Blocks of one kind share one compilation."""

    name = "compile"
    conflicts = dict.fromkeys(("offload_weights", "shard_weights"), "compiled code cannot fetch its weights")

    def _obstacle(self, situation: Situation) -> str:
        return super()._obstacle(situation) or (
            "" if _kernels.has_compiler(situation.device) else "no compiler is installed"
        )

    def _effect(self) -> str:
        return "fuses the kernels of the blocks" + "; recomputes them from outside" * (not self._inner_recompute)

    def _setup_seconds(self, basis: Basis) -> float:
        return 3.0 if basis.job.findings.compiled else _START_SECONDS + _KIND_SECONDS * self._kinds_to_compile(basis)

    def _derive(self, basis: Basis) -> Basis:
        return basis if self._idle else with_regions(basis, self.name).fused()

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        with nullcontext() if self._idle else compiler_of(setup, inner_recompute=self._inner_recompute) as compiler:
            if compiler:
                compiler.fuses = True
            yield
