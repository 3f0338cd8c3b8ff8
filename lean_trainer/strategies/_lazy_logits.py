"""A tensor that stands for a linear layer's output and computes it only if it must.

Rearranging tokens is done to the layer's input instead. Arithmetic on single logits is remembered.
`cross_entropy` and `argmax` then run in chunks, and anything else gets the real tensor.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._batches import map_leaves
from lean_trainer._errors import Unsuitable
from lean_trainer.strategies._ambient import Ambient
from lean_trainer.strategies._chunked_cross_entropy import ChunkedCrossEntropy, chunks, token_losses
from lean_trainer.strategies._fused_cross_entropy import fused_loss

NAME = "chunked_loss"

_PROPERTIES = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_nested",
    "is_sparse",
}
_QUERIES = {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_PERMUTATIONS = {"transpose", "permute", "movedim", "swapaxes"}
_ARITHMETIC = {
    "mul",
    "div",
    "true_divide",
    "add",
    "sub",
    "__mul__",
    "__rmul__",
    "__truediv__",
    "__add__",
    "__radd__",
    "__sub__",
}
_CASTS = {"float", "double", "to", "type_as", "contiguous"}
_ELEMENTWISE = {*_CASTS, "tanh", "sigmoid", "clamp"}


@dataclass
class Head:
    weight: Tensor
    bias: Tensor | None
    device: torch.device
    note_use: Callable[[], None]
    eager: bool
    #: Once any real tensor has been made from this call, it may have been changed in place.
    redeemed: bool = False

    def __post_init__(self) -> None:
        self.promised: list[weakref.ref[LazyLogits]] = []
        self.ambient = Ambient(self.device)
        narrows = self.ambient.autocast is not None and self.weight.dtype is not torch.float64
        self.dtype = self.ambient.autocast if narrows and self.ambient.autocast else self.weight.dtype

    def redeem_all(self) -> None:
        """Computes each stand-in that is still held, before what it is made from can change."""
        self.redeemed = True
        while self.promised:
            if (lazy := self.promised.pop(0)()) is not None:
                lazy.promise.redeem()


@dataclass
class _Promise:
    head: Head
    #: Has the logits' shape, but for the features on `axis` in place of the classes.
    hidden: Tensor
    axis: int
    dtype: torch.dtype
    steps: tuple[Callable[[Tensor], Tensor], ...]
    make: Callable[[], Tensor]
    detached: bool = False
    #: Whether the steps change only the format.
    unaltered: bool = True
    ambient: Ambient = field(init=False)
    real: Tensor | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.ambient = Ambient(self.head.device)

    def redeem(self) -> Tensor:
        if self.real is None:
            with self.ambient.entered():
                self.real = self.make()
        return self.real

    def finish(self, logits: Tensor) -> Tensor:
        return functools.reduce(lambda value, step: step(value), self.steps, logits)

    def tokens(self) -> Tensor:
        return self.hidden.movedim(self.axis, -1).reshape(-1, self.hidden.shape[self.axis])


class _Placeholder(torch.autograd.Function):
    """One number in the logits' shape. Its backward runs only if something got round `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
        return torch.full((), torch.nan, dtype=dtype, device=anchor.device).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise Unsuitable(NAME, "the logits go to a custom autograd function")


class LazyLogits(Tensor):
    promise: _Promise

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_property = name == "__get__" and getattr(func.__self__, "__name__", "") in _PROPERTIES
        if is_property or name in _QUERIES:
            with _torch.as_plain_tensors():
                return func(*args, **kwargs)
        # A custom function must return real tensors, for autograd to attach its backward to.
        can_wait = args and isinstance(args[0], LazyLogits) and not _torch.inside_custom_function()
        if can_wait and not args[0].promise.head.redeemed:
            result = _defer(func, name, args[0], args[1:], kwargs)
            if result is not None:
                return result
        return func(*map_leaves(_redeemed, args), **map_leaves(_redeemed, kwargs))


def _redeemed(value: Any) -> Any:
    if not isinstance(value, LazyLogits):
        return value
    value.promise.head.redeem_all()
    return value.promise.redeem()


def lazy_logits(hidden: Tensor, head: Head, make: Callable[[], Tensor]) -> Tensor:
    return _wrap(_Promise(head, hidden, hidden.ndim - 1, head.dtype, (), make))


def _wrap(promise: _Promise) -> LazyLogits:
    shape = list(promise.hidden.shape)
    shape[promise.axis] = len(promise.head.weight)
    lazy = _Placeholder.apply(promise.hidden, promise.head.weight, shape, promise.dtype).as_subclass(LazyLogits)
    lazy.promise = promise
    promise.head.promised.append(weakref.ref(lazy))
    return lazy


