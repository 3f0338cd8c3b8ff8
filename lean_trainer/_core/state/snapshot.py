"""Puts a step's state back as it was: for a trial, a retried step, a microbatch and a recomputed block."""

import copy
from collections import deque
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer._core import _torch, rng
from lean_trainer._core.state.holders import (
    ATOMS,
    ATTRIBUTES,
    ITEMS,
    LINKS,
    Variables,
    base_of,
    contents_of,
    holders_of,
    is_same,
    refill,
)
from lean_trainer._core.state.reachable import Held, Place, ReachableState, Writes, is_metric, length_of
from lean_trainer._core.tensors import HOST

#: A container with more items is copied only once it has been seen to change. Until then its ends are watched.
_COPIED_ITEMS = 1 << 14
#: Up to this size, a tensor or an array that has been in no trial is copied until a pass has left it alone.
_UNTRIED_BYTES = 64 << 20


class Snapshot:
    """All that the walks have found, and the random number generators.

    Of large tensors and arrays it copies those that are `written`, if it takes `values`. Other tensors it only watches.
    """

    def __init__(
        self,
        walks: Sequence[ReachableState],
        device: torch.device,
        written: Writes | None = None,
        *,
        generators: Iterable[Any] = (),
        values: bool = True,
    ) -> None:
        self._walks, self._written = walks, (written := written or Writes())
        self._generators = [*rng.of_process().values(), *generators]
        if device.type == "cuda":
            self._generators.append(rng.default_generator(device))
        self._generators += [*written.generators.values(), *(g for walk in walks for g in walk.generators)]
        large = [value for key, value in written.values.items() if self._place(key)]
        if values:
            large += [v for walk in walks for v, name in walk.named if written.places.get(name, _is_cheap_to_copy(v))]
        copied = [value for value in large if values or not isinstance(value, Tensor)]
        copied += [value for walk in walks for value in (*walk.small_arrays, *walk.small)]
        self._copied = {id(value): value for value in copied if id(value) not in written.sharded}
        self._watched = [t for walk in walks for t in (*walk.registered, *walk.loose) if id(t) not in written.sharded]
        self.take()

    def _place(self, key: int) -> Place | None:
        return next((walk.found[key][1] for walk in self._walks if key in walk.found), None)

    def take(self) -> None:
        """Copies the present values. The walks have their own copies of all but the long containers."""
        self._states = [(generator, rng.get_state(generator)) for generator in self._generators]
        self._arrays = [(value, value.copy()) for value in self._copied.values() if not isinstance(value, Tensor)]
        self._ends, self._long = list[_Ends](), dict[int, Held]()
        for container, place in (pair for walk in self._walks for pair in walk.long):
            if not isinstance(container, tuple | frozenset):
                self._ends.append(_Ends(container))
                if length_of(container) <= _COPIED_ITEMS or id(container) in self._written.containers:
                    self._long[id(container)] = Held(container, contents_of(container), ITEMS, place)
        with _torch.without_function_modes():
            self._groups = _copy_in_groups(value for value in self._copied.values() if isinstance(value, Tensor))
            self._versions = list(map(_torch.version, self._watched))
            with _torch.unobserved() if self._watched else nullcontext():
                self._storages = [tensor.data for tensor in self._watched]

    def changed(self) -> list[Held]:
        """The holders that no longer hold what they did."""
        return [*(held for walk in self._walks for held in walk.changed()), *filter(Held.differs, self._long.values())]

    def written_in_place(self, *, waiting: bool) -> list[Place]:
        """The tensors and arrays whose values have changed, and the long containers of which there is no copy.

        A write through `.data` shows only in the values, and comparing those on a device means `waiting` for it.
        """
        with _torch.without_function_modes(), _torch.unobserved():
            pairs = (pair for group in self._groups for pair in zip(*group, strict=True))
            found = [t for t, old in pairs if (waiting or t.is_cpu) and not (torch.equal(t, old) or t.isnan().any())]
        containers = [ends.container for ends in self._moved_without_copy()]
        values = (*found, *self._touched(), *self.rebound(), *self._differing_arrays(), *containers)
        return [place for value in values if (place := self._place(id(value)))]

    def _differing_arrays(self) -> list[np.ndarray]:
        return [array for array, before in self._arrays if array.tobytes() != before.tobytes()]

    def rebound(self) -> dict[Tensor, Tensor]:
        """The tensors that have since been given other storage, by `tensor.data = ...`, with their old data."""
        pairs = zip(self._watched, self._storages, strict=True)
        return {tensor: data for tensor, data in pairs if tensor.data_ptr() != data.data_ptr()}

    def _touched(self) -> list[Tensor]:
        versions = list(map(_torch.version, self._watched))
        pairs = () if versions == self._versions else zip(self._watched, versions, self._versions, strict=True)
        return [tensor for tensor, now, before in pairs if now != before]

    def _moved_without_copy(self) -> list["_Ends"]:
        return [ends for ends in self._ends if id(ends.container) not in self._long and ends.moved()]

    def note_writes(self, changed: Container[int]) -> None:
        """Notes for each named place whether a pass has written there. `changed` has ids."""
        for value, name in (pair for walk in self._walks for pair in walk.named):
            self._written.places[name] = self._written.places.get(name, False) or id(value) in changed

    def lost(self) -> list[Any]:
        """What has changed and cannot be put back. Later snapshots copy it."""
        touched = self._touched()
        tensors = [tensor for tensor in touched if not self.has_copy_of(tensor)]
        self._written.add(tensors)
        self.note_writes({id(value) for value in (*touched, *self._differing_arrays())})
        self._written.containers.update(id(ends.container) for ends in self._ends if ends.moved())
        return [*tensors, *(ends.container for ends in self._moved_without_copy() if not ends.only_grown())]

    def has_copy_of(self, tensor: Tensor) -> bool:
        return id(tensor) in self._copied

    def restore(self, *, generators: bool = True) -> None:
        for ends in filter(_Ends.only_grown, self._moved_without_copy()):
            del ends.container[ends.length :]
        self.put_back(self.changed(), generators=generators)

    def put_back(self, holders: Iterable[Held], *, generators: bool = True) -> None:
        """Refills these holders, and restores all that `take` has copied of tensors and arrays."""
        for held in holders:
            refill(held.holder, held.contents)
        for array, before in self._arrays:
            array[...] = before
        with _torch.without_function_modes():
            for tensor, data in self.rebound().items():
                tensor.data = data
            for tensors, copies in self._groups:  # Through `.data`, so that a graph that saved one stays valid.
                _torch.copy_all([tensor.data for tensor in tensors], copies)
        for generator, state in self._states if generators else ():
            rng.set_state(generator, state)

    def generators_moved(self) -> bool:
        return any(rng.as_bytes(rng.get_state(generator)) != rng.as_bytes(state) for generator, state in self._states)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Runs code in this snapshot's past, and comes back to the present."""
        present = copy.copy(self)
        present.take()
        changed = self.changed()
        now = [replace(held, contents=contents_of(held.holder)) for held in changed]
        self.put_back(changed)
        try:
            yield
        finally:
            present.put_back([*present.changed(), *now])


