"""Lets an optimizer with packed state be saved, and stepped, like any other."""

from typing import Any

from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._optim import packing
from lean_trainer._optim.groups import parameters_of
from lean_trainer._optim.team import members_of
from lean_trainer._optim.weights import HOST


def make_portable(optimizer: Optimizer) -> None:
    """Another optimizer that loaded the codes would silently take them for averages."""
    for member in members_of(optimizer).values():
        if _unpack_for_a_step not in _torch.step_hooks(member):
            member.register_step_pre_hook(_unpack_for_a_step)
            member.register_state_dict_post_hook(_unpack_for_saving)


def _unpacked(state: dict[str, Any], device: Any) -> dict[str, Any]:
    plain = dict(state)
    for key in packing.packed_keys(state):
        scales = plain.pop(packing.scales_key(key)).to(device)
        plain[key] = packing.unpack(state[key].to(device), scales, signed=packing.SIGNED[key])
    return plain


def _unpack_for_saving(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    saved["state"] = {index: _unpacked(state, HOST) for index, state in saved["state"].items()}


def _unpack_for_a_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The trainer's own calls find nothing to do, since it lends the optimizer unpacked state."""
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None and packing.packed_keys(optimizer.state.get(parameter, {})):
            optimizer.state[parameter] = _unpacked(optimizer.state[parameter], parameter.device)
