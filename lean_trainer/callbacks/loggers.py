"""Writes a run's figures to a file, or to an experiment tracker."""

import importlib.util
import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lean_trainer import _checks, _dice
from lean_trainer._errors import unknown
from lean_trainer._monitor import PREFIX
from lean_trainer._optim.team import members_of
from lean_trainer.callbacks.base import Callback

if TYPE_CHECKING:
    from lean_trainer._run import Run

_TRACKERS = {"tensorboard": "TensorBoardTracker", "wandb": "WandBTracker", "mlflow": "MLflowTracker"}


class _Logger(Callback, ABC):
    def __init__(self, every: int) -> None:
        _checks.check_count("every", every)
        self.every = every
        self._rates: dict[str, float] = {}

    @abstractmethod
    def _write(self, run: "Run", figures: dict[str, float]) -> None:
        pass

    def _before_step(self, run: "Run") -> None:
        """Notes the rates that the step will use, since the schedule has moved on by its end."""
        self._rates = {}
        if not self._is_due(run.job.state.step + 1):
            return
        for phase, optimizer in members_of(run.job.optimizer()).items():
            for index, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:
                    self._rates["_".join(filter(None, (phase, "lr", str(index or ""))))] = float(group["lr"])

    def _after_step(self, run: "Run", *, updated: bool) -> None:
        state = run.job.state
        if run.job.world.leads and (self._is_due(state.step) or not updated):
            own = {
                name: value
                for name, value in state.metrics.items()
                if name.removeprefix(PREFIX) not in run.figures or not name.startswith(PREFIX)
            }
            totals = {"peak_bytes": run.job.meter.peak, "skipped": state.skipped}
            self._write(run, {"loss": run.losses[-1], **own, **self._rates, **totals})

    def _after_validation(self, run: "Run") -> None:
        metrics = run.job.state.metrics
        if run.job.world.leads:
            self._write(
                run, {n: value for n, value in metrics.items() if n.startswith(PREFIX) and isinstance(value, float)}
            )

    def _is_due(self, step: int) -> bool:
        return step % self.every == 0


class LogJSONLines(_Logger):
    """Appends one JSON object to `path` every so many steps, and one for each validation.

    A number that is not finite is written as null. A resumed run drops the lines that came after its checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str], every: int = 1) -> None:
        super().__init__(every)
        self.path = _checks.as_path("LogJSONLines' path", path)
        self._leads = True

    def state_dict(self) -> dict[str, Any]:
        return {"path": str(self.path), "bytes": self.path.stat().st_size if self.path.is_file() else 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._leads and state["path"] == str(self.path) and self.path.is_file():
            os.truncate(self.path, min(state["bytes"], self.path.stat().st_size))

    @contextmanager
    def _serving(self, run: "Run") -> Iterator[None]:
        self._leads = run.job.world.leads
        if self._leads:
            self._append("")
        yield

    def _write(self, run: "Run", figures: dict[str, float]) -> None:
        state = run.job.state
        where = {"step": state.step, "epoch": state.epoch, "time": time.time()}
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        self._append(json.dumps(where | finite | where) + "\n")

    def _append(self, text: str) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise OSError(
                error.errno, f"Cannot write the log {self.path}: {error.strerror}. Mend that, or choose another path."
            ) from error


class LogToTracker(_Logger):
    """Logs to "tensorboard", "wandb" or "mlflow" through accelerate's tracker, which gets the other options.

    `project` is the W&B project, the MLflow experiment, or TensorBoard's subfolder of `folder`. A resumed run goes
    on in the same W&B or MLflow run. One that you have started yourself is used, and left open.
    """

    def __init__(
        self,
        tracker: str,
        /,
        folder: str | os.PathLike[str] = "logs",
        *,
        project: str = "lean_trainer",
        every: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(every)
        if tracker not in _TRACKERS:
            raise unknown("tracker", str(tracker), _TRACKERS)
        if importlib.util.find_spec(tracker) is None:
            raise ValueError(
                f"The tracker {tracker!r} is not installed. Run `pip install {tracker}`, or use LogJSONLines."
            )
        self.name, self.project, self.options = tracker, project, options
        self.folder = _checks.as_path("LogToTracker's folder", folder)
        self._tracker: Any = None
        self._run_id: str | None = None
        self._job_name: str | None = None
        self._borrowed = False

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "run_id": self._run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_id = state["run_id"] if state["name"] == self.name else None

    @contextmanager
    def _serving(self, run: "Run") -> Iterator[None]:
        if self._job_name != run.job.name:
            self._run_id = None
        try:
            yield
        except BaseException:
            self._finish(failed=True)
            raise
        self._finish(failed=False)
        self._job_name = run.job.name

    def _finish(self, *, failed: bool) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker is None or self._borrowed:
            return
        if failed and self.name == "mlflow":
            importlib.import_module("mlflow").end_run("FAILED")
        elif failed and self.name == "wandb":
            tracker.tracker.finish(exit_code=1)
        else:
            tracker.finish()

    def _before_step(self, run: "Run") -> None:
        super()._before_step(run)
        if run.job.world.leads:
            self._open(run)

    def _write(self, run: "Run", figures: dict[str, float]) -> None:
        self._open(run).log(figures, step=run.job.state.step)

    def _open(self, run: "Run") -> Any:
        if self._tracker is None:
            from accelerate import (
                PartialState,
                tracking,
            )  # Only these callbacks need it, and importing it takes a second.

            generators = _dice.of_training(run.job)
            before = _dice.states(generators)  # A tracker may draw a name for its run.
            tracker = getattr(tracking, _TRACKERS[self.name])(self.project, **self._arguments(run) | self.options)
            # The trackers need it. Unlike an Accelerator, it fixes no precision.
            PartialState(cpu=run.job.world.joined and run.job.device.type == "cpu")
            self._borrowed = self._adopt_open_run(tracker)
            if not self._borrowed:
                tracker.start()
            _dice.restore(generators, before)
            own = tracker.tracker
            self._tracker, self._run_id = (
                tracker,
                getattr(own, "id", None) or getattr(getattr(own, "info", None), "run_id", None),
            )
        return self._tracker

    def _adopt_open_run(self, tracker: Any) -> bool:
        if self.name == "wandb":
            tracker.run = importlib.import_module("wandb").run
        elif self.name == "mlflow":
            tracker.active_run = importlib.import_module("mlflow").active_run()
        return self.name != "tensorboard" and tracker.tracker is not None

    def _arguments(self, run: "Run") -> dict[str, Any]:
        if self.name == "tensorboard":  # Events from after the checkpoint are hidden.
            return {"logging_dir": str(self.folder), "purge_step": run.job.state.step + 1 if run.resumed else None}
        if self.name == "wandb":
            return {"dir": str(self.folder)} | ({"id": self._run_id, "resume": "allow"} if self._run_id else {})
        return {"run_id": self._run_id}
