"""A checkpoint's share of the state that a step can reach: what differs from the start of the run, by its place.

A difference is a mapping. With "holders" it has the differences of an object's parts, and with "type" beside that it
stands for a new object. "alias" names an object that the run started with, and "again" a new one that came before.
Any other is one of `step_values`. A tensor's may have a "view", which names its base and its position in that.
At the top, "moved" has the differences of objects that the run started with, and that are now only in other places.
"""

import types
import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.encoding.secrets import secrets
from lean_trainer._core.errors import warn
from lean_trainer._core.memory.storages import storage_ids
from lean_trainer._core.state import holders
from lean_trainer._core.state.holders import (
    ATOMS,
    ITEMS,
    LINKS,
    Links,
    contents_of,
    holders_of,
    is_ours,
    origin_of,
    refill,
)
from lean_trainer._core.state.reachable import Place, ReachableState, Writes, is_long, unused_data
from lean_trainer._step.job import Job
from lean_trainer.engine.checkpointing import step_values
from lean_trainer.engine.checkpointing.changes import buffers_by_name, parameters_by_name
from lean_trainer.engine.checkpointing.step_values import Difference, Names, digest, is_value, reveals, stamps

_MAX_DEPTH, _ABSENT = 100, object()
#: A key that is no plain value is stored as a pair that starts with one of these.
_ID, _OBJECT, _POSITION = "<id>", "<object>", "<position>"
_GRADIENT_HOOKS = "gradient hooks"
#: A method or a closure may be a new object each time, with the same things behind it.
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinMethodType)


class _Unstorable(Exception):
    """Its arguments are the place and the value."""


@dataclass
class _Mark:
    """An object as the run found it. It keeps no tensor alive, but for those in a container that has been replaced."""

    kind: type
    identity: int
    digest: Any = None
    parts: dict[str, dict[Any, "_Mark"]] = field(default_factory=dict)