def _defer(func: Any, name: str, lazy: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of `func(lazy, ...)` without the logits, or None if it needs them."""
    promise = lazy.promise
    if func is F.cross_entropy or func is F.nll_loss:
        return _loss(func, promise, *args, **kwargs)
    if name == "argmax":
        return _argmax(promise, *args, **kwargs)
    if any(isinstance(value, LazyLogits) for value in (*args, *kwargs.values())):
        return None

    def call(value: Tensor) -> Tensor:
        return func(value, *args, **kwargs)

    def blank(shape: Any) -> Tensor:
        return torch.zeros((), dtype=promise.dtype, device=promise.head.device).expand(shape)

    hidden, last = promise.hidden, promise.axis == promise.hidden.ndim - 1
    classes = len(promise.head.weight)
    changes: dict[str, Any]
    if name in _RESHAPES and last and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = call(blank(lazy.shape)).shape
        if len(shape) < 2 or shape[-1] != classes:
            return None
        changes = {"hidden": hidden.reshape(*shape[:-1], hidden.shape[-1]), "axis": len(shape) - 1}
    elif name in _PERMUTATIONS:
        marked = call(blank([1 + (axis == promise.axis) for axis in range(hidden.ndim)]))
        changes = {"hidden": call(hidden), "axis": marked.shape.index(2)}
    elif name == "__getitem__" and last and _spares_last_axis(args[0], hidden.ndim):
        hidden = call(hidden)
        if hidden.ndim < 2 or not hidden.numel():
            return None
        changes = {"hidden": hidden, "axis": hidden.ndim - 1}
    elif name == "log_softmax":
        axis = args[0] if args else kwargs.get("dim")
        if axis is None or axis % hidden.ndim != promise.axis or len(args) > 1 or kwargs.get("dtype") is not None:
            return None
        step = functools.partial(torch.log_softmax, dim=-1)
        changes = {"steps": (*promise.steps, step), "dtype": step(blank((1, 1))).dtype, "unaltered": False}
    elif name == "detach":
        changes = {"detached": True}
    elif name in _ELEMENTWISE or name in _ARITHMETIC:
        operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if any(
            t.requires_grad or t.ndim > 2 or not (t.numel() == 1 or (last and t.shape[-1] == t.numel()))
            for t in operands
        ):
            return None
        sample = call(blank((1, 1)))
        if sample.device != promise.head.device or not sample.is_floating_point():
            return None
        unaltered = promise.unaltered and name in _CASTS and sample.dtype in (torch.float32, promise.head.dtype)
        changes = {"steps": (*promise.steps, call), "dtype": sample.dtype, "unaltered": unaltered}
    else:
        return None
    changes.setdefault("detached", promise.detached or not torch.is_grad_enabled())
    return _wrap(replace(promise, make=lambda: call(promise.redeem()), **changes))


def _spares_last_axis(key: Any, ndim: int) -> bool:
    items = list(key) if isinstance(key, tuple) else [key]
    if not items or not all(item is Ellipsis or type(item) in (int, slice, Tensor) for item in items):
        return False
    if isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    if any(item is Ellipsis for item in items[:-1]):
        return False
    masks = [item for item in items if isinstance(item, Tensor) and item.dtype is torch.bool]
    return sum(item is not Ellipsis for item in items) + sum(mask.ndim - 1 for mask in masks) < ndim


def _loss(
    function: Callable[..., Tensor],
    promise: _Promise,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    size_average: Any = None,
    reduce: Any = None,
    **smoothing: float,
) -> Tensor | None:
    head, shape = promise.head, promise.hidden.shape
    usual = reduction in ("mean", "sum", "none") and size_average is None and reduce is None
    if not usual or promise.detached or promise.axis != 1 or target.shape != (shape[0], *shape[2:]):
        return None
    head.note_use()
    labels = target.reshape(-1)
    options = {"weight": weight, "ignore_index": ignore_index, **smoothing}
    if function is F.cross_entropy and promise.unaltered and head.eager and reduction != "none":
        found = fused_loss(promise.tokens(), head.weight, head.bias, labels, head.dtype, options)
        if found is not None:
            return found[0] if reduction == "sum" else found[0] / found[1]
    each = token_losses(function, promise.finish, Ambient(head.device), options)
    losses: Tensor = ChunkedCrossEntropy.apply(promise.tokens(), head.weight, head.bias, labels, head.dtype, each)
    if reduction == "none":
        return losses.view(target.shape)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "sum":
        return total
    counted = labels != ignore_index
    return total / (counted if weight is None else weight[labels * counted] * counted).sum()


def _argmax(promise: _Promise, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    if dim is None or dim % promise.hidden.ndim != promise.axis:
        return None
    head = promise.head
    with head.ambient.entered(), torch.no_grad():
        tokens = promise.tokens()
        parts = [
            promise.finish(F.linear(tokens[rows], head.weight, head.bias)).argmax(-1)
            for rows in chunks(len(tokens), head.weight)
        ]
    best = torch.cat(parts).view([n for axis, n in enumerate(promise.hidden.shape) if axis != promise.axis])
    return best.unsqueeze(promise.axis) if keepdim else best
