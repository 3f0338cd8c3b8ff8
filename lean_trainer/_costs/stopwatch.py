"""Times a trial's operators on the card, at their real shapes."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from lean_trainer import _torch
from lean_trainer._costs.machine import Machine
from lean_trainer._costs.work import flops_of, kind_of
from lean_trainer._guards import named_arguments, written_tensors
from lean_trainer._job import Timings
from lean_trainer._memory.storages import bytes_touched, tensors_in

#: A shorter kernel is lost in the cost of timing it.
_SHORTEST = 8e-6
#: Keeps the card busy while the host launches, so that the launch is not timed.
_HEAD_START = 600_000


class Stopwatch(_torch.TorchDispatchMode):
    """Each operator is timed once for each set of shapes, on its second run, since the first may load its kernel."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine
        self._runs: Counter[Hashable] = Counter()
        self._counted: dict[Hashable, float] = {}
        self._events: dict[Hashable, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [] if op.is_view else list(tensors_in((args, kwargs)))
        if not inputs or not all(type(t) in _torch.ORDINARY and t.is_cuda and not t.is_nested for t in inputs):
            return op(*args, **kwargs)
        key = kind_of(op, inputs), tuple(tensor.shape for tensor in inputs)
        self._runs[key] += 1
        if key not in self._counted:
            result = op(*args, **kwargs)
            moved = sum(bytes_touched(tensor) for tensor in (*inputs, *tensors_in(result)))
            computed = flops_of(op, args, kwargs, result) / self._machine.rate(inputs[0].dtype)
            self._counted[key] = max(computed, moved / self._machine.bandwidth)
            repeatable = torch.Tag.nondeterministic_seeded not in op.tags and not written_tensors(
                op, named_arguments(op, args, kwargs)
            )
            if self._counted[key] < _SHORTEST or not repeatable:
                return result
            del result
        if key in self._events or self._counted[key] < _SHORTEST:
            return op(*args, **kwargs)
        start, end = self._events[key] = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _torch.keep_busy(_HEAD_START)
        start.record()
        try:
            return op(*args, **kwargs)
        finally:
            end.record()

    def report(self, timings: Timings) -> None:
        torch.cuda.synchronize()
        sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for key, (start, end) in self._events.items():
            total = sums[key[0]]  # type: ignore[index]
            total[0] += self._runs[key] * start.elapsed_time(end) / 1e3
            total[1] += self._runs[key] * self._counted[key]
        timings.operators = {kind: measured / counted for kind, (measured, counted) in sums.items()} | timings.operators
        timings.revision += 1
