"""Holds a recipe's value to a type annotation, and reads it as that type where the meaning is clear."""

import collections.abc
import os
import sys
import types
import typing
from typing import Any, Literal

from lean_trainer._recipes.document import TRUTHS, scalar
from lean_trainer._recipes.errors import Key, shown, suggestion
from lean_trainer._recipes.recipe import Recipe

_LISTS = (list, tuple, set, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)
_MAPPINGS = (dict, collections.abc.Mapping)
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", list: "a list"}
_EXAMPLES = {int: "100", float: "0.001 or 1e-3", str: '"this", in quotes', list: "[a, b]", dict: "{key: value}"}


def is_built(value: Any) -> bool:
    return isinstance(value, dict) and ("_target_" in value or "_from_" in value)


def members(hint: Any) -> list[Any]:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [member for each in typing.get_args(hint) for member in members(each)]
    return [hint]


def _kind(hint: Any) -> Any:
    """`object` stands for whatever cannot be judged from a recipe."""
    origin = typing.get_origin(hint) or hint
    if origin is Literal:
        return type(typing.get_args(hint)[0])
    if isinstance(origin, type) and issubclass(origin, os.PathLike):
        return str
    if origin in _LISTS or origin in _MAPPINGS:
        return list if origin in _LISTS else dict
    return origin if origin in (bool, int, float, str, types.NoneType) else object


def conform(recipe: Recipe, key: Key, hint: Any, *, strict: bool = True) -> None:
    """Changes the recipe, so that a saved one says what was meant.

    Others' annotations are often too narrow, so without `strict` only a text in a number's place is refused.
    """
    value, options = recipe[key], {_kind(member): member for member in reversed(members(hint))}
    if is_built(value) and (not strict or object in options):
        return
    value = recipe[key] = _read(value, recipe.written(key), options)
    if type(value) is list and list in options:
        inner = [each for each in typing.get_args(options[list]) if each is not ...]
        for index in range(len(value)) if len(set(map(repr, inner))) == 1 else ():
            conform(recipe, (*key, index), inner[0], strict=strict)
    if typing.get_origin(own := options.get(type(value))) is Literal and strict and value not in typing.get_args(own):
        raise recipe.error(key, f"Unknown value {shown(value)}. {suggestion(value, typing.get_args(own))}")
    if type(value) in options or object in options or (type(value) is int and float in options):
        return
    if strict or (isinstance(value, str) and options.keys() <= {bool, int, float, types.NoneType}):
        kinds = [kind for kind in reversed(options) if kind is not types.NoneType]
        example = next((f" Write it like {_EXAMPLES[kind]}." for kind in kinds[:1] if kind in _EXAMPLES), "")
        wanted = " or ".join(_WORDS.get(kind, "a mapping") for kind in kinds) or "null"
        found = "nothing" if value is None else shown(recipe.written(key) or value)
        raise recipe.error(key, f"Expected {wanted}, not {found}.{example}")


def _read(value: Any, written: str | None, options: dict[Any, Any]) -> Any:
    if written == "None" and types.NoneType in options:
        return None
    if isinstance(value, str) and not options.keys() & {str, object}:
        read = scalar(value.strip())  # It had quotes, or came from the environment.
        value = value if read is None else read
    if isinstance(value, float) and value.is_integer() and int in options and float not in options:
        return int(value)
    if type(value) is int and value in (0, 1) and options.keys() <= {bool, types.NoneType}:
        return bool(value)
    number = type(value) in (int, float) and bool(options.keys() & {int, float})
    if isinstance(value, int | float) and str in options and type(value) not in options and not number:
        truth = isinstance(value, bool) and (written or "true").lower() in ("true", "false")
        return value if truth else written or str(value)
    return value


def is_unclear_truth(recipe: Recipe, key: Key) -> bool:
    return isinstance(recipe[key], bool) and (recipe.written(key) or "").lower() in TRUTHS.keys() - {"true", "false"}


def adapter(hint: Any, name: object) -> collections.abc.Callable[[Any], Any]:
    """Makes what YAML has no form for: a path, a tuple or a dtype."""
    options, torch = members(hint), sys.modules.get("torch")
    origins = [typing.get_origin(option) or option for option in options]

    def adapt(value: Any) -> Any:
        if isinstance(value, list) and tuple in origins and list not in origins:
            return tuple(value)
        if not isinstance(value, str) or str in origins:
            return value
        if torch and (torch.dtype in origins or (str(name).endswith("dtype") and value.startswith("torch."))):
            short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
            dtype = getattr(torch, short.get(value, value.removeprefix("torch.")), None)
            return dtype if isinstance(dtype, torch.dtype) else value
        paths = [o for o in origins if isinstance(o, type) and issubclass(o, os.PathLike) and o is not os.PathLike]
        return paths[0](os.path.expanduser(value)) if paths else value  # type: ignore[call-arg]

    return adapt
