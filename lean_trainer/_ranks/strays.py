"""Finds a rank that holds memory on another rank's card, as one that calls `.cuda()` too early does on card 0."""

import os
import socket
import warnings
from collections.abc import Iterable, Sequence

import torch

from lean_trainer._memory.cuda import card_id, driver_table
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._world.world import World

#: A rank's host, process id and card.
Seat = tuple[str, int, str]


def strays(seats: Sequence[Seat], rank: int, table: Iterable[tuple[int, str, int]]) -> list[str]:
    """Those on that rank's card, from the driver's table of process, card and bytes."""
    host, _, own = seats[rank]
    elsewhere = {pid: other for other, (there, pid, card) in enumerate(seats) if there == host and card != own}
    return [
        f"Process {pid} (rank {elsewhere[pid]}) holds {format_bytes(size)} on the card of rank {rank}. It has used "
        "CUDA before the Trainer chose its card, or loaded tensors without map_location='cpu'."
        for pid, card, size in table
        if card == own and pid in elsewhere
    ]


def find_strays(world: World, device: torch.device) -> list[str]:
    """Those on this rank's card. Every rank must ask."""
    if world.size == 1 or device.type != "cuda":
        return []
    seats = world.gather("the cards", (socket.gethostname(), os.getpid(), card_id(device)))
    return strays(seats, world.rank, driver_table())


def warn_of_strays(world: World, device: torch.device) -> None:
    for message in find_strays(world, device):
        warnings.warn(message, stacklevel=2)
