"""The fixed places at which tensors enter and leave a CUDA graph.

A place lies in the graphs' own pool and does not keep its memory, which other graphs reuse. So an inlet may be
written only just before its graph's replay, and an outlet read only just after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory.host import dense_strides
from lean_trainer._memory.storages import aligned_bytes


class _Outline(NamedTuple):
    """`empty_like` of a tensor on the meta device would run in Python, and take ten times as long as these do."""

    dtype: torch.dtype
    shape: torch.Size
    strides: Sequence[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Outline":
        return cls(tensor.dtype, tensor.shape, dense_strides(tensor))

    def copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype).copy_(tensor)

    def untouched(self, device: torch.device) -> Tensor:
        """With deterministic algorithms, `torch.empty` launches a kernel that fills the memory."""
        storage = torch.UntypedStorage(self.shape.numel() * self.dtype.itemsize, device=device)
        return torch.empty(0, dtype=self.dtype, device=device).set_(storage, 0, self.shape, self.strides)


class Inlet:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._outlines = list(map(_Outline.of, likes))
        self._owners: list[Tensor] = []
        self._places: list[Tensor] = []

    def allocate(self, device: torch.device) -> None:
        """First of all in a capture, or the graph's own kernels could overwrite what has been put here."""
        self._owners = [outline.untouched(device) for outline in self._outlines]
        self._places = list(map(_torch.unowned, self._owners))

    def put(self, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places, tensors, strict=True):
            place.copy_(tensor)

    def take(self) -> list[Tensor]:
        """In the capture. The first call's tensors keep the memory for as long as they live."""
        owners, self._owners = self._owners, []
        return [tensor.data for tensor in owners or self._places]


class Outlet:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._outlines = list(map(_Outline.of, likes))
        self._places: list[Tensor] = []

    def put(self, tensors: Sequence[Tensor]) -> None:
        """In the capture, whose remainder the tensors must outlive."""
        self._places = list(map(_torch.unowned, tensors))

    def take(self) -> list[Tensor]:
        return [outline.copy_of(place) for outline, place in zip(self._outlines, self._places, strict=True)]


class Bundle:
    """An outlet for many tensors. The graph packs them, so that the host launches one copy and gets views of it."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._layouts: list[tuple[torch.dtype, torch.Size, Sequence[int], int]] = []
        self._size = 0
        for like in likes:
            self._layouts.append((*_Outline.of(like), self._size // like.element_size()))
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
