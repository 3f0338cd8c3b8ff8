"""Records a real forward and backward pass without needing the memory that it would take.

A tensor that autograd saves is dropped and noted, and the backward pass gets zeros of its shape. The
gradients are worthless, but every allocation and every operator is the real one, on any model, whatever
it does with `.item()` or with branches on data.
"""

import inspect
import math
import traceback
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from lean_trainer._core import _torch, trees
from lean_trainer._core.errors import DoubleBackward
from lean_trainer._core.guards import fetching_weights, is_repeatable_attention, repetition
from lean_trainer._core.memory.storages import Deferred, new_storages, storage_ids, storages_of, tensors_in
from lean_trainer._core.patching import Switch, can_patch, patched
from lean_trainer._core.state.holders import origin_of
from lean_trainer._core.tensors import SIXTEEN_BITS
from lean_trainer._optim.gradients import on_gradient
from lean_trainer._planner.costs.heavy_ops import HeavyOps
from lean_trainer._planner.costs.overwrites import Overwrites
from lean_trainer._planner.costs.trace import Allocation, Call, Line, Op, Save, SavedWeight, Source, Trace

Named = Mapping[str, Tensor]
_CONVERT, _CLONE = torch.ops.aten._to_copy.default, torch.ops.aten.clone.default
_GROUPED = "_grouped_mm"
_READING = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class _Handle:
    def __init__(self, tracer: "Tracer", save: Save | None, tensor: Tensor, keep: bool) -> None:
        self.tracer, self.save = tracer, save
        self.weight: SavedWeight | None = None
        self.tensor = tensor.detach() if keep else None
        self.layout = None if keep else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def __del__(self) -> None:
        for record in (self.save, self.weight):
            if record is not None:
                record.released = self.tracer.now


