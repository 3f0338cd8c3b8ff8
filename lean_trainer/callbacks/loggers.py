"""Writes a run's figures to a file, or to an experiment tracker."""

import importlib.util
import json
import math
import os
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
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
_WANDB_AXIS, _LONGEST_MLFLOW_NAME = "trainer/step", 250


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
        return {"path": self._path_checksum(), "bytes": self.path.stat().st_size if self.path.is_file() else 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._leads and state["path"] in (self._path_checksum(), str(self.path)) and self.path.is_file():
            os.truncate(self.path, min(state["bytes"], self.path.stat().st_size))

    def _path_checksum(self) -> int:
        """The path may come from the environment, which a checkpoint must not show."""
        return zlib.crc32(os.fsencode(self.path.resolve()))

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


class _WandBRows:
    """W&B drops a row below the step that its run has reached, as after a resume or a `wandb.log` of the user's.

    Such rows go to later steps of W&B's, and their charts get the trainer's step for an axis.
    """

    def __init__(self, tracker: Any, *, borrowed: bool) -> None:
        self._tracker, self._lead = tracker, 0
        self._charted: set[str] = set()
        self._last_of_others = self._reached() if borrowed else None

    def _reached(self) -> int:
        try:
            return int(self._tracker.tracker.step)
        except Exception:  # A run that processes share has no step to ask for, and drops nothing.
            return 0

    def __call__(self, figures: dict[str, float], step: int) -> None:
        lowest = max(self._reached(), self._last_of_others + 1 if self._last_of_others else 0)
        self._lead = max(self._lead, lowest - step)
        for name in sorted(figures.keys() - self._charted) if self._lead else ():
            if name and "*" not in name:  # It would be taken for a pattern, or refused.
                self._tracker.tracker.define_metric(name, step_metric=_WANDB_AXIS)
            self._charted.add(name)
        self._tracker.log(figures | {_WANDB_AXIS: step}, step=step + self._lead)


class _MLflowRows:
    """MLflow raises on a name that could not be a file's path, and a metric may first appear late in a run."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._names: dict[str, str] = {}

    def __call__(self, figures: dict[str, float], step: int) -> None:
        new = {name: _for_mlflow(name) for name in figures if name not in self._names}
        for name in sorted(new, key=lambda name: (new[name] != name, name)):
            legal = new[name]
            if self._clashes(legal):
                legal = legal.replace("/", "_")
            if self._clashes(legal) or len(legal) > _LONGEST_MLFLOW_NAME:
                legal = f"{legal[: _LONGEST_MLFLOW_NAME - 9]}_{zlib.crc32(name.encode()):08x}"
            self._names[name] = legal
        self._tracker.log({self._names[name]: value for name, value in figures.items()}, step=step)

    def _clashes(self, name: str) -> bool:
        """A store of files cannot have both "loss" and "loss/aux"."""
        return any(f"{name}/".startswith(f"{own}/") or own.startswith(f"{name}/") for own in self._names.values())


def _for_mlflow(name: str) -> str:
    forbidden = r"[^\w.\-/ ]|[. ](?=/|$)" if os.name == "nt" else r"[^\w.\-/ :]"
    parts = re.sub(forbidden, "_", name.replace("@", "_at_")).split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)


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
        self._log: Callable[[dict[str, float], int], None]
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
        self._open(run)
        self._log(figures, run.job.state.step)

    def _open(self, run: "Run") -> None:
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
            if self.name == "wandb":
                self._log = _WandBRows(tracker, borrowed=self._borrowed)
            else:
                self._log = _MLflowRows(tracker) if self.name == "mlflow" else tracker.log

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
