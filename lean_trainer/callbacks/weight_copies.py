"""The callbacks that keep a second copy of the weights: a moving average, and the best so far."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import checks
from lean_trainer._core.errors import warn
from lean_trainer._core.tensors import HOST, full_dtype
from lean_trainer.engine import Engine, WeightCopy
from lean_trainer.trainer.callback import FitPlugin
from lean_trainer.trainer.fit_loop import FitLoop
from lean_trainer.trainer.state import VAL_PREFIX, Monitor


class EMA(FitPlugin):
    """After each update, `average = decay * average + (1 - decay) * weight`, in fp32, for the weights that train.

    The average starts from the weights before the first step. With `validate`, validation and its hooks see it
    in their place.
    """

    def __init__(self, decay: float = 0.999, *, validate: bool = False) -> None:
        checks.check_amount("decay", decay, zero=True)
        if decay is None or decay >= 1:
            raise ValueError(f"decay={decay!r} must be below 1, such as 0.999.")
        self.decay, self.validate = decay, validate
        self._average = WeightCopy("EMA", used_in_every_step=True)
        self._live: dict[str, Tensor] = {}
        self._engine: Engine | None = None
        self._applied = False
        self._allocated_for: object = None

    def state_dict(self) -> dict[str, Tensor]:
        """The averages, under the names of the model's own `state_dict`. They go on changing, as that one's do."""
        self._synchronize()
        if self._applied and self._engine is not None:  # They have changed places with the model's.
            weights, live = self._engine.weights, self._engine.weights.parameters()
            return {n: weights.value(live[n]) for n in self._average.tensors if n in live}
        return self._engine.weights.whole(self._average) if self._engine else dict(self._average.tensors)

    def state_to_store(self) -> dict[str, Tensor]:
        self._synchronize()
        return dict(self._average.tensors)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        state = {name: t.detach().to("cpu", full_dtype(t.dtype), copy=True) for name, t in state.items()}
        if self._engine is None:
            self.adopt_state(state)
        else:
            self._let_go()
            self._engine.weights.replace(self._average, state)

    def adopt_state(self, state: Mapping[str, Tensor]) -> None:
        self._let_go()
        self._average.tensors = dict(state)

    def _let_go(self) -> None:
        """Before the average is replaced."""
        if self._applied:
            raise RuntimeError("An average cannot be loaded while it is applied. Do it outside EMA.applied().")
        self._synchronize()
        self._live = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights, for `evaluate`, `predict` or `save`. It takes no memory."""
        if self._engine is None or not self._average.tensors:
            raise RuntimeError("There is no average yet. Pass this EMA in callbacks=, and call fit first.")
        if self._applied:
            yield
            return
        self._swap(self._engine)
        try:
            yield
        finally:
            self._swap(self._engine)

    def _swap(self, engine: Engine) -> None:
        self._synchronize()
        engine.weights.load(self._average, swap=True)
        self._applied = not self._applied

    def _synchronize(self) -> None:
        if self._engine is not None and self._engine.device.type == "cuda":
            torch.cuda.synchronize(self._engine.device)

    @contextmanager
    def around_fit(self, fit: FitLoop) -> Iterator[None]:
        if self._applied:
            raise RuntimeError("fit cannot be called inside EMA.applied(), where the model has the averaged weights.")
        self._engine, self._live = fit.engine, {}
        try:
            yield
        finally:
            self._synchronize()
            self._live, self._average.tensors = {}, {name: t.to(HOST) for name, t in self._average.tensors.items()}

    def weight_copies(self) -> list[WeightCopy]:
        return [self._average]

    def before_step(self, fit: FitLoop) -> None:
        if (trainable := fit.engine.weights.trainable()) is not self._allocated_for or not self._live:
            # A weight that has been frozen since stays in, so that its average goes on towards it.
            known = {name: p for name, p in fit.engine.weights.parameters().items() if name in self._average.tensors}
            self._live, self._allocated_for = known | trainable, trainable
            self._synchronize()
            fit.engine.weights.allocate(self._average, self._live)

    def after_step(self, fit: FitLoop, *, updated: bool) -> None:
        if updated:
            fit.session.synchronize()
            with fit.session.watching():
                fit.engine.weights.lerp(self._average, self._live, 1 - self.decay)

    def around_validation(self, fit: FitLoop) -> AbstractContextManager[Any]:
        return self.applied() if self.validate and self._average.tensors else nullcontext()


class EarlyStopping(FitPlugin):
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
        checks.check_count("patience", patience)
        checks.check_amount("min_delta", min_delta, zero=True)
        self.patience, self.min_delta, self.restore_best = patience, min_delta, restore_best
        self._best = WeightCopy("EarlyStopping", used_in_every_step=False)
        self._reset()

    def _reset(self) -> None:
        #: The best value so far, the step that reached it, and the validations since.
        self.best: float | None = None
        self.best_step: int | None = None
        self.waited = 0
        self._allocated_for: object = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "monitor": [self._monitor.name.removeprefix(VAL_PREFIX), self._monitor.mode],
            "best": self.best,
            "best_step": self.best_step,
            "waited": self.waited,
            "weights": dict(self._best.tensors) if self.best is not None else {},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.adopt_state({**state, "weights": {name: t.to("cpu", copy=True) for name, t in state["weights"].items()}})

    def adopt_state(self, state: Mapping[str, Any]) -> None:
        lacks_weights = self.restore_best and state["best"] is not None and not state["weights"]
        if lacks_weights or state["monitor"] != self.state_dict()["monitor"]:
            warn("The checkpoint's EarlyStopping had other settings, so this one starts anew.")
            return
        self.best, self.best_step, self.waited = state["best"], state["best_step"], state["waited"]
        self._best.tensors = dict(state["weights"])

    @contextmanager
    def around_fit(self, fit: FitLoop) -> Iterator[None]:
        self._monitor.check_run(validates=fit.validates)
        self._reset()
        try:
            yield
        finally:
            self._best.tensors = {}

    def weight_copies(self) -> list[WeightCopy]:
        return [self._best] if self.restore_best else []

    def after_resume(self, fit: FitLoop) -> None:
        if self.waited >= self.patience:
            fit.stop()

    def before_step(self, fit: FitLoop) -> None:
        if self.restore_best and (live := fit.engine.weights.trainable()) is not self._allocated_for:
            self._allocated_for = live  # The copy's memory is taken before the step is planned.
            fit.engine.weights.track_changes()
            fit.engine.weights.allocate(self._best, live)

    def after_validation(self, fit: FitLoop) -> None:
        weights, value = fit.engine.weights, self._monitor.read(fit.val_metrics)
        sign = 1 if self._monitor.direction() == "min" else -1
        if not math.isnan(value) and (self.best is None or sign * (self.best - value) > self.min_delta):
            self.best, self.best_step, self.waited = value, fit.state.step, 0
            if self.restore_best:
                with fit.session.meter.watch(enforce=False):
                    weights.allocate(self._best, live := weights.changed())
                    weights.save(self._best, live)
            return
        self.waited += 1
        if self.waited >= self.patience:
            fit.progress.say(f"Stopping early: {self._monitor.name} has not improved in {self.waited} validations.")
            fit.stop()

    def after_fit(self, fit: FitLoop) -> None:
        if self.restore_best and self.best is not None and self._best.tensors:
            fit.session.executors.close()
            fit.engine.weights.load(self._best)
            reached = f"{self._monitor.name} {self.best:.4g}"
            fit.progress.say(f"The model has the weights of step {self.best_step}: {reached}.")
