"""Measures the step under one set of profiled strategies, on a few rows of the batch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lean_trainer._core import trees
from lean_trainer._core.errors import StartOver, Unsuitable
from lean_trainer._core.memory import link
from lean_trainer._core.status import doing
from lean_trainer._planner.checks.repeatability import check_state, sampling_decoders
from lean_trainer._planner.costs.profile import Profile
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.time_model import rates_of
from lean_trainer._planner.costs.trace import Trace
from lean_trainer._planner.costs.tracer import Tracer
from lean_trainer._planner.sandbox import Effects, leaving_no_trace, released, sandbox
from lean_trainer._planner.strategy import Strategy, listed
from lean_trainer._step.forward import Forward, applied, arranged, working_dtypes
from lean_trainer._step.job import Job
from lean_trainer._step.prefetch import prefetch_bytes
from lean_trainer._step.setup import StepSetup

#: The share of the activations' memory that is spent on copies of what a later pass may come to change.
_CHEAP_COPY = 0.03
#: A pass need not run again under a limit that is this many times its peak.
_SAFE_ABOVE = 1.03


class _Recording(NamedTuple):
    rows: int
    dtypes: dict[Tensor, torch.dtype]
    compute_dtype: torch.dtype | None
    trace: Trace
    effects: Effects
    finite: bool
    peak: int


class Recordings:
    """The passes on one batch, which searches under several limits share."""

    def __init__(self, job: Job, batch: Any) -> None:
        self.job, self.batch = job, batch
        #: Each with the limit that it ran under.
        self._made: dict[object, tuple[_Recording, float]] = {}

    def of(self, choice: Sequence[Strategy], rows: int, limit: int | None) -> _Recording:
        key, room = (tuple(map(repr, choice)), rows), math.inf if limit is None else limit
        if key in self._made:
            found, had = self._made[key]
            if room >= min(had, _SAFE_ABOVE * found.peak):
                return found
            if room < found.peak:
                raise torch.OutOfMemoryError("The pass has taken more than the limit.")
        self._made[key] = _record(self.job, choice, self.batch, rows, limit, checks_state=True), room
        return self._made[key][0]


def profile(
    recordings: Recordings, choice: Sequence[Strategy], limit: int | None, *, whole: bool = False, on_host: bool = False
) -> ProfiledStep:
    """Raises `torch.OutOfMemoryError` if not even one row's working set fits."""
    job, batch = recordings.job, recordings.batch
    if not (rows := job.splitter.rows(batch)):
        raise ValueError("The batch to plan for has no rows. Have the loader leave out empty batches.")
    rates, failure, erred = rates_of(job.device), None, list[bool]()

    def record(count: int) -> _Recording:
        if not on_host:
            return recordings.of(choice, count, limit)
        with job.runtime.on_host(True):
            return _record(job, choice, batch, count, limit, checks_state=False, dry=True)

    def runs_on_two_rows() -> bool:
        with contextlib.suppress(Exception), job.runtime.on_host(on_host):  # Anew, since they are other rows now.
            return bool(_record(job, choice, batch, 2, limit, checks_state=not on_host, dry=on_host))
        return False

    whole |= any(strategy.splits_modules and not strategy.is_noop for strategy in choice)  # A tile does not grow.
    for count in _row_counts(rows, whole or job.splitter.is_doubtful(batch)):
        try:
            found = record(count)
        except Unsuitable:
            raise
        except Exception as error:
            # Only the whole batch can show that an error is the user's, and not the split's.
            lacked_room = isinstance(released(error), torch.OutOfMemoryError)
            if count == rows and not lacked_room:
                raise
            if count == rows or failure is None:
                failure = error
            if 1 < count < rows:  # A loss on pairs fails on one row, whatever the axis.
                erred.append(not lacked_room)
        else:
            job.facts.arrival, job.facts.finite = found.trace.arrivals, found.finite
            job.facts.random |= found.effects.random
            job.facts.compiles_by_shape |= found.trace.cudnn_attention
            measured = Profile(found.trace, rows / found.rows, _gradient_sizes(job, found.dtypes))
            _take_precautions(job, batch, _CHEAP_COPY * measured.peaks((), 1.0, "freed")[0])
            facts = found.effects.random, found.effects.stateful, found.finite, job.meter.foreign_bytes()
            prefetched = 0 if job.loop.move_batch else prefetch_bytes(batch, job.device, job.meter.room)
            return ProfiledStep(job, measured, rates, found.dtypes, found.compute_dtype, rows, *facts, prefetched)
    assert failure is not None
    # The whole batch is too large, and the first guess at its rows may have made the few fail.
    if erred and all(erred) and job.splitter.guess_again(batch, runs_on_two_rows):
        raise StartOver
    raise failure


def profile_like(profiled: ProfiledStep, strategies: Sequence[Strategy], batch: Any) -> ProfiledStep:
    """A profile on the same rows under other strategies, for comparison. Planning learns nothing from it."""
    job, scale = profiled.job, profiled.profile.scale
    known, peak = job.facts, job.meter.peak
    job.facts = replace(known)
    try:
        found = _record(job, strategies, batch, round(profiled.rows / scale), job.meter.room, checks_state=False)
    finally:
        job.facts, job.meter.peak = known, peak
    measured = Profile(found.trace, scale, _gradient_sizes(job, found.dtypes))
    facts = profiled.random, profiled.stateful, found.finite, profiled.foreign_bytes, profiled.prefetch_bytes
    return ProfiledStep(job, measured, profiled.rates, found.dtypes, found.compute_dtype, profiled.rows, *facts)


