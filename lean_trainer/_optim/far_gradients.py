"""Sums the gradients of weights that live on the host, on the host."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lean_trainer._memory.host import pinned_like
from lean_trainer._optim import gradients
from lean_trainer._optim.in_backward import on_gradient
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.weights import row_slices


class FarGradients:
    """Every copy is on the stream that computes, so none can overtake another."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        #: This step's gradients, and their norms on the device.
        self.sums: dict[Tensor, Tensor] = {}
        self.norms: dict[Tensor, Tensor] = {}
        self._parameters = dict.fromkeys(parameters)
        self._homes: dict[Tensor, Tensor] = {}
        self._wide = False

    def gathering(self, *, wide: bool, also: Iterable[Tensor] = ()) -> AbstractContextManager[None]:
        """`wide` keeps the sums in fp32."""
        self.sums, self.norms, self._wide = {}, {}, wide
        return on_gradient([*self._parameters, *also], self._add)

    def blank(self, parameter: Tensor) -> Tensor:
        """Gives a parameter a gradient of zeros, where its gradient belongs."""
        if parameter in self._parameters:
            self.sums[parameter] = self._homes[parameter] = pinned_like(parameter).zero_()
            return self.sums[parameter]
        parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def _add(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        grad, parameter.grad = parameter.grad.detach().to_dense(), None
        dtype = full_dtype(grad.dtype) if self._wide else grad.dtype
        if parameter not in self._homes or self._homes[parameter].dtype is not dtype:
            self._homes[parameter] = pinned_like(grad, dtype)
        home, norms = self._homes[parameter], []
        for rows in row_slices(grad):
            total = grad[rows].to(dtype)
            if parameter in self.sums:
                total = home[rows].to(grad.device, non_blocking=True, copy=True).add_(total)
            home[rows].copy_(total, non_blocking=True)
            norms.append(torch.linalg.vector_norm(total, dtype=full_dtype(dtype)))
        self.sums[parameter], self.norms[parameter] = home, gradients.total_norm(norms)
