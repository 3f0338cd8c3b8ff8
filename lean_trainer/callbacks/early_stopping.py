"""Ends a run that has stopped improving, and goes back to its best weights."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lean_trainer import _checks
from lean_trainer._job import Job
from lean_trainer._monitor import PREFIX, Monitor
from lean_trainer._saving.changes import buffers_by_name, parameters_by_name, small_buffers, trainable_by_name
from lean_trainer._shadow import Shadow
from lean_trainer.callbacks.base import Callback

if TYPE_CHECKING:
    from lean_trainer._run import Run


class EarlyStopping(Callback):
    """Stops after `patience` validations in a row in which `monitor` has not improved by more than `min_delta`.

    `mode` is "min" or "max", and by default follows the metric's name. With `restore_best`, the run ends with the
    weights and buffers of its best validation, also if it does not stop early.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        self._monitor = Monitor("EarlyStopping", monitor, mode)
        _checks.check_count("patience", patience)
        _checks.check_amount("min_delta", min_delta, zero=True)
        self.patience, self.min_delta, self.restore_best = patience, min_delta, restore_best
        self._best = Shadow("EarlyStopping", hot=False)
        self._reset()

    def _reset(self) -> None:
        #: The best value so far, the step that reached it, and the validations since.
        self.best: float | None = None
        self.best_step: int | None = None
        self.waited = 0
        self._covered: object = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "monitor": [self._monitor.name.removeprefix(PREFIX), self._monitor.mode],
            "best": self.best,
            "best_step": self.best_step,
            "waited": self.waited,
            "weights": dict(self._best.tensors) if self.best is not None else {},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._adopt_state({**state, "weights": {name: t.to("cpu", copy=True) for name, t in state["weights"].items()}})

    def _adopt_state(self, state: Mapping[str, Any]) -> None:
        lacks_weights = self.restore_best and state["best"] is not None and not state["weights"]
        if lacks_weights or state["monitor"] != self.state_dict()["monitor"]:
            warnings.warn("The checkpoint's EarlyStopping had other settings, so this one starts anew.", stacklevel=2)
            return
        self.best, self.best_step, self.waited = state["best"], state["best_step"], state["waited"]
        self._best.tensors = dict(state["weights"])

    @contextmanager
    def _serving(self, run: "Run") -> Iterator[None]:
        self._monitor.check_run(validates=run.validation is not None)
        self._reset()
        try:
            yield
        finally:
            self._best.tensors = {}

    def _bytes_to_come(self, job: Job) -> int:
        return self.restore_best * self._best.bytes_to_come(job, trainable_by_name(job))

    def _after_resume(self, run: "Run") -> None:
        run.stopping |= self.waited >= self.patience

    def _before_step(self, run: "Run") -> None:
        if self.restore_best and (live := run.changes.trainable()) is not self._covered:
            self._covered = live  # Its room is taken before the step is planned.
            run.changes.begin()
            self._best.cover(run.job, live)

    def _after_validation(self, run: "Run") -> None:
        job, value = run.job, self._monitor.read(run.figures)
        sign = 1 if self._monitor.direction() == "min" else -1
        if not math.isnan(value) and (self.best is None or sign * (self.best - value) > self.min_delta):
            self.best, self.best_step, self.waited = value, job.state.step, 0
            if self.restore_best:
                with job.meter.watch(enforce=False):
                    self._best.cover(job, live := run.changes.moved() | small_buffers(job))
                    self._best.take(job, live)
            return
        self.waited += 1
        if self.waited >= self.patience:
            run.progress.say(f"Stopping early: {self._monitor.name} has not improved in {self.waited} validations.")
            run.stopping = True

    def _conclude(self, run: "Run") -> None:
        if self.restore_best and self.best is not None and self._best.tensors:
            job = run.job
            run.stepper.close()
            with job.meter.watch(enforce=False):
                self._best.give(job, parameters_by_name(job) | buffers_by_name(job))
            run.progress.say(
                f"The model has the weights of step {self.best_step}: {self._monitor.name} {self.best:.4g}."
            )
