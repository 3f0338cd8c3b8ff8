"""Recorded operators, and the values between them."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.guards import agree, sample_of
from lean_trainer._core.memory.storages import storage_ids
from lean_trainer._core.state.reachable import Writes
from lean_trainer._step.lazy import rules
from lean_trainer._step.lazy.axes import Axis, Shape
from lean_trainer._step.setup import CompiledBlocks

_numbers = itertools.count()
#: A value that has at most this share of the bytes of the widest one before it costs little to keep whole.
_NARROW = 1 / 8
_SAMPLES = 64


@dataclass(eq=False)
class Scope:
    """The lazy tensors of one pass, or of one block's call, and how they are tiled."""

    strategy: str
    #: What a pass may write to without torch's noticing.
    written: Writes = field(default_factory=Writes)
    tile_bytes: float = inf
    #: Whether random operators are tiled too, which changes their draws. With None, meeting one is a refusal.
    draws: bool | None = False
    #: Whether two tiles stand for all, where only the memory is measured.
    sampled: bool = False
    #: Whether to check that what the tiles read stays as it is, and that the backward pass repeats their draws.
    checking: bool = False
    #: May give the sum of a cross-entropy's terms and of their weights, by a kernel of its own.
    fused_loss: Callable[[Value, Tensor, dict[str, Any]], tuple[Tensor, Tensor] | None] | None = None
    compiler: CompiledBlocks | None = None
    #: The hooks on saved tensors from its start. Others may belong to a region that is recomputed without lazy tensors.
    hooks: Any = field(default_factory=_torch.saved_tensor_hooks)
    #: Whether a write goes by way of real tensors if others share its memory. Else those must not be read again.
    careful: bool = False
    #: Whether anything has run in tiles.
    has_tiled: bool = False
    #: For each seed, the most elements that have been computed whole from it.
    largest: dict[str, int] = field(default_factory=dict)
    #: The seeds whose values have gone into a custom autograd function, which knows only the lazy tensor's graph.
    escaped: set[str] = field(default_factory=set)
    handles: weakref.WeakSet[Handle] = field(default_factory=weakref.WeakSet)
    #: The memory of views that have been computed as copies.
    copied: list[Aliases] = field(default_factory=list)

    def held(self) -> list[Value]:
        """What the user's code has a lazy tensor of, and is not computed, in the order of the pass."""
        pending = {handle.value: handle.value.operation for handle in self.handles if not handle.stale}
        numbers = {value: (operation.number, value.index) for value, operation in pending.items() if operation}
        return sorted(numbers, key=numbers.__getitem__)

    def may_change(self, tensor: Tensor) -> bool:
        return tensor in self.written or not self._written_storages.isdisjoint(storage_ids(tensor))

    @functools.cached_property
    def _written_storages(self) -> set[int]:
        return storage_ids(list(self.written.values.values()))

    def refusal(self, reason: str, seeds: Iterable[str] = ()) -> Unsuitable:
        return Unsuitable(self.strategy, reason, modules=tuple(sorted(seeds)))


@dataclass(eq=False)
class Aliases:
    """The values that would share one tensor's memory."""

    #: Whether a real tensor has that memory, so that a write cannot be just recorded.
    real: bool = False
    handles: weakref.WeakSet[Handle] = field(default_factory=weakref.WeakSet)
    #: The versions of those that have been computed apart from each other.
    versions: list[Version] = field(default_factory=list)


class Version:
    """Notices a write to a tensor, and does not keep its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._counter = _torch.version_counter(tensor)
        self._seen = _torch.version(self._counter)

    def changed(self) -> bool:
        return _torch.version(self._counter) != self._seen


class Handle:
    """What one tensor of the user's code stands for. An operator that works in place gives it another value."""

    def __init__(self, value: Value) -> None:
        self.value = value
        #: Whether its memory has been written to through another handle, which its value does not show.
        self.stale = False
        value.aliases.handles.add(self)
        if value.scope:
            value.scope.handles.add(self)

    def rebind(self, value: Value) -> None:
        self.value.aliases.handles.discard(self)
        self.value = value
        value.aliases.handles.add(self)


class Edge(NamedTuple):
    """The tile of an argument that a tile of the result needs."""

    axis: Axis
    #: For each entry along the result's axis, the one along the argument's. None if they are the same.
    positions: Callable[[], Tensor] | None = None
    #: The shape to give the tile, with -1 for its rows, where it is broadcast over a part of the result's axis.
    shape: Shape | None = None


class Cut(NamedTuple):
    """A way to compute a value a tile at a time."""

    #: For each tensor argument. None is one that each tile needs whole.
    edges: tuple[Edge | None, ...]
    #: The bytes for one entry of the axis: along the longest chain that leads here, and in its widest value.
    chain_bytes: float
    widest_bytes: float
    most_rows: int
    #: Whether the operator only picks rows, and its edge does that for it.
    selects: bool = False


