"""Functions that are recorded whole, because the operators beneath them differ between devices."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from lean_trainer._core import _torch
from lean_trainer._core.tensors import SIXTEEN_BITS


def seed(input: Tensor) -> Tensor:
    """The start of a chain."""
    return input


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, kernels: Any, **options: Any
) -> Tensor:
    if kernels == tuple(_torch.attention_kernels()):
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    with sdpa_kernel(list(kernels)):
        return F.scaled_dot_product_attention(query, key, value, mask, **options)


def dropout(input: Tensor, p: float) -> Tensor:
    """The mask follows the order in memory, which must be the same each time that a tile runs."""
    return F.dropout(input.contiguous(), p)


def frozen_batch_norm(input: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return F.batch_norm(input, mean, variance, weight, bias, eps=eps)


class TiledLinear:
    """`linear` for each tile in turn. It casts the weight once, and adds to the weight's gradient in place."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, total: Callable[[], Tensor] | None) -> None:
        """`total` gives that gradient, if the weight needs one."""
        self.weight, self.total = weight.detach().to(dtype), total

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input, bias = input.to(self.weight.dtype), None if bias is None else bias.to(self.weight.dtype)
        if self.total is None or not weight.requires_grad:
            return F.linear(input, self.weight, bias)
        output: Tensor = _AddsToGradient.apply(input, weight, bias, self)
        return output


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype is left.dtype:
        torch.addmm(total, left, right, out=total)
    elif total.is_cuda and total.dtype is torch.float32 and left.dtype in SIXTEEN_BITS:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _AddsToGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: TiledLinear) -> Tensor:
        ctx.save_for_backward(input)
        ctx.layer = layer
        return F.linear(input, layer.weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input,), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        add_product(ctx.layer.total(), rows.T, input.reshape(-1, input.shape[-1]))
        grad_input = (rows @ ctx.layer.weight).view(input.shape) if needs[0] else None
        return grad_input, None, rows.sum(0) if needs[2] else None, None
