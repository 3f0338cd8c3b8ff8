"""Parks activations in pinned host memory between the forward pass and the backward."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._costs.profile import SMALLEST_PARKED
from lean_trainer._memory.host import pinned_like
from lean_trainer._memory.link import Link, link_of
from lean_trainer._memory.storages import storage_ids
from lean_trainer.strategies._holding import ChangedInPlace

_LARGEST_CHUNK = 1 << 28


class _Arena:
    """Pinned chunks that are filled end to end, so that tensors of any sizes lock about their sum."""

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self._chunk = self._offset = 0

    def clear(self) -> None:
        self._chunk = self._offset = 0

    def take(self, size: int) -> list[Tensor]:
        pieces = []
        while size:
            if self._chunk == len(self._chunks):
                length = min(max(size, sum(map(len, self._chunks)) // 8), _LARGEST_CHUNK)
                self._chunks.append(pinned_like(torch.empty(length, dtype=torch.uint8, device="meta")))
            pieces.append(self._chunks[self._chunk][self._offset : self._offset + size])
            size, self._offset = size - len(pieces[-1]), self._offset + len(pieces[-1])
            if self._offset == len(self._chunks[self._chunk]):
                self._chunk, self._offset = self._chunk + 1, 0
        return pieces


@dataclass(eq=False)
class _Parcel:
    """One storage. It lives as long as autograd may ask for a view of it."""

    link: Link
    pieces: list[Tensor]
    before: "weakref.ref[_Parcel] | None"
    origin: "weakref.ref[torch.UntypedStorage]"
    version: int
    #: Its bytes on the card, while they are leaving and once they are coming back.
    near: Tensor | None
    #: Shares the saved tensor's version while it is leaving.
    witness: Tensor | None
    stored: Any = None
    loaded: Any = None
    spoilt: bool = False

    def __del__(self) -> None:
        if self.near is not None and self.stored is not None:
            self.link.main.wait_event(self.loaded or self.stored)


class Stash:
    """Memory on the card is let go only after the computing stream has waited for the copy that uses it."""

    def __init__(self, model: nn.Module, device: torch.device, quota: float) -> None:
        self._model, self._device, self._quota = model, device, quota
        self._link = link_of(device, "activations")
        self._arena = _Arena()
        self._own: set[int] | None = None
        self._parcels: weakref.WeakValueDictionary[int, _Parcel] = weakref.WeakValueDictionary()
        self._last: weakref.ref[_Parcel] | None = None
        self._parked = 0

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._own is None:
            with _torch.without_function_modes():
                self._own = storage_ids([*self._model.parameters(), *self._model.buffers()])
        self._link.main.wait_stream(self._link.inbound)
        self._arena.clear()
        self._parcels.clear()
        self._last, self._parked = None, 0
        yield

    def hold(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if not plain or tensor.device != self._device or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        key = _torch.storage_id(storage)
        if storage.nbytes() < SMALLEST_PARKED or key in (self._own or ()):
            return None
        parcel = self._parcels.get(key)
        if parcel is None or parcel.origin() is not storage or parcel.version != _torch.version(tensor):
            self._let_go()
            if self._parked >= self._quota:
                return None
            parcel = self._parcels[key] = self._send(tensor, storage)
        return functools.partial(
            self._get, parcel, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def _send(self, tensor: Tensor, storage: torch.UntypedStorage) -> _Parcel:
        link, witness = self._link, tensor.detach()
        with _torch.unobserved():
            near = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            pieces = self._arena.take(len(near))
            parcel = _Parcel(link, pieces, self._last, weakref.ref(storage), _torch.version(tensor), near, witness)
            pairs = list(zip(pieces, near.split([len(piece) for piece in pieces]), strict=True))
            parcel.stored = link.copy(link.outbound, pairs, after=link.mark(link.main))
        self._last, self._parked = weakref.ref(parcel), self._parked + len(near)
        return parcel

    def _let_go(self) -> None:
        """The last parcel has had until the next one to leave."""
        parcel = self._last and self._last()
        if parcel and parcel.witness is not None:
            self._link.main.wait_event(parcel.stored)
            parcel.spoilt = _torch.version(parcel.witness) != parcel.version
            parcel.near = parcel.witness = None

    def _get(self, parcel: _Parcel, dtype: torch.dtype, *layout: Any) -> Tensor:
        if parcel.spoilt or (parcel.witness is not None and _torch.version(parcel.witness) != parcel.version):
            raise ChangedInPlace
        with _torch.without_function_modes():
            self._fetch(parcel)
            if before := parcel.before and parcel.before():
                self._fetch(before)
            self._link.main.wait_event(parcel.loaded or parcel.stored)
            assert parcel.near is not None
            with _torch.unobserved():
                shape, strides, offset = layout
                return parcel.near.new_empty(0, dtype=dtype).set_(parcel.near.untyped_storage(), offset, shape, strides)

    def _fetch(self, parcel: _Parcel) -> None:
        if parcel.near is None:
            link, lengths = self._link, [len(piece) for piece in parcel.pieces]
            parcel.near = torch.empty(sum(lengths), dtype=torch.uint8, device=self._device)
            pairs = list(zip(parcel.near.split(lengths), parcel.pieces, strict=True))
            parcel.loaded = link.copy(link.inbound, pairs, after=link.mark(link.main))
