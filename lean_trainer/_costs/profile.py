"""A trace as arrays, from which a pass's peak and time follow for any pieces and recomputed blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lean_trainer._costs.machine import Machine
from lean_trainer._costs.trace import Trace

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
#: When a pass holds a gradient: from its arrival, from the start, or not past its arrival.
Gradients = Literal["arriving", "present", "freed"]
# A recomputed block's snapshots take about as long as this many operators.
_SNAPSHOT_LAUNCHES = 40


@dataclass(frozen=True)
class Block:
    """A module to recompute, or the run `children` of an `nn.Sequential`."""

    module: str
    children: tuple[int, int] | None = None
    #: Or `module`'s own code, from its call of the first of these to its call of `until` or its end.
    stretch: tuple[str, ...] = ()
    until: str | None = None


class Span(NamedTuple):
    """One execution of a block."""

    start: int
    end: int
    inputs: tuple[int, ...]


@dataclass
class _Recomputation:
    """What recomputing one span does to the lives of its tensors."""

    saves: Ints
    allocations: Ints
    released: Ints
    begins: int
    inputs: Ints
    #: The fixed and the scaled bytes by which the second forward pass exceeds what it leaves.
    overshoot: Floats


class Profile:
    """`scale` is the whole batch's rows over the traced rows."""

    def __init__(self, trace: Trace, scale: float, machine: Machine, gradient_bytes: Mapping[Tensor, int]) -> None:
        self.trace = trace
        self.scale = scale
        self.spans: dict[Block, list[Span]] = {}
        self._machine = machine
        self._ticks = ticks = len(trace.ops)

        def column(values: Iterable[int]) -> Ints:
            return np.minimum(np.fromiter(values, dtype=np.int64), ticks)

        self._born = column(a.born for a in trace.allocations)
        self._freed = column(a.freed for a in trace.allocations)
        sizes = [(a.size * (not a.scales), a.size * a.scales) for a in trace.allocations]
        self._sizes = np.array(sizes, dtype=float).reshape(-1, 2)
        self._saved = np.array([save.allocation for save in trace.saves], dtype=np.int64)
        self._packed = column(save.packed for save in trace.saves)
        self._unpacked = column(save.unpacked for save in trace.saves)
        self._released = column(save.released for save in trace.saves)
        self._plain_ends = self._ends(np.ones(len(self._saved), dtype=bool))

        arrived = np.zeros(ticks + 1)
        for parameter, tick in trace.arrivals.items():
            arrived[tick + 1] += gradient_bytes[parameter]
        self._arrived = arrived.cumsum()[:ticks]
        self.gradient_bytes = sum(gradient_bytes.values())

        self.flops = scale * sum(op.flops for op in trace.ops)
        self._arithmetic = np.array([op.flops / machine.rate(op.dtype) for op in trace.ops])
        self._traffic = np.array([(op.fixed_bytes, op.scaled_bytes) for op in trace.ops]) / machine.bandwidth
        self._launches = np.cumsum([0, *(op.launches for op in trace.ops)])
        self._recomputations: dict[Span, _Recomputation] = {}
        self._interiors: dict[Span, float] = {}
        self._timelines: dict[tuple[Block, ...], Floats] = {}
        self._peaks: dict[object, tuple[int, int]] = {}
        self._times: dict[object, tuple[float, float]] = {}

    def interior_bytes(self, span: Span) -> float:
        """What a span saves for its backward and would otherwise have let go of."""
        if span not in self._interiors:
            saved = self._saved[slice(*np.searchsorted(self._packed, (span.start + 1, span.end + 1)))]
            own = np.unique(saved[(self._born[saved] > span.start) & (self._freed[saved] <= span.end + 1)])
            self._interiors[span] = float((self._sizes[own] @ (1, self.scale)).sum())
        return self._interiors[span]

    def peaks(self, blocks: tuple[Block, ...], share: float, gradients: Gradients) -> tuple[int, int]:
        """The most that a pass over `share` of the rows allocates, in its forward and in its backward."""
        key = (blocks, share, gradients)
        if key not in self._peaks:
            live = self._timeline(blocks) @ (1, self.scale * share)
            if gradients != "freed":
                live += self._arrived if gradients == "arriving" else self.gradient_bytes
            turn = self.trace.backward_start
            self._peaks[key] = int(live[: turn + 1].max()), int(live[turn:].max())
        return self._peaks[key]

    def seconds(self, blocks: tuple[Block, ...], share: float) -> tuple[float, float]:
        """The time of a pass's forward and of its backward."""
        key = (blocks, share)
        if key not in self._times:
            scale = self.scale * share
            busy = np.cumsum(np.r_[0, np.maximum(self._arithmetic * scale, self._traffic @ (1, scale))])
            spans = [span for block in blocks for span in self.spans.get(block, ())]
            turn = self.trace.backward_start

            def time(ranges: list[tuple[int, int]]) -> float:
                launches = sum(self._launches[b] - self._launches[a] for a, b in ranges)
                return self._machine.overlap(
                    sum(busy[b] - busy[a] for a, b in ranges), launches + _SNAPSHOT_LAUNCHES * len(spans)
                )

            self._times[key] = (
                time([(0, turn)]),
                time([(turn, self._ticks), *((s.start, s.end) for s in spans)]),
            )
        return self._times[key]

    def _ends(self, in_force: NDArray[np.bool_]) -> Ints:
        ends = self._freed.copy()
        np.maximum.at(ends, self._saved[in_force], self._released[in_force])
        return ends

    def _live(self, starts: Ints, ends: Ints, sizes: Floats, ticks: int) -> Floats:
        ends = np.clip(ends, starts, ticks)
        changes = [np.bincount(starts, s, ticks + 1) - np.bincount(ends, s, ticks + 1) for s in sizes.T]
        return np.stack(changes, axis=1).astype(float).cumsum(axis=0)[:ticks]

    def _recomputation(self, span: Span) -> _Recomputation:
        if span not in self._recomputations:
            inside = np.arange(*np.searchsorted(self._packed, (span.start + 1, span.end + 1)))
            saves = inside[self._born[self._saved[inside]] > span.start]
            allocations, owner = np.unique(self._saved[saves], return_inverse=True)
            released = np.zeros(len(allocations), dtype=np.int64)
            np.maximum.at(released, owner, self._released[saves])
            made = slice(*np.searchsorted(self._born, (span.start, span.end)))
            starts, ends = self._born[made] - span.start, self._plain_ends[made] - span.start
            live = self._live(starts, ends, self._sizes[made], span.end - span.start)
            overshoot = live[(live @ (1, self.scale)).argmax()] - self._sizes[allocations].sum(axis=0)
            begins = int(self._unpacked[inside].min(initial=self._ticks))
            inputs = np.array(span.inputs, dtype=np.int64)
            self._recomputations[span] = _Recomputation(saves, allocations, released, begins, inputs, overshoot)
        return self._recomputations[span]

    def _timeline(self, blocks: tuple[Block, ...]) -> Floats:
        """The fixed and the scaled bytes that are live at each tick."""
        if blocks not in self._timelines:
            redone = [self._recomputation(span) for block in blocks for span in self.spans.get(block, ())]
            in_force = np.ones(len(self._saved), dtype=bool)
            for again in redone:
                in_force[again.saves] = False
            ends = self._ends(in_force)
            for again in redone:
                ends[again.inputs] = np.maximum(ends[again.inputs], again.released.max(initial=0))
            live = self._live(
                np.concatenate([self._born, *(np.full(len(r.allocations), r.begins) for r in redone)]),
                np.concatenate([ends, *(r.released for r in redone)]),
                np.concatenate([self._sizes, *(self._sizes[r.allocations] for r in redone)]),
                self._ticks,
            )
            for again in redone:
                if again.begins < self._ticks:
                    live[again.begins] += again.overshoot
            self._timelines[blocks] = live
        return self._timelines[blocks]