def _record(
    job: Job,
    strategies: Sequence[Strategy],
    batch: Any,
    rows: int,
    limit: int | None,
    *,
    checks_state: bool,
    dry: bool = False,
) -> _Recording:
    if rows < job.splitter.rows(batch):
        batch = job.splitter.head(batch, rows)
        rows = job.splitter.rows(batch)
    with doing(f"profiling {listed(strategies)}"), applied(job, strategies, trial=True) as setup:
        _check_weights_fit(job, setup, limit)
        setup.holders.clear()  # The tracer must see all that is saved.
        with job.meter.measure(limit) as reading, arranged(job, setup) as dtypes:
            checks_state &= job.facts.hidden_state is None
            with contextlib.ExitStack() as stack:
                samples = stack.enter_context(sampling_decoders(job)) if checks_state else []
                trace, effects, loss = _trace(job, setup, batch, rows, dry=dry)
            if checks_state:
                forgets = trace.hooked and not job.facts.double_backward
                check_state(job, setup, batch, (loss, samples), effects.iterator, forgets=forgets)
    return _Recording(rows, dtypes, setup.compute_dtype, trace, effects, dry or math.isfinite(loss), reading.peak)


def _trace(job: Job, setup: StepSetup, batch: Any, rows: int, *, dry: bool) -> tuple[Trace, Effects, float]:
    forward, losses = Forward(job, setup), list[float]()
    given = {trees.name_of(path): tensor for path, tensor in trees.tensors(batch)}

    def loss(tracer: Tracer) -> Tensor:
        value = forward(batch).value
        with tracer.hidden.set():  # The read would count as the model's own.
            losses.append(value.item())
        return value

    def attempt(*, keep: bool, hooks: bool) -> tuple[Trace, Effects, float]:
        tracer = Tracer(job.model, job.device, job.weights.parameters(), given, rows, keep)
        with sandbox(job, setup, [batch], profiling=True) as effects:
            trace = tracer.record(lambda: loss(tracer), setup.tiled_blocks, hooks=hooks, dry=dry)
        trace.tiled = bool(setup.tile_bytes)
        return trace, effects, losses[-1]

    try:
        return attempt(keep=job.facts.double_backward, hooks=True)
    except (torch.OutOfMemoryError, Unsuitable):
        raise
    except Exception as error:
        # torch.func refuses the hooks, and a backward pass may refuse zeros for what was saved.
        hooks = "saved tensor hooks" not in str(error)
        if hooks and not losses:
            raise
    return attempt(keep=True, hooks=hooks)


def _row_counts(rows: int, whole_first: bool) -> list[int]:
    """Few rows keep planning below the plan's own peak. Odd counts are rarely the length of another axis.

    Even ones are for a loss on pairs of rows.
    """
    few = [7, 2] if rows >= 200 else [3, 2] if rows >= 24 else [2] if rows >= 4 else [rows]
    return list(dict.fromkeys([rows, *few, 1] if whole_first else [*few, 1, rows]))


def _gradient_sizes(job: Job, dtypes: dict[Tensor, torch.dtype]) -> dict[Tensor, int]:
    resting = set(job.resting())
    return {p: p.numel() * dtypes[p].itemsize for p in dtypes if job.weights.trains(p) and p not in resting}


def _check_weights_fit(job: Job, setup: StepSetup, limit: int | None) -> None:
    """Finding that out by moving them would take seconds."""
    if link.is_accelerator(job.device) and limit is not None:
        sizes = {p: p.numel() * dtype.itemsize for p, dtype in working_dtypes(job, setup).items()}
        job.meter.collect()
        needed = job.meter.foreign_bytes() + sum(sizes[p] for p in sizes.keys() - setup.placement.offloaded_weights)
        dense = set(filter(job.weights.trains, sizes)) - set(job.optim.facts().sparse)
        if needed + max((sizes[p] for p in dense), default=0) > limit:
            raise torch.OutOfMemoryError("The weights and one gradient exceed the limit.")


def _take_precautions(job: Job, batch: Any, allowance: float) -> None:
    """Has steps copy the batch and small buffers, as far as that is cheap, in case a later pass writes to them."""
    given = sum(t.numel() * t.element_size() for _, t in trees.tensors(batch) if t.device == job.device)
    job.facts.copies_batch |= job.options.own_loss and 0 < given <= allowance
    buffers = (b for b in job.model.buffers() if b.is_floating_point() and b.layout is torch.strided)
    for buffer in sorted(filter(Tensor.is_contiguous, buffers), key=Tensor.numel):
        allowance -= 2 * buffer.nbytes  # One copy for the step, and one for a recomputed block.
        if allowance >= 0:
            job.state.written.add([buffer], as_precaution=True)


def initialise_lazy_layers(job: Job, batch: Any, compute: Callable[[Any], Any] | None = None) -> None:
    """Gives lazy layers their shapes, in eval mode so that only their initial values are drawn."""
    if not job.weights.any_lazy():
        return
    few, is_lazy = job.splitter.few(batch), nn.parameter.is_lazy
    on_host = all(parameter.device.type == "cpu" for parameter in job.weights.parameters())
    lazy = [m for m in job.weights.modules() if any(map(is_lazy, (*m.parameters(False), *m.buffers(False))))]
    with job.state.eval_mode(), job.runtime.on_host(on_host), leaving_no_trace(job, but=lazy):
        for phase in [None] if compute else job.phases():
            with job.in_phase(phase):
                (compute or job.loss_fn)(job.move_batch(trees.clone(few)))
    if job.weights.any_lazy():
        raise ValueError("The first batch does not reach every lazy layer. Run one that does through the model first.")
