"""The CUDA meter: what the driver shows for this process, which is the allocator plus the context."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from lean_trainer._core import _torch
from lean_trainer._core.errors import warn
from lean_trainer._core.memory.host import reusing_pinned_pages
from lean_trainer._core.memory.meter import Held, Meter, Reading
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.memory.storages import bytes_on

#: The context's size where the driver does not tell it.
CONTEXT_ALLOWANCE = 1000 * 10**6
#: The context grows as kernels load, and that cannot be capped.
CONTEXT_MARGIN = 160 * 10**6
#: The share of the allocator's cap that a trial leaves free.
_SLACK = 0.015
_NOTICEABLE = 16 * 10**6
#: The peak of familiar work is read this often. The allocator remembers its peak in between.
_SECONDS_BETWEEN_READS = 0.5


class CudaMeter(Meter):
    waste, waste_bytes = 0.03, 40 * 10**6

    def __init__(self, budget: int | None, held: Held, device: torch.device) -> None:
        self._wanted, self._held, self._device = budget, held, device
        self.context = CONTEXT_ALLOWANCE
        self._total = torch.cuda.get_device_properties(device).total_memory
        self._outer_fraction = 1.0
        self._outside = 0
        self._read_at = {True: 0.0, False: 0.0}
        self._warned = self._lifted = self._assumed = False
        self._highest = Reading()
        self.budget = budget if budget is not None else torch.cuda.mem_get_info(device)[0]

    @property
    def highest(self) -> Reading:
        return self._highest

    def room_in(self, budget: int) -> int:
        cap = budget - CONTEXT_MARGIN
        return cap - int(_SLACK * max(0, cap - self.context))

    @contextmanager
    def session(self) -> Iterator[None]:
        self.peak, self._highest, self._read_at = 0, Reading(), {True: 0.0, False: 0.0}
        self._outer_fraction = torch.cuda.get_per_process_memory_fraction(self._device)
        segments = _torch.expandable_segments() if _may_expand() else nullcontext()
        with torch.cuda.device(self._device), segments, reusing_pinned_pages():
            try:
                self._foreign = 0
                self.refresh()
                torch.cuda.reset_peak_memory_stats(self._device)
                yield
            finally:
                torch.cuda.empty_cache()
                torch.cuda.set_per_process_memory_fraction(self._outer_fraction, self._device)

    def refresh(self) -> None:
        super().refresh()
        torch.cuda.empty_cache()
        self._read_context()
        reserved = torch.cuda.memory_reserved(self._device)
        free = torch.cuda.mem_get_info(self._device)[0]
        # A cap that the user has set on the allocator stays in force.
        allowed = int(self._outer_fraction * self._total) + CONTEXT_MARGIN
        available = min(free + reserved, allowed) + self.context
        self.budget = min(self._wanted or available, available)
        if self._wanted is not None and available < self._wanted and not self._warned:
            self._warned = True
            warn(
                f"The budget is {format_bytes(self._wanted)}, but only {format_bytes(available)} of "
                f"{self._device} is free for this process. Planning for that instead."
            )
        self._cap(self.budget - CONTEXT_MARGIN)

    @contextmanager
    def measure(self, limit: int | None) -> Iterator[Reading]:
        super().refresh()
        if any(self._read_at.values()):  # The last steps' peak may not have been read.
            self._read_peak(Reading())
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        self._cap(self.room if limit is None else min(limit, self.room))
        reading = Reading()
        try:
            yield reading
        finally:
            self._read_context()
            self._read_peak(reading)
            self._cap(self.budget - CONTEXT_MARGIN)

    @contextmanager
    def watch(self, *, enforce: bool = True, familiar: bool = False) -> Iterator[Reading]:
        reading = Reading()
        try:
            yield reading
        finally:
            if not familiar or time.monotonic() > self._read_at[enforce] + _SECONDS_BETWEEN_READS:
                # New shapes load new kernels. Asking the driver takes 20 ms, so it waits for a sign of that.
                grown = enforce and abs(self._outside_allocator() - self._outside) > _NOTICEABLE
                if grown:
                    self._read_context()
                self._read_peak(reading)
                if grown:
                    torch.cuda.reset_peak_memory_stats(self._device)  # That peak stood beside a smaller context.
                    self._cap(self.budget - CONTEXT_MARGIN)
                self._read_at[enforce] = time.monotonic()

    def lift(self) -> None:
        torch.cuda.set_per_process_memory_fraction(self._outer_fraction, self._device)
        self._lifted = True

    def reimpose(self) -> None:
        if self._lifted:
            self._lifted = False
            self._cap(self.budget - CONTEXT_MARGIN)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def foreign_bytes(self) -> int:
        return self.context + torch.cuda.memory_allocated(self._device) - bytes_on(self._device, self._held())

    def _cap(self, limit: int) -> None:
        fraction = min(max(limit - self.context, 0) / self._total, self._outer_fraction)
        torch.cuda.set_per_process_memory_fraction(float(fraction), self._device)
        if self._reserved() > limit - self.context:  # The cap binds only what is yet to be reserved.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)

    def _read_peak(self, reading: Reading) -> None:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        reserved, allocated = (int(stats[kind]["all"]["peak"]) for kind in ("reserved_bytes", "allocated_bytes"))
        reading.peak, reading.cache = reserved + self.context, max(0, reserved - allocated)
        reading.context, reading.assumed = self.context, self._assumed
        if (reading.peak, reading.tensors) > (self._highest.peak, self._highest.tensors):
            self._highest = replace(reading)
        self.peak = max(self.peak, reading.peak)

    def _outside_allocator(self) -> int:
        """The context, and whatever other processes hold."""
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - self._reserved()

    def _reserved(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)["reserved_bytes"]["all"]["current"])

    def _read_context(self) -> None:
        self._outside = self._outside_allocator()
        shown = driver_bytes(self._device)
        self._assumed = shown is None
        self.context = min(self._outside, CONTEXT_ALLOWANCE) if shown is None else shown - self._reserved()


def _may_expand() -> bool:
    """Windows has no expandable segments, and some WSL2 machines fail with them, so the user's refusal stands."""
    settings = ",".join(os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    refused = re.search(r"expandable_segments\s*:\s*False", settings)
    # Another allocator goes on to the error that says so.
    return sys.platform != "win32" and not (refused and torch.cuda.get_allocator_backend() == "native")


def gpu_id(device: torch.device) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def driver_table() -> list[tuple[int, str, int]]:
    """Each process, GPU and bytes in `nvidia-smi`, which Windows and many containers do not show."""
    query = ["nvidia-smi", "--query-compute-apps=pid,gpu_uuid,used_memory", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([field.strip() for field in line.split(",")] for line in table.splitlines())
    return [(int(row[0]), row[1], int(row[2]) << 20) for row in rows if len(row) == 3 and (row[0] + row[2]).isdigit()]


def driver_bytes(device: torch.device) -> int | None:
    own = os.getpid(), gpu_id(device)
    return next((size for pid, gpu, size in driver_table() if (pid, gpu) == own), None)
