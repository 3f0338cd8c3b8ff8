"""A linear layer and cross-entropy in one, computed for a few tokens at a time, with Triton or in plain torch."""

from functools import cache
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer._core import kernels
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.guards import known_row_wise

NAME = "chunked_loss"
#: Matrix kernels are several times slower on sizes that are not aligned, such as GPT-2's 50,257 classes.
_ALIGNMENT = 64


def chunks(tokens: int, weight: Tensor, *, fused: bool = False) -> list[slice]:
    """A chunk's logits are a few times the size of all hidden states, which keeps the matrix products efficient.

    Fused chunks are larger, or adding to the weight's gradient would take longer than computing it.
    """
    classes, width = weight.shape
    ratio, fewest, most, multiple = (7, 4, 32, 4) if fused else (2, 8, 64, 1)
    size = ceil(tokens / min(max(classes // (ratio * width), fewest), most))
    size += -size % (_ALIGNMENT if size > _ALIGNMENT else multiple)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class _ChunkedLinear:
    """A linear layer in `dtype` with `padding` more outputs. It sums the gradients that `needs` asks for in `grads`."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, needs: Any, padding: int = 0
    ) -> None:
        self._hidden = hidden
        self._weight = F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)
        self._bias = None if bias is None else F.pad(bias.to(dtype), (0, padding))
        self.grads = [
            torch.empty_like(hidden, dtype=dtype) if needs[0] else None,
            torch.zeros_like(self._weight, dtype=weight.dtype) if needs[1] else None,
            hidden.new_zeros(len(self._weight), dtype=torch.promote_types(dtype, torch.float32)) if needs[2] else None,
        ]

    def forward(self, rows: slice) -> Tensor:
        self._inputs = self._hidden[rows].to(self._weight.dtype)
        return F.linear(self._inputs, self._weight, self._bias)

    def backward(self, rows: slice, grad_logits: Tensor) -> None:
        grad_hidden, grad_weight, grad_bias = self.grads
        if grad_hidden is not None:
            torch.mm(grad_logits, self._weight, out=grad_hidden[rows])
        if grad_weight is not None and grad_weight.dtype is grad_logits.dtype:
            torch.addmm(grad_weight, grad_logits.T, self._inputs, out=grad_weight)
        elif grad_weight is not None:
            grad_weight += grad_logits.T @ self._inputs
        if grad_bias is not None:
            grad_bias += grad_logits.sum(dim=0)


class ChunkedCrossEntropy(torch.autograd.Function):
    """Returns each token's loss, which is `losses(logits, target)`. Backward computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, dtype: torch.dtype, losses: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, target)
        ctx.dtype, ctx.losses = dtype, losses
        linear = _ChunkedLinear(hidden, weight, bias, dtype, needs=(False, False, False))
        with torch.autocast(hidden.device.type, enabled=False), known_row_wise.set():
            return torch.cat([losses(linear.forward(rows), target[rows]) for rows in chunks(len(hidden), weight)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = ctx.saved_tensors
        linear = _ChunkedLinear(hidden, weight, bias, ctx.dtype, ctx.needs_input_grad)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunks(len(hidden), weight):
                logits = linear.forward(rows).requires_grad_()
                with torch.enable_grad():
                    losses = ctx.losses(logits, target[rows])
                (grad_logits,) = torch.autograd.grad(losses, logits, grad[rows])
                del logits, losses
                linear.backward(rows, grad_logits)
                del grad_logits
        return *linear.grads, None, None, None


def fused_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, dtype: torch.dtype, options: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """The sum of the tokens' losses and of their weights, or None if the kernel does not apply.

    fp16 is left out because its gradients need the loss scale, which is not known yet.
    """
    classes, smoothing = options["weight"], options.get("label_smoothing", 0.0)
    suits = dtype in (torch.bfloat16, torch.float32) and target.dtype is torch.int64
    plain_classes = classes is None or not (smoothing or classes.requires_grad)
    if not (suits and plain_classes and kernels.usable(hidden.device) and _works(hidden.device, dtype, len(weight))):
        return None
    counted = target != options["ignore_index"]
    classes = torch.ones(len(weight), dtype=torch.float32, device=hidden.device) if classes is None else classes.float()
    weights = classes.gather(0, target * counted) * counted  # This also refuses a target that is out of range.
    losses = _FusedCrossEntropy.apply(hidden, weight, bias, target.contiguous(), weights, dtype, smoothing)
    return losses.sum(), weights.sum()


def _padding(classes: int) -> int:
    return 0 if classes % 8 == 0 else -classes % _ALIGNMENT


@cache
def _works(device: torch.device, dtype: torch.dtype, classes: int) -> bool:
    def launch() -> None:
        from lean_trainer.strategies.chunked_loss.kernel import cross_entropy

        logits = torch.zeros(1, classes + _padding(classes), dtype=dtype, device=device)
        zero = torch.zeros(1, device=device)
        cross_entropy(logits, zero.long(), zero, zero, classes, 0.0)

    return kernels.works(device, launch)


class _FusedCrossEntropy(torch.autograd.Function):
    """Computes the gradients with the loss, so that the logits are computed once.

    It returns each token's weighted loss, and only their plain sum may be differentiated.
    """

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
        from lean_trainer.strategies.chunked_loss.kernel import cross_entropy

        classes = len(weight)
        linear = _ChunkedLinear(hidden, weight, bias, dtype, ctx.needs_input_grad, _padding(classes))
        with torch.autocast(hidden.device.type, enabled=False), known_row_wise.set():
            losses = weights.clone()
            for rows in chunks(len(hidden), weight, fused=True):
                logits = linear.forward(rows)
                cross_entropy(logits, target[rows], weights[rows], losses[rows], classes, smoothing)
                linear.backward(rows, logits)  # The kernel has turned them into their gradient.
                del logits
        ctx.grads = [linear.grads[0], *(None if grad is None else grad[:classes] for grad in linear.grads[1:])]
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise Unsuitable(NAME, "the loss is differentiated more than once")
        # A factor with a dimension multiplies in fp32. A scalar would first be rounded to the gradient's dtype.
        return *(None if own is None else own.mul_(grad[:1]) for own in grads), None, None, None, None
