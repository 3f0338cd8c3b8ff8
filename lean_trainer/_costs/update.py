"""The figures of an update's layout that a search reads many times."""

from collections.abc import Iterable
from dataclasses import dataclass

from lean_trainer._costs.machine import Machine
from lean_trainer._optim.layout import Layout

# For each element, and for each tensor: widening a 16-bit weight and narrowing it again, and the same for state.
_WIDENING_TRAFFIC, _WIDENING_LAUNCHES = 60, 16
_PACKING_TRAFFIC, _PACKING_LAUNCHES = 150, 40
# The host's time for a part's kernel, a bucket's copies, a call of the optimizer and a gradient's hook, in operators.
_KERNEL_LAUNCHES, _STREAMING_LAUNCHES, _OPTIMIZER_CALL_LAUNCHES, _HOOK_LAUNCHES = 3, 12, 25, 2
#: The kernel's logarithms make packed state cost about as much as this many more bytes.
_KERNEL_PACKING_TRAFFIC = 8


def fetch_window(sizes: Iterable[int]) -> int:
    """How many bytes of weights may be fetched ahead: two of the larger ordinary ones."""
    ordered = sorted(sizes)
    return 2 * ordered[(len(ordered) - 1) * 3 // 4] if ordered else 0


@dataclass
class Update:
    #: The state on the device with its slots, the state on the host, and what is fetched last.
    resident: int
    streamed: int
    streamed_last: int
    #: The weights on the host: all, those that train, the largest, and how much of them is fetched ahead.
    away: int
    away_trained: int
    away_largest: int
    window: int
    #: The most that the update holds in gradients and temporaries, after backward and inside it.
    after_backward: int
    in_backward: int
    host_seconds: float
    device_seconds: float
    #: What the host takes in addition inside backward.
    hook_seconds: float

    @classmethod
    def of(cls, layout: Layout, machine: Machine) -> "Update":
        sizes = {p: p.numel() * dtype.itemsize for p, dtype in layout.dtypes.items()}
        remaining = sum(sizes[p] for p in layout.parameters if p not in layout.away)
        after = inside = traffic = launches = 0.0
        for bucket, temporary, staged in zip(layout.buckets, layout.temporary_bytes, layout.staged_bytes, strict=True):
            after = max(after, remaining + temporary)
            inside = max(inside, temporary + sum(p.elements * layout.dtypes[p.parameter].itemsize for p in bucket[:-1]))
            launches += _OPTIMIZER_CALL_LAUNCHES * (not layout.fused) + _STREAMING_LAUNCHES * bool(staged)
            for part in bucket:
                parameter = part.parameter
                narrow, packed = parameter in layout.narrow, parameter in layout.packed
                remaining -= sizes[parameter] * (part.last and parameter not in layout.away)
                if layout.fused:
                    stored = 2 * layout.movable_bytes[parameter] + 3 * sizes[parameter]
                    traffic += part.elements * (stored / max(1, parameter.numel()) + packed * _KERNEL_PACKING_TRAFFIC)
                    launches += _KERNEL_LAUNCHES
                else:
                    converting = narrow * _WIDENING_TRAFFIC + packed * _PACKING_TRAFFIC
                    traffic += part.elements * (layout.facts.traffic + converting)
                    launches += 1 if layout.facts.batched else layout.facts.launches
                    launches += narrow * _WIDENING_LAUNCHES + packed * _PACKING_LAUNCHES
        away = [sizes[parameter] for parameter in layout.keeping.away]
        # An optimizer that calls a closure holds its temporaries all through those passes.
        standing = max(layout.temporary_bytes, default=0) * layout.facts.needs_closure
        return cls(
            layout.resident_bytes + layout.slots * layout.slot_bytes + standing,
            layout.streamed_bytes,
            sum(layout.movable_bytes[last] for last in layout.parameters[-1:] if last in layout.offloaded),
            sum(away),
            sum(sizes[parameter] for parameter in layout.away),
            max(away, default=0),
            fetch_window(away),
            int(after) - standing,
            int(inside) + layout.lag_bytes,
            launches * machine.launch,
            traffic / machine.bandwidth,
            _HOOK_LAUNCHES * len(layout.parameters) * machine.launch * machine.asynchronous,
        )
