"""Keeps a large vocabulary's logits from ever existing whole.

The output layer returns `LazyLogits`. Reshaping or indexing them is done to the layer's input instead, and elementwise
operations are recorded. `cross_entropy` and `argmax` then run in chunks, and anything else gets the real tensor.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.patching import Switch, patched
from lean_trainer._core.trees import map_leaves
from lean_trainer._planner.strategy import BuiltInStrategy, PlanSituation, Strategy
from lean_trainer._step.saved_tensors import ForwardSettings
from lean_trainer._step.setup import StepSetup
from lean_trainer.strategies.chunked_loss.cross_entropy import NAME, ChunkedCrossEntropy, chunks, fused_loss

_PROPERTIES = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_nested", "is_sparse"}
_QUERIES = {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_PERMUTATIONS = {"transpose", "permute", "movedim", "swapaxes"}
_CASTS = {"float", "double", "to", "type_as", "contiguous"}
_OPERATORS = {"__mul__", "__rmul__", "__truediv__", "__add__", "__radd__", "__sub__"}
_ELEMENTWISE = {*_CASTS, *_OPERATORS, "mul", "div", "true_divide", "add", "sub", "tanh", "sigmoid", "clamp"}


class ChunkedLoss(BuiltInStrategy):
    """Computes the output layer and `cross_entropy` a chunk of tokens at a time.

    Any other use of the logits computes the real tensor, so the result is always right.
    """

    name = NAME
    order = 20
    profiled = True
    conflicts = {"double_backward": "the chunked loss can be differentiated only once"}

    def __init__(self) -> None:
        self._heads: tuple[str, ...] = ()

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        if self.is_noop:
            return [self]
        linears = {name: module for name, module in situation.model.named_modules() if _is_plain_linear(module)}
        if not linears:
            raise Unsuitable(self.name, "the model has no nn.Linear to end in")
        # The output layer is the last one or the widest, and the profile shows whether the guess was right.
        most_outputs = max(linear.out_features for linear in linears.values())
        widest = [name for name, linear in linears.items() if linear.out_features == most_outputs]
        heads = tuple(dict.fromkeys([*(widest if len(widest) == 1 else ()), list(linears)[-1]]))
        few_classes = all(linears[name].out_features <= linears[name].in_features // 2 for name in heads)
        return [self.with_settings(_heads=heads, is_noop=few_classes)]

    def describe(self) -> str:
        return "computes the logits a chunk at a time" if self._heads else "no effect: the loss needs the whole logits"

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        gives_up = required and isinstance(error, Unsuitable) and not self.is_noop
        return self.with_settings(is_noop=True) if gives_up else None

    @contextmanager
    def apply(self, setup: StepSetup) -> Iterator[None]:
        """With few classes it saves nothing and is marked `is_noop`, but a user who names it still gets it."""
        heads = _LazyHeads(may_fuse=not setup.evaluating)
        setup.forward_contexts.append(lambda: heads.forward_pass(checking=setup.trial and bool(self._heads)))
        with ExitStack() as stack:
            for name in self._heads:
                stack.enter_context(patched(setup.model.get_submodule(name), _LazyHeads.run, heads))
            yield


def _is_plain_linear(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")  # A parametrized one runs code when read.
    plain_weight = type(weight) is nn.Parameter and weight.is_floating_point()
    return plain_weight and _torch.forward_of(module) is nn.Linear.forward


@dataclass
class _LazyHeads:
    #: Whether the gradients may be computed in the forward pass.
    may_fuse: bool
    switch: Switch = field(default_factory=Switch)
    calls: list["_HeadCall"] = field(default_factory=list)

    @contextmanager
    def forward_pass(self, *, checking: bool) -> Iterator[None]:
        try:
            with self.switch.set():
                yield
            for call in self.calls:  # Logits that were kept for a hook must not be made from updated weights.
                call.materialize_all()
            if checking and not any(call.chunked for call in self.calls):
                raise Unsuitable(NAME, "the output layer does not lead straight to cross_entropy")
        finally:
            self.calls.clear()

    def run(self, module: nn.Linear, forward: Callable[..., Tensor], /, input: Tensor) -> Tensor:
        ordinary = type(input) is Tensor and input.ndim > 1 and input.numel() and not input.is_nested
        if not (self.switch.on and torch.is_grad_enabled() and ordinary):
            return forward(input)
        # An offloaded weight is fetched by its first use, which must not be inside a custom function.
        head = _HeadCall(module.weight[...], module.bias, input.device, self.may_fuse)
        self.calls.append(head)
        return _Deferred(head, input, input.ndim - 1, head.dtype, lambda: forward(input)).as_tensor()


class _HeadCall:
    """One call of an output layer."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, may_fuse: bool) -> None:
        self.weight, self.bias, self.device, self.may_fuse = weight, bias, device, may_fuse
        self.settings = ForwardSettings(device)
        self.dtype = weight.dtype if weight.dtype is torch.float64 else self.settings.autocast or weight.dtype
        self.outputs: list[weakref.ref[LazyLogits]] = []
        self.chunked = False
        #: Once any real tensor has been made from this call, it may have been changed in place.
        self.materialized = False

    def materialize_all(self) -> None:
        """Computes each lazy tensor that is still held, before what it is made from can change."""
        self.materialized = True
        while self.outputs:
            if (lazy := self.outputs.pop(0)()) is not None:
                lazy.deferred.materialize()


