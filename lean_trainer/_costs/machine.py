"""The rates that turn counted work into time."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import torch

from lean_trainer._optim.streaming import copy_streams
from lean_trainer._optim.weights import SIXTEEN_BITS


@dataclass(frozen=True)
class Machine:
    #: Operations a second in matrix products, for 32-bit and 16-bit operands.
    flops: Mapping[int, float]
    bandwidth: float
    #: The host's time for one operator, and the link's bytes a second each way when both are busy.
    launch: float
    link: float
    #: Whether the host runs ahead of the device.
    asynchronous: bool
    #: How much longer a whole step takes in 16 bits than its counted work says.
    narrow_slowdown: float = 1.0

    def slowdown(self, dtype: torch.dtype | None) -> float:
        return self.narrow_slowdown if dtype in SIXTEEN_BITS else 1.0

    def rate(self, dtype: torch.dtype | None) -> float:
        return self.flops[16 if dtype in SIXTEEN_BITS else 32]

    def overlap(self, device_seconds: float, launches: float) -> float:
        host_seconds = launches * self.launch
        return max(device_seconds, host_seconds) if self.asynchronous else device_seconds + host_seconds


# Only the ratios matter on the CPU. Fixed ones give the same plan for the same inputs on every machine,
# and keep it in fp32 where they can: most processors emulate 16-bit arithmetic.
_CPU = Machine({32: 1e11, 16: 1e11}, bandwidth=2e10, launch=5e-6, link=math.inf, asynchronous=False, narrow_slowdown=3)
# A model's operators come with Python and autograd around them, which a bare one does not.
_LAUNCH_FACTOR = 2.5


@cache
def machine_for(device: torch.device) -> Machine:
    return _measure(device) if device.type == "cuda" else _CPU


def _measure(device: torch.device) -> Machine:
    """Takes a fraction of a second and under 100 MB. It also loads what every later step needs."""
    copy_streams(device)

    def product_rate(side: int, dtype: torch.dtype) -> float:
        matrix = torch.linspace(-1e3, 1e3, side * side, device=device).sin_().to(dtype).view(side, side)
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, 5)

    flops = {32: product_rate(2048, torch.float32), 16: product_rate(3072, torch.float16)}
    block = torch.empty(80 << 20, dtype=torch.uint8, device=device)
    host = torch.empty(16 << 20, dtype=torch.uint8, pin_memory=True)
    one = torch.ones(1, device=device)
    return Machine(
        {bits: _coarse(rate) for bits, rate in flops.items()},
        bandwidth=_coarse(2 * block.nbytes / _seconds(block.view(torch.int32).neg_, 10)),
        launch=_coarse(_LAUNCH_FACTOR * _seconds(lambda: one + one, 100)),
        link=_coarse(0.7 * host.nbytes / _seconds(lambda: block[: len(host)].copy_(host, non_blocking=True), 3)),
        asynchronous=True,
    )


def _seconds(work: Callable[[], object], repeats: int) -> float:
    best = math.inf
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        best = min(best, (time.perf_counter() - start) / repeats)
    return best


def _coarse(rate: float) -> float:
    """Rounds to steps of a fifth, so that timing noise rarely changes a plan."""
    return float(1.2 ** round(math.log(rate, 1.2)))
