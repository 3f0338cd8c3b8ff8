"""Keeps an inventory up to date from step to step."""

import types
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from lean_trainer._reach.holders import ATTRIBUTES, Reachable, names_in
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.places import Place, Writes

#: From so many items on, a look inside takes seconds.
_DATA_SET = 1 << 14


class Stocktaker:
    """What `first` has found is left out, so that a new walk here is no new walk over the whole model."""

    def __init__(
        self, roots: Callable[[], Mapping[str, Any]], written: Writes, first: "Stocktaker | None" = None
    ) -> None:
        self.last: Inventory | None = None
        self._roots, self._written, self._first = roots, written, first
        self._insides: dict[int, Inventory] = {}

    def __call__(self) -> list[Inventory]:
        before = self._first() if self._first else []
        known = before[-1].found.keys() if before else frozenset()
        self.last = self.last and self.last.updated(known)
        self.last = self.last or Inventory(self._roots(), self._written, known)
        return [*before, self.last]

    def forget_if_changed(self) -> None:
        """An old inventory keeps alive whatever has been replaced."""
        if self.last is not None and not self.last.unchanged():
            self.last = None

    def forget(self) -> None:
        self.last, self._insides = None, {}
        if self._first:
            self._first.forget()

    def insides(self, inventories: list[Inventory]) -> dict[int, Inventory]:
        """A thorough inventory of each long container, by its id. Only a trial can afford to look at these."""
        found = {}
        unused = unused_data(inventories)
        for container, place in (pair for each in inventories for pair in each.long if id(pair[0]) not in unused):
            inside = self._insides.get(id(container))
            if inside is None or not inside.unchanged():
                outside = set(chain.from_iterable(each.found for each in inventories))
                inside = Inventory({str(place): container}, self._written, outside - {id(container)}, thorough=True)
            found[id(container)] = inside
        self._insides = {key: inside for key, inside in found.items() if key not in self._written.containers}
        return found


def unused_data(inventories: list[Inventory]) -> set[int]:
    """The ids of the data sets under those attributes of the trainer that no code of a step names."""
    found = (
        [pair for each in inventories for pair in each.found.values()] if any(each.long for each in inventories) else []
    )
    names = frozenset().union(*(names_in(value) for value, _ in found if type(value) is types.FunctionType))
    trainers = [place for value, place in found if issubclass(type(value), Reachable)]

    def is_unused(place: Place) -> bool:
        while place.parent is not None and not any(place.parent is own for own in trainers):
            place = place.parent
        is_attribute = place.parent is not None and place.role == ATTRIBUTES
        return is_attribute and names.isdisjoint({place.key, "getattr", "vars", "__dict__"})

    return {
        id(container)
        for each in inventories
        for container, place in each.long
        if len(container) > _DATA_SET and is_unused(place)
    }
