"""From tensors and operator arguments to the storages that hold their bytes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch

#: Tensors that share one buffer start at multiples of this, as the allocator's own do.
ALIGNMENT = 512
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)


class Deferred(Tensor):
    """A tensor that is computed only when its values are needed, and has no memory of its own."""

    def held(self) -> Tensor | None:
        """What has been made for it so far."""
        raise NotImplementedError


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _SEQUENCES):
        for item in value:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, _CONTAINERS):
                yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def is_ordinary(tensor: Tensor) -> bool:
    """False for a sparse tensor, and for a subclass such as a quantized weight, which has a format of its own."""
    return type(tensor) in _torch.ORDINARY and tensor.layout is torch.strided


def storages_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        if isinstance(tensor, Deferred):
            return [storage for held in tensors_in(tensor.held()) for storage in storages_of(held)]
        if torch.nn.parameter.is_lazy(tensor):
            return []
        if hasattr(tensor, "__tensor_flatten__"):
            inner = tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
            return [storage for part in inner for storage in storages_of(part)]
        with _torch.as_plain_tensors():
            return [tensor.untyped_storage()] if tensor.layout is torch.strided else []
    if tensor.layout is torch.sparse_coo:
        return [part.untyped_storage() for part in _torch.sparse_parts(tensor)]
    return [tensor.untyped_storage()] if tensor.layout is torch.strided else []


def storage_ids(value: Any) -> set[int]:
    return {_torch.storage_id(s) for tensor in tensors_in(value) for s in storages_of(tensor)}


def by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        for key in storage_ids(tensor):
            found.setdefault(key, []).append(tensor)
    return found


def aliased(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Those whose memory other tensors share, such as those of a `state_dict()` that the user's code holds."""
    for sharing in by_storage(filter(is_ordinary, tensors)).values():
        if _torch.storage_users(sharing[0]) > len(sharing) + 1:  # Asking takes one.
            yield from sharing


def new_storages(op: Any, inputs: Any, outputs: Any) -> Iterator[tuple[Tensor, torch.UntypedStorage]]:
    """The storages that an operator allocated, each with the output that holds it."""
    # `torch.tensor` fills its storage first and shows it to the dispatcher afterwards.
    seen = set() if op is torch.ops.aten.lift_fresh.default else storage_ids(inputs)
    for tensor in tensors_in(outputs):
        for storage in storages_of(tensor):
            if _torch.storage_id(storage) not in seen:
                seen.add(_torch.storage_id(storage))
                yield tensor, storage


def bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """The bytes that the tensors occupy on a device, shared storage counted once."""
    storages = (s for tensor in tensors for s in storages_of(tensor) if s.device == device)
    return sum({_torch.storage_id(s): s.nbytes() for s in storages}.values())


def aligned_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def bytes_touched(tensor: Tensor) -> int:
    """What a kernel reads or writes of it. An expanded tensor has more elements than bytes."""
    return sum(min(tensor.numel() * tensor.element_size(), storage.nbytes()) for storage in storages_of(tensor))
