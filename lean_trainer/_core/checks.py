"""Checks of single values, for the trainer and the callbacks."""

import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def check_count(name: str, value: object, *, optional: bool = False) -> None:
    if optional and value is None:
        return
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


def name_and_options(kind: str, spec: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    options = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise ValueError(f"{kind}={spec!r} has no 'name'. Write it as {{'name': ..., option: value}}.")
    return name.strip().lower(), options
