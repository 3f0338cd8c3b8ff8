"""Runs real steps without their update: for their peak, and for their time."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch

from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory import link
from lean_trainer._core.memory.meter import Reading
from lean_trainer._core.status import doing
from lean_trainer._core.trees import Size
from lean_trainer._planner.candidates import Candidate, Choice
from lean_trainer._planner.costs.time_model import Stopwatch, rates_of
from lean_trainer._planner.sandbox import sandbox
from lean_trainer._planner.strategy import listed
from lean_trainer._step.graph_changes import GraphChangeDetector
from lean_trainer._step.job import Job
from lean_trainer._step.train_step import StepResult, TrainStep, prepared

_TRIAL_MICROBATCHES = 4
#: Timing repeats a step until it has taken this long, but at most this often.
_ENOUGH_SECONDS, _MOST_REPEATS = 0.25, 4
#: The seconds from which a step is too long to repeat for the sake of a better timing.
LONG_STEP = 3.0
#: A host that needs this share of a step's time to queue it is what the step waits for.
_HOST_BOUND = 0.85
#: One that needs less than this share has not waited for the device.
_FAR_AHEAD = 0.6
#: A forward pass that waits for reads for this share of the host's work tells nothing about that work.
_HELD_UP = 0.2


class Lap(NamedTuple):
    """A timed run's seconds: in all, and the host's for queueing all passes and for one forward pass."""

    total: float
    queueing: float
    forward: float


def largest(batches: Sequence[Any]) -> Any:
    return max(batches, key=lambda batch: Size.of(batch).elements)


def _step(stack: ExitStack, job: Job, strategies: Choice, bucketing: int, room: int | None) -> TrainStep:
    with job.meter.measure(room and max(room, job.meter.room)):
        step = stack.enter_context(prepared(job, strategies, bucketing=bucketing, trial=True))
    step.passes.max_microbatches = _TRIAL_MICROBATCHES
    return step


def _warm_up_runs(step: TrainStep) -> int:
    """Weights are fetched ahead, and graphs are captured, from the second pass on."""
    compiler, placement = step.setup.compiler, step.setup.placement
    return 2 if placement.offloaded_weights or (compiler and compiler.graph_runner) else 1


def run_trial(
    job: Job, strategies: Choice, bucketing: int, batch: Any, room: int | None, *, timing: bool = False
) -> tuple[Reading, Lap | None]:
    """The peak of a real step, beside the optimizer's state to come. With `timing`, it also times the operators.

    Where a long step must run a second time, that run is timed.
    """
    batches, lap = [batch] * min(job.options.accumulate, 2), None
    with doing(f"trying {listed(strategies)}"), ExitStack() as stack:
        step = _step(stack, job, strategies, bucketing, room)
        if step.setup.compiler and link.is_accelerator(job.device):
            _warm_up(job, step, batches)
        # Compiled code hides its operators, and a graph's capture cannot be timed.
        watch = Stopwatch(rates_of(job.device)) if timing and not step.setup.compiler else None
        with job.meter.measure(room) as reading:
            with watch or nullcontext(), sandbox(job, step.setup, batches):
                start = time.perf_counter()
                outcome = step.run(batches)
                is_long = time.perf_counter() - start > LONG_STEP
            runs_twice = not step.setup.compiler and _warm_up_runs(step) > 1
            if runs_twice and is_long:
                _prepare_timing(step, strategies)
                outcome, lap = _timed_run(job, step, batches)
            elif runs_twice:
                with sandbox(job, step.setup, batches):
                    outcome = step.run(batches)
        if watch:
            watch.report(job.runtime.timings)
        if step.setup.sharding and math.isnan(outcome.loss) and math.isnan(outcome.grad_norm) and job.facts.finite:
            raise Unsuitable(step.setup.sharding.strategy, "a weight is read where it is not gathered")
        if step.setup.placement.offloaded_weights and math.isnan(outcome.loss) and job.facts.finite:
            culprit = next(strategy for strategy in strategies if strategy.fetches_weights and not strategy.is_noop)
            raise Unsuitable(culprit.name, "code outside torch reads a weight")
    return reading, lap if lap and lap.total > LONG_STEP else None


def _warm_up(job: Job, step: TrainStep, batches: Sequence[Any]) -> None:
    """Compiles and captures, which loads kernels and so grows the context before the peak is read."""
    start = time.perf_counter()
    try:
        with doing("compiling"), job.meter.measure(job.meter.room):
            for _ in range(_warm_up_runs(step)):
                with sandbox(job, step.setup, batches):
                    step.run(batches)
    finally:
        job.runtime.timings.compiling += time.perf_counter() - start


def time_trial(job: Job, candidate: Candidate, batch: Any) -> float:
    """A whole step's predicted time, after its passes have been timed and the cost model has learnt from that."""
    batches = [batch] * min(job.options.accumulate, 2)
    laps: list[Lap] = []
    with doing(f"timing {listed(candidate.strategies)}"), ExitStack() as stack:
        step = _step(stack, job, candidate.strategies, candidate.bucketing, job.meter.room)
        _prepare_timing(step, candidate.strategies)
        if job.device.type == "cuda":  # On the CPU the peak is known, and counting would slow the step down.
            stack.enter_context(job.meter.watch())
        warming = 2 if step.setup.compiler and step.setup.compiler.graph_runner else 1
        while len(laps) < warming + _MOST_REPEATS and sum(lap.total for lap in laps[warming:]) < _ENOUGH_SECONDS:
            laps.append(_timed_run(job, step, batches)[1])
            if laps[0].total > LONG_STEP and not step.setup.compiler:  # Warming up is a small part of it.
                warming = 0
    # A warm-up run is no faster than a real step. If it beats the runs after it, they have stalled.
    typical = min(statistics.median_low(laps[warming:]), laps[max(warming - 1, 0)])
    return seconds_after(job, candidate, typical._replace(forward=laps[-1].forward))


