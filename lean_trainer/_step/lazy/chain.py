"""Which tiles of which values it takes to compute some lazy values, and how large a tile may be."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

from lean_trainer._step.lazy.axes import Axis
from lean_trainer._step.lazy.graph import Cut, Edge, Operation, Value, upstream

#: Matrix kernels are several times slower on sizes that are not aligned.
ALIGNMENT = 64


class Slot(NamedTuple):
    """A tile of a value, or all of it if there is no axis. `path` are the edges that have picked other rows."""

    value: Value
    axis: Axis | None
    path: tuple[Edge, ...] = ()


class Chain:
    """What it takes to compute some values along axes of one length."""

    def __init__(self, outputs: Mapping[Value, Axis]) -> None:
        self.outputs = [Slot(value, axis) for value, axis in outputs.items()]
        self.length = self.outputs[0].axis.length if self.outputs[0].axis else 0
        demands = {value: {slot: None} for value, slot in zip(outputs, self.outputs, strict=True)}
        #: Each slot that is computed, after its arguments' slots, and with them.
        self.computed: dict[Slot, tuple[Cut, tuple[Slot, ...]]] = {}
        self.sources: list[Slot] = []
        for value in reversed(upstream(outputs)):
            for slot in demands.get(value, ()):
                if value.operation is None or slot.axis is None:
                    self.sources.append(slot)
                    continue
                cut = value.cuts[slot.axis]
                pairs = list(zip(value.operation.inputs, cut.edges, strict=True))[: 1 if cut.selects else None]
                inputs = tuple(_slot_behind(slot, each, edge) for each, edge in pairs)
                for each in inputs:
                    demands.setdefault(each.value, {})[each] = None
                self.computed[slot] = cut, inputs
        self.computed = dict(reversed(self.computed.items()))

    def random(self) -> Iterator[tuple[Operation, Axis]]:
        slots = (slot for slot in self.computed if slot.value.operation and slot.value.operation.draws)
        return ((slot.value.operation, slot.axis) for slot in slots if slot.value.operation and slot.axis)

    def repeats_draws(self) -> bool:
        """Whether each random operator runs along one axis, and in the tiles that it has run in before."""
        axes = {operation: operation.layout[0] if operation.layout else axis for operation, axis in self.random()}
        sizes = {operation.layout[1] for operation in axes if operation.layout}
        return len(sizes) <= 1 and all(axes[operation] == axis for operation, axis in self.random())

    def bytes_per_row(self) -> float:
        made = (slot for slot in self.computed if slot.value.base is None)
        return sum(slot.value.nbytes / max(1, slot.axis.length) for slot in made if slot.axis)

    def rows(self, tile_bytes: float) -> int:
        if known := [operation.layout[1] for operation, _ in self.random() if operation.layout]:
            return known[0]
        most = min(
            min(self.computed[slot][0].most_rows for slot in self.outputs), tile_bytes / (self.bytes_per_row() + 1)
        )
        rows = ceil(max(1, self.length) / ceil(max(1, self.length) / max(1, int(most))))
        return rows + -rows % ALIGNMENT if rows > ALIGNMENT else rows


def _slot_behind(slot: Slot, value: Value, edge: Edge | None) -> Slot:
    if edge is None:
        return Slot(value, None)
    return Slot(value, edge.axis, (*slot.path, edge) if edge.positions else slot.path)
