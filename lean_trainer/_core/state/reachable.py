"""Walks over all that some code could change, and tells quickly whether any of it has been replaced."""

import copy
import io
import types
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress, count, islice, product
from operator import is_, is_not, ne
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.memory.storages import by_storage, is_ordinary
from lean_trainer._core.rng import GENERATORS
from lean_trainer._core.state import holders
from lean_trainer._core.state.holders import (
    ATOMS,
    ATTRIBUTES,
    ITEMS,
    LINKS,
    Reachable,
    base_of,
    contents_of,
    holders_of,
    is_same,
    names_in,
    origin_of,
)


@dataclass
class Writes:
    """What passes have been seen to change, among the things that are too large to copy in every step."""

    #: Tensors and arrays, by id.
    values: "weakref.WeakValueDictionary[int, Any]" = field(default_factory=weakref.WeakValueDictionary)
    #: Those of them that are not there as a mere precaution.
    seen: "weakref.WeakValueDictionary[int, Any]" = field(default_factory=weakref.WeakValueDictionary)
    #: By its name, whether the tensor or array in a place is written to. It may be a new one in each epoch.
    places: dict[str, bool] = field(default_factory=dict)
    generators: dict[int, Any] = field(default_factory=dict)
    #: The ids of long containers that change, and of those whose items change.
    containers: set[int] = field(default_factory=set)
    nested: set[int] = field(default_factory=set)
    #: Trials keep large arrays read-only, until that has failed and they must be copied to see which one changes.
    locks_arrays: bool = True
    #: The ids of the weights whose memory the user's own tensors share, so that it must stay as it is.
    aliased: set[int] = field(default_factory=set)
    #: The ids of the sharded weights, whose data changes all through a step.
    sharded: set[int] = field(default_factory=set)
    #: What is never walked, by id: the optimizers, whose state is the update's business.
    skipped: dict[int, Any] = field(default_factory=dict)

    @property
    def revision(self) -> tuple[int, int]:
        """Changes whenever a walk would go elsewhere."""
        return len(self.nested), len(self.skipped)

    def __contains__(self, value: object) -> bool:
        return id(value) in self.values

    def pins(self, parameter: object) -> bool:
        """Whether a plan must leave it in its format and its place."""
        return parameter in self or id(parameter) in self.aliased

    def add(self, values: Iterable[Any], *, as_precaution: bool = False) -> None:
        by_id = {id(value): value for value in values}
        self.values.update(by_id)
        self.seen.update({} if as_precaution else by_id)


class Place(NamedTuple):
    """The way from a root to an object."""

    parent: "Place | None"
    key: Any
    role: str = ATTRIBUTES
    #: Whether it lies in a metric, or among the running statistics of a norm. Both are made to add up over calls.
    adds_up: bool = False
    #: The bytes up to which a tensor here is copied in every step, even if none has been seen to write to it.
    allowance: int = 0

    def __str__(self) -> str:
        steps: list[str] = []
        place: Place | None = self
        while place is not None:
            named = place.role != ITEMS or (place.parent and place.parent.key in _torch.MODULE_REGISTRIES)
            if place.key not in _torch.MODULE_REGISTRIES and place.key not in ("type", "function"):
                steps.append(f".{place.key}" if named else f"[{place.key!r}]")
            place = place.parent
        return "".join(reversed(steps))[1:]


@dataclass(eq=False, slots=True)
class Held:
    """A holder of the object at `place`, whose id is `owner`, with a copy of what it held."""

    holder: Any
    contents: Any
    role: str
    place: Place
    owner: int = 0
    #: Live views of the holder, which are faster to compare than a new copy.
    views: tuple[Any, ...] = ()

    def differs(self) -> bool:
        return not is_same(contents_of(self.holder), self.contents)


#: A container with more items, or more objects in or below them, is long: a data set, a vocabulary or a history.
_MAX_ITEMS, _MAX_OBJECTS, _MAX_BELOW = 4096, 256, 2048
#: Up to these sizes a tensor or an array is copied in every step. A larger one is once it has been seen to change.
_NAMED_BYTES, _ITEM_BYTES, _ARRAY_BYTES, _FEW_ITEMS = 4096, 64, 1 << 16, 16
_KINDS = ("long", "modules", "registered", "loose", "small", "small_arrays", "large_arrays", "generators", "caches")
_Located = tuple[Any, Place]


