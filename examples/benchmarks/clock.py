"""Times the steps of a run, and profiles two more on request."""

import gc
import statistics
import time
import traceback
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_PROFILED_STEPS, _KERNELS, _HOST_ENTRIES = 2, 25, 15


class Clock:
    def __init__(self, steps: int = 16, warm_up: int = 8, profile_to: Path | None = None, title: str = "") -> None:
        self._measured, self._warm_up = steps, warm_up
        self._profile_to, self._title = profile_to, title
        self._profiler: profile | None = None
        self._retries = 0
        self._ends = [time.monotonic()]
        self.steps = steps + (_PROFILED_STEPS if profile_to else 0)

    def restart(self) -> None:
        del self._ends[1:]
        self._retries = 0

    def tick(self) -> bool:
        """Call it after each update. True after the last."""
        torch.cuda.synchronize()
        if len(self._ends) == min(2, self._warm_up):  # Setting up has earned a full collection, which is not timed.
            gc.collect()
        self._ends.append(time.monotonic())
        done = len(self._ends) - 1
        if done in (self._warm_up, self._measured):  # Each empties the queue, so a steady step should have none.
            self._retries = torch.cuda.memory_stats().get("num_alloc_retries", 0) - self._retries
        if self._profile_to:
            try:
                self._profile(done)
            except Exception:  # The timing is worth keeping without a profile.
                traceback.print_exc()
        return done >= self.steps

    def report(self, *, uneven: bool = False) -> dict[str, Any]:
        """Steps that differ in their work are compared by their total, since a median would pick one of them."""
        durations = [end - start for start, end in pairwise(self._ends[: self._measured + 1])]
        report = {
            "seconds": (statistics.mean if uneven else statistics.median)(durations[self._warm_up :]),
            "first_seconds": durations[0],
            "allocator_retries": self._retries,
            "step_seconds": [round(duration, 5) for duration in durations],
        }
        # The profiler's own buffers on the GPU are not the runner's.
        return report | ({"watch_until": self._ends[self._measured]} if self._profile_to else {})

    def _profile(self, done: int) -> None:
        if done == self._measured:
            self._profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
            self._profiler.start()
        elif done == self.steps:
            self._profiler.stop()
            with self._profile_to.open("a") as file:
                print(f"=== {self._title}", *_summary(self._profiler), "", sep="\n", file=file)


def _callers(event: Any) -> str:
    return f"{_callers(event.cpu_parent)} > {event.name[:40]}" if event.cpu_parent else event.name[:40]


def _summary(profiler: profile) -> list[str]:
    device, host, calls = Counter[str](), Counter[str](), Counter[str]()
    for event in profiler.events():
        if event.device_type == DeviceType.CPU:
            host[event.name] += event.self_cpu_time_total
        elif event.is_user_annotation:  # It spans kernels that are counted themselves.
            continue
        else:
            device[event.name] += event.time_range.elapsed_us()
        calls[event.name] += 1

    def milliseconds(microseconds: float) -> str:
        return f"{microseconds / 1e3 / _PROFILED_STEPS:.2f} ms"

    def top(times: Counter[str], count: int) -> list[str]:
        return [
            f"{milliseconds(spent):>11} {calls[name] / _PROFILED_STEPS:>7g} calls  {name[:160]}"
            for name, spent in times.most_common(count)
        ]

    waits = [event for event in profiler.events() if event.name == "cudaStreamSynchronize"]
    copies = sum(spent for name, spent in device.items() if name.startswith(("Memcpy HtoD", "Memcpy DtoH")))
    return [
        f"Device, a step, summed over streams: {milliseconds(device.total())}, "
        f"of which {milliseconds(copies)} are copies to and from the host",
        *top(device, _KERNELS),
        f"Host, a step, each entry without its callees: {milliseconds(host.total())}",
        *top(host, _HOST_ENTRIES),
        f"The host waits for the device in: {dict(Counter(map(_callers, waits)))}",
    ]
