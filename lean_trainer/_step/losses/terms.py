"""Reads from a loss's autograd graph what it is a mean or a sum over."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.memory import link

_Reader = Callable[[Any], Any]
_MEAN, _SUM = 1, 2  # torch's codes for a reduction
#: On one number, these give that number.
_COPIES = {"ToCopy", "Clone", "View", "UnsafeView", "Alias", "Squeeze", "Unsqueeze", "Mean", "Sum"}
_JOINS = {"Stack", "Cat", "torch::autograd::CopySlices"}
_NLL_LOSSES = {"NllLoss", "NllLoss2D"}
_BCE_LOSSES = {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
_ELEMENTWISE_LOSSES = {"MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss", *_BCE_LOSSES}
#: How many nodes a search around a term covers, and how many terms are told apart.
_NEAR, _MOST_TERMS = 40, 512
#: A saved tensor of up to so many numbers may be the weights of terms, and is never dropped.
FEW_TERMS = 16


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
    #: Its last node in the graph, and what the loss multiplies and divides that node's result by.
    node: Any = field(default=None, compare=False, repr=False)
    scale: tuple[float, float] = field(default=(1.0, 1.0), compare=False, repr=False)
    #: The part of its count that is Python numbers which divide a mean.
    python_divisor: float = field(default=1.0, compare=False, repr=False)

    def value_in(self, scalars: "Scalars | None") -> float | None:
        """Its part of the loss, if that was recorded. It waits for the device."""
        result = None if scalars is None else scalars.result_of(self.node)
        times, over = self.scale
        return None if result is None else times * float(result) / over if over else math.nan

    def identity(self) -> tuple[Hashable, int]:
        """Tells it from the other terms in a pass that lacks some: by its form, and by the nearest parameter."""
        leaves = (node.variable for node in islice(_breadth_first(self.node), _NEAR + 1) if hasattr(node, "variable"))
        return (_kind(self.node), self.factor, self.divided), id(next(leaves, None))


class _Branch(NamedTuple):
    """A node whose result goes into the loss as `factor * result / count`."""

    node: Any
    count: Any = 1.0
    factor: Any = 1.0
    #: The product of the Python numbers in `count`, and None if nothing divides the result.
    python_divisor: float | None = None


class _Unrecognised(Exception):
    pass


def terms_of(loss: Tensor, *, waiting: bool = True) -> list[Term] | None:
    """The loss as a linear combination of terms, or None if it has no graph.

    Reading a number waits for the device. Without `waiting`, one that is there stays a tensor.
    """
    if loss.grad_fn is None:
        return None
    read = _number if waiting else _number_or_tensor
    terms, pending = list[Term](), [_Branch(loss.grad_fn)]
    while pending:
        if len(terms) + len(pending) > _MOST_TERMS:
            return None
        branch = pending.pop()
        try:
            found = _vector_of_terms(loss, branch.node, read) or _expand(branch, read)
        except (_Unrecognised, AttributeError):
            found = _opaque(branch, read)
        if isinstance(found, Term):
            terms.append(found)
        else:
            pending += reversed(found)
    return terms


def weighted_labels(loss: Tensor) -> int | None:
    """How many labels count toward a cross-entropy with class weights, whose own count is their sum."""
    node = next((node for node in islice(_breadth_first(loss.grad_fn), 20) if _kind(node) in _NLL_LOSSES), None)
    if node is None or _torch.saved(node, "weight") is None:
        return None
    ignored = (_torch.saved(node, "ignore_index") + 2**63) % 2**64 - 2**63  # It is kept without its sign.
    return int((_torch.saved(node, "target") != ignored).sum())


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _edges(node: Any) -> list[tuple[Any, int]]:
    """The node and the output number behind each input that needs a gradient."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def _breadth_first(root: Any) -> Iterator[Any]:
    nodes = [] if root is None else [root]
    for node in nodes:
        yield node
        nodes += [child for child, _ in _edges(node)]


def _expand(branch: _Branch, read: _Reader) -> Term | list[_Branch]:
    """The term that ends in this node, or the node's inputs if it is linear in them."""
    node, count, factor, python_divisor = branch
    kind, inputs, edges = _kind(node), [child for child, _ in node.next_functions], _edges(node)
    signs = [1.0] * len(inputs)
    if reduction := _reduction(node, kind, read):
        size, divisor = reduction
        stacked = edges[0][0].next_functions if len(edges) == 1 and _kind(edges[0][0]) == "Stack" else None
        if stacked is None or len(stacked) != size:
            averaged, divided = divisor is not None, python_divisor is not None
            total = count * (divisor if averaged else 1)
            term = Term(total, factor, size, averaged, divided, node=node, scale=(factor, count))
            return replace(term, python_divisor=python_divisor) if averaged and python_divisor else term
        inputs, signs = [child for child, _ in stacked], [1 / (divisor or 1)] * size  # Each stacked number is a term.
    elif kind == "Mul" and len(edges) == 1:
        factor = factor * read(_torch.saved(node, "self" if inputs[0] is None else "other"))
    elif kind == "Div" and len(edges) == 1 and inputs[0] is not None:
        other = _torch.saved(node, "other")
        count = count * read(other)
        python_divisor = (python_divisor or 1.0) * (_number(other) if _is_python_number(other) else 1.0)
    elif kind in ("Add", "Sub", "Rsub"):
        alpha = _torch.saved(node, "alpha")
        signs = {"Add": [1.0, alpha], "Sub": [1.0, -alpha], "Rsub": [-alpha, 1.0]}[kind]
    elif kind == "Neg":
        signs = [-1.0]
    elif kind not in _COPIES:
        raise _Unrecognised
    live = [(child, sign) for child, sign in zip(inputs, signs, strict=False) if child is not None]
    return [_Branch(child, count, factor if sign == 1 else factor * sign, python_divisor) for child, sign in live]


