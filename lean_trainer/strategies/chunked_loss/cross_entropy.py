"""A linear layer and cross-entropy in one, computed for a few tokens at a time by a Triton kernel."""

from functools import cache
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lean_trainer._core import kernels
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.guards import known_row_wise
from lean_trainer._step.lazy.chain import ALIGNMENT
from lean_trainer._step.lazy.cuts import reshapes
from lean_trainer._step.lazy.graph import Operation, Value, upstream
from lean_trainer._step.lazy.primitives import add_product
from lean_trainer._step.lazy.rules import SELECTIONS

NAME = "chunked_loss"


def chunk_size(tokens: int, weight: Tensor, *, fused: bool = False) -> int:
    """A chunk's logits are a few times the size of all hidden states, which keeps the matrix products efficient.

    Fused chunks are larger, or adding to the weight's gradient would take longer than computing it.
    """
    classes, width = weight.shape
    ratio, fewest, most, multiple = (7, 4, 32, 4) if fused else (2, 8, 64, 1)
    size = ceil(tokens / min(max(classes // (ratio * width), fewest), most))
    size = max(size, min(tokens, width // 2) * fused)  # These logits take half as much as the weight.
    size = min(size, max(2 * width, 2048) if fused else max(width // 4, 256))  # However long the sequence is.
    return max(1, size + -size % (ALIGNMENT if size > ALIGNMENT else multiple))


class _ChunkedLinear:
    """A linear layer in `dtype` with `padding` more outputs. It sums the gradients that `needs` asks for in `grads`."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, needs: Any, padding: int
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
        if grad_weight is not None:
            add_product(grad_weight, grad_logits.T, self._inputs)
        if grad_bias is not None:
            grad_bias += grad_logits.sum(dim=0)


def fused_loss(logits: Value, target: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The sum of the tokens' losses and of their weights, or None if the kernel does not apply.

    fp16 is left out because its gradients need the loss scale, which is not known yet.
    """
    if not kernels.usable(logits.device) or target.shape != (logits.shape[0], *logits.shape[2:]):
        return None
    if (found := _head_behind(logits)) is None:
        return None
    head, rearrangements = found
    (_, weight, *rest), dtype = head.inputs, head.named["dtype"]
    classes, smoothing = options["weight"], options.get("label_smoothing", 0.0)
    suits = dtype in (torch.bfloat16, torch.float32) and target.dtype is torch.int64
    plain_classes = classes is None or not (smoothing or classes.requires_grad)
    if not (suits and plain_classes and _works(logits.device, dtype, weight.shape[0])):
        return None
    for value in upstream([logits]):
        value.bypassed = True
    hidden, target = _tokens(head, rearrangements), target.reshape(-1)
    counted = target != options["ignore_index"]
    classes = (
        torch.ones(weight.shape[0], dtype=torch.float32, device=hidden.device) if classes is None else classes.float()
    )
    weights = classes.gather(0, target * counted) * counted  # This also refuses a target that is out of range.
    bias = rest[0].real if rest else None
    losses = _FusedCrossEntropy.apply(hidden, weight.real, bias, target.contiguous(), weights, dtype, smoothing)
    return losses.sum(), weights.sum()


def _head_behind(logits: Value) -> tuple[Operation, list[Value]] | None:
    """The head's call and the views and selections since, unless anything else but a cast has touched the logits."""
    value, classes, rearrangements = logits, 1, list[Value]()
    if not (logits.requires_grad and torch.is_grad_enabled()) or any(map(Value.has_changed, upstream([logits]))):
        return None
    while (operation := value.operation) and operation.name != "linear":
        source = operation.inputs[0]
        if reshapes(operation, value.shape):
            if classes != len(value.shape) - 1 or source.shape[-1] != value.shape[-1]:
                if source.shape != value.shape:
                    return None
            else:
                rearrangements.append(value)
                classes = len(source.shape) - 1
        elif operation.name in SELECTIONS and (dims := operation.dims(value.shape)) and classes in dims[0]:
            rearrangements.append(value)
            classes = dims[0].index(classes)
        elif operation.name not in ("_to_copy", "clone") or value.dtype not in (torch.float32, source.dtype):
            return None
        value = source
    if operation is None or classes != len(value.shape) - 1 or (seed := operation.inputs[0].operation) is None:
        return None
    return (operation, rearrangements[::-1]) if seed.name == "seed" else None


def _tokens(head: Operation, rearrangements: list[Value]) -> Tensor:
    """The head's input, with a row for each row of the logits."""
    seed = head.inputs[0].base
    assert seed is not None
    hidden = seed.real
    for value in rearrangements:
        assert value.operation is not None
        if reshapes(value.operation, value.shape):
            hidden = hidden.reshape(*value.shape[:-1], hidden.shape[-1])
        else:
            hidden = value.operation(hidden, *(index.real for index in value.operation.inputs[1:]))
    return hidden.movedim(1, -1).flatten(0, -2)


def _padding(classes: int) -> int:
    """Such as for GPT-2's 50,257 classes."""
    return 0 if classes % 8 == 0 else -classes % ALIGNMENT


@cache
def _works(device: torch.device, dtype: torch.dtype, classes: int) -> bool:
    def launch() -> None:
        from lean_trainer.strategies.chunked_loss.kernel import cross_entropy, multiply

        logits = torch.zeros(1, classes + _padding(classes), dtype=dtype, device=device)
        zero = torch.zeros(1, device=device)
        cross_entropy(logits, zero.long(), zero, zero, classes, 0.0)
        multiply(logits, zero)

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
            size = chunk_size(len(hidden), weight, fused=True)
            for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
                logits = linear.forward(rows)
                cross_entropy(logits, target[rows], weights[rows], losses[rows], classes, smoothing)
                linear.backward(rows, logits)  # The kernel has turned them into their gradient.
                del logits
        ctx.grads = [linear.grads[0], *(None if grad is None else grad[:classes] for grad in linear.grads[1:])]
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from lean_trainer.strategies.chunked_loss.kernel import multiply

        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise Unsuitable(NAME, "the loss is differentiated more than once")
        return *(None if own is None else multiply(own, grad[:1]) for own in grads), None, None, None, None
