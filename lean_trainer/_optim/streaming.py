"""Carries optimizer state between pinned host memory and the card while the card computes."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lean_trainer._memory.link import Link
from lean_trainer._memory.storages import aligned_bytes

Cargo = dict[Hashable, Tensor]


@dataclass
class _Slot:
    memory: Tensor
    bucket: int = -1
    loaded: Any = None
    stored: Any = None
    #: For each bucket that has been here, its tensors on the host and their places in `memory`.
    stowage: dict[int, tuple[Cargo, Cargo]] = field(default_factory=dict)


class Conveyor:
    """A ring of fixed slots. One stream fills them ahead of the update and another empties them behind it.

    The slots are never freed while a copy runs, so the allocator cannot hand their memory out too early.
    """

    def __init__(self, link: Link, slots: list[Tensor], order: Sequence[int], cargo: Callable[[int], Cargo]) -> None:
        self._link = link
        self._order = order
        self._used: list[int] = []
        self._cargo = cargo
        self._slots = list(map(_Slot, slots))
        self._free: deque[_Slot] = deque()
        self._filled: deque[_Slot] = deque()
        self._waiting: deque[int] = deque()

    def begin(self, *, same_tensors: bool) -> None:
        """Starts on a step's first buckets, which it expects in the order of the last step."""
        if len(self._used) == len(self._order):
            self._order = self._used
        self._used = []
        for stream in (self._link.main, self._link.outbound):
            self._link.inbound.wait_stream(stream)
        if not same_tensors:
            for slot in self._slots:
                slot.stowage.clear()
        self._free, self._waiting = deque(self._slots), deque(self._order)
        self._filled.clear()
        self._fill()

    def acquire(self, bucket: int, user: Any) -> Cargo:
        """`user` is the stream that will work on it."""
        self._used.append(bucket)
        slot = next((slot for slot in self._filled if slot.bucket == bucket), None)
        if slot is None:  # Gradients came out of order. What was fetched ahead is fetched again at the end.
            self._waiting.extend(skipped.bucket for skipped in self._filled)
            self._waiting.rotate(-self._waiting.index(bucket))
            self._free.extend(self._filled)
            self._filled.clear()
            self._fill()
            slot = self._filled[0]
        user.wait_event(slot.loaded)
        return slot.stowage[bucket][1]

    def release(self, bucket: int, done: Any) -> None:
        slot = next(slot for slot in self._filled if slot.bucket == bucket)
        self._filled = deque(other for other in self._filled if other is not slot)
        home, staged = slot.stowage[bucket]
        link = self._link
        slot.stored = link.copy(link.outbound, [(home[key], staged[key]) for key in home], after=done)
        self._free.append(slot)
        self._fill()

    def _fill(self) -> None:
        while self._free and self._waiting:
            slot = self._free.popleft()
            slot.bucket = self._waiting.popleft()
            if slot.bucket not in slot.stowage:
                slot.stowage[slot.bucket] = _stowed(self._cargo(slot.bucket), slot.memory)
            home, staged = slot.stowage[slot.bucket]
            pairs = [(staged[key], home[key]) for key in home]
            slot.loaded = self._link.copy(self._link.inbound, pairs, after=slot.stored)
            self._filled.append(slot)


def _stowed(cargo: Cargo, memory: Tensor) -> tuple[Cargo, Cargo]:
    staged, offset = {}, 0
    for key, home in cargo.items():
        staged[key] = memory[offset : offset + home.nbytes].view(home.dtype).as_strided(home.shape, home.stride())
        offset += aligned_bytes(home)
    return cargo, staged
