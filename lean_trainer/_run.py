"""The loop of one `fit`."""

import copy
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lean_trainer import _dice, _torch
from lean_trainer._errors import Interrupted
from lean_trainer._feed import Feed
from lean_trainer._hooks import Hooks
from lean_trainer._interrupts import Interrupts
from lean_trainer._job import Job
from lean_trainer._monitor import PREFIX
from lean_trainer._optim.pacing import Schedules
from lean_trainer._phases import Stepper, merged
from lean_trainer._progress import Progress
from lean_trainer._ranks.levelling import level_ranks
from lean_trainer._ranks.strays import warn_of_strays
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer._saving.changes import Changes
from lean_trainer._saving.checkpoint import Checkpoint
from lean_trainer._saving.step_state import StepState
from lean_trainer._step import Outcome

#: This many steps in a row without a finite loss and gradient stop the run.
_PATIENCE = 3


@dataclass(frozen=True)
class Validation:
    """Without `every`, it runs at the end of each epoch."""

    loader: Iterable[Any]
    every: int | None
    evaluate: Callable[[Iterable[Any], Callable[[], None]], dict[str, Any]]


@dataclass(eq=False)
class Run:
    job: Job
    hooks: Hooks
    feed: Feed
    stepper: Stepper
    schedules: Schedules
    validation: Validation | None
    changes: Changes
    step_state: StepState
    progress: Progress
    interrupts: Interrupts
    #: Is shown the first batch before it is planned for.
    meet: Callable[[Any], None]

    def __post_init__(self) -> None:
        self.losses: list[float] = []
        self.stopping = self.resumed = self._met = self._level = self._scheduled = self._finished = False
        #: The states that `on_epoch_start` started from, since a resumed run fires it again.
        self.before_epoch: dict[str, Any] = {}
        #: The last validation's figures, and the step that it came after.
        self.figures: dict[str, Any] = {}
        self._validated = self._began = self.job.state.step
        self._began_epoch = self.job.state.epoch
        #: True from an epoch's last batch until its end has been seen to.
        self._closing = False
        self._whole = self._stepping = False
        #: True from asking the loader for a step's batches until that step has been made.
        self._drawn = False
        #: The updates that had been made when the step began.
        self._updates = self.job.updates
        self._bad_steps = 0
        self._signal: int | None = None
        self.feed.watch = lambda: self.job.meter.watch(enforce=False, familiar=self.stepper.familiar)

    def go(self, checkpoint: Checkpoint | None) -> None:
        with ExitStack() as served:
            served.callback(self.feed.close)
            for callback in self.hooks.callbacks:
                served.enter_context(callback._serving(self))
            if self.job.world.size == 1:  # A rank that left its work would leave the others waiting in theirs.
                served.enter_context(self._promptly())
            try:
                self._loop(checkpoint)
            except (Exception, Interrupted) as error:
                if not (isinstance(error, Interrupted) or (self._whole and self.job.world.size == 1)):
                    raise
                interrupted = isinstance(error, Interrupted) or self.interrupts.received is not None
                self._stepping = False
                if self._drawn:
                    self.feed.put_back()
                self._rest(last=interrupted)
                if not interrupted:
                    raise
                self.feed.abandon()

    @contextmanager
    def _promptly(self) -> Iterator[None]:
        """Lets a signal cut short a wait for the loader, a trial, and compiling."""
        self.feed.waiting, self.job.interruptible = self.interrupts.allowed, self._trying
        try:
            with self.interrupts.allowed(lambda frame: _torch.is_compiling() and self._can_drop(frame)):
                yield
        finally:
            self.job.interruptible = nullcontext

    def _trying(self) -> AbstractContextManager[None]:
        if not self._stepping or self.job.updates != self._updates:
            return nullcontext()
        self._heed_interrupt()
        return self.interrupts.allowed(self._can_drop)

    def _can_drop(self, frame: FrameType | None) -> bool:
        """With several optimizers, an earlier one's turn may have left the step half done."""
        return self._stepping and self.job.updates == self._updates and self._is_in_loss(frame)

    def _is_in_loss(self, frame: FrameType | None) -> bool:
        """An error from the loss is one that everything around it knows how to undo."""
        loss = self.job.compute_loss.__code__
        return any(outer.f_code is loss for outer, _ in traceback.walk_stack(frame))

    def _loop(self, checkpoint: Checkpoint | None) -> None:
        self.hooks.fire("on_fit_start")
        self.hooks.connect(self.job)
        self.feed.hooked = bool(self.hooks.listeners("on_step_end") or self.validation or self.feed.remembers)
        self.feed.untouched = self.hooks.look_at_state(self.job)
        if checkpoint is not None or self.feed.remembers:
            self.step_state.begin()
        if checkpoint is not None:
            self._resume(checkpoint)
        while self._going_on() and self.feed.has_epochs():
            self._heed_interrupt()
            self._announce_epoch()
            self._start_epoch()
            self._epoch()
        self._finish()
        self.stepper.settle()
        level_ranks(self.job, weights=False)
        for callback in self.hooks.callbacks:
            callback._conclude(self)

    def _announce_epoch(self) -> None:
        self.feed.tell_epoch()
        if self.feed.remembers:
            listeners = self.hooks.listeners("on_epoch_start")
            owners = {name: o for name, o in self.hooks.stateful().items() if any(o is each for each in listeners)}
            self.before_epoch = {name: copy.deepcopy(owner.state_dict()) for name, owner in owners.items()}
        self.hooks.fire("on_epoch_start")

    def _start_epoch(self) -> None:
        self._drawn = True
        with self._harmless():
            self.feed.start_epoch()
        self._drawn = False

    def _epoch(self) -> None:
        while self._going_on() and (batches := self._fetch()) is not None:
            self._step(batches)
            del batches
            self.hooks.fire("on_step_end")
            self._validate(self._is_due())
            if not self.feed.finished_epoch():
                self._rest()
        if self.feed.finished_epoch():
            self.feed.leave_epoch()
            self.job.state.epoch += 1
            self._closing = True
            self._close_epoch()
        else:
            self._finish()
            self.stepper.settle()
            self.hooks.fire("on_epoch_end")

    def _step(self, batches: list[Any]) -> None:
        job, state = self.job, self.job.state
        job.release()
        if batches and not self._met:
            self.meet(batches[0])
            self._met = True
        if not self.losses:
            self._take_weights()
            self.start_schedules()
        for callback in self.hooks.callbacks:
            callback._before_step(self)
        self._stepping, self._updates = True, job.updates
        outcomes = self.stepper.step(batches, self.schedules.after_update)
        self._stepping = self._drawn = False
        outcome = self._last = merged(outcomes)
        self.losses.append(outcome.loss)
        state.step += 1
        state.loss, state.metrics = outcome.loss, outcome.metrics | _prefixed(self.figures)
        if updated := any(own.skipped is None for own in outcomes.values()):
            self.schedules.after_step()
        self._note_skip(outcome)
        for callback in self.hooks.callbacks:
            callback._after_step(self, updated=updated)
        if len(self.losses) == 1:
            warn_of_strays(job.world, job.device)
        self.progress.advance(outcome.loss, job.meter.peak, job.meter.budget)
        if self.hooks.listeners("on_step_end"):
            self.stepper.settle()

    def _close_epoch(self) -> None:
        self._validate(self._is_due() or not (self.validation and self.validation.every))
        self.schedules.after("epoch", self.figures)
        self._closing = False
        self.stepper.settle()
        self.hooks.fire("on_epoch_end")
        self._rest()

    def _finish(self) -> None:
        """A longer run would not validate here, so the checkpoint must not know of that."""
        if not self._finished:
            if 0 < len(self.losses) == self._bad_steps:
                raise _diverged(self._last, len(self.losses))
            self._rest(last=True)
            self._finished = True
            self._validate(True)

    def _validate(self, due: bool) -> None:
        state = self.job.state
        if not (due and self.validation and self._validated != state.step):
            return
        self._confer()
        self._heed_interrupt()
        with ExitStack() as weights:
            for callback in self.hooks.callbacks:
                weights.enter_context(callback._validating(self))
            with self._harmless():
                figures = self._evaluate(self.validation)
            self.figures, self._validated = figures, state.step
            state.metrics = state.metrics | _prefixed(figures)
            self.progress.report(state.step, _prefixed(figures))
            self.schedules.after("validation", figures)
            self.stepper.settle()
            for callback in self.hooks.callbacks:
                callback._after_validation(self)
            self.hooks.fire("on_validation_end")

    def _evaluate(self, validation: Validation) -> dict[str, Any]:
        if self.job.world.size > 1:
            return validation.evaluate(validation.loader, self._heed_interrupt)
        with self.interrupts.allowed(self._is_in_loss):
            return validation.evaluate(self.interrupts.between(validation.loader), self._heed_interrupt)

    def _resume(self, checkpoint: Checkpoint) -> None:
        """An epoch that was cut short starts again for its hooks and its loader, and the rest is restored after."""
        saved, position = checkpoint["run"], checkpoint["data"]
        self.figures, self._validated, self._closing = saved["figures"], saved["validated"], saved["closing"]
        self._began, self._began_epoch = saved["began"], saved["began_epoch"]
        if not self.job.weights.any_lazy():
            self._take_weights()  # What is frozen came from rank 0 in the first run too.
        checkpoint.check(self)
        self.resumed = True
        unopened = position.get("unopened", False)
        inside = (unopened or position["batches"] is not None) and self._going_on() and self.feed.has_epochs()
        if inside:
            checkpoint.restore_hooks(self.hooks.stateful(), "callbacks_before_epoch")
            self._announce_epoch()
        self.feed.go_to(position, inside=inside and not unopened)
        checkpoint.accepted = True
        checkpoint.restore(self)
        self.progress.say(f"Resumed from {checkpoint.path} at step {self.job.state.step}.")
        for callback in self.hooks.callbacks:
            callback._after_resume(self)
        if self._closing:
            self._close_epoch()
        self._validate(self._is_due())
        if inside and unopened:
            self._start_epoch()
        if inside:
            self._epoch()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lends the model out. The run then goes on with the random draws that it would have had."""
        job = self.job
        if self._stepping:
            raise RuntimeError("evaluate, predict and save cannot be called in the middle of a step. Use on_step_end.")
        reached = (generator for inventory in job.reachable() for generator in inventory.generators)
        dice = Snapshot((), job.device, generators=[*_dice.of_training(job).values(), *reached])
        try:
            with self.stepper.suspended():
                yield
        finally:
            dice.restore()

    def state_dict(self) -> dict[str, Any]:
        return {
            "figures": self.figures,
            "validated": self._validated,
            "closing": self._closing,
            "began": self._began,
            "began_epoch": self._began_epoch,
        }

    @property
    def mark(self) -> tuple[int, int, int, bool]:
        """Differs whenever a checkpoint would."""
        return self.job.state.step, self.job.state.epoch, self._validated, self._closing

    def start_schedules(self) -> None:
        if not self._scheduled:
            state, feed = self.job.state, self.feed
            steps = None if feed.total is None else state.step - self._began + feed.total
            epochs = None if feed.total_epochs is None else state.epoch - self._began_epoch + feed.total_epochs
            self.schedules.start(self.job.optimizer(), steps, epochs, validates=self.validation is not None)
            self._scheduled = True

    def _take_weights(self) -> None:
        """The ranks may have built their models from different seeds."""
        if not self._level:
            level_ranks(self.job, weights=True)
            self._level = True

    def _confer(self) -> None:
        """A wish to stop, or a signal, on one rank holds for all."""
        wishes = self.job.world.gather("whether to go on", (self.stopping, self.interrupts.received))
        self.stopping = any(stopping for stopping, _ in wishes)
        self._signal = next((number for _, number in wishes if number is not None), None)
        self.interrupts.share(self._signal)

    def _going_on(self) -> bool:
        self._confer()
        return not self.stopping and self.feed.has_steps()

    def _is_due(self) -> bool:
        every = self.validation and self.validation.every
        return bool(every and self.job.state.step % every == 0)

    def _fetch(self) -> list[Any] | None:
        self._heed_interrupt()
        self._drawn = True
        with self._harmless():
            batches = self.feed.next()
        self._drawn = batches is not None
        return batches

    def _heed_interrupt(self) -> None:
        if self._signal is not None or (self.job.world.size == 1 and self.interrupts.received is not None):
            raise Interrupted

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """A failure inside leaves the run fit to be saved, and the flag up to say so."""
        self._whole = True
        yield
        self._whole = False

    def _rest(self, *, last: bool = False) -> None:
        """Every hook of the step has run, so this is where a checkpoint is whole."""
        if not self._finished:
            for callback in self.hooks.callbacks:
                callback._at_rest(self, last=last)

    def _note_skip(self, outcome: Outcome) -> None:
        state = self.job.state
        if outcome.skipped is None:
            self._bad_steps = 0
            return
        state.skipped += 1
        self.progress.say(f"Step {state.step} skipped: {outcome.skipped}.")
        if not outcome.harmless:
            warnings.warn(f"Step {state.step} made no update: {outcome.skipped}.", stacklevel=6)
            self._bad_steps += 1
        if self._bad_steps == _PATIENCE:
            raise _diverged(outcome, _PATIENCE)


def _prefixed(figures: dict[str, Any]) -> dict[str, Any]:
    return {name if name.startswith(PREFIX) else PREFIX + name: value for name, value in figures.items()}


def _diverged(outcome: Outcome, steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"The loss or its gradient was non-finite for {steps} step{'s' * (steps > 1)} in a row "
        f"({outcome.skipped}). The model has its last good weights. Check the data for NaN, lower the "
        "learning rate, or set clip_norm=."
    )
