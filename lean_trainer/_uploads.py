"""Sends the next batch to the card while the last one is still being worked on."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _batches, _torch
from lean_trainer._memory import link
from lean_trainer._memory.storages import aligned_bytes

#: A smaller batch arrives at once anyway, and a larger share of the budget is better spent on activations.
_SMALLEST, _LARGEST_SHARE = 1 << 20, 0.04
_SAMPLES = 1024


def _cargo(batch: Any) -> list[Tensor]:
    leaves: list[Any] = []
    _batches.map_leaves(leaves.append, batch)
    plain = (
        t for t in leaves if type(t) is Tensor and t.layout is torch.strided and not t.is_nested and not t.is_conj()
    )
    return list(dict.fromkeys(t for t in plain if t.is_cpu and t.is_contiguous() and not t.requires_grad))


def _stamp(tensor: Tensor) -> object:
    """A write through NumPy or `.data` leaves the version as it is, so some of the bytes are compared too."""
    address, size = tensor.data_ptr(), tensor.nbytes
    readable = size and tensor.is_cpu and tensor.is_contiguous()  # `.data` may since have been assigned.
    content = memoryview((ctypes.c_ubyte * size).from_address(address) if readable else b"")
    return _torch.version(tensor), address, tensor.shape, content[:: size // _SAMPLES | 1].tobytes()


def landing_bytes(batch: Any, device: torch.device, room: int) -> int:
    """The memory that is set aside for batches like this one."""
    size = sum(map(aligned_bytes, _cargo(batch))) if link.is_remote(device) else 0
    return size if _SMALLEST <= size <= _LARGEST_SHARE * room else 0


class Uploads:
    """Batches land in one fixed buffer, which the allocator therefore cannot hand out while a copy runs."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._landed: dict[Tensor, tuple[Tensor, object]] = {}
        self._link = link.link_of(device, "batches")
        self._sent: Any = None
        self._read = self._link.mark(self._link.main)

    def send(self, batch: Any) -> None:
        self._landed, offset = {}, 0
        for tensor in _cargo(batch):
            if offset + aligned_bytes(tensor) <= len(self._memory):
                place = self._memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                self._landed[tensor] = place, _stamp(tensor)
                offset += aligned_bytes(tensor)
        pairs = [(place, tensor) for tensor, (place, _) in self._landed.items()]
        self._sent = self._link.copy(self._link.inbound, pairs, after=self._read)

    def take(self, batch: Any) -> Any:
        """The batch with each tensor that was sent ahead, and not changed since, already on the card."""
        if not self._landed:
            return batch

        def landed(leaf: Any) -> Any:
            place, stamp = self._landed.get(leaf, (None, 0)) if isinstance(leaf, Tensor) else (None, 0)
            return place.clone() if place is not None and stamp == _stamp(leaf) else leaf

        self._link.main.wait_event(self._sent)
        batch = _batches.map_leaves(landed, batch)
        self._landed, self._read = {}, self._link.mark(self._link.main)
        return batch

    def close(self) -> None:
        self._link.main.wait_stream(self._link.inbound)
