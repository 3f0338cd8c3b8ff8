"""The user's `optimizer=` and `scheduler=`, in any of their forms."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._optim.catalog import NamedOptimizer
from lean_trainer._optim.groups import layers, parameters_of
from lean_trainer._optim.schedules import NamedSchedule


class OptimizerChoice:
    def __init__(self, spec: Any, lr: float | None, model: nn.Module) -> None:
        self.given = spec is not None
        self.named = spec is None or isinstance(spec, str | Mapping)
        self._spec = NamedOptimizer.parse("adamw" if spec is None else spec, lr) if self.named else spec
        if not (self.named or isinstance(spec, Optimizer) or callable(spec)):
            raise TypeError(f"optimizer= takes a name, a function of the parameters or an optimizer, not {spec!r}.")
        if lr is not None and not self.named:
            raise ValueError("lr= goes only with a named or the default optimizer. Set the rate in your optimizer.")
        if isinstance(spec, Optimizer) and set(parameters_of(spec)).isdisjoint(model.parameters()):
            raise ValueError("The optimizer holds none of this model's parameters. Build it from model.parameters().")

    def build(self, parameters: list[nn.Parameter], device: torch.device) -> Any:
        if isinstance(self._spec, NamedOptimizer):
            return self._spec.build(parameters, device)
        return self._spec if isinstance(self._spec, Optimizer) else self._spec(parameters)


class Schedule:
    def __init__(self, spec: Any, optimizer: Any) -> None:
        self._spec = NamedSchedule.parse(spec) if isinstance(spec, str | Mapping) else spec
        self.scheduler: Any = None
        if hasattr(spec, "step") and not isinstance(spec, type):
            if not isinstance(optimizer, Optimizer) or getattr(spec, "optimizer", optimizer) not in layers(optimizer):
                raise ValueError(
                    "A built scheduler needs its own optimizer as optimizer=. Pass that, or pass scheduler= as a "
                    "function of the optimizer."
                )
            self._adopt(spec)
        elif not (spec is None or isinstance(self._spec, NamedSchedule) or callable(spec)):
            raise TypeError(f"scheduler= takes a name, a function of the optimizer or a scheduler, not {spec!r}.")

    def start(self, optimizer: Optimizer, steps: int | None) -> None:
        """A named schedule starts anew with each fit, and any other goes on."""
        if isinstance(self._spec, NamedSchedule):
            self.scheduler = self._spec.build(optimizer, steps)
        elif self.scheduler is None and self._spec is not None:
            self._adopt(self._spec(optimizer))

    def step(self, optimizer: Optimizer) -> None:
        if self.scheduler is not None:
            _torch.mark_stepped(optimizer)
            self.scheduler.step()

    def _adopt(self, scheduler: Any) -> None:
        try:
            inspect.signature(scheduler.step).bind()
        except (AttributeError, TypeError):
            raise TypeError(
                f"The scheduler must have a step() without arguments, and {type(scheduler).__name__} has none. "
                "Step it from a hook instead."
            ) from None
        self.scheduler = scheduler
