"""What each kind of object holds: a container its items, an object its attributes, a function its variables."""

import argparse
import array
import collections
import dis
import enum
import functools
import io
import logging
import queue
import socket
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from lean_trainer import _torch
from lean_trainer._reach.origin import is_ours, origin_of
from lean_trainer._reach.standard_library import is_private_queue, is_users_cache

#: The roles of an object's holders.
ITEMS, ATTRIBUTES, VARIABLES, LINKS = "items", "attributes", "variables", "links"
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
#: What leads on to other objects, and cannot be changed.
Links = types.MappingProxyType

_MOST_BYTES = 1 << 20
_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, property, staticmethod, classmethod)
_PLAIN = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)
#: A loader's place belongs to the loop, and a mode watches a step without being part of it.
_CLOSED = (enum.Enum, DataLoader, _torch.LoaderIterator, _torch.TorchDispatchMode, TorchFunctionMode)
#: A library's object with one of these talks to the outside, and winding it back would corrupt it.
_RESOURCES = (
    threading.Thread,
    threading.Event,
    type(threading.Lock()),
    type(threading.RLock()),
    queue.Queue,
    io.IOBase,
    logging.Logger,
    socket.socket,
)


class Reachable:
    """Marks a class of this package in whose objects users keep their own state."""


class Variables:
    """Named places that are in no dict of their own. One that is unset is left out."""

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def __setitem__(self, name: Any, value: Any) -> None:
        raise NotImplementedError

    def __delitem__(self, name: Any) -> None:
        raise NotImplementedError


class _Globals(Variables):
    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._namespace, self._names = namespace, sorted(names)

    def read(self) -> dict[str, Any]:
        return {name: self._namespace[name] for name in self._names if name in self._namespace}

    def __setitem__(self, name: str, value: Any) -> None:
        self._namespace[name] = value

    def __delitem__(self, name: str) -> None:
        del self._namespace[name]


class _Descriptors(Variables):
    """The cells of a closure, or an object's `__slots__`: each a descriptor with the object that it is read on."""

    def __init__(self, places: Mapping[str, tuple[Any, Any]]) -> None:
        self._places = places

    def read(self) -> dict[str, Any]:
        found = {}
        for name, (descriptor, owner) in self._places.items():
            try:
                found[name] = descriptor.__get__(owner)
            except (AttributeError, ValueError):
                continue
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        descriptor, owner = self._places[name]
        descriptor.__set__(owner, value)

    def __delitem__(self, name: str) -> None:
        descriptor, owner = self._places[name]
        descriptor.__delete__(owner)


class _ClassAttributes(Variables):
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def read(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self._kind).items() if name[:2] != "__" and not is_code(v)}

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._kind, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._kind, name)


class _Bytes(Variables):
    """An `array` or a `bytearray`, whose items are new objects each time that they are read."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._last = buffer, b""

    def read(self) -> dict[str, bytes]:
        self._last = self._last if (now := bytes(self._buffer)) == self._last else now
        return {"bytes": self._last}

    def __setitem__(self, name: str, value: bytes) -> None:
        self._last, own = value, self._buffer
        own[:] = array.array(own.typecode, value) if isinstance(own, array.array) else value


class _Cache(Variables):
    """The entries of an `lru_cache` cannot be read or stored. It only shows whether there are any."""

    _ENTRIES = object()

    def __init__(self, function: Any) -> None:
        self._function = function

    def read(self) -> dict[str, Any]:
        return {"cache": self._ENTRIES} if self._function.cache_info().currsize else {}

    def __setitem__(self, name: str, value: Any) -> None:
        pass

    def __delitem__(self, name: str) -> None:
        pass


class GradientHooks(Variables):
    """The user's hooks on these parameters, by the parameter, the kind of hook and the key of its handle."""

    def __init__(self, parameters: Sequence[Tensor], *, alone: bool = False) -> None:
        """`alone` leaves out those that work only inside a backward pass, as `register_multi_grad_hook`'s do."""
        self.parameters, self._alone = parameters, alone

    def _takes(self, hook: Any) -> bool:
        return not (is_ours(hook) or (self._alone and getattr(hook, "__module__", "") == torch.autograd.graph.__name__))

    def read(self) -> dict[tuple[int, str, int], Callable[..., Any]]:
        found: dict[tuple[int, str, int], Callable[..., Any]] = {}
        for kind in _torch.TENSOR_HOOKS:
            registries = _torch.tensor_hooks(self.parameters, kind)
            for at, registry in enumerate(registries) if any(registries) else ():
                found |= {(at, kind, key): hook for key, hook in (registry or {}).items() if self._takes(hook)}
        return found

    def __setitem__(self, name: tuple[int, str, int], hook: Callable[..., Any]) -> None:
        getattr(self.parameters[name[0]], name[1])[name[2]] = hook

    def __delitem__(self, name: tuple[int, str, int]) -> None:
        del getattr(self.parameters[name[0]], name[1])[name[2]]


