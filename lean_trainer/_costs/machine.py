"""The rates that turn counted work into time."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import torch

from lean_trainer._memory.host import pinned_like
from lean_trainer._memory.link import link_of
from lean_trainer._optim.masters import SIXTEEN_BITS


@dataclass(frozen=True)
class Machine:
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
    narrow_slowdown: float = 1.0

    def slowdown(self, dtype: torch.dtype | None) -> float:
        return self.narrow_slowdown if dtype in SIXTEEN_BITS else 1.0

    def rate(self, dtype: torch.dtype | None) -> float:
        return self.flops[16 if dtype in SIXTEEN_BITS else 32]

    def overlap(self, device_seconds: float, host_seconds: float) -> float:
        return max(device_seconds, host_seconds) if self.asynchronous else device_seconds + host_seconds


# Only the ratios matter on the CPU. Fixed ones give the same plan for the same inputs on every machine,
# and keep it in fp32 where they can: most processors emulate 16-bit arithmetic.
_CPU = Machine(
    {32: 1e11, 16: 1e11}, bandwidth=2e10, launch=5e-6, link=2e9, one_way=2e9, asynchronous=False, narrow_slowdown=3
)
# A model's operators come with Python and autograd around them, which a bare one does not.
_LAUNCH_FACTOR = 3


@cache
def machine_for(device: torch.device) -> Machine:
    return _measure(device) if device.type == "cuda" else _CPU


def _measure(device: torch.device) -> Machine:
    """Takes a fraction of a second and under 100 MB. It also loads what every later step needs."""
    link = link_of(device, "state")

    def product_rate(side: int, dtype: torch.dtype) -> float:
        matrix = (
            torch.linspace(-1e3, 1e3, side * side, dtype=torch.float32, device=device).sin_().to(dtype).view(side, side)
        )
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, 5)

    flops = {32: product_rate(2048, torch.float32), 16: product_rate(3072, torch.float16)}
    block = torch.empty(80 << 20, dtype=torch.uint8, device=device)
    near, far = block.chunk(2), pinned_like(block).chunk(2)
    one = torch.ones(1, device=device)

    def carry(ways: int) -> float:
        def copies() -> None:
            for stream, pair in ((link.inbound, (near[0], far[0])), (link.outbound, (far[1], near[1])))[:ways]:
                link.copy(stream, [pair], after=None)

        return _coarse(near[0].nbytes / _seconds(copies, 5), 1.08)

    return Machine(
        {bits: _coarse(rate) for bits, rate in flops.items()},
        bandwidth=_coarse(2 * block.nbytes / _seconds(block.view(torch.int32).neg_, 10)),
        launch=_coarse(_LAUNCH_FACTOR * _seconds(lambda: one + one, 50, rounds=40)),
        link=carry(2),
        one_way=carry(1),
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
