"""Finds out whether the loss depends on a Python number that is taken from the batch.

No operator shows what becomes of such a number. `max(1, n)` adds up over the microbatches of most batches, but not all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch, trees
from lean_trainer._planner.checks.row_flow import FlowRecorder

_TO_NUMBER = {Tensor.item, Tensor.__int__, Tensor.__float__, Tensor.__index__}
_VALUES = {*_TO_NUMBER, Tensor.tolist, Tensor.numpy, Tensor.__array__}
_SIZES = {Tensor.__len__, Tensor.size, Tensor.numel, Tensor.nelement, torch.numel, Tensor.shape.__get__}  # type: ignore[attr-defined]
#: Other numbers for each that is read: one from either side of any likely threshold.
CHANGES: tuple[Callable[[Any], Any], ...] = (lambda number: number * 0, lambda number: number * 37 + 101)


class HostReads(TorchFunctionMode):
    """Notes that Python reads a value of the batch, or a length that follows from its values, and may `change` it."""

    def __init__(self, recorder: FlowRecorder, change: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self.seen = False
        self._recorder, self._change = recorder, change

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = func in _VALUES and self._recorder.is_from_batch(tensor := args[0])
        if reads and not (tensor.dtype is torch.bool and tensor.numel() == 1):  # A branch shows as other operators.
            self.seen = True
            if self._change:
                with _torch.unobserved():
                    numbers = tensor.detach().long() if tensor.dtype is torch.bool else tensor.detach()
                    args = (self._change(numbers), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func in _SIZES and (length := self._recorder.selected_length(args[0])) is not None:
            self.seen = True
            if self._change and isinstance(result, torch.Size):
                return torch.Size(self._change(size) if size == length else size for size in result)
            if self._change and (result == length or func is not Tensor.size):
                return self._change(result)
        return result


class _Unreadable:
    def __bool__(self) -> bool:
        raise TypeError("This part of the batch has been left out.")


def without_python_rows(batch: Any, larger: Any, path: trees.Path = ()) -> tuple[Any, list[trees.Path]]:
    """The batch without the lists, arrays and numbers that go with its rows, and where those were."""
    ours, theirs = trees.children_of(batch), trees.children_of(larger)
    if ours is not None and theirs is not None and ours.keys() == theirs.keys():
        found = {key: without_python_rows(child, theirs[key], (*path, key)) for key, child in ours.items()}
        rebuilt = trees.rebuild(batch, {key: child for key, (child, _) in found.items()})
        return rebuilt, [each for _, paths in found.values() for each in paths]
    if isinstance(batch, np.ndarray | int | float):
        goes_with_rows = np.shape(batch) != np.shape(larger) or (not np.ndim(batch) and batch != larger)
    else:
        goes_with_rows = ours is not None
    return (_Unreadable(), [path]) if goes_with_rows else (batch, [])
