"""Walks over all that some code could change, and tells quickly whether any of it has been replaced."""

import io
import random
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._memory.storages import by_storage, is_ordinary
from lean_trainer._reach.holders import (
    ATOMS,
    ATTRIBUTES,
    ITEMS,
    LINKS,
    VARIABLES,
    GradientHooks,
    Variables,
    base_of,
    contents_of,
    holders_of,
    is_same,
)
from lean_trainer._reach.origin import origin_of

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
#: A container with more items, or with more objects among them, is long: a data set, a vocabulary or a history.
_MOST_ITEMS, _MOST_OBJECTS = 4096, 256
#: Up to these sizes a tensor or an array is copied in every step. A larger one is once it has been seen to change.
_NAMED_BYTES, _ITEM_BYTES, _ARRAY_BYTES, _FEW_ITEMS = 4096, 64, 1 << 20, 16


@dataclass
class Writes:
    """What passes have been seen to change, among the things that are too large to copy on suspicion."""

    #: Tensors and arrays, by id.
    values: "weakref.WeakValueDictionary[int, Any]" = field(default_factory=weakref.WeakValueDictionary)
    generators: dict[int, Any] = field(default_factory=dict)
    #: The ids of long containers that change, and of those whose items change.
    containers: set[int] = field(default_factory=set)
    nested: set[int] = field(default_factory=set)
    #: Trials keep large arrays read-only, until that has failed and they must be copied to see which one changes.
    locks_arrays: bool = True
    #: What is never walked, by id: the optimizers, whose state is the update's business.
    skipped: dict[int, Any] = field(default_factory=dict)

    @property
    def revision(self) -> tuple[int, int]:
        """Changes whenever a walk would go elsewhere."""
        return len(self.nested), len(self.skipped)

    def __contains__(self, value: object) -> bool:
        return id(value) in self.values

    def add(self, values: Iterable[Any]) -> None:
        self.values.update({id(value): value for value in values})


class Place(NamedTuple):
    """The way from a root to an object."""

    parent: "Place | None"
    key: Any
    role: str = ATTRIBUTES
    #: Whether it lies in a metric, or among the running statistics of a norm. Both are made to add up over calls.
    adds_up: bool = False
    #: The bytes up to which a tensor here is copied on suspicion.
    allowance: int = _NAMED_BYTES

    def __str__(self) -> str:
        steps: list[str] = []
        place: Place | None = self
        while place is not None:
            named = place.role != ITEMS or (place.parent and place.parent.key in _torch.MODULE_REGISTRIES)
            if place.key not in _torch.MODULE_REGISTRIES and place.key not in ("type", "function"):
                steps.append(f".{place.key}" if named else f"[{place.key!r}]")
            place = place.parent
        return "".join(reversed(steps))[1:]


class Held(NamedTuple):
    """A holder of the object at `place`, with a copy of what it held."""

    holder: Any
    contents: Any
    role: str
    place: Place


class Inventory:
    """`known` are the ids of objects to pass over. It does not look into long containers, unless it is `thorough`."""

    def __init__(
        self, roots: Mapping[str, Any], written: Writes, known: Container[int] = (), *, thorough: bool = False
    ) -> None:
        self.held: list[Held] = []
        self.long: list[tuple[Any, Place]] = []
        self.modules: list[nn.Module] = []
        self.parameters: list[Tensor] = []
        #: Parameters and buffers; all other tensors; and those of both that are worth a copy in any case.
        self.registered: list[Tensor] = []
        self.loose: list[Tensor] = []
        self.small: list[Tensor] = []
        self.small_arrays: list[np.ndarray] = []
        self.large_arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        #: Those that cannot be wound back, each with its holder.
        self.iterators: list[tuple[Any, Place]] = []
        #: Each object that has been met, and where, by its id.
        self.found: dict[int, tuple[Any, Place]] = {}
        self._written, self._known, self._thorough = written, known, thorough
        self._revision = written.revision
        self._pending = [
            (root, Place(None, name, allowance=0 if thorough else _NAMED_BYTES)) for name, root in roots.items()
        ][::-1]
        self._walk()
        if self.parameters:
            self._enter(GradientHooks(self.parameters), VARIABLES, Place(None, "gradient hooks"))
            self._walk()
        containers = [each for each in self.held if not isinstance(each.holder, Variables)]
        self._variables = [each for each in self.held if isinstance(each.holder, Variables)]
        self._empty = [view for each in containers if not each.contents for view in _views(each)[:1]]
        self._views = [view for each in containers if each.contents for view in _views(each)]
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def __contains__(self, key: object) -> bool:
        return key in self.found or key in self._known or key in self._written.skipped

    def unchanged(self) -> bool:
        """Runs no Python for each container, so it takes a small part of the time of a new walk."""
        return (
            not any(self._empty)
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and all(is_same(each.holder.read(), each.contents) for each in self._variables)
        )

    def is_current(self) -> bool:
        return self._revision == self._written.revision and self.unchanged()

    def changed(self) -> list[Held]:
        return [] if self.unchanged() else [e for e in self.held if not is_same(contents_of(e.holder), e.contents)]

    @cached_property
    def loose_by_storage(self) -> dict[int, list[Tensor]]:
        """Those without a copy."""
        small = set(map(id, self.small))
        return by_storage(tensor for tensor in self.loose if id(tensor) not in small)

    def _walk(self) -> None:
        while self._pending:
            value, place = self._pending.pop()
            if id(value) not in self:
                self.found[id(value)] = value, place
                self._visit(value, place)

    def _visit(self, value: Any, place: Place) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(value, place)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable:
                small = place.allowance and value.nbytes <= _ARRAY_BYTES
                (self.small_arrays if small else self.large_arrays).append(value)
        elif issubclass(kind, GENERATORS):
            self.generators.append(value)
        else:
            if issubclass(kind, nn.Module):
                self.modules.append(value)
                self.parameters += value.parameters(recurse=False)
                place = place._replace(allowance=0 if self._thorough else _NAMED_BYTES)
            if is_metric(value) or issubclass(kind, _torch.NormWithStatistics):
                place = place._replace(adds_up=True)
            for role, holder in reversed(holders_of(value).items()):
                self._enter(holder, role, place)

    def _visit_tensor(self, tensor: Tensor, place: Place) -> None:
        if is_ordinary(tensor) and _torch.has_storage(tensor):
            registered = place.parent is not None and place.parent.key in _torch.MODULE_REGISTRIES
            (self.registered if registered else self.loose).append(tensor)
            plain = type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_nested or tensor.is_inference())
            if plain and tensor.is_contiguous() and 0 < tensor.nbytes <= place.allowance:
                self.small.append(tensor)

    def _enter(self, holder: Any, role: str, place: Place) -> None:
        allowance = place.allowance and _NAMED_BYTES
        if role == ITEMS and place.key not in _torch.MODULE_REGISTRIES:
            if not (self._thorough or id(holder) in self._written.nested) and is_long(holder):
                self.long.append((holder, place))
                return
            allowance = min(allowance, _ITEM_BYTES) if base_of(holder).__len__(holder) <= _FEW_ITEMS else 0
        contents = contents_of(holder)
        mutable = role != LINKS and not isinstance(holder, tuple | frozenset)
        if mutable:
            self.held.append(Held(holder, contents, role, place))
        children = []
        for at, (key, item) in enumerate(contents.items() if isinstance(contents, dict) else enumerate(contents)):
            if type(item) in ATOMS or (role == ATTRIBUTES and key in _torch.STATE_DICT_FIELDS):
                continue
            child = Place(place, key if type(key) in ATOMS else at, role, place.adds_up, allowance)
            if mutable and _is_one_way(cast(Any, type(item))) and not isinstance(holder, set):
                self.iterators.append((holder, child._replace(key=key)))
            children.append((item, child))
        self._pending += reversed(children)


