"""Checks of single values, for the trainer and the callbacks."""

import math
import numbers
import os
from pathlib import Path


def check_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be a whole number.")
    if int(value) < 1:
        raise ValueError(f"{name}={value!r} must be at least 1.")


def check_amount(name: str, value: object, *, zero: bool) -> None:
    if value is None:
        return
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be a number.")
    if math.isnan(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name}={value!r} must be positive. Leave it out for the default.")


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser()
