"""The quickstart's byte-level model and its text, with an endless stream of batches for the benchmarks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lean_trainer._recipes.byte_model import ByteModel, library_text

__all__ = ["ByteModel", "library_text", "windows"]


def windows(text: Tensor, rows: int, length: int, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless batches of bytes and the bytes that follow them."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text) - length, (rows, 1), generator=generator)
        window = text[starts + torch.arange(length + 1)].long()
        yield window[:, :-1], window[:, 1:]
