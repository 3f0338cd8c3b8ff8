"""Makes room in a run's `output` for the new model, and keeps the one that was there."""

import contextlib
import filecmp
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from lean_trainer._saving.export import WEIGHT_FILE, is_base_of

#: What transformers and PEFT would load together with the new weights.
_COMPANION = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|merges|spiece|sentencepiece|special_tokens_map|added_tokens|chat_template)"
    r"(\.bpe)?\.(json|txt|model|jinja)"
)


@contextlib.contextmanager
def keeping_earlier(folder: Path, aside: Path, model: nn.Module) -> Iterator[None]:
    """`aside` gets all that `folder` has. Files that are no part of a model also stay where they are."""
    entries = list(folder.iterdir()) if folder.is_dir() else []
    if not entries:
        yield
        return
    is_replaced = _has_weights(folder) and not is_base_of(model, folder)
    names = [path.name for path in entries if is_replaced and path.is_file()]
    moving = [name for name in names if WEIGHT_FILE.fullmatch(name) or _COMPANION.fullmatch(name)]
    shutil.copytree(folder, aside, symlinks=True, ignore=lambda at, _: moving if Path(at) == folder else ())
    try:
        for name in moving:
            shutil.move(folder / name, aside / name)
        yield
    except BaseException:
        if not _has_weights(folder):  # The new model has not been written.
            for name in (name for name in moving if (aside / name).exists()):
                shutil.move(aside / name, folder / name)
        raise
    finally:
        if all(_is_same(path, folder / path.relative_to(aside)) for path in aside.rglob("*") if path.is_file()):
            _remove(aside)
        else:
            warnings.warn(f"{folder} had an earlier model. It is now in {aside}.", stacklevel=3)


def _has_weights(folder: Path) -> bool:
    return any(WEIGHT_FILE.fullmatch(path.name) for path in folder.iterdir())


def _is_same(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)


def _remove(copy: Path) -> None:
    shutil.rmtree(copy)
    with contextlib.suppress(OSError):  # It may have checkpoints too.
        copy.parent.rmdir()
