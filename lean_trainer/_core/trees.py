"""Batches of any structure: walk, move, copy and measure them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Any, ...]


def children_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence | torch.Size):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, MutableMapping):
        rebuilt = copy.copy(value)
        for key, child in children.items():
            rebuilt[key] = child
        return rebuilt
    if isinstance(value, Mapping):
        return children
    if isinstance(value, list | tuple):
        items = list(children.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    rebuilt = copy.copy(value)
    for name, child in children.items():
        object.__setattr__(rebuilt, name, child)  # Frozen dataclasses too.
    return rebuilt


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure in new containers, with `function` applied to all that is not one."""
    children = children_of(value)
    if children is None:
        return function(value)
    return rebuild(value, {key: map_leaves(function, child) for key, child in children.items()})


def tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Every tensor in a batch, also inside objects of the user's own, with the way to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, PackedSequence):
        yield path, value.data
    elif len(path) < 6:
        children = children_of(value)
        if children is None and not callable(value):
            children = getattr(value, "__dict__", None)
        for key, child in (children or {}).items():
            yield from tensors(child, (*path, key))


def name_of(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def form_of(value: Any, path: Path = ()) -> frozenset[Any]:
    """The types in a batch, and which of its tensors are empty. What is in a list may differ from row to row."""
    children = None if path and isinstance(value, list | tuple) else children_of(value)
    if children is None:
        return frozenset({(path, type(value), isinstance(value, Tensor) and not value.numel())})
    return frozenset().union(*(form_of(child, (*path, key)) for key, child in children.items()))


def move(batch: Any, device: torch.device) -> Any:
    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        # Graph batches and the like move themselves, some of them in place.
        return copy.copy(leaf).to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move_leaf, batch)


def detached(batch: Any) -> Any:
    """For trials, whose gradients must not reach the user's tensors."""

    def detach(leaf: Any) -> Any:
        return leaf.detach().requires_grad_() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf

    return map_leaves(detach, batch) if any(tensor.requires_grad for _, tensor in tensors(batch)) else batch


def clone(batch: Any) -> Any:
    def clone_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray) or list(tensors(leaf)) else leaf

    return map_leaves(clone_leaf, batch)


@dataclass(frozen=True)
class Size:
    """The shapes in a batch. Sizes are only partly ordered: more rows may come with shorter ones."""

    shapes: Mapping[Path, tuple[int, ...]]
    elements: int
    #: What batches have in common when they differ only in size.
    kind: frozenset[Any]

    @classmethod
    def of(cls, batch: Any) -> "Size":
        found = dict(tensors(batch))
        kind = {(tuple(k for k in path if not isinstance(k, int)), t.dtype, t.ndim) for path, t in found.items()}
        shapes = {path: tuple(tensor.shape) for path, tensor in found.items()}
        return cls(shapes, sum(tensor.numel() for tensor in found.values()), frozenset(kind))

    @classmethod
    def covering(cls, sizes: Sequence["Size"]) -> "Size":
        """The smallest that each of these is within."""
        if len(sizes) == 1:
            return sizes[0]
        shapes: dict[Path, tuple[int, ...]] = {}
        for path, shape in (pair for size in sizes for pair in size.shapes.items()):
            shapes[path] = tuple(map(max, shapes.get(path, shape), shape))
        return cls(shapes, max(size.elements for size in sizes), frozenset().union(*(size.kind for size in sizes)))

    def within(self, other: "Size") -> bool:
        return all(
            path in other.shapes and all(a <= b for a, b in zip(shape, other.shapes[path], strict=False))
            for path, shape in self.shapes.items()
        )
