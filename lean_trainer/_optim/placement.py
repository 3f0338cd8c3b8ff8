"""Moves an optimizer's state to where a plan wants it, in the format it wants, and off the card between fits."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._memory.host import pinned
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim import packing
from lean_trainer._optim.groups import layers, state_tensors
from lean_trainer._optim.layout import Layout
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.weights import CONVERSION_SLICES, HOST


def park(optimizer: Optimizer) -> None:
    _park(state_tensors(optimizer))


def _park(tensors: Any) -> None:
    for tensor in tensors:
        if tensor.device != HOST:
            tensor.data = tensor.data.to(HOST)


def _is_misformed(state: dict[str, Any], parameter: Tensor, layout: Layout) -> bool:
    packable = any(is_movable(state.get(key), parameter) for key in packing.SIGNED)
    return packable and bool(packing.packed_keys(state)) != (parameter in layout.packed)


def make_room(optimizer: Optimizer, layout: Layout, *, trial: bool) -> None:
    """Takes off the card what the layout does not keep there. A trial changes no format, as that loses bits."""
    for parameter in layout.parameters:
        conform(optimizer.state.get(parameter, {}), parameter, layout, trial=trial)


def conform(state: dict[str, Any], parameter: Tensor, layout: Layout, *, trial: bool) -> None:
    for key in packing.packed_keys(state):  # `load_state_dict` casts the codes to the parameter's dtype.
        state[key] = state[key].to(torch.uint8)
    if _is_misformed(state, parameter, layout):
        _park(value for value in state.values() if is_movable(value, parameter))
        if not trial:
            _reform(state, parameter)
    if parameter in layout.offloaded:
        for key, value in state.items():
            if is_movable(value, parameter):
                state[key] = pinned(value.to(dtype=full_dtype(value.dtype)))


def _reform(state: dict[str, Any], parameter: Tensor) -> None:
    """Packs state that is not packed, and unpacks state that is."""
    was_packed = packing.packed_keys(state)
    blocks = packing.scales_shape(parameter.numel())[0]
    each = -(-blocks // CONVERSION_SLICES)
    for key in was_packed or [key for key in packing.SIGNED if is_movable(state.get(key), parameter)]:
        old, signed = state[key].reshape(-1), packing.SIGNED[key]
        new = torch.empty_like(old, dtype=torch.float32 if was_packed else torch.uint8)
        scales = state.pop(packing.scales_key(key)).to(old.device) if was_packed else None
        scales = torch.empty(blocks, 2, dtype=torch.float32, device="cpu") if scales is None else scales
        for first in range(0, blocks, each):
            span, own = slice(first * packing.BLOCK, (first + each) * packing.BLOCK), scales[first : first + each]
            if was_packed:
                new[span] = packing.unpack(old[span], own, signed=signed)
            else:
                packing.pack(old[span].float(), new[span], own, signed=signed, turn=0)
        state[key] = new.view(parameter.shape)
        if not was_packed:
            state[packing.scales_key(key)] = scales


def set_aside(optimizer: Optimizer, parameters: Collection[Tensor]) -> None:
    """Takes their state off the card for a trial of a plan that would drop it."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        state.update({key: pinned(value) for key, value in state.items() if is_movable(value, parameter)})


def place(optimizer: Optimizer, layout: Layout, device: torch.device, aside: Collection[Tensor]) -> None:
    """Brings all other state to the device, and widens what was made for 16-bit weights."""
    for layer in layers(optimizer):
        for group in layer.param_groups:
            # torch reads the step count on the host, except in a fused or capturable kernel.
            counts_on_host = not (group.get("fused") or group.get("capturable"))
            for parameter in group["params"]:
                state = layer.state.get(parameter, {})
                absent = parameter in layout.offloaded or parameter in aside or _is_misformed(state, parameter, layout)
                for key, value in state.items():
                    stays = (key in ("step", "mu_product") and counts_on_host) or (
                        absent and is_movable(value, parameter)
                    )
                    for tensor in () if stays else tensors_in(value):
                        if tensor.device != device or tensor.dtype != full_dtype(tensor.dtype):
                            tensor.data = tensor.data.to(device, full_dtype(tensor.dtype))
