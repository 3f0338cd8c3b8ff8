"""What the backward pass needs of the forward pass: its saved tensors, and its settings for running it again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from lean_trainer._core import _torch

#: Takes a tensor over and returns the way to get it back, or declines.
Holder = Callable[[Tensor], Callable[[], Tensor] | None]


class ChangedInPlace(RuntimeError):
    def __init__(self) -> None:
        super().__init__("A tensor that is needed for the gradient has been modified by an inplace operation.")


def hand_over(holders: Sequence[Holder], tensor: Tensor) -> Callable[[], Tensor] | None:
    with _torch.without_function_modes():
        return next(filter(None, (holder(tensor) for holder in holders)), None)


def holding(holders: Sequence[Holder]) -> AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(lambda t: hand_over(holders, t) or _kept(t), lambda get: get())


def _kept(tensor: Tensor) -> Callable[[], Tensor]:
    """Hooks switch autograd's own check for in-place changes off."""
    with _torch.without_function_modes():
        alias, version = tensor.detach(), _torch.version(tensor)

    def get() -> Tensor:
        if _torch.version(alias) != version:
            raise ChangedInPlace
        return alias

    return get


class ForwardSettings:
    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self.autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self._attention = _torch.attention_kernels()
        self._cudnn = torch.backends.cudnn.enabled
        self._modes = _torch.function_modes()
        self._grad = torch.is_grad_enabled()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad))
            stack.enter_context(torch.autocast(self._device_type, self.autocast, enabled=self.autocast is not None))
            if self._attention != _torch.attention_kernels():
                stack.enter_context(sdpa_kernel(self._attention))
            if self._cudnn != torch.backends.cudnn.enabled:
                stack.enter_context(cudnn_enabled(self._cudnn))
            active = _torch.function_modes()
            for mode in self._modes:
                if mode not in active:
                    stack.enter_context(mode)
            yield


@contextmanager
def cudnn_enabled(enabled: bool) -> Iterator[None]:
    """`torch.backends.cudnn.flags` would reset the user's other flags."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
