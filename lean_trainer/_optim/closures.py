"""Finds out what an optimizer does with a closure, by handing one to a miniature of it."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim import gradients
from lean_trainer._optim.groups import step_with
from lean_trainer._optim.miniature import Miniature, wave
from lean_trainer._reach.snapshot import Snapshot


class ClosureUse(Enum):
    #: `backward(); step()` is all that it needs.
    NONE = auto()
    #: It takes a closure that its first steps do not call. A later step may.
    UNCALLED = auto()
    #: `step(closure)`, with a first call at the weights as they are, as in L-BFGS.
    FIRST = auto()
    #: `step(closure)`, with a first call after it has moved the weights.
    AFTER_MOVING = auto()
    #: `backward(); step(closure)`, as in sharpness-aware minimisation.
    AFTER_GRADIENT = auto()


@dataclass
class _Run:
    #: Their bytes, which take none of the device's memory.
    weights: list[bytes] = field(default_factory=list)
    #: How often each step called the closure.
    calls: list[int] = field(default_factory=list)
    moved_first: bool = False
    read_loss: bool = False

    def agrees_with(self, other: "_Run | None") -> bool:
        return other is not None and self.weights == other.weights


class _WatchedLoss(Tensor):
    """Tells its run when anything is computed from it."""

    run: _Run

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for loss in tensors_in((args, kwargs)):
            if isinstance(loss, cls):
                loss.run.read_loss = True
        with _torch.as_plain_tensors():
            return function(*args, **(kwargs or {}))


def closure_use(optimizer: Optimizer, device: torch.device, steps: int) -> ClosureUse:
    declared = inspect.signature(type(optimizer).step).parameters.get("closure")
    start = Snapshot((), device)

    def run(keep_state: bool, *, handed: bool, closure: bool) -> _Run | None:
        with start.revisited(), suppress(Exception):
            return _run(Miniature(optimizer, device, (), keep_state, False), steps, handed=handed, closure=closure)
        return None

    for keep_state in (False, True):
        if (both := run(keep_state, handed=True, closure=True)) is None:
            continue
        if not any(both.calls):
            return ClosureUse.UNCALLED if declared else ClosureUse.NONE
        if not both.agrees_with(run(keep_state, handed=False, closure=True)):
            return ClosureUse.AFTER_GRADIENT
        if both.moved_first:
            return ClosureUse.AFTER_MOVING
        only_once = set(both.calls) == {1} and not both.read_loss
        needless = only_once and both.agrees_with(run(keep_state, handed=True, closure=False))
        return ClosureUse.NONE if needless else ClosureUse.FIRST
    # No miniature of it runs with a closure, which leaves only what it declares.
    if declared is None or declared.default is not inspect.Parameter.empty:
        return ClosureUse.NONE
    return ClosureUse.FIRST if isinstance(optimizer, torch.optim.LBFGS) else ClosureUse.AFTER_GRADIENT


def _run(miniature: Miniature, steps: int, *, handed: bool, closure: bool) -> _Run:
    """Beside a closure, the gradient that is `handed` over is that of another loss, so that its use shows."""
    weights, run = list(miniature.real), _Run()

    @torch.no_grad()
    def backward(phase: int) -> Tensor:
        gradients.clear(weights)
        grads = [wave(weight.shape, weight.dtype, weight.device, phase).add_(weight) for weight in weights]
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        return torch.stack([torch.linalg.vector_norm(grad).double() ** 2 for grad in grads]).sum() / 2

    def evaluate() -> Tensor:
        run.moved_first |= not run.calls[-1] and _bytes_of(weights) != run.weights
        run.calls[-1] += 1
        loss = backward(len(run.calls))
        with _torch.unobserved():
            watched = loss.as_subclass(_WatchedLoss)
        watched.run = run
        return watched

    for step in range(1, steps + 1):
        run.calls.append(0)
        run.weights = _bytes_of(weights)
        if handed:
            backward(-step if closure else step)
        step_with(miniature.optimizer, evaluate if closure else None)
        gradients.clear(weights)
    run.weights = _bytes_of(weights)
    return run


def _bytes_of(weights: list[Tensor]) -> list[bytes]:
    return [weight.numpy(force=True).tobytes() for weight in weights]
