"""Going back in time: for a trial, a retried step and a recomputed block."""

import copy
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._inventory import GENERATORS, Inventory


class Snapshot:
    """The state that a forward pass can change: attributes, buffers and random number generators.

    `written` holds, by id, the tensors and generators that forward passes are known to change.
    """

    def __init__(
        self, inventories: Sequence[Inventory], device: torch.device, written: Mapping[int, Any] | None = None
    ) -> None:
        generators = [torch.default_generator, random, np.random]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        generators += [g for g in (written or {}).values() if not isinstance(g, Tensor) and isinstance(g, GENERATORS)]
        self._inventories = inventories
        self._generators = generators + [g for inventory in inventories for g in inventory.generators]
        self._values = [tensor for inventory in inventories for tensor in inventory.values]
        self._registered = [tensor for inventory in inventories for tensor in inventory.registered]
        self._take()

    def _take(self) -> None:
        self._states = list(map(get_state, self._generators))
        self._logs = [(log, len(log)) for inventory in self._inventories for log in inventory.logs]
        with _torch.without_function_modes():
            self._copies = _clones(self._values)
            self._marks = list(map(_torch.version, self._registered))
            with _torch.unobserved() if self._registered else nullcontext():
                self._storages = [tensor.data for tensor in self._registered]

    def rebound(self) -> list[Tensor]:
        """The parameters and buffers that have since been given other storage, by `tensor.data = ...`."""
        return [tensor for tensor, _ in self._rebound()]

    def _rebound(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._registered, self._storages, strict=True)
        return [(tensor, data) for tensor, data in pairs if tensor.data_ptr() != data.data_ptr()]

    def lost(self) -> list[Tensor]:
        """Those that have been written to in place, and of which there is no copy."""
        changed = [t for t, mark in zip(self._registered, self._marks, strict=True) if _torch.version(t) != mark]
        copied = set(map(id, self._values))
        return [tensor for tensor in changed if id(tensor) not in copied]

    def has_copy_of(self, tensor: Tensor) -> bool:
        return any(tensor is known for known in self._values)

    def restore(self, *, generators: bool = True) -> None:
        self._restore(self._changed_containers(), generators=generators)

    def _changed_containers(self) -> list[tuple[Any, Any]]:
        return [pair for inventory in self._inventories if not inventory.unchanged() for pair in inventory.containers]

    def _restore(self, containers: Iterable[tuple[Any, Any]], *, generators: bool) -> None:
        for container, contents in containers:
            _refill(container, contents)
        for log, length in self._logs:
            del log[length:]
        with _torch.without_function_modes():
            for tensor, data in self._rebound():
                tensor.data = data
            for group in _alike(self._values):  # Through `.data`, so that a graph that saved one stays valid.
                _torch.copy_all([self._values[at].data for at in group], [self._copies[at] for at in group])
        if generators:
            for generator, state in zip(self._generators, self._states, strict=True):
                set_state(generator, state)

    def generators_moved(self) -> bool:
        pairs = zip(self._generators, self._states, strict=True)
        return any(_as_bytes(get_state(generator)) != _as_bytes(state) for generator, state in pairs)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Runs code in this snapshot's past, and comes back to the present."""
        present = copy.copy(self)
        present._take()
        changed = self._changed_containers()
        now = [(container, container.copy()) for container, _ in changed]
        self._restore(changed, generators=True)
        try:
            yield
        finally:
            present._restore([*self._changed_containers(), *now], generators=True)


def _alike(tensors: list[Tensor]) -> Iterable[list[int]]:
    """The positions of tensors that one kernel can take together."""
    groups: dict[object, list[int]] = {}
    for at, tensor in enumerate(tensors):
        groups.setdefault((tensor.dtype, tensor.device), []).append(at)
    return groups.values()


def _clones(tensors: list[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    with torch.no_grad():
        for group in _alike(tensors):
            _torch.copy_all([clones[at] for at in group], [tensors[at] for at in group])
    return clones


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        if container.keys() != contents.keys() or not all(map(operator.is_, container.values(), contents.values())):
            container.clear()
            container.update(contents)
    elif len(container) != len(contents) or not all(map(operator.is_, container, contents)):
        container.clear()
        refill: Callable[[Any], None] = container.update if isinstance(container, set) else container.extend
        refill(contents)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.clone_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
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
