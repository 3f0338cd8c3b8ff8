"""The keys of a recipe, and the check of a value against a type annotation: the schema's, or a target's."""

import os
import re
from collections import abc
from dataclasses import dataclass, field, fields, make_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lean_trainer._recipes.errors import closest, shown, suggestion
from lean_trainer._recipes.recipe import Key, Recipe, children, is_built, scalar

VERSION = 1
#: A `_target_` with its arguments.
Call = dict[str, Any]
#: A name, a dotted path, a mapping of `name` and options, or a call.
Part = str | dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrainerKeys:
    """These and those of `fit` are passed on only if the recipe sets them, so a subclass keeps its defaults."""

    model: Call | None = None
    budget: str | int | float | None = None
    loss: Part | None = None
    optimizer: Part | None = None
    lr: float | None = None
    scheduler: Part | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    fidelity: Literal["auto", "exact", "standard", "compressed", "any"] = "auto"
    strategies: list[Part] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    callbacks: list[Part] = field(default_factory=list)
    device: str | int | None = None
    metrics: dict[str, Part] | list[Part] | None = None
    quiet: bool = False
    shard_data: bool | None = None


@dataclass(frozen=True, kw_only=True)
class FitKeys:
    loader: Call | None = None
    val_loader: Call | None = None
    epochs: int | None = None
    steps: int | None = None
    resume: str | bool | None = None
    plan: str | Call | None = None
    val_every: int | None = None


@dataclass(frozen=True, kw_only=True)
class Schema(TrainerKeys, FitKeys):
    version: int = VERSION
    data: Call | None = None
    trainer: Call | None = None
    seed: int | None = 0
    output: str | None = None


_CALLS = ("model", "data", "loader", "val_loader", "trainer")
_LISTS = ("strategies", "exclude", "callbacks")
#: What other libraries call the same thing.
_KNOWN_AS = {
    "learning_rate": "lr",
    "lr_scheduler": "scheduler",
    "max_grad_norm": "clip_norm",
    "gradient_clip_val": "clip_norm",
    "gradient_accumulation_steps": "accumulate",
    "accumulate_grad_batches": "accumulate",
    "num_train_epochs": "epochs",
    "criterion": "loss",
    "defaults": "extends",
    "memory": "budget",
    "batch_size": "data.batch_size",
    "weight_decay": "optimizer.weight_decay",
    "warmup": "scheduler.warmup",
    "warmup_steps": "scheduler.warmup",
}
#: The schema as a structured config. It has no types, since omegaconf 2.3 knows no `Literal` and no union with a dict.
_KEYS = make_dataclass("Keys", [(each.name, Any, None) for each in fields(Schema)])
#: For the class in an annotation, the type of such a value in a recipe.
_KINDS: dict[type, type] = {kind: kind for kind in (bool, int, float, str, dict, NoneType)} | {abc.Mapping: dict}
_KINDS |= dict.fromkeys((list, tuple, set, abc.Sequence, abc.Iterable, abc.Collection), list)
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", list: "a list"}
_EXAMPLES = {int: "100", float: "0.001 or 1e-3", str: '"this", in quotes', list: "[a, b]", dict: "{key: value}"}


def check_version(recipe: Recipe) -> None:
    """Comes first, since a newer recipe may have keys that this release does not know."""
    if recipe.tree.get("version") is None:
        recipe.tree.pop("version", None)
        return
    if (version := conform(recipe, ("version",), int)) > VERSION:
        problem = f"Version {version} is newer than the {VERSION} that this release reads. Upgrade lean_trainer."
        raise recipe.error(("version",), problem)
    if version < 1:
        raise recipe.error(("version",), f"There is no version {version}. Write {VERSION}, or leave it out.")


def check_keys(recipe: Recipe) -> None:
    try:
        OmegaConf.merge(_KEYS, dict.fromkeys(recipe.tree))
    except OmegaConfBaseException as error:
        name, known = error.key, [*(each.name for each in fields(Schema)), "extends"]
        inner = (f"{top}.{name}" for top, value in recipe.tree.items() if name in children(value))
        meant = "trainer._target_" if name == "_target_" else next(inner, _KNOWN_AS.get(name))
        hint = f"Did you mean {meant!r}?" if meant else suggestion(name, known)
        if str(name).partition(".")[0] in known:
            hint = "In a file, put the inner key on a line of its own, indented under the outer one."
        raise recipe.error((name,), f"Unknown key. {hint}") from None


