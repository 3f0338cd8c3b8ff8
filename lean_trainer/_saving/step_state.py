"""A checkpoint's share of the state that a step can reach: what differs from the start of the run, by its place.

A difference is a mapping. With "holders" it has the differences of an object's parts, and with "type" beside that it
stands for a new object. "alias" names an object that the run started with, and "again" a new one that came before.
Any other is one of `step_values`. A tensor's may have a "view", which names its base and its place in that.
"""

import types
import warnings
import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._encoding.secrets import secrets
from lean_trainer._job import Job
from lean_trainer._memory.storages import storage_ids
from lean_trainer._reach.holders import (
    ATOMS,
    ITEMS,
    LINKS,
    GradientHooks,
    Links,
    contents_of,
    holders_of,
    is_code,
    is_resource,
    is_same,
    refill,
)
from lean_trainer._reach.inventory import Inventory, is_long
from lean_trainer._reach.origin import is_ours, origin_of
from lean_trainer._reach.places import Place, Writes
from lean_trainer._reach.standard_library import is_private_queue
from lean_trainer._reach.stocktaker import unused_data
from lean_trainer._saving import step_values
from lean_trainer._saving.changes import buffers_by_name, parameters_by_name
from lean_trainer._saving.step_values import Difference, Names, is_value

_DEEPEST = 100
_ABSENT = object()
#: These stand for a key that is no plain value.
_ID, _OBJECT, _POSITION = "<id>", "<object>", "<position>"
_GRADIENT_HOOKS = "gradient hooks"
#: A method or a closure may be a new object each time, with the same things behind it.
_LINKS = (types.FunctionType, types.MethodType, types.BuiltinMethodType)


class _Unstorable(Exception):
    def __init__(self, place: Place, value: Any) -> None:
        self.place = place
        #: A connection to the outside is no state of the training.
        self.matters = is_private_queue(value) or not is_resource(value)


@dataclass
class _Mark:
    """An object as the run found it. It keeps no tensor alive, but for those in a container that has been replaced."""

    kind: type
    identity: int
    digest: Any = None
    parts: dict[str, dict[Any, "_Mark"]] = field(default_factory=dict)


@dataclass
class _Found:
    difference: Difference | None = None
    #: What had to be left out of it, and the hooks that have been registered there and that no flag accounts for.
    missed: list[str] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)


