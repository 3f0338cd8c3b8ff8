"""How the single values in a step's state, and the shells of its objects, go into a checkpoint and come back."""

import datetime
import enum
import logging
import random
import sys
import types
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer._core import _torch, rng
from lean_trainer._core.encoding.tree import storable
from lean_trainer._core.memory.storages import is_ordinary
from lean_trainer._core.rng import GENERATORS
from lean_trainer._core.state.holders import ATOMS, contents_of, is_code, origin_of, refill
from lean_trainer._core.state.reachable import ReachableState
from lean_trainer._core.tensors import HOST
from lean_trainer._optim import values
from lean_trainer._optim.weights import Weights
from lean_trainer.engine.checkpointing.changes import fingerprint

Difference = dict[str, Any]
_TIMES = {kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}
_NAMED = (PurePath, enum.Enum, logging.Logger)
_VALUES = (Tensor, np.ndarray, np.generic, set, frozenset, *_NAMED, *_TIMES.values(), *GENERATORS, *ATOMS)
_JSON = (type(None), bool, int, float, str)
_BASES = (defaultdict, OrderedDict, dict, list, tuple, deque, types.SimpleNamespace)


class Names:
    """The classes and functions that a checkpoint may name: the user's own, torch.nn's, and those in the state.

    Nothing is imported or called to find one.
    """

    def __init__(self) -> None:
        self._met: dict[str, Any] = {self._name(kind): kind for kind in (*_BASES, Counter, int, float, set)}

    @staticmethod
    def _name(code: Any) -> str:
        line = f"@{code.__code__.co_firstlineno}" if getattr(code, "__name__", "") == "<lambda>" else ""
        return f"{getattr(code, '__module__', None)}:{getattr(code, '__qualname__', None)}{line}"

    def meet(self, value: Any) -> None:
        factory = value.default_factory if isinstance(value, defaultdict) else None
        for code in (type(value), *(each for each in (value, factory) if is_code(each))):
            self._met.setdefault(self._name(code), code)

    def of(self, code: Any) -> str | None:
        return name if self.find(name := self._name(code)) is code else None

    def find(self, name: str | None) -> Any:
        if name is None or name in self._met:
            return self._met.get(name or "")
        home, _, path = name.partition(":")
        layers = home.startswith("torch.nn.modules.") or home in ("torch.nn.functional", "torch._C._nn")
        found = sys.modules.get(home) if layers or origin_of(home) == "user" else None
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        return found if self._name(found) == name else None


def is_value(value: Any) -> bool:
    return issubclass(type(value), _VALUES)


def is_plain(key: Any) -> bool:
    return all(map(is_plain, key)) if type(key) is tuple else type(key) in ATOMS or isinstance(key, np.generic)


def is_flat(value: Any) -> bool:
    """Whether it is a sequence of plain values, which is stored as one."""
    return type(value) in (list, deque) and ATOMS.issuperset(map(type, value))


