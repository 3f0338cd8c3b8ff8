"""Going back in time: for a trial, a retried step and a recomputed block."""

import argparse
import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer import _torch

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
# Larger containers are vocabularies and the like; larger tensors are copied once seen to change.
_LARGE_CONTAINER = 1024
_SMALL_TENSOR_BYTES = 4096
_DEPTH = 5


class Snapshot:
    """The state that a forward pass can change: attributes, buffers and random number generators.

    `written` holds, by id, the tensors and generators that forward passes are known to change.
    """

    def __init__(self, roots: Iterable[Any], device: torch.device, written: Mapping[int, Any] | None = None) -> None:
        self._written = written or {}
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._values: list[tuple[Tensor, Tensor]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._registered: list[Tensor] = []
        defaults = [torch.default_generator, random, np.random]
        if device.type == "cuda":
            defaults.append(torch.cuda.default_generators[device.index])
        for generator in (*defaults, *(g for g in self._written.values() if isinstance(g, GENERATORS))):
            self._visit_generator(generator)
        for root in roots:
            self._visit(root, 0)
        self._storages = _storages(self._registered)
        self._marks = [_torch.version(tensor) for tensor in self._registered]

    def rebound(self) -> list[Tensor]:
        """The parameters and buffers that have since been given other storage, by `tensor.data = ...`."""
        return [tensor for tensor, data in self._storages if tensor.data_ptr() != data.data_ptr()]

    def lost(self) -> list[Tensor]:
        """Those that have been written to in place, and of which there is no copy."""
        changed = [t for t, mark in zip(self._registered, self._marks, strict=True) if _torch.version(t) != mark]
        return [tensor for tensor in changed if not self.has_copy_of(tensor)]

    def has_copy_of(self, tensor: Tensor) -> bool:
        return any(tensor is known for known, _ in self._values)

    def restore(self, *, generators: bool = True) -> None:
        for container, contents in self._containers:
            _refill(container, contents)
        for tensor, data in self._storages:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        for tensor, value in self._values:
            tensor.data.copy_(value)  # Through `.data`, so that a graph that saved it stays valid.
        if generators:
            for generator, state in self._generators:
                _set_state(generator, state)

    def generators_moved(self) -> bool:
        return any(_as_bytes(_get_state(g)) != _as_bytes(s) for g, s in self._generators)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Runs code in this snapshot's past, and comes back to the present."""
        present = object.__new__(Snapshot)
        present._containers = [(container, container.copy()) for container, _ in self._containers]
        present._values = [(tensor, tensor.detach().clone()) for tensor, _ in self._values]
        present._generators = [(generator, _get_state(generator)) for generator, _ in self._generators]
        present._storages = _storages(self._registered)
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in _ATOMS or id(value) in self._seen or depth > _DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, Tensor):
            if id(value) in self._written:
                self._values.append((value, value.detach().clone()))
        elif isinstance(value, GENERATORS):
            self._visit_generator(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            if len(value) <= _LARGE_CONTAINER:
                if type(value) in _COPYABLE:
                    self._containers.append((value, value.copy()))  # type: ignore[union-attr]
                for item in value.values() if isinstance(value, dict) else value:
                    self._visit(item, depth + 1)
        elif _is_plain_object(value):
            self._visit(vars(value), depth)

    def _visit_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._containers.append((attributes, attributes.copy()))
        # A model may hook itself on first use and set a flag. Undoing only the flag would hook it twice.
        self._containers += [(attributes[name], attributes[name].copy()) for name in _torch.HOOK_REGISTRIES]
        parameters, buffers, children = (attributes[name] for name in _torch.MODULE_REGISTRIES)
        for registry in filter(None, (parameters, buffers)):
            self._containers.append((registry, registry.copy()))
            self._registered += [t for t in registry.values() if type(t) in _ORDINARY and t.layout is torch.strided]
        for buffer in buffers.values():
            if type(buffer) is Tensor and id(buffer) not in self._seen and _is_small(buffer):
                self._seen.add(id(buffer))
                self._values.append((buffer, buffer.detach().clone()))
        for registry in (parameters, buffers, children):
            for item in registry.values():
                self._visit(item, 0)
        for name in attributes.keys() - _MODULE_INTERNALS:
            self._visit(attributes[name], 1)

    def _visit_generator(self, generator: Any) -> None:
        self._generators.append((generator, _get_state(generator)))


GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ORDINARY = (Tensor, nn.Parameter)
_COPYABLE = (dict, list, set, deque, type(nn.Module()._forward_hooks))


def _storages(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    with _torch.unobserved() if tensors else nullcontext():
        return [(tensor, tensor.data) for tensor in tensors]


def _is_small(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and tensor.is_contiguous()
    return dense and tensor.nbytes <= _SMALL_TENSOR_BYTES and not tensor.is_inference()


def counters(model: nn.Module) -> Callable[[], None]:
    """Returns a function that winds the numbers among the modules' attributes back to what they are now."""
    found = [(vars(m), key, n) for m in model.modules() for key, n in vars(m).items() if type(n) in (int, float)]

    def rewind() -> None:
        for attributes, key, number in found:
            attributes[key] = number

    return rewind


def _is_plain_object(value: Any) -> bool:
    """Configurations and caches, but not loggers, locks, optimizers or the trainer itself."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    if callable(value) or type(getattr(value, "__dict__", None)) is not dict:
        return False
    homes = {cls.__module__.partition(".")[0] for cls in type(value).__mro__[:-1]} - {"abc", "typing"}
    return not (homes & {"torch", "lean_trainer"} or homes & sys.stdlib_module_names)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        if container.keys() != contents.keys() or not all(map(operator.is_, container.values(), contents.values())):
            container.clear()
            container.update(contents)
    elif len(container) != len(contents) or not all(map(operator.is_, container, contents)):
        container.clear()
        refill: Callable[[Any], None] = container.update if isinstance(container, set) else container.extend
        refill(contents)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.clone_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        with _torch.unobserved():
            generator.set_state(state.get_state())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, torch.Generator):
        with _torch.unobserved():
            return state.get_state().numpy().tobytes()
    return pickle.dumps(state)
