"""Moves an optimizer's state to where a plan wants it, in the format it wants, and off the GPU between fits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._core import _torch
from lean_trainer._core.memory.host import pinned
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.optimizers import group_state, layers, members_of, parameters_of, state_tensors
from lean_trainer._core.tensors import CONVERSION_SLICES, HOST, full_dtype
from lean_trainer._optim import packing
from lean_trainer._optim.layout import Layout
from lean_trainer._optim.probe import movable_state


def offload(optimizer: Optimizer) -> None:
    _move(state_tensors(optimizer), HOST)


def make_room(optimizer: Optimizer, layout: Layout, *, trial: bool) -> None:
    """Takes off the GPU what the layout does not keep there. A trial changes no format, as that loses bits."""
    for parameter in layout.parameters:
        conform(optimizer.state.get(parameter, {}), parameter, layout, trial=trial)


def conform(state: dict[str, Any], parameter: Tensor, layout: Layout, *, trial: bool) -> None:
    for key in packing.packed_keys(state):  # `load_state_dict` casts the codes to the parameter's dtype.
        state[key] = state[key].to(torch.uint8)
    if keys := _in_wrong_format(state, parameter, layout):
        _move(movable_state(state, parameter).values(), HOST)
        for key in () if trial else keys:
            _pack_or_unpack(state, key)
    if parameter in layout.offloaded_state:
        _pin(state, parameter)


def place(optimizer: Optimizer, layout: Layout, device: torch.device) -> None:
    """Brings all other state to the device, and upcasts what was made for 16-bit weights."""
    groups = [(layer, group) for layer in layers(optimizer) for group in layer.param_groups]
    for layer, group in groups:
        # torch reads the step count on the host, except in a fused or capturable kernel.
        counts = () if group.get("fused") or group.get("capturable") else ("step", "mu_product")
        _move(group_state(layer, group), device)
        for parameter in group["params"]:
            state, on_host = layer.state.get(parameter, {}), set(counts)
            if parameter in layout.offloaded_state or _in_wrong_format(state, parameter, layout):
                on_host.update(movable_state(state, parameter))
            for tensor in tensors_in([value for key, value in state.items() if key not in on_host]):
                if tensor.device != device or tensor.dtype != full_dtype(tensor.dtype):
                    tensor.data = tensor.data.to(device, full_dtype(tensor.dtype))


def _move(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.device != device:
            tensor.data = tensor.data.to(device)


def _pin(state: dict[str, Any], parameter: Tensor) -> None:
    for key in list(movable_state(state, parameter)):
        state[key] = pinned(state[key].to(full_dtype(state[key].dtype)))


def _in_wrong_format(state: dict[str, Any], parameter: Tensor, layout: Layout) -> list[str]:
    """The keys that are packed and should not be, or the reverse."""
    if parameter not in layout.packed:
        return packing.packed_keys(state)
    return [] if packing.packed_keys(state) else [k for k in movable_state(state, parameter) if k in packing.SIGNED]


def _pack_or_unpack(state: dict[str, Any], key: str) -> None:
    old, name, signed = state[key].reshape(-1), packing.scales_key(key), packing.SIGNED[key]
    unpacks, shape = name in state, packing.scales_shape(len(old))
    new = torch.empty_like(old, dtype=torch.float32 if unpacks else torch.uint8)
    scales = state.pop(name).to(old.device) if unpacks else old.new_empty(shape, dtype=torch.float32)
    blocks = -(-len(scales) // CONVERSION_SLICES)
    elements = blocks * packing.BLOCK
    for source, target, own in zip(old.split(elements), new.split(elements), scales.split(blocks), strict=True):
        if unpacks:
            target.copy_(packing.unpack(source, own, signed=signed))
        else:
            packing.pack(source.float(), target, own, signed=signed, updates=0)
    state[key] = new.view(state[key].shape)
    if not unpacks:
        state[name] = scales


def make_portable(optimizer: Optimizer) -> None:
    """Another optimizer that loaded the codes would silently take them for averages."""
    for member in members_of(optimizer).values():
        if _unpack_for_a_step not in _torch.step_hooks(member):
            member.register_step_pre_hook(_unpack_for_a_step)
            member.register_state_dict_post_hook(_unpack_for_saving)


def _unpack_for_saving(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    saved["state"] = {index: packing.unpacked(state, HOST) for index, state in saved["state"].items()}


def _unpack_for_a_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """For the user's own calls of `step`. An updater has unpacked the state before it makes one."""
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None and packing.packed_keys(optimizer.state.get(parameter, {})):
            optimizer.state[parameter] = packing.unpacked(optimizer.state[parameter], parameter.device)
