"""Where a step runs: the device, its memory meter and the ranks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lean_trainer._core.memory.cpu import CpuMeter
from lean_trainer._core.memory.cuda import CudaMeter
from lean_trainer._core.memory.host import host_memory
from lean_trainer._core.memory.meter import Held, Meter
from lean_trainer._core.tensors import HOST
from lean_trainer._core.world import World


@dataclass
class Timings:
    """Corrections to the time model. Each is a measured time divided by the predicted one."""

    #: For each kind of operator.
    operators: dict[Hashable, float] = field(default_factory=dict)
    #: The host's and the device's, for each way of running blocks.
    paces: dict[str, tuple[float, float]] = field(default_factory=dict)
    revision: int = 0
    #: The seconds spent on compiling so far.
    compiling: float = 0.0


class Runtime:
    """`held` gives every tensor that outlives a step and is the engine's to move."""

    def __init__(self, device: torch.device, budget: int | None, world: World, held: Held) -> None:
        self.device, self.world, self.held = device, world, held
        self.timings = Timings()
        #: For each owner, what gives the tensors that it keeps beside the model, such as a moving average.
        self.copies: dict[object, Callable[[], Iterable[Tensor]]] = {}
        #: Each makes some of those follow, when weights have been sharded or gathered.
        self.follow_sharding: list[Callable[[], None]] = []
        self.meter = self._meter(device, budget)

    def _meter(self, device: torch.device, budget: int | None) -> Meter:
        if device.type == "cuda":
            return CudaMeter(budget, self.held, device)
        budget = host_memory()[0] // self.world.neighbours if budget is None else budget
        return CpuMeter(budget, self.held, lambda: (t for tensors in self.copies.values() for t in tensors()))

    @contextmanager
    def on_host(self, wanted: bool) -> Iterator[None]:
        """Runs an experiment on the CPU, outside the GPU's budget."""
        device, meter = self.device, self.meter
        if wanted and device != HOST:
            self.device, self.meter = HOST, self._meter(HOST, None)
        try:
            yield
        finally:
            self.device, self.meter = device, meter

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Stands in for what a run will keep on the device."""
        placeholder = [torch.empty(size, dtype=torch.uint8, device=self.device)]
        self.copies[self] = lambda: placeholder
        try:
            yield
        finally:
            del self.copies[self]