def _views(held: Held) -> list[Collection[Any]]:
    """What changes along with the container. New attributes show in the values alone."""
    base = base_of(held.holder)
    if issubclass(base, dict):
        return [base.values(held.holder), *([base.keys(held.holder)] if held.role == ITEMS else ())]
    return [held.holder if type(held.holder) is base else _Plainly(held.holder)]


class _Plainly:
    """A container of a subclass, read past the methods of that class."""

    def __init__(self, container: Any) -> None:
        self._container, self._base = container, base_of(container)

    def __len__(self) -> int:
        return int(self._base.__len__(self._container))

    def __iter__(self) -> Any:
        return self._base.__iter__(self._container)

    def __contains__(self, item: object) -> bool:
        return any(item is own for own in self)


def is_long(container: Any) -> bool:
    base = base_of(container)
    if (length := base.__len__(container)) > _MOST_ITEMS or length <= _MOST_OBJECTS:
        return bool(length > _MOST_ITEMS)
    items = base.values(container) if issubclass(base, dict) else base.__iter__(container)
    return sum(type(item) not in ATOMS for item in items) > _MOST_OBJECTS


@lru_cache(maxsize=4096)
def _is_one_way(kind: type) -> bool:
    """Whether its objects are iterators whose place is in no attribute: a generator, or a loader's."""
    home = origin_of(kind.__module__)
    hidden = home == "python" or issubclass(kind, _torch.LoaderIterator)
    return hidden and issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


class Stocktaker:
    """Gives the inventory of some roots again and again, and walks them only after a change.

    What `first` has found is left out, so that a change here does not cost a walk over the whole model.
    """

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        written: Writes,
        first: "Stocktaker | None" = None,
    ) -> None:
        self.last: Inventory | None = None
        self._roots, self._written, self._first = roots, written, first
        self._before: list[Inventory] = []
        self._insides: dict[int, Inventory] = {}

    def __call__(self) -> list[Inventory]:
        before = self._first() if self._first else []
        self.forget_if_changed()
        if self.last is None or before != self._before:
            self.last, self._before = Inventory(self._roots(), self._written, before[-1] if before else ()), before
        return [*before, self.last]

    def forget_if_changed(self) -> None:
        """An old inventory keeps alive whatever has been replaced."""
        if self.last is not None and not self.last.is_current():
            self.last, self._before = None, []

    def forget(self) -> None:
        self.last, self._before, self._insides = None, [], {}
        if self._first:
            self._first.forget()

    def insides(self, inventories: list[Inventory]) -> dict[int, Inventory]:
        """A thorough inventory of each long container, by its id. Only a trial can afford to look at these."""
        found = {}
        for container, place in (pair for inventory in inventories for pair in inventory.long):
            inside = self._insides.get(id(container))
            if inside is None or not inside.unchanged():
                outside = set(chain.from_iterable(each.found for each in inventories))
                inside = Inventory({str(place): container}, self._written, outside - {id(container)}, thorough=True)
            found[id(container)] = inside
        self._insides = {key: inside for key, inside in found.items() if key not in self._written.containers}
        return found


def is_metric(value: object) -> bool:
    """Whether it gathers a figure over many calls, as those of torchmetrics do."""
    return _is_metric(cast(Any, type(value)))


@lru_cache(maxsize=4096)
def _is_metric(kind: type) -> bool:
    return hasattr(kind, "compute") and hasattr(kind, "update") and hasattr(kind, "reset")