class ReachableState:
    """One walk. It passes over the objects whose ids are `known`, and over long containers unless it is `thorough`."""

    long: list[_Located]
    modules: list[nn.Module]
    #: Parameters and buffers; all other tensors; and those of both that are worth a copy in any case.
    registered: list[Tensor]
    loose: list[Tensor]
    small: list[Tensor]
    small_arrays: list[np.ndarray]
    large_arrays: list[np.ndarray]
    generators: list[Any]
    caches: list[Any]

    def __init__(
        self, roots: Mapping[str, Any], written: Writes, known: Set[int] = frozenset(), *, thorough: bool = False
    ) -> None:
        #: Each object that has been met, and where, by its id.
        self.found: dict[int, _Located] = {}
        #: Each iterator that cannot be wound back, with its place and its holder.
        self.iterators: list[tuple[Any, Place, Any]] = []
        #: The same object for as long as updates find the same modules.
        self.structure = object()
        self._written, self._revision, self._thorough = written, written.revision, thorough
        self._allowance = 0 if thorough else _NAMED_BYTES
        #: All by an object's id: the members of each kind, its holders that can change, and the ids of what it holds.
        self._kinds: dict[str, dict[int, Any]] = {kind: {} for kind in _KINDS}
        self._held: dict[int, list[Held]] = {}
        self._children: dict[int, set[int]] = {}
        self._roots, self._known_met = set(map(id, roots.values())), set[int]()
        self._walk([(root, Place(None, name, allowance=self._allowance)) for name, root in roots.items()], known)
        self.parameters = [p for module in self._kinds["modules"].values() for p in module.parameters(recurse=False)]
        if self.parameters:
            hooks, tags = holders.GradientHooks(self.parameters), holders.tags_of(self.parameters)
            self._roots |= {id(hooks), id(tags)}
            self._walk([(hooks, Place(None, "gradient hooks")), (tags, Place(None, "attributes of weights"))], known)
        self._index()

    def _index(self) -> None:
        vars(self).update({kind: list(members.values()) for kind, members in self._kinds.items()})
        held = list(chain.from_iterable(self._held.values()))
        self._without_views = [each for each in held if not each.views]
        self._empty = [each for each in held if each.views and not each.contents]
        self._empty_views = [each.views[0] for each in self._empty]
        self._filled = [each for each in held if each.contents for _ in each.views]
        self._views = [view for each in held if each.contents for view in each.views]
        self._lengths, self._items = list(map(len, self._views)), list(chain.from_iterable(self._views))

    def unchanged(self) -> bool:
        """Runs no Python for each container, so it takes a small part of the time of a new walk."""
        return (
            not any(self._empty_views)
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and not any(map(Held.differs, self._without_views))
        )

    def changed(self) -> list[Held]:
        if self.unchanged():
            return []
        starts, views = [0, *accumulate(self._lengths)], list(self._views)
        resized = list(compress(count(), map(ne, map(len, views), self._lengths)))
        for at in resized:  # So that the others line up.
            views[at] = self._items[starts[at] : starts[at + 1]]
        replaced = compress(count(), map(is_not, chain.from_iterable(views), self._items))
        filled = (self._filled[at] for at in (*resized, *(bisect_right(starts, item) - 1 for item in replaced)))
        found = [*compress(self._empty, self._empty_views), *filled, *filter(Held.differs, self._without_views)]
        return list(dict.fromkeys(found))

    def updated(self, known: Set[int]) -> "ReachableState | None":
        """The present state, from a walk over only what is new. None if that takes a whole walk."""
        if self._revision != self._written.revision or not all(map(known.__contains__, self._known_met)):
            return None
        if not (changed := self.changed()):
            return self
        new = copy.copy(self)  # A snapshot may still need this one.
        return new if not self.iterators and new.revisit([held.owner for held in changed], known) else None

    def revisit(self, owners: list[int], known: Set[int]) -> bool:
        """Brings a shallow copy up to date on these objects. False if it has other modules, weights or iterators."""
        for name in ("loose_by_storage", "named"):
            vars(self).pop(name, None)
        self.found, self._held, self._children = self.found.copy(), self._held.copy(), self._children.copy()
        before, self.iterators, self._known_met = self._kinds, [], self._known_met.copy()
        self._kinds = {kind: members.copy() for kind, members in before.items()}
        former = {key: self._children.pop(key, set()) for key in owners}
        self._walk([child for key in former for child in self._visit(*self.found[key])], known)
        if released := set[int]().union(*(ids.difference(self._children.get(key, ())) for key, ids in former.items())):
            self._drop_unreachable(self._with_descendants(released))
        self._index()
        return not self.iterators and all(self._kinds[k].keys() == before[k].keys() for k in ("modules", "registered"))

    def _with_descendants(self, keys: set[int]) -> set[int]:
        reached = set(keys)
        while keys := set[int]().union(*filter(None, map(self._children.get, keys))) - reached:
            reached |= keys
        return reached

    def _drop_unreachable(self, suspects: set[int]) -> None:
        """Drops those of them that are no root, and that no other object leads to."""
        outside = [self._roots, *(ids for key, ids in self._children.items() if key not in suspects)]
        dropped = suspects - self._with_descendants(set[int]().union(*map(suspects.intersection, outside)))
        self._known_met -= dropped
        tables: list[dict[int, Any]] = [self.found, self._held, self._children, *self._kinds.values()]
        for table, key in product(tables, dropped):
            table.pop(key, None)

    @cached_property
    def loose_by_storage(self) -> dict[int, list[Tensor]]:
        """Those without a copy."""
        return by_storage(tensor for tensor in self.loose if id(tensor) not in self._kinds["small"])

    @cached_property
    def named(self) -> list[tuple[Any, str]]:
        """The tensors and arrays without a copy, but for those in long lists, each with the name of its place."""
        values = (v for v in (*self.loose, *self.large_arrays) if id(v) not in self._kinds["small"])
        located = (self.found[id(value)] for value in values if getattr(value, "grad_fn", None) is None)
        return [(value, str(place)) for value, place in located if place.allowance]

    def _walk(self, pending: list[_Located], known: Set[int]) -> None:
        pending.reverse()
        while pending:
            value, place = pending.pop()
            if (key := id(value)) in known:
                self._known_met.add(key)
            elif key not in self.found and key not in self._written.skipped:
                self.found[key] = value, place
                pending += reversed(self._visit(value, place))

    def _visit(self, value: Any, place: Place) -> list[_Located]:
        """Files an object under its kinds, and returns what it holds."""
        kind, key, own = type(value), id(value), {}
        if issubclass(kind, Tensor):
            if is_ordinary(value) and _torch.has_storage(value):
                registered = place.parent is not None and place.parent.key in _torch.MODULE_REGISTRIES
                self._kinds["registered" if registered else "loose"][key] = value
                if place.allowance and _is_plain(value) and 0 < value.nbytes <= place.allowance:
                    self._kinds["small"][key] = value
                if vars(value) and not (registered and isinstance(value, nn.Parameter)):
                    own = {ATTRIBUTES: holders.tags_of([value])}
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable:
                small = place.allowance and value.nbytes <= _ARRAY_BYTES
                self._kinds["small_arrays" if small else "large_arrays"][key] = value
        elif issubclass(kind, GENERATORS):
            self._kinds["generators"][key] = value
        else:
            if issubclass(kind, nn.Module):
                self._kinds["modules"][key] = value
                place = place._replace(allowance=self._allowance)
            elif holders.is_users_cache(value):
                self._kinds["caches"][key] = value
            if is_metric(value) or issubclass(kind, _torch.NormWithStatistics):
                place = place._replace(adds_up=True)
            own = holders_of(value)
        self._held[key], children = [], []
        for role, holder in own.items():
            children += self._enter(key, holder, role, place)
        if children:
            self._children[key] = {id(child) for child, _ in children}
        return children

    def _enter(self, owner: int, holder: Any, role: str, place: Place) -> list[_Located]:
        allowance = place.allowance and _NAMED_BYTES
        if role == ITEMS and place.key not in _torch.MODULE_REGISTRIES:
            if not (self._thorough or owner in self._written.nested) and is_long(holder):
                self._kinds["long"][owner] = holder, place
                return []
            allowance = min(allowance, _ITEM_BYTES) if length_of(holder) <= _FEW_ITEMS else 0
        contents, children = contents_of(holder), list[_Located]()
        if mutable := role != LINKS and not isinstance(holder, tuple | frozenset):
            self._held[owner].append(Held(holder, contents, role, place, owner, _views(holder, role)))
        if ATOMS.issuperset(map(type, contents.values() if type(contents) is dict else contents)):
            return children
        for at, (key, item) in enumerate(contents.items() if type(contents) is dict else enumerate(contents)):
            kind: Any = type(item)
            if kind not in ATOMS and not (role == ATTRIBUTES and key in _torch.STATE_DICT_FIELDS):
                child = Place(place, key if type(key) in ATOMS else at, role, place.adds_up, allowance)
                children.append((item, child))
                if mutable and _is_one_way(kind) and not isinstance(holder, set):
                    self.iterators.append((item, child, holder))
        return children