def check_values(recipe: Recipe) -> None:
    check_version(recipe)
    tree = recipe.tree
    for entry in fields(Schema):
        name, value = entry.name, tree.get(entry.name)
        if recipe.written((name,)).lower() == "none" and isinstance(value, str):
            value = tree[name] = None
        if value is not None:
            _expand_short_form(recipe, name)
            conform(recipe, (name,), entry.type)
        elif entry.default is not None and name != "seed":
            tree.pop(name, None)
    for name in ("epochs", "steps"):  # `plan` multiplies them out, and would blame the wrong one.
        if tree.get(name) is not None and tree[name] < 1:
            raise recipe.error((name,), f"{name}={tree[name]} must be at least 1. Raise it, or leave it out.")
    if not 0 <= (tree.get("seed") or 0) < 2**31:
        raise recipe.error(("seed",), f"A seed is from 0 to {2**31 - 1:,}. Choose one, or null for none.")
    if tree.get("data") and tree.get("loader"):
        raise recipe.error(("loader",), "Both data and loader give the batches. Keep one, or set the other to null.")
    for name in ("model", "loader" if tree.get("loader") else "data"):
        if not tree.get(name):
            raise recipe.error((), f"The key {name!r} is missing. Add `{name}: {{_target_: my_file.make_{name}}}`.")
    recipe.tree = {"version": VERSION, "seed": Schema.seed} | tree


def _expand_short_form(recipe: Recipe, name: str) -> None:
    """A dotted path is short for a target, and one item or "a,b" for a list."""
    value = recipe.tree[name]
    if name in _CALLS and isinstance(value, str) and re.fullmatch(r"\w+([.:]\w+)+", value):
        recipe.tree[name] = {"_target_": value}
    elif name in _CALLS and not is_built(value):
        if close := closest("_target_", children(value)):
            raise recipe.error((name, close), "Unknown key. Did you mean '_target_'?")
        remedy = "Add one that names a function or a class, such as `_target_: my_file.make`."
        if not isinstance(value, dict):
            remedy = f"To set one of its arguments, write {name}.KEY=VALUE."
        elif name == "data" and any(map(is_built, value.values())):
            remedy = "Put the training data's _target_ right under data, and the validation's under val_loader."
        raise recipe.error((name,), f"Expected a mapping with a _target_, not {shown(value)}. {remedy}")
    elif name in (*_LISTS, "metrics") and isinstance(value, str):
        recipe.tree[name] = [each.strip() for each in value.split(",")]
    elif name in _LISTS and isinstance(value, dict):
        recipe.wrap_in_list(name)
    elif name == "device" and isinstance(value, str) and type(scalar(value)) is int:
        recipe.tree[name] = scalar(value)


def union_members(hint: Any) -> list[Any]:
    if get_origin(hint) in (Union, UnionType):
        return [member for each in get_args(hint) for member in union_members(each)]
    return [hint]


def _kind(hint: Any) -> Any:
    """The type that such a value has in a recipe, or `object` if a recipe cannot show it."""
    origin = get_origin(hint) or hint
    if origin is Literal:
        return type(get_args(hint)[0])
    if not isinstance(origin, type):
        return object
    return str if issubclass(origin, os.PathLike) else _KINDS.get(origin, object)


def conform(recipe: Recipe, key: Key, hint: Any, *, strict: bool = True) -> Any:
    """Converts the value to the type `hint` where the meaning is clear, in place, so that a saved recipe has it too.

    Others' annotations are often too narrow, so without `strict` only a text in a number's place is refused.
    """
    allowed = {_kind(member): member for member in reversed(union_members(hint))}
    if is_built(recipe[key]) and (not strict or object in allowed):
        return recipe[key]
    value = recipe[key] = _converted(recipe[key], recipe.written(key), set(allowed))
    arguments = [each for each in get_args(allowed.get(type(value))) if each is not ...]
    if type(value) is list and len(set(map(repr, arguments))) == 1:
        for index in range(len(value)):
            conform(recipe, (*key, index), arguments[0], strict=strict)
    if strict and get_origin(allowed.get(type(value))) is Literal and value not in arguments:
        raise recipe.error(key, f"Unknown value {shown(value)}. {suggestion(value, arguments)}")
    fits = type(value) in allowed or object in allowed or (type(value) is int and float in allowed)
    if not fits and (strict or (isinstance(value, str) and allowed.keys() <= {bool, int, float, NoneType})):
        kinds = [kind for kind in reversed(allowed) if kind is not NoneType]
        example = f" Write it like {_EXAMPLES[kinds[0]]}." if kinds and kinds[0] in _EXAMPLES else ""
        wanted = " or ".join(_WORDS.get(kind, "a mapping") for kind in kinds) or "null"
        found = "nothing" if value is None else shown(recipe.written(key) or value)
        raise recipe.error(key, f"Expected {wanted}, not {found}.{example}")
    return value


def _converted(value: Any, written: str, allowed: set[type]) -> Any:
    if written == "None" and NoneType in allowed:
        return None
    if isinstance(value, str) and not allowed & {str, object} and scalar(value.strip()) is not None:
        value = scalar(value.strip())  # It had quotes, or came from the environment.
    if isinstance(value, float) and value.is_integer() and int in allowed and float not in allowed:
        return int(value)
    if type(value) is int and value in (0, 1) and allowed <= {bool, NoneType}:
        return bool(value)
    if type(value) in (int, float) and str in allowed and not allowed & {int, float}:
        return written or str(value)
    is_word = isinstance(value, bool) and written.lower() not in ("", "true", "false")
    return written if is_word and str in allowed and bool not in allowed else value
