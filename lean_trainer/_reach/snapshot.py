"""Going back in time: for a trial, a retried step, a microbatch and a recomputed block."""

import copy
import pickle
import random
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._reach.holders import ITEMS, base_of, contents_of, is_same, refill
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.places import Held, Place, Writes

#: A container with more items is copied only once it has been seen to change. Until then its ends are watched.
_COPIED_ITEMS = 1 << 14
_SUSPECTED_BYTES = 64 << 20


class Snapshot:
    """All that the inventories have found, and the random number generators.

    Of large tensors and arrays it copies those that are `written`, if it takes `values`. Other tensors it only watches.
    """

    def __init__(
        self,
        inventories: Sequence[Inventory],
        device: torch.device,
        written: Writes | None = None,
        *,
        generators: Iterable[Any] = (),
        values: bool = True,
    ) -> None:
        self._inventories, self._written = inventories, written
        self._generators = [torch.default_generator, random, np.random, *generators]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._generators += written.generators.values() if written else ()
        self._generators += [generator for each in inventories for generator in each.generators]
        known = {key: v for key, v in written.values.items() if self._place(key)} if written else {}
        known |= {id(value): value for each in inventories for value in each.small_arrays}
        if written and values:  # What a step has made has been in no trial, so it is copied until one leaves it alone.
            named = (pair for each in inventories for pair in each.named)
            known |= {id(value): value for value, name in named if written.places.get(name, _is_modest(value))}
        known = {key: value for key, value in known.items() if values or not isinstance(value, Tensor)}
        known |= {id(tensor): tensor for each in inventories for tensor in each.small}
        self._values = [value for value in known.values() if isinstance(value, Tensor)]
        self._arrays = [value for value in known.values() if not isinstance(value, Tensor)]
        self._watched = [tensor for each in inventories for tensor in (*each.registered, *each.loose)]
        self._take()

    def _place(self, key: int) -> Place | None:
        return next((each.found[key][1] for each in self._inventories if key in each.found), None)

    def _take(self) -> None:
        self._states = list(map(get_state, self._generators))
        self._array_copies = [array.copy() for array in self._arrays]
        self._long: list[Held] = []
        self._ends: list[Held] = []
        changing = self._written.containers if self._written else ()
        for container, place in (pair for each in self._inventories for pair in each.long):
            if not isinstance(container, tuple | frozenset):
                ends = _ends(container)
                self._ends.append(Held(container, ends, ITEMS, place))
                if ends[0] <= _COPIED_ITEMS or id(container) in changing:
                    self._long.append(Held(container, contents_of(container), ITEMS, place))
        with _torch.without_function_modes():
            self._copies = _clones(self._values)
            self._marks = list(map(_torch.version, self._watched))
            with _torch.unobserved() if self._watched else nullcontext():
                self._storages = [tensor.data for tensor in self._watched]

    def changed(self) -> list[Held]:
        """The holders that no longer hold what they did."""
        found = [held for each in self._inventories for held in each.changed()]
        return found + [held for held in self._long if not is_same(contents_of(held.holder), held.contents)]

    def written_in_place(self, *, waiting: bool) -> list[tuple[Any, Place]]:
        """The tensors and arrays whose values have changed, and the long containers of which there is no copy.

        A write through `.data` shows only in the values, and comparing those on a device means `waiting` for it.
        """
        with _torch.without_function_modes(), _torch.unobserved():
            copied = ((t, c) for t, c in zip(self._values, self._copies, strict=True) if waiting or t.is_cpu)
            tensors = [t for t, c in copied if not (torch.equal(t, c) or t.isnan().any())]
        found = [
            *tensors,
            *self._touched(),
            *self.rebound(),
            *self._differing_arrays(),
            *(held.holder for held in self._moved_without_copy()),
        ]
        return [(value, place) for value in found if (place := self._place(id(value)))]

    def _differing_arrays(self) -> list[np.ndarray]:
        pairs = zip(self._arrays, self._array_copies, strict=True)
        return [array for array, before in pairs if array.tobytes() != before.tobytes()]

    def vet(self, changed: Container[int]) -> None:
        """Notes for each named place whether a pass has written there. `changed` has ids."""
        places = self._written.places if self._written else {}
        for value, name in (pair for each in self._inventories for pair in each.named):
            places[name] = places.get(name, False) or id(value) in changed

    def rebound(self) -> list[Tensor]:
        """The tensors that have since been given other storage, by `tensor.data = ...`."""
        return [tensor for tensor, _ in self._rebound()]

    def _rebound(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._watched, self._storages, strict=True)
        return [(tensor, data) for tensor, data in pairs if tensor.data_ptr() != data.data_ptr()]

    def _touched(self) -> list[Tensor]:
        marks = list(map(_torch.version, self._watched))
        pairs = () if marks == self._marks else zip(self._watched, marks, self._marks, strict=True)
        return [tensor for tensor, now, before in pairs if now != before]

    def _moved(self) -> list[Held]:
        return [held for held in self._ends if not _has_ends(held.holder, held.contents)]

    def _moved_without_copy(self) -> list[Held]:
        return [held for held in self._moved() if not any(held.holder is own.holder for own in self._long)]

    def lost(self) -> list[Any]:
        """What has changed and cannot be put back. Later snapshots copy it."""
        copied, touched = set(map(id, self._values)), self._touched()
        tensors = [tensor for tensor in touched if id(tensor) not in copied]
        if self._written is not None:
            self._written.add(tensors)
            self.vet({id(value) for value in (*touched, *self._differing_arrays())})
            self._written.containers.update(id(held.holder) for held in self._moved())
        return [*tensors, *(held.holder for held in self._moved_without_copy() if not _has_only_grown(held))]

    def has_copy_of(self, tensor: Tensor) -> bool:
        return any(tensor is known for known in self._values)

    def restore(self, *, generators: bool = True) -> None:
        for held in self._moved_without_copy():
            if _has_only_grown(held):
                del held.holder[held.contents[0] :]
        self._restore(self.changed(), generators=generators)

    def _restore(self, holders: Iterable[Held], *, generators: bool) -> None:
        for held in holders:
            refill(held.holder, held.contents)
        for array, before in zip(self._arrays, self._array_copies, strict=True):
            array[...] = before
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
        changed = self.changed()
        now = [held._replace(contents=contents_of(held.holder)) for held in changed]
        self._restore(changed, generators=True)
        try:
            yield
        finally:
            present._restore([*present.changed(), *now], generators=True)


def _is_modest(value: Any) -> bool:
    odd = isinstance(value, Tensor) and (value.is_nested or value.is_quantized or value.is_conj() or value.is_meta)
    return not odd and value.nbytes <= _SUSPECTED_BYTES and (not isinstance(value, Tensor) or value.is_contiguous())


def _ends(container: Any) -> tuple[Any, ...]:
    base = base_of(container)
    length = base.__len__(container)
    return (
        (length, base.__getitem__(container, 0), base.__getitem__(container, -1))
        if length and base in (list, deque)
        else (length,)
    )


def _has_ends(container: Any, ends: tuple[Any, ...]) -> bool:
    now = _ends(container)
    return now[0] == ends[0] and is_same(now[1:], ends[1:])


def _has_only_grown(held: Held) -> bool:
    length, *ends = held.contents
    grown = type(held.holder) is list and len(held.holder) > length
    return grown and is_same([held.holder[0], held.holder[length - 1]], ends)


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
