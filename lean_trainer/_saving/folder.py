"""A folder of checkpoints: adds one atomically, and finds the newest that is whole."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lean_trainer._encoding.tensor_file import checksum_of, write_file
from lean_trainer._world.world import World

FORMAT, VERSION = "lean_trainer checkpoint", 1
MANIFEST, WEIGHTS = "checkpoint.json", "model.safetensors"
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_UNFINISHED = ".unfinished-"
_OTHERS = re.compile(r"checkpoint.*|.*\.(pt|pth|ckpt|bin|pkl|safetensors)")
Listing = dict[str, dict[str, int]]


def shard_files(rank: int) -> tuple[str, str]:
    """A rank's state, and the tensors in it."""
    stem = f"state-{rank}" if rank else "state"
    return f"{stem}.json", f"{stem}.safetensors"


def _numbered(folder: Path) -> dict[Path, tuple[int, int]]:
    """From the oldest to the newest. A step that is saved again gets a second number."""
    found = {path: _NAME.fullmatch(path.name) for path in folder.iterdir() if path.is_dir()}
    numbers = {path: (int(match[1]), int(match[2] or 0)) for path, match in found.items() if match}
    return dict(sorted(numbers.items(), key=lambda pair: pair[1]))


@contextlib.contextmanager
def _explained(folder: Path, what: str, consolation: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror or error}. Mend that"
        if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None)):
            cause = f"the disk is full ({error.strerror}). Free some space"
        message = f"Cannot write {what} to {folder}: {cause}, or choose another folder. {consolation}"
        raise OSError(error.errno, message) from error


@contextlib.contextmanager
def staging(folder: Path, what: str, consolation: str, world: World | None = None) -> Iterator[Path]:
    """A place on the same disk for all ranks, which is removed at the end. Says in words why a write has failed."""
    world = world or World()
    with _explained(folder, what, consolation), contextlib.ExitStack() as cleanup:
        name = None
        if world.leads:
            folder.mkdir(parents=True, exist_ok=True)
            for left_by_a_crash in folder.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(left_by_a_crash, ignore_errors=True)
            name = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=folder)).name
            cleanup.callback(shutil.rmtree, folder / name, ignore_errors=True)
        place = folder / world.gather("a place to write", name)[0]
        if not all(world.gather("a place that all see", place.is_dir())):
            raise OSError(errno.ENOENT, "not every rank sees the same folder there")
        yield place


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot open a folder.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def add(
    folder: Path, world: World, run: str, step: int, write: Callable[[Path], Listing], *, keep: int | None, since: int
) -> None:
    """Checkpoints of another `run`, or from after the step that this one has gone on `since`, are never deleted."""
    consolation = "The earlier checkpoints are whole, and the model has its weights."
    with staging(folder, "a checkpoint", consolation, world) as place:
        (new := place / "new").mkdir(exist_ok=True)
        files = {name: entry for listing in world.gather("the shards", write(new)) for name, entry in listing.items()}
        if world.leads:
            manifest = {"format": FORMAT, "version": VERSION, "run": run, "step": step, "ranks": world.size}
            manifest |= {"torch": str(torch.__version__), "files": files}
            write_file(new / MANIFEST, [json.dumps(manifest, indent=1).encode()])
            sync_folder(new)
            _publish(new, folder, run, step, keep=keep, since=since)
    world.gather("a whole checkpoint")


def _publish(new: Path, folder: Path, run: str, step: int, *, keep: int | None, since: int) -> None:
    before = _numbered(folder)
    ours = [path for path, (at, _) in before.items() if at <= since and manifest_of(path).get("run") == run]
    again = max((number + 1 for at, number in before.values() if at == step), default=0)
    new.rename(folder / (f"step-{step:08d}" + f".{again}" * bool(again)))
    _set_aside(folder, [path for path in before if path not in ours])
    sync_folder(folder)
    earlier = [path for path in reversed(ours) if before[path][0] < step]
    for path in set(ours) - set(earlier if keep is None else earlier[: keep - 1]):
        path.rename(new.parent / path.name)  # Half of one must never look like a checkpoint.


def manifest_of(checkpoint: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((checkpoint / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def next_earlier(folder: Path) -> Path:
    """A subfolder, not yet made, for what an earlier run has left."""
    return next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())


def _set_aside(folder: Path, paths: list[Path]) -> None:
    if paths:
        (aside := next_earlier(folder)).mkdir()
        for path in paths:
            path.rename(aside / path.name)
        warnings.warn(
            f"{folder} had checkpoints that this run does not go on from. They are now in {aside}.", stacklevel=2
        )


def newest_whole(path: Path) -> Path | None:
    """`path` is a folder of checkpoints, or one of them."""
    if not path.exists() and _NAME.fullmatch(path.name):
        raise ValueError(f"There is no checkpoint {path}. Check its name, or pass its folder to take the newest.")
    if not path.exists():
        return None
    if not path.is_dir():
        raise ValueError(
            f"{path} is a file, not a lean_trainer checkpoint. resume= takes the folder of SaveCheckpoints."
        )
    alone = (path / MANIFEST).exists() or _NAME.fullmatch(path.name)
    faults: list[str] = []
    for candidate in [path] if alone else reversed(_numbered(path)):
        if not (fault := _fault_of(candidate)):
            if faults:
                warnings.warn(f"{'. '.join(faults)}. Resuming from the one before, {candidate.name}.", stacklevel=4)
            return candidate
        faults.append(f"The checkpoint {candidate} is damaged: {fault}")
    if faults:
        raise ValueError(
            f"{'. '.join(faults)}. There is no whole one. Restore a copy, or leave resume= out to start anew."
        )
    if foreign := sorted(entry.name for entry in path.iterdir() if _OTHERS.fullmatch(entry.name)):
        raise ValueError(
            f"{path} has {foreign[0]}, which is not a lean_trainer checkpoint. resume= takes what SaveCheckpoints "
            "wrote. Load other weights into the model yourself, and leave resume= out."
        )
    return None


def _fault_of(checkpoint: Path) -> str:
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    except FileNotFoundError:
        return f"{MANIFEST} is missing, so it may not be lean_trainer's"
    except ValueError:
        return f"{MANIFEST} is truncated or corrupt"
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return f"its {MANIFEST} is not that of a lean_trainer checkpoint"
    if isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
        raise ValueError(
            f"The checkpoint {checkpoint} has format version {manifest['version']}, which is newer than the "
            f"{VERSION} that this release reads. Upgrade lean_trainer."
        )
    try:
        for name in (WEIGHTS, *(name for rank in range(manifest["ranks"]) for name in shard_files(rank))):
            listed, file = manifest["files"][name], checkpoint / name
            if not file.is_file():
                return f"{name} is missing"
            if (size := file.stat().st_size) != listed["bytes"]:
                harm = "truncated" if size < listed["bytes"] else "corrupt"
                return f"{name} is {harm} ({size} of {listed['bytes']} bytes)"
            if checksum_of(file) != listed["crc32"]:
                return f"{name} is corrupt (its checksum differs)"
    except (KeyError, TypeError):
        return f"{MANIFEST} is corrupt"
    return ""
