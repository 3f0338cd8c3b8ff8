"""One update under a plan: forward, backward, clip and step.

The first four methods are the whole update. `run` is the way in, and the rest is rollback and special cases.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch, trees
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory.link import Readback
from lean_trainer._core.stance import eager
from lean_trainer._core.state.reachable import ReachableState, leaves_in
from lean_trainer._core.state.snapshot import Snapshot
from lean_trainer._core.tensors import HOST, graph_leaves
from lean_trainer._optim import gradients, in_backward
from lean_trainer._optim.fused import FusedAdam, kernels_work
from lean_trainer._optim.gradients import LossScale, OutsideGradients
from lean_trainer._optim.layout import Layout
from lean_trainer._optim.placement import conform, make_portable, make_room, place
from lean_trainer._optim.probe import ClosureUse
from lean_trainer._optim.updater import BucketedUpdater, DryRunUpdater, Factor, Updater
from lean_trainer._step.exchange import OutOfOrder
from lean_trainer._step.forward import Forward, applied, working_dtypes
from lean_trainer._step.job import Job
from lean_trainer._step.losses.accumulator import NeedsHostSync, Totals, UnevenTerms
from lean_trainer._step.losses.terms import terms_of
from lean_trainer._step.passes import Microbatch, Passes
from lean_trainer._step.prefetch import BatchPrefetcher, prefetch_bytes
from lean_trainer._step.setup import AppliedStrategy, StepSetup
from lean_trainer._step.sharding import label_state

#: Keys of a readback, beside None for the loss and the names of the metrics.
_NORM, _COUNT_CHECK = range(2)
_NO_LABEL, _NONFINITE = "no label counts toward the loss", "the gradient is not finite"


class TrainStep:
    def _update(self, attempt: _Attempt) -> StepResult:
        try:
            if self.setup.in_backward:
                return self._step_in_backward(attempt)
            totals = self._forward_backward(attempt.batches, attempt.before)
            return self._clip_and_step(attempt, totals)
        except NeedsHostSync:
            self._job.facts.reads_counts = True
        except UnevenTerms:
            self.passes.count_ahead_from_now()
        except OutOfOrder:
            pass
        with self._rolled_back(attempt):  # The passes had the wrong weights, or the ranks were out of step.
            return self._update(attempt)

    def _forward_backward(self, batches: Sequence[Any], before: Snapshot | None) -> Totals:
        """Gradient accumulation. Each loss is multiplied by its share of the whole batch, and by the loss scale."""
        passes = self.passes
        with passes.accumulating(batches, self.scale, before) as (microbatches, accumulator):
            for microbatch in microbatches:
                output = passes.forward(microbatch)
                loss = passes.weighted_loss(output, microbatch, accumulator)
                if loss is not None:  # None if no label counts in this microbatch.
                    with passes.around_backward():
                        loss.backward(create_graph=passes.create_graph)
                del output, loss  # Frees the graph before the next forward pass.
        return passes.totals(accumulator)

    def _clip_and_step(self, attempt: _Attempt, totals: Totals) -> StepResult:
        """Unscaling and clipping make one factor, which the optimizer step applies as it reads the gradients."""
        norm = (self._gradient_norm() if totals.norm is None else totals.norm) * totals.factor
        readback = Readback({**totals.metrics, _NORM: norm, _COUNT_CHECK: sum(totals.count_checks)})
        self.queued_at, self.passes.outside.factor = time.perf_counter(), totals.factor
        if self._can_skip_on_device(attempt, totals, norm):  # Step first, so that the device never waits for the host.
            self._optimizer_step(self._clip_on_device(totals, norm))
            return self._check_finite(attempt, readback, stepped=True)  # Waits for the device.
        result = self._check_finite(attempt, readback, counted=totals.counted)  # Waits for the device.
        if result.skipped:
            return result
        if not totals.counted:
            self._give_zero_gradients()
        factor = float(totals.factor)
        if hook := self._job.loop.gradient_hook:
            norm, factor = self._run_gradient_hook(hook, factor), 1.0
            if self._job.loop.accumulating and not self.setup.trial:
                return replace(result, skip_reason="its gradient waits for a later one", harmless=True)
        factor *= gradients.clip_factor(norm.float() if totals.count_checks else norm, self.clip_norm)
        if self._takes_closure():
            self._step_with_closure(attempt, result.loss, factor)
        else:
            self._optimizer_step(factor)
        return result

    def _optimizer_step(self, factor: Factor) -> None:
        self.updater.grads.update(self.passes.offloaded.sums)
        with nullcontext() if self.setup.trial else self._job.meter.committed():
            for bucket in range(len(self._layout.buckets)):
                self.updater.step(bucket, factor)

    def __init__(self, job: Job, setup: StepSetup, updater: Updater) -> None:
        self.setup, self.updater, self.clip_norm = setup, updater, job.options.clip_norm
        self._job, self._layout, self._forward = job, updater.layout, Forward(job, setup)
        self._trainable, self._parameters = job.optim.trainable(), job.weights.parameters()
        self.passes = Passes(job, setup, self._forward, create_graph=updater.layout.facts.needs_graph)
        #: Whether the last step changed its batch, or a buffer, of which it had no copy.
        self.lost_state = False
        #: When the host had queued the last step's passes.
        self.queued_at = 0.0
        self.scale = None if setup.initial_scale is None else LossScale(setup.initial_scale)
        if self.scale and not setup.trial:
            self.scale = job.optim.loss_scale = job.optim.loss_scale or self.scale

    @property
    def committed(self) -> bool:
        """Whether it is too late to roll back, here or on another rank."""
        return self.updater.committed or bool(self.passes.exchange and self.passes.exchange.result)

    def close(self) -> None:
        if self._forward.prefetcher:
            self._forward.prefetcher.close()
        if self.passes.exchange:
            self.passes.exchange.close()

    def run(self, batches: Sequence[Any], reachable: Sequence[ReachableState] = ()) -> StepResult:
        """If this raises and `committed` is false, it is as if it had never been called.

        Pass the `reachable` state if it is up to date. That spares a walk over the model while the device is idle.
        """
        # The user's own `torch.compile` would trace the plan's patches, and take other memory than the trials did.
        with eager, self.passes.exchange.update(batches) if self.passes.exchange else nullcontext():
            return self._run(batches, reachable)

    def _run(self, batches: Sequence[Any], reachable: Sequence[ReachableState]) -> StepResult:
        job, setup, updates = self._job, self.setup, self._job.optim.updates
        job.weights.conceal()
        before = Snapshot(walks := reachable or job.state.reachable(), job.device, job.state.written)
        outside = graph_leaves([tensor for _, tensor in trees.tensors(list(batches))]) | leaves_in(walks)
        self.passes.outside = OutsideGradients(outside.difference(self._parameters))
        attempt, versions = _Attempt(batches, before), _versions(batches)
        gradients.clear(self._parameters)
        self.lost_state = False
        # The graph change detector must get to know the operators of the checks themselves.
        first = self.passes.graph_changes is not None and self.passes.graph_changes.learning
        setup.checking = (setup.trial or first or updates.bit_count() == 1) and not setup.timed
        try:
            with job.others_frozen(), ExitStack() as contexts:
                for context in setup.step_contexts:
                    contexts.enter_context(context())
                self._reserve_prefetcher(batches[:1])
                self.updater.begin(updates)
                result = self._update(attempt)
                if result.skipped and not result.harmless and math.isnan(result.loss):
                    result = self._retry_if_no_labels(attempt, result)
            if not result.skipped:
                self.passes.outside.hand_over()
            if job.loop.note_reached and not setup.trial:
                unspent = (parameter for parameter in self._parameters if parameter.grad is not None)
                job.loop.note_reached(self.updater.reached.union(unspent, self.passes.offloaded.sums))
            if self.scale and not result.skipped:
                self.scale.record_success()
            if not math.isfinite(result.loss) and (result.skipped or setup.trial):
                before.restore(generators=False)  # Running statistics would stay NaN for good.
            return result
        except BaseException:
            if not self.updater.committed:
                self.lost_state = bool(before.lost())
                before.restore()
            raise
        finally:
            gradients.clear(self._parameters)
            self.passes.outside = OutsideGradients()
            try:
                self.updater.end()
            finally:
                if not setup.trial:
                    job.weights.reveal()
            if _versions(batches) != versions:
                self.lost_state = job.facts.copies_batch = True

    @contextmanager
    def _rolled_back(self, attempt: _Attempt) -> Iterator[None]:
        """Inside, the step starts again. Random numbers that the loader has drawn for the next batch stay drawn."""
        generators = Snapshot((), HOST) if attempt.prefetched and self._job.device != HOST else None
        gradients.clear(self._parameters)
        self.passes.outside.sums.clear()
        attempt.before.restore()
        self.updater.end()
        self.updater.begin(self._job.optim.updates)
        yield
        if generators:
            generators.restore()

    def _reserve_prefetcher(self, batch: Any) -> None:
        job = self._job
        if self._forward.prefetcher is None and self.setup.microbatch_rows is None and not job.loop.move_batch:
            size = prefetch_bytes(batch, job.device, job.meter.room)
            self._forward.prefetcher = BatchPrefetcher(job.device, size) if size else None

    def _gradient_norm(self) -> Tensor:
        return gradients.total_norm([*gradients.norms(self._trainable), *self.passes.offloaded.norms.values()])

    def _can_skip_on_device(self, attempt: _Attempt, totals: Totals, norm: Tensor) -> bool:
        needs_host = self._job.loop.gradient_hook or attempt.no_labels or not totals.counted
        return self.updater.skips_on_device and not needs_host and norm.device == self._job.device

    def _clip_on_device(self, totals: Totals, norm: Tensor) -> Tensor:
        """The factor is NaN unless the loss and the norm are finite, and a fused optimizer then skips the step."""
        self.updater.rescales = self.clip_norm is not None or isinstance(totals.factor, Tensor) or totals.factor != 1
        loss = totals.metrics[None]
        loss = loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float32, device=HOST)
        return gradients.factor_or_nan(totals.factor, norm, self.clip_norm, loss, *totals.count_checks)

    def _check_finite(
        self, attempt: _Attempt, readback: Readback, *, stepped: bool = False, counted: bool = True
    ) -> StepResult:
        """Reads the result, and decides on a skip. A device that is busy stepping is first sent the next batch."""
        if stepped:  # Later phases have draws to come, and a rank's step draws from a seed of its own.
            upcoming = (
                () if self.setup.trial or self._job.phase or self._job.world.size > 1 else self._job.loop.next_batches()
            )
            attempt.prefetched = True
            if upcoming and self._forward.prefetcher:
                self._forward.prefetcher.send(upcoming[0])
        metrics = readback.wait()  # Waits for the device.
        loss, norm, counts_hold = metrics.pop(None), metrics.pop(_NORM), math.isfinite(metrics.pop(_COUNT_CHECK, 0))
        result = StepResult(loss, {name: value for name, value in metrics.items() if isinstance(name, str)}, norm)
        looks_empty = math.isnan(loss) and norm == 0 and not (stepped or self.setup.in_backward)
        no_labels = attempt.no_labels or looks_empty or not counted
        finite = math.isfinite(norm) and (math.isfinite(loss) or (no_labels and not self._layout.facts.needs_closure))
        self.updater.conclude(skipped=not (finite and counts_hold))
        if not counts_hold:
            raise NeedsHostSync
        if not finite and not self.setup.trial:
            result.skip_reason, result.harmless = self._explain_skip(loss, no_labels=no_labels)
        return result

    def _explain_skip(self, loss: float, *, no_labels: bool) -> tuple[str, bool]:
        """The reason, and whether it is harmless. It lowers a loss scale that may be at fault."""
        # A rank without rows must decide as the others do.
        loss_has_gradients = self._job.facts.double_backward if self.passes.exchange else self._forward.differentiated
        if self.scale and (math.isfinite(loss) or loss_has_gradients) and self.scale.back_off():
            return f"fp16 overflow; the loss scale is now {self.scale.value:g}", True
        if no_labels:
            return _NO_LABEL, True
        return (_NONFINITE if math.isfinite(loss) else f"the loss is {loss}"), False

    def _retry_if_no_labels(self, attempt: _Attempt, skipped: StepResult) -> StepResult:
        """A mean over no label is NaN, but its gradient is zero, and a plain loop goes on to update with that."""
        if self.passes.exchange or self.setup.microbatch_rows is not None:  # Their accumulator has read each count.
            return skipped
        with self._rolled_back(attempt):  # The passes run again, since a backward pass frees the counts.
            attempt.no_labels = self._is_mean_over_nothing(attempt.batches)
        if not attempt.no_labels:
            return skipped
        if self._layout.facts.needs_closure:  # Such an optimizer would compute with the NaN.
            return replace(skipped, skip_reason=_NO_LABEL, harmless=True)
        with self._rolled_back(attempt):
            return self._update(attempt)

    def _is_mean_over_nothing(self, batches: Sequence[Any]) -> bool:
        """Whether that explains each loss that is NaN."""
        explained = []
        for batch in batches:
            loss = self.passes.forward(Microbatch(batch))
            counts = [loss.weight, *(term.count for term in terms_of(loss.value) or ())]
            norm = self._measure_only(loss.value)
            if loss.value.isnan():  # Waits for the device.
                explained.append(0 in counts or bool(norm == 0))
        return bool(explained) and all(explained)

    def _measure_only(self, loss: Tensor) -> Tensor:
        with OutsideGradients(self.passes.outside.tensors).collecting():
            return in_backward.measure_only(loss, self._trainable)

    def _give_zero_gradients(self) -> None:
        """For passes whose backward was left out. Momentum and weight decay still act on the weights that they use."""
        for parameter in self._layout.parameters:
            used = parameter.requires_grad and parameter in self._job.facts.arrival
            if used and parameter.grad is None and parameter not in self.passes.offloaded.sums:
                zeros = self.passes.offloaded.blank(parameter)
                if parameter in self._layout.facts.sparse and parameter.grad is not None:
                    parameter.grad = zeros.to_sparse(1)

    def _run_gradient_hook(self, hook: Callable[[], None], factor: float) -> Tensor:
        """Lets the hook see and change the true gradients, and returns their norm after it."""
        job, offloaded = self._job, self.passes.offloaded
        if self.scale:
            gradients.upcast_gradients(self._trainable)  # Unscaled, they would underflow in fp16.
        gradients.scale(self._trainable, factor)
        if self.setup.trial:
            return self._gradient_norm()
        job.weights.reveal()
        gradients.attach(offloaded.sums)
        gradients.scale(offloaded.sums, factor)
        with job.meter.paused():
            hook()
        norm = gradients.total_norm(gradients.norms(self._trainable))
        offloaded.sums = gradients.detach(self._layout.offloaded_weights)
        job.weights.conceal()
        self.updater.begin(job.optim.updates)  # The hook may have changed optimizer state that was prefetched.
        return norm

    def _takes_closure(self) -> bool:
        layout = self._layout
        in_one_call = len(layout.buckets) == 1 and not (layout.converted or self.setup.placement.sharded)
        return layout.facts.needs_closure or (layout.facts.may_call_closure and in_one_call and not self.setup.trial)

    def _step_with_closure(self, attempt: _Attempt, loss: float, factor: float) -> None:
        """For LBFGS, SAM and the like. The step's own gradient is kept, answers the first call, or is dropped."""
        facts, first_answer = self._layout.facts, []
        gradients.densify(self._trainable, facts.sparse)
        gradients.scale(self._trainable, factor)
        if facts.closure is ClosureUse.FIRST and not self.setup.trial:
            first_answer.append(gradients.detach(self._trainable))
        elif facts.closure is ClosureUse.AFTER_MOVING:
            gradients.clear(self._trainable)
            attempt.before.restore()

        def closure() -> Tensor:
            if not first_answer:
                return torch.tensor(self._evaluate_again(attempt.batches), dtype=torch.float64, device=HOST)
            gradients.attach(first_answer.pop())
            return torch.tensor(loss, dtype=torch.float64, device=HOST)

        with nullcontext() if self.setup.trial else self._job.meter.committed():
            self.updater.step_with_closure(closure)

    @torch.enable_grad()
    def _evaluate_again(self, batches: Sequence[Any]) -> float:
        """Returns the loss at the weights as they are now, and leaves the true gradient, clipped."""
        self._job.facts.reads_counts = True
        several_passes = len(batches) > 1 or self.setup.microbatch_rows is not None or self.setup.spread
        while True:  # It is too late to skip the step, so an fp16 overflow is tried again at a lower scale.
            gradients.clear(self._parameters)
            before = self._job.snapshot() if several_passes else None
            try:
                totals = self._forward_backward(batches, None)
            except UnevenTerms:
                assert before is not None
                self.passes.count_ahead_from_now()
                before.restore()
                continue
            loss, norm = float(totals.metrics[None]), self._gradient_norm() * totals.factor
            if not (self.scale and math.isfinite(loss) and not norm.isfinite() and self.scale.back_off()):
                break
        gradients.densify(self._trainable, self._layout.facts.sparse)
        gradients.scale(self._trainable, totals.factor * gradients.clip_factor(norm, self.clip_norm))
        return loss

    def _step_in_backward(self, attempt: _Attempt) -> StepResult:
        """Steps each bucket as its gradients arrive. A norm that is needed first takes a backward pass of its own."""
        job, updater, trial = self._job, self.updater, self.setup.trial
        batch, fused, norm = Microbatch(attempt.batches[0]), self._layout.fused, None
        if self.clip_norm is not None or job.facts.nonfinite_gradients or attempt.no_labels:
            versions = _versions(attempt.batches)
            norm = self._measure_only(self.passes.forward(batch).value)
            if _versions(attempt.batches) != versions:
                raise Unsuitable(in_backward.NAME, "clipping needs a second pass, and the first changed the batch")
            attempt.before.restore()
        loss = self.passes.forward(batch)
        self.passes.check_model_writes(attempt.before)
        readback = Readback({None: loss.value.detach(), **loss.metrics, _NORM: 0 if norm is None else norm})

        def backward(factor: Factor) -> in_backward.GradientCheck | None:
            check = in_backward.GradientCheck(updater, factor, job.device) if norm is None else None
            checking = trial and not self.setup.timed
            in_backward.backward_and_update(loss.value, updater, job.meter, factor, check, checking=checking)
            self.queued_at = time.perf_counter()
            return check

        must_be_finite = [] if attempt.no_labels else [loss.value]
        check = backward(gradients.factor_or_nan(1.0, norm, self.clip_norm, *must_be_finite)) if fused else None
        result = self._check_finite(attempt, readback, stepped=fused)  # Waits for the device.
        if result.skipped:
            return result
        if not fused:
            check = backward(1.0 if norm is None else gradients.clip_factor(norm, self.clip_norm))
        if check and not trial:
            result.grad_norm = check.norm()  # Waits for the last gradient, but not for the update.
            if check.failed():
                stepped = check.passed()
                updater.conclude(skipped=True, applied=stepped)
                job.facts.nonfinite_gradients = True
                too_late = f", which showed only after {len(stepped)} parameters had been stepped" if stepped else ""
                result.skip_reason = _NONFINITE + too_late
        return result