@dataclass
class _Deferred:
    """How to compute one lazy tensor: whole with `compute`, or in chunks from `hidden` and `steps`."""

    head: _HeadCall
    #: Has the logits' shape, but for the features on `axis` in place of the classes.
    hidden: Tensor
    axis: int
    dtype: torch.dtype
    compute: Callable[[], Tensor]
    #: What the user's code has done to the logits, such as a soft cap.
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    only_casts: bool = True
    detached: bool = False

    def __post_init__(self) -> None:
        self._ambient = ForwardSettings(self.head.device)
        self._real: Tensor | None = None

    def materialize(self) -> Tensor:
        if self._real is None:
            with self._ambient.entered():
                self._real = self.compute()
        return self._real

    def apply_steps(self, logits: Tensor) -> Tensor:
        return functools.reduce(lambda value, step: step(value), self.steps, logits)

    def tokens(self) -> Tensor:
        return self.hidden.movedim(self.axis, -1).reshape(-1, self.hidden.shape[self.axis])

    def as_tensor(self) -> "LazyLogits":
        shape = list(self.hidden.shape)
        shape[self.axis] = len(self.head.weight)
        lazy = _Placeholder.apply(self.hidden, self.head.weight, shape, self.dtype).as_subclass(LazyLogits)
        lazy.deferred = self
        self.head.outputs.append(weakref.ref(lazy))
        return lazy


class _Placeholder(torch.autograd.Function):
    """One number in the logits' shape. Its backward runs only if something got round `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
        return torch.full((), torch.nan, dtype=dtype, device=anchor.device).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise Unsuitable(NAME, "the logits go to a custom autograd function")


class LazyLogits(Tensor):
    deferred: _Deferred

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _QUERIES or (name == "__get__" and getattr(func.__self__, "__name__", "") in _PROPERTIES):
            with _torch.as_plain_tensors():
                return func(*args, **kwargs)
        # A custom function must return real tensors, for autograd to attach its backward to.
        can_defer = args and isinstance(args[0], LazyLogits) and not _torch.inside_custom_function()
        if can_defer and (result := _defer(func, name, args[0], args[1:], kwargs)) is not None:
            return result
        return func(*map_leaves(_materialized, args), **map_leaves(_materialized, kwargs))


def _materialized(value: Any) -> Any:
    if not isinstance(value, LazyLogits):
        return value
    value.deferred.head.materialize_all()
    return value.deferred.materialize()


def _defer(func: Any, name: str, lazy: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of `func(lazy, ...)` without the logits, or None if it needs them."""
    source, head, hidden = lazy.deferred, lazy.deferred.head, lazy.deferred.hidden
    if head.materialized:
        return None
    if func is F.cross_entropy or func is F.nll_loss:
        return _loss(func, source, *args, **kwargs)
    if name == "argmax":
        return _argmax(source, *args, **kwargs)
    operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(isinstance(operand, LazyLogits) for operand in operands):
        return None

    def call(value: Tensor) -> Tensor:
        return func(value, *args, **kwargs)

    def blank(shape: Any) -> Tensor:
        return torch.zeros((), dtype=source.dtype, device=head.device).expand(shape)

    def derived(**changes: Any) -> LazyLogits:
        detached = source.detached or name == "detach" or not torch.is_grad_enabled()
        return replace(source, compute=lambda: call(source.materialize()), detached=detached, **changes).as_tensor()

    classes_last = source.axis == hidden.ndim - 1
    if name in _RESHAPES and classes_last and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = call(blank(lazy.shape)).shape
        if len(shape) > 1 and shape[-1] == len(head.weight):
            return derived(hidden=hidden.reshape(*shape[:-1], hidden.shape[-1]), axis=len(shape) - 1)
    elif name in _PERMUTATIONS:
        marked = call(blank([1 + (axis == source.axis) for axis in range(hidden.ndim)]))
        return derived(hidden=call(hidden), axis=marked.shape.index(2))
    elif name == "__getitem__" and classes_last and _keeps_last_axis(args[0], hidden.ndim):
        if (picked := call(hidden)).ndim > 1 and picked.numel():
            return derived(hidden=picked, axis=picked.ndim - 1)
    elif name == "log_softmax" and len(args) < 2 and kwargs.get("dtype") is None:
        axis, step = args[0] if args else kwargs.get("dim"), functools.partial(torch.log_softmax, dim=-1)
        if axis is not None and axis % hidden.ndim == source.axis:
            return derived(steps=(*source.steps, step), dtype=step(blank((1, 1))).dtype, only_casts=False)
    elif name == "detach":
        return derived()
    elif name in _ELEMENTWISE and all(_is_same_for_all_tokens(operand, classes_last) for operand in operands):
        sample = call(blank((1, 1)))
        if sample.device == head.device and sample.is_floating_point():
            only_casts = source.only_casts and name in _CASTS and sample.dtype in (torch.float32, head.dtype)
            return derived(steps=(*source.steps, call), dtype=sample.dtype, only_casts=only_casts)
    return None


