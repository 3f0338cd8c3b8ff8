"""Builds a model without its weights, for the ranks that get their share of them from rank 0."""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lean_trainer._core import _torch, rng
from lean_trainer._core.memory.storages import tensors_in


def without_weights(build: Callable[[], Any]) -> nn.Module | None:
    """None if the builder needs their values, draws other numbers, or keeps anything of them elsewhere.

    `torch.device("meta")` would not do, since `from_pretrained` refuses it. accelerate's `init_empty_weights` unties
    the weights.
    """
    emptied: list[weakref.ref[nn.Parameter]] = []

    def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            _torch.replace_data(parameter, torch.empty_like(parameter, device="meta"))
            emptied.append(weakref.ref(parameter))

    model, draws = None, rng.derived_seed()
    # An error that has another cause comes back when the model is built as usual.
    with register_module_parameter_registration_hook(empty), suppress(Exception):
        model = build()
    # Weights on the meta device draw nothing, so whatever else is drawn would differ from rank 0's.
    if not isinstance(model, nn.Module) or rng.derived_seed() != draws:
        return None
    gc.collect()
    own, modules = set(map(id, model.parameters())), list(model.modules())
    attributes = [v for module in modules for k, v in vars(module).items() if k not in _torch.MODULE_REGISTRIES]
    others = (*tensors_in(attributes), *(parameter for ref in emptied if (parameter := ref()) is not None))
    is_plain = all(type(parameter) is nn.Parameter for parameter in model.parameters())
    return model if is_plain and not any(tensor.is_meta and id(tensor) not in own for tensor in others) else None
