"""Gives each microbatch the state that the whole batch would have seen, and compares what they leave behind."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._reach.holders import ATOMS, ATTRIBUTES, ITEMS, LINKS, contents_of, holders_of, refill
from lean_trainer._reach.inventory import Inventory, is_metric
from lean_trainer._reach.places import Held, Place, Writes
from lean_trainer._reach.snapshot import Snapshot

_DELETED = object()
_DEEPEST = 8


class Rewinder:
    """A write that does not depend on the rows, such as a count of calls, then happens once for the batch.

    Any other is a `fault`. Metrics are left to add up, and so are a norm's statistics, which are a matter of fidelity.
    """

    def __init__(self, inventories: Sequence[Inventory], device: torch.device, written: Writes) -> None:
        self._past = Snapshot(inventories, device, written, values=False)
        self._changed: list[Held] = []
        #: What the first pass has written, by the name of its place.
        self.writes: dict[str, Any] | None = None
        self.fault = ""

    def rewind(self) -> None:
        for held in self._changed:
            refill(held.holder, held.contents)

    def note_pass(self, *, waiting: bool = True) -> None:
        self._changed = [held for held in self._past.changed() if not held.place.adds_up]
        for _, place in self._past.written_in_place(waiting=waiting):
            if not place.adds_up:
                self.refuse_write(place)
        writes = {name: value for held in self._changed for name, value in _writes_to(held).items()}
        self.writes = writes if self.writes is None else self.writes
        self.compare(writes)

    def refuse_write(self, place: Place) -> None:
        self.fault = self.fault or f"the step writes to {place}, and would do so once for each piece"

    def compare(self, other: dict[str, Any] | None) -> None:
        ours, theirs = self.writes or {}, other or {}
        for name in ours | theirs:
            if not (name in ours and name in theirs and _alike(ours[name], theirs[name], _DEEPEST)):
                self.fault = self.fault or f"the step changes {name}, and each piece would leave another value there"


def metric_totals(inventories: Sequence[Inventory]) -> dict[str, float]:
    """The sum of the numbers in each public attribute of each metric."""

    def total(value: Any) -> float:
        if isinstance(value, list | tuple | deque):
            return sum(map(total, value))
        if isinstance(value, Tensor):
            return float(value.detach().abs().double().sum()) if value.layout is torch.strided else 0.0
        return float(np.abs(value).sum()) if isinstance(value, int | float | np.ndarray | np.number) else 0.0

    metrics = (pair for each in inventories for pair in each.found.values() if is_metric(pair[0]))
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
