"""How an update is cut into buckets, what stays on the device, and what that costs in bytes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lean_trainer._core import kernels
from lean_trainer._core.memory import link
from lean_trainer._core.memory.storages import ALIGNMENT
from lean_trainer._core.tensors import FEWEST_ELEMENTS, SIXTEEN_BITS
from lean_trainer._optim import packing
from lean_trainer._optim.probe import Footprint, OptimizerFacts
from lean_trainer._optim.weights import master_dtype

#: An update's bucketing is 0 for one call of the optimizer, 1 for buckets, and 2 for small buckets.
BUCKETINGS = (0, 1, 2)
_BUCKETS, _MOST_ELEMENTS = {1: 32, 2: 256}, 1 << 24
#: Buckets on their way to and from the host at one time. Fewer leave the link idle.
_SLOTS, _FEWEST_SLOTS = 6, 3
_SLOT_BYTES = 48 << 20
#: For each bucketing, the bytes of the gradients that may wait for their state while backward goes on.
_LAG_BYTES = {1: 200 << 20, 2: 50 << 20}
#: Smaller tensors are not worth a copy of their own.
SMALLEST_STREAMED = 1 << 16
#: For each element: an fp32 weight, an fp32 gradient and a mask; and the temporaries of packing.
_UPCAST_BYTES, _PACKING_BYTES = 9, 11


@dataclass(frozen=True)
class StatePlacement:
    """Where weights and state are kept, and in how many bits."""

    #: The share of the state that lives on the host, and the weights that live there with all their state.
    offloaded_share: float = 0.0
    offloaded_weights: frozenset[Tensor] = frozenset()
    packed: bool = False
    compensated: bool = False
    #: Whether each rank has only some rows of the larger weights and of their state.
    sharded: bool = False
    #: The share of the offloaded state that the CPU updates where it is.
    cpu_share: float = 0.0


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

    def share(self, size: int) -> int:
        """Its share of that many bytes of the whole parameter's."""
        return -(-size * self.elements // max(1, self.parameter.numel()))


def spread(sizes: Mapping[Tensor, int], fraction: float) -> set[Tensor]:
    """Tensors with that share of the bytes, taken evenly, so that copies and compute take turns from start to end.

    The last tensor is taken only if it must be: no work is left to hide its copy behind.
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


@dataclass(eq=False)
class Layout:
    #: In the order in which their gradients arrive.
    parameters: Sequence[Tensor]
    facts: OptimizerFacts
    dtypes: Mapping[Tensor, torch.dtype]
    device: torch.device
    bucketing: int
    placement: StatePlacement

    def __post_init__(self) -> None:
        parameters, facts, dtypes, placement = self.parameters, self.facts, self.dtypes, self.placement
        self.downcast = {p for p in parameters if dtypes[p] in SIXTEEN_BITS}
        self.master_dtypes = {p: master_dtype(dtypes[p], compensated=placement.compensated) for p in self.downcast}
        self.offloaded_weights = placement.offloaded_weights.intersection(parameters)
        self.packed = {p for p in parameters if placement.packed and facts.footprints[p].packable}
        #: Whether one kernel does each part's whole update, without temporaries.
        self.fused = bool(self.bucketing) and facts.plain_adam and facts.elementwise and kernels.usable(self.device)
        self.movable_bytes = {p: self._movable_bytes(p) for p in parameters}
        large = {
            p: size
            for p, size in self.movable_bytes.items()
            if size >= SMALLEST_STREAMED and p not in self.offloaded_weights
        }
        self.offloaded_state = (
            spread(large, placement.offloaded_share * link.is_accelerator(self.device)) | self.offloaded_weights
        )
        #: The parameters whose weight or state is kept in another format or place than the optimizer needs.
        self.converted = self.downcast | self.offloaded_state | self.packed
        self.streamed_bytes = sum(self.movable_bytes[p] for p in self.offloaded_state)
        self.resident_bytes = sum(self._fixed_bytes(p) + self.movable_bytes[p] for p in parameters)
        self.resident_bytes -= self.streamed_bytes
        gradient_bytes = {p: p.numel() * dtypes[p].itemsize for p in self.offloaded_state}
        self.lag_bytes = min(sum(gradient_bytes.values()) // 8, _LAG_BYTES[self.bucketing]) if self.fused else 0

        copied = {p: self.movable_bytes[p] + size * (p in self.offloaded_weights) for p, size in gradient_bytes.items()}
        self._bucket_limit, self._slot_limit = self._limits(copied)
        self.buckets = self._cut()
        self.temporary_bytes = [0 if self.fused else self._temporaries(bucket) for bucket in self.buckets]
        staged = [[part for part in bucket if part.parameter in copied] for bucket in self.buckets]
        self.on_cpu = self._for_the_cpu(staged) if self.fused and not placement.sharded else set()
        staged = [[part for part in parts if part not in self.on_cpu] for parts in staged]
        self.staged_bytes = [sum(p.share(copied[p.parameter]) + 16 * ALIGNMENT for p in parts) for parts in staged]
        self.slot_bytes = max(self.staged_bytes, default=0)
        longest = max((part.elements for parts in staged for part in parts), default=1)
        self.slots = max(_FEWEST_SLOTS, min(_SLOTS, _SLOTS * self._slot_limit // longest))
        if self.fused and self.bucketing == 2:  # Smaller slots would double the host's time for queueing their copies.
            self.slots = _FEWEST_SLOTS

    @cached_property
    def buckets_of(self) -> dict[Tensor, list[int]]:
        found: dict[Tensor, list[int]] = {parameter: [] for parameter in self.parameters}
        for index, bucket in enumerate(self.buckets):
            for part in bucket:
                found[part.parameter].append(index)
        return found

    def _for_the_cpu(self, offloaded: list[list[Part]]) -> set[Part]:
        """Whole buckets, in turns with those of the link. The CPU's kernel takes one format."""
        chosen, owed = set[Part](), 0.0
        for parts in offloaded if self.placement.cpu_share else ():
            elements = sum(part.elements for part in parts)
            formats = {(self.master_dtypes.get(part.parameter), part.parameter in self.packed) for part in parts}
            owed += self.placement.cpu_share * elements
            if owed > 0 and formats == {(torch.int16, False)}:
                chosen.update(parts)
                owed -= elements
        return chosen

    def _movable_bytes(self, parameter: Tensor) -> int:
        footprint = self.facts.footprints[parameter]
        master = self.master_dtypes[parameter].itemsize if parameter in self.downcast else 0
        saved = 3 * footprint.packable * (parameter in self.packed)
        return footprint.movable + (master - saved) * parameter.numel()

    def _fixed_bytes(self, parameter: Tensor) -> int:
        footprint = self.facts.footprints[parameter]
        scales = 4 * math.prod(packing.scales_shape(parameter.numel())) * (parameter in self.packed)
        return footprint.state - footprint.movable + footprint.packable * scales

    def _limits(self, copied: dict[Tensor, int]) -> tuple[int, int]:
        """The most elements in a bucket, and the most offloaded ones."""
        bucket = slot = total = sum(parameter.numel() for parameter in self.parameters)
        if bucketing := self.bucketing:
            bucket = min(total // _BUCKETS[1], _MOST_ELEMENTS) * _BUCKETS[1] // _BUCKETS[bucketing]
            element_bytes = max([1, *(size / p.numel() for p, size in copied.items())])
            slot = min(total // _BUCKETS[1] if self.fused else bucket, int(_SLOT_BYTES / element_bytes))
        fewest = FEWEST_ELEMENTS[self.device.type]
        return max(bucket, fewest), max(slot, fewest)

    def _cut(self) -> list[list[Part]]:
        buckets: list[list[Part]] = []
        held = in_slot = 0
        for part in itertools.chain.from_iterable(map(self._parts, self.parameters)):
            offloaded = part.elements * (part.parameter in self.offloaded_state)
            # The kernel has no temporaries, so a bias can wait for its weight. Any other small parameter might get no
            # gradient in some step, and the large one would then be held until the end of the backward pass.
            after_bias = bool(buckets) and [p.parameter.shape for p in buckets[-1][:2]] == [part.parameter.shape[:1]]
            overflows = held + part.elements > self._bucket_limit and not (self.fused and (offloaded or after_bias))
            overflows_slot = offloaded and in_slot + offloaded > self._slot_limit
            # A parameter's parts must be stepped one at a time and in order, so none may wait for an earlier gradient.
            # Nor may a later one hold up the last part, which keeps all of a large gradient alive.
            is_closed = not buckets or (buckets[-1][-1].rows is not None and self._is_large(buckets[-1][-1].parameter))
            if overflows or overflows_slot or part.rows is not None or is_closed:
                buckets.append([])
                held = in_slot = 0
            buckets[-1].append(part)
            held, in_slot = held + part.elements, in_slot + offloaded
        return buckets

    def _is_large(self, parameter: Tensor) -> bool:
        return parameter.numel() > self._bucket_limit

    def _parts(self, parameter: Tensor) -> list[Part]:
        total = parameter.numel()
        limit = self._slot_limit if parameter in self.offloaded_state else total if self.fused else self._bucket_limit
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
        held, passing = 0, [0]
        for part in bucket:
            footprint, packed = self.facts.footprints[part.parameter], part.parameter in self.packed
            for_packing = (part.elements + 2 * packing.BLOCK) * _PACKING_BYTES * packed
            passing.append(max(part.share(footprint.temporary), for_packing))
            held += part.elements * _UPCAST_BYTES * (part.parameter in self.downcast)
            if part.rows is not None or part.parameter in self.offloaded_state or packed:
                held += part.share(footprint.movable)  # The first step makes state here and then copies it.
        if not self.facts.separable:
            members = {part.parameter for part in bucket}
            return held + _peak_of_one_call([size for p, size in self.facts.footprints.items() if p in members])
        if self.facts.batched:
            return held + sum(passing)
        # In a loop over parameters, one temporary of the last outlives the start of the next.
        return held + max(now + before // 2 for before, now in itertools.pairwise(passing))


def _peak_of_one_call(footprints: list[Footprint]) -> int:
    """The most that the temporaries take while these parameters are stepped in this order."""
    most = last = earlier = 0
    for each in footprints:
        most = max(most, each.temporary - each.until_end + max(last, earlier))
        last, earlier = each.until_next, max(earlier, each.beyond_next)
    return sum(each.until_end for each in footprints) + most