@dataclass
class StepResult:
    """The loss and the metrics are those of the whole batch, however it was split."""

    loss: float
    metrics: dict[str, float]
    #: The gradient's norm before clipping.
    grad_norm: float
    #: Why no update was made, if none was.
    skip_reason: str | None = None
    #: Whether the skip is no sign of divergence: the loss scale was at fault, or the batch had no counted label.
    harmless: bool = False

    @property
    def skipped(self) -> bool:
        return self.skip_reason is not None


@dataclass
class _Attempt:
    batches: Sequence[Any]
    before: Snapshot
    #: Whether the loss is known to be a mean over no label.
    no_labels: bool = False
    #: Whether the loader has been asked for the next step's batches.
    prefetched: bool = False


def _versions(batches: Sequence[Any]) -> list[int]:
    return [_torch.version(tensor) for _, tensor in trees.tensors(list(batches))]


@contextmanager
def prepared(job: Job, strategies: Iterable[AppliedStrategy], *, bucketing: int, trial: bool) -> Iterator[TrainStep]:
    """Puts the weights and the optimizer's state where the plan wants them. They stay there afterwards."""
    with applied(job, strategies, trial=trial, stepping=True) as setup:
        optimizer, facts = job.optim.get(setup.replacement), job.optim.facts(setup.replacement)
        dtypes, placement = working_dtypes(job, setup), setup.placement
        order = job.update_order()
        layout = Layout(order, facts, dtypes, job.device, bucketing=bucketing, placement=placement)
        if layout.fused and not kernels_work(layout, job.device):  # A new layout does without them.
            layout = Layout(order, facts, dtypes, job.device, bucketing=bucketing, placement=placement)
        if layout.packed and not trial:
            make_portable(optimizer)
        make_room(optimizer, layout, trial=trial)
        # A trial leaves the master bits on the host and in their format, since it must lose none.
        on_device = () if trial else set(layout.parameters) - layout.offloaded_state
        compensated = None if trial else placement.compensated
        job.weights.arrange(
            job.device,
            dtypes,
            resident_masters=on_device,
            offloaded=placement.offloaded_weights,
            compensated=compensated,
        )
        with job.meter.committed():
            for parameter, state in () if trial else job.optim.arriving_state():
                conform(state, parameter, layout, trial=False)
        if (
            job.weights.shards.shapes
            and job.world.size > 1
            and not trial
            and (layout.resident_bytes or layout.streamed_bytes)
        ):
            job.optim.sharded = True
            label_state(job)
        place(optimizer, layout, job.device)
        if trial or not (job.phase and job.optim.updates):  # It would slow down every change of phase.
            job.meter.empty_cache()
        kind = DryRunUpdater if trial else FusedAdam if layout.fused else BucketedUpdater
        updater = kind(optimizer, layout, job.weights, job.device, in_backward=setup.in_backward)
        with closing(updater), closing(TrainStep(job, setup, updater)) as step:
            yield step
