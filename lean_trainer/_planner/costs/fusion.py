"""What compiling some calls would make of a trace. Trials correct it."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lean_trainer._planner.costs.trace import NEVER, Call, Save, Trace

#: The share of light operators' traffic, and of their launches, that fusing leaves.
_TRAFFIC, _LAUNCHES = 0.25, 0.4
#: Entering a region's forward or backward takes the host about as long as this many operators.
_ENTRY_LAUNCHES = 30
#: A region's input and output, and their gradients, are each copied once. Copies run nearer the peak rate than most.
_STATIC_BUFFER_TRAFFIC = 6


def _spans(trace: Trace, calls: Sequence[Call]) -> Iterator[tuple[range, range, list[Save]]]:
    """Each call's ticks in the forward and in the backward pass, and what it saves."""
    packed = [save.packed for save in trace.saves]
    for call in calls:
        saves = trace.saves[bisect.bisect_right(packed, call.start) : bisect.bisect_right(packed, call.end)]
        used = [save for save in saves if save.unpacked < NEVER]
        ends = [min(save.released, len(trace.ops)) for save in used]
        yield range(call.start, call.end), range(min((s.unpacked for s in used), default=0), max(ends, default=0)), used


def fused(trace: Trace, calls: Sequence[Call]) -> Trace:
    """Only what a heavy operator reads or writes is ever stored, and the rest is recomputed from that."""
    ops, allocations, added = list(trace.ops), list(trace.allocations), []
    born = [allocation.born for allocation in allocations]
    for forward, backward, saves in _spans(trace, calls):
        last_heavy = max((tick for tick in forward if ops[tick].heavy), default=0)
        saved = {save.allocation for save in saves}
        for ticks in filter(None, (forward, backward)):
            for tick in ticks:
                op = ops[tick]
                if not op.heavy and (op.scaled_bytes or not op.cast):  # A weight's cast has nothing to fuse with.
                    fixed, scaled = int(op.fixed_bytes * _TRAFFIC), int(op.scaled_bytes * _TRAFFIC)
                    launches = _LAUNCHES * (op.kind is not None) + _ENTRY_LAUNCHES * (tick == ticks.start)
                    ops[tick] = replace(op, fixed_bytes=fixed, scaled_bytes=scaled, launches=launches, kind=None)
            for index in range(bisect.bisect_left(born, ticks.start), bisect.bisect_left(born, ticks.stop)):
                allocation = allocations[index]
                made_heavily = trace.ops[allocation.born].heavy
                if allocation.freed > ticks.stop + 1:
                    continue
                if not (made_heavily or allocation.essential):
                    allocations[index] = replace(allocation, size=0)
                elif made_heavily and allocation.born < last_heavy and index not in saved:
                    reader = next((save for save in saves if save.packed > allocation.born), None)
                    added += [replace(reader, allocation=index)] if reader else []
    saves = sorted([*trace.saves, *added], key=lambda save: save.packed)
    return replace(trace, ops=ops, allocations=allocations, saves=saves)


def replayed(trace: Trace, calls: Sequence[Call]) -> Trace:
    ops = list(trace.ops)
    for call, (forward, backward, _) in zip(calls, _spans(trace, calls), strict=True):
        staged = _STATIC_BUFFER_TRAFFIC * trace.scaled_input_bytes(call)
        for ticks in filter(None, (forward, backward)):
            for tick in ticks:
                ops[tick] = replace(ops[tick], launches=0)
            # The first tick of each is a mark, and no operator. That of the forward pass may be counted twice.
            copied = staged * (ticks is backward)
            ops[ticks.start] = replace(ops[ticks.start], launches=_ENTRY_LAUNCHES, scaled_bytes=copied)
    return replace(trace, ops=ops)
