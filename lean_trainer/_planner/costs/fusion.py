"""What compiling some calls would make of a trace. Trials correct it."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lean_trainer._planner.costs.trace import NEVER, Allocation, Call, Trace

#: The share of light operators' traffic, and of their launches, that fusing leaves.
_TRAFFIC, _LAUNCHES = 0.25, 0.4
#: Entering a region's forward or backward takes the host about as long as this many operators.
_ENTRY_LAUNCHES = 30
#: A region's input and output, and their gradients, are each copied once. Copies run nearer the peak rate than most.
_STATIC_BUFFER_TRAFFIC = 6


def _spans(trace: Trace, calls: Sequence[Call]) -> Iterator[tuple[range, range, list[int]]]:
    """Each call's ticks in the forward and in the backward pass, and the numbers of the saves that it uses."""
    saves, packed = trace.saves, [save.packed for save in trace.saves]
    for call in calls:
        inside = range(bisect.bisect_right(packed, call.start), bisect.bisect_right(packed, call.end))
        used = [at for at in inside if saves[at].unpacked < NEVER]
        first = min((saves[at].unpacked for at in used), default=0)
        last = max((min(saves[at].released, len(trace.ops)) for at in used), default=0)
        yield range(call.start, call.end), range(first, last), used


def fused(trace: Trace, calls: Sequence[Call]) -> Trace:
    """Only what a heavy operator reads or writes is ever made, and what light ones make is not kept for backward."""
    ops, allocations, saves = list(trace.ops), list(trace.allocations), list(trace.saves)
    born = [allocation.born for allocation in allocations]
    for forward, backward, used in _spans(trace, calls):
        stored = set[int]()
        for at in sorted(used, key=lambda at: saves[at].allocation):
            save = saves[at]
            if (sources := _stored_for(save.allocation, allocations, forward, stored)) != {save.allocation}:
                saves[at] = replace(save, remade=True)
                saves += [replace(save, allocation=source) for source in sources]
            stored |= sources
        for ticks in filter(None, (forward, backward)):
            for tick in ticks:
                op = ops[tick]
                if not op.heavy and (op.scaled_bytes or not op.cast):  # A weight's cast has nothing to fuse with.
                    fixed, scaled = int(op.fixed_bytes * _TRAFFIC), int(op.scaled_bytes * _TRAFFIC)
                    launches = _LAUNCHES * (op.kind is not None) + _ENTRY_LAUNCHES * (tick == ticks.start)
                    ops[tick] = replace(op, fixed_bytes=fixed, scaled_bytes=scaled, launches=launches, kind=None)
            for index in range(bisect.bisect_left(born, ticks.start), bisect.bisect_left(born, ticks.stop)):
                made = allocations[index]
                if not (made.made_from is None or made.essential or index in stored or made.freed > ticks.stop + 1):
                    allocations[index] = replace(made, size=0)
    saves.sort(key=lambda save: save.packed)
    compiled = [(call.start, call.end) for call in calls]
    return replace(trace, ops=ops, allocations=allocations, saves=saves, compiled=compiled)


def _stored_for(needed: int, allocations: Sequence[Allocation], forward: range, stored: set[int]) -> set[int]:
    """What a region keeps to have that allocation in its backward pass: itself, or its sources if they add less."""
    sources, pending, seen = set[int](), [needed], {needed}
    while pending:
        made = allocations[index := pending.pop()]
        if made.made_from is None or index in stored or made.born < forward.start:
            sources.add(index)
        else:
            pending += set(made.made_from) - seen
            seen.update(made.made_from)
    added = sum(allocations[index].size for index in sources - stored if allocations[index].born >= forward.start)
    return sources if added <= allocations[needed].size else {needed}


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
