"""One update under a plan: forward, backward, clip and step, or roll back."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _batches, _torch
from lean_trainer._audit import Audit, OtherCode
from lean_trainer._costs.cost import WIDE_SUM_PASSES
from lean_trainer._errors import Unsuitable
from lean_trainer._forward import Forward, applied, working_dtypes
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.tally import Tally
from lean_trainer._optim import gradients, in_backward, placement
from lean_trainer._optim.layout import Layout
from lean_trainer._optim.scale import LossScale
from lean_trainer._optim.updater import Rehearsal, Updater
from lean_trainer._snapshot import Snapshot, counters
from lean_trainer.strategies.base import Setup, Strategy
from lean_trainer.strategies.microbatch import Microbatch


@dataclass
class Outcome:
    loss: float
    metrics: dict[str, float]
    #: Why no update was made, if none was.
    skipped: str | None = None
    #: Whether the loss scale was at fault and has been lowered.
    rescaled: bool = False


@contextmanager
def prepared(job: Job, strategies: Iterable[Strategy], *, grain: int, trial: bool) -> Iterator["Step"]:
    """Puts the weights and the optimizer's state where the plan wants them. They stay there afterwards."""
    with applied(job, strategies, trial=trial) as setup:
        optimizer, facts = job.optimizer(setup._replacement), job.optimizer_facts(setup._replacement)
        dtypes = working_dtypes(job, setup)
        layout = Layout(job.update_order(), facts, dtypes, job.device, grain=grain, offloaded=setup._offloaded)
        placement.offload(optimizer, layout.offloaded)
        job.weights.arrange(job.device, dtypes, near=set(layout.parameters) - layout.offloaded)
        placement.place(optimizer, job.device, layout.offloaded)
        updater = (Rehearsal if trial else Updater)(optimizer, layout, job.weights.masters, job.device)
        try:
            yield Step(job, setup, updater)
        finally:
            updater.close()


