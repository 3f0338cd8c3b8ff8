"""The memory limits that a container, Slurm or systemd has put on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
#: By file system: the files that hold a limit, and the entries of `memory.stat` that cannot be dropped to meet it.
_FILES = {
    "cgroup2": (("memory.max", "memory.high"), ("anon", "shmem")),
    "cgroup": (("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}
_USUAL_MOUNTS = {"cgroup2": "sys/fs/cgroup", "cgroup": "sys/fs/cgroup/memory"}


def limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process's cgroup or on one above it, with the bytes in use under it."""
    for system, (limit_files, used) in _FILES.items():
        for folder in _folders(system):
            for name in limit_files:
                with contextlib.suppress(ValueError):  # The file is missing, or says "max".
                    limit = int(_read(folder / name))
                    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                    yield limit, sum(int(stats.get(entry, 0)) for entry in used)


def _folders(system: str) -> list[Path]:
    """A container may mount only its own part of the hierarchy, while `/proc` gives the path in all of it."""
    top, mount = _mount(system)
    own = _own_group(system)
    below = own.relative_to(top) if own.is_relative_to(top) and ".." not in own.parts else PurePosixPath()
    return [mount / part for part in (below, *below.parents)]


def _own_group(system: str) -> PurePosixPath:
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if ("memory" if system == "cgroup" else "") in controllers.split(","):
            return PurePosixPath(path)
    return PurePosixPath("/")


def _mount(system: str) -> tuple[str, Path]:
    """The group that is mounted, and where. A later mount hides an earlier one."""
    for line in reversed(_read(_ROOT / "proc/self/mountinfo").splitlines()):
        place, _, kind = (part.split() for part in line.partition(" - "))
        if kind[:1] == [system] and (system == "cgroup2" or "memory" in kind[-1].split(",")):
            return place[3], _ROOT / place[4].lstrip("/")
    return "/", _ROOT / _USUAL_MOUNTS[system]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