class Tracer(_torch.DispatchMode):
    """`keep` gives backward the real saved values, which a pass that differentiates itself computes with."""

    _dry: bool
    _heavy_ops: HeavyOps

    def __init__(
        self, model: nn.Module, device: torch.device, weights: list[Tensor], batch: Named, rows: int, keep: bool
    ) -> None:
        super().__init__()
        self.trace = Trace(Call("", model, 0, []))
        #: While it is on, operators are the tracer's own and go unrecorded.
        self.hidden = Switch()
        self._model, self._device, self._weights, self._rows, self._keep = model, device, weights, rows, keep
        self._weight_shapes = set(map(_outline, weights))
        self._from_batch = storage_ids(list(batch.values()))
        self._given = {key: name for name, tensor in batch.items() for key in storage_ids(tensor)}
        self._live: dict[int, tuple[int, Any]] = {}
        self._copied: dict[int, Source] = {}
        self._overwrites = Overwrites()
        self._stack = [self.trace.root]
        self._tiled: Container[nn.Module] = ()

    @property
    def now(self) -> int:
        return len(self.trace.ops)

    def record(self, forward: Callable[[], Tensor], tiled: Container[nn.Module], *, hooks: bool, dry: bool) -> Trace:
        """If it is `dry`, the forward pass's values are worthless too."""
        self.trace.hooked, self._tiled = hooks, tiled
        self._dry, self._heavy_ops = dry, HeavyOps(flops_of, dry=dry)
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                if can_patch(module):
                    stack.enter_context(patched(module, self._call, name))
            stack.enter_context(on_gradient(self._weights, self._arrive))
            stack.enter_context(self)
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack) if hooks else nullcontext():
                loss = forward()
            self.trace.root.end = self.trace.backward_start = self._tick()
            loss.backward()
            del loss
        self._tick()
        self._live.clear()
        self.trace.overwritten = self._overwrites.needed()
        for allocation in self.trace.allocations:
            if allocation.kept:
                allocation.freed = min(allocation.freed, allocation.last_read + 1)
        return self.trace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.now < self.trace.backward_start and not self.hidden.on:
            self._overwrites.before(op, args, kwargs, self.now)
        is_worthless = not self._keep and (self._dry or self.now > self.trace.backward_start)
        result, workspace = (
            self._heavy_ops.run(op, args, kwargs) if is_worthless and _is_heavy(op) else (op(*args, **kwargs), 0)
        )
        if self.hidden.on:
            return result
        if fetching_weights.on:
            for _, storage in new_storages(op, (args, kwargs), result):
                self._allocate(storage, Allocation(0, False, self.now, source=Source("weight")))
            return result
        work = Op(launches=repetition.times)
        if op.is_view and op is not torch.ops.aten.lift_fresh.default:
            self.trace.ops.append(work)
            return result
        inputs = list(tensors_in((args, kwargs)))
        work.kind, work.heavy, work.cast = kind_of(op, inputs), _is_heavy(op), _torch.op_name(op) == "_to_copy"
        work.waits = _waits_for(self._device, op, inputs, args, kwargs, result)
        read = storage_ids(inputs)
        from_batch, known = not self._from_batch.isdisjoint(read), [self._live[k][0] for k in read if k in self._live]
        for tensor, storage in new_storages(op, inputs, result):
            if storage.device == self._device:
                made = Allocation(storage.nbytes(), self._scales(tensor, from_batch), self.now, dtype=tensor.dtype)
                whole = not tensor.is_nested and tensor.numel() * tensor.element_size() == made.size
                made.shape = tuple(tensor.shape) if whole else (made.size // tensor.element_size(),)
                made.lines = _calling_lines() if self.now < self.trace.backward_start else ()
                made.made_from = None if work.heavy or _is_drawn(op, tensor) else tuple(known)
                self._allocate(storage, made)
                if op is _CONVERT or op is _CLONE:
                    self._note_copy(inputs[0], tensor)
        if workspace:
            made = Allocation(workspace, True, self.now, self.now + 1, shape=(workspace,), dtype=torch.uint8)
            self.trace.allocations.append(made)
        if from_batch:
            self._from_batch |= storage_ids(result)
        for tensor in (*inputs, *tensors_in(result)):
            self._touch(tensor, work)
        if work.heavy:
            work.attention = torch.is_grad_enabled() and is_repeatable_attention(op, args, kwargs)
            self.trace.cudnn_attention |= "cudnn_attention" in _torch.op_name(op)
            work.flops, work.dtype = repetition.times * flops_of(op, args, kwargs, result), inputs[0].dtype
        self.trace.ops.append(work)
        return result

    def _scales(self, tensor: Tensor, from_batch: bool) -> bool:
        if tensor.is_nested:  # It has no shape to compare with a weight's.
            return True
        activation = from_batch and self.now < self.trace.backward_start
        if tensor.numel() <= 1 or (not activation and _outline(tensor) in self._weight_shapes):
            return False
        return from_batch or self.now > self.trace.backward_start or len(tensor) == self._rows

    def _allocate(self, storage: torch.UntypedStorage, allocation: Allocation) -> None:
        key = _torch.storage_id(storage)

        def free(_: Any) -> None:
            allocation.freed = self.now
            self._live.pop(key, None)
            self._from_batch.discard(key)
            self._overwrites.note_free(key)

        self._live[key] = (len(self.trace.allocations), weakref.ref(storage, free))
        self.trace.allocations.append(allocation)

    def _note_copy(self, original: Tensor, copy: Tensor) -> None:
        if self.now > self.trace.backward_start or not (keys := storage_ids(original)):
            return
        key, allocation = min(keys), self.trace.allocations[-1]
        downcast = copy.dtype in SIXTEEN_BITS and original.is_floating_point() and original.element_size() > 2
        if key in self._live:
            index = self._live[key][0]
            first_use = self._copied.setdefault(index, Source("activation", self._stack[-1].name, index))
            source = self.trace.allocations[index].source or first_use
        elif key in self._given:
            source = Source("input", self._given[key])
        elif not downcast:
            return
        elif key in self._weight_storages:
            source = Source("weight")
        else:
            source = Source("input", f"a tensor of shape {list(original.shape)}", key)
        if downcast or (source.kind == "input" and copy.dtype is original.dtype):
            allocation.source, allocation.downcast = source, downcast

    @cached_property
    def _weight_storages(self) -> set[int]:
        return storage_ids(self._weights)

    def _touch(self, tensor: Tensor, work: Op) -> None:
        for storage in storages_of(tensor):
            key = _torch.storage_id(storage)
            size = int(repetition.times * min(tensor.numel() * tensor.element_size(), storage.nbytes()))
            if key in self._live:
                allocation = self.trace.allocations[self._live[key][0]]
                scales = allocation.scales
                allocation.essential |= work.heavy
                if self.now < self.trace.backward_start:
                    allocation.last_read = self.now
            else:
                scales = self._scales(tensor, key in self._from_batch)
            work.scaled_bytes += size * scales
            work.fixed_bytes += size * (not scales)

    def _indices(self, value: Any) -> list[int]:
        keys = storage_ids(list(map(_torch.unwrapped, tensors_in(value))))
        return [self._live[key][0] for key in keys if key in self._live]

    def _tick(self) -> int:
        self._overwrites.settle()
        self.trace.ops.append(Op())
        return self.now - 1

    def _call(self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not name:
            output = forward(*args, **kwargs)
            self.trace.root_is_called, self.trace.root.scalar = True, _holds_scalar(output)
            return output
        if self.now > self.trace.backward_start:
            self.trace.rerun.add(name)
            return forward(*args, **kwargs)
        if self._stack[-1].tiled:
            return forward(*args, **kwargs)
        call = Call(name, module, self._tick(), self._indices((args, kwargs)), tiled=module in self._tiled)
        call.lazy, call.without_grad = _holds_lazy((args, kwargs)), not torch.is_grad_enabled()
        self._stack[-1].children.append(call)
        self._stack.append(call)
        try:
            output = forward(*args, **kwargs)
            call.lazy, call.scalar = call.lazy or _holds_lazy(output), _holds_scalar(output)
            return output
        finally:
            self._stack.pop()
            call.end = self._tick()

    def _pack(self, tensor: Tensor) -> _Handle:
        indices = self._indices(tensor)
        save = Save(indices[0], self.now) if indices else None
        # Masks, lengths and workspaces must stay valid. A pooling layer's indices may be zeros.
        is_data = tensor.is_floating_point() or (tensor.dtype is torch.int64 and tensor.ndim > 3)
        ordinary = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        keep = self._keep or save is None or not (ordinary and is_data and tensor.numel() > 1)
        if save is not None:
            self.trace.saves.append(save)
            self._overwrites.note_save(tensor, save)
            self.trace.allocations[save.allocation].kept |= keep
        with self.hidden.set():
            handle = _Handle(self, save, tensor, keep)
        if self._is_weight(tensor, save):
            handle.weight = SavedWeight(tensor.numel() * tensor.element_size())
            self.trace.saved_weights.append(handle.weight)
        return handle

    def _is_weight(self, tensor: Tensor, save: Save | None) -> bool:
        """Or the copy that has been fetched in its place."""
        if save is None:
            return not self._weight_storages.isdisjoint(storage_ids(_torch.unwrapped(tensor)))
        allocation = self.trace.allocations[save.allocation]
        return allocation.source == Source("weight") and not allocation.downcast

    def _unpack(self, handle: _Handle) -> Tensor:
        if self.now <= self.trace.backward_start and not self._keep:
            raise DoubleBackward
        if handle.save is not None:
            handle.save.unpacked = min(handle.save.unpacked, self._tick())
        if handle.weight is not None:
            handle.weight.unpacked = min(handle.weight.unpacked, self.now)
        if handle.tensor is not None:
            return handle.tensor
        assert handle.layout is not None
        shape, strides, dtype, device = handle.layout
        extent = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        with self.hidden.set():
            return torch.zeros(extent, dtype=dtype, device=device).as_strided(shape, strides)

    def _arrive(self, parameter: Tensor) -> None:
        self.trace.arrivals[parameter] = self._tick()
        if self.now < self.trace.backward_start:  # The loss has called `backward` itself, and may read this.
            return
        for index in self._indices(parameter.grad):
            self.trace.allocations[index].gradient = True
        parameter.grad = None


def _calling_lines() -> tuple[Line, ...]:
    lines: list[Line] = []
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is Tracer.record.__code__:
            break
        module = frame.f_globals.get("__name__", "")
        if (origin := origin_of(module)) == "user" or (
            origin == "library" and not (lines or module.startswith("torch."))
        ):
            lines.append((frame.f_code.co_filename, number))
            if origin == "user":
                break
    return tuple(lines)


def _holds_lazy(value: Any) -> bool:
    return any(isinstance(tensor, Deferred) for _, tensor in trees.tensors(value))


def _holds_scalar(output: Any) -> bool:
    return any(tensor.requires_grad and tensor.numel() == 1 for _, tensor in trees.tensors(output))


def _outline(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(length for length in tensor.shape if length > 1))


@cache
def _is_heavy(op: Any) -> bool:
    """Matrix products, convolutions and attention, which a compiler leaves to their libraries."""
    return _torch.op_packet(op) in flop_registry or _torch.op_name(op).startswith(("_scaled_dot_product", _GROUPED))


def _is_drawn(op: Any, result: Tensor) -> bool:
    """Dropout draws only its mask."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return is_random and (result.dtype is torch.bool or "dropout" not in _torch.op_name(op))


def _waits_for(device: torch.device, op: Any, inputs: Sequence[Tensor], args: Any, kwargs: Any, result: Any) -> bool:
    """Whether the host stops until the device has caught up: for a value, for a shape, or for a blocking copy."""
    name, places = _torch.op_name(op), {tensor.device for tensor in inputs}
    if name in ("_to_copy", "copy_"):
        places.add(result.device)
        return device in places and len(places) > 1 and not (kwargs.get("non_blocking") or any(args[2:]))
    if device not in places:
        return False
    if name == "index":
        return any(tensor.dtype is torch.bool for tensor in inputs[1:])
    return name == "lift_fresh" or any(tag in _READING for tag in op.tags)


def flops_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    name = _torch.op_name(op)
    if name.startswith("_scaled_dot_product"):  # torch's formula refuses grouped heads.
        backward = name.endswith("backward")
        query, key = args[backward], args[backward + 1]
        return (10 if backward else 4) * query.numel() * key.shape[-2]
    if name == _GROUPED:  # Each row or column meets one expert, unless both operands are batches.
        left, right = args[:2]
        return 2.0 * math.prod(left.shape[0 if right.ndim == 3 else -2 :]) * right.shape[-1]
    if name == "addmm":  # torch's formula refuses a dtype for the result.
        return 2.0 * args[1].numel() * args[2].shape[-1]
    if _is_heavy(op):
        with suppress(Exception):
            return float(flop_registry[_torch.op_packet(op)](*args, **kwargs, out_val=result))
    return 0.0


def kind_of(op: Any, inputs: Sequence[Tensor]) -> Hashable:
    """Operators of one kind come about equally close to the device's rates."""
    if not inputs:
        return op, None, False, False
    largest = max(inputs, key=Tensor.numel)
    plain = not largest.is_nested and not largest.is_sparse and largest.ndim > 1
    channels_last = plain and largest.ndim > 3 and largest.stride(1) == 1 < largest.shape[1]
    unaligned = _is_heavy(op) and any(length % 8 for t in inputs if t.ndim == 2 for length in t.shape)
    return op, largest.dtype, channels_last, unaligned
