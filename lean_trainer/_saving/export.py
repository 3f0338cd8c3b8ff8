"""`Trainer.save`: the model for use, in the form that its own library loads."""

import os
import re
import shutil
import warnings
from pathlib import Path

from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._encoding.tensor_file import Source, write_tensors
from lean_trainer._saving.folder import WEIGHTS, staging, sync_folder

_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export(model: nn.Module, folder: Path) -> None:
    """Replaces what an earlier call wrote only when all of the new files are whole."""
    with staging(folder, "the model", "What the folder had is unchanged.") as place:
        if callable(own := getattr(model, "save_pretrained", None)):
            if (folder / "README.md").is_file():  # PEFT adds its card to the one that it finds.
                shutil.copy(folder / "README.md", place)
            try:
                own(str(place))
            except Exception as error:  # The safetensors package has its own exception for a failed write.
                if code := re.search(r"os error (\d+)", str(error)):
                    raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
                raise
        else:
            state = _torch.uncompiled(model).state_dict()
            dense = {name: t.to_dense() for name, t in state.items() if isinstance(t, Tensor)}
            if left := sorted(state.keys() - dense.keys()):
                warnings.warn(f"{WEIGHTS} can hold only tensors, so it lacks {', '.join(left)}.", stacklevel=3)
            write_tensors(place / WEIGHTS, {name: Source.of(tensor) for name, tensor in dense.items()})
        new = [path.relative_to(place) for path in place.rglob("*") if path.is_file()]
        stale = [path for path in folder.iterdir() if _WEIGHT_FILES.fullmatch(path.name) and Path(path.name) not in new]
        for name in new:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).replace(folder / name)
        if any(_WEIGHT_FILES.fullmatch(name.name) for name in new):
            for path in stale:  # `from_pretrained` might prefer it to the new ones.
                path.unlink()
        sync_folder(folder)
