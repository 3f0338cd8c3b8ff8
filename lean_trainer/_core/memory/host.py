"""Host memory: how much there is, and page-locked tensors of exactly the size asked for."""

import contextlib
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.errors import warn
from lean_trainer._core.memory.sizes import format_bytes

_ROOT = Path("/")
#: From this size on, a buffer is locked only if that leaves a reserve of the host's memory.
_LARGE, _RESERVED_SHARE, _MOST_RESERVED = 1 << 24, 0.04, 4 << 30
#: By file system: its usual mount, the files with a limit, and the entries of `memory.stat` that cannot be dropped.
_CGROUPS = {
    "cgroup2": ("sys/fs/cgroup", ("memory.max", "memory.high"), ("anon", "shmem")),
    "cgroup": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}


class HostIsFull(torch.OutOfMemoryError):
    """A plan that offloads less may fit, and a smaller batch will not."""


def host_memory() -> tuple[int, int]:
    """Available and total bytes, within the limits that a container, Slurm or systemd has put on this process."""
    memory = psutil.virtual_memory()
    available, total = memory.available, memory.total
    for system, (usual_mount, limit_files, kept) in _CGROUPS.items():
        for folder, name in itertools.product(_cgroup_folders(system, usual_mount), limit_files):
            with contextlib.suppress(ValueError):  # The file is missing, or says "max".
                limit = int(_read(folder / name))
                stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                used = sum(int(stats.get(entry, 0)) for entry in kept)
                available, total = min(available, max(0, limit - used)), min(total, limit)
    return available, total


def _cgroup_folders(system: str, mount: str) -> list[Path]:
    """Those of this process's cgroup and of all above it."""
    own, top, controller = PurePosixPath("/"), "/", "memory" if system == "cgroup" else ""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            own = PurePosixPath(path)
    for line in _read(_ROOT / "proc/self/mountinfo").splitlines():  # A later mount hides an earlier one.
        place, _, kind = (part.split() for part in line.partition(" - "))
        if kind[:1] == [system] and (not controller or controller in kind[-1].split(",")):
            top, mount = place[3], place[4].lstrip("/")
    # A container may mount only its own part of the hierarchy, while `/proc` gives the path in all of it.
    below = own.relative_to(top) if own.is_relative_to(top) and ".." not in own.parts else PurePosixPath()
    return [_ROOT / mount / part for part in (below, *below.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


class _LockedPages(mmap.mmap):
    address = 0
    #: The process that has locked them, if one could.
    owner = 0

    def __del__(self) -> None:
        # At interpreter exit the modules may be gone, and the pages go with the process.
        with contextlib.suppress(Exception):
            if self.owner == os.getpid():
                _synchronize()
                torch.cuda.cudart().cudaHostUnregister(self.address)


def _lock(address: int, size: int) -> None:
    if int(torch.cuda.cudart().cudaHostRegister(address, size, 0)) != 0:
        # The runtime keeps the error for whoever asks next, and torch asks after each launch of a kernel.
        with contextlib.suppress(RuntimeError):
            _torch.keep_busy(1)
        raise MemoryError


def _synchronize() -> None:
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
            _synchronize()
            return self.spare[size].pop()
        if self.spare or size >= _LARGE:
            self._make_room(size)
        pages = _LockedPages(-1, size, access=mmap.ACCESS_COPY)
        # Huge pages lock faster, and a loader's forked workers must not copy locked ones.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        # The driver would fault the pages in on one thread, which takes several times as long.
        with _torch.unobserved():
            pages.address = torch.frombuffer(pages, dtype=torch.uint8).zero_().data_ptr()
        try:
            _lock(pages.address, size)
            pages.owner = os.getpid()
        except MemoryError:  # Copies to and from pageable memory give the same values, but make the host wait.
            warn(
                "CUDA refuses to page-lock more host memory, as it may under WSL2. Offloading goes on with pageable "
                "memory, which is slower."
            )
        return pages

    def _make_room(self, size: int) -> None:
        """Locked pages cannot be swapped out, so the system would kill the process once they fill its memory."""
        available, total = host_memory()
        reserve = min(_RESERVED_SHARE * total, _MOST_RESERVED)
        if self.spare and 4 * size > available - reserve:
            self.spare.clear()
            available = host_memory()[0]
        if size >= _LARGE and size > available - reserve:
            raise HostIsFull(f"The host has no room to offload another {format_bytes(size)}.")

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
