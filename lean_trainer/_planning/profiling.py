"""Measures the step under one set of profiled strategies, on a few rows of the batch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _batches
from lean_trainer._costs.basis import Basis
from lean_trainer._costs.machine import machine_for
from lean_trainer._costs.profile import Profile
from lean_trainer._costs.trace import Trace, Tracer
from lean_trainer._errors import StartOver, Unsuitable
from lean_trainer._forward import Forward, applied, arrange, working_dtypes
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._modes import eval_mode
from lean_trainer._planning.repeatability import check_state
from lean_trainer._planning.sandbox import Effects, leaving_no_trace, released, sandbox
from lean_trainer._uploads import landing_bytes
from lean_trainer.strategies.base import Setup, Strategy

#: The share of the activations' memory that is spent on copies of what a later pass may come to change.
_CHEAP_COPY = 0.03


def profile(
    job: Job,
    strategies: Sequence[Strategy],
    batch: Any,
    limit: int | None,
    *,
    whole: bool = False,
    on_host: bool = False,
) -> Basis:
    """Raises `torch.OutOfMemoryError` if not even one row's working set fits."""
    rows = job.cutter.rows(batch)
    if not rows:
        raise ValueError("The batch to plan for has no rows. Have the loader leave out empty batches.")
    machine = machine_for(job.device)
    failure: Exception | None = None
    cut_failed = False

    def run(count: int) -> tuple[int, Setup, dict[Tensor, torch.dtype], tuple[Trace, Effects, bool]]:
        if count < job.cutter.rows(batch):
            sample = job.cutter.head(batch, count)
            count = job.cutter.rows(sample)
        else:
            sample = batch
        with job.on_host(on_host), applied(job, strategies, trial=True) as setup:
            _check_weights_fit(job, setup, limit)
            setup._holders.clear()  # The tracer must see all that is saved.
            with job.meter.measure(limit):
                dtypes = arrange(job, setup)
                trace, effects, loss = _record(job, setup, sample, count)
                forgets = trace.hooked and not job.findings.double_backward
                check_state(job, setup, sample, loss, effects.iterator, forgets=forgets)
                return count, setup, dtypes, (trace, effects, math.isfinite(loss))

    def runs_on_two_rows() -> bool:
        with contextlib.suppress(Exception):
            return bool(run(2))
        return False

    for count in _row_counts(rows, whole or job.cutter.is_doubtful(batch)):
        try:
            count, setup, dtypes, (trace, effects, finite) = run(count)
        except Exception as error:
            if isinstance(error, Unsuitable):
                raise
            # Only the whole batch can show that an error is the user's, and not the cut's.
            if count == rows or failure is None:
                failure = released(error)
            if not isinstance(error, torch.OutOfMemoryError):
                cut_failed = count < rows
                if count == rows:
                    break
        else:
            job.findings.arrival = trace.arrivals
            job.findings.random |= effects.random
            job.findings.finite = finite
            job.findings.compiles_by_shape |= trace.cudnn_attention
            measured = Profile(trace, rows / count, _gradient_sizes(job, dtypes))
            _take_precautions(job, batch, _CHEAP_COPY * measured.peaks((), 1.0, "freed")[0])
            facts = (effects.random, effects.stateful, finite)
            standing = (
                job.meter.foreign_bytes(),
                0 if job.own_move else landing_bytes(batch, job.device, job.meter.room),
            )
            return Basis(job, measured, machine, dtypes, setup._compute_dtype, rows, *facts, *standing)
    assert failure is not None
    # The whole batch is too large, and the first guess at its rows may have made the few fail.
    if cut_failed and job.cutter.guess_again(batch, runs_on_two_rows):
        raise StartOver
    raise failure


def profile_like(basis: Basis, strategies: Sequence[Strategy], batch: Any) -> Basis:
    """A profile on the same rows under other strategies, for comparison. Planning learns nothing from it."""
    job, count = basis.job, round(basis.rows / basis.profile.scale)
    sample = job.cutter.head(batch, count) if count < basis.rows else batch
    findings, peak = job.findings, job.meter.peak
    job.findings = replace(findings)
    try:
        with applied(job, strategies, trial=True) as setup:
            _check_weights_fit(job, setup, job.meter.room)
            setup._holders.clear()
            with job.meter.measure(job.meter.room):
                dtypes = arrange(job, setup)
                trace, _, loss = _record(job, setup, sample, count)
    finally:
        job.findings, job.meter.peak = findings, peak
    measured = Profile(trace, basis.profile.scale, _gradient_sizes(job, dtypes))
    facts = (basis.random, basis.stateful, math.isfinite(loss), basis.foreign_bytes, basis.landing_bytes)
    return Basis(job, measured, basis.machine, dtypes, setup._compute_dtype, basis.rows, *facts)


