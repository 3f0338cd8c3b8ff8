"""Reaching into any optimizer: its state, and a step on some of its parameters."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.team import Team, members_of


def layers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and those that it wraps, as Lookahead wraps one."""
    if isinstance(optimizer, Team):
        return [layer for member in optimizer.members.values() for layer in layers(member)]
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return [optimizer, *(layer for wrapped in inner for layer in layers(wrapped))]


def step_additions(optimizer: Optimizer) -> tuple[bool, bool]:
    hooked, wrapped = zip(*map(_torch.step_additions, members_of(optimizer).values()), strict=True)
    return any(hooked), any(wrapped)


def departs_from_adam(optimizer: Optimizer) -> bool:
    """Whether a group has a setting that the Adam kernel lacks."""
    return any(group["amsgrad"] or group["maximize"] or group["differentiable"] for group in optimizer.param_groups)


def state_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    for layer in layers(optimizer):
        yield from tensors_in(layer.state)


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
