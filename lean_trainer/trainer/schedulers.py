"""The trainer's `scheduler=` in any of its forms, and when each kind of scheduler steps."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from lean_trainer._core import _torch
from lean_trainer._core.checks import name_and_options
from lean_trainer._core.encoding.tree import storable
from lean_trainer._core.errors import unknown, warn
from lean_trainer._core.optimizers import MultiOptimizer, layers, members_of
from lean_trainer.trainer.state import Monitor

_CURVES, _INTERVALS = ("constant", "cosine", "linear"), ("step", "epoch")
#: The options that say when any scheduler steps, and on what.
_TIMING = ("interval", "monitor")


@dataclass
class _Curve:
    """A named schedule's factor for the learning rate. `LambdaLR` stores these fields in a checkpoint."""

    name: str
    warmup: int
    total: int
    #: Keeps a whole first epoch from running at a rate of zero.
    head_start: int

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return (step + self.head_start) / (self.warmup + self.head_start)
        done = min(1.0, (step - self.warmup) / max(1, self.total - self.warmup))
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.name]


def _parse_named(spec: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, options = name_and_options("scheduler", spec)
    if name not in (names := (*_CURVES, "plateau")):
        raise unknown("scheduler", name, names)
    accepted = {"warmup"} if name in _CURVES else set(inspect.signature(ReduceLROnPlateau).parameters) - {"optimizer"}
    for option in options.keys() - accepted:
        raise unknown("scheduler option", option, [*accepted, *_TIMING])
    if not (isinstance(warmup := options.get("warmup", 0), int | float) and warmup >= 0):
        raise ValueError(f"warmup={warmup!r} must be a number of steps, or a fraction of the run below 1.")
    return name, options


class Schedule:
    """One optimizer's. `given` are the optimizers that a built scheduler may belong to."""

    def __init__(self, spec: Any, given: list[Optimizer]) -> None:
        timing = dict(spec) if isinstance(spec, Mapping) else {"scheduler": spec}
        spec = options = {key: value for key, value in timing.items() if key not in _TIMING}
        self._interval = timing.get("interval")
        if self._interval not in (None, *_INTERVALS):
            raise unknown("scheduler interval", str(self._interval), _INTERVALS)
        self._monitor = Monitor("The scheduler", timing.get("monitor", "val_loss"), options.get("mode"))
        if "scheduler" in options:
            spec = options.pop("scheduler")
            for option in options:
                raise unknown("scheduler option", option, _TIMING)
        self._name, self._options = _parse_named(spec) if isinstance(spec, str | Mapping) else ("", {})
        self._spec, self._is_curve = spec, self._name in _CURVES
        if self._is_curve and "monitor" in timing:
            raise ValueError(f"The scheduler {self._name!r} follows no metric. Remove 'monitor', or use 'plateau'.")
        self.scheduler: Any = None
        #: What the scheduler steps after: its own optimizer's "update", or any "step", "epoch" or "validation".
        self.event, self._count, self._follows_metric = "", 0, False
        if hasattr(spec, "step") and not isinstance(spec, type):
            if not any(getattr(spec, "optimizer", optimizer) in layers(optimizer) for optimizer in given):
                raise ValueError(
                    "A built scheduler needs its own optimizer as optimizer=. Pass that, or pass scheduler= as a "
                    "function of the optimizer."
                )
            self._adopt(spec)
        elif not (self._name or callable(spec)):
            raise TypeError(f"scheduler= takes a name, a function of the optimizer or a scheduler, not {spec!r}.")

    def start(self, optimizer: Optimizer, steps: int | None, epochs: int | None, *, validates: bool) -> None:
        """A named curve starts anew with each fit, and any other schedule goes on."""
        self._optimizer = optimizer
        if self._is_curve:
            self._adopt(LambdaLR(optimizer, self._curve(epochs if self._interval == "epoch" else steps)))
        elif self.scheduler is None and self._name == "plateau":
            self._options["mode"] = self._monitor.direction()
            self._adopt(ReduceLROnPlateau(optimizer, **self._options))
        elif self.scheduler is None:
            self._adopt(self._spec(optimizer))
        if getattr(self.scheduler, "optimizer", optimizer) not in layers(optimizer):
            raise ValueError("A scheduler belongs to another optimizer. Pass scheduler= as a mapping by their names.")
        if self._follows_metric:
            self._monitor.check_run(validates=validates)

    def _curve(self, length: int | None) -> _Curve:
        warmup = self._options.get("warmup", 0)
        if length is None and (self._name != "constant" or 0 < warmup < 1):
            raise ValueError(
                f"scheduler={self._name!r} needs the run's length, and the loader has no len(). Pass steps= to fit, "
                "or epochs= for a schedule that steps each epoch."
            )
        warmup = math.ceil(warmup * (length or 0)) if warmup < 1 else int(warmup)
        return _Curve(self._name, warmup, length or 0, head_start=int(self._interval == "epoch"))

    def _adopt(self, scheduler: Any) -> None:
        step = getattr(scheduler, "step", None)
        parameters = inspect.signature(step).parameters.values() if callable(step) else ()
        needs = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        if hasattr(scheduler, "step_update"):  # timm's are told the time, and know which unit they count in.
            self._follows_metric = hasattr(scheduler, "lr_scheduler")
            interval = self._interval or ("epoch" if getattr(scheduler, "t_in_epochs", True) else "step")
        elif callable(step) and needs in ([], ["metrics"], ["metric"]):
            self._follows_metric, interval = bool(needs), self._interval or "step"
        else:
            raise TypeError(
                f"The scheduler must have a step() without arguments or with a metric, and {type(scheduler).__name__} "
                "has none. Step it from a hook instead."
            )
        # A named curve spans the run, also for an optimizer that does not have a turn in every step.
        self.scheduler, self.event = scheduler, "update" if interval == "step" and not self._is_curve else interval
        if self._follows_metric and self._interval != "epoch":
            self.event = "validation"

    def advance(self, val_metrics: Mapping[str, Any]) -> None:
        if self._follows_metric and not val_metrics:  # An epoch has ended before the first validation.
            return
        metric = [self._monitor.read(val_metrics)] if self._follows_metric else []
        self._count += 1
        _torch.mark_stepped(self._optimizer)
        if not hasattr(self.scheduler, "step_update"):
            self.scheduler.step(*metric)
        elif getattr(self.scheduler, "t_in_epochs", True):
            self.scheduler.step(self._count, *metric)
        else:
            self.scheduler.step_update(self._count)

    @property
    def _kind(self) -> str:
        return "named" if self._is_curve else type(self.scheduler).__name__

    def state_dict(self) -> dict[str, Any]:
        """Without functions, which the scheduler that loads it has of its own."""
        own = self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else {}
        state = storable({key: value for key, value in own.items() if not (callable(value) or hasattr(value, "step"))})
        wrapped: Any = getattr(self.scheduler, "lr_scheduler", None)  # timm's plateau forgets its patience.
        inner = wrapped.state_dict() if hasattr(wrapped, "state_dict") else None
        return {"kind": self._kind, "count": self._count, "state": state, "inner": inner}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["kind"] != self._kind:
            warn("The checkpoint has another kind of scheduler, so this one starts anew.")
            return
        scheduler, self._count = self.scheduler, saved["count"]
        if self._is_curve:  # The curve is that of this run's length, which may not be the last one's.
            scheduler.load_state_dict({**saved["state"], "lr_lambdas": [None] * len(scheduler.lr_lambdas)})
            for group, base in zip(self._optimizer.param_groups, scheduler.base_lrs, strict=False):
                rate = base * scheduler.lr_lambdas[0](scheduler.last_epoch)
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        elif hasattr(scheduler, "load_state_dict"):
            scheduler.load_state_dict(saved["state"])
        if saved["inner"] is not None:
            scheduler.lr_scheduler.load_state_dict(saved["inner"])


class Schedules:
    """Those of all optimizers, by their names. A lone optimizer's name is None."""

    def __init__(self, spec: Any, optimizer: Any, *, one_optimizer: bool) -> None:
        built = optimizer.values() if MultiOptimizer.is_spec(optimizer) else [optimizer]
        self._spec, self._given = spec, [each for each in built if isinstance(each, Optimizer)]
        # A mapping is either one scheduler with its options, or one for each optimizer by its name.
        by_name = isinstance(spec, Mapping) and spec and {"name", "scheduler", "warmup", *_TIMING}.isdisjoint(spec)
        specs = spec if by_name and not one_optimizer else {None: spec}
        self._each = {name: Schedule(own, self._given) for name, own in specs.items() if own is not None}

    @property
    def schedulers(self) -> Any:
        found = {name: schedule.scheduler for name, schedule in self._each.items()}
        return found.get(None) if found.keys() <= {None} else found

    def start(self, optimizer: Optimizer, steps: int | None, epochs: int | None, *, validates: bool) -> None:
        members = members_of(optimizer)
        if None in self._each and None not in members:
            self._each = {name: Schedule(self._spec, self._given) for name in members}
        for name, schedule in self._each.items():
            if None in members and name is not None:
                raise ValueError(f"scheduler= has {name!r} but no 'name'. Write it as {{'name': ..., option: value}}.")
            if name not in members:
                raise unknown("optimizer in scheduler=", str(name), map(str, members))
            schedule.start(members[name], steps, epochs, validates=validates)

    def after(self, event: str, val_metrics: Mapping[str, Any], phase: str | None = None) -> None:
        for name, schedule in self._each.items():
            if schedule.event == event and phase in (None, name):
                schedule.advance(val_metrics)

    def state_dict(self) -> dict[str | None, Any]:
        return {name: each.state_dict() for name, each in self._each.items() if each.scheduler is not None}

    def load_state_dict(self, saved: Mapping[str | None, Any]) -> None:
        for name in saved.keys() & self._each.keys():
            self._each[name].load_state_dict(saved[name])
