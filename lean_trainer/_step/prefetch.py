"""Sends the next batch to the GPU while the last one is still being worked on."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch, trees
from lean_trainer._core.memory import link
from lean_trainer._core.memory.storages import aligned_bytes

#: A smaller batch arrives at once anyway, and a larger share of the budget is better spent on activations.
_SMALLEST, _LARGEST_SHARE = 1 << 20, 0.04
_SAMPLES = 1024


def _prefetchable(batch: Any) -> list[Tensor]:
    leaves: list[Any] = []
    trees.map_leaves(leaves.append, batch)
    dense = (t for t in leaves if type(t) is Tensor and t.layout is torch.strided and not (t.is_nested or t.is_conj()))
    return list(dict.fromkeys(t for t in dense if t.is_cpu and t.is_contiguous() and not t.requires_grad))


def _fingerprint(tensor: Tensor) -> object:
    """A write through NumPy or `.data` leaves the version as it is, so some of the bytes are compared too."""
    address, size = tensor.data_ptr(), tensor.nbytes
    readable = size and tensor.is_cpu and tensor.is_contiguous()  # `.data` may since have been assigned.
    content = memoryview((ctypes.c_ubyte * size).from_address(address) if readable else b"")
    return _torch.version(tensor), address, tensor.shape, content[:: size // _SAMPLES | 1].tobytes()


def prefetch_bytes(batch: Any, device: torch.device, room: int) -> int:
    """The memory that is set aside for batches like this one."""
    size = sum(map(aligned_bytes, _prefetchable(batch))) if link.is_accelerator(device) else 0
    return size if _SMALLEST <= size <= _LARGEST_SHARE * room else 0


class BatchPrefetcher:
    """Batches are copied into one fixed buffer, which the allocator therefore cannot hand out while a copy runs."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._copies: dict[Tensor, tuple[Tensor, object]] = {}
        self._link = link.link_of(device, "batches")
        self._sent: Any = None
        self._read = self._link.mark(self._link.main)

    def send(self, batch: Any) -> None:
        self._copies, offset = {}, 0
        for tensor in _prefetchable(batch):
            if offset + aligned_bytes(tensor) <= len(self._buffer):
                copy = self._buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                self._copies[tensor] = copy, _fingerprint(tensor)
                offset += aligned_bytes(tensor)
        pairs = [(copy, tensor) for tensor, (copy, _) in self._copies.items()]
        self._sent = self._link.copy(self._link.inbound, pairs, after=self._read)

    def take(self, batch: Any) -> Any:
        """The batch with each tensor that was sent ahead, and not changed since, already on the GPU."""
        if not self._copies:
            return batch

        def prefetched(leaf: Any) -> Any:
            copy, fingerprint = self._copies.get(leaf, (None, 0)) if isinstance(leaf, Tensor) else (None, 0)
            return copy.clone() if copy is not None and fingerprint == _fingerprint(leaf) else leaf

        self._link.main.wait_event(self._sent)
        batch = trees.map_leaves(prefetched, batch)
        self._copies, self._read = {}, self._link.mark(self._link.main)
        return batch

    def close(self) -> None:
        self._link.main.wait_stream(self._link.inbound)
