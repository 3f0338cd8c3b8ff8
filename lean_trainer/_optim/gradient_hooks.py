"""Holds the user's gradient hooks back while a gradient is a part, or scaled, and then shows them the whole one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._optim import gradients
from lean_trainer._optim.far_gradients import FarGradients
from lean_trainer._optim.masters import full_dtype
from lean_trainer._reach.holders import GradientHooks, refill


@contextmanager
def held_back(parameters: Sequence[Tensor]) -> Iterator[None]:
    hooks = GradientHooks(parameters, alone=True)
    if not (found := hooks.read()):
        yield
        return
    refill(hooks, {})
    try:
        yield
    finally:
        refill(hooks, found)


def deliver(parameters: Sequence[Tensor], far: FarGradients, factor: Any, *, scaled: bool) -> None:
    """The true gradients are `factor` times those that there are. They come in the order of `parameters`."""
    by_parameter: dict[int, list[tuple[str, Any]]] = {}
    for (at, kind, _), hook in GradientHooks(parameters, alone=True).read().items():
        by_parameter.setdefault(at, []).append((kind, hook))
    for at, hooks in sorted(by_parameter.items()):
        parameter = parameters[at]
        if (stored := far.sums.get(parameter, parameter.grad)) is None:
            continue
        with torch.set_grad_enabled(stored.requires_grad):
            true = stored.to(parameter.device, full_dtype(stored.dtype)) * factor
            overflow = true.sum() * 0 if scaled else None  # A clamp must not hide that the loss scale is too large.
            result = _through(hooks, parameter, true)
            if result is not None:
                result = result / factor if overflow is None or result.is_sparse else result / factor + overflow
        parameter.grad = None
        if result is None:
            far.sums.pop(parameter, None)
            far.norms.pop(parameter, None)
        elif parameter in far.sums:
            stored.copy_(result)
            far.norms[parameter] = torch.linalg.vector_norm(result)
        elif stored.dtype is parameter.dtype:
            parameter.grad = result.to(stored.dtype)
        else:
            gradients.attach({parameter: result.to(stored.dtype)})


def _through(hooks: list[tuple[str, Any]], parameter: Tensor, grad: Tensor) -> Tensor | None:
    handed, accumulated = ([hook for kind, hook in hooks if kind == wanted] for wanted in _torch.TENSOR_HOOKS)
    for hook in handed:
        grad = grad if (changed := hook(grad)) is None else changed
    if not accumulated:
        return grad
    if grad.dtype is parameter.dtype:
        parameter.grad = grad
    else:
        gradients.attach({parameter: grad})
    for hook in accumulated:
        hook(parameter)
    return parameter.grad
