"""Finds the loaders in whatever a recipe's `data` has returned."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lean_trainer._recipes.errors import BadArgument, shown

_TRAINING = ("train", "loader", "train_loader", "training")
_VALIDATION = ("validation", "val_loader", "val", "valid", "eval")
_FORMS = "Return a loader, a list of batches, a tuple (train, validation), or a mapping with those two keys."


def loaders_of(data: Any) -> tuple[Any, Any]:
    """For training, and for validation or None."""
    if isinstance(data, Mapping):
        train, validation = (next((data[n] for n in names if n in data), None) for names in (_TRAINING, _VALIDATION))
        if train is None:
            raise BadArgument(f"It gave a mapping without 'train', whose keys are {shown(list(data))}. {_FORMS}")
        if validation is None and "test" in data:
            warnings.warn("The data's 'test' is not used. Call it 'validation' to validate on it.", stacklevel=2)
    elif _is_pair(data):
        train, validation = data
    else:
        train, validation = data, None
    return checked(train), None if validation is None else checked(validation)


def checked(loader: Any) -> Any:
    if (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)) or hasattr(loader, "column_names"):
        raise BadArgument(
            f"It gave a {type(loader).__name__}, which has samples and not batches. Wrap it: "
            "{_target_: torch.utils.data.DataLoader, batch_size: 32, shuffle: true, dataset: {_target_: ...}}."
        )
    if not _may_be_loader(loader):
        raise BadArgument(f"It gave {'None' if loader is None else f'a {type(loader).__name__}'}. {_FORMS}")
    if isinstance(loader, tuple) and loader and isinstance(loader[0], Tensor) and len(loader) == 2:
        raise BadArgument(f"It gave two tensors, which is one batch. Put it in a list. {_FORMS}")
    if isinstance(loader, list | tuple) and loader and isinstance(loader[0], DataLoader):
        raise BadArgument(f"It gave a {type(loader).__name__} of loaders, {len(loader)} in all. {_FORMS}")
    return loader


def _may_be_loader(value: Any) -> bool:
    if isinstance(value, str | bytes | Tensor | np.ndarray | Mapping):
        return False
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_pair(data: Any) -> bool:
    """Two batches are not one."""
    if not isinstance(data, list | tuple) or len(data) != 2:
        return False
    return _is_surely_loader(data[0], data) and (data[1] is None or _is_surely_loader(data[1], data))


def _is_surely_loader(value: Any, holder: Any) -> bool:
    if isinstance(value, list | tuple):
        nested = all(isinstance(item, list | tuple | Mapping) or dataclasses.is_dataclass(item) for item in value)
        return (isinstance(value, list) and isinstance(holder, tuple)) or (nested and isinstance(value, list))
    return _may_be_loader(value) and not dataclasses.is_dataclass(value)