def _vector_of_terms(loss: Tensor, node: Any, read: _Reader) -> list[_Branch]:
    """For a few terms that are joined into a tensor, weighted and summed. Autograd knows each one's factor."""
    if _kind(node) not in ("Sum", "Mean", "Dot") or len(pending := _edges(node)) != 1:
        return []
    if _kind(node) != "Dot" and _kind(pending[0][0]) == "Stack":  # `_expand` knows its factors without the device.
        return []
    members, joined = dict[Any, None](), False
    while pending:
        child, index = pending.pop(0)
        size, kind, below = math.prod(_torch.input_shapes(child)[index]), _kind(child), _edges(child)
        if size == 1 and joined:
            members[child, index] = None
        elif 1 < size <= FEW_TERMS and (kind in _JOINS or (kind in (*_COPIES, "Mul") and len(below) == 1)):
            joined, pending = joined or kind in _JOINS, pending + below
        else:
            return []
    with _torch.unobserved():
        edges = [torch.autograd.graph.GradientEdge(*edge) for edge in members]
        factors = torch.autograd.grad(loss, edges, retain_graph=True) if edges else ()
    return [_Branch(child, factor=read(factor)) for (child, _), factor in zip(members, factors, strict=True)]


def _opaque(branch: _Branch, read: _Reader) -> Term:
    """Such as the root of a mean, or a mean times a weight that is learnt."""
    inner: dict[Any, Term] = {}
    pending = _edges(branch.node)
    for _ in range(_NEAR):
        node = pending.pop()[0] if pending else None
        if node is not None and all(math.prod(shape) == 1 for shape in _torch.input_shapes(node)):
            with suppress(_Unrecognised, AttributeError):
                if isinstance(found := _expand(_Branch(node), read), Term):
                    inner[node] = found
                    continue
            pending += _edges(node)
    only = next(iter(inner.values())) if len(inner) == 1 else Term(1.0, 1.0, 0, averaged=False, divided=False)
    scale = branch.factor, branch.count
    return Term(only.count, branch.factor, only.size, only.averaged, False, opaque=True, node=branch.node, scale=scale)


def _reduction(node: Any, kind: str, read: _Reader) -> tuple[int, Any] | None:
    """How many values the node reduces, and what it divides their sum by, if anything."""
    if kind in ("Mean", "Sum"):
        shape = _torch.saved(node, "self_sym_sizes")
        return (math.prod(shape), math.prod(shape) if kind == "Mean" else None) if shape else None
    if kind not in (*_NLL_LOSSES, *_ELEMENTWISE_LOSSES, "Nansum"):
        return None
    reduction = _SUM if kind == "Nansum" else _torch.saved(node, "reduction")
    if reduction not in (_MEAN, _SUM):
        raise _Unrecognised
    if kind in _NLL_LOSSES:
        size = _torch.saved(node, "target").numel()
        return size, read(_torch.saved(node, "total_weight")) if reduction == _MEAN else None
    child, index = _edges(node)[0]
    size = math.prod(_torch.input_shapes(child)[index])
    return size, size if reduction == _MEAN else None


def _is_many(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.numel() != 1 or value.is_complex())


def _number(value: Any) -> float:
    if _is_many(value):
        raise _Unrecognised
    with _torch.unobserved():  # A dispatch mode would be handed a saved Python number as a tensor.
        return float(value)


def _number_or_tensor(value: Any) -> Any:
    if isinstance(value, Tensor) and not _is_many(value) and link.is_accelerator(value.device):
        with _torch.unobserved():
            return value.detach().reshape(()).double()
    return _number(value)


def _is_python_number(value: Any) -> bool:
    """Autograd may save one as a tensor, which in type promotion still gives way to any other dtype of its kind."""
    if not isinstance(value, Tensor):
        return True
    if value.ndim or not value.is_cpu or value.dtype not in (torch.float64, torch.int64):
        return False
    with _torch.unobserved():
        smaller = torch.empty((), dtype=torch.float32 if value.is_floating_point() else torch.int32, device="cpu")
        return torch.result_type(value, smaller) is smaller.dtype


class Scalars(_torch.DispatchMode):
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


@dataclass
class Loss:
    """What `compute_loss` returned, checked."""

    value: Tensor
    metrics: dict[str, Any]
    weight: Any
    #: The single numbers that the forward pass computed, if they were recorded.
    scalars: Scalars | None = None
    #: Whatever else it returned.
    objects: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, result: Any, *, training: bool = True) -> "Loss":
        extras = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in extras:
            raise ValueError(f"compute_loss returned the keys {list(extras)}. One of them must be 'loss'.")
        value, weight = extras.pop("loss"), extras.pop("weight", None)
        if not isinstance(value, Tensor):
            raise TypeError(f"The loss must be a scalar tensor, not {type(value).__name__}. Return the tensor itself.")
        if value.numel() != 1:
            raise ValueError(
                f"The loss must be a scalar, but has the shape {tuple(value.shape)}. Reduce it with .mean() or .sum()."
            )
        if training and not value.requires_grad:
            raise ValueError(
                "The loss does not depend on any trainable parameter. Look for .detach(), .item(), "
                "torch.no_grad() or frozen layers on the way to it."
            )
        if weight is not None and not _is_number(weight):
            raise ValueError("'weight' must be one number: the count that the loss is a mean over.")
        metrics = {k: v.detach() if isinstance(v, Tensor) else v for k, v in extras.items() if _is_number(v)}
        objects = {} if training else {name: extra for name, extra in extras.items() if name not in metrics}
        return cls(value, metrics, weight, objects=objects)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
