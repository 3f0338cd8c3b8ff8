"""Runs the update, or the gradient's norm, as the gradients arrive."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable
from lean_trainer._memory.meter import Meter
from lean_trainer._memory.storages import storage_ids
from lean_trainer._optim import gradients
from lean_trainer._optim.updater import Factor, Updater

NAME = "step_in_backward"


@contextmanager
def on_gradient(parameters: Iterable[Tensor], action: Callable[[Tensor], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for parameter in (parameter for parameter in parameters if parameter.requires_grad):
            hooks.callback(parameter.register_post_accumulate_grad_hook(action).remove)
        yield


def measure_only(loss: Tensor, parameters: list[Tensor]) -> Tensor:
    """The gradient's norm from a backward pass that keeps no gradient."""
    found: dict[Tensor, list[Tensor]] = {}

    def measure(parameter: Tensor) -> None:
        found[parameter] = gradients.norms([parameter])
        parameter.grad = None

    with on_gradient(parameters, measure):
        loss.backward()
    return gradients.total_norm([norm for parameter in parameters for norm in found.get(parameter, ())])


def backward_and_update(
    loss: Tensor, updater: Updater, meter: Meter, factor: Factor, *, checking: bool
) -> list[Tensor]:
    """An entry of a gradient that is not finite counts as zero. Returns the norms, unless a kernel sees to that."""
    buckets = updater.layout.buckets
    missing = [{part.parameter for part in bucket} for bucket in buckets]
    homes: dict[Tensor, list[int]] = {}
    for index, members in enumerate(missing):
        for parameter in members:
            homes.setdefault(parameter, []).append(index)
    arrived: set[Tensor] = set()
    norms: list[Tensor] = []
    guard = _LateReads()

    def step(index: int) -> None:
        members = [part.parameter for part in buckets[index]]
        with guard.suspended(), nullcontext() if checking else meter.committed():
            if not updater.layout.fused:
                norms.extend(gradients.norms(members))
                for grad in (p.grad for p in members if p.grad is not None and not p.grad.is_sparse):
                    grad.nan_to_num_(0, 0, 0)
            updater.step(index, factor)

    def arrive(parameter: Tensor) -> None:
        if parameter in arrived:
            raise Unsuitable(NAME, "a gradient arrives in several parts, as under reentrant checkpointing")
        arrived.add(parameter)
        if checking:
            guard.finished |= storage_ids(parameter)
        for index in homes[parameter]:
            missing[index].discard(parameter)
            if not missing[index]:
                step(index)

    with on_gradient(homes, arrive), guard if checking else nullcontext():
        loss.backward()
    for index, members in enumerate(missing):
        if members:  # Some of them had no gradient in this step.
            step(index)
    return norms


class _LateReads(_torch.TorchDispatchMode):
    """Finds a weight that the backward pass still reads after its gradient is complete."""

    supports_higher_order_operators = True  # A compiled backward pass replays random draws with one.

    def __init__(self) -> None:
        super().__init__()
        self.finished: set[int] = set()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        finished, self.finished = self.finished, set()
        try:
            yield
        finally:
            self.finished = finished

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(op, "is_view", False) and not self.finished.isdisjoint(storage_ids(args)):
            raise Unsuitable(NAME, "the backward pass reads a weight after that weight's gradient is complete")
        return op(*args, **(kwargs or {}))
