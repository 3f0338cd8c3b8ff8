"""Lets trials draw from an iterator that cannot be wound back: what they take is handed out again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lean_trainer._reach.holders import contents_of
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.places import Place
from lean_trainer._reach.snapshot import Snapshot

_HOST = torch.device("cpu")


class _Replay:
    """Stands in for an iterator, until real steps have taken the items that trials drew."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._homes: list[tuple[Any, Any]] = []
        #: Each with the generators before and after it was drawn, since a loader may shuffle or augment.
        self._items: list[tuple[Any, Snapshot, Snapshot]] = []
        #: How many a trial has taken. None outside trials.
        self._taken: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> Any:
        if self._taken is None and not self._items:
            return next(self._source)
        if self._taken == len(self._items):
            before = Snapshot((), _HOST)
            self._items.append((next(self._source), before, Snapshot((), _HOST)))
        item, before, after = self._items[self._taken or 0]
        if not before.generators_moved():
            after.restore()
        if self._taken is None:
            del self._items[0]
            self._leave_if_empty()
        else:
            self._taken += 1
        return item

    def _leave_if_empty(self) -> None:
        for holder, key in () if self._items or self._taken is not None else self._homes:
            contents = contents_of(holder)
            if (contents if isinstance(contents, dict) else dict(enumerate(contents))).get(key) is self:
                holder[key] = self._source


@contextmanager
def replaying(inventories: list[Inventory]) -> Iterator[list[Place]]:
    """Around a trial. Afterwards, the list has the places of the iterators that it has drawn from."""
    replays = {id(v._source): (v, at) for each in inventories for v, at in each.found.values() if type(v) is _Replay}
    for holder, place in (pair for each in inventories for pair in each.iterators):
        source = contents_of(holder)[place.key]
        replay, _ = replays.setdefault(id(source), (_Replay(source), place))
        replay._homes.append((holder, place.key))
        holder[place.key] = replay
    drawn: list[Place] = []
    outer = {key: replay._taken for key, (replay, _) in replays.items()}
    for replay, _ in replays.values():
        replay._taken = replay._taken or 0
    try:
        yield drawn
    finally:
        for key, (replay, place) in replays.items():
            drawn += [place] * bool(replay._taken)
            replay._taken = outer[key]
            replay._leave_if_empty()
