"""Carries the axes along which an operator's arguments can be tiled over to its result."""

import functools
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from lean_trainer._step.lazy.axes import Axis, Shape, Span, axis_over, span_of
from lean_trainer._step.lazy.graph import Cut, Edge, Operation, Value
from lean_trainer._step.lazy.rules import PERMUTATIONS, RESHAPES, SELECTIONS, Dims


class _Way(NamedTuple):
    axis: Axis
    edges: tuple[Edge | None, ...]
    selects: bool = False


def cut(operation: Operation, results: Sequence[Value], tile_bytes: float) -> list[Value]:
    """Gives the results their cuts. Returns the lazy arguments that those need as real tensors."""
    options = [list(_options(operation, result, tile_bytes)) for result in results]
    if not options[0]:
        return []
    # The least that any cut needs, and whatever is small, such as position embeddings beside those of the tokens.
    needs = [needed for _, _, needed in options[0]]
    largest = max(value.nbytes for value in operation.inputs if value.cuts)
    whole = min(needs, key=lambda needed: sum(value.nbytes for value in needed))
    whole = whole + [value for needed in needs for value in needed if 2 * value.nbytes <= largest]
    for result, found in zip(results, options, strict=True):
        for axis, option, needed in sorted(found, key=lambda each: -each[1].chain_bytes):
            if all(value in whole for value in needed):
                result.cuts[axis] = option
        # A single row is no axis to go on along, and is computed at once.
        result.cuts = {axis: option for axis, option in result.cuts.items() if axis.length > 1} or result.cuts
    return list(dict.fromkeys(whole))


def _options(operation: Operation, result: Value, tile_bytes: float) -> Iterator[tuple[Axis, Cut, list[Value]]]:
    for axis, edges, selects in dict.fromkeys(_ways(operation, result.shape)):
        if axis.length > 1 and not result.numel:
            continue
        before, needed = [], []
        for value, edge in zip(operation.inputs, edges, strict=True):
            # An entry that is read twice must not get two draws.
            if edge and edge.axis in value.cuts and not (edge.positions and value.random):
                before.append(value.cuts[edge.axis])
            elif value.cuts:
                needed.append(value)
        own = 0 if operation.is_view else result.nbytes / max(1, axis.length)
        if before and (chain := own + max(each.chain_bytes for each in before)) <= tile_bytes:
            widest, rows = max(own, *(each.widest_bytes for each in before)), min(each.most_rows for each in before)
            yield axis, Cut(edges, chain, widest, rows, selects), needed


def reshapes(operation: Operation, shape: Shape) -> bool:
    """Whether it leaves every entry as it is, in the same order."""
    if operation.name == "slice":
        return shape == operation.inputs[0].shape
    return operation.name in RESHAPES and "dtype" not in operation.named


def _ways(operation: Operation, shape: Shape) -> Iterator[_Way]:
    if reshapes(operation, shape):
        yield from (_Way(axis, (Edge(axis),)) for axis in operation.inputs[0].cuts if span_of(shape, axis))
        return
    if (dims := operation.dims(shape)) is None:
        return
    for value, own in zip(operation.inputs, dims, strict=True):
        for axis in value.cuts:
            span = span_of(value.shape, axis)
            way = span and _carried(operation, dims, shape, axis, span, [own[d] for d in span.dims(value.shape)])
            if span and not way and operation.name in SELECTIONS and value is operation.inputs[0]:
                way = _selected(operation, own, shape, axis, span)
            if way:
                yield way


def _carried(
    operation: Operation, dims: list[Dims], shape: Shape, axis: Axis, span: Span, targets: Dims
) -> _Way | None:
    """For an axis of one argument whose dimensions run along the result's `targets`."""
    over = [dim for dim in targets if dim is not None]
    if len(over) < len(targets) or (whole := axis_over(shape, over)) is None:
        return None
    edges: list[Edge | None] = []
    for value, own in zip(operation.inputs, dims, strict=True):
        shared = [dim for dim in over if dim in own and value.shape[own.index(dim)] != 1]
        if not shared:
            edges.append(None)
            continue
        found = axis_over(value.shape, [own.index(dim) for dim in shared])
        if found is None or over[-1] not in own or any(value.shape[own.index(d)] != shape[d] for d in shared):
            return None
        if shared == over:
            edges.append(Edge(Axis(found.before * span.outer, axis.length)))
        else:
            sizes = [shape[dim] if dim in shared else 1 for dim in over], [shape[dim] for dim in over]
            tile = (-1 if to == over[-1] else 1 if to in over else n for n, to in zip(value.shape, own, strict=True))
            edges.append(Edge(found, functools.partial(_broadcast, *sizes, value.device), tuple(tile)))
    return _Way(Axis(whole.before * span.outer, axis.length), tuple(edges))


def _broadcast(own: list[int], sizes: list[int], device: torch.device) -> Tensor:
    return torch.arange(prod(own), device=device).view(own).expand(sizes).flatten()


def _selected(operation: Operation, dims: Dims, shape: Shape, axis: Axis, span: Span) -> _Way | None:
    """For an operator that picks or reorders entries of the axis, and leaves the other dimensions alone."""
    value, inside = operation.inputs[0], range(span.first, span.last + 1)
    others = [(dim, to) for dim, to in enumerate(dims) if dim not in inside]
    if operation.name in PERMUTATIONS:
        untouched = all(dim == to for dim, to in others)
    else:
        untouched = all(to is not None for _, to in others)
    if not untouched or prod(value.shape[dim] for dim in inside) != axis.length:
        return None
    picked = Axis(axis.before, prod(shape) * axis.length // value.numel)
    sizes = [size if dim in inside else 1 for dim, size in enumerate(value.shape)]
    edge = Edge(axis, functools.partial(_picked, operation, sizes))
    return _Way(picked, (edge, *[None] * len(operation.inputs[1:])), selects=True)


def _picked(operation: Operation, sizes: list[int]) -> Tensor:
    value, *indices = operation.inputs
    numbers = torch.arange(prod(sizes), device=value.device).view(sizes)
    picked: Tensor = operation(numbers, *(index.real for index in indices))
    return picked.flatten()
