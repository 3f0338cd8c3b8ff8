"""Learning-rate schedules by name."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from lean_trainer._errors import unknown
from lean_trainer._optim.catalog import name_and_options

_NAMES = ("constant", "cosine", "linear", "plateau")
#: The options that say when any scheduler steps, and on what.
TIMING = ("interval", "monitor")


@dataclass(frozen=True)
class NamedSchedule:
    name: str
    warmup: float

    def build(self, optimizer: Optimizer, length: int | None, *, by_epoch: bool) -> LambdaLR:
        is_fraction = 0 < self.warmup < 1
        if length is None and (self.name != "constant" or is_fraction):
            raise ValueError(
                f"scheduler={self.name!r} needs the run's length, and the loader has no len(). Pass steps= to fit, "
                "or epochs= for a schedule that steps each epoch."
            )
        total = length or 0
        warmup = math.ceil(self.warmup * total) if is_fraction else int(self.warmup)
        return LambdaLR(optimizer, _Factor(self.name, warmup, total, int(by_epoch)))


@dataclass(frozen=True)
class Plateau:
    options: dict[str, Any]

    def build(self, optimizer: Optimizer, mode: Any) -> ReduceLROnPlateau:
        return ReduceLROnPlateau(optimizer, **self.options | {"mode": mode})


def parse(spec: str | Mapping[str, Any]) -> NamedSchedule | Plateau:
    name, options = name_and_options("scheduler", spec)
    if name not in _NAMES:
        raise unknown("scheduler", name, _NAMES)
    accepted = set(inspect.signature(ReduceLROnPlateau).parameters) - {"optimizer"} if name == "plateau" else {"warmup"}
    for option in options.keys() - accepted:
        raise unknown("scheduler option", option, [*accepted, *TIMING])
    if name == "plateau":
        return Plateau(options)
    warmup = options.get("warmup", 0)
    if not isinstance(warmup, int | float) or not warmup >= 0:
        raise ValueError(f"warmup={warmup!r} must be a number of steps, or a fraction of the run below 1.")
    return NamedSchedule(name, warmup)


@dataclass
class _Factor:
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
