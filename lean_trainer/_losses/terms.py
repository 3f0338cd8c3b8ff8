"""Reads from a loss's autograd graph what it is a mean or a sum over."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory import link

_Reader = Callable[[Any], Any]
_MEAN, _SUM = 1, 2  # torch's codes for a reduction
_LINEAR = frozenset(
    {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "UnsafeView", "Alias", "Squeeze", "Unsqueeze"}
)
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
    """`factor * sum(values) / count`, where `values` has `size` elements."""

    count: float
    factor: float
    size: int
    #: Whether the reduction itself is a mean, and whether the user's code divides its result.
    averaged: bool
    divided: bool
    #: The reduction in the graph.
    node: Any = field(default=None, compare=False, repr=False)


class _Unrecognised(Exception):
    pass


def terms_of(loss: Tensor, *, waiting: bool = True) -> list[Term] | None:
    """The loss as a linear combination of reductions, or None if it is anything else.

    Reading a number waits for the device. Without `waiting`, one that is there stays a tensor.
    """
    try:
        return _walk(loss.grad_fn, 1.0, 1.0, False, 0, _number if waiting else _number_or_tensor)
    except (_Unrecognised, AttributeError):
        return None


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


def _walk(node: Any, count: float, factor: float, divided: bool, depth: int, number: _Reader) -> list[Term]:
    if node is None or depth > 200:
        raise _Unrecognised
    kind = _kind(node)
    inputs = [child for child, _ in node.next_functions]
    live = [child for child in inputs if child is not None]
    reduced = _reduction(node, kind, number)
    if reduced is not None:
        size, own = reduced
        if not (len(live) == 1 and _kind(live[0]) == "Stack" and _holds_scalars(live[0], size)):
            return [Term(count * (1 if own is None else own), factor, size, own is not None, divided, node)]
        live = [child for child, _ in live[0].next_functions if child is not None]
        factor = factor / (own or 1)
    elif kind == "Mul" and len(live) == 1:
        factor = factor * number(_torch.saved(node, "self" if inputs[0] is None else "other"))
    elif kind == "Div" and len(live) == 1 and inputs[0] is not None:
        count, divided = count * number(_torch.saved(node, "other")), True
    elif kind not in _LINEAR and kind not in ("Mean", "Sum"):
        raise _Unrecognised
    return [term for child in live for term in _walk(child, count, factor, divided, depth + 1, number)]


def _reduction(node: Any, kind: str, number: _Reader) -> tuple[int, float | None] | None:
    """How many values the node reduces, and what it divides their sum by."""
    if kind in ("Mean", "Sum"):
        shape = _torch.saved(node, "self_sym_sizes")
        return (math.prod(shape), math.prod(shape) if kind == "Mean" else None) if shape else None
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
    if isinstance(value, Tensor) and (value.numel() != 1 or value.is_complex()):
        raise _Unrecognised
    with _torch.unobserved():  # A dispatch mode would be handed a saved Python number as a tensor.
        return float(value)


def _number_or_tensor(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() and link.is_remote(value.device):
        return value.detach().reshape(()).double()
    return _number(value)


class Totals(_torch.TorchDispatchMode):
    """Keeps each sum that comes to one number, to show what a count was before it was clamped."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _torch.op_name(op) in ("sum", "count_nonzero") and result.numel() == 1:
            self.found.append(result.clone())
        return result
