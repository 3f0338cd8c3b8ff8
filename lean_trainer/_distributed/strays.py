"""Finds a rank that holds memory on another rank's GPU."""

import os
import socket
from collections.abc import Iterable, Sequence

import torch

from lean_trainer._core.errors import warn
from lean_trainer._core.memory.cuda import driver_table, gpu_id
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.world import World

#: A rank's host, process id and GPU.
Process = tuple[str, int, str]


def strays(processes: Sequence[Process], rank: int, table: Iterable[tuple[int, str, int]]) -> list[str]:
    """Those on that rank's GPU, from the driver's table of process, GPU and bytes."""
    host, _, own = processes[rank]
    elsewhere = {pid: other for other, (there, pid, gpu) in enumerate(processes) if there == host and gpu != own}
    return [
        f"Process {pid} (rank {elsewhere[pid]}) holds {format_bytes(size)} on the GPU of rank {rank}. It has used "
        "CUDA before the Trainer chose its GPU, or loaded tensors without map_location='cpu'."
        for pid, gpu, size in table
        if gpu == own and pid in elsewhere
    ]


def find_strays(world: World, device: torch.device) -> list[str]:
    """Those on this rank's GPU. Every rank must ask."""
    if world.size == 1 or device.type != "cuda":
        return []
    processes = world.gather("the GPUs", (socket.gethostname(), os.getpid(), gpu_id(device)))
    return strays(processes, world.rank, driver_table())


def warn_of_strays(world: World, device: torch.device) -> None:
    for message in find_strays(world, device):
        warn(message)
