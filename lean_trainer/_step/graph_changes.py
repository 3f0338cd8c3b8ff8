"""Notices when a real step no longer runs the code that the planner's checks saw."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from lean_trainer._core import _torch
from lean_trainer._core.errors import GraphChanged
from lean_trainer._step.setup import CompiledBlocks

#: A model that drops layers at random would otherwise be checked again on every step.
_MOST_CHANGES = 6


class GraphChangeDetector:
    """Remembers the graph sizes and the operators of one plan's forward passes."""

    def __init__(self) -> None:
        #: True during the step right after the checks, which sets the standard.
        self.learning = True
        self._sizes: set[int] = set()
        self._operators: set[Any] = set()
        self._changes = 0

    @contextmanager
    def watching(self, compiler: CompiledBlocks | None, *, operators: bool) -> Iterator[None]:
        """The graph's size is free to read. Listing operators also finds work outside the graph, such as mixup."""
        recorder, before = _OperatorRecorder(), self._nodes_made(compiler)
        with recorder if operators else nullcontext():
            yield
        size = self._nodes_made(compiler) - before
        new_size = size not in self._sizes and self._changes < _MOST_CHANGES
        new_operators = self._operators and not recorder.used <= self._operators
        self._sizes.add(size)
        self._operators |= recorder.used
        if not self.learning and (new_size or new_operators):
            self._changes += 1
            raise GraphChanged("the forward pass has changed since the plan was checked")

    def _nodes_made(self, compiler: CompiledBlocks | None) -> int:
        """A block that is compiled again runs other code, so that counts as a node."""
        if compiler is None:
            return _torch.graph_nodes_made()
        return _torch.graph_nodes_made() - compiler.own_nodes + (0 if self.learning else compiler.compilations)


@cache
def _settings(op: Any) -> list[int]:
    """The positions of the arguments that decide how an operator treats the rows."""
    return [at for at, (name, _) in enumerate(_torch.op_parameters(op)) if name in ("reduction", "dim", "dims")]


class _OperatorRecorder(_torch.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[Any] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.used.add((op, *[str(args[at]) for at in _settings(op) if at < len(args)]))
        return op(*args, **(kwargs or {}))
