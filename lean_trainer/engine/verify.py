"""Compares a plan's step with the plain one, on the user's own model and batch."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import trees
from lean_trainer._optim.gradients import on_gradient
from lean_trainer._optim.updater import DryRunUpdater
from lean_trainer._planner.checks.row_flow import DisableRandomness
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.sandbox import released, sandbox
from lean_trainer._step.forward import Forward, applied, arranged
from lean_trainer._step.job import Job
from lean_trainer._step.train_step import prepared

#: The relative difference that rounding explains, in fp32 and in 16 bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1
_SLICE = 1 << 12


@dataclass(frozen=True)
class Verification:
    """Relative differences between the plan's step and the plain one. True if rounding explains them."""

    loss: float
    gradients: float
    buffers: float
    tolerance: float
    details: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(difference <= self.tolerance for difference in (self.loss, self.gradients, self.buffers))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "matches" if self.ok else "DIFFERS from"
        rows = [f"  {name:<9}  {getattr(self, name):.2e}" for name in ("loss", "gradients", "buffers")]
        head = f"The plan {verdict} the plain step. Relative differences, against a tolerance of {self.tolerance:g}:"
        return "\n".join([head, *rows, *(f"  {detail}" for detail in self.details)])


class _ReferenceFile:
    """The plain step's tensors, in a temporary file because the budget has no room for them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._starts: dict[str, int] = {}
        self._sizes: dict[str, float] = {}
        self._errors: dict[str, float] = {}

    def close(self) -> None:
        self._file.close()

    def add(self, name: str, tensor: Tensor) -> None:
        known = name in self._starts
        start, self._sizes[name] = self._starts.setdefault(name, self._file.seek(0, 2)), 0.0
        for offset, part in _slices(tensor):
            total = part + self._read(start + offset, part) if known else part
            self._file.seek(start + offset)
            self._file.write(total.numpy().tobytes())
            self._sizes[name] += _square(total)

    def compare(self, name: str, tensor: Tensor, factor: float = 1.0) -> None:
        start = self._starts.get(name)
        self._errors[name] = sum(
            _square(part * factor - (0 if start is None else self._read(start + offset, part)))
            for offset, part in _slices(tensor)
        )

    def difference(self) -> tuple[float, str | None]:
        """The relative difference over all tensors, and the name of the one that adds most to it."""
        errors = self._sizes | self._errors  # What the plan did not produce is missing whole.
        worst = max(errors, key=errors.__getitem__, default=None)
        return _ratio(math.sqrt(sum(errors.values())), math.sqrt(sum(self._sizes.values()))), worst

    def _read(self, position: int, like: Tensor) -> Tensor:
        self._file.seek(position)
        return torch.frombuffer(bytearray(self._file.read(like.nbytes)), dtype=like.dtype)


def _slices(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    length, dtype = max(_SLICE, len(flat) // 32), torch.promote_types(tensor.dtype, torch.float32)
    for start in range(0, len(flat), length):
        yield start * dtype.itemsize, flat[start : start + length].resolve_conj().to("cpu", dtype)


def _square(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) ** 2


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def verify(job: Job, plan: Plan, batch: Any) -> Verification:
    batch, rows = trees.detached(batch), job.splitter.rows(batch)
    counts = [rows]
    while counts[-1] >= 4:
        counts.append(counts[-1] // 2)
    for count in counts:
        sample = batch if count == rows else job.splitter.head(batch, count)
        try:
            found = _compare(job, plan, sample, on_host=False)
        except Exception as error:
            if count == rows and not isinstance(error, torch.OutOfMemoryError):
                raise
            released(error)
        else:
            note = f"on {job.splitter.rows(sample)} of {rows} rows, since the plain step does not fit the budget"
            return found if count == rows else replace(found, details=(*found.details, note))
    found = _compare(job, plan, batch, on_host=True)
    return replace(found, details=(*found.details, "the plain step ran on the host, outside the budget"))


def _compare(job: Job, plan: Plan, batch: Any, *, on_host: bool) -> Verification:
    # Other devices, formats and microbatches draw other random numbers.
    steady = job.facts.random and (plan.fidelity != "exact" or (on_host and job.device.type != "cpu"))
    randomness = DisableRandomness if steady else nullcontext
    names: dict[Tensor, str] = {parameter: name for name, parameter in job.model.named_parameters()}
    with closing(_ReferenceFile()) as grads, closing(_ReferenceFile()) as buffers:

        def record(parameter: Tensor) -> None:
            assert parameter.grad is not None
            grads.add(names[parameter], parameter.grad)
            parameter.grad = None

        room = None if on_host else job.meter.room
        with job.runtime.on_host(on_host), applied(job, (), trial=False) as setup, job.meter.measure(room):
            trainable = [parameter for parameter in job.optim.trainable() if parameter in names]
            with arranged(job, setup), sandbox(job, setup, [batch]), randomness(), on_gradient(trainable, record):
                loss = Forward(job, setup)(batch).value
                loss.backward()
                expected = loss.item()
                del loss
                for name, buffer in job.model.named_buffers():
                    buffers.add(name, buffer)

        with (
            job.meter.measure(job.meter.room),
            prepared(
                job, [s for s in plan.strategies if not s.is_distributed], bucketing=plan.bucketing, trial=True
            ) as step,
        ):
            assert isinstance(step.updater, DryRunUpdater)
            step.updater.only_observe(
                lambda p, grad, factor: grads.compare(names[p], grad, factor) if p in names else None
            )
            step.clip_norm = None
            if steady:  # The draws of compiled code cannot be held constant.
                step.setup.step_contexts.clear()
            if step.setup.microbatch_rows is not None:  # Fewer rows must still be split.
                step.setup.microbatch_rows = min(step.setup.microbatch_rows, -(-job.splitter.rows(batch) // 2))
            while True:
                with sandbox(job, step.setup, [batch]), randomness():
                    actual = step.run([batch]).loss
                    for name, buffer in job.model.named_buffers():
                        buffers.compare(name, buffer)
                if math.isfinite(grads.difference()[0]) or not (step.scale and step.scale.back_off()):
                    break
        (gradient_error, worst), (buffer_error, _) = grads.difference(), buffers.difference()

    details = [f"the largest part is in {worst}"] if gradient_error else []
    details += ["any random draws were held constant on both sides"] * steady
    tolerance = _TOLERANCE if step.setup.compute_dtype is None else _HALF_TOLERANCE
    return Verification(
        _ratio(abs(actual - expected), abs(expected)), gradient_error, buffer_error, tolerance, tuple(details)
    )
