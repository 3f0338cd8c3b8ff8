"""Nested state as JSON, with its tensors set aside. Reading builds only the types that are listed here."""

import contextlib
import dataclasses
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import repeat
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer._core.encoding.tensor_file import Source, Tensors, can_store
from lean_trainer._core.trees import Size

_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Unstorable(TypeError):
    def __init__(self, value: object) -> None:
        super().__init__(f"a {type(value).__name__}")


def _pairs(mapping: Mapping[Any, Any]) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _sparse(parts: list[Any]) -> Tensor:
    return torch.sparse_coo_tensor(*parts, device="cpu", check_invariants=True).coalesce()


#: For each tag of the stored format: its type, what is stored of a value, and what builds the value from that.
#: A value gets the first tag whose type it has. Those without a type are chosen in `encode`, or are only read.
_TAGS: dict[str, tuple[Any, Any, Callable[[Any], Any]]] = {
    "array": (np.ndarray, lambda array: torch.from_numpy(np.array(array, order="C")), Tensor.numpy),
    "scalar": (np.generic, np.array, lambda array: array[()]),
    "float": (float, str, float),
    "counter": (Counter, _pairs, lambda pairs: Counter(dict(pairs))),
    "dict": (Mapping, _pairs, dict),
    **{kind.__name__: (kind, list, kind) for kind in (tuple, set, frozenset)},
    "deque": (deque, lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    "path": (PurePath, str, Path),
    "dtype": (torch.dtype, lambda dtype: str(dtype).removeprefix("torch."), _DTYPES.__getitem__),
    "device": (torch.device, str, torch.device),
    "sparse": ((), None, _sparse),
    "defaultdict": ((), None, lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1])),
    "Weighting": ((), None, dict),
}


def store_as(tag: str, kind: type, *keys: str) -> None:
    """Gives a dataclass names in the stored format, so that it and its fields can be renamed."""

    def content(value: Any) -> dict[str, Any]:
        return {key: getattr(value, field.name) for key, field in zip(keys, dataclasses.fields(value), strict=True)}

    _TAGS[tag] = kind, content, lambda stored: kind(*map(stored.get, keys))


store_as("Size", Size, "shapes", "elements", "kind")


def encode(value: Any, tensors: dict[str, Source]) -> Any:
    """Anything but a finite number, a string, None or a list becomes an object with one key, which is its tag."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            raise Unstorable(value)
    elif value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return list(map(encode, value, repeat(tensors)))  # A comprehension's frames would halve the depth that fits.
    if isinstance(value, Tensor) and value.layout is torch.sparse_coo:
        whole = value.detach().coalesce()
        return {"sparse": encode([whole.indices(), whole.values(), list(whole.shape)], tensors)}
    if isinstance(value, Tensor) and value.layout is torch.strided and can_store(value.dtype):
        tensors[name := str(len(tensors))] = Source.of(value)
        return {"tensor": encode([name, value.dtype, list(value.shape)], tensors)}
    if isinstance(value, defaultdict) and value.default_factory is not None:
        if value.default_factory not in _FACTORIES.values():
            raise Unstorable(value.default_factory)
        return {"defaultdict": encode([value.default_factory.__name__, dict(value)], tensors)}
    for tag, (kind, content, _) in _TAGS.items():
        if isinstance(value, kind):
            return {tag: encode(content(value), tensors)}
    raise Unstorable(value)


def decode(node: Any, file: Tensors) -> Any:
    if isinstance(node, list):
        return list(map(decode, node, repeat(file)))
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    return file.read(*decode(content, file)) if tag == "tensor" else _TAGS[tag][2](decode(content, file))


def storable(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Without the entries that cannot be stored, for a reader that has its own."""
    kept = {}
    for key, value in values.items():
        with contextlib.suppress(Unstorable):
            encode((key, value), {})
            kept[key] = value
    return kept
