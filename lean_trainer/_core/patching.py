"""Changing a module's `forward` for a while."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lean_trainer._core import _torch


@contextlib.contextmanager
def patched(module: nn.Module, around: Callable[..., Any], *bound: Any) -> Iterator[None]:
    """Makes `module.forward(...)` call `around(*bound, module, forward, ...)`.

    A partial of a top-level function keeps names, pickling and deepcopy working; a wrapper module or a
    closure would not.
    """
    forward = vars(module).get("forward") or functools.partial(type(module).forward, module)
    replacement = functools.partial(around, *bound, module, forward)
    with contextlib.suppress(TypeError, ValueError):
        replacement.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
    previous, vars(module)["forward"] = vars(module).get("forward"), replacement
    try:
        yield
    finally:
        if previous is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = previous


@contextlib.contextmanager
def patched_as_method(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """As `patched`, for a module that may be inside a compiled block.

    `torch.compile` tells partials apart by identity, and would compile every block anew. A method is one function.
    """
    is_first = "forward" not in vars(module)
    with patched(module, around):
        if is_first:
            vars(module)["forward"] = types.MethodType(_method(around), module)
        yield


@functools.cache
def _method(around: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(self, functools.partial(type(self).forward, self), *args, **kwargs)

    return forward


def without_numbers(name: str) -> str:
    """The same for the modules that have one place in each of a list's blocks."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def can_patch(module: nn.Module) -> bool:
    """False for TorchScript, whose `forward` is not a Python function."""
    return inspect.isfunction(_torch.forward_of(module))


class Switch:
    """Tells a patch whether the step is calling, or a hook that should see the plain model."""

    def __init__(self) -> None:
        self.on = False

    @contextlib.contextmanager
    def set(self, on: bool = True) -> Iterator[None]:
        before, self.on = self.on, on
        try:
            yield
        finally:
            self.on = before
