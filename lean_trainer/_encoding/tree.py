"""Nested state as JSON, with its tensors set aside. Reading builds only the types that are listed here."""

import dataclasses
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer._batches import Size
from lean_trainer._costs.profile import Block
from lean_trainer._encoding.tensor_file import Source, TensorFile, can_store
from lean_trainer._losses.tally import Weighting

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_RECORDS: dict[str, Any] = {"Block": Block, "Size": Size, "Weighting": Weighting}
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Unstorable(TypeError):
    def __init__(self, value: object) -> None:
        super().__init__(f"a {type(value).__name__}")


def encode(value: Any, tensors: dict[str, Source]) -> Any:
    """Anything but a number, a string, None or a list becomes an object with one key, which names its type."""

    def each(items: Any) -> list[Any]:
        return [encode(item, tensors) for item in items]

    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            raise Unstorable(value)
        array = {"array": encode(torch.from_numpy(np.array(value, order="C")), tensors)}
        return array if isinstance(value, np.ndarray) else {"scalar": array}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.layout is torch.sparse_coo:
        whole = value.detach().coalesce()
        return {"sparse": each([whole.indices(), whole.values(), list(whole.shape)])}
    if isinstance(value, Tensor) and value.layout is torch.strided and can_store(value.dtype):
        tensors[name := str(len(tensors))] = Source.of(value)
        return {"tensor": each([name, value.dtype, list(value.shape)])}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, defaultdict) and value.default_factory is not None:
        if value.default_factory not in _FACTORIES.values():
            raise Unstorable(value.default_factory)
        return {"defaultdict": each([value.default_factory.__name__, dict(value)])}
    if isinstance(value, Mapping):
        return {"counter" if isinstance(value, Counter) else "dict": [each(pair) for pair in value.items()]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: each(value)}
    if type(value) in _RECORDS.values():
        return {
            type(value).__name__: encode({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, tensors)
        }
    simple: dict[type, tuple[str, Callable[[], Any]]] = {
        deque: ("deque", lambda: [each(value), value.maxlen]),
        bytes: ("bytes", lambda: value.hex()),
        complex: ("complex", lambda: [value.real, value.imag]),
        PurePath: ("path", lambda: str(value)),
        torch.dtype: ("dtype", lambda: str(value).removeprefix("torch.")),
        torch.device: ("device", lambda: str(value)),
    }
    for kind, (name, content) in simple.items():
        if isinstance(value, kind):
            return {name: content()}
    raise Unstorable(value)


def storable(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Without the entries that cannot be stored, for a reader that has its own."""
    kept = {}
    for key, value in values.items():
        try:
            encode((key, value), {})
        except Unstorable:
            continue
        kept[key] = value
    return kept


def decode(node: Any, file: TensorFile) -> Any:
    if isinstance(node, list):
        return [decode(item, file) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, raw),) = node.items()
    builders: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "float": float,
        "dict": dict,
        "defaultdict": lambda found: defaultdict(_FACTORIES[found[0]], found[1]),
        "counter": lambda pairs: Counter(dict(pairs)),
        "tensor": lambda found: file.read(*found),
        "sparse": lambda found: torch.sparse_coo_tensor(*found, device="cpu", check_invariants=True).coalesce(),
        "array": Tensor.numpy,
        "scalar": lambda array: array[()],
        "deque": lambda found: deque(*found),
        "bytes": bytes.fromhex,
        "complex": lambda found: complex(*found),
        "path": Path,
        "dtype": _DTYPES.__getitem__,
        "device": torch.device,
    }
    content = decode(raw, file)
    return _RECORDS[kind](**content) if kind in _RECORDS else builders[kind](content)
