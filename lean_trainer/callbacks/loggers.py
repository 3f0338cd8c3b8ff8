"""Writes a run's metrics to a file, or to an experiment tracker."""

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
from typing import Any

from lean_trainer._core import checks, rng
from lean_trainer._core.errors import unknown
from lean_trainer._core.optimizers import members_of
from lean_trainer.trainer.callback import FitPlugin
from lean_trainer.trainer.fit_loop import FitLoop
from lean_trainer.trainer.state import VAL_PREFIX, prefixed

_TRACKERS = {"tensorboard": "TensorBoardTracker", "wandb": "WandBTracker", "mlflow": "MLflowTracker"}
_WANDB_AXIS, _LONGEST_MLFLOW_NAME = "trainer/step", 250


class _Logger(FitPlugin, ABC):
    def __init__(self, every: int) -> None:
        checks.check_count("every", every)
        self.every = every
        self._rates: dict[str, float] = {}

    @abstractmethod
    def _write(self, fit: FitLoop, metrics: dict[str, float]) -> None:
        """Is called on rank 0 alone."""

    def before_step(self, fit: FitLoop) -> None:
        """Notes the rates that the step will use, since the schedule has moved on by its end."""
        self._rates, is_due = {}, (fit.state.step + 1) % self.every == 0
        for phase, optimizer in members_of(fit.session.optimizer).items() if is_due else ():
            for index, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:
                    self._rates["_".join(filter(None, (phase, "lr", str(index or ""))))] = float(group["lr"])

    def after_step(self, fit: FitLoop, *, updated: bool) -> None:
        if fit.world.leads and (fit.state.step % self.every == 0 or not updated):
            validated = prefixed(fit.val_metrics)
            own = {name: value for name, value in fit.state.metrics.items() if name not in validated}
            totals = {"peak_bytes": fit.session.meter.peak, "skipped": fit.state.skipped}
            self._write(fit, {"loss": fit.losses[-1], **own, **self._rates, **totals})

    def after_validation(self, fit: FitLoop) -> None:
        numbers = {name: value for name, value in fit.state.metrics.items() if isinstance(value, float)}
        if fit.world.leads:
            self._write(fit, {name: value for name, value in numbers.items() if name.startswith(VAL_PREFIX)})


