"""Finds saved tensors that the forward pass then writes to behind autograd's back, through `.data` or NumPy.

A plain backward pass reads the new values. A recomputed or offloaded tensor would have the old ones.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.guards import named_arguments, written_tensors
from lean_trainer._core.memory.storages import storage_ids, storages_of
from lean_trainer._planner.costs.trace import NEVER, Overwrite, Save


class Overwrites:
    """Knows storages by their ids, so it must be told when one is freed."""

    def __init__(self) -> None:
        self._saves: dict[int, list[Save]] = {}
        self._tensors: dict[int, list[weakref.ref[Tensor]]] = {}
        self._found: list[Overwrite] = []
        #: Recurrent cells write to one gate after they have saved another of the same storage.
        self._gates: set[int] = set()
        #: The saved tensors whose `.data` the running module has taken, each with the storage that it had then.
        self._detached: list[tuple[Tensor, torch.UntypedStorage]] = []

    def note_save(self, tensor: Tensor, save: Save) -> None:
        for key in storage_ids(_torch.unwrapped(tensor)) - self._gates:
            self._saves.setdefault(key, []).append(save)
            if type(tensor) is Tensor:
                self._tensors.setdefault(key, []).append(weakref.ref(tensor))

    def note_free(self, key: int) -> None:
        if any(tensor() is not None for tensor in self._tensors.pop(key, ())):  # Its `.data` has been assigned to.
            self._note_unseen(key)
        self._saves.pop(key, None)
        self._gates.discard(key)

    def before(self, op: Any, args: Any, kwargs: dict[str, Any], now: int) -> None:
        """For each operator of the forward pass."""
        if op is torch.ops.aten.detach.default:
            self._detached += [(args[0], s) for s in storages_of(args[0]) if _torch.storage_id(s) in self._saves]
        elif _writes_values(op):
            for key in storage_ids(written_tensors(op, named_arguments(op, args, kwargs))):
                self._found += [Overwrite(save, now) for save in self._saves.get(key, ())]
        elif _splits_unsafely(op):
            self._gates |= storage_ids(args[0])

    def settle(self) -> None:
        """Writes by NumPy cannot be seen, so a storage that it shares counts as written. torch fixes its size."""
        while self._detached:
            tensor, storage = self._detached.pop()
            if not storage.resizable() or _torch.storage_id(storage) not in storage_ids(tensor):
                self._note_unseen(_torch.storage_id(storage))

    def needed(self) -> list[Overwrite]:
        """Those that the backward pass has read."""
        return [overwrite for overwrite in self._found if overwrite.save.unpacked != NEVER]

    def _note_unseen(self, key: int) -> None:
        self._found += [Overwrite(save, NEVER) for save in self._saves.pop(key, ())]


@cache
def _writes_values(op: Any) -> bool:
    is_declared = any(writes for _, writes in _torch.op_parameters(op))
    return is_declared and torch.Tag.inplace_view not in op.tags and _torch.op_name(op) != "record_stream"


@cache
def _splits_unsafely(op: Any) -> bool:
    return _torch.op_name(op).startswith("unsafe_split")
