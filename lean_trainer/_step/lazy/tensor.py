"""`LazyTensor`, which the user's code gets, and the start and the end of a chain."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.guards import row_observer, works_in_place
from lean_trainer._core.memory.storages import Deferred, is_ordinary, storage_ids, tensors_in
from lean_trainer._core.tensors import HOST, full_dtype
from lean_trainer._core.trees import map_leaves
from lean_trainer._step.lazy import primitives
from lean_trainer._step.lazy.axes import Axis
from lean_trainer._step.lazy.computing import compute, run
from lean_trainer._step.lazy.graph import Cut, Edge, Handle, Operation, Scope, Value, upstream
from lean_trainer._step.lazy.program import CHANGED
from lean_trainer._step.lazy.recording import STALE, Proxy, Recorded, Recording, Unrecordable
from lean_trainer._step.lazy.rewrites import FUNCTIONS, rewrite

_METADATA = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu",
    "is_sparse", "is_nested", "is_quantized", "nbytes", "itemsize", "size", "dim", "ndimension", "numel", "nelement",
    "element_size", "is_floating_point", "is_complex", "is_contiguous", "is_inference", "get_device", "__len__",
})  # fmt: skip
#: These act on the tensor's own node in the autograd graph.
_ON_THE_GRAPH = frozenset({"grad", "backward", "register_hook", "retain_grad"})
#: These allow writes that leave no mark.
_UNWATCHED = frozenset({"data", "data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"})
#: These show the tensor's memory, or change the object itself.
_ON_THE_OBJECT = _ON_THE_GRAPH | _UNWATCHED | {
    "stride", "storage_offset", "as_strided", "__deepcopy__", "__reduce_ex__", "as_subclass", "requires_grad_",
    "detach_",
}  # fmt: skip
_TRANSPOSES = ("T", "mT", "H", "mH")
_CUSTOM_FUNCTION = "its result goes to a custom autograd function"


class LazyTensor(Deferred):
    handle: Handle

    def held(self) -> Tensor | None:
        value = self.handle.value
        return value.shadow if value.tensor is None else value.tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        subject = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if subject in _METADATA and args and _is_pending(args[0]):
            with _torch.as_plain_tensors():
                return func(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, LazyTensor) and tensor.handle.stale and (scope := tensor.handle.value.scope):
                raise scope.refusal(STALE)
        if func is Tensor.__setitem__ and (mask := _filled_part(*args)) is not None:
            args[0].masked_fill_(mask, args[2])
            return None
        if _torch.inside_custom_function():
            for value in _values_in((args, kwargs)):
                if value.requires_grad and value.scope:
                    value.scope.escaped |= value.seeds
        elif name.startswith("new_") and _is_pending(args[0]):
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        elif name not in _ON_THE_OBJECT and (name not in ("__get__", "__set__") or subject in _TRANSPOSES):
            if func in (F.cross_entropy, F.nll_loss) and (loss := _reduced_loss(func, *args, **kwargs)) is not None:
                return loss
            if (result := _recorded(func, args, kwargs)) is not None:
                return result
        return _called(func, subject, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Code outside Python has got round `__torch_function__`."""
        with torch.overrides.enable_reentrant_dispatch():
            compute(_values_in((args, kwargs)), as_views=True)
        return op(*made_real(args), **made_real(kwargs or {}))


class _Unreachable(torch.autograd.Function):
    """A lazy tensor's place in the graph. Its backward runs only if something got round `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: Value) -> Tensor:
        ctx.strategy, ctx.seeds = value.scope and value.scope.strategy, tuple(value.seeds)
        return _wrapper(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise Unsuitable(ctx.strategy, _CUSTOM_FUNCTION, modules=ctx.seeds)


_ANCHOR = torch.empty(0, device=HOST, requires_grad=True)


def _wrapper(value: Value) -> LazyTensor:
    lazy: LazyTensor = _torch.wrapper(LazyTensor, value.shape, value.stride, value.dtype, value.device)
    return lazy


def _lazy(handle: Handle) -> LazyTensor:
    with _torch.without_function_modes(), _torch.unobserved(), torch.inference_mode(False), torch.enable_grad():
        lazy = _Unreachable.apply(_ANCHOR, handle.value) if handle.value.requires_grad else _wrapper(handle.value)
    lazy.handle = handle
    return lazy


def _is_pending(tensor: Any) -> bool:
    return isinstance(tensor, LazyTensor) and tensor.handle.value.tensor is None


def _values_in(tree: Any) -> list[Value]:
    return [tensor.handle.value for tensor in tensors_in(tree) if isinstance(tensor, LazyTensor)]


def made_real(tree: Any) -> Any:
    """With the real tensor for each lazy one."""
    compute(_values_in(tree))
    return map_leaves(lambda leaf: leaf.handle.value.real if isinstance(leaf, LazyTensor) else leaf, tree)


def can_seed(tensor: Any, scope: Scope) -> bool:
    """Whether a chain may start at it. One step of generation has too few tokens to be worth that."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return False
    hooks = _torch.saved_tensor_hooks()
    checkpointed = hooks and hooks != scope.hooks and getattr(hooks[0], "__module__", "") != "torch.autograd.graph"
    decodes = not torch.is_grad_enabled() and tensor.ndim == 2 + tensor.is_floating_point() and tensor.shape[1] == 1
    return not (checkpointed or decodes or _torch.inside_custom_function() or _torch.inside_transform())


