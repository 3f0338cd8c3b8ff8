"""Host memory: how much there is, and page-locked tensors of exactly the size asked for."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import Tensor

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def host_memory() -> tuple[int, int]:
    """Available and total bytes, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    available, total = memory.available, memory.total
    for limit_file, stat_file, field in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int((_CGROUP / limit_file).read_text())
            stats = dict(line.split() for line in (_CGROUP / stat_file).read_text().splitlines())
            available, total = min(available, limit - int(stats[field])), min(total, limit)
    return available, total


class _LockedPages(mmap.mmap):
    address = 0
    owner = 0

    def __del__(self) -> None:
        # At interpreter exit the modules may be gone, and the pages go with the process.
        with contextlib.suppress(Exception):
            if self.owner == os.getpid():
                torch.cuda.synchronize()  # A copy may still be on its way.
                torch.cuda.cudart().cudaHostUnregister(self.address)


class _Pool:
    """Locking takes a third of a second a gigabyte, so pages are kept for the next plan that needs them."""

    def __init__(self) -> None:
        self.spare: dict[int, list[_LockedPages]] | None = None

    def take(self, size: int) -> _LockedPages:
        if self.spare and self.spare.get(size):
            torch.cuda.synchronize()  # A copy from its last use may still be on its way.
            return self.spare[size].pop()
        pages = _LockedPages(-1, size, access=mmap.ACCESS_COPY)
        # Huge pages lock faster, and a loader's forked workers must not copy locked ones.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
        if int(torch.cuda.cudart().cudaHostRegister(address, size, 0)) != 0:
            raise MemoryError("The host could not lock more memory. Free some, or raise the budget.")
        pages.address, pages.owner = address, os.getpid()
        return pages

    def give(self, pages: _LockedPages) -> None:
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


def pinned_like(like: Tensor) -> Tensor:
    """An empty page-locked tensor. `pin_memory=True` would round its size up to a power of two."""
    pages = _pool.take(max(like.nbytes, like.element_size()))
    flat = torch.frombuffer(pages, dtype=like.dtype)
    weakref.finalize(flat.untyped_storage(), _pool.give, pages)
    return flat.as_strided(like.shape, dense_strides(like))


def pinned(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_pinned() else pinned_like(tensor).copy_(tensor)


def dense_strides(like: Tensor) -> tuple[int, ...]:
    """Strides without gaps, in the tensor's own order of dimensions."""
    return torch.empty_like(like, device="meta").stride()
