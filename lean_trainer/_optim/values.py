"""Reads and writes a weight's true value, wherever and in whatever format a plan keeps it, a slice at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lean_trainer._optim.masters import SIXTEEN_BITS, full_dtype, join, split
from lean_trainer._optim.weights import CONVERSION_SLICES, HOST, Weights

_FEWEST_ELEMENTS = {"cpu": 1 << 8, "cuda": 1 << 20}
_MOST_ELEMENTS = 1 << 21


def slices(tensor: Tensor, device: torch.device = HOST) -> list[slice | None]:
    """Runs of rows that are small enough to work on in the room between two steps."""
    elements = min(max(tensor.numel() // CONVERSION_SLICES, _FEWEST_ELEMENTS[device.type]), _MOST_ELEMENTS)
    return runs_of(tensor, elements)


def runs_of(tensor: Tensor, elements: int) -> list[slice | None]:
    """Runs of rows with at most that many elements, or of one row. None stands for the whole tensor."""
    if tensor.numel() <= elements:
        return [None]
    rows = max(1, elements * len(tensor) // tensor.numel())
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def _stored(weights: Weights, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    if tensor in weights.stale:
        weights.make_whole()
    weight, master = weights.away.get(tensor, tensor.data), weights.masters.get(tensor)
    usable = master is not None and master.shape == weight.shape and weight.dtype in SIXTEEN_BITS
    return weight, master if usable else None


def read(weights: Weights, tensor: Tensor, rows: slice | None, device: torch.device | None = None) -> Tensor:
    """At least in fp32, and possibly a view. The default device is where the weight is."""
    weight, master = _stored(weights, tensor)
    device = device or weight.device
    near = weight[rows].to(device, non_blocking=device != HOST)
    return (
        near.to(full_dtype(near.dtype))
        if master is None
        else join(near, master[rows].to(device, non_blocking=device != HOST))
    )


def parts(weights: Weights, tensor: Tensor) -> Iterator[Tensor]:
    return (read(weights, tensor, rows) for rows in slices(tensor, _stored(weights, tensor)[0].device))


def write(weights: Weights, tensor: Tensor, rows: slice | None, value: Tensor) -> None:
    weight, master = _stored(weights, tensor)
    if master is not None:
        bits = torch.empty_like(value, dtype=master.dtype, device=weight.device)
        split(value.to(weight.device, copy=True), weight[rows], bits)
        master[rows] = bits
        return
    weight[rows] = value
    if (
        isinstance(tensor, nn.Parameter)
        and weight.dtype in SIXTEEN_BITS
        and not torch.equal(weight[rows].to(value), value)
    ):
        weights.give_master(tensor)[rows] = value
