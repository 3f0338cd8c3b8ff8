"""Runs the update, or the gradient's norm, as the gradients arrive."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable
from lean_trainer._memory.link import Readback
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


class GradientCheck:
    """Looks at each bucket's new gradients before its update, and stops the update at the first that is not finite.

    A parameter that spans several buckets is updated whole or not at all.
    """

    def __init__(self, updater: Updater, factor: Factor, device: torch.device) -> None:
        self._updater = updater
        self._waiting = set(updater.layout.parameters)
        self._passed: list[Tensor] = []
        self._failed = False
        self._verdict: Readback | None = None
        self._gate = factor.to(device) if isinstance(factor, Tensor) else None
        self._zero = None if self._gate is None else torch.zeros_like(self._gate)

    def __call__(self, members: list[Tensor]) -> None:
        new = [parameter for parameter in members if parameter in self._waiting]
        if not new:
            return
        self._waiting.difference_update(new)
        new = [parameter for parameter in new if parameter.grad is not None]
        if self._gate is None or self._zero is None:
            # Waits for the device.
            self._failed = self._failed or not math.isfinite(gradients.total_norm(gradients.norms(new)))
            if self._failed:
                gradients.clear(new)
            else:
                self._passed += new
            return
        self._gate = gradients.shut_unless_finite(self._gate, new, self._zero)
        self._updater.gates.update(dict.fromkeys(new, self._gate))
        if not self._waiting:  # Ahead of the last updates, which the host then need not wait for.
            self._verdict = Readback({None: self._gate})

    def failed(self) -> bool:
        return (
            self._failed if self._verdict is None else math.isnan(self._verdict.wait()[None])
        )  # Waits for the device.

    def passed(self) -> set[Tensor]:
        """The parameters that have been updated."""
        gates = Readback(self._updater.gates).wait()  # Waits for the device.
        return {*self._passed, *(parameter for parameter, gate in gates.items() if not math.isnan(gate))}


def backward_and_update(
    loss: Tensor, updater: Updater, meter: Meter, factor: Factor, check: GradientCheck | None, *, checking: bool
) -> None:
    """`checking` is for a trial, which looks for weights that are read after their update."""
    buckets = updater.layout.buckets
    missing = [{part.parameter for part in bucket} for bucket in buckets]
    homes: dict[Tensor, list[int]] = {}
    for index, members in enumerate(missing):
        for parameter in members:
            homes.setdefault(parameter, []).append(index)
    arrived: set[Tensor] = set()
    guard = _LateReads()

    def step(index: int) -> None:
        with guard.suspended(), nullcontext() if checking else meter.committed():
            if check:
                check([part.parameter for part in buckets[index]])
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
