"""Notices when a real step no longer runs the code that the planner's checks saw."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from lean_trainer import _torch
from lean_trainer._errors import OtherCode

#: A model that drops layers at random would otherwise be checked again on every step.
_MOST_GRAPHS = 6


class Audit:
    """Knows the sizes of the graphs and the operators that one plan's forward passes have had."""

    def __init__(self) -> None:
        #: True during the step right after the checks, which sets the standard.
        self.learning = True
        self._graphs: set[int] = set()
        self._operators: set[Any] = set()
        self._surprises = 0

    @contextmanager
    def watching(self, nodes_made: Callable[[], int], *, operators: bool) -> Iterator[None]:
        """The graph's size is free to read. Listing operators also finds work outside the graph, such as mixup."""
        seen = _Operators()
        before = nodes_made()
        with seen if operators else nullcontext():
            yield
        nodes = nodes_made() - before
        other_graph = nodes not in self._graphs and self._surprises < _MOST_GRAPHS
        other_operators = operators and self._operators and not seen.used <= self._operators
        self._graphs.add(nodes)
        self._operators |= seen.used
        if not self.learning and (other_graph or other_operators):
            self._surprises += 1
            raise OtherCode("the step runs other code than it was checked on")


@cache
def _settings(op: Any) -> list[int]:
    """The positions of the arguments that decide how an operator treats the rows."""
    return [at for at, (name, _) in enumerate(_torch.op_parameters(op)) if name in ("reduction", "dim", "dims")]


class _Operators(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[Any] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.used.add((op, *[str(args[at]) for at in _settings(op) if at < len(args)]))
        return op(*args, **(kwargs or {}))
