"""A process for each configuration, forked so that imports and models are paid for once."""

import contextlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
from driver import INTERVAL, driver_bytes

Report = dict[str, Any]

_THREADS = torch.get_num_threads()
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def stay_forkable() -> None:
    """Neither CUDA nor OpenMP's pool survives a fork. Call this before importing what may start them."""
    os.environ[_ASK_NVML] = "1"
    sys.modules["bitsandbytes"] = None  # peft imports it where it is installed, and that starts CUDA.
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)


def find_machine() -> Report:
    """The card and the versions. Settles how children start, so call it after all imports and before any child."""
    for method in ("fork", "spawn"):
        multiprocessing.set_start_method(method, force=True)
        machine = Child(_describe_machine, timeout=180).finish(watch=False)
        if "error" not in machine:
            return machine
        print(f"A child started by {method} cannot use a GPU: {machine['error']}")
    sys.exit("This benchmark needs a CUDA device.")


class Child:
    """Starts `work` at once. Its output goes where this process's does. A `fresh` one has imported nothing."""

    def __init__(
        self, work: Callable[[], Report], timeout: float, threads: int = _THREADS, *, fresh: bool = False
    ) -> None:
        context = multiprocessing.get_context("spawn" if fresh else None)
        self._answer, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(work, sender, threads))
        self._process.start()
        sender.close()
        self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def finish(self, *, watch: bool = True) -> Report:
        """The work's report or an "error", and the driver's highest figure up to the report's "watch_until"."""
        readings = []
        try:
            while not self._answer.poll(INTERVAL) and self._process.is_alive() and time.monotonic() < self._deadline:
                if watch:
                    readings.append((driver_bytes(self._process.pid), time.monotonic()))
            report = self._report()
        finally:
            self._end()
        until = report.pop("watch_until", float("inf"))
        peak = max((used for used, when in readings if when <= until), default=0)
        return report | ({"peak_bytes": peak} if peak else {})

    def _report(self) -> Report:
        if self._answer.poll():
            with contextlib.suppress(EOFError):
                return self._answer.recv()
        elif self._process.is_alive():
            return {"error": f"not done in {self._timeout:g} s"}
        self._process.join(30)
        return {"error": f"the process ended with code {self._process.exitcode}"}

    def _end(self) -> None:
        """A compiler's workers would otherwise compete with the next configuration."""
        with contextlib.suppress(psutil.Error):
            for worker in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    worker.kill()
        self._process.kill()
        self._process.join()
        self._answer.close()


def _serve(work: Callable[[], Report], sender: Connection, threads: int) -> None:
    os.environ.pop(_ASK_NVML, None)
    torch.set_num_threads(threads)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        report = work()
    except Exception as error:
        traceback.print_exc(limit=-6)
        report = {"error": f"{type(error).__name__}: {error}"}
    sys.stdout.flush()
    sender.send(report)
    time.sleep(10)  # The parent ends this process, and can find its workers only while it lives.


def _describe_machine() -> Report:
    machine = {"card": torch.cuda.get_device_name(), "cores": os.cpu_count(), "torch": str(torch.__version__)}
    for package in ("transformers", "accelerate", "liger_kernel", "sentence_transformers", "unsloth", "flashoptim"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            machine[package] = metadata.version(package)
    return machine
