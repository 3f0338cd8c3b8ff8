"""The settings around a piece of the forward pass, for running it later as it would have run then."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import sdpa_kernel

from lean_trainer import _torch


class Ambient:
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
