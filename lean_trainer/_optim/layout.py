"""How an update is cut into buckets, what stays on the device, and what that costs in bytes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lean_trainer._memory import link
from lean_trainer._memory.storages import ALIGNMENT
from lean_trainer._optim import packing
from lean_trainer._optim.masters import SIXTEEN_BITS, master_dtype
from lean_trainer._optim.probe import Footprint, OptimizerFacts

#: Buckets on their way to and from the host at one time. Fewer leave the link idle.
_SLOTS, _FEWEST_SLOTS = 6, 3
#: For each grain: the bytes of a slot, and of the gradients that may wait for their state while backward goes on.
_SLOT_BYTES = {1: 48 << 20, 2: 24 << 20}
_LAG_BYTES = {1: 200 << 20, 2: 50 << 20}
#: Smaller tensors are not worth a copy of their own.
SMALLEST_STREAMED = 1 << 16
#: An update's grain is 0 for one call of the optimizer, 1 for buckets, and 2 for small buckets.
GRAINS = (0, 1, 2)
_BUCKETS = {1: 32, 2: 256}
_FEWEST_ELEMENTS = {"cpu": 1 << 8, "cuda": 1 << 20}
_MOST_ELEMENTS = 1 << 24
#: For each element: an fp32 weight, an fp32 gradient and a mask; and the temporaries of packing.
_WIDENED_BYTES, _PACKING_BYTES = 9, 11


@dataclass(frozen=True)
class Keeping:
    """Where weights and state are kept, and in how many bits."""

    #: The share of the state that lives on the host, and the weights that live there with all their state.
    offloaded: float = 0.0
    away: frozenset[Tensor] = frozenset()
    packed: bool = False
    compensated: bool = False
    #: Whether each rank updates only the parameters that it owns.
    sharded: bool = False
    #: The weights that come from their owners for each use, and those among them that other ranks own.
    fetched: frozenset[Tensor] = frozenset()
    elsewhere: frozenset[Tensor] = frozenset()

    @property
    def absent(self) -> frozenset[Tensor]:
        """The weights that the device does not hold."""
        return self.away | self.elsewhere


@dataclass(frozen=True, eq=False)
class Part:
    """A parameter, or some rows of one that is too large for a bucket."""

    parameter: Tensor
    rows: slice | None
    elements: int
    last: bool

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]

    def blocks(self, scales: Tensor) -> Tensor:
        """Its share of a packed tensor's scales."""
        if self.rows is None:
            return scales
        first = self.rows.start * (self.parameter.numel() // len(self.parameter)) // packing.BLOCK
        return scales[first : first + packing.scales_shape(self.elements)[0]]


def spread(sizes: Mapping[Tensor, int], fraction: float) -> set[Tensor]:
    """That share of the bytes, taken evenly, so that copies and compute take turns from start to end.

    The last tensor goes only if it must: no work is left to hide its copy behind.
    """
    if not sizes or fraction <= 0:
        return set()
    *body, last = sizes
    wanted, in_body = fraction * sum(sizes.values()), sum(sizes.values()) - sizes[last]
    if wanted > in_body:
        return set(sizes)
    chosen, owed = set(), 0.0
    for tensor in body:
        owed += sizes[tensor] * wanted / in_body
        if owed > 0:
            chosen.add(tensor)
            owed -= sizes[tensor]
    return chosen


class Layout:
    """`parameters` are in the order in which their gradients arrive."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        facts: OptimizerFacts,
        dtypes: Mapping[Tensor, torch.dtype],
        device: torch.device,
        *,
        grain: int,
        keeping: Keeping,
    ) -> None:
        self.facts = facts
        self.parameters = parameters
        self.dtypes = dtypes
        self.keeping = keeping
        self.narrow = {p for p in parameters if dtypes[p] in SIXTEEN_BITS}
        self.away = keeping.away.intersection(parameters)
        self.packed = {p for p in parameters if keeping.packed and facts.footprints[p].packable}
        #: Whether one kernel does each part's whole update, without temporaries.
        self.fused = bool(grain) and facts.has_kernel(device)
        self.movable_bytes = {p: self._movable_bytes(p) for p in parameters}
        large = {p: size for p, size in self.movable_bytes.items() if size >= SMALLEST_STREAMED and p not in self.away}
        self.offloaded = spread(large, keeping.offloaded * link.is_remote(device)) | self.away
        self.streamed_bytes = sum(self.movable_bytes[p] for p in self.offloaded)
        self.resident_bytes = sum(
            self._fixed_bytes(p) + self.movable_bytes[p] * (p not in self.offloaded) for p in parameters
        )

        elements = streamed = sum(parameter.numel() for parameter in parameters)
        if grain:
            elements = min(elements // _BUCKETS[1], _MOST_ELEMENTS) * _BUCKETS[1] // _BUCKETS[grain]
            each = max(
                (
                    (self.movable_bytes[p] + dtypes[p].itemsize * p.numel() * (p in self.away)) / p.numel()
                    for p in self.offloaded
                ),
                default=1,
            )
            streamed = min(
                streamed // _BUCKETS[1] // grain if self.fused else elements, int(_SLOT_BYTES[grain] / max(each, 1))
            )
        gradients = sum(p.numel() * dtypes[p].itemsize for p in self.offloaded)
        self.lag_bytes = min(gradients // 8, _LAG_BYTES[grain]) if self.fused else 0
        limits = (max(count, _FEWEST_ELEMENTS[device.type]) for count in (elements, streamed))
        self._limit, self._streamed_limit = limits
        self.buckets = self._cut()
        self.temporary_bytes = [0 if self.fused else self._temporaries(bucket) for bucket in self.buckets]
        self.staged_bytes = [self._staged(bucket) for bucket in self.buckets]
        self.slot_bytes = max(self.staged_bytes, default=0)
        longest = max((part.elements for bucket in self.buckets for part in bucket if self._travels(part)), default=1)
        self.slots = max(_FEWEST_SLOTS, min(_SLOTS, _SLOTS * self._streamed_limit // longest))

    @property
    def converts(self) -> bool:
        """Whether some weight or state is kept in another format or place than the optimizer needs."""
        return bool(self.narrow or self.offloaded or self.packed)

    def master_dtype(self, parameter: Tensor) -> torch.dtype:
        return master_dtype(self.dtypes[parameter], compensated=self.keeping.compensated)

    def _movable_bytes(self, parameter: Tensor) -> int:
        footprint = self.facts.footprints[parameter]
        each = self.master_dtype(parameter).itemsize * (parameter in self.narrow)
        each -= 3 * footprint.packable * (parameter in self.packed)
        return footprint.movable + each * parameter.numel()

    def _fixed_bytes(self, parameter: Tensor) -> int:
        footprint = self.facts.footprints[parameter]
        scales = 4 * math.prod(packing.scales_shape(parameter.numel())) * (parameter in self.packed)
        return footprint.state - footprint.movable + footprint.packable * scales

    def _travels(self, part: Part) -> bool:
        return part.parameter in self.offloaded

    def _cut(self) -> list[list[Part]]:
        buckets: list[list[Part]] = []
        room = slot = 0
        for parameter in self.parameters:
            for part in self._parts(parameter):
                travelling = part.elements * self._travels(part)
                if (
                    (part.elements > room and not (self.fused and travelling))
                    or (travelling and travelling > slot)
                    or not buckets
                ):
                    buckets.append([])
                    room, slot = self._limit, self._streamed_limit
                buckets[-1].append(part)
                room, slot = room - part.elements, slot - travelling
        return buckets

    def _parts(self, parameter: Tensor) -> list[Part]:
        total, travels = parameter.numel(), parameter in self.offloaded
        limit = self._streamed_limit if travels else total if self.fused else self._limit
        divisible = self.facts.elementwise and parameter not in self.facts.sparse
        if total <= limit or not divisible or parameter.stride(0) * len(parameter) != total:
            return [Part(parameter, None, total, True)]
        length, width = len(parameter), total // len(parameter)
        # A part starts on a block of packed state, and on an address that a kernel can read in wide words.
        boundary = packing.BLOCK if parameter in self.packed else 16 if self.fused else 1
        together = boundary // math.gcd(boundary, width)
        rows = max(1, limit // width // together) * together
        return [
            Part(parameter, slice(start, start + rows), min(rows, length - start) * width, start + rows >= length)
            for start in range(0, length, rows)
        ]

    def _temporaries(self, bucket: list[Part]) -> int:
        held = 0
        passing = [0]
        for part in bucket:
            footprint, packed = self.facts.footprints[part.parameter], part.parameter in self.packed
            passing.append(
                max(_share(part, footprint.temporary), (part.elements + 2 * packing.BLOCK) * _PACKING_BYTES * packed)
            )
            held += part.elements * _WIDENED_BYTES * (part.parameter in self.narrow)
            if part.rows is not None or self._travels(part) or packed:
                held += _share(part, footprint.movable)  # The first step makes state here and copies it home.
        if not self.facts.separable:
            members = {part.parameter for part in bucket}
            return held + _at_once([size for p, size in self.facts.footprints.items() if p in members])
        if self.facts.batched:
            return held + sum(passing)
        # In a loop over parameters, one temporary of the last outlives the start of the next.
        return held + max(now + before // 2 for before, now in itertools.pairwise(passing))

    def _staged(self, bucket: list[Part]) -> int:
        total = 0
        for part in filter(self._travels, bucket):
            total += _share(part, self.movable_bytes[part.parameter]) + 16 * ALIGNMENT
            total += part.elements * self.dtypes[part.parameter].itemsize * (part.parameter in self.away)
        return total


def _at_once(footprints: list[Footprint]) -> int:
    """The most that the temporaries take in one call that steps these parameters in this order."""
    most = last = earlier = 0
    for each in footprints:
        most = max(most, each.temporary - each.lasting + max(last, earlier))
        last, earlier = each.lingering, max(earlier, each.lingering_on)
    return sum(each.lasting for each in footprints) + most


def _share(part: Part, size: int) -> int:
    return -(-size * part.elements // max(1, part.parameter.numel()))
