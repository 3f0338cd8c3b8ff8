"""Gradient accumulation for a loop that must see each batch's result before it gives the next."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.tensors import slices
from lean_trainer.engine import Engine, WeightCopy


class CarriedGradients:
    """An fp32 sum beside each weight that trains. It is on the host, unless it is small."""

    def __init__(self, engine: Engine) -> None:
        self._weights, self._sums = engine.weights, WeightCopy("Gradient accumulation", used_in_every_step=True)
        #: The weights that have had a gradient since the last update, by their sum's name. Some may be frozen by now.
        self._filled: dict[str, Tensor] = {}

    def reserve(self) -> None:
        """Before a step, so that its plan leaves room."""
        if not self._weights.trainable().keys() <= self._sums.tensors.keys():
            self._weights.allocate(self._sums, self._weights.trainable())

    def clear(self) -> None:
        self._filled.clear()

    def follow(self, present: Container[Tensor], zeroed: Container[Tensor]) -> None:
        """Does to the sums what hooks have done to their stand-ins."""
        for name, weight in list(self._filled.items()):
            if weight not in present:
                del self._filled[name]
            elif weight in zeroed:
                self._sums.tensors[name].zero_()

    def any_weight(self) -> Tensor | None:
        """One that has a sum."""
        return next(iter(self._filled.values()), None)

    @contextmanager
    def refusing_to_clear(self) -> Iterator[None]:
        """Around a `training_step`, whose `zero_grad` would miss the sums. One small gradient shows such a call."""
        with _torch.without_function_modes():
            bare = [weight for weight in self._filled.values() if weight.grad is None]
        if not bare:
            yield
            return
        with _torch.without_function_modes(), _torch.unobserved():
            weight = min(bare, key=Tensor.numel)
            marker = weight.grad = torch.zeros_like(weight)
            version = _torch.version(marker)
        try:
            yield
        finally:
            with _torch.without_function_modes():
                cleared, weight.grad = weight.grad is not marker or _torch.version(marker) != version, None
        if cleared:
            raise NotImplementedError(
                "training_step clears the gradients while batches accumulate one by one, or adds to them. Remove its "
                "zero_grad(), which Lightning calls for each update, or use torch.autograd.grad in place of backward()."
            )

    def keep(self) -> None:
        for name, parameter in self._weights.trainable().items():
            if parameter.grad is not None:
                total = self._sums.tensors[name]
                _add(total if name in self._filled else total.zero_(), parameter.grad)
                self._filled[name] = parameter

    def hand_over(self) -> None:
        """Adds the sums to the gradients of the last batch."""
        for name, parameter in self._filled.items():
            total, grad = self._sums.tensors[name], parameter.grad
            if not parameter.requires_grad:
                raise NotImplementedError(
                    f"{name} has an accumulated gradient, and is frozen at the update. Freeze it between two updates."
                )
            if grad is None:
                parameter.grad = total.to(parameter.device, copy=True)
            elif grad.is_sparse:
                parameter.grad = grad + total.to_sparse(grad.sparse_dim()).to(grad)
            else:
                _add(grad, total)
        self.clear()


def _add(target: Tensor, source: Tensor) -> None:
    if source.is_sparse:
        target.add_(source.to(target))
        return
    for rows in slices(source, target.device):
        target[rows].add_(source[rows].to(target.device))
