"""Host memory: how much there is, and page-locked tensors of exactly the size asked for."""

import contextlib
import mmap
import os
import warnings
import weakref
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory import cgroups


def host_memory() -> tuple[int, int]:
    """Available and total bytes, within the limits of the container or the job."""
    memory = psutil.virtual_memory()
    available, total = memory.available, memory.total
    for limit, used in cgroups.limits():
        available, total = min(available, max(0, limit - used)), min(total, limit)
    return available, total


class _LockedPages(mmap.mmap):
    address = 0
    #: The process that has locked them, if one could.
    owner = 0

    def __del__(self) -> None:
        # At interpreter exit the modules may be gone, and the pages go with the process.
        with contextlib.suppress(Exception):
            if self.owner == os.getpid():
                _settle()
                torch.cuda.cudart().cudaHostUnregister(self.address)


def _lock(address: int, size: int) -> None:
    if int(torch.cuda.cudart().cudaHostRegister(address, size, 0)) != 0:
        # The runtime keeps the error for whoever asks next, and torch asks after each launch of a kernel.
        with contextlib.suppress(RuntimeError):
            _torch.keep_busy(1)
        raise MemoryError


def _settle() -> None:
    """Waits for any copy that may still be on its way to or from pages that have been let go."""
    torch.cuda.synchronize()


class _Pool:
    """Locking is slow, so pages are kept for the next plan that needs them."""

    def __init__(self) -> None:
        self.spare: dict[int, list[_LockedPages]] | None = None
        #: The size of each locked range that is in use, by its address.
        self.lent: dict[int, int] = {}

    def take(self, size: int) -> _LockedPages:
        if self.spare and self.spare.get(size):
            _settle()
            return self.spare[size].pop()
        if self.spare and size > host_memory()[0] // 4:
            self.spare.clear()
        pages = _LockedPages(-1, size, access=mmap.ACCESS_COPY)
        # Huge pages lock faster, and a loader's forked workers must not copy locked ones.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        # The driver would fault the pages in on one thread, which takes several times as long.
        with _torch.unobserved():
            address = torch.frombuffer(pages, dtype=torch.uint8).zero_().data_ptr()
        pages.address = address
        try:
            _lock(address, size)
            pages.owner = os.getpid()
        except MemoryError:  # Copies to and from pageable memory give the same values, but make the host wait.
            warnings.warn(
                "CUDA refuses to page-lock more host memory, as it may under WSL2. Offloading goes on with pageable "
                "memory, which is slower.",
                stacklevel=1,
            )
        return pages

    def give(self, pages: _LockedPages) -> None:
        self.lent.pop(pages.address, None)
        if self.spare is not None:
            self.spare.setdefault(len(pages), []).append(pages)


_pool = _Pool()


@contextlib.contextmanager
def reusing_pinned_pages() -> Iterator[None]:
    _pool.spare = {}
    try:
        yield
    finally:
        _pool.spare = None


def locked_bytes() -> int:
    """All that the package has locked, and could use anew."""
    return sum(_pool.lent.values()) + sum(size * len(found) for size, found in (_pool.spare or {}).items())


def pinned_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor, page-locked if CUDA allows. `pin_memory=True` would round its size up to a power of two."""
    dtype = dtype or like.dtype
    pages = _pool.take(max(like.numel(), 1) * dtype.itemsize)
    flat = torch.frombuffer(pages, dtype=dtype)
    _pool.lent[pages.address] = len(pages)
    weakref.finalize(flat.untyped_storage(), _pool.give, pages)
    return flat.as_strided(like.shape, dense_strides(like))


def is_locked(tensor: Tensor) -> bool:
    return bool(_pool.lent) and tensor.layout is torch.strided and tensor.data_ptr() in _pool.lent


def pinned(tensor: Tensor) -> Tensor:
    return tensor if is_locked(tensor) else pinned_like(tensor).copy_(tensor)


def dense_strides(like: Tensor) -> tuple[int, ...]:
    """Strides without gaps, in the tensor's own order of dimensions."""
    return torch.empty_like(like, device="meta").stride()
