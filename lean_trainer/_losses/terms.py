"""Reads from a loss's autograd graph what it is a mean or a sum over."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory import link

_Reader = Callable[[Any], Any]
_MEAN, _SUM = 1, 2  # torch's codes for a reduction
#: On one number, these give that number.
_COPIES = frozenset({"ToCopy", "Clone", "View", "UnsafeView", "Alias", "Squeeze", "Unsqueeze", "Mean", "Sum"})
#: How many nodes a look around a term covers, and how many terms are told apart.
_NEAR, _MOST_TERMS = 40, 512
_JOINS = frozenset({"Stack", "Cat", "torch::autograd::CopySlices"})
#: A saved tensor of up to so many numbers may be the weights of terms, and is never dropped.
FEW_TERMS = 16
_ELEMENTWISE_LOSSES = frozenset(
    {
        "MseLoss",
        "SmoothL1Loss",
        "HuberLoss",
        "SoftMarginLoss",
        "BinaryCrossEntropy",
        "BinaryCrossEntropyWithLogits",
    }
)


@dataclass(frozen=True)
class Term:
    """`factor * sum(values) / count`, where `values` has `size` elements.

    An `opaque` term is any other function. If that is of one reduction, it has the count and the size of that.
    """

    count: float
    factor: float
    size: int
    #: Whether the reduction itself is a mean, and whether the user's code divides its result.
    averaged: bool
    divided: bool
    opaque: bool = False
    #: Its last node in the graph, and what the loss multiplies that node's result by.
    node: Any = field(default=None, compare=False, repr=False)
    scale: tuple[float, float] = field(default=(1.0, 1.0), compare=False, repr=False)
    #: The part of its count that is Python numbers which divide a mean.
    over_numbers: float = field(default=1.0, compare=False, repr=False)

    def value_in(self, scalars: "Scalars | None") -> float | None:
        """Its part of the loss, if that was recorded. It waits for the device."""
        result = None if scalars is None else scalars.result_of(self.node)
        times, over = self.scale
        return None if result is None else times * float(result) / over if over else math.nan

    def identity(self) -> tuple[Hashable, int]:
        """Tells it from the other terms in a pass that lacks some: by its form, and by the nearest parameter."""
        pending = deque([self.node])
        for _ in range(_NEAR):
            if pending and not hasattr(pending[0], "variable"):
                pending.extend(child for child, _ in pending.popleft().next_functions if child is not None)
        leaf = getattr(pending[0], "variable", None) if pending else None
        return (_kind(self.node), self.factor, self.divided), id(leaf)


class _Unrecognised(Exception):
    pass


def terms_of(loss: Tensor, *, waiting: bool = True) -> list[Term] | None:
    """The loss as a linear combination of terms, or None if it has no graph.

    Reading a number waits for the device. Without `waiting`, one that is there stays a tensor.
    """
    if loss.grad_fn is None:
        return None
    number = _number if waiting else _number_or_tensor
    terms, pending = list[Term](), [(loss.grad_fn, 1.0, 1.0, None)]
    while pending:
        if len(terms) + len(pending) > _MOST_TERMS:
            return None
        node, count, factor, over = pending.pop()
        try:
            found = _vector_of_terms(loss, node, number) or _step(node, count, factor, over, number)
        except (_Unrecognised, AttributeError):
            found = _opaque(node, count, factor, number)
        if isinstance(found, Term):
            terms.append(found)
        else:
            pending += reversed(found)
    return terms


def weighted_labels(loss: Tensor) -> int | None:
    """How many labels count toward a cross-entropy with class weights, whose own count is their sum."""
    pending = [loss.grad_fn]
    for _ in range(20):
        node: Any = pending.pop(0) if pending else None
        if node is not None and _kind(node) in ("NllLoss", "NllLoss2D"):
            ignored = (_torch.saved(node, "ignore_index") + 2**63) % 2**64 - 2**63  # It is kept without its sign.
            return (
                None if _torch.saved(node, "weight") is None else int((_torch.saved(node, "target") != ignored).sum())
            )
        pending += [child for child, _ in node.next_functions if child is not None] if node is not None else []
    return None


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _step(node: Any, count: Any, factor: Any, over: float | None, number: _Reader) -> Term | list[tuple[Any, ...]]:
    """The term that ends in this node, or the node's inputs if it is linear in them.

    `over` is the product of the Python numbers among the divisors so far, and None if there is no divisor.
    """
    kind = _kind(node)
    inputs = [child for child, _ in node.next_functions]
    live = [child for child in inputs if child is not None]
    signs = [1.0] * len(inputs)
    if (reduced := _reduction(node, kind, number)) is not None:
        size, own = reduced
        if not (len(live) == 1 and _kind(live[0]) == "Stack" and _holds_scalars(live[0], size)):
            total = count * (1 if own is None else own)
            term = Term(total, factor, size, own is not None, over is not None, node=node, scale=(factor, count))
            return replace(term, over_numbers=over) if term.averaged and over else term
        inputs = [child for child, _ in live[0].next_functions]
        signs = [1 / (own or 1)] * len(inputs)
    elif kind == "Mul" and len(live) == 1:
        factor = factor * number(_torch.saved(node, "self" if inputs[0] is None else "other"))
    elif kind == "Div" and len(live) == 1 and inputs[0] is not None:
        divisor = _torch.saved(node, "other")
        count = count * number(divisor)
        over = (over or 1.0) * (_number(divisor) if _is_python_number(divisor) else 1.0)
    elif kind in ("Add", "Sub", "Rsub"):
        alpha = _torch.saved(node, "alpha")
        signs = {"Add": [1.0, alpha], "Sub": [1.0, -alpha], "Rsub": [-alpha, 1.0]}[kind]
    elif kind == "Neg":
        signs = [-1.0]
    elif kind not in _COPIES:
        raise _Unrecognised
    pairs = zip(inputs, signs, strict=False)
    return [(child, count, factor if sign == 1 else factor * sign, over) for child, sign in pairs if child is not None]


def _vector_of_terms(loss: Tensor, node: Any, number: _Reader) -> list[tuple[Any, ...]]:
    """For a few terms that are joined into a tensor, weighted and summed. Autograd knows each one's factor."""
    pending = [edge for edge in node.next_functions if edge[0] is not None]
    if _kind(node) not in ("Sum", "Mean", "Dot") or len(pending) != 1:
        return []
    if _kind(node) != "Dot" and _kind(pending[0][0]) == "Stack":  # Its factors take no device to tell.
        return []
    members, joined = dict[Any, None](), False
    while pending:
        child, index = pending.pop(0)
        size, kind = math.prod(_torch.input_shapes(child)[index]), _kind(child)
        below = [edge for edge in child.next_functions if edge[0] is not None]
        if size == 1 and joined:
            members[child, index] = None
            continue
        linear = kind in _JOINS or (kind in (*_COPIES, "Mul") and len(below) == 1)
        if not (linear and 1 < size <= FEW_TERMS):
            return []
        joined, pending = joined or kind in _JOINS, pending + below
    if not members:
        return []
    with _torch.unobserved():
        edges = [torch.autograd.graph.GradientEdge(*edge) for edge in members]
        factors = torch.autograd.grad(loss, edges, retain_graph=True)
    return [(child, 1.0, number(factor), None) for (child, _), factor in zip(members, factors, strict=True)]


