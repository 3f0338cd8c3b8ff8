"""Carries optimizer state between pinned host memory and the card while the card computes."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from lean_trainer._optim.layout import ALIGNMENT, STAGING_SLOTS

Cargo = dict[Hashable, Tensor]


@cache
def copy_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


@dataclass
class _Slot:
    memory: Tensor
    bucket: int = -1
    home: Cargo = field(default_factory=dict)
    staged: Cargo = field(default_factory=dict)
    loaded: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    stored: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class Conveyor:
    """A ring of fixed slots. One stream fills them ahead of the update and another empties them behind it.

    The slots are never freed while a copy runs, so the allocator cannot hand their memory out too early.
    """

    def __init__(
        self, device: torch.device, slot_bytes: int, order: Sequence[int], cargo: Callable[[int], Cargo]
    ) -> None:
        self._device = device
        self._order = order
        self._cargo = cargo
        self._inbound, self._outbound = copy_streams(device)
        self._free = deque(
            _Slot(torch.empty(slot_bytes, dtype=torch.uint8, device=device)) for _ in range(STAGING_SLOTS)
        )
        self._filled: deque[_Slot] = deque()
        self._waiting: deque[int] = deque()

    def begin(self) -> None:
        """Starts on a step's first buckets."""
        self._inbound.wait_stream(torch.cuda.current_stream(self._device))
        self._free.extend(self._filled)
        self._filled.clear()
        self._waiting = deque(self._order)
        self._fill()

    def acquire(self, bucket: int) -> Cargo:
        slot = next((slot for slot in self._filled if slot.bucket == bucket), None)
        if slot is None:  # Gradients came out of order. What was fetched ahead is fetched again at the end.
            self._waiting.extend(skipped.bucket for skipped in self._filled)
            self._waiting.rotate(-self._waiting.index(bucket))
            self._free.extend(self._filled)
            self._filled.clear()
            self._fill()
            slot = self._filled[0]
        torch.cuda.current_stream(self._device).wait_event(slot.loaded)
        return slot.staged

    def release(self, bucket: int) -> None:
        slot = next(slot for slot in self._filled if slot.bucket == bucket)
        self._filled = deque(other for other in self._filled if other is not slot)
        self._outbound.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._outbound):
            for key, staged in slot.staged.items():
                slot.home[key].copy_(staged, non_blocking=True)
            slot.stored.record()
        self._free.append(slot)
        self._fill()

    def drain(self) -> None:
        self._outbound.synchronize()

    def _fill(self) -> None:
        while self._free and self._waiting:
            slot = self._free.popleft()
            slot.bucket = self._waiting.popleft()
            slot.home, slot.staged = self._cargo(slot.bucket), {}
            offset = 0
            with torch.cuda.stream(self._inbound):
                self._inbound.wait_event(slot.stored)
                for key, home in slot.home.items():
                    flat = slot.memory[offset : offset + home.nbytes].view(home.dtype)
                    slot.staged[key] = flat.as_strided(home.shape, home.stride()).copy_(home, non_blocking=True)
                    offset += -(-home.nbytes // ALIGNMENT) * ALIGNMENT
                slot.loaded.record()
            self._filled.append(slot)
