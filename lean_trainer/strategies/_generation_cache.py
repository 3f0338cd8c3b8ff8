"""Keeps a decoder's key-value cache empty, where only its own forward pass has made it.

The model's `use_cache` stays as it is. It also decides other things, such as whether packed documents are masked.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from lean_trainer._patching import Switch, can_patch, patched


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def decoders_of(model: nn.Module) -> list[nn.Module]:
    """The modules that may make a cache for a list of layers below them."""
    return [
        module
        for module in model.modules()
        if getattr(vars(module).get("config"), "use_cache", None) is True
        and can_patch(module)
        and any(isinstance(inner, nn.ModuleList) for inner in module.modules())
    ]


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_layer else _layers_of(child)


class _Calls:
    def __init__(self) -> None:
        #: On in a pass of the step, inside a decoder, and inside one whose caller has no wish for a cache.
        self.in_step, self.in_decoder, self.withholding = Switch(), Switch(), Switch()


@contextmanager
def cache_withheld(
    model: nn.Module, allowed: Callable[[], bool]
) -> Iterator[Callable[[], AbstractContextManager[Any]]]:
    """Gives the context for the forward passes in which that happens, if it is `allowed` by then."""
    calls, decoders = _Calls(), decoders_of(model)
    with ExitStack() as stack:
        for layer in dict.fromkeys(layer for decoder in decoders for layer in _layers_of(decoder) if can_patch(layer)):
            stack.enter_context(patched(layer, _layer, calls))
        for decoder in decoders:
            stack.enter_context(patched(decoder, _decoder, calls))
        yield lambda: calls.in_step.set(allowed())


def _decoder(calls: _Calls, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if calls.in_decoder.on or not calls.in_step.on:
        return forward(*args, **kwargs)
    wanted = bool(kwargs.get("use_cache")) or any(map(is_cache, (*args, *kwargs.values())))
    with calls.in_decoder.set(), calls.withholding.set(not wanted):
        output = forward(*args, **kwargs)
    if wanted:
        return output
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        caches = {name: None for name, value in vars(output).items() if is_cache(value)}
        return dataclasses.replace(output, **caches) if caches else output
    return tuple(None if is_cache(item) else item for item in output) if type(output) is tuple else output


def _layer(calls: _Calls, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if calls.withholding.on:
        args = tuple(None if is_cache(value) else value for value in args)
        kwargs = {name: None if is_cache(value) else value for name, value in kwargs.items()}
    return forward(*args, **kwargs)