def _opaque(node: Any, count: Any, factor: Any, number: _Reader) -> Term:
    """Such as the root of a mean, or a mean times a weight that is learnt."""
    inner: dict[Any, Term] = {}
    pending = [child for child, _ in node.next_functions if child is not None]
    for _ in range(_NEAR):
        below = pending.pop() if pending else None
        if below is not None and all(math.prod(shape) == 1 for shape in _torch.input_shapes(below)):
            try:
                found = _step(below, 1.0, 1.0, None, number)
            except (_Unrecognised, AttributeError):
                found = []
            if isinstance(found, Term):
                inner[below] = found
            else:
                pending += [child for child, _ in below.next_functions if child is not None]
    only = next(iter(inner.values())) if len(inner) == 1 else Term(1.0, 1.0, 0, False, False)
    return Term(only.count, factor, only.size, only.averaged, False, opaque=True, node=node, scale=(factor, count))


def _reduction(node: Any, kind: str, number: _Reader) -> tuple[int, float | None] | None:
    """How many values the node reduces, and what it divides their sum by."""
    if kind in ("Mean", "Sum"):
        shape = _torch.saved(node, "self_sym_sizes")
        return (math.prod(shape), math.prod(shape) if kind == "Mean" else None) if shape else None
    if kind == "Nansum":
        child, index = node.next_functions[0]
        return math.prod(_torch.input_shapes(child)[index]), None
    if kind in ("NllLoss", "NllLoss2D"):
        size = _torch.saved(node, "target").numel()
        return size, number(_torch.saved(node, "total_weight")) if _is_mean(node) else None
    if kind in _ELEMENTWISE_LOSSES:
        child, index = next(edge for edge in node.next_functions if edge[0] is not None)
        size = math.prod(_torch.input_shapes(child)[index])
        return size, size if _is_mean(node) else None
    return None


