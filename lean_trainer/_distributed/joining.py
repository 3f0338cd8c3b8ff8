"""Joins the processes that a launcher has started."""

import atexit
import os

import torch
import torch.distributed as dist

from lean_trainer._core.world import World
from lean_trainer._distributed.group import Group, timeout

#: Where accelerate reads the world size and a process's place, under torchrun and under MPI.
_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_RANKS = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
_LOCAL_RANKS = ("LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")

_groups: dict[tuple[torch.device, object], Group] = {}


def _setting(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def launched_size() -> int:
    """The number of ranks, and 0 without a launcher."""
    if not dist.is_available():
        return 0
    if dist.is_initialized():
        return dist.get_world_size()
    return (_setting(_SIZES) or 0) if "MASTER_ADDR" in os.environ else 0


def launched_rank() -> int:
    if not launched_size():
        return 0
    return dist.get_rank() if dist.is_initialized() else _setting(_RANKS) or 0


def local_gpu() -> int | None:
    """The GPU that the launcher means for this process. More ranks than GPUs share them."""
    rank = _setting(_LOCAL_RANKS) if launched_size() else None
    return None if rank is None else rank % torch.cuda.device_count()


def world_on(device: torch.device, *, even_alone: bool) -> World:
    """A single launched process needs no group, unless it asks for a strategy that does."""
    if launched_size() < 2 - even_alone:
        return World()
    neighbours = _setting(_LOCAL_SIZES) or 1
    has_own_gpu = device.type == "cuda" and neighbours <= torch.cuda.device_count()
    backend = "nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
    if not dist.is_initialized():
        _join(device, backend)
    if (device, dist.group.WORLD) not in _groups:
        _groups[device, dist.group.WORLD] = Group(
            device, backend if backend in dist.get_backend() else "gloo", neighbours
        )
        atexit.register(_release)
    return _groups[device, dist.group.WORLD]


def _join(device: torch.device, backend: str) -> None:
    from accelerate import PartialState  # Importing it takes a second.

    if launched_size() > 1:
        PartialState(cpu=device.type == "cpu", backend=backend, timeout=timeout())
    if not dist.is_initialized():  # accelerate joins no lone process, and none once it has settled on a single one.
        dist.init_process_group(backend, timeout=timeout())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    atexit.register(_leave)


def _release() -> None:
    """A gloo thread that outlives the interpreter aborts the process when it frees its last message."""
    while _groups:
        _groups.popitem()[1].release()


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