def _is_same_for_all_tokens(operand: Tensor, classes_last: bool) -> bool:
    """Whether it is one constant, or one for each class."""
    fits = operand.numel() == 1 or (classes_last and operand.shape[-1] == operand.numel())
    return fits and operand.ndim <= 2 and not operand.requires_grad


def _keeps_last_axis(key: Any, ndim: int) -> bool:
    items = list(key) if isinstance(key, tuple) else [key]
    if not items or not all(item is Ellipsis or type(item) in (int, slice, Tensor) for item in items):
        return False
    if isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    if any(item is Ellipsis for item in items[:-1]):
        return False
    masks = [item for item in items if isinstance(item, Tensor) and item.dtype is torch.bool]
    return sum(item is not Ellipsis for item in items) + sum(mask.ndim - 1 for mask in masks) < ndim


def _loss(function: Callable[..., Tensor], source: _Deferred, target: Tensor, **options: Any) -> Tensor | None:
    """torch hands all of the function's options to `__torch_function__`, by name."""
    head, shape, reduction = source.head, source.hidden.shape, options.pop("reduction")
    usual = reduction in ("mean", "sum", "none") and options["size_average"] is None and options["reduce"] is None
    if not usual or source.detached or source.axis != 1 or target.shape != (shape[0], *shape[2:]):
        return None
    head.chunked, labels = True, target.reshape(-1)
    fusable = function is F.cross_entropy and source.only_casts and head.may_fuse and reduction != "none"
    if fusable and (sums := fused_loss(source.tokens(), head.weight, head.bias, labels, head.dtype, options)):
        return sums[0] if reduction == "sum" else sums[0] / sums[1]
    autocast = ForwardSettings(head.device).autocast

    def token_losses(logits: Tensor, chunk_labels: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, autocast, enabled=autocast is not None):
            return function(source.apply_steps(logits), chunk_labels, reduction="none", **options)

    losses = ChunkedCrossEntropy.apply(source.tokens(), head.weight, head.bias, labels, head.dtype, token_losses)
    if reduction == "none":
        return losses.view(target.shape)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "sum":
        return total
    counted, weight = labels != options["ignore_index"], options["weight"]
    return total / (counted if weight is None else weight[labels * counted] * counted).sum()


def _argmax(source: _Deferred, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    if dim is None or dim % source.hidden.ndim != source.axis:
        return None
    head, parts = source.head, []
    with head.settings.entered(), torch.no_grad():
        tokens = source.tokens()
        for rows in chunks(len(tokens), head.weight):
            parts.append(source.apply_steps(F.linear(tokens[rows], head.weight, head.bias)).argmax(-1))
    best = torch.cat(parts).view([n for axis, n in enumerate(source.hidden.shape) if axis != source.axis])
    return best.unsqueeze(source.axis) if keepdim else best
