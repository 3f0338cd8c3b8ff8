"""Keeps compiled code away from tensors that a pass writes to, such as a running mean.

A compiled backward pass recomputes from its inputs, and would find their new values there.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import GraphChanged
from lean_trainer._core.memory.storages import is_ordinary, storage_ids, tensors_in
from lean_trainer._core.state.reachable import Writes

#: A step notices a first write to a larger tensor by itself.
_SMALL = 1 << 16


class ReadsChangingState(Exception):
    """Raised before the region has done anything, so that its plain code can run in its place."""


class ChangingState:
    def __init__(self, model: nn.Module, written: Writes) -> None:
        norms = filter(_torch.only_records_statistics, model.modules())
        self._written, self._statistics = written, {id(buffer) for norm in norms for buffer in norm.buffers()}
        self._tensors = weakref.WeakValueDictionary(
            {key: value for key, value in written.seen.items() if key not in self._statistics}
        )

    def refuse(self, arguments: Sequence[Any]) -> None:
        if self._tensors and not storage_ids(list(self._tensors.values())).isdisjoint(storage_ids(arguments)):
            raise ReadsChangingState

    @contextmanager
    def first_run(self, arguments: Sequence[Any]) -> Iterator[None]:
        """Code that is compiled in mid-run may write to what no profile has seen change."""
        plain = (t for t in tensors_in(arguments) if is_ordinary(t) and id(t) not in self._statistics)
        copies = {t: _bits(t) for t in plain if t.is_leaf and (t.numel() <= _SMALL or t in self._written)}
        yield
        if changed := [tensor for tensor, copy in copies.items() if not torch.equal(_bits(tensor), copy)]:
            self._written.add(changed)
            raise GraphChanged("a compiled block has begun to write to its state")


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