class _Ends:
    """Watches a long container by its length and, if it is a sequence, its first and last item."""

    def __init__(self, container: Any) -> None:
        self.container, self.length = container, length_of(container)
        self._items = self._read()

    def _read(self) -> list[Any]:
        base = base_of(self.container)
        positions = (0, self.length - 1) if self.length and base in (list, deque) else ()
        return [base.__getitem__(self.container, at) for at in positions]

    def moved(self) -> bool:
        return length_of(self.container) != self.length or not is_same(self._read(), self._items)

    def only_grown(self) -> bool:
        return type(self.container) is list and len(self.container) > self.length and is_same(self._read(), self._items)


def _is_cheap_to_copy(value: Any) -> bool:
    odd = isinstance(value, Tensor) and (value.is_nested or value.is_quantized or value.is_conj() or value.is_meta)
    return not odd and value.nbytes <= _UNTRIED_BYTES and (not isinstance(value, Tensor) or value.is_contiguous())


def _copy_in_groups(tensors: Iterable[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Each group of tensors that one kernel can take together, with their copies."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    pairs = [(group, [torch.empty_like(tensor) for tensor in group]) for group in groups.values()]
    with torch.no_grad():
        for group, copies in pairs:
            _torch.copy_all(copies, group)
    return pairs


class _Replay:
    """Stands in for an iterator in its `holders`, until real steps have taken the items that trials drew."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source, self.holders = source, list[Any]()
        #: How many items a trial has taken. None outside trials.
        self.taken: int | None = None
        #: Each with the generators before and after it was drawn, since a loader may shuffle or augment.
        self._items: list[tuple[Any, Snapshot, Snapshot]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "source"), name)

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> Any:
        if self.taken is None and not self._items:
            return next(self.source)
        if self.taken == len(self._items):
            before = Snapshot((), HOST)
            self._items.append((next(self.source), before, Snapshot((), HOST)))
        item, before, after = self._items.pop(0) if self.taken is None else self._items[self.taken]
        if not before.generators_moved():
            after.restore()
        self.seek(None if self.taken is None else self.taken + 1)
        return item

    def seek(self, taken: int | None) -> None:
        self.taken = taken
        if taken is None and not self._items:
            for holder in self.holders:
                _swap(holder, self, self.source)


def _swap(holder: Any, old: Any, new: Any) -> None:
    contents = contents_of(holder)
    for key, item in contents.items() if isinstance(contents, dict) else enumerate(contents):
        if item is old:
            (holder.write if isinstance(holder, Variables) else holder.__setitem__)(key, new)


@contextmanager
def replaying(walks: list[ReachableState]) -> Iterator[list[Place]]:
    """Around a trial. Afterwards, the list has the places of the iterators that it has drawn from."""
    replays = {id(v.source): (v, place) for walk in walks for v, place in walk.found.values() if type(v) is _Replay}
    for source, place, holder in (entry for walk in walks for entry in walk.iterators):
        replay, _ = replays.setdefault(id(source), (_Replay(source), place))
        replay.holders.append(holder)
        _swap(holder, source, replay)
    drawn, outer = list[Place](), {replay: replay.taken for replay, _ in replays.values()}
    for replay, taken in outer.items():
        replay.seek(taken or 0)
    try:
        yield drawn
    finally:
        drawn += [place for replay, place in replays.values() if replay.taken]
        for replay, taken in outer.items():
            replay.seek(taken)


_DELETED, _MAX_DEPTH = object(), 8


class Rewinder:
    """A write that does not depend on the rows, such as a count of calls, then happens once for the batch.

    Any other write is a `fault`. Metrics are left to add up, and so are a norm's statistics, which fidelity governs.
    """

    def __init__(self, walks: Sequence[ReachableState], device: torch.device, written: Writes) -> None:
        self._past = Snapshot(walks, device, written, values=False)
        self._changed: list[Held] = []
        #: What the first pass has written, by the name of its place.
        self.writes: dict[str, Any] | None = None
        self.fault = ""

    def rewind(self) -> None:
        for held in self._changed:
            refill(held.holder, held.contents)

    def note_pass(self, *, waiting: bool = True) -> None:
        self._changed = [held for held in self._past.changed() if not held.place.adds_up]
        for place in self._past.written_in_place(waiting=waiting):
            self.refuse_write(place)
        writes = {name: value for held in self._changed for name, value in _writes_to(held).items()}
        self.writes = writes if self.writes is None else self.writes
        self.compare(writes)

    def refuse_write(self, place: Place) -> None:
        if not (self.fault or place.adds_up):
            self.fault = f"the step writes to {place}, and would do so once for each microbatch"

    def compare(self, other: dict[str, Any] | None) -> None:
        ours, theirs = self.writes or {}, other or {}
        for name in ours | theirs:
            if not (self.fault or (name in ours and name in theirs and _alike(ours[name], theirs[name], _MAX_DEPTH))):
                self.fault = f"the step changes {name}, and each microbatch would leave another value there"


def metric_totals(walks: Sequence[ReachableState]) -> dict[str, float]:
    """The sum of the numbers in each public attribute of each metric."""

    def total(value: Any) -> float:
        if isinstance(value, list | tuple | deque):
            return sum(map(total, value))
        if isinstance(value, Tensor):
            return float(value.detach().abs().double().sum()) if value.layout is torch.strided else 0.0
        return float(np.abs(value).sum()) if isinstance(value, int | float | np.ndarray | np.number) else 0.0

    metrics = (pair for walk in walks for pair in walk.found.values() if is_metric(pair[0]))
    return {
        str(Place(place, name)): total(value)
        for metric, place in metrics
        for name, value in holders_of(metric).get(ATTRIBUTES, {}).items()
        if not name.startswith("_")
    }


def _writes_to(held: Held) -> dict[str, Any]:
    now, before = contents_of(held.holder), held.contents
    if held.role == ITEMS or not isinstance(now, dict):
        return {str(held.place): now}
    changed = (key for key in now | before if now.get(key, _DELETED) is not before.get(key, _DELETED))
    # The key of a hook's handle is new in each pass.
    return {str(Place(held.place, key if type(key) is str else key[0])): now.get(key, _DELETED) for key in changed}


def _alike(first: Any, second: Any, depth: int) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or not depth:
        return False
    if isinstance(first, Tensor):
        with _torch.without_function_modes(), _torch.unobserved():
            return first.layout is torch.strided and first.shape == second.shape and torch.equal(first, second)
    if type(first) in ATOMS or isinstance(first, np.ndarray | np.generic):
        return bool(np.array_equal(first, second)) if isinstance(first, np.ndarray) else bool(first == second)
    ours, theirs = holders_of(first), holders_of(second)
    if not ours:
        code = getattr(first, "__code__", None)
        return code is second.__code__ if code else isinstance(first, Hashable) and first == second
    for role in ours.keys() & theirs.keys() - ({LINKS} if len(ours) > 1 else set()):
        one, other = contents_of(ours[role]), contents_of(theirs[role])
        if isinstance(one, dict) and isinstance(other, dict):
            hooks = all(map(callable, one.values()))
            one, other = ([*(() if hooks else each), *each.values()] for each in (one, other))
        if len(one) != len(other) or not all(_alike(a, b, depth - 1) for a, b in zip(one, other, strict=True)):
            return False
    return True