def seed(tensor: Tensor, scope: Scope, name: str, most_rows: Mapping[Axis, int]) -> Tensor:
    """The tensor as the start of a chain, which can be tiled along these axes."""
    with _torch.without_function_modes():
        source = Value.of(tensor)
    if scope.checking:
        source.note_contents()
    value = Value(source.shape, source.stride, source.dtype, source.device)
    value.operation, value.scope, value.seeds = Operation(primitives.seed, [source], {}), scope, frozenset([name])
    value.requires_grad, value.aliases = source.requires_grad, source.aliases
    value.cuts = {axis: Cut((Edge(axis),), 0, value.nbytes / axis.length, rows) for axis, rows in most_rows.items()}
    if row_observer():
        value.shadow = _shadow(source)
    return _lazy(Handle(value)) if value.cuts else tensor


@contextmanager
def recording(scope: Scope) -> Iterator[None]:
    """At the end, what is still held is computed, before the weights that it is made from can change."""
    yield
    if any(handle.stale for handle in scope.handles):
        raise scope.refusal(STALE)
    compute(scope.held())
    if any(version.changed() for aliases in scope.copied for version in aliases.versions):
        raise scope.refusal(CHANGED, scope.largest)


def refuse_escapes(scope: Scope) -> None:
    if scope.escaped:
        raise scope.refusal(_CUSTOM_FUNCTION, scope.escaped)