class StepState:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._start: _Mark | None = None
        self._names = Names()
        #: The objects that the run started with, by the names of their places, and those names by the objects' ids.
        self._objects: dict[str, Any] = {}
        self._places: dict[int, str] = {}
        self._unused: set[int] = set()
        self._said: set[str] = set()
        self._alive: dict[str, Any] = {}

    def _roots(self) -> Any:
        job = self._job
        self._seen, self._new = {*job.findings.written.skipped, *self._unused}, dict[int, Any]()
        self._modules = set(map(id, job.weights.modules()))
        tensors = parameters_by_name(job) | buffers_by_name(job)
        self._managed = set(map(id, tensors.values()))
        for name, tensor in tensors.items():
            self._remember(tensor, f"<{name}>")
        hooks = dict(enumerate(GradientHooks(job.weights.parameters()).read().values()))
        return Links({"model": job.model, **job.entry_points, _GRADIENT_HOOKS: Links(hooks)})

    def _remember(self, value: Any, place: str) -> None:
        self._objects[place] = weakref.ref(value) if isinstance(value, Tensor | np.ndarray) else lambda: value
        self._places[id(value)] = place

    def _place_of(self, key: int) -> str | None:
        """That of the object with this id, if the run started with it."""
        place = self._places.get(key)
        return place if place is not None and id(self._objects[place]()) == key else None

    def begin(self) -> None:
        """Call it when the program has set everything up, and before anything is restored."""
        if self._start is None:
            self._unused = unused_data(self._job.reachable())
            self._start = self._mark(self._roots(), "", 0)

    def capture(self) -> Difference | None:
        self.begin()
        assert self._start is not None
        self._secrets = secrets()
        found = self._parts_changed(self._roots(), self._start, None, 0)
        hidden = ["the hidden state of the loss"] * any(
            self._job.findings_of(p).hidden_state for p in self._job.phases()
        )
        names = ("what is kept under a secret" if self._leaks(n) else n for n in (*found.missed, *found.hooks, *hidden))
        if missed := [name for name in names if name not in self._said]:
            self._said.update(missed)
            warnings.warn(
                f"A checkpoint cannot hold {', '.join(missed[:5])}, which the run has changed. If the training depends "
                "on it, give the trainer state_dict and load_state_dict.",
                stacklevel=2,
            )
        return found.difference

    def restore(self, difference: Difference | None) -> None:
        self.begin()
        if difference is not None:
            self._alive = {place: get() for place, get in self._objects.items()}
            self._applied(difference, self._roots())
            self._alive, self._new = {}, {}

    def _parts(self, value: Any) -> dict[str, tuple[Any, dict[Any, Any]]]:
        """Each holder, with what it holds by keys that are the same in another process."""
        found = {}
        theirs = ("_parameters", "_buffers", "training") if id(value) in self._modules else ()
        for role, holder in ({LINKS: value} if type(value) is Links else holders_of(value)).items():
            contents = contents_of(holder)
            by_handle = (
                role == ITEMS
                and isinstance(contents, dict)
                and all(type(k) is int and callable(v) for k, v in contents.items())
            )
            if by_handle or not isinstance(contents, dict):
                found[role] = holder, dict(enumerate(contents.values() if by_handle else contents))
            elif role == ITEMS:
                found[role] = holder, {self._token(key, at): item for at, (key, item) in enumerate(contents.items())}
            else:
                ours = (
                    *theirs,
                    *(key for key in contents if str(key).startswith("_Trainer__")),
                    *["forward"] * is_ours(contents.get("forward")),
                )
                found[role] = holder, {key: item for key, item in contents.items() if key not in ours}
        return found

    def _token(self, key: Any, at: int) -> Any:
        """A key may be an object, such as a parameter, or the id of one."""
        if type(key) is int and (place := self._place_of(key)) is not None:
            return _ID, place
        if step_values.is_plain(key):
            return key
        return (_POSITION, at) if (place := self._place_of(id(key))) is None else (_OBJECT, place)

    def _key(self, token: Any) -> Any:
        if type(token) is not tuple or token[:1] not in ((_ID,), (_OBJECT,)):
            return token
        return id(self._alive.get(token[1])) if token[0] == _ID else self._alive.get(token[1])

    def _mark(self, value: Any, place: str, depth: int) -> _Mark:
        mark = _Mark(type(value), id(value))
        if type(value) not in ATOMS and self._place_of(id(value)) is None:
            self._remember(value, place)
        self._names.meet(value)
        if is_value(value):
            mark.digest = id(value) in self._managed or step_values.digest(self._job, value)
        elif id(value) not in self._seen and depth < _DEEPEST:
            self._seen.add(id(value))
            if issubclass(mark.kind, dict | list | deque | tuple) and is_long(value):
                inside = Inventory({"": value}, Writes(), self._seen - {id(value)} | self._managed, thorough=True)
                mark.digest = inside, step_values.stamps(inside)
            else:
                for role, (_, parts) in self._parts(value).items():
                    mark.parts[role] = {k: self._mark(v, f"{place}/{role}:{k}", depth + 1) for k, v in parts.items()}
        return mark

    def _changed(self, value: Any, mark: _Mark | None, place: Place, depth: int) -> _Found:
        same = mark is not None and mark.kind is type(value)
        if mark is not None and same and is_value(value):
            identical = mark.identity == id(value) and self._place_of(id(value)) is not None
            if (id(value) in self._managed and identical) or step_values.digest(self._job, value) == mark.digest:
                return _Found()
            return _Found(self._value(value, place) | {"in_place": True} if identical else self._whole(value, place, 0))
        if mark is None or not same or (mark.identity != id(value) and not self._is_like(value, mark)):
            return _Found(self._whole(value, place, depth))
        if id(value) in self._seen or depth >= _DEEPEST:
            return _Found()
        self._seen.add(id(value))
        if mark.digest is None:
            return self._parts_changed(value, mark, place, depth)
        inside, stamps = mark.digest
        if inside.unchanged() and step_values.stamps(inside) == stamps:
            return _Found()
        return _Found(self._anew(value, place, depth) | {"in_place": True})

    def _is_like(self, value: Any, mark: _Mark) -> bool:
        if type(value) is Links:
            return True
        place = self._places.get(mark.identity)
        first = self._objects[place]() if place is not None and isinstance(value, _LINKS) else None
        return first is not None and getattr(first, "__code__", first) == getattr(value, "__code__", value)

    def _parts_changed(self, value: Any, mark: _Mark, place: Place | None, depth: int) -> _Found:
        holders, found = dict[str, Any](), _Found()
        for role, (_, parts) in self._parts(value).items():
            before, changed, lacking = mark.parts.get(role, {}), dict[Any, Difference](), False
            for key, item in parts.items():
                count, here = len(self._new), Place(place, key, role)
                try:
                    if key not in before and _is_hook(place):
                        found.hooks.append(str(here))
                        continue
                    if key not in before and type(key) is tuple and key[:1] == (_POSITION,):
                        raise _Unstorable(here, key)
                    part = self._changed(item, before.get(key), here, depth + 1)
                except _Unstorable as error:
                    part, lacking = _Found(missed=[str(error.place)] * error.matters), True
                    self._new = dict(islice(self._new.items(), count))
                found.missed += part.missed
                found.hooks += part.hooks
                changed |= {} if part.difference is None else {key: part.difference}
            # A flag may say that something which is left out has been made. Without it, the code makes that again.
            flags = [key for key, part in changed.items() if part.get("value") is True and (lacking or found.hooks)]
            found.missed += [str(Place(place, key, role)) for key in flags]
            found.hooks = [] if flags else found.hooks
            changed = {key: part for key, part in changed.items() if key not in flags}
            if changed or (list(parts) != list(before) and not _is_hook(place)) or before.keys() - parts.keys():
                if self._leaks([*parts, *before]):
                    found.missed.append(str(place))
                    continue
                holders[role] = {
                    "keys": list(parts),
                    "gone": [key for key in before if key not in parts],
                    "parts": changed,
                }
        # A library's object is not left with some parts of its own from the checkpoint and others from the start.
        broken = found.missed and origin_of(type(value).__module__) == "library" and not callable(value)
        found.difference = {"holders": holders} if holders and not broken else None
        return found

    def _leaks(self, value: Any) -> bool:
        texts = step_values.texts_in(value) if self._secrets else ()
        return any(secret in text for text in texts for secret in self._secrets)

    def _value(self, value: Any, place: Place) -> Difference:
        if self._leaks(value) or (difference := step_values.stored(value, self._names)) is None:
            raise _Unstorable(place, value)
        return difference

    def _view(self, value: Any) -> Difference:
        """For a tensor that shares its memory with another of the state, so that a write to one shows in both."""
        base = _torch.base_of_view(value) if isinstance(value, Tensor) and not value.requires_grad else None
        if base is None or id(base) in self._managed or storage_ids(base) != storage_ids(value):
            return {}
        first, number = self._place_of(id(base)), self._new.get(id(base))
        if (first is None and number is None) or base.dtype is not value.dtype or self._leaks(first):
            return {}
        of = {"again": number} if first is None else {"alias": first}
        return {"view": {"of": of, **step_values.layout_in(base, value)}}

    def _whole(self, value: Any, place: Place, depth: int) -> Difference:
        if type(value) in ATOMS:
            return self._value(value, place)
        if (first := self._place_of(id(value))) is not None:
            if self._leaks(first):
                raise _Unstorable(place, value)
            return {"alias": first}
        if id(value) in self._new:
            return {"again": self._new[id(value)]}
        self._new[id(value)] = number = len(self._new)
        return self._anew(value, place, depth) | {"number": number} | self._view(value)

    def _anew(self, value: Any, place: Place, depth: int) -> Difference:
        if is_value(value) or is_code(value) or step_values.is_flat(value):
            return self._value(value, place)
        parts = {role: items for role, (_, items) in self._parts(value).items() if role != LINKS}
        placed = any(type(key) is tuple and key[:1] == (_POSITION,) for items in parts.values() for key in items)
        shell = step_values.shell_of(value, self._names) if parts and not placed and depth < _DEEPEST else None
        keys = [list(items) for items in parts.values()]
        if shell is None or (_is_hook(place) and any(keys)) or self._leaks(keys):
            raise _Unstorable(place, value)
        holders = {
            role: {
                "keys": list(items),
                "gone": None,
                "parts": {key: self._whole(item, Place(place, key, role), depth + 1) for key, item in items.items()},
            }
            for role, items in parts.items()
        }
        return shell | {"holders": holders}

    def _applied(self, difference: Difference, old: Any) -> Any:
        """What belongs in the place of `old`, which it may be."""
        if "alias" in difference:
            return old if self._alive.get(difference["alias"]) is None else self._alive[difference["alias"]]
        if "again" in difference:
            return self._new.get(difference["again"], old)
        if "holders" not in difference:
            value = step_values.restored(difference, old, self._job.device, self._names)
            if view := difference.get("view"):
                value = step_values.viewed(self._applied(view["of"], None), view, value)
        elif "type" in difference and not (difference.get("in_place") and old is not _ABSENT):
            value = step_values.empty(difference, self._names)
        else:
            value = old
        if value is None and "value" not in difference:  # This program no longer has its class.
            return old
        self._new[difference.get("number", -1)] = value
        for role, (holder, parts) in self._parts(value).items() if "holders" in difference else ():
            if (saved := difference["holders"].get(role)) is not None:
                new = {key: self._applied(part, parts.get(key, _ABSENT)) for key, part in saved["parts"].items()}
                if isinstance(holder, tuple):
                    items = [new.get(key, parts.get(key)) for key in saved["keys"]]
                    value = value if is_same(list(holder), items) else tuple.__new__(type(value), items)
                    self._new[difference.get("number", -1)] = value
                elif role != LINKS:
                    self._put(holder, role, parts, new, saved)
        return value

    def _put(self, holder: Any, role: str, old: dict[Any, Any], new: dict[Any, Any], saved: dict[str, Any]) -> None:
        gone = old.keys() - new.keys() if saved["gone"] is None else set(saved["gone"])
        merged = {key: value for key, value in (old | new).items() if value is not _ABSENT and key not in gone}
        contents = contents_of(holder)
        if not isinstance(contents, dict):
            refill(holder, [merged[key] for key in saved["keys"] if key in merged])
        elif role != ITEMS:
            refill(holder, {key: value for key, value in contents.items() if key not in gone} | merged)
        else:
            real, order = dict(zip(old, contents, strict=True)), dict.fromkeys([*saved["keys"], *merged])
            refill(holder, {real[k] if k in real else self._key(k): merged[k] for k in order if k in merged})


def _is_hook(place: Place | None) -> bool:
    """Whether it is a registry of hooks."""
    return place is not None and (place.key == _GRADIENT_HOOKS or place.key in _torch.HOOK_REGISTRIES)
