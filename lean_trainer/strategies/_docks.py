"""The fixed places at which tensors enter and leave a CUDA graph.

A place lies in the graphs' own pool and does not keep its memory, which other graphs reuse. So an inlet may be
written only just before its graph's replay, and an outlet read only just after it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory.host import dense_strides
from lean_trainer._memory.storages import aligned_bytes


def _blanks(likes: Sequence[Tensor]) -> list[Callable[..., Tensor]]:
    """Each takes `device=`. `empty_like` of a tensor on the meta device would run in Python, ten times slower."""
    return [partial(torch.empty_strided, like.shape, dense_strides(like), dtype=like.dtype) for like in likes]


class Inlet:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._blanks = _blanks(likes)
        self._owners: list[Tensor] = []
        self._places: list[Tensor] = []

    def allocate(self, device: torch.device) -> None:
        """First of all in a capture, or the graph's own kernels could overwrite what has been put here."""
        self._owners = [blank(device=device) for blank in self._blanks]
        self._places = list(map(_torch.unowned, self._owners))

    def put(self, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places, tensors, strict=True):
            place.copy_(tensor)

    def take(self) -> list[Tensor]:
        """In the capture. The memory stays taken for as long as the caller or autograd keeps the tensor."""
        owners, self._owners = self._owners, []
        return [tensor.data for tensor in owners or self._places]


class Outlet:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._blanks = _blanks(likes)
        self._places: list[Tensor] = []

    def put(self, tensors: Sequence[Tensor]) -> None:
        """In the capture, whose remainder the tensors must outlive."""
        self._places = list(map(_torch.unowned, tensors))

    def take(self) -> list[Tensor]:
        pairs = zip(self._blanks, self._places, strict=True)
        return [blank(device=place.device).copy_(place) for blank, place in pairs]


class Bundle:
    """An outlet for many tensors. The graph packs them, so that the host launches one copy and gets views of it."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._layouts: list[tuple[torch.dtype, torch.Size, Sequence[int], int]] = []
        self._size = 0
        for like in likes:
            self._layouts.append((like.dtype, like.shape, dense_strides(like), self._size // like.element_size()))
            self._size += aligned_bytes(like)
        self._place: Tensor | None = None

    def put(self, tensors: Sequence[Tensor]) -> None:
        """Last of all in a capture."""
        if tensors:
            memory = torch.empty(self._size, dtype=torch.uint8, device=tensors[0].device)
            with torch.no_grad():
                _torch.copy_all(self._views(memory), list(tensors))
            self._place = _torch.unowned(memory)

    def take(self) -> list[Tensor]:
        return [] if self._place is None else self._views(self._place.clone())

    def _views(self, memory: Tensor) -> list[Tensor]:
        typed = {dtype: memory.view(dtype) for dtype, *_ in self._layouts}
        return [typed[dtype].as_strided(shape, strides, offset) for dtype, shape, strides, offset in self._layouts]
