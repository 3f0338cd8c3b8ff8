"""Moves an optimizer's state to where a plan wants it, and off the card between fits."""

from collections.abc import Container

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._memory.host import pinned
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.groups import layers, state_tensors
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.weights import HOST, full_dtype


def park(optimizer: Optimizer) -> None:
    for tensor in state_tensors(optimizer):
        if tensor.device != HOST:
            tensor.data = tensor.data.to(HOST)


def offload(optimizer: Optimizer, parameters: Container[Tensor]) -> None:
    for parameter, state in optimizer.state.items():
        if parameter in parameters:
            for key, value in state.items():
                if is_movable(value, parameter):
                    state[key] = pinned(value.to(dtype=full_dtype(value.dtype)))


def place(optimizer: Optimizer, device: torch.device, offloaded: Container[Tensor]) -> None:
    """Brings all other state to the device, and widens what was made for 16-bit weights."""
    for layer in layers(optimizer):
        for group in layer.param_groups:
            # torch reads the step count on the host, except in a fused or capturable kernel.
            counts_on_host = not (group.get("fused") or group.get("capturable"))
            for parameter in group["params"]:
                for key, value in layer.state.get(parameter, {}).items():
                    stays = (key in ("step", "mu_product") and counts_on_host) or (
                        parameter in offloaded and is_movable(value, parameter)
                    )
                    for tensor in () if stays else tensors_in(value):
                        if tensor.device != device or tensor.dtype != full_dtype(tensor.dtype):
                            tensor.data = tensor.data.to(device, full_dtype(tensor.dtype))
