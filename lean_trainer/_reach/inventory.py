"""Walks over all that some code could change, and tells quickly whether any of it has been replaced."""

import copy
import io
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress, count, islice
from operator import is_, is_not, ne
from typing import Any, cast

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
    Tags,
    Variables,
    base_of,
    contents_of,
    holders_of,
    is_code,
    is_same,
)
from lean_trainer._reach.origin import origin_of
from lean_trainer._reach.places import Held, Place, Writes
from lean_trainer._reach.standard_library import is_users_cache

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
#: A container with more items, or more objects in or below them, is long: a data set, a vocabulary or a history.
_MOST_ITEMS, _MOST_OBJECTS, _MOST_BELOW = 4096, 256, 2048
#: Up to these sizes a tensor or an array is copied in every step. A larger one is once it has been seen to change.
_NAMED_BYTES, _ITEM_BYTES, _ARRAY_BYTES, _FEW_ITEMS = 4096, 64, 1 << 16, 16
_KINDS = ("long", "modules", "registered", "loose", "small", "small_arrays", "large_arrays", "generators", "caches")


class Inventory:
    """`known` are the ids of objects to pass over. It does not look into long containers, unless it is `thorough`."""

    long: list[tuple[Any, Place]]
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
        self.found: dict[int, tuple[Any, Place]] = {}
        #: Those that cannot be wound back, each with its holder.
        self.iterators: list[tuple[Any, Place]] = []
        #: The same object for as long as the inventory has the same modules.
        self.structure = object()
        self._written, self._revision, self.is_thorough = written, written.revision, thorough
        self._allowance = 0 if thorough else _NAMED_BYTES
        self._kinds: dict[str, dict[int, Any]] = {kind: {} for kind in _KINDS}
        #: By an object's id and the role: each holder that can change, with its views, and what each holder holds.
        self._held: dict[tuple[int, str], tuple[Held, list[Any]]] = {}
        self._children: dict[int, dict[str, list[Any]]] = {}
        #: How many holders hold each object, and which of those objects are `known`.
        self._uses, self._borrowed = Counter[int](), set[int]()
        self._pending = [(root, Place(None, name, allowance=self._allowance)) for name, root in roots.items()][::-1]
        self._walk(known)
        self.parameters = [p for module in self._kinds["modules"].values() for p in module.parameters(recurse=False)]
        if self.parameters:
            self._enter(id(self.structure), GradientHooks(self.parameters), VARIABLES, Place(None, "gradient hooks"))
            self._enter(id(self.structure), Tags(self.parameters), ATTRIBUTES, Place(None, "attributes of weights"))
            self._walk(known)
        self._index()

    def _index(self) -> None:
        for kind, members in self._kinds.items():
            setattr(self, kind, list(members.values()))
        self._variables = [key for key, (_, views) in self._held.items() if not views]
        self._empty = {key: views[0] for key, (held, views) in self._held.items() if views and not held.contents}
        filled = [(key, view) for key, (held, views) in self._held.items() if held.contents for view in views]
        self._owners, self._views = [key for key, _ in filled], [view for _, view in filled]
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def unchanged(self) -> bool:
        """Runs no Python for each container, so it takes a small part of the time of a new walk."""
        return (
            not any(self._empty.values())
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and not self._changed_variables()
        )

    def _changed_variables(self) -> list[tuple[int, str]]:
        each = ((key, self._held[key][0]) for key in self._variables)
        return [key for key, held in each if not is_same(held.holder.read(), held.contents)]

    def _changed(self) -> list[tuple[int, str]]:
        if self.unchanged():
            return []
        starts, views = [0, *accumulate(self._lengths)], list(self._views)
        resized = list(compress(count(), map(ne, map(len, views), self._lengths)))
        for at in resized:  # So that the others line up.
            views[at] = self._items[starts[at] : starts[at + 1]]
        replaced = compress(count(), map(is_not, chain.from_iterable(views), self._items))
        owners = (self._owners[at] for at in (*resized, *(bisect_right(starts, item) - 1 for item in replaced)))
        return list(dict.fromkeys([*compress(self._empty, self._empty.values()), *owners, *self._changed_variables()]))

    def changed(self) -> list[Held]:
        return [self._held[key][0] for key in self._changed()]

    def updated(self, known: Set[int]) -> "Inventory | None":
        """An inventory of the present, from a walk over only what is new. None if that takes a whole one."""
        if self._revision != self._written.revision or not all(map(known.__contains__, self._borrowed)):
            return None
        if not (changed := self._changed()):
            return self
        new, former = copy.copy(self), list[Any]()
        for name in ("loose_by_storage", "named"):
            vars(new).pop(name, None)
        for name in ("found", "_held", "_children", "_uses", "_borrowed"):
            setattr(new, name, getattr(self, name).copy())
        new._kinds, new._pending, new.iterators = {k: members.copy() for k, members in self._kinds.items()}, [], []
        for owner, role in changed:
            held, _ = new._held.pop((owner, role))
            children = new._children[owner] = dict(new._children.get(owner, {}))
            former += children.pop(role, ())
            new._enter(owner, held.holder, role, held.place)
        new._walk(known)
        same = all(new._kinds[kind].keys() == self._kinds[kind].keys() for kind in ("modules", "registered"))
        if self.iterators or new.iterators or not (same and new._release(former)):
            return None
        new._index()
        return new

    def _release(self, objects: list[Any]) -> bool:
        """Drops what nothing holds any more. False if some of it may only be holding itself."""
        below = list[Any]()
        for pending, inner in ((objects, False), (below, True)):
            while pending:
                key = id(value := pending.pop())
                self._uses[key] -= 1
                if self._uses[key]:
                    if inner and key in self._children and not is_code(value):
                        return False
                    continue
                if isinstance(value, nn.Module | nn.Parameter):
                    return False
                del self._uses[key]
                for members in (self.found, *self._kinds.values()):
                    members.pop(key, None)
                self._borrowed.discard(key)
                below += chain.from_iterable(self._children.pop(key, {}).values())
                for role in (ITEMS, ATTRIBUTES, VARIABLES, *(holders_of(value) if is_code(value) else ())):
                    self._held.pop((key, role), None)
        return True

    @cached_property
    def loose_by_storage(self) -> dict[int, list[Tensor]]:
        """Those without a copy."""
        return by_storage(tensor for tensor in self.loose if id(tensor) not in self._kinds["small"])

    @cached_property
    def named(self) -> list[tuple[Any, str]]:
        """The tensors and arrays without a copy, but for those in long lists, each with the name of its place."""
        values = (v for v in (*self.loose, *self.large_arrays) if id(v) not in self._kinds["small"])
        places = ((value, self.found[id(value)][1]) for value in values if getattr(value, "grad_fn", None) is None)
        return [(value, str(place)) for value, place in places if place.allowance]

    def _walk(self, known: Set[int]) -> None:
        while self._pending:
            value, place = self._pending.pop()
            self._uses[key := id(value)] += 1
            if key in known:
                self._borrowed.add(key)
            elif key not in self.found and key not in self._written.skipped:
                self.found[key] = value, place
                self._visit(value, place)

    def _visit(self, value: Any, place: Place) -> None:
        kind, key = type(value), id(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(value, place)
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
            elif is_users_cache(value):
                self._kinds["caches"][key] = value
            if is_metric(value) or issubclass(kind, _torch.NormWithStatistics):
                place = place._replace(adds_up=True)
            for role, holder in reversed(holders_of(value).items()):
                self._enter(key, holder, role, place)

    def _visit_tensor(self, tensor: Tensor, place: Place) -> None:
        if is_ordinary(tensor) and _torch.has_storage(tensor):
            registered = place.parent is not None and place.parent.key in _torch.MODULE_REGISTRIES
            self._kinds["registered" if registered else "loose"][id(tensor)] = tensor
            if place.allowance and _is_plain(tensor) and 0 < tensor.nbytes <= place.allowance:
                self._kinds["small"][id(tensor)] = tensor
            if vars(tensor) and not (registered and isinstance(tensor, nn.Parameter)):
                self._enter(id(tensor), Tags([tensor]), ATTRIBUTES, place)

    def _enter(self, owner: int, holder: Any, role: str, place: Place) -> None:
        allowance = place.allowance and _NAMED_BYTES
        if role == ITEMS and place.key not in _torch.MODULE_REGISTRIES:
            if not (self.is_thorough or id(holder) in self._written.nested) and is_long(holder):
                self._kinds["long"][owner] = holder, place
                return
            allowance = min(allowance, _ITEM_BYTES) if base_of(holder).__len__(holder) <= _FEW_ITEMS else 0
        contents = contents_of(holder)
        mutable = role != LINKS and not isinstance(holder, tuple | frozenset)
        if mutable:
            self._held[owner, role] = Held(holder, contents, role, place), _views(holder, role)
        if ATOMS.issuperset(map(type, contents.values() if type(contents) is dict else contents)):
            return
        children = []
        for at, (key, item) in enumerate(contents.items() if type(contents) is dict else enumerate(contents)):
            if type(item) in ATOMS or (role == ATTRIBUTES and key in _torch.STATE_DICT_FIELDS):
                continue
            child = Place(place, key if type(key) in ATOMS else at, role, place.adds_up, allowance)
            if mutable and _is_one_way(cast(Any, type(item))) and not isinstance(holder, set):
                self.iterators.append((holder, child._replace(key=key)))
            children.append((item, child))
        self._children.setdefault(owner, {})[role] = [item for item, _ in children]
        self._pending += reversed(children)


def _is_plain(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
    return type(tensor) is Tensor and not (odd or tensor.requires_grad) and tensor.is_contiguous()


def _views(holder: Any, role: str) -> list[Any]:
    """What changes along with a container. New attributes show in the values alone."""
    if isinstance(holder, Variables):
        return []
    base = base_of(holder)
    if issubclass(base, dict):
        return [base.values(holder), base.keys(holder)] if role == ITEMS else [base.values(holder)]
    return [holder if type(holder) is base else _Plainly(holder)]


class _Plainly:
    """A container of a subclass, read past the methods of that class."""

    def __init__(self, container: Any) -> None:
        self._container, self._base = container, base_of(container)

    def __len__(self) -> int:
        return int(self._base.__len__(self._container))

    def __iter__(self) -> Any:
        return self._base.__iter__(self._container)


def _items_of(container: Any) -> Any:
    base = base_of(container)
    return base.values(container) if issubclass(base, dict) else base.__iter__(container)


def is_long(container: Any) -> bool:
    length = base_of(container).__len__(container)
    if not _FEW_ITEMS < length <= _MOST_ITEMS:
        return bool(length > _MOST_ITEMS)
    objects = [item for item in _items_of(container) if type(item) not in ATOMS]
    return len(objects) > _MOST_OBJECTS or (bool(objects) and len(objects) * _size_of(objects[0], 3) > _MOST_BELOW)


def _size_of(value: Any, depth: int) -> int:
    """About how many objects a container has in and below it, if they are like its first."""
    if not (depth and type(value) in (list, tuple, dict) and value):
        return type(value) not in ATOMS
    return 1 + len(value) * max(_size_of(item, depth - 1) for item in islice(_items_of(value), 2))


@lru_cache(maxsize=4096)
def _is_one_way(kind: type) -> bool:
    """Whether its objects are iterators whose place is in no attribute: a generator, or a loader's."""
    home = origin_of(kind.__module__)
    hidden = home == "python" or issubclass(kind, _torch.LoaderIterator)
    return hidden and issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


def is_metric(value: object) -> bool:
    """Whether it gathers a figure over many calls, as those of torchmetrics do."""
    return _is_metric(cast(Any, type(value)))


@lru_cache(maxsize=4096)
def _is_metric(kind: type) -> bool:
    return hasattr(kind, "compute") and hasattr(kind, "update") and hasattr(kind, "reset")
