"""Runs the update, or takes the gradient's norm, as the gradients arrive."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory.link import Readback
from lean_trainer._core.memory.meter import Meter
from lean_trainer._core.memory.storages import storage_ids
from lean_trainer._optim import gradients
from lean_trainer._optim.gradients import on_gradient
from lean_trainer._optim.layout import Part
from lean_trainer._optim.updater import Factor, Updater

NAME = "step_in_backward"


def measure_only(loss: Tensor, parameters: list[Tensor]) -> Tensor:
    """The gradient's norm from a backward pass that keeps no gradient."""
    found: dict[Tensor, list[Tensor]] = {}

    def measure(parameter: Tensor) -> None:
        found[parameter], parameter.grad = gradients.norms([parameter]), None

    with on_gradient(parameters, measure):
        loss.backward()
    return gradients.total_norm([norm for parameter in parameters for norm in found.get(parameter, ())])


class GradientCheck:
    """Looks at each bucket's new gradients before its update, and stops the update at the first that is not finite.

    From there on the factor is NaN. Each parameter keeps the factor of its first bucket, so it is updated whole or not
    at all.
    """

    def __init__(self, updater: Updater, factor: Factor, device: torch.device) -> None:
        self._updater, self._unchecked = updater, set(updater.layout.parameters)
        self._factor = factor.to(device) if isinstance(factor, Tensor) else factor
        self._norms: list[Tensor] = []
        self._result: Readback | None = None

    def __call__(self, bucket: list[Part]) -> None:
        # The updater takes a gradient from its parameter in the first bucket that needs it.
        new = {part.parameter: grad for part in bucket if (grad := part.parameter.grad) is not None}
        if new and isinstance(self._factor, Tensor):
            if len(new) > 2 or any(grad.is_sparse for grad in new.values()):
                norms = [gradients.total_norm(gradients.norms(new))]
            else:  # A norm for each then takes fewer launches than one of them all.
                norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in new.values()]
            self._factor = torch.addcmul(self._factor, norms[0], norms[-1], value=0)  # NaN unless both are finite.
            self._norms += norms
        elif new:
            self._norms.append(gradients.total_norm(gradients.norms(new)).cpu())  # Waits for the device.
            self._factor += 0 * float(self._norms[-1])
            if math.isnan(self._factor):
                gradients.clear(new)
        self._updater.factors.update(dict.fromkeys(new, self._factor))
        self._unchecked.difference_update(part.parameter for part in bucket)
        if not (self._unchecked or self._result):  # Ahead of the last updates, which the host then need not wait for.
            self._result = Readback({"factor": self._factor, "norm": gradients.total_norm(self._norms)})

    def norm(self) -> float:
        return self._result.wait()["norm"] if self._result else 0.0  # Waits for the device.

    def failed(self) -> bool:
        return self._result is not None and math.isnan(self._result.wait()["factor"])  # Waits for the device.

    def passed(self) -> set[Tensor]:
        """The parameters that have been updated."""
        factors = Readback(self._updater.factors).wait()  # Waits for the device.
        return {parameter for parameter, factor in factors.items() if not math.isnan(factor)}


def backward_and_update(
    loss: Tensor, updater: Updater, meter: Meter, factor: Factor, check: GradientCheck | None, *, checking: bool
) -> None:
    """`checking` is for a trial, which looks for weights that are read after their update."""
    buckets, pending = updater.layout.buckets, dict(updater.layout.buckets_of)
    missing = list(map(len, buckets))
    guard = _LateReads()

    def step(index: int) -> None:
        with guard.suspended() if checking else meter.committed():
            if check:
                check(buckets[index])
            updater.step(index, factor)

    def arrive(parameter: Tensor) -> None:
        if parameter not in pending:
            raise Unsuitable(NAME, "a gradient arrives in several parts, as under reentrant checkpointing")
        if checking:
            guard.finished |= storage_ids(parameter)
        for index in pending.pop(parameter):
            missing[index] -= 1
            if not missing[index]:
                step(index)

    with on_gradient(pending, arrive), guard if checking else nullcontext():
        loss.backward()
    for index, count in enumerate(missing):
        if count:  # Some of its parameters had no gradient in this step.
            step(index)


class _LateReads(_torch.DispatchMode):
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
