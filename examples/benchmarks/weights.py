"""Builds a model with the distributions of its own initialisation, at the speed of memory."""

import os
import random
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_NORMAL, _UNIFORM = torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default
_CHUNK, _STOCK = 1 << 19, 1 << 23


def build_quickly(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Python's threads end here, while OpenMP's would stay and hang a forked child.
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool, _CopiedDraws(pool):
            return make()
    finally:
        torch.set_num_threads(threads)


class _CopiedDraws(TorchDispatchMode):
    """torch draws on one core, so large tensors get random windows of one stock of draws, scaled."""

    def __init__(self, pool: Executor) -> None:
        super().__init__()
        self._pool = pool
        self._stocks = {_NORMAL: torch.randn(_STOCK), _UNIFORM: torch.rand(_STOCK)}
        self._random = random.Random(0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in self._stocks or args[0].numel() <= _CHUNK or not args[0].is_contiguous():
            return op(*args, **(kwargs or {}))
        tensor, shift, second = *args, *(0.0, 1.0)[len(args) - 1 :]  # Both operators default to 0 and 1.
        scale = second if op is _NORMAL else second - shift

        def fill(chunk: Tensor, start: int) -> None:
            torch.mul(self._stocks[op][start : start + len(chunk)], scale, out=chunk).add_(shift)

        chunks = tensor.data.view(-1).split(_CHUNK)
        list(self._pool.map(fill, chunks, [self._random.randrange(_STOCK - _CHUNK) for _ in chunks]))
        return tensor
