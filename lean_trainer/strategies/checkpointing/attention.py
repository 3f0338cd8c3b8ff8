"""Spares a recomputed block its attention, which over a long sequence is most of its work and little of its memory."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.guards import is_repeatable_attention
from lean_trainer._step.saved_tensors import Holder, hand_over


class KeptAttention(_torch.DispatchMode):
    """For one call of a block. Its first run keeps each attention's results, and later runs get them back."""

    def __init__(self) -> None:
        super().__init__()
        #: Each operator with its results. A function stands for one that is offloaded.
        self._kept: list[tuple[Any, list[Any]]] = []
        self._pending: deque[tuple[Any, list[Any]]] | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._pending is not None:  # Fetching them now hides the copy behind the work before the attention.
            self._kept = [(op, [each() if callable(each) else each for each in results]) for op, results in self._kept]
            self._pending = deque(self._kept)
        with self:
            output = function(*args, **kwargs)
        self._pending = deque()
        return output

    def offload(self, holders: Sequence[Holder]) -> None:
        for _, results in self._kept:
            results[:] = [(isinstance(each, Tensor) and hand_over(holders, each)) or each for each in results]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not (is_repeatable_attention(op, args, kwargs) and torch.is_grad_enabled()):
            return op(*args, **kwargs)
        if not any(tensor.requires_grad for tensor in args[:3]):  # Then the model may change the result in place.
            return op(*args, **kwargs)
        if self._pending and self._pending[0][0] is op:
            return tuple(_aliases(self._pending.popleft()[1]))
        results = op(*args, **kwargs)
        if self._pending is None:
            self._kept.append((op, _aliases(results)))
        return results


def _aliases(results: Sequence[Any]) -> list[Any]:
    """Autograd gives each pass's own tensors their history."""
    return [each.detach() if isinstance(each, Tensor) else each for each in results]