def _called(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the function on real tensors."""
    values = _values_in((args, kwargs))
    if name in _ON_THE_GRAPH and (passed := next((v for v in values if v.bypassed and v.requires_grad), None)):
        assert passed.scope is not None
        raise passed.scope.refusal("the gradient of an intermediate result is asked for", passed.seeds)
    if name in _UNWATCHED and (copied := next((v for v in values if v.scope and v.aliases in v.scope.copied), None)):
        assert copied.scope is not None
        raise copied.scope.refusal(CHANGED, copied.seeds)
    writes = works_in_place(func) or "out" in kwargs or bool(kwargs.get("inplace"))
    if writes or name in _UNWATCHED:
        targets = kwargs.get("out", args[:1])
        compute(_values_in(targets), as_views=True)
        changing = storage_ids(targets)
        for scope in dict.fromkeys(value.scope for value in values if value.scope):
            compute([value for value in scope.held() if _reads(value, changing)], changing=changing)
    compute(values, as_views=name in _ON_THE_OBJECT or name == "__set__")
    result = func(*made_real(args), **made_real(kwargs))
    return args[0] if writes and args and isinstance(args[0], LazyTensor) and result is args[0].held() else result


def _filled_part(tensor: Any, key: Any, value: Any) -> Tensor | None:
    """The mask for an assignment of one number to what a mask picks, or to some entries of the last dimension."""
    if not (_is_pending(tensor) and isinstance(value, int | float)):
        return None
    if isinstance(key, Tensor) and key.dtype is torch.bool and key.device == tensor.device:
        return key[(..., *[None] * (tensor.ndim - key.ndim))] if key.shape == tensor.shape[: key.ndim] else None
    *leading, last = key if isinstance(key, tuple) and key else (None, None)
    whole = [item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in leading]
    reaches_last = any(item is Ellipsis for item in leading) or len(leading) == tensor.ndim - 1
    if not (all(whole) and reaches_last and len(leading) < tensor.ndim and isinstance(last, int | slice | list)):
        return None
    mask = torch.zeros(tensor.shape[-1], dtype=torch.bool, device=tensor.device)
    mask[last] = True
    return mask


def _reads(value: Value, storages: set[int]) -> bool:
    return not storages.isdisjoint(storage_ids([each.tensor for each in upstream([value])]))


def _recorded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function's result, lazy as far as it can be. None if it must be called on real tensors."""
    masks = [t for t in tensors_in(args[1:]) if t.dtype is torch.bool] if func is Tensor.__getitem__ else []
    compute(_values_in(masks))
    pending = [value for value in _values_in((args, kwargs)) if value.operation]
    if not pending or (scope := max(pending, key=lambda value: value.nbytes).scope) is None:
        return None
    hooks = _torch.saved_tensor_hooks()
    if any(value.operation and value.operation.hooks != hooks for value in pending):
        return None
    compute(value for value in pending if value.scope is not scope or _is_done_with(value, pending))
    picks = {id(mask): made_real(mask).nonzero(as_tuple=True) for mask in masks if mask.ndim}
    tape, given = Recording(scope, rewrite), dict[int, tuple[Tensor, Proxy]]()

    def proxy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in given:
            real = leaf.handle.value.tensor if isinstance(leaf, LazyTensor) else leaf
            if real is not None and (not is_ordinary(real) or real.is_nested or real.is_conj() or real.is_neg()):
                raise Unrecordable
            given[id(leaf)] = leaf, tape.proxy(leaf.handle if real is None else Handle(Value.of(real)))  # type: ignore[attr-defined]
            given[id(leaf)][1].picks = picks.get(id(leaf))
        return given[id(leaf)][1] if isinstance(leaf, Tensor) else leaf

    grad = torch.is_grad_enabled()
    try:
        with _torch.unobserved(), _torch.without_function_modes(), torch.inference_mode(False):
            torch.set_grad_enabled(grad)  # Until inference mode is restored, which sets it too.
            result = FUNCTIONS.get(func, func)(*map_leaves(proxy, args), **map_leaves(proxy, kwargs))
        results = list(tensors_in(result))
        # A function that has written through a view of its argument must leave that argument right.
        spoilt = any(each.handle.stale for _, each in given.values())
        if spoilt or not (results and all(isinstance(each, Proxy) for each in results)):
            raise Unrecordable
    except Exception as error:  # The real call raises it again if it is the user's.
        tape.undo()
        if isinstance(error, Unsuitable):
            raise
        return None
    for entry in tape.entries:
        _settle(entry, scope)
    originals = {each.handle: leaf for leaf, each in given.values()}

    def for_user(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return leaf
        if leaf.handle in originals:
            return originals[leaf.handle]
        return _lazy(leaf.handle) if leaf.handle.value.tensor is None else leaf.handle.value.tensor

    return map_leaves(for_user, result)


def _is_done_with(value: Value, others: list[Value]) -> bool:
    """Whether it is small, and the backward pass would compute it again for nothing: a reference model's score."""
    return not value.requires_grad and value.is_narrow() and any(other.requires_grad for other in others)


def _settle(entry: Recorded, scope: Scope) -> None:
    """Runs what could not be deferred."""
    operation, results = entry.operation, entry.results
    if not results[0].cuts:
        run(operation, results)
        return
    compute(entry.needs)
    for value in operation.inputs:
        if value.tensor is not None and value.scope is None:
            value.resolve(_as_it_is_now(value.tensor, scope))
            if scope.checking:
                value.note_contents()
    if operation.draws:
        with _torch.unobserved():
            operation.seed = int(torch.randint(1 << 62, (), device=HOST))
    if observer := row_observer():
        inputs = list(map(_shadow, operation.inputs))
        with _torch.unobserved(), _torch.without_function_modes(), torch.no_grad(), observer:
            shadows = operation(*inputs)
        for result in results:
            result.shadow = shadows if isinstance(shadows, Tensor) else shadows[result.index]
    compute(result for result in results if any(axis.length <= 1 for axis in result.cuts))


def _as_it_is_now(tensor: Tensor, scope: Scope) -> Tensor:
    """A weight may be frozen, unfrozen or given other data before the operator runs."""
    with _torch.without_function_modes(), torch.inference_mode(False), torch.enable_grad():
        if scope.may_change(tensor) or tensor.is_inference():
            return tensor.clone()
        return tensor if not tensor.is_leaf else tensor[...] if tensor.requires_grad else tensor.detach()


def _shadow(value: Value) -> Tensor:
    if value.tensor is None and value.shadow is not None:
        return value.shadow
    with _torch.unobserved():
        shadow = value.on_meta()
    if observer := row_observer():
        observer.stand_in(value.real, shadow)
    return shadow


def _reduced_loss(function: Callable[..., Tensor], input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """A mean or a sum of each token's loss. torch hands all of the options to `__torch_function__`, by name."""
    reduction, legacy = options.pop("reduction"), (options["size_average"], options["reduce"])
    if not (isinstance(input, LazyTensor) and _is_pending(input) and reduction in ("mean", "sum")):
        return None
    if legacy != (None, None) or input.ndim < 2:
        return None
    value = input.handle.value
    if target.is_floating_point():
        losses = function(input, target, reduction="none", **options)
        return losses.sum() if reduction == "sum" else losses.mean()
    target, fuse = made_real(target), value.scope and value.scope.fused_loss
    if fuse and function is F.cross_entropy and (sums := fuse(value, target, options)):
        return sums[0] if reduction == "sum" else sums[0] / sums[1]
    losses = made_real(function(input, target, reduction="none", **options))
    total: Tensor = losses.sum(dtype=full_dtype(losses.dtype))
    if reduction == "sum":
        return total
    counted, weight = target != options["ignore_index"], options["weight"]
    return total / (counted if weight is None else weight[target * counted] * counted).sum()