class Tags(Variables):
    """The public attributes that these tensors have been given. Compiling leaves private ones."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._attributes = list(map(vars, parameters))

    def read(self) -> dict[tuple[int, str], Any]:
        having = compress(enumerate(self._attributes), self._attributes)
        return {(at, name): value for at, own in having for name, value in own.items() if name[0] != "_"}

    def __setitem__(self, name: tuple[int, str], value: Any) -> None:
        self._attributes[name[0]][name[1]] = value

    def __delitem__(self, name: tuple[int, str]) -> None:
        del self._attributes[name[0]][name[1]]


def contents_of(holder: Any) -> Any:
    """A shallow copy, as a dict or a list. Neither this nor `refill` calls a method of a subclass."""
    if type(holder) in (dict, list):
        return holder.copy()
    if isinstance(holder, Variables):
        return holder.read()
    base = base_of(holder)
    return dict(base.items(holder)) if hasattr(base, "items") else list(base.__iter__(holder))


def base_of(container: Any) -> Any:
    return _base_of(type(container))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _base_of(kind: type) -> Any:
    return next(base for base in (OrderedDict, Links, *_CONTAINERS) if issubclass(kind, base))


def is_same(first: Any, second: Any) -> bool:
    """Whether two results of `contents_of` are the same objects in the same places."""
    if isinstance(first, dict):
        same = len(first) == len(second) and all(map(is_, first.values(), second.values()))
        return same and (all(map(is_, first, second)) or list(map(hash, first)) == list(map(hash, second)))
    return len(first) == len(second) and all(map(is_, first, second))


def refill(holder: Any, contents: Any) -> None:
    now = contents_of(holder)
    if is_same(now, contents):
        return
    if isinstance(holder, Variables):
        for name in now.keys() - contents.keys():
            del holder[name]
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                holder[name] = value
        return
    base = base_of(holder)
    base.clear(holder)
    if isinstance(holder, dict):
        for key, value in contents.items():
            base.__setitem__(holder, key, value)
    else:
        (base.update if base is set else base.extend)(holder, contents)


def holders_of(value: Any) -> dict[str, Any]:
    """By their roles. Globals and class attributes count only in the user's own code, where they are no caches."""
    kind = type(value)
    if kind in _CONTAINERS or kind is OrderedDict:
        return {ITEMS: value}
    if kind is types.FunctionType:
        return _of_function(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return _links(self=value.__self__, function=getattr(value, "__func__", None))
    if issubclass(kind, functools.partial):
        # One of this package's patches ends with the `forward` that it replaces.
        return (
            _links(wrapped=value.args[-1:])
            if is_ours(value)
            else _links(function=value.func, args=value.args, keywords=value.keywords)
        )
    if kind in (staticmethod, classmethod, property):
        return _links(function=value.fget if kind is property else value.__func__)
    if kind in (array.array, bytearray) and len(value) <= _MOST_BYTES:
        return {VARIABLES: _Bytes(value)}
    if is_users_cache(value):
        return {VARIABLES: _Cache(value), **_links(function=value.__wrapped__)}
    if issubclass(kind, threading.local) or is_private_queue(value):
        return {ATTRIBUTES: vars(value)}
    if kind is weakref.ReferenceType:
        return _links(target=value())
    if issubclass(kind, type):
        return _of_class(value)
    return _of_object(value)


def _links(**links: Any) -> dict[str, Any]:
    return {LINKS: Links(links)}


def is_code(value: Any) -> bool:
    return issubclass(type(value), _CODE)


@functools.lru_cache(maxsize=4096)
def _traits(kind: type) -> tuple[bool, bool, dict[str, Any]]:
    """Whether the attributes of its objects are state, whether it is the user's, and its slots."""
    homes = [origin_of(base.__module__) for base in kind.__mro__]
    if issubclass(kind, _CLOSED) or (homes[0] == "ours" and not issubclass(kind, nn.Module | Reachable)):
        return False, False, {}
    internal = kind.__module__.startswith(("torch._", "torch.distributed", "torch.cuda"))
    foreign = (homes[0] == "python" or internal) and not issubclass(kind, (nn.Module, *_PLAIN))
    bases = (base for base, home in zip(kind.__mro__, homes, strict=True) if home != "python")
    slots = {
        name: member
        for base in bases
        for name, member in vars(base).items()
        if "__slots__" in vars(base) and isinstance(member, types.MemberDescriptorType)
    }
    return not foreign and not issubclass(kind, (types.ModuleType, threading.Thread)), "user" in homes, slots


def _of_object(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    is_open, is_users, slots = _traits(kind)
    found: dict[str, Any] = {ITEMS: value} if issubclass(kind, _CONTAINERS) else {}
    if not is_open:
        return found
    with suppress(AttributeError):
        if type(attributes := object.__getattribute__(value, "__dict__")) is dict:
            found[ATTRIBUTES] = attributes
    if slots:
        found[VARIABLES] = _Descriptors({name: (member, value) for name, member in slots.items()})
    if is_users:
        return found | _links(type=kind)
    return {} if not issubclass(kind, (nn.Module, dict, *_PLAIN)) and is_resource(value) else found


def is_resource(value: Any) -> bool:
    """Whether it is, or directly holds, a thread, a lock, a file or a socket."""
    held: list[Any] = [value]
    with suppress(AttributeError):
        held += object.__getattribute__(value, "__dict__").values()
    return any(issubclass(type(item), _RESOURCES) for item in held)


def _of_class(kind: type) -> dict[str, Any]:
    bases = {base.__name__: base for base in kind.__bases__}
    if origin_of(kind.__module__) != "user":
        return {LINKS: Links(bases)}
    # A step calls neither a constructor nor the hooks of a trainer or a callback.
    ours = {name for base in kind.__mro__ if origin_of(base.__module__) == "ours" for name in vars(base)}
    unused = {"__init__", "configure_optimizer", *(name for name in ours if name.startswith("on_"))}
    methods = {name: value for name, value in vars(kind).items() if is_code(value) and name not in unused}
    return {VARIABLES: _ClassAttributes(kind), LINKS: Links(methods | bases)}


def names_in(function: Any) -> frozenset[str]:
    """The attributes and globals that its code names."""
    code = getattr(function, "__code__", None)
    return frozenset() if code is None else _names_in(code)[1]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code names, and all its names, which include attributes and imports."""
    named = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(named.union(*(g for g, _ in inner))), frozenset(code.co_names).union(*(n for _, n in inner))


def _of_function(function: types.FunctionType) -> dict[str, Any]:
    home, code = origin_of(function.__globals__.get("__name__")), function.__code__
    if home == "ours":
        return {}
    contents = vars(types.CellType)["cell_contents"]
    cells = {name: (contents, cell) for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)}
    found: dict[str, Any] = {VARIABLES: _Descriptors(cells)} if cells else {}
    if home != "user":
        return found
    links = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
    named, names = _names_in(code)
    # A module of the user's is a namespace too, as in `config.steps += 1`.
    pending, seen = [("globals", function.__globals__, named)], set[int]()
    modules = [
        *(sys.modules.get(name) for name in sorted(names - named)),
        *(found[VARIABLES].read().values() if cells else ()),
    ]
    while pending:
        role, namespace, wanted = pending.pop()
        fixed = {name: namespace[name] for name in sorted(wanted) if is_code(namespace.get(name))}
        links |= {name if role == "globals" else f"{role}.{name}": value for name, value in fixed.items()}
        if variables := wanted - fixed.keys():
            found[role] = _Globals(namespace, variables)
        for module in (*modules, *fixed.values()):
            if type(module) is types.ModuleType and origin_of(module.__name__) == "user" and id(module) not in seen:
                seen.add(id(module))
                pending.append((module.__name__, vars(module), names))
    return found | {ATTRIBUTES: vars(function), LINKS: Links(links)}
