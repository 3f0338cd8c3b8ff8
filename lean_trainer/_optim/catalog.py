"""Optimizers by name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch_optimizer
from torch import nn
from torch.optim import Optimizer

from lean_trainer._errors import unknown

DEFAULT_LR = 1e-4


@cache
def catalog() -> dict[str, type[Optimizer]]:
    """Where both libraries have a name, torch's wins and the other is "torch_optimizer.<name>"."""
    found: dict[str, type[Optimizer]] = {}
    for library in (torch_optimizer, torch.optim):
        for name, value in vars(library).items():
            if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer:
                if name.lower() in found:
                    found[f"torch_optimizer.{name.lower()}"] = found[name.lower()]
                found[name.lower()] = value
    return found


def name_and_options(kind: str, spec: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    options = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise ValueError(f"{kind}={spec!r} has no 'name'. Write it as {{'name': ..., option: value}}.")
    return name.strip().lower(), options


@dataclass(frozen=True)
class NamedOptimizer:
    name: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, spec: str | Mapping[str, Any], lr: float | None) -> "NamedOptimizer":
        name, options = name_and_options("optimizer", spec)
        if name not in catalog():
            raise unknown("optimizer", name, catalog())
        accepted = set(inspect.signature(catalog()[name]).parameters) - {"params", "optimizer"} | {"lr"}
        for option in options.keys() - accepted:
            raise unknown(f"option of {name}", option, accepted)
        if lr is not None:
            if "lr" in options:
                raise ValueError("The learning rate is given twice, as lr= and inside optimizer=. Keep one.")
            options["lr"] = lr
        elif name == "adamw":
            options.setdefault("lr", DEFAULT_LR)
        return cls(name, options)

    def build(self, parameters: list[nn.Parameter], device: torch.device) -> Optimizer:
        kind: Any = catalog()[self.name]
        options = dict(self.options)
        if kind is torch_optimizer.Lookahead:
            return kind(torch.optim.AdamW(parameters, lr=options.pop("lr", DEFAULT_LR)), **options)
        if kind is torch_optimizer.Adafactor and "lr" in options:
            options = {"relative_step": False, "scale_parameter": False} | options  # Or it ignores lr.
        # The fused kernel is several times faster and needs no temporaries. The CPU keeps the plain loop's bits.
        fusable = kind in (torch.optim.Adam, torch.optim.AdamW) and not any(p.is_complex() for p in parameters)
        if device.type == "cuda" and fusable and not options.keys() & {"foreach", "differentiable"}:
            options.setdefault("fused", True)
        try:
            return kind(parameters, **options)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot build optimizer={self.name!r}: {error}. Change its options, or pass a function "
                "that builds it from the parameters."
            ) from error