def _prepare_timing(step: TrainStep, strategies: Choice) -> None:
    step.setup.timed, step.passes.quickest_forward = True, math.inf
    step.passes.graph_changes = GraphChangeDetector() if any(s.needs_recheck for s in strategies) else None


def _timed_run(job: Job, step: TrainStep, batches: Sequence[Any]) -> tuple[StepResult, Lap]:
    device = torch.get_device_module(job.device)
    with sandbox(job, step.setup, batches, guarded=False):
        device.synchronize(job.device)
        start = time.perf_counter()
        outcome = step.run(batches)
        device.synchronize(job.device)
        return outcome, Lap(time.perf_counter() - start, step.queued_at - start, step.passes.quickest_forward)


def seconds_after(job: Job, candidate: Candidate, lap: Lap) -> float:
    """A whole step's predicted time, once the cost model has learnt from this run of its passes."""
    passes = min(job.options.accumulate, 2) * min(candidate.cost.microbatches()[0], _TRIAL_MICROBATCHES)
    _learn_pace(job, candidate, passes, *lap)
    return candidate.cost.seconds() + lap.total - candidate.cost.seconds(passes=passes, updating=False)


def _learn_pace(job: Job, candidate: Candidate, passes: int, total: float, queueing: float, forward: float) -> None:
    """Scales the host's time or the device's, whichever the step waited for, until the model gives `total`.

    `queueing` and `forward` are the host's times for all passes and for one forward pass. A host that only just
    keeps up does not show in `total`, but an update inside backward would make the step wait for it.
    """
    cost, timings = candidate.cost, job.runtime.timings
    known, device = cost.timed_basis().time_model.pace
    times = cost.times((1.0, device))
    repeats = passes * (1 + (cost.in_backward and job.options.clip_norm is not None))
    host = queueing / (repeats * times.host)
    if queueing > _FAR_AHEAD * total and times.host_forward:  # A full queue may have held it up, but not so early.
        host = min(host, forward / times.host_forward)
        if times.reading > _HELD_UP * times.host_forward:
            host = min(host, known)
    host_bound = queueing > _HOST_BOUND * total and repeats * times.device < _HOST_BOUND * total

    def pace(value: float) -> tuple[float, float]:
        if not candidate.profiled.rates.asynchronous:
            return value, value
        return (value, device) if host_bound else (host, value)

    low, high = 0.02, 50.0
    for _ in range(12):
        middle = math.sqrt(low * high)
        short = cost.seconds(passes=passes, updating=False, pace=pace(middle)) < total
        low, high = (middle, high) if short else (low, middle)
    timings.paces[cost.timed_basis().mode] = pace(math.sqrt(low * high))
    timings.revision += 1
