"""The time of a pass, from the device's time for each operator and the host's time to launch it."""

from typing import NamedTuple

import numpy as np

from lean_trainer._costs.machine import Machine
from lean_trainer._costs.profile import Block, Profile
from lean_trainer._job import Timings

# A recomputed block's snapshots take about as long as this many operators, each time it runs.
_SNAPSHOT_LAUNCHES = 40
_SHORTEST_KERNEL = 2.5e-6
#: How far behind the machine's rates an operator is taken to be until its kind has been timed.
_UNTIMED = 1.3


class Times(NamedTuple):
    """Of one pass that starts on an idle device: its two halves, and the work of each side."""

    forward: float
    backward: float
    host: float
    device: float
    #: The host's work in the first half, and how long reads from the device keep it waiting there.
    host_forward: float
    reading: float


class Clock:
    def __init__(self, profile: Profile, machine: Machine, timings: Timings, mode: str) -> None:
        ops = profile.trace.ops
        self._profile, self._machine, self._timings, self._mode = profile, machine, timings, mode
        self._arithmetic = np.array([op.flops / machine.rate(op.dtype) for op in ops])
        self._traffic = np.array([(op.fixed_bytes, op.scaled_bytes) for op in ops]) / machine.bandwidth
        self._launches = np.array([op.launches for op in ops], dtype=float)
        self._floor = np.array([_SHORTEST_KERNEL * machine.asynchronous * (op.kind is not None) for op in ops])
        self._reads = np.flatnonzero([op.waits for op in ops[: profile.trace.backward_start]])
        self._revision = -1
        self._known: dict[object, Times] = {}

    @property
    def pace(self) -> tuple[float, float]:
        """The host's and the device's. Until this mode has been timed, the plain one's is the best guess."""
        paces = self._timings.paces
        return paces.get(self._mode, paces.get("", (1.0, 1.0)))

    @property
    def update_pace(self) -> float:
        """The host's. An update is never compiled or replayed, so it is the plain mode's if that has been timed."""
        return self._timings.paces.get("", self.pace)[0]

    def times(self, blocks: tuple[Block, ...], share: float, pace: tuple[float, float] | None = None) -> Times:
        if self._revision != self._timings.revision:
            self._revision, self._known = self._timings.revision, {}
            untimed = _UNTIMED if self._machine.asynchronous else 1.0
            self._factors = np.array([self._timings.operators.get(op.kind, untimed) for op in self._profile.trace.ops])
        key = blocks, share, pace or self.pace
        if key not in self._known:
            self._known[key] = self._simulate(*key)
        return self._known[key]

    def _simulate(self, blocks: tuple[Block, ...], share: float, pace: tuple[float, float]) -> Times:
        scale, turn = self._profile.scale * share, self._profile.trace.backward_start
        busy = np.maximum(self._arithmetic * scale, self._traffic @ (1, scale)) * self._factors
        busy, launches = pace[1] * np.maximum(busy, self._floor), self._launches.copy()
        extra_busy = np.zeros(len(busy))
        for start, end, begins in self._profile.reruns(blocks):
            snapshot = _SNAPSHOT_LAUNCHES * (not self._mode)
            extra_busy[begins] += busy[start:end].sum()
            launches[begins] += self._launches[start:end].sum() + snapshot
            launches[start] += snapshot
        device, host = np.cumsum(busy + extra_busy), np.cumsum(launches) * self._machine.launch * pace[0]
        # An operator starts when the host has launched it and the one before it has ended.
        waited = np.maximum.accumulate(host - device + busy) if self._machine.asynchronous else host
        ends = device + waited
        reading = (ends - host)[self._reads].max(initial=0)
        return Times(*map(float, (ends[turn], ends[-1] - ends[turn], host[-1], device[-1], host[turn], reading)))
