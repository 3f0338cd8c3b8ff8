"""The axis that a tensor is tiled along, and reading and writing one tile."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
#: The entries of an axis that make one tile: a run of them, or their indices.
Rows = slice | Tensor


class Axis(NamedTuple):
    """The middle dimension of `tensor.reshape(before, length, -1)`, so that reshaping does not change it."""

    before: int
    length: int


class Span(NamedTuple):
    """Where an axis lies in a shape: over the whole dimensions `first` to `last`, or as a factor of one."""

    first: int
    last: int
    outer: int = 1

    def dims(self, shape: Shape) -> list[int]:
        return [dim for dim in range(self.first, self.last + 1) if shape[dim] > 1]


@functools.lru_cache(maxsize=4096)
def span_of(shape: Shape, axis: Axis) -> Span | None:
    """None if the axis is neither whole dimensions nor part of one."""
    first = next((dim for dim in range(len(shape)) if prod(shape[: dim + 1]) > axis.before), None)
    if first is None or axis.before % prod(shape[:first]):
        return None
    outer = axis.before // prod(shape[:first])
    if shape[first] % (outer * axis.length) == 0:
        return Span(first, first, outer)
    ends = (last for last in range(first, len(shape)) if prod(shape[first : last + 1]) == axis.length)
    return next((Span(first, last) for last in ends if outer == 1), None)


def axis_over(shape: Shape, dims: Sequence[int]) -> Axis | None:
    """The axis of these dimensions, if they are neighbours in this order."""
    length = prod(shape[dim] for dim in dims)
    neighbours = list(dims) == sorted(dims) and prod(shape[dims[0] : dims[-1] + 1]) == length
    return Axis(prod(shape[: dims[0]]), length) if neighbours else None


@functools.lru_cache(maxsize=4096)
def tile_shape(shape: Shape, axis: Axis, rows: int) -> Shape:
    """A tile has as many dimensions as the whole. Its rows are in the last one that the axis spans."""
    if axis.length <= 1:
        return shape
    first, last, _ = _span(shape, axis)
    size = rows if first < last else shape[last] // axis.length * rows
    return (*shape[:first], *(1,) * (last - first), size, *shape[last + 1 :])


class Tiles:
    """A tensor, as tiles along an axis."""

    def __init__(self, tensor: Tensor, axis: Axis) -> None:
        self._shape, self._axis = tuple(tensor.shape), axis
        #: The view has the axis's dimensions first. These are their sizes.
        self._sizes: Shape
        if axis.length <= 1:
            self._view, self._at, self._sizes = tensor[None][: axis.length], 0, (axis.length,)
            return
        first, last, outer = _span(self._shape, axis)
        if first == last:
            tensor, first, last = tensor.unflatten(first, (outer, axis.length, -1)), first + 1, first + 1
        elif _is_one_run(tensor, first, last):
            tensor, last = tensor.flatten(first, last), first
        self._at, self._sizes = first, tuple(tensor.shape[first : last + 1])
        self._view = tensor.movedim(tuple(range(first, last + 1)), tuple(range(last + 1 - first)))

    def read(self, rows: Rows) -> Tensor:
        tile = self._view[self._key(rows)]
        return tile.movedim(0, self._at).reshape(tile_shape(self._shape, self._axis, len(tile)))

    def write(self, rows: Rows, tile: Tensor) -> None:
        self._view[self._key(rows)] = self._rows_first(rows, tile)

    def add(self, rows: Rows, tile: Tensor) -> None:
        key, values = self._key(rows), self._rows_first(rows, tile)
        if isinstance(key, slice):
            self._view[key].add_(values)
        else:
            self._view.index_put_(key, values, accumulate=True)

    def _rows_first(self, rows: Rows, tile: Tensor) -> Tensor:
        rest, count = self._view.shape[len(self._sizes) :], count_of(rows)
        return tile.reshape(*rest[: self._at], count, *rest[self._at :]).movedim(self._at, 0)

    def _key(self, rows: Rows) -> slice | tuple[Tensor, ...]:
        if len(self._sizes) == 1:
            return rows if isinstance(rows, slice) else (rows,)
        flat = torch.arange(rows.start, rows.stop, device=self._view.device) if isinstance(rows, slice) else rows
        return tuple(flat // prod(self._sizes[at + 1 :]) % size for at, size in enumerate(self._sizes))


def count_of(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def _span(shape: Shape, axis: Axis) -> Span:
    span = span_of(shape, axis)
    assert span is not None
    return span


def _is_one_run(tensor: Tensor, first: int, last: int) -> bool:
    """Whether these dimensions can be flattened without a copy."""
    dims = Span(first, last).dims(tuple(tensor.shape))
    return all(tensor.stride(a) == tensor.stride(b) * tensor.shape[b] for a, b in pairwise(dims))
