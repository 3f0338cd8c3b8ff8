"""Finds what reading from a loader can change: its random number generators, and its objects' attributes."""

import io
import itertools
import numbers
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from lean_trainer._core import _torch
from lean_trainer._core.state.holders import ATTRIBUTES, ITEMS, VARIABLES, base_of, contents_of, holders_of
from lean_trainer._core.state.reachable import GENERATORS, is_long

_PLAIN = (numbers.Number, np.generic, str, bytes)
_LEAVES = (*_PLAIN, *GENERATORS, Tensor, np.ndarray, types.NoneType, types.ModuleType, _torch.LoaderIterator)
#: Of a table of samples or a vocabulary, only the start and the length are looked at.
_FIRST_ITEMS, _SMALL_ARRAY_BYTES = 32, 1 << 14
#: Generators are sought once an epoch, and changes after each of a worker's batches.
_MOST_SEARCHED, _MOST_WATCHED = 20_000, 2000
_USUAL_PARTS = ("loader", "sampler", "batch_sampler", "dataset", "datasets", "collate_fn", "transform", "transforms")
_MOST_PARTS, _DEEPEST_PART = 64, 6
_READING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
#: The code of these packages keeps no generators but the global ones.
_LIBRARIES = ("builtins", "abc", "typing", "collections", "multiprocessing", "torch", "numpy", "lean_trainer")


def generators_of(loader: Any) -> dict[str, Any]:
    """Those in its attributes, closures and globals, by names that another process finds too."""
    found = _in_usual_parts(loader, "loader"), _walk(loader, searching=True)
    return {f"{path}:{key}": value for path, key, value in itertools.chain(*found) if isinstance(value, GENERATORS)}


class AttributeWatcher:
    """Notices that a data set or a collate function keeps count, or keeps anything else but a generator's state."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts
        self._initial = self._fingerprints()
        self._paths = {path for path, _ in self._initial}

    def _fingerprints(self) -> dict[tuple[str, str], Any]:
        return {(path, key): _fingerprint(value) for path, key, value in _walk(self._parts, searching=False)}

    def changed(self) -> bool:
        """An object that has appeared, such as a file that is opened on first use, is no change."""
        return any(self._initial.get(at) != now for at, now in self._fingerprints().items() if at[0] in self._paths)


def _fingerprint(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"
    if isinstance(value, dict) and len(value) <= _FIRST_ITEMS:
        return sum(not _is_flag(*item) for item in dict.items(value))
    if isinstance(value, list | tuple | deque | dict | set):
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


def _in_usual_parts(owner: Any, path: str) -> Iterator[tuple[str, str, Any]]:
    """Checkpoints rely on these paths, whichever other way the walk takes to the same object."""
    attributes = getattr(owner, "__dict__", {})
    yield from ((path, key, value) for key, value in attributes.items())
    parts = {name: attributes[name] for name in _USUAL_PARTS if attributes.get(name) is not None}
    if isinstance(owner, list | tuple) and path.endswith("s"):
        parts = {str(at): part for at, part in enumerate(owner[:_MOST_PARTS])}
    for name, part in parts.items() if path.count(".") < _DEEPEST_PART else ():
        yield from _in_usual_parts(part, f"{path}.{name}")


def _walk(root: Any, *, searching: bool) -> Iterator[tuple[str, str, Any]]:
    """Each value with its owner's path and its own name. What code names comes last, as it may lead anywhere."""
    held, named, seen = deque([("loader", root)]), deque[tuple[str, Any]](), {id(root): root}
    most = _MOST_SEARCHED if searching else _MOST_WATCHED
    while held or named:
        path, owner = (held or named).popleft()
        for queue, values in ((held, _held_by(owner, searching)), (named, _named_by(owner) if searching else ())):
            for key, value in values:
                yield path, key, value
                if not isinstance(value, _LEAVES) and id(value) not in seen and len(seen) < most:
                    seen[id(value)] = value
                    queue.append((f"{path}.{key}", value))


def _held_by(owner: Any, searching: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, type):
        return
    holders = holders_of(owner)
    if isinstance(owner, types.FunctionType):
        holders = {VARIABLES: holders.get(VARIABLES, {})}  # Its closure.
    elif isinstance(owner, types.MethodWrapperType):
        holders = {VARIABLES: {"self": owner.__self__}}
    elif not isinstance(owner, types.MethodType):
        # A step's walk stays out of loaders, this package's data sets, and libraries' objects with an open file.
        holders[ATTRIBUTES] = getattr(owner, "__dict__", {})
    for role, holder in holders.items():
        yield from _items_of(holder, searching) if role == ITEMS else contents_of(holder).items()


def _items_of(container: Any, searching: bool) -> Iterable[tuple[str, Any]]:
    """A set has no order that another process would find too."""
    base = base_of(container)
    if base in (set, frozenset):
        return ()
    items = iter(base.items(container) if isinstance(container, dict) else enumerate(base.__iter__(container)))
    first = list(itertools.islice(items, _FIRST_ITEMS))
    if first and (isinstance(first[0][1], (Dataset, *GENERATORS)) or (searching and not is_long(container))):
        first += items
    kept = enumerate(item for item in first if not _is_flag(*item))
    return [(key if isinstance(key, str) else str(at), value) for at, (key, value) in kept]


def _named_by(owner: Any) -> Iterable[tuple[str, Any]]:
    """What an object's code can reach without going through the object. Unlike a step's, it may be installed code."""
    if isinstance(owner, types.FunctionType):
        return _variables_of(owner) if _is_users(owner) else ()
    if isinstance(owner, type):
        return _members_that_read(owner)
    return [("class", type(owner))] if _is_users(type(owner)) else ()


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
    """In the code's order, which decides under which name a checkpoint has a generator."""
    inner = (name for body in code.co_consts if isinstance(body, types.CodeType) for name in _names_in(body))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield "defaults", function.__defaults__
    names = _names_in(function.__code__)
    for name in (name for name in names if name in function.__globals__):
        value = function.__globals__[name]
        if not isinstance(value, types.ModuleType):
            yield name, value
        elif value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from ((f"{name}.{key}", vars(value)[key]) for key in names if key in vars(value))


def _is_users(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES
