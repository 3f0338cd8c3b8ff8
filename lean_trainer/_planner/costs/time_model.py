"""From counted work to time: the device's rates, a stopwatch that corrects them, and the simulation of a pass."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from lean_trainer._core import _torch
from lean_trainer._core.guards import named_arguments, written_tensors
from lean_trainer._core.memory.host import pinned_like
from lean_trainer._core.memory.link import link_of
from lean_trainer._core.memory.storages import bytes_touched, tensors_in
from lean_trainer._core.tensors import SIXTEEN_BITS
from lean_trainer._optim import cpu_adam
from lean_trainer._planner.costs.profile import Block, Profile
from lean_trainer._planner.costs.tracer import flops_of, kind_of
from lean_trainer._step.runtime import Timings

#: A model's operators come with Python and autograd around them, which a bare one does not.
_LAUNCH_FACTOR = 3
#: A shorter kernel is lost in the cost of timing it.
_SHORTEST_TIMED = 8e-6
#: Keeps the GPU busy while the host launches, so that the launch is not timed.
_HEAD_START = 600_000
#: A host that stalls for longer is timed too. So a brief operator is repeated, and its best run counts.
_BRIEF, _REPEATS = 1e-3, 2
#: A recomputed block's snapshots take about as long as this many operators, each time it runs.
_SNAPSHOT_LAUNCHES = 40
#: A block that keeps its attention looks at each operator, which adds this share to the host's time for it.
_WATCHING = 0.5
_BESIDE_THE_LINK = 0.75
#: A timing above this owes it to caches and to local memory. The state is in neither.
_FASTEST_CPU_UPDATE = 4.5e9
_SHORTEST_KERNEL = 2.5e-6
#: How far behind the device's rates an operator is taken to be until its kind has been timed.
_UNTIMED = 1.3


@dataclass(frozen=True)
class DeviceRates:
    #: Operations a second in matrix products, for 32-bit and 16-bit operands.
    flops: Mapping[int, float]
    bandwidth: float
    #: The host's time for one operator.
    launch: float
    #: The link's bytes a second: each way when both are busy, and one way alone.
    link: float
    one_way: float
    #: Whether the host runs ahead of the device.
    asynchronous: bool
    #: How much longer a whole step takes in 16 bits than its counted work says.
    slowdown_16bit: float = 1.0

    def slowdown(self, dtype: torch.dtype | None) -> float:
        return self.slowdown_16bit if dtype in SIXTEEN_BITS else 1.0

    def rate(self, dtype: torch.dtype | None) -> float:
        return self.flops[16 if dtype in SIXTEEN_BITS else 32]

    def overlap(self, device_seconds: float, host_seconds: float) -> float:
        return max(device_seconds, host_seconds) if self.asynchronous else device_seconds + host_seconds


# Only the ratios matter on the CPU. Fixed ones give the same plan for the same inputs on every machine,
# and keep it in fp32 where they can: most processors emulate 16-bit arithmetic.
_CPU = DeviceRates(
    {32: 1e11, 16: 1e11}, bandwidth=2e10, launch=5e-6, link=2e9, one_way=2e9, asynchronous=False, slowdown_16bit=3
)


@cache
def rates_of(device: torch.device) -> DeviceRates:
    return _measure(device) if device.type == "cuda" else _CPU


def cpu_update_rate() -> float:
    """The elements a second that the CPU updates while the link uses the same memory. It is 0 if it cannot."""
    rate = cpu_adam.elements_per_second()
    return rate and _coarse(min(_BESIDE_THE_LINK * rate, _FASTEST_CPU_UPDATE))


def _measure(device: torch.device) -> DeviceRates:
    """Takes a fraction of a second and under 100 MB. It also loads what every later step needs."""
    link = link_of(device, "state")

    def product_rate(side: int, dtype: torch.dtype) -> float:
        matrix = torch.linspace(-1e3, 1e3, side * side, dtype=torch.float32, device=device)
        matrix = matrix.sin_().to(dtype).view(side, side)
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, 5)

    flops = {32: product_rate(2048, torch.float32), 16: product_rate(3072, torch.float16)}
    block = torch.empty(80 << 20, dtype=torch.uint8, device=device)
    gpu, host = block.chunk(2), pinned_like(block).chunk(2)
    one = torch.ones(1, device=device)

    def copy_rate(ways: int) -> float:
        def copies() -> None:
            for stream, pair in ((link.inbound, (gpu[0], host[0])), (link.outbound, (host[1], gpu[1])))[:ways]:
                link.copy(stream, [pair], after=None)

        return _coarse(gpu[0].nbytes / _seconds(copies, 5), 1.08)

    return DeviceRates(
        {bits: _coarse(rate) for bits, rate in flops.items()},
        bandwidth=_coarse(2 * block.nbytes / _seconds(block.view(torch.int32).neg_, 10)),
        launch=_coarse(_LAUNCH_FACTOR * _seconds(lambda: one + one, 50, rounds=40)),
        link=copy_rate(2),
        one_way=copy_rate(1),
        asynchronous=True,
    )


def _seconds(work: Callable[[], object], repeats: int, rounds: int = 4) -> float:
    best = math.inf
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        best = min(best, (time.perf_counter() - start) / repeats)
    return best


def _coarse(rate: float, step: float = 1.2) -> float:
    """Rounds, so that timing noise rarely changes a plan."""
    return float(step ** round(math.log(rate, step)))


class Stopwatch(_torch.DispatchMode):
    """Times each operator of a trial for each set of shapes: from its second run on, as the first may load a kernel."""

    def __init__(self, rates: DeviceRates) -> None:
        super().__init__()
        self._rates = rates
        self._runs: Counter[Hashable] = Counter()
        self._counted: dict[Hashable, float] = {}
        self._events: dict[Hashable, list[tuple[Any, Any]]] = {}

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
            computed = flops_of(op, args, kwargs, result) / self._rates.rate(inputs[0].dtype)
            counted = self._counted[key] = max(computed, moved / self._rates.bandwidth)
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            if counted < _SHORTEST_TIMED or is_random or written_tensors(op, named_arguments(op, args, kwargs)):
                return result
            del result
            for _ in range(_REPEATS * (counted < _BRIEF)):
                self._timed(key, op, args, kwargs)
        elif key in self._events or self._counted[key] < _SHORTEST_TIMED:
            return op(*args, **kwargs)
        return self._timed(key, op, args, kwargs)

    def _timed(self, key: Hashable, op: Any, args: Any, kwargs: Any) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._events.setdefault(key, []).append((start, end))
        _torch.keep_busy(_HEAD_START)
        start.record()
        try:
            return op(*args, **kwargs)
        finally:
            end.record()

    def report(self, timings: Timings) -> None:
        torch.cuda.synchronize()
        sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for key, events in self._events.items():
            total = sums[key[0]]  # type: ignore[index]
            total[0] += self._runs[key] * min(start.elapsed_time(end) for start, end in events) / 1e3
            total[1] += self._runs[key] * self._counted[key]
        timings.operators = {kind: measured / counted for kind, (measured, counted) in sums.items()} | timings.operators
        timings.revision += 1


class Times(NamedTuple):
    """Of one pass that starts on an idle device: its two halves, and the work of each side."""

    forward: float
    backward: float
    host: float
    device: float
    #: The host's work in the first half, and how long reads from the device keep it waiting there.
    host_forward: float
    reading: float


class TimeModel:
    def __init__(self, profile: Profile, rates: DeviceRates, timings: Timings, mode: str) -> None:
        ops = profile.trace.ops
        self._profile, self._rates, self._timings, self._mode = profile, rates, timings, mode
        self._arithmetic = np.array([op.flops / rates.rate(op.dtype) for op in ops])
        self._traffic = np.array([(op.fixed_bytes, op.scaled_bytes) for op in ops]) / rates.bandwidth
        self._launches = np.array([op.launches for op in ops], dtype=float)
        self._floor = np.array([_SHORTEST_KERNEL * rates.asynchronous * (op.kind is not None) for op in ops])
        self._reads = np.flatnonzero([op.waits for op in ops[: profile.trace.backward_start]])
        self._revision = -1
        self._known: dict[object, Times] = {}

    @property
    def pace(self) -> tuple[float, float]:
        """The host's and the device's. Until this mode has been timed, the plain one's is the best guess."""
        paces = self._timings.paces
        return paces.get(self._mode, paces.get("", (1.0, 1.0)))

    @property
    def update_pace(self) -> float:
        """The host's. An update is never compiled or replayed, so it is the plain mode's if that has been timed."""
        return self._timings.paces.get("", self.pace)[0]

    def times(self, blocks: tuple[Block, ...], share: float, pace: tuple[float, float] | None = None) -> Times:
        if self._revision != self._timings.revision:
            self._revision, self._known = self._timings.revision, {}
            untimed = _UNTIMED if self._rates.asynchronous else 1.0
            self._factors = np.array([self._timings.operators.get(op.kind, untimed) for op in self._profile.trace.ops])
        key = blocks, share, pace or self.pace
        if key not in self._known:
            self._known[key] = self._simulate(*key)
        return self._known[key]

    def _simulate(self, blocks: tuple[Block, ...], share: float, pace: tuple[float, float]) -> Times:
        scale, turn = self._profile.scale * share, self._profile.trace.backward_start
        busy = np.maximum(self._arithmetic * scale, self._traffic @ (1, scale)) * self._factors
        busy, launches = pace[1] * np.maximum(busy, self._floor), self._launches.copy()
        extra_busy = np.zeros(len(busy))
        for start, end, begins, skipped in self._profile.reruns(blocks):
            snapshot = _SNAPSHOT_LAUNCHES * (not self._mode)
            extra_busy[begins] += busy[start:end].sum() - busy[skipped].sum()
            watching = _WATCHING * self._launches[start:end].sum() * (len(skipped) > 0 and not self._mode)
            launches[begins] += self._launches[start:end].sum() + snapshot + watching
            launches[start] += snapshot + watching
        device, host = np.cumsum(busy + extra_busy), np.cumsum(launches) * self._rates.launch * pace[0]
        # An operator starts when the host has launched it and the one before it has ended.
        waited = np.maximum.accumulate(host - device + busy) if self._rates.asynchronous else host
        ends = device + waited
        reading = (ends - host)[self._reads].max(initial=0)
        return Times(*map(float, (ends[turn], ends[-1] - ends[turn], host[-1], device[-1], host[turn], reading)))
