"""A checkpoint's share of the state that a step can reach: what differs from the start of the run, by its place.

A difference is a mapping with one of these keys: "value", "generator" or "holders". The last has the
differences of an object's parts, and with "type" stands for a new object. Only classes that the walk meets are built.
"""

import functools
import types
import warnings
import weakref
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn

from lean_trainer import _dice
from lean_trainer._encoding.tree import storable
from lean_trainer._job import Job
from lean_trainer._memory.storages import is_ordinary
from lean_trainer._reach.holders import ATOMS, ITEMS, LINKS, GradientHooks, contents_of, holders_of, is_same, refill
from lean_trainer._reach.inventory import GENERATORS, Place, is_long
from lean_trainer._reach.origin import is_ours
from lean_trainer._saving.changes import buffers_by_name, fingerprint, parameters_by_name

Difference = dict[str, Any]
_BUILT_IN = (dict, list, tuple, deque, OrderedDict, defaultdict, Counter, types.SimpleNamespace, int, float, set)
_VALUES = (Tensor, np.ndarray, np.generic, PurePath, set, frozenset, *ATOMS)
_DEEPEST = 100
_ABSENT = object()


class _Unstorable(Exception):
    """It is `derived` if the code makes it again by itself: a hook, a module, or a list of the model's weights."""

    def __init__(self, place: Place, *, derived: bool) -> None:
        self.place, self.derived = place, derived


@dataclass
class _Mark:
    """An object as the run found it. It keeps no tensor alive, but for the items of a long container."""

    kind: type
    identity: int
    digest: Any = None
    parts: dict[str, dict[Any, "_Mark"]] = field(default_factory=dict)


