"""The user's `scheduler=` in any of its forms, and when each kind of scheduler steps."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._errors import unknown
from lean_trainer._monitor import Monitor
from lean_trainer._optim import schedules
from lean_trainer._optim.groups import layers
from lean_trainer._optim.schedules import NamedSchedule, Plateau
from lean_trainer._optim.team import Team, members_of

_INTERVALS = ("step", "epoch")


class Schedule:
    """One optimizer's. `given` are the optimizers that a built scheduler may belong to."""

    def __init__(self, spec: Any, given: list[Optimizer]) -> None:
        options = dict(spec) if isinstance(spec, Mapping) else {}
        given_options = set(options)
        self._interval = options.pop("interval", None)
        if self._interval not in (None, *_INTERVALS):
            raise unknown("scheduler interval", str(self._interval), _INTERVALS)
        self._monitor = Monitor("The scheduler", options.pop("monitor", "val_loss"), options.get("mode"))
        if "scheduler" in options:
            spec = options.pop("scheduler")
            for option in options:
                raise unknown("scheduler option", option, schedules.TIMING)
        elif isinstance(spec, Mapping):
            spec = options
        self._spec: Any = schedules.parse(spec) if isinstance(spec, str | Mapping) else spec
        self.named = isinstance(self._spec, NamedSchedule)
        if isinstance(self._spec, NamedSchedule) and "monitor" in given_options:
            raise ValueError(
                f"The scheduler {self._spec.name!r} follows no metric. Remove 'monitor', or use 'plateau'."
            )
        self.scheduler: Any = None
        #: What the scheduler steps after: "step", "epoch" or "validation".
        self.event = ""
        self._count, self._follows_metric = 0, False
        if hasattr(spec, "step") and not isinstance(spec, type):
            if not any(getattr(spec, "optimizer", optimizer) in layers(optimizer) for optimizer in given):
                raise ValueError(
                    "A built scheduler needs its own optimizer as optimizer=. Pass that, or pass scheduler= as a "
                    "function of the optimizer."
                )
            self._adopt(spec)
        elif not (isinstance(self._spec, NamedSchedule | Plateau) or callable(spec)):
            raise TypeError(f"scheduler= takes a name, a function of the optimizer or a scheduler, not {spec!r}.")

    def start(self, optimizer: Optimizer, steps: int | None, epochs: int | None, *, validates: bool) -> None:
        """A named curve starts anew with each fit, and any other schedule goes on."""
        self._optimizer, by_epoch = optimizer, self._interval == "epoch"
        if self.named:
            self._adopt(self._spec.build(optimizer, epochs if by_epoch else steps, by_epoch=by_epoch))
        elif self.scheduler is None and isinstance(self._spec, Plateau):
            self._adopt(self._spec.build(optimizer, self._monitor.direction()))
        elif self.scheduler is None:
            self._adopt(self._spec(optimizer))
        if getattr(self.scheduler, "optimizer", optimizer) not in layers(optimizer):
            raise ValueError("A scheduler belongs to another optimizer. Pass scheduler= as a mapping by their names.")
        if self._follows_metric:
            self._monitor.check_run(validates=validates)

    def _adopt(self, scheduler: Any) -> None:
        step = getattr(scheduler, "step", None)
        parameters = inspect.signature(step).parameters.values() if callable(step) else ()
        needs = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        if hasattr(scheduler, "step_update"):  # timm's are told the time, and know which unit they count in.
            self._follows_metric = hasattr(scheduler, "lr_scheduler")
            own = "epoch" if getattr(scheduler, "t_in_epochs", True) else "step"
        elif callable(step) and needs in ([], ["metrics"], ["metric"]):
            self._follows_metric, own = bool(needs), "step"
        else:
            raise TypeError(
                f"The scheduler must have a step() without arguments or with a metric, and {type(scheduler).__name__} "
                "has none. Step it from a hook instead."
            )
        self.scheduler, self.event = scheduler, self._interval or own
        if self._follows_metric and self._interval != "epoch":
            self.event = "validation"

    def advance(self, figures: Mapping[str, Any]) -> None:
        scheduler = self.scheduler
        if self._follows_metric and not figures:  # An epoch has ended before the first validation.
            return
        metric = [self._monitor.read(figures)] if self._follows_metric else []
        self._count += 1
        _torch.mark_stepped(self._optimizer)
        if not hasattr(scheduler, "step_update"):
            scheduler.step(*metric)
        elif getattr(scheduler, "t_in_epochs", True):
            scheduler.step(self._count, *metric)
        else:
            scheduler.step_update(self._count)

    def state_dict(self) -> dict[str, Any]:
        """Without functions, which the scheduler that loads it has of its own."""
        own = self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else {}
        state = {key: value for key, value in own.items() if not callable(value) and not hasattr(value, "step")}
        inner: Any = getattr(self.scheduler, "lr_scheduler", None)  # timm's plateau forgets its patience.
        return {
            "kind": self._kind(),
            "count": self._count,
            "state": state,
            "inner": inner.state_dict() if hasattr(inner, "state_dict") else None,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> bool:
        """False if it is another kind of scheduler's."""
        scheduler, state = self.scheduler, saved["state"]
        if saved["kind"] != self._kind():
            return False
        self._count = saved["count"]
        if self.named:  # The curve is that of this run's length, which may not be the last one's.
            scheduler.load_state_dict({**state, "lr_lambdas": [None] * len(scheduler.lr_lambdas)})
            for group, base, factor in zip(
                self._optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False
            ):
                rate = base * factor(scheduler.last_epoch)
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        elif hasattr(scheduler, "load_state_dict"):
            scheduler.load_state_dict(state)
        if saved["inner"] is not None:
            scheduler.lr_scheduler.load_state_dict(saved["inner"])
        return True

    def _kind(self) -> str:
        return "named" if self.named else type(self.scheduler).__name__


class Schedules:
    """Those of all optimizers, by phase."""

    def __init__(self, spec: Any, optimizer: Any, *, one_optimizer: bool) -> None:
        built = optimizer.values() if Team.is_spec(optimizer) else [optimizer]
        self._given = [each for each in built if isinstance(each, Optimizer)]
        self._spec = spec
        specs = spec if _is_by_optimizer(spec) and not one_optimizer else {None: spec}
        self.each = {name: Schedule(own, self._given) for name, own in specs.items() if own is not None}

    @property
    def schedulers(self) -> Any:
        if self.each.keys() <= {None}:
            return self.each[None].scheduler if self.each else None
        return {phase: schedule.scheduler for phase, schedule in self.each.items()}

    def start(self, optimizer: Optimizer, steps: int | None, epochs: int | None, *, validates: bool) -> None:
        members = members_of(optimizer)
        if None in self.each and None not in members:
            self.each = {phase: Schedule(self._spec, self._given) for phase in members}
        for phase, schedule in self.each.items():
            if None in members and phase is not None:
                raise ValueError(f"scheduler= has {phase!r} but no 'name'. Write it as {{'name': ..., option: value}}.")
            if phase not in members:
                raise unknown("optimizer in scheduler=", str(phase), map(str, members))
            schedule.start(members[phase], steps, epochs, validates=validates)

    def after_update(self, phase: str | None) -> None:
        for name, schedule in self.each.items():
            if schedule.event == "step" and not schedule.named and phase in (None, name):
                schedule.advance({})

    def after_step(self) -> None:
        """A named curve spans the run, also for an optimizer that does not have a turn in every step."""
        for schedule in self.each.values():
            if schedule.event == "step" and schedule.named:
                schedule.advance({})

    def after(self, event: str, figures: Mapping[str, Any]) -> None:
        for schedule in self.each.values():
            if schedule.event == event:
                schedule.advance(figures)


def _is_by_optimizer(spec: Any) -> bool:
    """Whether it maps optimizers' names to their schedulers, and is not one scheduler with its options."""
    own_keys = {"name", "scheduler", "warmup", *schedules.TIMING}
    return isinstance(spec, Mapping) and bool(spec) and own_keys.isdisjoint(spec)
