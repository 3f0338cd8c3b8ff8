"""How the gradient of a fetched copy gets back to a weight that lives on the host."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory.host import pinned_like

if TYPE_CHECKING:
    from lean_trainer.strategies._weight_stream import WeightStream


class Shares:
    """A large weight with several uses, such as a tied embedding, has its gradient summed on the host until the last.

    Every copy is on the stream that computes, so none can overtake another.
    """

    def __init__(self, smallest: float) -> None:
        self._smallest = smallest
        self._uses: dict[Tensor, weakref.WeakSet[Any]] = {}
        self._homes: dict[Tensor, Tensor] = {}
        self._waiting: set[Tensor] = set()

    def clear(self) -> None:
        self._uses.clear()
        self._waiting.clear()

    def expect(self, parameter: Tensor, use: Any) -> None:
        if parameter.nbytes > self._smallest:
            self._uses.setdefault(parameter, weakref.WeakSet()).add(use)

    def add(self, parameter: Tensor, use: Any, grad: Tensor) -> Tensor | None:
        if parameter not in self._uses or grad.is_sparse:
            return self._joined(parameter, grad)
        self._uses[parameter].discard(use)
        grad = self._joined(parameter, grad)
        if not any(map(_torch.will_run, self._uses[parameter])):
            return grad
        if parameter not in self._homes:
            with _torch.unobserved():
                self._homes[parameter] = pinned_like(grad)
        self._homes[parameter].copy_(grad, non_blocking=True)
        self._waiting.add(parameter)
        return None

    def _joined(self, parameter: Tensor, grad: Tensor) -> Tensor:
        if parameter not in self._waiting:
            return grad
        self._waiting.remove(parameter)
        return self._homes[parameter].to(grad.device, non_blocking=True, copy=True).add_(grad)


class Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, stream: "WeightStream") -> Tensor:
        ctx.parameter, ctx.shares = parameter, stream.shares
        stream.shares.expect(parameter, ctx)
        return stream.fetch(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return ctx.shares.add(ctx.parameter, ctx, grad), None


class FetchForHook(torch.autograd.Function):
    """A hook's backward pass finds the parameter on the host, where autograd would not deliver a card's gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], stream: "WeightStream") -> Tensor:
        (ctx.parameter,) = boxed
        return stream.fetch(ctx.parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        parameter = ctx.parameter
        if parameter.grad is None:
            parameter.grad = grad.to(parameter.device, copy=True)
        else:
            parameter.grad.add_(grad.to(parameter.device))
        return None, None, None