def _is_mean(node: Any) -> bool:
    reduction = _torch.saved(node, "reduction")
    if reduction not in (_MEAN, _SUM):
        raise _Unrecognised
    return bool(reduction == _MEAN)


def _holds_scalars(stack: Any, size: int) -> bool:
    return len(stack.next_functions) == size


def _number(value: Any) -> float:
    if _is_many(value):
        raise _Unrecognised
    with _torch.unobserved():  # A dispatch mode would be handed a saved Python number as a tensor.
        return float(value)


def _number_or_tensor(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() and link.is_remote(value.device):
        with _torch.unobserved():
            return value.detach().reshape(()).double()
    return _number(value)


def _is_python_number(value: Any) -> bool:
    """Autograd may save one as a tensor, which then still gives way to any other dtype of its kind."""
    if not isinstance(value, Tensor):
        return True
    if not value.is_cpu or value.dtype not in (torch.float64, torch.int64):
        return False
    with _torch.unobserved():
        narrow = torch.empty((), dtype=torch.float32 if value.is_floating_point() else torch.int32, device="cpu")
        return not value.ndim and torch.result_type(value, narrow) is narrow.dtype


def _is_many(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.numel() != 1 or value.is_complex())


class Scalars(_torch.TorchDispatchMode):
    """Keeps each result that is one number, since the graph does not."""

    def __init__(self) -> None:
        super().__init__()
        #: The sums, which show what a count was before it was clamped.
        self.totals: list[Tensor] = []
        #: The single numbers that whole tensors have been divided by.
        self.divisors: list[Any] = []
        self._results: dict[int, Tensor | None] = {}

    def result_of(self, node: Any) -> Tensor | None:
        builtin = not isinstance(node, torch.autograd.function.BackwardCFunction)
        return self._results.get(_torch.node_number(node)) if builtin else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        single = type(first) is Tensor and first.layout is torch.strided and first.numel() == 1
        if single and _torch.op_name(op) in ("sum", "count_nonzero"):
            self.totals.append(first.clone())
        if _torch.op_name(op) in ("div", "div_") and not single and not _is_many(args[1]):
            self.divisors.append(args[1].clone() if isinstance(args[1], Tensor) else args[1])
        # An operator's node is made just before it runs. Hooks for what it saves come between, without gradients.
        if torch.is_grad_enabled() and (newest := _torch.graph_nodes_made() - 1) not in self._results:
            self._results[newest] = first.clone() if single and first.is_floating_point() else None
        return result
