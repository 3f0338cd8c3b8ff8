"""Lets strategies keep what autograd saves somewhere else than on the card."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch

#: Takes a tensor over and returns the way to get it back, or declines.
Holder = Callable[[Tensor], Callable[[], Tensor] | None]


class ChangedInPlace(RuntimeError):
    def __init__(self) -> None:
        super().__init__("A tensor that is needed for the gradient has been modified by an inplace operation.")


def hand_over(holders: Sequence[Holder], tensor: Tensor) -> Callable[[], Tensor] | None:
    with _torch.without_function_modes():
        return next(filter(None, (holder(tensor) for holder in holders)), None)


def holding(holders: Sequence[Holder]) -> AbstractContextManager[Any]:
    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        return hand_over(holders, tensor) or _kept(tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get())


def _kept(tensor: Tensor) -> Callable[[], Tensor]:
    """Hooks switch autograd's own check for in-place changes off."""
    with _torch.without_function_modes():
        alias, version = tensor.detach(), _torch.version(tensor)

    def get() -> Tensor:
        if _torch.version(alias) != version:
            raise ChangedInPlace
        return alias

    return get