def _gradient_sizes(job: Job, dtypes: dict[Tensor, torch.dtype]) -> dict[Tensor, int]:
    resting = set(job.resting())
    return {p: p.numel() * dtypes[p].itemsize for p in dtypes if p.requires_grad and p not in resting}


def _check_weights_fit(job: Job, setup: Setup, limit: int | None) -> None:
    """Finding that out by moving them would take seconds."""
    dtypes, away = working_dtypes(job, setup), setup._keeping.absent
    if link.is_remote(job.device) and limit is not None:
        job.meter.collect()
        needed = job.meter.foreign_bytes() + sum(p.numel() * dtypes[p].itemsize for p in dtypes if p not in away)
        dense = {p for p in dtypes if p.requires_grad} - set(job.optimizer_facts().sparse)
        if needed + max((p.numel() * dtypes[p].itemsize for p in dense), default=0) > limit:
            raise torch.OutOfMemoryError("The weights and one gradient exceed the limit.")


def _take_precautions(job: Job, batch: Any, allowance: float) -> None:
    given = sum(t.numel() * t.element_size() for _, t in _batches.tensors(batch) if t.device == job.device)
    job.findings.copies_batch |= job.own_loss and 0 < given <= allowance
    buffers = [
        b for b in job.model.buffers() if b.is_floating_point() and b.layout is torch.strided and b.is_contiguous()
    ]
    for buffer in sorted(buffers, key=Tensor.numel):
        allowance -= 2 * buffer.nbytes  # One copy for the step, and one for a recomputed block.
        if allowance >= 0:
            job.findings.written.add([buffer])


def _row_counts(rows: int, whole_first: bool) -> list[int]:
    """Few rows keep planning below the plan's own peak. Odd counts are rarely the length of another axis."""
    few = 7 if rows >= 200 else 3 if rows >= 24 else 2 if rows >= 4 else rows
    return list(dict.fromkeys([rows, few, 1] if whole_first else [few, 1, rows]))


def _record(job: Job, setup: Setup, batch: Any, rows: int) -> tuple[Trace, Effects, float]:
    forward = Forward(job, setup)
    given = {_batches.name_of(path): tensor for path, tensor in _batches.tensors(batch)}
    losses = []

    def loss(tracer: Tracer) -> Tensor:
        value = forward(batch).value
        with tracer.hiding():  # The read would count as the model's own.
            losses.append(value.item())
        return value

    def attempt(*, keep: bool, hooks: bool) -> tuple[Trace, Effects, float]:
        tracer = Tracer(job.model, job.device, job.weights.parameters(), given, rows, keep=keep)
        with sandbox(job, setup, [batch]) as effects:
            trace = tracer.record(lambda: loss(tracer), hooks=hooks)
        return trace, effects, losses[-1]

    try:
        return attempt(keep=job.findings.double_backward, hooks=True)
    except (torch.OutOfMemoryError, Unsuitable):
        raise
    except Exception as error:
        # torch.func refuses the hooks, and a backward pass may refuse zeros for what was saved.
        hooks = "saved tensor hooks" not in str(error)
        if hooks and not losses:
            raise
    return attempt(keep=True, hooks=hooks)


def initialise_lazy_layers(job: Job, batch: Any, compute: Callable[[Any], Any] | None = None) -> None:
    """Gives lazy layers their shapes, in eval mode so that only their initial values are drawn."""
    if not job.weights.any_lazy():
        return
    few = job.cutter.few(batch)
    on_host = all(parameter.device.type == "cpu" for parameter in job.weights.parameters())
    lazy = (
        m for m in job.weights.modules() if any(map(nn.parameter.is_lazy, (*m.parameters(False), *m.buffers(False))))
    )
    with eval_mode(job), job.on_host(on_host), leaving_no_trace(job, but=list(lazy)):
        for phase in [None] if compute else job.phases():
            with job.phase(phase):
                (compute or job.compute_loss)(job.move_batch(_batches.clone(few)))
    if job.weights.any_lazy():
        raise ValueError("The first batch does not reach every lazy layer. Run one that does through the model first.")
