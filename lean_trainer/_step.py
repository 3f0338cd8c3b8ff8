"""One update under a plan: forward, backward, clip and step, or roll back."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _batches, _torch
from lean_trainer._errors import OtherCode, Unsuitable
from lean_trainer._job import Job
from lean_trainer._losses.tally import MustWait
from lean_trainer._memory.link import Readback
from lean_trainer._optim import gradients, in_backward
from lean_trainer._optim.scale import LossScale
from lean_trainer._optim.updater import Factor, Updater
from lean_trainer._optim.weights import HOST
from lean_trainer._passes import Passes
from lean_trainer._ranks.exchange import Joint
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer._uploads import Uploads, landing_bytes
from lean_trainer.strategies.base import Setup

_NORM, _DOUBT, _WILD = range(3)


@dataclass
class Outcome:
    loss: float
    metrics: dict[str, float]
    #: Why no update was made, if none was.
    skipped: str | None = None
    #: Whether the loss scale was at fault and has been lowered.
    rescaled: bool = False

    @classmethod
    def of(cls, figures: dict[Any, float]) -> "Outcome":
        return cls(figures[None], {name: value for name, value in figures.items() if isinstance(name, str)})


class Step:
    """A gated update is queued before the host asks for the loss, so the device never stands still for it."""

    def __init__(self, job: Job, setup: Setup, updater: Updater) -> None:
        self.setup = setup
        self.updater = updater
        self.clip_norm = job.clip_norm
        #: Whether the last step changed its batch, or a buffer, of which it had no copy.
        self.spoilt = False
        #: Called when all of a step has been queued. It may return the next step's batches.
        self.look_ahead: Callable[[], Sequence[Any]] = tuple
        #: When the host had queued the last step's passes.
        self.queued_at = 0.0
        self._job = job
        self.passes = Passes(job, setup, updater.layout)
        self._parameters = job.trainable()
        self._everything = job.weights.parameters()
        self._uploads: Uploads | None = None
        self._looked_ahead = False
        self.scale: LossScale | None = None
        if setup._initial_scale is not None:
            self.scale = (not setup.trial and job.loss_scale) or LossScale(setup._initial_scale)
            job.loss_scale = job.loss_scale if setup.trial else self.scale

    @property
    def committed(self) -> bool:
        """Whether it is too late to go back, here or on another rank."""
        return self.updater.committed or bool(self.passes.exchange and self.passes.exchange.result)

    def close(self) -> None:
        if self._uploads:
            self._uploads.close()
        if self.updater.wild is not None and self.updater.wild.item():
            self._note_wild_gradient()

    def run(self, batches: Sequence[Any], inventories: Sequence[Inventory] = ()) -> Outcome:
        """If this raises and `updater.committed` is false, it is as if it had never been called.

        `inventories` that are known to be up to date spare a look at the whole model while the device waits.
        """
        job = self._job
        job.weights.conceal()
        past = Snapshot(inventories or job.reachable(), job.device, job.findings.written)
        marks = _versions(batches)
        gradients.clear(self._everything)
        self.spoilt = False
        if self.passes.exchange:
            self.passes.exchange.result = None
        # The audit must get to know the operators of the checks themselves.
        first = self.passes.audit is not None and self.passes.audit.learning
        self.setup._audited = self.setup.trial or first or (job.updates & (job.updates - 1) == 0 < job.updates)
        self.setup._audited &= not self.setup._timed
        try:
            with job.others_frozen(), ExitStack() as contexts:
                for context in self.setup._step_contexts:
                    contexts.enter_context(context())
                self._reserve_uploads(batches[:1])
                self.updater.begin(job.updates)
                update = self._update_in_backward if self.setup._in_backward else self._update_after_backward
                outcome = update(batches, past)
            if not math.isfinite(outcome.loss):
                past.restore(generators=False)  # Running statistics would stay NaN for good.
            return outcome
        except BaseException:
            if not self.updater.committed:
                self.spoilt = bool(past.lost())
                past.restore()
            raise
        finally:
            gradients.clear(self._everything)
            self.updater.end()
            if not self.setup.trial:
                job.weights.reveal()
            if _versions(batches) != marks:
                self.spoilt = job.findings.copies_batch = True

    def _reserve_uploads(self, batch: Any) -> None:
        job = self._job
        if self._uploads is None and self.setup._piece_rows is None and not job.own_move:
            size = landing_bytes(batch, job.device, job.meter.room)
            self._uploads = self.passes.forward.uploads = Uploads(job.device, size) if size else None

    def _wait_for(self, figures: Readback) -> dict[Any, float]:
        upcoming, self._looked_ahead = self.look_ahead(), True
        if upcoming and self._uploads:
            self._uploads.send(upcoming[0])
        return figures.wait()  # Waits for the device.

    def _check_writes(self, past: Snapshot) -> None:
        lost = set(map(id, past.lost()))
        if lost and self.passes.audit and any(id(t) in lost for t in (*self._everything, *self._job.model.buffers())):
            raise OtherCode("the forward pass has begun to write to a large tensor of the model")  # More than once.

    def _update_after_backward(self, batches: Sequence[Any], past: Snapshot) -> Outcome:
        self._looked_ahead = False
        try:
            return self._gather_and_update(batches, past)
        except MustWait:
            self._job.findings.reads_counts = True
        # The loader may have drawn for the next batch.
        later = Snapshot((), HOST) if self._looked_ahead and self._job.device != HOST else None
        gradients.clear(self._everything)
        past.restore()
        self.updater.begin(self._job.updates)
        outcome = self._gather_and_update(batches, past)
        if later:
            later.restore()
        return outcome

    def _gather_and_update(self, batches: Sequence[Any], past: Snapshot) -> Outcome:
        job, updater = self._job, self.updater
        scale = self.scale.value if self.scale else 1.0
        tally = self.passes.gather(batches, scale, past, lambda: self._check_writes(past))
        factor, figures, doubts = tally.correction / scale, tally.figures(), tally.doubts()
        norm = (tally.norm if isinstance(tally, Joint) else self._norm()) * factor
        readback, self.queued_at = Readback({**figures, _NORM: norm, _DOUBT: sum(doubts)}), time.perf_counter()
        queued = updater.gated and job.before_update is None and tally.counted and norm.device == job.device
        queued = queued and not self.passes.exchange
        if queued:
            updater.rescales = self.clip_norm is not None or isinstance(factor, Tensor) or factor != 1
            self._update(gradients.gate(factor, norm, self.clip_norm, torch.as_tensor(figures[None]), *doubts))
        found = self._wait_for(readback) if queued else readback.wait()  # Waits for the device.
        outcome = Outcome.of(found)
        sound = all(math.isfinite(found[key]) for key in (None, _NORM, _DOUBT))
        updater.conclude(skipped=not sound)
        if not math.isfinite(found[_DOUBT]):
            raise MustWait
        if not sound and not self.setup.trial:
            return self._skip(outcome, counted=tally.counted)
        if not queued:
            factor = float(factor)
            if job.before_update is not None:
                norm, factor = self._show_gradients(job.before_update, factor), 1.0
            factor *= gradients.clip_factor(norm.float() if doubts else norm, self.clip_norm)
            if updater.layout.facts.needs_closure:
                self._search_line(batches, outcome.loss, factor)
            else:
                self._update(factor)
        if self.scale:
            self.scale.succeed()
        return outcome

    def _norm(self) -> Tensor:
        return gradients.total_norm([*gradients.norms(self._parameters), *self.passes.far.norms.values()])

    def _update(self, factor: Factor) -> None:
        self.updater.grads.update(self.passes.far.sums)
        with nullcontext() if self.setup.trial else self._job.meter.committed():
            for index in range(len(self.updater.layout.buckets)):
                self.updater.step(index, factor)
            if self.passes.exchange and self.setup._keeping.sharded:
                self.updater.settle()
                self.passes.exchange.share_weights()

    def _show_gradients(self, hook: Callable[[], None], factor: float) -> Tensor:
        """Lets the hook see and change the true gradients, and returns their norm after it."""
        job, far = self._job, self.passes.far
        if self.scale:
            gradients.widen(self._parameters)  # Unscaled, they would underflow in fp16.
        gradients.scale(self._parameters, factor)
        if self.setup.trial:
            return self._norm()
        job.weights.reveal()
        gradients.attach(far.sums)
        gradients.scale(far.sums, factor)
        with job.meter.paused():
            hook()
        norm = gradients.total_norm(gradients.norms(self._parameters))
        far.sums = gradients.detach(self.updater.layout.away)
        job.weights.conceal()
        self.updater.begin(job.updates)  # What was fetched ahead may have been changed.
        return norm

    def _skip(self, outcome: Outcome, *, counted: bool) -> Outcome:
        loss_is_finite = math.isfinite(outcome.loss)
        # A rank without rows must decide as the others do.
        twice = self._job.findings.double_backward if self.passes.exchange else self.passes.forward.differentiated
        if self.scale and (loss_is_finite or twice) and self.scale.fall():
            outcome.skipped, outcome.rescaled = f"fp16 overflow; the loss scale is now {self.scale.value:g}", True
        elif not counted:
            outcome.skipped = "no label counts toward the loss"
        else:
            outcome.skipped = "the gradient is not finite" if loss_is_finite else f"the loss is {outcome.loss}"
        return outcome

    def _search_line(self, batches: Sequence[Any], loss: float, factor: float) -> None:
        """For an optimizer such as L-BFGS, which evaluates the loss as often as it likes."""
        gradients.scale(self._parameters, factor)
        known = [] if self.setup.trial else [loss]
        self._job.findings.reads_counts = True

        def closure() -> Tensor:
            if known:
                return torch.tensor(known.pop(), dtype=torch.float64)
            gradients.clear(self._parameters)
            tally = self.passes.gather(batches, 1.0)
            clip = gradients.clip_factor(self._norm() * tally.correction, self.clip_norm)
            gradients.scale(self._parameters, tally.correction * clip)
            return torch.tensor(float(tally.figures()[None]), dtype=torch.float64)

        with nullcontext() if self.setup.trial else self._job.meter.committed():
            self.updater.step_with_closure(closure)

    def _update_in_backward(self, batches: Sequence[Any], past: Snapshot) -> Outcome:
        job, updater, trial = self._job, self.updater, self.setup.trial
        gated, norm = updater.layout.fused, None
        if self.clip_norm is not None or job.findings.wild_gradients:
            marks = _versions(batches)
            norm = in_backward.measure_only(self.passes.loss(batches[0]).value, self._parameters)
            if _versions(batches) != marks:
                raise Unsuitable(in_backward.NAME, "clipping needs a second pass, and the first changed the batch")
            past.restore()
        loss = self.passes.loss(batches[0])
        extras = {_NORM: 0 if norm is None else norm, _WILD: 0 if updater.wild is None else updater.wild}
        readback = Readback({None: loss.value.detach(), **loss.metrics, **extras})

        def backward(factor: Factor) -> list[Tensor]:
            checking = trial and not self.setup._timed
            norms = in_backward.backward_and_update(loss.value, updater, job.meter, factor, checking=checking)
            self.queued_at = time.perf_counter()
            return norms

        if gated:
            backward(gradients.gate(1.0, norm, self.clip_norm, loss.value))
        found = self._wait_for(readback) if gated else readback.wait()  # Waits for the device.
        outcome, wild = Outcome.of(found), bool(found[_WILD])
        sound = math.isfinite(outcome.loss) and math.isfinite(found[_NORM])
        updater.conclude(skipped=not sound)
        if not sound and not trial:
            return self._skip(outcome, counted=True)
        if not gated:
            norms = backward(1.0 if norm is None else gradients.clip_factor(norm, self.clip_norm))
            wild = not torch.isfinite(gradients.total_norm(norms))  # Waits for the device.
        if wild and not trial:
            self._note_wild_gradient()
        return outcome

    def _note_wild_gradient(self) -> None:
        if not self._job.findings.wild_gradients:
            self._job.findings.wild_gradients = True
            warnings.warn(
                "The loss was finite but a gradient was not. The update inside backward had begun, so it went "
                "on with zeros for those entries. From now on, such a step is skipped whole.",
                stacklevel=2,
            )


def _versions(batches: Sequence[Any]) -> list[int]:
    return [_torch.version(tensor) for _, tensor in _batches.tensors(list(batches))]