class Value:
    """A tensor, or how to compute one."""

    def __init__(self, shape: Shape, stride: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.stride, self.dtype, self.device = shape, stride, dtype, device
        self.numel = prod(shape)
        self.nbytes = self.numel * dtype.itemsize
        self.requires_grad = False
        self.tensor: Tensor | None = None
        self._marks: object = None
        self._contents: list[Tensor] = []
        #: While it is not computed: its operation, which of that one's results it is, and the ways to tile it.
        self.operation: Operation | None = None
        self.index = 0
        self.cuts: dict[Axis, Cut] = {}
        self.scope: Scope | None = None
        self.aliases = Aliases()
        #: The names of the seeds that it comes from, and whether a random operator lies in between.
        self.seeds: frozenset[str] = frozenset()
        self.random = False
        #: Whether gradients have been routed past it, as a part of a chain.
        self.bypassed = False
        #: What stands for it, on the meta device, for a mode that follows the batch's rows.
        self.shadow: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Value:
        value = cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
        value.resolve(tensor)
        return value

    def resolve(self, tensor: Tensor) -> None:
        self.tensor, self._marks, self.requires_grad = tensor, _marks_of(tensor), tensor.requires_grad
        self.operation, self.cuts, self.aliases.real = None, {}, True
        self.random = False

    def has_changed(self) -> bool:
        """Whether its real tensor has been written to, given other data or frozen since it was recorded."""
        if self.tensor is None:
            return False
        rewritten = self._contents and not agree(self._contents, contents_of(self.tensor))
        return bool(rewritten) or _marks_of(self.tensor) != self._marks

    def note_contents(self) -> None:
        """A write through `.data` or NumPy, or to an inference tensor, shows only in them."""
        self._contents = contents_of(self.real)

    @property
    def real(self) -> Tensor:
        assert self.tensor is not None
        return self.tensor

    @property
    def base(self) -> Value | None:
        """What it is a view of, while it is not computed."""
        return self.operation.inputs[0] if self.operation and self.operation.is_view else None

    def is_narrow(self) -> bool:
        return any(self.nbytes <= _NARROW * cut.widest_bytes * axis.length for axis, cut in self.cuts.items())

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


class Operation:
    """One call of an aten operator or of one of the `primitives`, with values in the place of its tensors."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.name, self.in_place, self.is_view = _traits(op)
        self.inputs = [leaf for leaf in _leaves((*args, *kwargs.values())) if type(leaf) is Value]
        self.number, self.grad = next(_numbers), torch.is_grad_enabled()
        self.hooks = _torch.saved_tensor_hooks()
        #: If it draws random numbers: its seed, and its tiles once it has run, since other tiles would draw others.
        self.seed: int | None = None
        self.layout: tuple[Axis, int] | None = None

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        defaults = _defaults(self.op)
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @property
    def draws(self) -> bool:
        return self.name == "dropout" or (self.name == "attention" and self.kwargs["dropout_p"] > 0)

    def dims(self, shape: Shape) -> list[rules.Dims] | None:
        """By the operator's rule, for a result of that shape."""
        call = rules.Call(self.named, [value.shape for value in self.inputs], len(shape))
        return rules.dims_of(self.op, self.name, call)

    def arguments(self, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        supply = iter(tensors)
        return [_filled(leaf, supply) for leaf in self.args], {k: _filled(v, supply) for k, v in self.kwargs.items()}

    def __call__(self, *tensors: Tensor) -> Any:
        args, kwargs = self.arguments(tensors)
        if self.in_place:
            args[0] = args[0].clone()
        if self.name in ("view", "_unsafe_view", "_reshape_alias") and not isinstance(args[1], torch.dtype):
            return args[0].reshape(args[1])  # A kernel's strides may differ from those on the meta device.
        if self.name == "native_group_norm":
            args[0], args[3] = args[0].contiguous(), len(args[0])
        if args and getattr(args[0], "is_meta", False) and "device" in kwargs:
            kwargs["device"] = args[0].device
        return self.op(*args, **kwargs)

    def without_values(self) -> Operation:
        """A copy that can be called, and keeps no tensor alive."""
        bare, blank = copy.copy(self), Value((), (), torch.bool, self.inputs[0].device)
        bare.args, bare.kwargs = self.arguments(itertools.repeat(blank))
        bare.inputs, bare.hooks, bare.named = [], None, {}
        return bare

    def signature(self) -> Any:
        """Calls that agree in this have results of the same shapes and dtypes."""
        return self.op, tuple(map(_outline, self.args)), tuple((k, _outline(v)) for k, v in self.kwargs.items())


@functools.cache
def _traits(op: Any) -> tuple[str, bool, bool]:
    """Its name without a final underscore, whether it works in place, and whether it returns a view."""
    if inspect.isfunction(op):
        return op.__name__, False, op.__name__ == "seed"
    name = _torch.op_name(op)
    in_place = name.endswith("_") and not name.endswith("__")
    return name[:-1] if in_place else name, in_place, op.is_view


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return dict.fromkeys(inspect.signature(op).parameters) if inspect.isfunction(op) else _torch.op_defaults(op)


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if type(value) is list else [value]


def _filled(leaf: Any, supply: Iterator[Any]) -> Any:
    if type(leaf) is list:
        return [_filled(item, supply) for item in leaf]
    return next(supply) if type(leaf) is Value else leaf


def _outline(leaf: Any) -> Any:
    if type(leaf) is Value:
        return leaf.shape, leaf.stride, leaf.dtype
    return tuple(map(_outline, leaf)) if type(leaf) is list else (type(leaf), leaf)


def contents_of(tensor: Tensor) -> list[Tensor]:
    """A few of its entries, and its norm."""
    with _torch.unobserved(), _torch.without_function_modes():
        plain = tensor.detach()
        return [*sample_of(plain, _SAMPLES), *([plain.norm()] if plain.is_floating_point() else [])]


def _marks_of(tensor: Tensor) -> object:
    return _torch.version(tensor), tensor.requires_grad, storage_ids(tensor)


def upstream(values: Iterable[Value]) -> list[Value]:
    """These and all that they are computed from, down to real tensors. Each comes after its own inputs."""
    found, pending = dict.fromkeys(values), list(values)
    while pending:
        operation = pending.pop().operation
        new = [value for value in (operation.inputs if operation else ()) if value not in found]
        found |= dict.fromkeys(new)
        pending += new
    return sorted(found, key=lambda value: value.operation.number if value.operation else -1)
