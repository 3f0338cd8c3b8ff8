"""A linear layer and a summed cross-entropy whose gradients are made with the loss, so the logits are made once."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer import _kernels
from lean_trainer._errors import Unsuitable
from lean_trainer._guards import known_row_wise

#: Matrix kernels are several times slower on sizes that are not aligned, such as GPT-2's 50,257 classes.
_ALIGNMENT = 64


def fused_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, dtype: torch.dtype, options: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """The sum of the tokens' losses and of their weights, or None if the kernel does not apply.

    fp16 is left out because its gradients need the loss scale, which is not known yet.
    """
    classes, smoothing = options["weight"], options.get("label_smoothing", 0.0)
    suits = dtype in (torch.bfloat16, torch.float32) and target.dtype is torch.int64
    plain_classes = classes is None or not (smoothing or classes.requires_grad)
    if not (suits and plain_classes and _kernels.usable(hidden.device) and _works(hidden.device, dtype, len(weight))):
        return None
    counted = target != options["ignore_index"]
    classes = torch.ones(len(weight), dtype=torch.float32, device=hidden.device) if classes is None else classes.float()
    weights = classes.gather(0, target * counted) * counted  # This also refuses a target that is out of range.
    losses = _FusedCrossEntropy.apply(hidden, weight, bias, target.contiguous(), weights, dtype, smoothing)
    return losses.sum(), weights.sum()


def _padded(classes: int) -> int:
    return classes if classes % 8 == 0 else classes + -classes % _ALIGNMENT


@cache
def _works(device: torch.device, dtype: torch.dtype, classes: int) -> bool:
    def launch() -> None:
        from lean_trainer._kernels.cross_entropy import cross_entropy

        logits, one = torch.zeros(1, _padded(classes), dtype=dtype, device=device), torch.zeros(1, device=device)
        cross_entropy(logits, one.long(), one, one, classes, 0.0)

    return _kernels.works(device, launch)


def _chunks(tokens: int, weight: Tensor) -> list[slice]:
    """With fewer tokens a chunk, adding to the weight's gradient would take longer than computing it."""
    classes, width = weight.shape
    size = -(-tokens // min(max(classes // (7 * width), 4), 32))
    size += -size % (_ALIGNMENT if size > _ALIGNMENT else 4)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class _FusedCrossEntropy(torch.autograd.Function):
    """Returns each token's weighted loss. Only their plain sum may be differentiated."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        weights: Tensor,
        dtype: torch.dtype,
        smoothing: float,
    ) -> Tensor:
        from lean_trainer._kernels.cross_entropy import cross_entropy

        classes, padding = len(weight), _padded(len(weight)) - len(weight)
        matrix = F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)
        offset = None if bias is None else F.pad(bias.to(dtype), (0, padding))
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden, dtype=dtype) if needs_hidden else None
        grad_weight = torch.zeros_like(matrix, dtype=weight.dtype) if needs_weight else None
        grad_bias = torch.zeros(len(matrix), dtype=torch.float32, device=matrix.device) if needs_bias else None
        with torch.autocast(hidden.device.type, enabled=False), known_row_wise.set():
            losses = weights.clone()
            for rows in _chunks(len(hidden), weight):
                inputs = hidden[rows].to(dtype)
                logits = F.linear(inputs, matrix, offset)
                cross_entropy(logits, target[rows], weights[rows], losses[rows], classes, smoothing)
                if grad_hidden is not None:
                    torch.mm(logits, matrix, out=grad_hidden[rows])
                if grad_weight is not None and grad_weight.dtype is dtype:
                    torch.addmm(grad_weight, logits.T, inputs, out=grad_weight)
                elif grad_weight is not None:
                    grad_weight += logits.T @ inputs
                if grad_bias is not None:
                    grad_bias += logits.sum(dim=0)
                del logits
        ctx.grads = [grad_hidden, *(None if grad is None else grad[:classes] for grad in (grad_weight, grad_bias))]
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise Unsuitable("chunked_loss", "the loss is differentiated more than once")
        # A factor with an axis multiplies in fp32. A scalar would first be rounded to the gradient's format.
        return *(None if own is None else own.mul_(grad[:1]) for own in grads), None, None, None, None