def _is_plain(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
    return type(tensor) is Tensor and not (odd or tensor.requires_grad) and tensor.is_contiguous()


def _views(holder: Any, role: str) -> tuple[Any, ...]:
    """What changes along with a container, and runs no Python when it is read. New attributes show in the values."""
    if isinstance(holder, dict):
        base = base_of(holder)
        return (base.values(holder), base.keys(holder)) if role == ITEMS else (base.values(holder),)
    return (holder,) if role == ITEMS and type(holder) is base_of(holder) else ()


def length_of(container: Any) -> int:
    return base_of(container).__len__(container)


def _items_of(container: Any) -> Any:
    base = base_of(container)
    return base.values(container) if issubclass(base, dict) else base.__iter__(container)


def is_long(container: Any) -> bool:
    if not _FEW_ITEMS < (length := length_of(container)) <= _MAX_ITEMS:
        return length > _MAX_ITEMS
    objects = [item for item in _items_of(container) if type(item) not in ATOMS]
    return len(objects) > _MAX_OBJECTS or (bool(objects) and len(objects) * _size_of(objects[0], 3) > _MAX_BELOW)


def _size_of(value: Any, depth: int) -> int:
    """About how many objects a container has in and below it, if they are like its first."""
    if not (depth and type(value) in (list, tuple, dict) and value):
        return type(value) not in ATOMS
    return 1 + len(value) * max(_size_of(item, depth - 1) for item in islice(_items_of(value), 2))


@lru_cache(maxsize=4096)
def _is_one_way(kind: type) -> bool:
    """Whether its objects are iterators whose position is in no attribute: a generator, or a loader's."""
    hidden = origin_of(kind.__module__) == "python" or issubclass(kind, _torch.LoaderIterator)
    return hidden and issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


def is_metric(value: object) -> bool:
    """Whether it accumulates a result over many calls, as those of torchmetrics do."""
    return hasattr(kind := type(value), "compute") and hasattr(kind, "update") and hasattr(kind, "reset")


#: From so many items on, a look inside takes seconds.
_DATA_SET = 1 << 14


@dataclass(eq=False, repr=False)
class StateTracker:
    roots: Callable[[], Mapping[str, Any]]
    written: Writes
    #: What it has found is left out, so that a new walk here is no new walk over the whole model.
    first: "StateTracker | None" = None
    last: ReachableState | None = None
    _insides: dict[int, ReachableState] = field(default_factory=dict)

    def __call__(self) -> list[ReachableState]:
        before = self.first() if self.first else []
        known = before[-1].found.keys() if before else frozenset()
        self.last = self.last and self.last.updated(known)
        self.last = self.last or ReachableState(self.roots(), self.written, known)
        return [*before, self.last]

    def forget_if_changed(self) -> None:
        """An old walk keeps alive whatever has been replaced."""
        if self.last is not None and not self.last.unchanged():
            self.last = None

    def forget(self) -> None:
        self.last, self._insides = None, {}
        if self.first:
            self.first.forget()

    def insides(self, walks: list[ReachableState]) -> dict[int, ReachableState]:
        """A thorough walk of each long container, by its id. Only a trial can afford to look at these."""
        found, unused = {}, unused_data(walks)
        for container, place in (pair for walk in walks for pair in walk.long if id(pair[0]) not in unused):
            inside = self._insides.get(id(container))
            if inside is None or not inside.unchanged():
                outside = set[int]().union(*(walk.found for walk in walks)) - {id(container)}
                inside = ReachableState({str(place): container}, self.written, outside, thorough=True)
            found[id(container)] = inside
        self._insides = {key: inside for key, inside in found.items() if key not in self.written.containers}
        return found


def unused_data(walks: list[ReachableState]) -> set[int]:
    """The ids of the data sets under those attributes of a `Reachable` that no code of a step names."""
    data_sets = [(data, place) for walk in walks for data, place in walk.long if len(data) > _DATA_SET]
    found = [pair for walk in walks for pair in walk.found.values()] if data_sets else []
    names = frozenset().union(*(names_in(value) for value, _ in found if type(value) is types.FunctionType))
    owners = {id(place) for value, place in found if issubclass(type(value), Reachable)}

    def is_unused(place: Place) -> bool:
        while place.parent is not None and id(place.parent) not in owners:
            place = place.parent
        is_attribute = place.parent is not None and place.role == ATTRIBUTES
        return is_attribute and names.isdisjoint({place.key, "getattr", "vars", "__dict__"})

    return {id(data) for data, place in data_sets if is_unused(place)}


def leaves_in(walks: Iterable[ReachableState]) -> set[Tensor]:
    """The tensors that a backward pass could give a `grad`."""
    return {t for walk in walks for t in (*walk.parameters, *walk.loose) if t.requires_grad and t.is_leaf}