def _is_storable(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _data(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def _gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _tags(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name[0] != "_" and type(value) in _JSON}


def reveals(value: Any, secrets: list[str]) -> bool:
    """Whether a checkpoint would show one of the secrets along with this value."""
    if isinstance(value, str | bytes | PurePath):
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        return any(secret in text for secret in secrets)
    if isinstance(value, Tensor):
        return reveals(list(_tags(value).values()), secrets)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return reveals(value.tolist(), secrets)
    items = value if secrets and isinstance(value, list | tuple | deque | set | frozenset) else ()
    return any(reveals(item, secrets) for item in items if type(item) not in (int, float))


def layout_in(base: Tensor, view: Tensor) -> Difference:
    offset = view.storage_offset() - base.storage_offset()
    return {"base": [*base.shape, *base.stride()], "shape": [*view.shape], "stride": [*view.stride()], "offset": offset}


def viewed(base: Any, layout: Difference, copy: Tensor) -> Tensor:
    """The view of `base` that `copy` was, or the copy if this program's base is another."""
    if not (isinstance(base, Tensor) and base.dtype is copy.dtype and [*base.shape, *base.stride()] == layout["base"]):
        return copy
    base = base.detach() if base.requires_grad else base
    return base.as_strided(layout["shape"], layout["stride"], base.storage_offset() + layout["offset"])


def digest(weights: Weights, value: Any) -> Any:
    """What differs once the value has changed."""
    if isinstance(value, Tensor):
        parts = (part for part in (value, _gradient(value)) if part is not None and _is_storable(part))
        prints = [
            (part.shape, fingerprint(weights, part if part in weights.masters else _data(part))) for part in parts
        ]
        return _is_storable(value) and (prints, _tags(value))
    if isinstance(value, np.ndarray):
        plain = value.flags.writeable and not value.dtype.hasobject
        return plain and (value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data))
    if issubclass(type(value), GENERATORS):
        return zlib.crc32(rng.as_bytes(rng.get_state(value)))
    return frozenset(value) if isinstance(value, set | frozenset) else repr(value)


def stamps(walk: ReachableState) -> list[Any]:
    """What changes when a tensor or an array in a long container is written to."""
    arrays = [zlib.crc32(array.tobytes()) for array in walk.large_arrays]
    return [*map(_torch.version, (*walk.registered, *walk.loose)), *arrays]


def stored(weights: Weights, value: Any, names: Names) -> Difference | None:
    """None for what cannot be stored."""
    if isinstance(value, Tensor):
        grad = _gradient(value)
        cast = value in weights.masters  # A plan keeps this weight of a teacher in 16 bits.
        true = torch.cat(list(values.parts(weights, value))).view(value.shape).cpu() if cast else _data(value)
        data = {"value": true, "grad": None if grad is None else _data(grad), "tags": _tags(value)}
        trains = value.requires_grad if isinstance(value, nn.Parameter) else None
        whole = (_is_storable(value) or value.is_sparse) and storable(data)
        facts = {"on_device": not value.is_cpu, "trains": trains, "leaf": value.is_leaf and value.requires_grad}
        return data | facts if whole else None
    if isinstance(value, logging.Logger):
        return {"logger": value.name}
    if issubclass(type(value), GENERATORS):
        kind = type(value.bit_generator).__name__ if isinstance(value, np.random.Generator) else type(value).__name__
        on_device = isinstance(value, torch.Generator) and value.device.type != "cpu"
        return {"generator": rng.states({"": value}), "kind": kind, "on_device": on_device}
    if is_code(value) or isinstance(value, enum.Enum):
        name = names.of(value if is_code(value) else type(value))
        return {"name": name, "member": None if is_code(value) else value.name} if name else None
    if type(value) in _TIMES.values():
        return {"time": value.isoformat(), "kind": type(value).__name__}
    return {"value": value} if type(value) in _JSON or is_flat(value) or storable({"": value}) else None


def restored(difference: Difference, old: Any, device: torch.device, names: Names) -> Any:
    """None for what this program no longer has."""
    device = device if difference.get("on_device") else HOST
    if "generator" in difference:
        reuse = difference.get("in_place") and issubclass(type(old), GENERATORS)
        generator = old if reuse else _generator(difference["kind"], device)
        rng.restore({"": generator} if generator else {}, difference["generator"])
        return generator
    if "name" in difference:
        code = names.find(difference["name"])
        return code if code is None or difference["member"] is None else code.__members__.get(difference["member"])
    if "time" in difference:
        return _TIMES[difference["kind"]].fromisoformat(difference["time"])
    if "logger" in difference:
        return logging.getLogger(difference["logger"])
    value = difference["value"]
    if difference.get("in_place") and _refilled(old, value):
        value = old
    elif isinstance(value, Tensor) and difference["trains"] is None:
        value = value.to(device).requires_grad_(difference["leaf"])
    elif isinstance(value, Tensor):
        value = nn.Parameter(value.to(device), difference["trains"])
    if isinstance(value, Tensor):
        value.grad = None if difference["grad"] is None else difference["grad"].to(value.device)
        vars(value).update(difference["tags"])
    return value


def _refilled(old: Any, value: Any) -> bool:
    if isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
        old.data.copy_(value)
    elif isinstance(old, Tensor):
        old.data = value.to(old.device)
    elif isinstance(old, np.ndarray) and old.shape == value.shape:
        old[...] = value
    elif isinstance(old, set | list | deque):
        refill(old, contents_of(value))
    else:
        return False
    return True


def _generator(kind: str, device: torch.device) -> Any:
    bits = getattr(np.random, kind, None)
    if isinstance(bits, type) and issubclass(bits, np.random.BitGenerator):
        return np.random.Generator(bits())
    if kind == "Generator":
        return torch.Generator(device)
    return {"Random": random.Random(), "RandomState": np.random.RandomState()}.get(kind)


def shell_of(value: Any, names: Names) -> Difference | None:
    """What it takes to make an object of its class with nothing in it, if that can be done."""
    factory = value.default_factory if isinstance(value, defaultdict) else None
    maxlen = value.maxlen if isinstance(value, deque) else None
    shell = {"type": names.of(type(value)), "maxlen": maxlen, "factory": factory and names.of(factory)}
    return shell if (shell["factory"] or not factory) and empty(shell, names) is not None else None


def empty(shell: Difference, names: Names) -> Any:
    """No code of its class is called. None for a class that this program lacks, or that is not pure Python."""
    if not isinstance(kind := names.find(shell["type"]), type) or hasattr(kind, "__del__"):
        return None
    base: Any = next((base for base in _BASES if issubclass(kind, base)), object)
    with suppress(TypeError):
        value = base.__new__(kind)
        if base is deque:
            deque.__init__(value, (), shell["maxlen"])
        elif base is defaultdict:
            value.default_factory = names.find(shell["factory"])
        return value
    return None