class StepState:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._start: _Mark | None = None
        self._classes: dict[str, Any] = {_name(kind): kind for kind in _BUILT_IN}
        self._missed: set[str] = set()

    def _roots(self) -> dict[str, Any]:
        job = self._job
        self._seen = set(job.findings.written.skipped)
        self._managed = set(map(id, (*parameters_by_name(job).values(), *buffers_by_name(job).values())))
        self._modules = set(map(id, job.weights.modules()))
        hooks = GradientHooks(job.weights.parameters()).read().values()
        return {"model": job.model, **job.entry_points} | {f"gradient hook {at}": hook for at, hook in enumerate(hooks)}

    def begin(self) -> None:
        """Call it when the program has set everything up, and before anything is restored."""
        if self._start is None:
            self._start = self._mark(types.MappingProxyType(self._roots()), 0)

    def capture(self) -> Difference | None:
        self.begin()
        assert self._start is not None
        known = set(self._missed)
        found, _ = self._parts_changed(types.MappingProxyType(self._roots()), self._start, None, 0)
        if missed := sorted(self._missed - known):
            warnings.warn(
                f"A checkpoint cannot hold {', '.join(missed[:5])}, which the run has changed. If the training depends "
                "on it, give the trainer state_dict and load_state_dict.",
                stacklevel=2,
            )
        return found

    def restore(self, difference: Difference | None) -> None:
        self.begin()
        if difference is not None:
            self._applied(difference, types.MappingProxyType(self._roots()))

    def _parts(self, value: Any) -> dict[str, tuple[Any, dict[Any, Any]]]:
        """Each holder, with what it holds by keys that are the same in another process."""
        found = {}
        for role, holder in ({LINKS: value} if type(value) is types.MappingProxyType else holders_of(value)).items():
            contents = contents_of(holder)
            if not isinstance(contents, dict) or (
                role == ITEMS
                and contents
                and all(map(callable, contents.values()))
                and type(next(iter(contents))) is int
            ):
                contents = dict(enumerate(contents.values() if isinstance(contents, dict) else contents))
            theirs = ("_parameters", "_buffers", "training") if id(value) in self._modules else ()
            found[role] = (
                holder,
                {
                    key if _is_plain(key) else ("#", at): item
                    for at, (key, item) in enumerate(contents.items())
                    if not (
                        isinstance(key, str)
                        and (key in theirs or key.startswith("_Trainer__") or (key == "forward" and is_ours(item)))
                    )
                },
            )
        return found

    def _digest(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            plain = id(value) not in self._managed and is_ordinary(value) and not (value.is_meta or value.is_nested)
            return plain and (value.shape, fingerprint(self._job, value))
        if isinstance(value, np.ndarray):
            plain = value.flags.writeable and not value.dtype.hasobject
            return plain and (value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data))
        if issubclass(type(value), GENERATORS):
            return repr(_crcs(_dice.states({"": value})))
        return frozenset(value) if isinstance(value, set | frozenset) else repr(value)

    def _mark(self, value: Any, depth: int) -> _Mark:
        mark = _Mark(type(value), id(value))
        if issubclass(mark.kind, (*_VALUES, *GENERATORS)):
            mark.digest = self._digest(value)
        elif id(value) not in self._seen and depth < _DEEPEST:
            self._seen.add(id(value))
            for kind in (mark.kind, value if issubclass(mark.kind, type) else mark.kind):
                self._classes.setdefault(_name(kind), kind)
            if _is_long(value):
                mark.digest = contents_of(value)
            else:
                for role, (_, parts) in self._parts(value).items():
                    mark.parts[role] = {key: self._mark(item, depth + 1) for key, item in parts.items()}
        return mark

    def _changed(self, value: Any, mark: _Mark | None, place: Place, depth: int) -> tuple[Difference | None, bool]:
        """The difference, and whether some part of it had to be left out."""
        kind = type(value)
        same = mark is not None and mark.kind is kind
        if mark is not None and same and issubclass(kind, (*_VALUES, *GENERATORS)):
            if self._digest(value) == mark.digest:
                return None, False
            return self._whole(value, place, depth) | {"in_place": mark.identity == id(value)}, False
        # A method or a closure is a new object each time, with the same things behind it.
        if mark is None or not same or (mark.identity != id(value) and not _is_link(value)):
            return self._whole(value, place, depth), False
        if id(value) in self._seen or depth >= _DEEPEST:
            return None, False
        self._seen.add(id(value))
        if mark.digest is None:
            return self._parts_changed(value, mark, place, depth)
        if id(value) in self._job.findings.written.nested or not is_same(contents_of(value), mark.digest):
            return self._whole(value, place, depth) | {"in_place": True}, False
        return None, False

    def _parts_changed(
        self, value: Any, mark: _Mark, place: Place | None, depth: int
    ) -> tuple[Difference | None, bool]:
        holders, incomplete = dict[str, Any](), False
        for role, (_, parts) in self._parts(value).items():
            before, changed = mark.parts.get(role, {}), dict[Any, Difference]()
            for key, item in parts.items():
                try:
                    found, lacking = self._changed(item, before.get(key), Place(place, key, role), depth + 1)
                except _Unstorable as error:
                    found, lacking = None, True
                    self._missed |= set() if error.derived else {str(error.place)}
                incomplete |= lacking
                changed |= {} if found is None else {key: found}
            if changed or list(parts) != list(before):
                holders[role] = {
                    "keys": list(parts),
                    "gone": [key for key in before if key not in parts],
                    "parts": changed,
                }
        if incomplete:  # A flag may say that the rest has been made. Without it, the code makes that again.
            for holder in holders.values():
                holder["parts"] = {key: part for key, part in holder["parts"].items() if part.get("value") is not True}
        return {"holders": holders} if holders else None, incomplete

    def _whole(self, value: Any, place: Place, depth: int) -> Difference:
        kind = type(value)
        if issubclass(kind, GENERATORS):
            return {"generator": _dice.states({"": value})}
        if issubclass(kind, _VALUES):
            if id(value) in self._managed or not storable({"": value}):
                raise _Unstorable(place, derived=id(value) in self._managed)
            return {"value": value, "on_device": not value.is_cpu} if isinstance(value, Tensor) else {"value": value}
        derived = _is_link(value) or isinstance(value, nn.Module) or is_ours(kind)
        parts = {role: items for role, (_, items) in self._parts(value).items() if role != LINKS}
        plain_keys = all(key[:1] != ("#",) for items in parts.values() for key in items if type(key) is tuple)
        if derived or not (parts and plain_keys and _name(kind) in self._classes and depth < _DEEPEST):
            raise _Unstorable(place, derived=derived)
        holders = {
            role: {
                "keys": list(items),
                "gone": [],
                "parts": {key: self._whole(item, Place(place, key, role), depth + 1) for key, item in items.items()},
            }
            for role, items in parts.items()
        }
        factory = value.default_factory if isinstance(value, defaultdict) else None
        extras = {"maxlen": value.maxlen if isinstance(value, deque) else None, "factory": factory and _name(factory)}
        return {"type": _name(kind), "holders": holders} | extras

    def _applied(self, difference: Difference, old: Any) -> Any:
        """What belongs in the place of `old`, which it may be."""
        if "generator" in difference:
            if issubclass(type(old), GENERATORS):
                _dice.restore({"": old}, difference["generator"])
            return old
        if "value" in difference:
            return self._value(difference, old)
        value = old if "type" not in difference or difference.get("in_place") else self._built(difference, old)
        if value is _ABSENT:
            return old
        if _is_long(value):  # It may never change again, and must be in later checkpoints all the same.
            self._job.findings.written.containers.add(id(value))
        for role, (holder, parts) in self._parts(value).items():
            if (saved := difference["holders"].get(role)) is not None:
                new = {key: self._applied(part, parts.get(key, _ABSENT)) for key, part in saved["parts"].items()}
                if isinstance(holder, tuple):
                    items = [new.get(key, parts.get(key)) for key in saved["keys"]]
                    value = value if is_same(list(holder), items) else tuple.__new__(type(value), items)
                elif role != LINKS:
                    _put(holder, role, parts, new, saved)
        return value

    def _value(self, difference: Difference, old: Any) -> Any:
        value = difference["value"]
        if difference.get("in_place") and isinstance(old, Tensor):
            if (old.shape, old.dtype) == (value.shape, value.dtype):
                old.data.copy_(value)
            else:
                old.data = value.to(old.device)
        elif difference.get("in_place") and isinstance(old, np.ndarray) and old.shape == value.shape:
            old[...] = value
        elif difference.get("in_place") and isinstance(old, set):
            refill(old, list(value))
        else:
            return value.to(self._job.device) if difference.get("on_device") else value
        return old

    def _built(self, difference: Difference, old: Any) -> Any:
        """An empty object of that type, made without a call to any code of its class."""
        if (kind := self._classes.get(difference["type"])) is None:
            return _ABSENT
        base = next(
            (
                base
                for base in (defaultdict, OrderedDict, dict, list, tuple, deque, types.SimpleNamespace)
                if issubclass(kind, base)
            ),
            object,
        )
        value: Any = base.__new__(kind)
        if base is deque:
            deque.__init__(value, (), difference["maxlen"])
        elif base is defaultdict:
            value.default_factory = getattr(old, "default_factory", None) or self._classes.get(difference["factory"])
        return value


