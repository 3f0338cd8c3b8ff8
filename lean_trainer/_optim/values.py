"""Reads and writes a weight's true value, wherever and in whatever format a plan keeps it, a slice at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lean_trainer._core.tensors import HOST, SIXTEEN_BITS, full_dtype, slices
from lean_trainer._optim.weights import Weights, join, split_rows


def read(weights: Weights, tensor: Tensor, rows: slice | None, device: torch.device | None = None) -> Tensor:
    """At least in fp32, and possibly a view. The default device is where the weight is."""
    weight, master = weights.stored(tensor)
    device = device or weight.device
    weight = weight[rows].to(device, non_blocking=device != HOST)
    if master is None:
        return weight.to(full_dtype(weight.dtype))
    return join(weight, master[rows].to(device, non_blocking=device != HOST))


def true_dtype(weights: Weights, tensor: Tensor) -> torch.dtype:
    """The narrowest that holds its value."""
    weight, master = weights.stored(tensor)
    return weight.dtype if master is None else torch.float32


def parts(weights: Weights, tensor: Tensor) -> Iterator[Tensor]:
    """All of its rows in order. Those of a sharded weight come from all ranks."""
    if tensor in weights.shards.shapes:
        whole = weights.shards.fetch(tensor, true_dtype(weights, tensor), HOST)
        return (whole[rows].to(full_dtype(whole.dtype)) for rows in slices(whole))
    return (read(weights, tensor, rows) for rows in slices(tensor, weights.stored(tensor)[0].device))


def checksum(tensor: Tensor) -> int:
    """Each word counts by its place, so that it shows values that have only been moved."""
    words = tensor.reshape(-1).view(torch.int16 if tensor.element_size() == 2 else torch.int32)
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for rows in slices(words, words.device):
        start, part = rows.start if rows else 0, words[rows]
        total += torch.arange(start + 1, start + 1 + part.numel(), device=words.device).mul_(part.view(-1)).sum()
    return int(total)


def write_own_rows(weights: Weights, parameter: Tensor, whole: Tensor, checksum_before: int) -> None:
    """Gives a sharded weight this rank's rows of the value that the user's code has had."""
    if checksum(whole) != checksum_before:
        weights.shards.note_write(parameter, whole)
    own = whole[weights.shards.own_rows(whole.shape)]
    stored = weights.stored(parameter)[0][: len(own)]
    if len(own) and not (
        stored.dtype is own.dtype and torch.equal(stored, own.to(stored.device))
    ):  # It keeps its bits.
        write(weights, parameter, slice(len(own)), own.to(full_dtype(own.dtype)))


def write(weights: Weights, tensor: Tensor, rows: slice | None, value: Tensor) -> None:
    weight, master = weights.stored(tensor)
    split_rows(value if master is None else value.to(weight.device, copy=True), weight, master, rows)
    may_round = master is None and isinstance(tensor, nn.Parameter) and weight.dtype in SIXTEEN_BITS
    if may_round and not torch.equal(weight[rows].to(value), value):
        weights.give_master(tensor)[rows] = value
