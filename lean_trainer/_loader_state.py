"""Finds what reading from a loader can change: its random number generators, and its objects' attributes."""

import functools
import io
import itertools
import numbers
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from lean_trainer import _torch
from lean_trainer._reach.inventory import GENERATORS

_CONTAINERS = (list, tuple, deque, dict)
_PLAIN = (numbers.Number, np.generic, str, bytes)
#: Of a longer container, which is a table of samples or a vocabulary, only the start and the length are looked at.
_MOST_ITEMS = 32
_MOST_OBJECTS, _DEEPEST, _SMALL_ARRAY_BYTES = 2000, 8, 1 << 14
_READING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
#: The code of these packages keeps no generators but the global ones.
_LIBRARIES = ("builtins", "abc", "typing", "collections", "multiprocessing", "torch", "numpy", "lean_trainer")


def generators_of(loader: Any) -> dict[str, Any]:
    """By names that another process finds too. They may be attributes, or in its code's closures and globals."""
    found = _walk(loader, code=False), _walk(loader, code=True)
    return {f"{path}:{key}": value for path, key, value in itertools.chain(*found) if isinstance(value, GENERATORS)}


class Attributes:
    """Notices that a data set or a collate function keeps count, or keeps anything else but a generator's state."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts
        self._marks = {(path, key): _mark(value) for path, key, value in _walk(parts, code=False)}
        self._paths = {path for path, _ in self._marks}

    def changed(self) -> bool:
        """An object that has appeared, such as a file that is opened on first use, is no change."""
        found = {(path, key): _mark(value) for path, key, value in _walk(self._parts, code=False)}
        return any(self._marks.get(at) != mark for at, mark in found.items() if at[0] in self._paths)


def _mark(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return sum(not _is_flag(*item) for item in dict.items(value))
    if isinstance(value, (*_CONTAINERS, set)):
        return len(value)
    if isinstance(value, Tensor):
        return id(value), _torch.version(value)
    if isinstance(value, np.ndarray):
        return id(value), value.nbytes <= _SMALL_ARRAY_BYTES and zlib.crc32(value.tobytes())
    if isinstance(value, GENERATORS):
        return id(value)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # Its position cannot be read, so it is taken to have moved.
    return None


def _is_flag(key: Any, value: Any) -> bool:
    """Tokenizers and the like note in a dict which warnings they have given, and that changes no batch."""
    return isinstance(key, str) and isinstance(value, bool)


def _walk(root: Any, *, code: bool) -> Iterator[tuple[str, str, Any]]:
    """Each value with its owner's path and its own name, the nearest first."""
    queue, seen = deque([("loader", root, 0)]), {id(root)}
    while queue:
        path, owner, depth = queue.popleft()
        for key, value in itertools.chain(_held_by(owner), _named_by(owner) if code else ()):
            yield path, key, value
            leaf = value is None or isinstance(value, (*_PLAIN, *GENERATORS, Tensor, np.ndarray, Iterator))
            if not leaf and id(value) not in seen and depth < _DEEPEST and len(seen) < _MOST_OBJECTS:
                seen.add(id(value))
                queue.append((f"{path}.{key}", value, depth + 1))


def _held_by(owner: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(owner, types.MethodType):
        return [("self", owner.__self__), ("function", owner.__func__)]
    if isinstance(owner, types.BuiltinMethodType | types.MethodWrapperType):
        return [("self", owner.__self__)]
    if isinstance(owner, functools.partial):
        return [("function", owner.func), ("args", owner.args), ("keywords", owner.keywords)]
    if isinstance(owner, type | types.ModuleType):
        return ()
    held = list(getattr(owner, "__dict__", {}).items())
    if isinstance(owner, dict):
        items = enumerate(item for item in itertools.islice(dict.items(owner), _MOST_ITEMS) if not _is_flag(*item))
        held += [(key if isinstance(key, str) else str(at), value) for at, (key, value) in items]
    elif type(owner) in _CONTAINERS and owner:
        most = None if isinstance(owner[0], Dataset) else _MOST_ITEMS
        held += [(str(at), value) for at, value in enumerate(itertools.islice(owner, most))]
    return held


def _named_by(owner: Any) -> Iterator[tuple[str, Any]]:
    """What an object's code can reach without going through the object."""
    if isinstance(owner, types.FunctionType):
        if _is_users(owner):
            yield from _variables_of(owner)
    elif isinstance(owner, type):
        yield from _members_that_read(owner)
    elif _is_users(type(owner)):
        yield "class", type(owner)


def _members_that_read(kind: type) -> Iterator[tuple[str, Any]]:
    """The methods through which a loader reads, and what they name. Other methods' generators are not the run's."""
    bases, names = list(filter(_is_users, kind.__mro__)), list(_READING)
    for name in names:
        for at, member in ((at, vars(base)[name]) for at, base in enumerate(bases) if name in vars(base)):
            function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            yield f"{at}.{name}", function
            if isinstance(function, types.FunctionType):
                names += [other for other in _names_in(function.__code__) if other not in names]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for body in code.co_consts if isinstance(body, types.CodeType) for name in _names_in(body))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    names = _names_in(code)
    for name in (name for name in names if name in function.__globals__):
        value = function.__globals__[name]
        if not isinstance(value, types.ModuleType):
            yield name, value
        elif value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from ((f"{name}.{key}", vars(value)[key]) for key in names if key in vars(value))


def _is_users(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES
