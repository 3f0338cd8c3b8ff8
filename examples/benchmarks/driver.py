"""A process's GPU memory as the driver shows it, read without starting CUDA."""

import contextlib
import functools
import subprocess
import threading
from collections.abc import Callable, Iterator

INTERVAL = 0.05


def driver_bytes(pid: int) -> int:
    return max((used for owner, used in _reader()() if owner == pid), default=0)


@contextlib.contextmanager
def watching(pid: int) -> Iterator[list[int]]:
    """Collects the figure from a thread, for a process that watches itself."""
    readings = [0]
    done = threading.Event()

    def poll() -> None:
        while not done.wait(INTERVAL):
            readings.append(driver_bytes(pid))

    watcher = threading.Thread(target=poll)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


@functools.cache
def _reader() -> Callable[[], list[tuple[int, int]]]:
    """NVML where it is installed, since starting `nvidia-smi` takes a core away from what is being timed."""
    try:
        import pynvml

        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except Exception:
        return _from_nvidia_smi

    def from_nvml() -> list[tuple[int, int]]:
        try:
            users = [user for card in cards for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
        except pynvml.NVMLError:
            return _from_nvidia_smi()
        return [(user.pid, user.usedGpuMemory or 0) for user in users]

    return from_nvml


def _from_nvidia_smi() -> list[tuple[int, int]]:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        lines = subprocess.check_output(query, text=True, timeout=10).splitlines()
        return [(int(owner), int(used) << 20) for owner, used in (line.split(",") for line in lines)]
    return []