class StepState:
    def __init__(self, job: Job) -> None:
        self._job, self._names = job, Names()
        self._start: _Mark | None = None
        #: The objects that the run started with, by the names of their places, and those names by the objects' ids.
        self._objects, self._places = dict[str, Any](), dict[int, str]()
        self._marks = dict[str, _Mark]()
        self._unused, self._warned = set[int](), set[str]()

    def begin(self) -> _Mark:
        """Call it when the program has set everything up, and before anything is restored."""
        if self._start is None:
            self._unused = unused_data(self._job.state.reachable())
            self._start = self._mark(self._roots(), "", 0)
        return self._start

    def capture(self) -> Difference | None:
        start, self._secrets = self.begin(), secrets()
        #: What has to be left out, and the hooks that the run has registered and that no flag accounts for.
        self._missed, self._hooks = list[str](), list[str]()
        self._aliases, self._compared = list[tuple[Any, Place]](), set[int]()
        difference = self._parts_changed(self._roots(), start, None, 0)
        if difference and (moved := self._moved()):
            difference["moved"] = moved
        if any(self._job.facts_of(phase).hidden_state for phase in self._job.phases()):
            self._hooks.append("the hidden state of the loss")
        names = ("what is kept under a secret" if reveals(n, self._secrets) else n for n in self._missed + self._hooks)
        if missed := [name for name in names if name not in self._warned]:
            self._warned.update(missed)
            warn(
                f"A checkpoint cannot hold {', '.join(missed[:5])}, which the run has changed. If the training depends "
                "on it, give the trainer state_dict and load_state_dict."
            )
        return difference

    def _moved(self) -> dict[str, Difference]:
        moved = {}
        for value, place in self._aliases:  # Comparing one may append more.
            first = self._places[id(value)]
            try:
                if id(value) not in self._compared and first in self._marks:
                    self._compared.add(id(value))
                    moved[first] = self._changed(value, self._marks[first], place, 0)
            except _Unstorable as error:
                self._missed.append(str(error.args[0]))
        return {first: difference for first, difference in moved.items() if difference and "alias" not in difference}

    def restore(self, difference: Difference | None) -> None:
        self.begin()
        if difference is not None:
            self._job.state.auxiliary.release()
            self._alive = {place: get() for place, get in self._objects.items()}
            self._applied(difference, self._roots())
            for first, moved in difference.get("moved", {}).items():
                if self._alive.get(first) is not None:
                    self._applied(moved, self._alive[first])
            self._alive, self._new = {}, dict[int, Any]()

    def _roots(self) -> Any:
        """Starts a traversal. `_new` numbers the objects that the run has made, in the order that they are met."""
        job, tensors = self._job, parameters_by_name(self._job) | buffers_by_name(self._job)
        self._seen, self._new = {*job.state.written.skipped, *self._unused}, dict[int, Any]()
        self._modules, self._managed = (
            {id(m) for root in job.state.roots for m in root.modules()},
            set(map(id, tensors.values())),
        )
        for name, tensor in tensors.items():
            self._remember(tensor, f"<{name}>")
        hooks = dict(enumerate(holders.GradientHooks(job.weights.parameters()).read().values()))
        return Links({"model": job.model, **job.loop.entry_points(), _GRADIENT_HOOKS: Links(hooks)})

    def _remember(self, value: Any, place: str) -> None:
        self._objects[place] = weakref.ref(value) if isinstance(value, Tensor | np.ndarray) else lambda: value
        self._places[id(value)] = place

    def _place_of(self, key: int) -> str | None:
        """That of the object with this id, if the run started with it."""
        place = self._places.get(key)
        return place if place is not None and id(self._objects[place]()) == key else None

    def _parts(self, value: Any) -> dict[str, tuple[Any, dict[Any, Any]]]:
        """Each holder, with what it holds by keys that are the same in another process."""
        found = {}
        for role, holder in ({LINKS: value} if type(value) is Links else holders_of(value)).items():
            contents = contents_of(holder)
            if not isinstance(contents, dict):
                parts = dict(enumerate(contents))
            elif role != ITEMS:
                parts = {key: item for key, item in contents.items() if not self._is_left_out(value, key, item)}
            elif all(type(key) is int and callable(item) for key, item in contents.items()):  # Hooks by their handles.
                parts = dict(enumerate(contents.values()))
            else:
                parts = {self._token(key, at): item for at, (key, item) in enumerate(contents.items())}
            found[role] = holder, parts
        return found

    def _is_left_out(self, owner: Any, key: Any, item: Any) -> bool:
        """True for what the model's own section stores, and for this package's patches and name-mangled attributes."""
        if issubclass(type(owner), holders.Reachable):
            ours = (base for base in type(owner).__mro__ if origin_of(base.__module__) == "ours")
            if any(str(key).startswith(f"_{base.__name__}__") for base in ours):
                return True
        stored = id(owner) in self._modules and key in ("_parameters", "_buffers", "training")
        return stored or (key == "forward" and is_ours(item))

    def _token(self, key: Any, at: int) -> Any:
        """A key may be an object, such as a parameter, or the id of one."""
        if type(key) is int and (place := self._place_of(key)) is not None:
            return _ID, place
        if step_values.is_plain(key):
            return key
        return (_POSITION, at) if (place := self._place_of(id(key))) is None else (_OBJECT, place)

    def _key(self, token: Any) -> Any:
        if _is_tagged(token, _ID):
            return id(self._alive.get(token[1]))
        return self._alive.get(token[1]) if _is_tagged(token, _OBJECT) else token

    def _mark(self, value: Any, place: str, depth: int) -> _Mark:
        mark = _Mark(type(value), id(value))
        if type(value) not in ATOMS and self._place_of(id(value)) is None:
            self._remember(value, place)
            self._marks[place] = mark
        self._names.meet(value)
        if is_value(value):
            mark.digest = id(value) in self._managed or digest(self._job.weights, value)
        elif id(value) not in self._seen and depth < _MAX_DEPTH:
            self._seen.add(id(value))
            if issubclass(mark.kind, dict | list | deque | tuple) and is_long(value):
                inside = ReachableState({"": value}, Writes(), self._seen - {id(value)} | self._managed, thorough=True)
                mark.digest = inside, stamps(inside)
            else:
                for role, (_, parts) in self._parts(value).items():
                    mark.parts[role] = {k: self._mark(v, f"{place}/{role}:{k}", depth + 1) for k, v in parts.items()}
        return mark

    def _changed(self, value: Any, mark: _Mark | None, place: Place, depth: int) -> Difference | None:
        if mark is None or mark.kind is not type(value):
            return self._whole(value, place, depth)
        if mark.identity == id(value):
            self._compared.add(id(value))
        if is_value(value):
            identical = mark.identity == id(value) and self._place_of(id(value)) is not None
            if (identical and id(value) in self._managed) or digest(self._job.weights, value) == mark.digest:
                return None
            return self._value(value, place) | {"in_place": True} if identical else self._whole(value, place, 0)
        if mark.identity != id(value) and not self._is_like(value, mark):
            return self._whole(value, place, depth)
        if id(value) in self._seen or depth >= _MAX_DEPTH:
            return None
        self._seen.add(id(value))
        if mark.digest is None:
            return self._parts_changed(value, mark, place, depth)
        inside, before = mark.digest
        unchanged = inside.unchanged() and stamps(inside) == before
        return None if unchanged else self._anew(value, place, depth) | {"in_place": True}

    def _is_like(self, value: Any, mark: _Mark) -> bool:
        place = self._places.get(mark.identity)
        first = self._objects[place]() if place is not None and isinstance(value, _FUNCTIONS) else None
        same_code = first is not None and getattr(first, "__code__", first) == getattr(value, "__code__", value)
        return same_code or type(value) is Links

    def _parts_changed(self, value: Any, mark: _Mark, place: Place | None, depth: int) -> Difference | None:
        differences, missed, hooks = dict[str, Any](), len(self._missed), len(self._hooks)
        for role, (_, parts) in self._parts(value).items():
            before, changed, incomplete = mark.parts.get(role, {}), dict[Any, Difference](), False
            for key, item in parts.items():
                count, here = len(self._new), Place(place, key, role)
                try:
                    if key not in before and _holds_hooks(place):
                        self._hooks.append(str(here))
                    elif key not in before and _is_tagged(key, _POSITION):
                        raise _Unstorable(here, key)
                    elif (part := self._changed(item, before.get(key), here, depth + 1)) is not None:
                        changed[key] = part
                except _Unstorable as error:
                    where, culprit = error.args
                    if holders.is_private_queue(culprit) or not holders.is_resource(culprit):
                        self._missed.append(str(where))  # A connection to the outside is no state of the training.
                    self._new, incomplete = dict(islice(self._new.items(), count)), True
            # A flag may say that something which is left out has been made. Without it, the code makes that again.
            flags = [key for key, part in changed.items() if part.get("value") is True]
            for key in flags if incomplete or self._hooks[hooks:] else ():
                self._missed.append(str(Place(place, key, role)))
                del changed[key], self._hooks[hooks:]
            gone = [key for key in before if key not in parts]
            if changed or gone or (list(parts) != list(before) and not _holds_hooks(place)):
                if reveals([*parts, *before], self._secrets):
                    self._missed.append(str(place))
                else:
                    differences[role] = {"keys": list(parts), "gone": gone, "parts": changed}
        # A library's object is not left with some parts of its own from the checkpoint and others from the start.
        broken = self._missed[missed:] and origin_of(type(value).__module__) == "library" and not callable(value)
        return {"holders": differences} if differences and not broken else None

    def _value(self, value: Any, place: Place) -> Difference:
        if (
            reveals(value, self._secrets)
            or (difference := step_values.stored(self._job.weights, value, self._names)) is None
        ):
            raise _Unstorable(place, value)
        return difference

    def _view(self, value: Any) -> Difference:
        """For a tensor that shares its memory with another of the state, so that a write to one shows in both."""
        base = _torch.base_of_view(value) if isinstance(value, Tensor) and not value.requires_grad else None
        if base is None or id(base) in self._managed or storage_ids(base) != storage_ids(value):
            return {}
        of = self._reference(base)
        if of is None or base.dtype is not value.dtype or reveals(of.get("alias"), self._secrets):
            return {}
        return {"view": {"of": of, **step_values.layout_in(base, value)}}

    def _reference(self, value: Any) -> Difference | None:
        if (first := self._place_of(id(value))) is not None:
            return {"alias": first}
        return {"again": self._new[id(value)]} if id(value) in self._new else None

    def _whole(self, value: Any, place: Place, depth: int) -> Difference:
        if type(value) in ATOMS:
            return self._value(value, place)
        if reference := self._reference(value):
            if reveals(reference.get("alias"), self._secrets):
                raise _Unstorable(place, value)
            if "alias" in reference:
                self._aliases.append((value, place))
            return reference
        self._new[id(value)] = number = len(self._new)
        return self._anew(value, place, depth) | {"number": number} | self._view(value)

    def _anew(self, value: Any, place: Place, depth: int) -> Difference:
        if is_value(value) or holders.is_code(value) or step_values.is_flat(value):
            return self._value(value, place)
        parts = {role: items for role, (_, items) in self._parts(value).items() if role != LINKS}
        keys = [key for items in parts.values() for key in items]
        buildable = parts and depth < _MAX_DEPTH and not any(_is_tagged(key, _POSITION) for key in keys)
        shell = step_values.shell_of(value, self._names) if buildable else None
        if shell is None or (keys and _holds_hooks(place)) or reveals(keys, self._secrets):
            raise _Unstorable(place, value)
        shell["holders"] = {}
        for role, items in parts.items():
            wholes = {key: self._whole(item, Place(place, key, role), depth + 1) for key, item in items.items()}
            shell["holders"][role] = {"keys": list(items), "gone": None, "parts": wholes}
        return shell

    def _applied(self, difference: Difference, old: Any) -> Any:
        """What belongs in the place of `old`, which it may be."""
        if "alias" in difference:
            return old if self._alive.get(difference["alias"]) is None else self._alive[difference["alias"]]
        if "again" in difference:
            return self._new.get(difference["again"], old)
        value, number = old, difference.get("number", -1)
        if "holders" not in difference:
            value = step_values.restored(difference, old, self._job.device, self._names)
            if view := difference.get("view"):
                value = step_values.viewed(self._applied(view["of"], None), view, value)
        elif "type" in difference and not (difference.get("in_place") and old is not _ABSENT):
            value = step_values.empty(difference, self._names)
        if value is None and "value" not in difference:  # This program no longer has its class.
            return old
        self._new[number] = value
        for role, (holder, parts) in self._parts(value).items() if "holders" in difference else ():
            if (saved := difference["holders"].get(role)) is not None:
                new = {key: self._applied(part, parts.get(key, _ABSENT)) for key, part in saved["parts"].items()}
                if isinstance(holder, tuple):
                    items = [new.get(key, parts.get(key)) for key in saved["keys"]]
                    same = holders.is_same(list(holder), items)
                    self._new[number] = value = value if same else tuple.__new__(type(value), items)
                elif role != LINKS:
                    self._put(holder, role, parts, new, saved)
        return value

    def _put(self, holder: Any, role: str, old: dict[Any, Any], new: dict[Any, Any], saved: dict[str, Any]) -> None:
        gone = old.keys() - new.keys() if saved["gone"] is None else set(saved["gone"])
        merged = {key: value for key, value in (old | new).items() if value is not _ABSENT and key not in gone}
        if not isinstance(contents := contents_of(holder), dict):
            refill(holder, [merged[key] for key in saved["keys"] if key in merged])
        elif role != ITEMS:
            refill(holder, {key: value for key, value in contents.items() if key not in gone} | merged)
        else:
            real, order = dict(zip(old, contents, strict=True)), dict.fromkeys([*saved["keys"], *merged])
            refill(holder, {real[k] if k in real else self._key(k): merged[k] for k in order if k in merged})


def _is_tagged(key: Any, tag: str) -> bool:
    return type(key) is tuple and key[:1] == (tag,)


def _holds_hooks(place: Place | None) -> bool:
    return place is not None and (place.key == _GRADIENT_HOOKS or place.key in _torch.HOOK_REGISTRIES)
