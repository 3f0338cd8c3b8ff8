"""`Trainer.save`: the model for use, in the form that its own library loads."""

import os
import pickle
import re
import shutil
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._encoding.tensor_file import Source, is_native, write_tensors
from lean_trainer._saving.folder import WEIGHTS, next_earlier, staging, sync_folder

#: For what a `state_dict` has and safetensors cannot hold.
_EXTRA_STATE = "extra_state.pt"
#: The groups tell the format, which a single file, its shards and their index have in common.
WEIGHT_FILE = re.compile(
    r"(model(?!.*\.bin)|adapter_model|pytorch_model|diffusion_pytorch_model)"
    r"(?:-\d+-of-\d+)?\.(safetensors|bin)(?:\.index\.json)?"
)
_ADAPTER, _ADAPTER_CONFIG, _MODEL_CONFIGS = (
    "adapter_model",
    "adapter_config.json",
    ("config.json", "generation_config.json"),
)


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
        aside = next_earlier(folder)
        for path in displaced:
            (target := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        sync_folder(folder)
    if displaced:
        warnings.warn(f"{folder} had a model of another kind. It is now in {aside}.", stacklevel=3)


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
        other |= {name for name in old.intersection(_MODEL_CONFIGS) if _is_from_transformers(folder / name)}
    return [folder / name for name in same], [folder / name for name in other]


def _is_from_transformers(config: Path) -> bool:
    return b'"transformers_version"' in config.read_bytes()


def _save_pretrained(model: Any, place: Path, folder: Path) -> None:
    if (folder / "README.md").is_file():  # PEFT adds its card to the one that it finds.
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
            warnings.warn(f"The saved model lacks {', '.join(rest)}: {error}. {remedy}", stacklevel=4)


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
