"""Records the operators that one torch function runs on proxies of its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.tensors import HOST
from lean_trainer._step.lazy import cuts, rules
from lean_trainer._step.lazy.graph import Handle, Operation, Scope, Value

STALE = "a tensor is read after a write to another view of it"
DRAWS = "it draws random numbers"
_MOST_CACHED = 20_000
_UNRECORDABLE = {
    torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.inplace_view,
}  # fmt: skip
#: One reads strides, and torch picks the other because proxies need no gradient.
_FOR_REAL_TENSORS = ("as_strided", "_embedding_bag_forward_only")
#: By an operation's signature: the shape, strides and dtype of each result.
_outlines: dict[Any, list[tuple[Any, ...]]] = {}


class Unrecordable(Exception):
    """The function must be called on real tensors."""


@dataclass
class Recorded:
    operation: Operation
    results: list[Value]
    #: Its lazy arguments that must become real.
    needs: list[Value]


@dataclass
class Recording:
    scope: Scope
    #: May return an operator's result by way of others, or else None.
    rewrite: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    entries: list[Recorded] = field(default_factory=list)
    #: The handles that have been written to, each with its value from before and the handles that went stale.
    written: list[tuple[Handle, Value, list[Handle]]] = field(default_factory=list)

    def undo(self) -> None:
        for handle, value, others in reversed(self.written):
            handle.rebind(value)
            for other in others:
                other.stale = False

    def proxy(self, handle: Handle) -> "Proxy":
        value = handle.value
        proxy: Proxy = _torch.wrapper(Proxy, value.shape, value.stride, value.dtype, value.device)
        proxy.handle, proxy.recording = handle, self
        return proxy

    def record(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        operation = Operation(op, list(map(_value_of, args)), {key: _value_of(leaf) for key, leaf in kwargs.items()})
        if operation.in_place:
            _check_write(operation, args[0], careful=self.scope.careful)
        device = kwargs.get("device") or next((v.device for v in operation.inputs if v.device != HOST), HOST)
        results = [Value(shape, stride, dtype, device) for shape, stride, dtype in _outline_of(operation)]
        lazy = [value for value in operation.inputs if value.cuts]
        if lazy and operation.draws and self.scope.draws is None:
            raise self.scope.refusal(DRAWS)
        tileable = lazy and device == lazy[0].device and (self.scope.draws or not operation.draws)
        needs = cuts.cut(operation, results, self.scope.tile_bytes) if tileable else []
        if (operation.in_place or operation.draws) and not results[0].cuts:
            raise Unrecordable
        for index, result in enumerate(results):
            self._describe(result, operation, index, [value for value in lazy if value not in needs])
        self.entries.append(Recorded(operation, results, needs))
        if operation.in_place:
            handle = args[0].handle
            others = [other for other in handle.value.aliases.handles if other is not handle and not other.stale]
            self.written.append((handle, handle.value, others))
            handle.rebind(results[0])
            for other in others:
                other.stale = True
            return args[0]
        proxies = tuple(self.proxy(Handle(result)) for result in results)
        return proxies[0] if len(proxies) == 1 else proxies

    def _describe(self, result: Value, operation: Operation, index: int, chained: list[Value]) -> None:
        differentiable = operation.grad and operation.name not in rules.CONSTANTS
        differentiable &= result.dtype.is_floating_point or result.dtype.is_complex
        result.requires_grad = differentiable and any(value.requires_grad for value in operation.inputs)
        result.operation, result.index, result.scope = operation, index, self.scope
        result.seeds = frozenset().union(*(value.seeds for value in chained))
        result.random = operation.draws or any(value.random for value in chained)
        if operation.is_view:
            result.aliases = operation.inputs[0].aliases


class Proxy(Tensor):
    """It needs no gradient, so autograd builds no graph for it."""

    handle: Handle
    recording: Recording
    #: For a mask: the indices of its true entries.
    picks: tuple[Tensor, ...] | None = None

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        recording = next(leaf for leaf in tensors_in((args, kwargs)) if isinstance(leaf, Proxy)).recording
        if (rewritten := recording.rewrite(op, args, kwargs)) is not None:
            return rewritten
        writes = [at for at, (_, written) in enumerate(_torch.op_parameters(op)) if written]
        expected = [0] if _torch.op_name(op).endswith("_") else []
        if op.namespace != "aten" or writes != expected or not _UNRECORDABLE.isdisjoint(op.tags):
            raise Unrecordable
        if _torch.op_name(op) in _FOR_REAL_TENSORS or not _torch.op_returns_tensors(op):
            raise Unrecordable
        return recording.record(op, *args, **kwargs)


def _value_of(leaf: Any) -> Any:
    if isinstance(leaf, Proxy) and leaf.handle.stale:
        raise Unrecordable
    if isinstance(leaf, Tensor):
        return leaf.handle.value if isinstance(leaf, Proxy) else Value.of(leaf)
    return list(map(_value_of, leaf)) if isinstance(leaf, list | torch.Size) else leaf


def _check_write(operation: Operation, target: Any, *, careful: bool) -> None:
    """A write is recorded as a new value, which is right only where nothing else reads that memory afterwards."""
    value = operation.inputs[0]
    alone = isinstance(target, Proxy) and not (value.aliases.real or (careful and len(value.aliases.handles) > 1))
    needs_grad = operation.grad and any(each.requires_grad for each in operation.inputs)
    if not (alone and value.cuts) or value.requires_grad != needs_grad:
        raise Unrecordable
    while value.operation and value.base:  # A write to a detached view would also change the tensor that has a graph.
        if value.requires_grad != value.base.requires_grad or value.operation.name == "expand":
            raise Unrecordable
        value = value.base


def _outline_of(operation: Operation) -> list[tuple[Any, ...]]:
    if (key := operation.signature()) not in _outlines:
        if len(_outlines) > _MOST_CACHED:
            _outlines.clear()
        inputs = [value.on_meta() for value in operation.inputs]
        if operation.name == "attention":  # The fused kernels keep the queries' layout.
            found = operation(*inputs)
            found = torch.empty_like(inputs[0]) if found.shape == inputs[0].shape else found
        else:
            args, kwargs = operation.arguments(inputs)
            found = operation.op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        results = [found] if isinstance(found, Tensor) else found
        _outlines[key] = [(tuple(result.shape), result.stride(), result.dtype) for result in results]
    return _outlines[key]
