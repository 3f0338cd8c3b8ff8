"""How an update is cut into buckets, what stays on the device, and what that costs in bytes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lean_trainer._optim.probe import OptimizerFacts
from lean_trainer._optim.weights import SIXTEEN_BITS, master_dtype

#: Buckets on their way to and from the host at one time. Fewer leave the link idle between bursts.
STAGING_SLOTS = 4
#: Smaller state is not worth a copy of its own.
_SMALLEST_STREAMED = 1 << 16
#: An update's grain is 0 for one call of the optimizer, 1 for buckets, and 2 for small buckets.
GRAINS = (0, 1, 2)
_BUCKETS = {1: 32, 2: 256}
_FEWEST_ELEMENTS = {"cpu": 1 << 8, "cuda": 1 << 20}
_MOST_ELEMENTS = 1 << 24
#: An fp32 weight, an fp32 gradient and a mask.
_WIDENED_BYTES = 9
ALIGNMENT = 512


@dataclass(frozen=True, eq=False)
class Part:
    """A parameter, or some rows of one that is too large for a bucket."""

    parameter: Tensor
    rows: slice | None
    elements: int
    last: bool

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]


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
        offloaded: float,
    ) -> None:
        self.facts = facts
        self.parameters = parameters
        self.narrow = {p for p in parameters if dtypes[p] in SIXTEEN_BITS}
        masters = {p: p.numel() * master_dtype(dtypes[p]).itemsize * (p in self.narrow) for p in parameters}
        self._movable = {p: facts.footprints[p].movable + masters[p] for p in parameters}
        self.offloaded = self._first_arrivals(offloaded if device.type == "cuda" else 0)
        self.streamed_bytes = sum(self._movable[p] for p in self.offloaded)
        self.resident_bytes = sum(facts.footprints[p].state + masters[p] for p in parameters) - self.streamed_bytes

        elements = sum(parameter.numel() for parameter in parameters)
        if grain:
            elements = min(elements // _BUCKETS[1], _MOST_ELEMENTS) * _BUCKETS[1] // _BUCKETS[grain]
        self.buckets = self._cut(max(elements, _FEWEST_ELEMENTS[device.type]))
        self.temporary_bytes = [self._temporaries(bucket) for bucket in self.buckets]
        self.slot_bytes = max((self._staged(bucket) for bucket in self.buckets), default=0)

    def _first_arrivals(self, fraction: float) -> set[Tensor]:
        """State that is needed early can travel behind the rest of the backward pass."""
        candidates = [p for p in self.parameters if self._movable[p] >= _SMALLEST_STREAMED]
        remaining = fraction * sum(self._movable[p] for p in candidates)
        chosen = set()
        for parameter in candidates:
            if remaining <= 0:
                break
            chosen.add(parameter)
            remaining -= self._movable[parameter]
        return chosen

    def _cut(self, limit: int) -> list[list[Part]]:
        buckets: list[list[Part]] = []
        room = 0
        for parameter in self.parameters:
            for part in self._parts(parameter, limit):
                if part.elements > room or not buckets:
                    buckets.append([])
                    room = limit
                buckets[-1].append(part)
                room -= part.elements
        return buckets

    def _parts(self, parameter: Tensor, limit: int) -> list[Part]:
        total = parameter.numel()
        divisible = self.facts.elementwise and parameter not in self.facts.sparse
        if total <= limit or not divisible or parameter.stride(0) * len(parameter) != total:
            return [Part(parameter, None, total, True)]
        length, width = len(parameter), total // len(parameter)
        rows = max(1, limit // width)
        return [
            Part(
                parameter,
                slice(start, start + rows),
                min(rows, length - start) * width,
                start + rows >= length,
            )
            for start in range(0, length, rows)
        ]

    def _temporaries(self, bucket: list[Part]) -> int:
        held = 0
        passing = [0]
        for part in bucket:
            footprint = self.facts.footprints[part.parameter]
            passing.append(_share(part, footprint.temporary))
            held += part.elements * _WIDENED_BYTES * (part.parameter in self.narrow)
            if part.rows is not None or part.parameter in self.offloaded:
                held += _share(part, footprint.movable)  # The first step makes state here and copies it home.
        if self.facts.batched:
            return held + sum(passing)
        # In a loop over parameters, one temporary of the last outlives the start of the next.
        return held + max(now + before // 2 for before, now in itertools.pairwise(passing))

    def _staged(self, bucket: list[Part]) -> int:
        streamed = [part for part in bucket if part.parameter in self.offloaded]
        return sum(_share(part, self._movable[part.parameter]) + 16 * ALIGNMENT for part in streamed)


def _share(part: Part, size: int) -> int:
    return -(-size * part.elements // max(1, part.parameter.numel()))
