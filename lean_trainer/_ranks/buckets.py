"""Runs of parameters' rows that travel between ranks as one flat tensor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.values import runs_of

#: One is filled or emptied while the other travels.
BUFFERS = 2
#: A bucket has this share of the elements, within limits that depend on what a message costs.
_SHARE, _MOST_ELEMENTS = 1 / 64, 1 << 23
_FEWEST_ELEMENTS = {"cpu": 1 << 9, "cuda": 1 << 20}


@dataclass
class Bucket:
    owner: int
    dtype: torch.dtype
    parts: list[tuple[Tensor, slice | None]] = field(default_factory=list)
    elements: int = 0

    def flat(self, memory: Tensor) -> Tensor:
        return memory[: self.elements * self.dtype.itemsize].view(self.dtype)

    def places(self, memory: Tensor) -> Iterator[tuple[Tensor, slice | None, Tensor]]:
        flat, start = self.flat(memory), 0
        for parameter, rows in self.parts:
            like = parameter.data[rows]
            yield parameter, rows, flat[start : start + like.numel()].view(like.shape)
            start += like.numel()


def buckets_of(parameters: Sequence[Tensor], owners: Mapping[Tensor, int] | None, device: torch.device) -> list[Bucket]:
    """In the order in which they fill, for `parameters` in the order of their gradients."""
    total = sum(parameter.numel() for parameter in parameters)
    limit = min(max(int(total * _SHARE), _FEWEST_ELEMENTS[device.type]), _MOST_ELEMENTS)
    filling: dict[object, Bucket] = {}
    last_use: dict[int, Bucket] = {}
    for parameter in (parameter for parameter in parameters if parameter.numel()):
        key = owners[parameter] if owners else 0, full_dtype(parameter.dtype)
        for rows in runs_of(parameter, limit):
            elements = parameter.data[rows].numel()
            if key not in filling or filling[key].elements + elements > limit:
                filling[key] = Bucket(*key)
            bucket = filling[key]
            bucket.parts.append((parameter, rows))
            bucket.elements += elements
            last_use.pop(id(bucket), None)
            last_use[id(bucket)] = bucket
        if parameter.numel() > limit:  # Or its whole gradient would be held until the next one of that owner has come.
            del filling[key]
    return list(last_use.values())


def buffer_bytes(buckets: Sequence[Bucket]) -> int:
    return max((bucket.elements * bucket.dtype.itemsize for bucket in buckets), default=0)
