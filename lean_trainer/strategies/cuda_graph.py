"""Replays blocks as CUDA graphs, where the host cannot launch their kernels fast enough."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.cost import Cost
from lean_trainer._memory import link
from lean_trainer.strategies._compiler import compiler_of
from lean_trainer.strategies._regions import with_regions
from lean_trainer.strategies._registry import register
from lean_trainer.strategies._replay import NAME, Replayer
from lean_trainer.strategies.base import Setup, Situation
from lean_trainer.strategies.compile import Tracing

_KIND_SECONDS = 2.0
#: A host that spends less of a step than this on launches does not hold the card up.
_BUSY_HOST = 0.35


@register
class CudaGraph(Tracing):
    """The code between the blocks, the loss and the update still run in Python, in every step."""

    name = NAME
    order = 26
    _rigid = True
    conflicts = {
        "offload_activations": "a graph keeps its own saved tensors",
        **dict.fromkeys(("offload_weights", "shard_weights"), "a graph reads each weight from a fixed address"),
    }

    def _obstacle(self, situation: Situation) -> str:
        if not link.is_remote(situation.device):
            return "there is no card"
        if situation.device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
            return "only torch's own allocator keeps a graph's memory between its replays"
        if situation._phased:
            return "several optimizers take turns"
        return "the batches vary in shape" if situation._findings.uneven else super()._obstacle(situation)

    def _could_help(self, cost: Cost) -> bool:
        return cost._times().host * cost._passes() > _BUSY_HOST * cost._seconds()

    def _effect(self) -> str:
        return "replays the kernels of the blocks" + "; not those that are recomputed" * (not self._inner_recompute)

    def _setup_seconds(self, basis: Basis) -> float:
        return 3.0 + _KIND_SECONDS * self._kinds_to_compile(basis)

    def _derive(self, basis: Basis) -> Basis:
        return basis if self._idle else with_regions(basis, self.name).replayed()

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._idle and link.is_remote(setup.device):
                compiler = stack.enter_context(compiler_of(setup, inner_recompute=self._inner_recompute))
                compiler.replayer = stack.enter_context(closing(Replayer(setup.model, setup.device)))
                setup.forward_contexts.append(compiler.replayer.forward_pass)
            yield
