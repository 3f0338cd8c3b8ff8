"""A linear layer and cross-entropy in one, computed for a few tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer._guards import known_row_wise
from lean_trainer.strategies._ambient import Ambient

#: From a chunk's logits and targets to its loss for each token.
TokenLosses = Callable[[Tensor, Tensor], Tensor]


def chunks(tokens: int, weight: Tensor) -> list[slice]:
    """Chunks whose logits are about twice the size of all hidden states, which keeps the products efficient."""
    classes, width = weight.shape
    size = -(-tokens // min(max(classes // (2 * width), 8), 64))
    if size > 64:
        size += -size % 64  # Matrix kernels want aligned sizes.
    return [slice(start, start + size) for start in range(0, tokens, size)]


class ChunkedCrossEntropy(torch.autograd.Function):
    """Returns each token's loss. The backward pass makes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        dtype: torch.dtype,
        losses: TokenLosses,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, target)
        ctx.dtype, ctx.losses = dtype, losses
        operands = weight.to(dtype), None if bias is None else bias.to(dtype)
        with torch.autocast(hidden.device.type, enabled=False), known_row_wise.set():
            parts = chunks(len(hidden), weight)
            return torch.cat([losses(F.linear(hidden[rows].to(dtype), *operands), target[rows]) for rows in parts])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = ctx.saved_tensors
        operands = weight.to(ctx.dtype), None if bias is None else bias.to(ctx.dtype)
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = torch.zeros_like(weight) if needs_weight else None
        grad_bias = torch.zeros_like(bias, dtype=torch.promote_types(bias.dtype, torch.float32)) if needs_bias else None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunks(len(hidden), weight):
                inputs = hidden[rows].to(ctx.dtype)
                logits = F.linear(inputs, *operands).requires_grad_()
                with torch.enable_grad():
                    losses = ctx.losses(logits, target[rows])
                (grad_logits,) = torch.autograd.grad(losses, logits, grad[rows])
                del logits, losses
                if grad_hidden is not None:
                    grad_hidden[rows] = grad_logits @ operands[0]
                if grad_weight is not None and grad_weight.dtype is ctx.dtype:
                    grad_weight.addmm_(grad_logits.T, inputs)
                elif grad_weight is not None:
                    grad_weight += grad_logits.T @ inputs
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(dim=0)
                del grad_logits
        return grad_hidden, grad_weight, grad_bias, None, None, None


def token_losses(
    function: Callable[..., Tensor], finish: Callable[[Tensor], Tensor], ambient: Ambient, options: dict[str, Any]
) -> TokenLosses:
    """`finish` is what the user's code did to the logits, such as a soft cap."""

    def losses(logits: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, ambient.autocast, enabled=ambient.autocast is not None):
            return function(finish(logits), target, reduction="none", **options)

    return losses
