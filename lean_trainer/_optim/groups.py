"""Reaching into any optimizer: its state, and a step on some of its parameters."""

import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.team import Team, members_of

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY


def layers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and those that it wraps, as Lookahead wraps one."""
    if isinstance(optimizer, Team):
        return [layer for member in optimizer.members.values() for layer in layers(member)]
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return [optimizer, *(layer for wrapped in inner for layer in layers(wrapped))]


def step_additions(*optimizers: Optimizer) -> tuple[bool, bool]:
    members = (member for optimizer in optimizers for member in members_of(optimizer).values())
    hooked, wrapped = zip(*map(_torch.step_additions, members), strict=True)
    return any(hooked), any(wrapped)


def step_with(optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
    if closure is None:
        optimizer.step()
        return
    declared = inspect.signature(type(optimizer).step).parameters
    by_name = "closure" in declared and (list(declared)[1] != "closure" or declared["closure"].kind is _KEYWORD_ONLY)
    optimizer.step(closure=closure) if by_name else optimizer.step(closure)


def departs_from_adam(optimizer: Optimizer) -> bool:
    """Whether a group has a setting that the Adam kernel lacks."""
    return any(group["amsgrad"] or group["maximize"] or group["differentiable"] for group in optimizer.param_groups)


def state_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    for layer in layers(optimizer):
        yield from tensors_in(layer.state)
        for group in layer.param_groups:
            yield from group_state(layer, group)


def group_state(optimizer: Optimizer, group: dict[str, Any]) -> Iterator[Tensor]:
    """State that an optimizer keeps in a group, such as a list of the weights that it started from."""
    for key, value in group.items():
        if key != "params":
            setting = key in getattr(optimizer, "defaults", ()) or key.endswith("lr")
            plain = (tensor for tensor in tensors_in(value) if type(tensor) is Tensor and not tensor.requires_grad)
            yield from (tensor for tensor in plain if tensor.numel() > 1 or not setting)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def only(optimizer: Optimizer, chosen: Container[Tensor]) -> Iterator[None]:
    """Hides every other parameter from the optimizer."""
    everything = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, parameters in everything:
            group["params"] = [parameter for parameter in parameters if parameter in chosen]
        yield
    finally:
        for group, parameters in everything:
            group["params"] = parameters
