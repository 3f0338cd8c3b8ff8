"""Norms and scaling over gradients of mixed formats."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._optim.masters import SIXTEEN_BITS


def norms(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each gradient's length, in fp32 or better."""
    grads = [p.grad.detach() for p in parameters if p.grad is not None]
    grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    found: list[Tensor] = []
    for dtype, place in dict.fromkeys((grad.dtype, grad.device) for grad in grads):
        same = [grad for grad in grads if grad.dtype is dtype and grad.device == place]
        found += _torch.norms(same, torch.float32 if dtype in SIXTEEN_BITS else None)
    return [norm.cpu() for norm in found] if len({grad.device for grad in grads}) > 1 else found


def total_norm(parts: Sequence[Tensor]) -> Tensor:
    return (
        torch.linalg.vector_norm(torch.stack(list(parts)))
        if parts
        else torch.zeros((), dtype=torch.float32, device="cpu")
    )


def _clipping(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1.0)


def gate(factor: Any, norm: Tensor | None, limit: float | None, *finite: Tensor) -> Tensor:
    """`factor` with the clipping folded in, or NaN unless the norm and the others are finite. Reads nothing."""
    if norm is not None and limit is not None:
        factor = factor * _clipping(norm, limit)
    total = sum((value.detach().reshape(()).float() for value in finite), 0 if norm is None else norm)
    return (total * 0 + factor).float()


def clip_factor(norm: Tensor, limit: float | None) -> float:
    """The factor of `clip_grad_norm_`, to the bit."""
    return 1.0 if limit is None else _clipping(norm, limit).item()


def scale(parameters: Iterable[Tensor], factor: float) -> None:
    grads = [p.grad for p in parameters if p.grad is not None] if factor != 1 else []
    if grads:
        _torch.multiply_all(grads, factor)


def widen(parameters: Iterable[Tensor]) -> None:
    """Makes 16-bit gradients fp32. Autograd then adds to them in fp32."""
    for parameter in parameters:
        grad = parameter.grad
        if grad is not None and grad.dtype in SIXTEEN_BITS and not grad.is_sparse:
            grad.data = grad.data.float()


def attach(grads: Mapping[Tensor, Tensor]) -> None:
    """Gives parameters their gradients, which may be wider than they are."""
    for parameter, grad in grads.items():
        parameter.grad = parameter.new_empty(()).expand(parameter.shape)
        parameter.grad.data = grad


def detach(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    grads = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    clear(grads)
    return grads


def clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
