"""The user's `scheduler=` in any of its forms, and when each kind of scheduler steps."""

import inspect
import numbers
from collections.abc import Container, Mapping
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
        self.scheduler: Any = None
        #: What the scheduler steps after: "step", "epoch" or "validation".
        self.event = ""
        self._count = 0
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
        self._optimizer = optimizer
        if self.named:
            self._adopt(self._spec.build(optimizer, epochs if self._interval == "epoch" else steps))
        elif self.scheduler is None and isinstance(self._spec, Plateau):
            self._adopt(self._spec.build(optimizer, self._monitor.direction()))
        elif self.scheduler is None:
            self._adopt(self._spec(optimizer))
        if getattr(self.scheduler, "optimizer", optimizer) not in layers(optimizer):
            raise ValueError("A scheduler belongs to another optimizer. Pass scheduler= as a mapping by their names.")
        if self.event == "validation":
            self._monitor.check_run(validates=validates)

    def _adopt(self, scheduler: Any) -> None:
        step = getattr(scheduler, "step", None)
        parameters = inspect.signature(step).parameters.values() if callable(step) else ()
        needs = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        if hasattr(scheduler, "step_update"):  # timm's are told the time, and know which unit they count in.
            own = "epoch" if getattr(scheduler, "t_in_epochs", True) else "step"
            self.event = "validation" if hasattr(scheduler, "lr_scheduler") else self._interval or own
        elif callable(step) and needs in ([], ["metrics"], ["metric"]):
            self.event = "validation" if needs else self._interval or "step"
        else:
            raise TypeError(
                f"The scheduler must have a step() without arguments or with a metric, and {type(scheduler).__name__} "
                "has none. Step it from a hook instead."
            )
        self.scheduler = scheduler

    def advance(self, figures: Mapping[str, Any]) -> None:
        scheduler = self.scheduler
        metric = [self._monitor.read(figures)] if self.event == "validation" else []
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
        self._given = (
            list(optimizer.values()) if Team.is_spec(optimizer) else [optimizer] * isinstance(optimizer, Optimizer)
        )
        by_phase = isinstance(spec, Mapping) and not (one_optimizer or spec.keys() & {"name", "scheduler"})
        self._for_all = None if by_phase and not any(isinstance(v, numbers.Real) for v in spec.values()) else spec
        specs = {None: spec} if self._for_all is spec else spec
        self.each = {phase: Schedule(own, self._given) for phase, own in specs.items() if own is not None}

    @property
    def schedulers(self) -> Any:
        if self.each.keys() <= {None}:
            return self.each[None].scheduler if self.each else None
        return {phase: schedule.scheduler for phase, schedule in self.each.items()}

    def start(self, optimizer: Optimizer, steps: int | None, epochs: int | None, *, validates: bool) -> None:
        members = members_of(optimizer)
        if None in self.each and None not in members:
            self.each = {phase: Schedule(self._for_all, self._given) for phase in members}
        for phase, schedule in self.each.items():
            if None in members and phase is not None:
                raise ValueError(f"scheduler= has {phase!r} but no 'name'. Write it as {{'name': ..., option: value}}.")
            if phase not in members:
                raise unknown("optimizer in scheduler=", str(phase), map(str, members))
            schedule.start(members[phase], steps, epochs, validates=validates)

    def after_step(self, updated: Container[str | None], *, skipped: bool) -> None:
        """A named curve spans the run, also for an optimizer that has not had a turn in this step."""
        for phase, schedule in self.each.items():
            if schedule.event == "step" and (phase in updated or (schedule.named and not skipped)):
                schedule.advance({})

    def after(self, event: str, figures: Mapping[str, Any]) -> None:
        for schedule in self.each.values():
            if schedule.event == event:
                schedule.advance(figures)
