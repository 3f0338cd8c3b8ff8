"""Copies between the host and a GPU: side streams, and reading numbers without emptying the queue."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch


def is_accelerator(device: torch.device) -> bool:
    """Whether the device has its own memory and its own queue of work."""
    return device.type == "cuda"


class Link:
    """A stream each way beside the one that computes. Copies on one lane do not queue behind another's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend: Any = torch.get_device_module(device)
        self.inbound, self.outbound = self._backend.Stream(), self._backend.Stream()
        #: For short kernels between two copies, which go ahead of the computing stream's.
        self.aside = self._backend.Stream(priority=-1)

    @property
    def main(self) -> Any:
        return self._backend.current_stream(self._device.index)  # torch is slow to parse a device.

    def mark(self, stream: Any) -> Any:
        """An event that is done when all that the stream now holds is."""
        event = self._backend.Event()
        event.record(stream)
        return event

    def copy(self, stream: Any, pairs: list[tuple[Tensor, Tensor]], *, after: Any) -> Any:
        """Fills the first tensor of each pair from the second. Both must live until the returned event."""
        if after is not None:
            stream.wait_event(after)
        with self.on(stream):
            if pairs:
                _torch.copy_all([target for target, _ in pairs], [source for _, source in pairs], non_blocking=True)
        return self.mark(stream)

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        return stream if isinstance(stream, torch.Stream) else nullcontext()  # `torch.cuda.stream` is slower.


@cache
def link_of(device: torch.device, lane: str) -> Link:
    return Link(device)


class Readback:
    """Numbers on their way to the host. Work that is queued later goes on while the host waits for them."""

    def __init__(self, numbers: Mapping[Any, Any]) -> None:
        self._numbers = dict(numbers)
        self._on_gpu = [key for key, value in numbers.items() if isinstance(value, Tensor) and value.is_cuda]
        if self._on_gpu:
            together = torch.stack([numbers[key].detach().reshape(()).double() for key in self._on_gpu])
            self._copy = together.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(together.device).record_event()

    def wait(self) -> dict[Any, float]:
        if self._on_gpu:
            self._arrived.synchronize()
            self._numbers.update(zip(self._on_gpu, self._copy.tolist(), strict=True))
        return {key: float(value) for key, value in self._numbers.items()}