class Step:
    def __init__(self, job: Job, setup: Setup, updater: Updater) -> None:
        self.setup = setup
        self.updater = updater
        self.clip_norm = job.clip_norm
        #: A trial needs only the first few pieces of a batch to reach its peak.
        self.most_pieces: int | None = None
        self.audit: Audit | None = None
        #: Whether the last step changed its batch, or a buffer, of which it had no copy.
        self.spoilt = False
        self._job = job
        self._forward = Forward(job, setup)
        self._parameters = job.trainable()
        self._everything = job.weights.parameters()
        self.scale: LossScale | None = None
        if setup._initial_scale is not None:
            self.scale = (
                LossScale(setup._initial_scale) if setup.trial else job.loss_scale or LossScale(setup._initial_scale)
            )
            job.loss_scale = job.loss_scale if setup.trial else self.scale

    def run(self, batches: Sequence[Any]) -> Outcome:
        """If this raises and `updater.committed` is false, it is as if it had never been called."""
        job = self._job
        past = Snapshot(job.roots, job.device, job.findings.written)
        marks = _versions(batches)
        gradients.clear(self._everything)
        self.spoilt = False
        self.setup._audited = self.setup.trial or (job.updates & (job.updates - 1) == 0 < job.updates)
        self.updater.begin()
        try:
            if self.setup._in_backward:
                outcome = self._update_in_backward(batches[0], past)
            else:
                outcome = self._update_after_backward(batches, past)
        except BaseException:
            if not self.updater.committed:
                self.spoilt = self._note_writes(past)
                past.restore()
            raise
        finally:
            gradients.clear(self._everything)
            self.updater.end()
            if _versions(batches) != marks:
                self.spoilt = job.findings.copies_batch = True
        if not math.isfinite(outcome.loss):
            past.restore(generators=False)  # Running statistics would stay NaN for good.
        return outcome

    def _note_writes(self, past: Snapshot) -> bool:
        lost = past.lost()
        self._job.findings.written |= {id(tensor): tensor for tensor in lost}
        return bool(lost)

    def _update_after_backward(self, batches: Sequence[Any], past: Snapshot) -> Outcome:
        job = self._job
        scale = self._forward.scale = self.scale.value if self.scale else 1.0
        tally = self._gather_gradients(batches, scale)
        if self._note_writes(past) and self.audit:  # Pieces and recomputed blocks have written to it too often.
            raise OtherCode("the forward pass has begun to write to a large tensor of the model")
        factor = tally.correction / scale
        norm = gradients.total_norm(gradients.norms(self._parameters)) * factor
        outcome = Outcome(tally.loss(), tally.metrics())  # Waits for the device.
        if not (math.isfinite(outcome.loss) and math.isfinite(norm.item())) and not self.setup.trial:
            return self._skip(outcome, counted=tally.counted)
        if job.before_update is not None:
            norm, factor = self._show_gradients(job.before_update, factor), 1.0
        factor *= gradients.clip_factor(norm, self.clip_norm)
        with nullcontext() if self.setup.trial else job.meter.committed():
            if self.updater.layout.facts.needs_closure:
                self._search_line(batches, outcome.loss, factor)
            else:
                for index in range(len(self.updater.layout.buckets)):
                    self.updater.step(index, factor)
        if self.scale:
            self.scale.succeed()
        return outcome

    def _gather_gradients(self, batches: Sequence[Any], scale: float) -> Tally:
        cutter = self._job.cutter
        groups = [cutter.split(batch, self._pieces(batch)) for batch in batches]
        passes = sum(map(len, groups))
        tally = Tally(passes, self._job.findings.weighting)
        for pieces in groups:
            tally.next_batch()
            rewind = counters(self._job.model) if len(pieces) > 1 else None
            for index, piece in enumerate(pieces[: self.most_pieces]):
                if rewind and index:
                    rewind()  # A count of forward passes must advance once a batch.
                loss = self._loss(piece, first_piece=len(pieces) > 1 and not index)
                weight = tally.add(loss, lambda piece=piece: cutter.rows(piece), piece=len(pieces) > 1)  # type: ignore[misc]
                if not tally.consistent:
                    raise Unsuitable(Microbatch.name, "the counts that the loss divides by do not add up over pieces")
                if weight:
                    self._backward(loss.value, weight * scale)
                del loss
                if max(passes, len(pieces) * self._job.accumulate) >= WIDE_SUM_PASSES:
                    gradients.widen(self._parameters)
        return tally

    def _loss(self, batch: Any, *, first_piece: bool = False) -> Loss:
        with self.audit.watching(operators=first_piece) if self.audit else nullcontext():
            return self._forward(batch)

    def _pieces(self, batch: Any) -> int:
        if self.setup._piece_rows is None:
            return 1
        rows = self._job.cutter.rows(batch)
        return max(1, min(-(-rows // self.setup._piece_rows), rows // self.setup._smallest_piece))

    def _backward(self, loss: Tensor, factor: float) -> None:
        if factor != 1:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
        if not self.updater.layout.facts.needs_graph:
            loss.backward()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using backward.. with create_graph")  # The step clears the cycle.
            loss.backward(create_graph=True)

    def _show_gradients(self, hook: Any, factor: float) -> Tensor:
        """Lets the hook see and change the true gradients, and returns their norm after it."""
        if self.scale:
            gradients.widen(self._parameters)  # Unscaled, they would underflow in fp16.
        gradients.scale(self._parameters, factor)
        if not self.setup.trial:
            with self._job.meter.paused():
                hook()
        return gradients.total_norm(gradients.norms(self._parameters))

    def _skip(self, outcome: Outcome, *, counted: bool) -> Outcome:
        loss_is_finite = math.isfinite(outcome.loss)
        if self.scale and (loss_is_finite or self._forward.differentiated) and self.scale.fall():
            outcome.skipped, outcome.rescaled = (
                f"fp16 overflow; the loss scale is now {self.scale.value:g}",
                True,
            )
        elif not counted:
            outcome.skipped = "no label counts toward the loss"
        else:
            outcome.skipped = "the gradient is not finite" if loss_is_finite else f"the loss is {outcome.loss}"
        return outcome

    def _search_line(self, batches: Sequence[Any], loss: float, factor: float) -> None:
        """For an optimizer such as L-BFGS, which evaluates the loss as often as it likes."""
        gradients.scale(self._parameters, factor)
        known = [] if self.setup.trial else [loss]

        def closure() -> Tensor:
            if known:
                return torch.tensor(known.pop(), dtype=torch.float64)
            gradients.clear(self._parameters)
            tally = self._gather_gradients(batches, 1.0)
            norm = gradients.total_norm(gradients.norms(self._parameters)) * tally.correction
            gradients.scale(self._parameters, tally.correction * gradients.clip_factor(norm, self.clip_norm))
            return torch.tensor(tally.loss(), dtype=torch.float64)

        self.updater.step_with_closure(closure)

    def _update_in_backward(self, batch: Any, past: Snapshot) -> Outcome:
        job = self._job
        factor = 1.0
        for measuring in (True, False) if self.clip_norm is not None or job.findings.wild_gradients else (False,):
            marks = _versions([batch])
            loss = self._loss(batch)
            # Waits for the device: after this point, a bad loss could no longer be skipped.
            outcome = Outcome(loss.value.item(), {name: float(value) for name, value in loss.metrics.items()})
            if not math.isfinite(outcome.loss) and not self.setup.trial:
                return self._skip(outcome, counted=True)
            if measuring:
                norm = in_backward.measure_only(loss.value, self._parameters)
                if not math.isfinite(norm.item()) and not self.setup.trial:
                    return self._skip(outcome, counted=True)
                if _versions([batch]) != marks:
                    raise Unsuitable(in_backward.NAME, "clipping needs a second pass, and the first changed the batch")
                factor = gradients.clip_factor(norm, self.clip_norm)
                del loss
                past.restore()
        finite = in_backward.backward_and_update(loss.value, self.updater, job.meter, factor, checking=self.setup.trial)
        if not finite and not self.setup.trial:
            job.findings.wild_gradients = True
            warnings.warn(
                "The loss was finite but a gradient was not. The update inside backward had begun, so it went "
                "on with zeros for those entries. From now on, such a step is skipped whole.",
                stacklevel=2,
            )
        return outcome


def _versions(batches: Sequence[Any]) -> list[int]:
    return [_torch.version(tensor) for _, tensor in _batches.tensors(list(batches))]
