"""The user's `optimizer=`, in any of its forms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lean_trainer._optim.catalog import NamedOptimizer
from lean_trainer._optim.groups import parameters_of
from lean_trainer._optim.team import Team


class OptimizerChoice:
    def __init__(self, spec: Any, lr: float | None, model: nn.Module) -> None:
        spec = Team(spec) if Team.is_spec(spec) else spec
        self.given = spec is not None
        self.rate_given = lr is not None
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
