"""Finds all that a forward pass could change in a model, and tells quickly whether any of it has been replaced."""

import argparse
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._memory.storages import is_ordinary

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_COPYABLE = (dict, list, set, deque, type(nn.Module()._forward_hooks))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
# Larger containers are vocabularies and the like; larger tensors are copied once seen to change.
_LARGE_CONTAINER = 1024
_SMALL_TENSOR_BYTES = 4096
_DEPTH = 5


class Inventory:
    """`written` holds the ids of the tensors that forward passes are known to change."""

    def __init__(self, roots: Iterable[Any], written: Container[int] = ()) -> None:
        #: Each container with a copy of it.
        self.containers: list[tuple[Any, Any]] = []
        #: The tensors whose values are worth a copy, and all parameters and buffers.
        self.values: list[Tensor] = []
        self.registered: list[Tensor] = []
        self.parameters: list[Tensor] = []
        self.generators: list[Any] = []
        self.modules: list[nn.Module] = []
        #: The lists of metrics, which only grow, and may do so without end.
        self.logs: list[list[Any]] = []
        self._written = written
        self._seen: set[int] = set()
        self._views: list[Any] = []
        for root in roots:
            self._visit(root, 0)
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def unchanged(self) -> bool:
        """Runs no Python for each item, so it takes a small part of the time of a new walk."""
        return list(map(len, self._views)) == self._lengths and all(
            map(operator.is_, chain.from_iterable(self._views), self._items)
        )

    @cached_property
    def _numbers(self) -> list[tuple[dict[str, Any], str, Any]]:
        return [(vars(m), key, n) for m in self.modules for key, n in vars(m).items() if type(n) in (int, float)]

    def counters(self) -> "Counters":
        """Call it while the inventory is unchanged."""
        return Counters(self._numbers)

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in _ATOMS or id(value) in self._seen or depth > _DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, Tensor):
            if id(value) in self._written:
                self.values.append(value)
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            if len(value) <= _LARGE_CONTAINER:
                self._note(value, copy=type(value) in _COPYABLE)
                for item in value.values() if isinstance(value, dict) else value:
                    self._visit(item, depth + 1)
        elif _is_plain_object(value):
            self._visit(vars(value), depth)

    def _note(self, container: Any, *, copy: bool) -> None:
        if not isinstance(container, tuple):
            self._views.append(container.values() if isinstance(container, dict) else container)
        if copy:
            self.containers.append((container, container.copy()))

    def _visit_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self.modules.append(module)
        self._note(attributes, copy=True)
        # A model may hook itself on first use and set a flag. Undoing only the flag would hook it twice.
        for name in _torch.HOOK_REGISTRIES:
            self._note(attributes[name], copy=True)
        parameters, buffers, children = (attributes[name] for name in _torch.MODULE_REGISTRIES)
        self._note(children, copy=False)
        self.parameters += [parameter for parameter in parameters.values() if parameter is not None]
        for registry in (parameters, buffers):
            self._note(registry, copy=bool(registry))
            self.registered += filter(is_ordinary, registry.values())
        for buffer in buffers.values():
            if type(buffer) is Tensor and id(buffer) not in self._seen and _is_small(buffer):
                self._seen.add(id(buffer))
                self.values.append(buffer)
        if is_metric(module):
            self.values += [value for value in attributes.values() if type(value) is Tensor]
            self.logs += (lists := [value for value in attributes.values() if type(value) is list])
            self._seen.update(map(id, lists))
        for registry in (parameters, buffers, children):
            for item in registry.values():
                self._visit(item, 0)
        for name in attributes.keys() - _MODULE_INTERNALS:
            self._visit(attributes[name], 1)


class Stocktaker:
    """Gives the inventory of the same roots again and again, and walks them only after a change."""

    def __init__(self, roots: Sequence[Any], written: dict[int, Any]) -> None:
        self._roots, self._written = roots, written
        self.last: Inventory | None = None
        self._known = 0

    def __call__(self) -> Inventory:
        self.forget_if_changed()
        if self.last is None:
            self.last, self._known = Inventory(self._roots, self._written), len(self._written) + len(self._roots)
        return self.last

    def forget_if_changed(self) -> None:
        """An old inventory keeps alive whatever has been replaced."""
        if self.last is not None and not (
            self._known == len(self._written) + len(self._roots) and self.last.unchanged()
        ):
            self.last = None


class Counters:
    """The numbers among the modules' attributes."""

    def __init__(self, found: list[tuple[dict[str, Any], str, Any]]) -> None:
        self._found = found

    def rewind(self) -> None:
        for attributes, key, number in self._found:
            attributes[key] = number


def is_metric(value: object) -> bool:
    """Whether it gathers a figure over many calls, as those of torchmetrics do."""
    kind = type(value)
    return hasattr(kind, "compute") and hasattr(kind, "update") and hasattr(kind, "reset")


def _is_small(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and tensor.is_contiguous()
    return dense and tensor.nbytes <= _SMALL_TENSOR_BYTES and not tensor.is_inference()


def _is_plain_object(value: Any) -> bool:
    """Configurations and caches, but not loggers, locks, optimizers or the trainer itself."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    if callable(value) or type(getattr(value, "__dict__", None)) is not dict:
        return False
    homes = {cls.__module__.partition(".")[0] for cls in type(value).__mro__[:-1]} - {"abc", "typing"}
    return not (homes & {"torch", "lean_trainer"} or homes & sys.stdlib_module_names)
