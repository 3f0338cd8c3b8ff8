"""Writes a folder atomically, and the model into one, in the form that its own library loads."""

import errno
import itertools
import os
import pickle
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.encoding.tensor_file import Source, is_native, write_tensors
from lean_trainer._core.errors import warn
from lean_trainer._core.world import World

WEIGHTS = "model.safetensors"
_UNFINISHED = ".unfinished-"


@contextmanager
def staging(folder: Path, what: str, consolation: str, world: World | None = None) -> Iterator[Path]:
    """A temporary subfolder that all ranks share. A failed write is explained, and `consolation` says what is safe."""
    world, name = world or World(), None
    try:
        with ExitStack() as cleanup:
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
    except OSError as error:
        cause = f"{error.strerror or error}. Mend that"
        if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None)):
            cause = f"the disk is full ({error.strerror}). Free some space"
        message = f"Cannot write {what} to {folder}: {cause}, or choose another folder. {consolation}"
        raise OSError(error.errno, message) from error


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def next_earlier(folder: Path) -> Path:
    """A subfolder, not yet made, for what an earlier run has left."""
    return next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Moves them into a new subfolder, and returns that."""
    aside = next_earlier(folder)
    for path in paths:
        (target := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return aside


#: For what a `state_dict` has and safetensors cannot hold.
_EXTRA_STATE = "extra_state.pt"
#: The groups tell the format, which a single file, its shards and their index have in common.
WEIGHT_FILE = re.compile(
    r"(model(?!.*\.bin)|adapter_model|pytorch_model|diffusion_pytorch_model)"
    r"(?:-\d+-of-\d+)?\.(safetensors|bin)(?:\.index\.json)?"
)
_ADAPTER, _ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
_MODEL_CONFIGS = {"config.json", "generation_config.json"}


def export(model: nn.Module, folder: Path) -> None:
    """Replaces what an earlier call wrote only when all of the new files are whole."""
    with staging(folder, "the model", "What the folder had is unchanged.") as place:
        if callable(getattr(model, "save_pretrained", None)):
            _save_pretrained(model, place, folder)
        else:
            _save_state(_torch.uncompiled(model).state_dict(), place)
        new = [path.relative_to(place) for path in place.rglob("*") if path.is_file()]
        replaced, displaced = list[Path](), list[Path]()
        for inner in {name.parent for name in new if WEIGHT_FILE.fullmatch(name.name)}:
            if (folder / inner).is_dir() and not is_base_of(model, folder / inner):
                same, other = _leftovers(folder / inner, {name.name for name in new if name.parent == inner})
                replaced, displaced = replaced + same, displaced + other
        for name in new:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).replace(folder / name)
        for path in replaced:
            path.unlink()
        aside = set_aside(folder, displaced)
        sync_folder(folder)
    if displaced:
        warn(f"{folder} had a model of another kind. It is now in {aside}.")


def is_base_of(model: nn.Module, folder: Path) -> bool:
    """Whether `model` is an adapter that needs the weights in `folder` to load."""
    bases = (config.base_model_name_or_path for config in getattr(model, "peft_config", {}).values())
    return any(base and os.path.isdir(base) and folder.samefile(base) for base in bases)


def _leftovers(folder: Path, new: set[str]) -> tuple[list[Path], list[Path]]:
    """What `from_pretrained` might load with or in place of the `new` files: in their format, and in any other."""
    formats = {match.groups() for name in new if (match := WEIGHT_FILE.fullmatch(name))}
    old = {path.name for path in folder.iterdir() if path.is_file()} - new
    weights = {name: match.groups() for name in old if (match := WEIGHT_FILE.fullmatch(name))}
    same = {name for name, found in weights.items() if found in formats} | (old & {_EXTRA_STATE})
    other = (weights.keys() - same) | (old & {_ADAPTER_CONFIG})
    if _ADAPTER_CONFIG in new and any(stem != _ADAPTER for stem, _ in weights.values()):
        other |= {name for name in old & _MODEL_CONFIGS if b'"transformers_version"' in (folder / name).read_bytes()}
    return [folder / name for name in same], [folder / name for name in other]


def _save_pretrained(model: Any, place: Path, folder: Path) -> None:
    if (folder / "README.md").is_file():  # PEFT adds its model card to the one that it finds.
        shutil.copy(folder / "README.md", place)
    try:
        model.save_pretrained(str(place))
    except Exception as error:  # The safetensors package has its own exception for a failed write.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise


def _save_state(state: dict[str, Any], place: Path) -> None:
    dense = {name: t.to_dense() for name, t in state.items() if isinstance(t, Tensor) and is_native(t.dtype)}
    ties = _ties(dense)
    write_tensors(place / WEIGHTS, {name: Source.of(t) for name, t in dense.items() if name not in ties}, ties)
    if rest := {name: value for name, value in state.items() if name not in dense}:
        try:
            with (place / _EXTRA_STATE).open("wb") as file:
                torch.save(rest, file)
        except (TypeError, AttributeError, pickle.PicklingError) as error:  # The weights are still worth having.
            (place / _EXTRA_STATE).unlink()
            remedy = "Return values that can be pickled from get_extra_state."
            warn(f"The saved model lacks {', '.join(rest)}: {error}. {remedy}")


def _ties(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The names to leave out, each with the one that has its values. `load_model` refuses a file with both."""
    by_storage = defaultdict(list)
    for name, tensor in sorted(tensors.items()):
        if tensor.numel():
            by_storage[_torch.storage_id(tensor.untyped_storage())].append(name)
    ties = {}
    for names in by_storage.values():
        whole = next((name for name in names if _fills_storage(tensors[name])), None)
        views: dict[Any, str] = {}
        for name in names:
            tensor = tensors[name]
            kept = whole or views.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
            if kept != name:
                ties[name] = kept
    return ties


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.storage_offset() == 0 and tensor.nbytes == tensor.untyped_storage().nbytes()