def _put(holder: Any, role: str, old: dict[Any, Any], new: dict[Any, Any], saved: dict[str, Any]) -> None:
    merged = {key: value for key, value in (old | new).items() if value is not _ABSENT and key not in saved["gone"]}
    contents = contents_of(holder)
    if not isinstance(contents, dict):
        refill(holder, [merged[key] for key in saved["keys"] if key in merged])
        return
    if role != ITEMS:
        refill(holder, {key: value for key, value in contents.items() if key not in saved["gone"]} | merged)
        return
    real = dict(zip(old, contents, strict=True))  # Some keys stand for a position.
    order = dict.fromkeys([*saved["keys"], *merged])
    refill(holder, {real.get(key, key): merged[key] for key in order if key in merged})


def _name(kind: Any) -> str:
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', '')}"


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in ATOMS or isinstance(key, np.generic)


def _is_link(value: Any) -> bool:
    return isinstance(
        value,
        types.FunctionType | types.MethodType | types.BuiltinMethodType | weakref.ReferenceType | functools.partial,
    )


def _is_long(value: Any) -> bool:
    return issubclass(type(value), dict | list | deque | tuple) and is_long(value)


def _crcs(state: Any) -> Any:
    """`repr` would shorten an array."""
    if isinstance(state, dict | tuple):
        return [_crcs(each) for each in (state.values() if isinstance(state, dict) else state)]
    return zlib.crc32(state.tobytes()) if isinstance(state, np.ndarray) else state