class LogJSONLines(_Logger):
    """Appends one JSON object to `path` every so many steps, and one for each validation.

    A number that is not finite is written as null. A resumed run drops the lines that came after its checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str], every: int = 1) -> None:
        super().__init__(every)
        self.path = checks.as_path("LogJSONLines' path", path)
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
    def around_fit(self, fit: FitLoop) -> Iterator[None]:
        self._leads = fit.world.leads
        if self._leads:
            self._append("")
        yield

    def _write(self, fit: FitLoop, metrics: dict[str, float]) -> None:
        when = {"step": fit.state.step, "epoch": fit.state.epoch, "time": time.time()}
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append(json.dumps(when | finite | when) + "\n")

    def _append(self, text: str) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            message = f"Cannot write the log {self.path}: {error.strerror}. Mend that, or choose another path."
            raise OSError(error.errno, message) from error


class _WandBRows:
    """W&B drops a row below the step that its run has reached, as after a resume or a `wandb.log` of the user's.

    Such rows go to later steps of W&B's, and their charts get the trainer's step for an axis.
    """

    def __init__(self, tracker: Any, *, borrowed: bool) -> None:
        self._tracker, self._offset = tracker, 0
        self._charted: set[str] = set()
        self._last_of_others = self._reached() if borrowed else None

    def _reached(self) -> int:
        try:
            return int(self._tracker.tracker.step)
        except Exception:  # A run that processes share has no step to ask for, and drops nothing.
            return 0

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        lowest = max(self._reached(), self._last_of_others + 1 if self._last_of_others else 0)
        self._offset = max(self._offset, lowest - step)
        for name in sorted(metrics.keys() - self._charted) if self._offset else ():
            if name and "*" not in name:  # It would be taken for a pattern, or refused.
                self._tracker.tracker.define_metric(name, step_metric=_WANDB_AXIS)
            self._charted.add(name)
        self._tracker.log(metrics | {_WANDB_AXIS: step}, step=step + self._offset)


class _MLflowRows:
    """MLflow raises on a name that could not be a file's path, and a metric may first appear late in a run."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._names: dict[str, str] = {}

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        new = {name: _for_mlflow(name) for name in metrics if name not in self._names}
        for name in sorted(new, key=lambda name: (new[name] != name, name)):
            legal = new[name]
            if self._clashes(legal):
                legal = legal.replace("/", "_")
            if self._clashes(legal) or len(legal) > _LONGEST_MLFLOW_NAME:
                legal = f"{legal[: _LONGEST_MLFLOW_NAME - 9]}_{zlib.crc32(name.encode()):08x}"
            self._names[name] = legal
        self._tracker.log({self._names[name]: value for name, value in metrics.items()}, step=step)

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
            raise ValueError(f"{tracker!r} is not installed. Run `pip install {tracker}`, or use LogJSONLines.")
        self.name, self.project, self.options = tracker, project, options
        self.folder = checks.as_path("LogToTracker's folder", folder)
        self._tracker: Any = None
        self._log: Callable[[dict[str, float], int], None]
        self._run_id: str | None = None
        self._last_fit: str | None = None
        self._borrowed = False

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "run_id": self._run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_id = state["run_id"] if state["name"] == self.name else None

    @contextmanager
    def around_fit(self, fit: FitLoop) -> Iterator[None]:
        if self._last_fit != fit.run_id:
            self._run_id = None
        try:
            yield
        except BaseException:
            self._finish(failed=True)
            raise
        self._finish(failed=False)
        self._last_fit = fit.run_id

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

    def before_step(self, fit: FitLoop) -> None:
        super().before_step(fit)
        if fit.world.leads:
            self._open(fit)

    def _write(self, fit: FitLoop, metrics: dict[str, float]) -> None:
        self._open(fit)
        self._log(metrics, fit.state.step)

    def _open(self, fit: FitLoop) -> None:
        if self._tracker is not None:
            return
        from accelerate import PartialState, tracking  # Importing it takes a second.

        generators = fit.session.generators()
        before = rng.states(generators)  # A tracker may draw a name for its run.
        tracker = getattr(tracking, _TRACKERS[self.name])(self.project, **self._arguments(fit) | self.options)
        # The trackers need it. Unlike an Accelerator, it fixes no precision.
        PartialState(cpu=fit.world.joined and fit.engine.device.type == "cpu")
        if self.name == "wandb":
            tracker.run = importlib.import_module("wandb").run
        elif self.name == "mlflow":
            tracker.active_run = importlib.import_module("mlflow").active_run()
        self._borrowed = self.name != "tensorboard" and tracker.tracker is not None
        if not self._borrowed:
            tracker.start()
        rng.restore(generators, before)
        self._tracker, run = tracker, tracker.tracker
        self._run_id = getattr(run, "id", None) or getattr(getattr(run, "info", None), "run_id", None)
        if self.name == "wandb":
            self._log = _WandBRows(tracker, borrowed=self._borrowed)
        else:
            self._log = _MLflowRows(tracker) if self.name == "mlflow" else tracker.log

    def _arguments(self, fit: FitLoop) -> dict[str, Any]:
        if self.name == "tensorboard":  # Events from after the checkpoint are hidden.
            return {"logging_dir": str(self.folder), "purge_step": fit.state.step + 1 if fit.resumed else None}
        if self.name == "wandb":
            return {"dir": str(self.folder)} | ({"id": self._run_id, "resume": "allow"} if self._run_id else {})
        return {"run_id": self._run_id}
