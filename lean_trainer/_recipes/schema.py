"""The keys of a recipe. Those of `Trainer` and `fit` are passed on only if set, so a subclass keeps its defaults."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from lean_trainer._recipes.document import scalar
from lean_trainer._recipes.errors import closest, shown, suggestion
from lean_trainer._recipes.kinds import conform, is_built
from lean_trainer._recipes.recipe import Recipe, children

VERSION = 1
#: A `_target_` with its arguments.
Call = dict[str, Any]
#: A name, a dotted path, a mapping of `name` and options, or a call.
Part = str | dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrainerKeys:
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


def check_version(recipe: Recipe) -> None:
    """Comes first, since a newer recipe may have keys that this release does not know."""
    if recipe.tree.get("version") is None:
        recipe.tree.pop("version", None)
        return
    conform(recipe, ("version",), int)
    if (version := recipe.tree["version"]) > VERSION:
        problem = f"Version {version} is newer than the {VERSION} that this release reads. Upgrade lean_trainer."
        raise recipe.error(("version",), problem)
    if version < 1:
        raise recipe.error(("version",), f"There is no version {version}. Write {VERSION}, or leave it out.")


def check_keys(recipe: Recipe) -> None:
    known = [*(each.name for each in fields(Schema)), "extends"]
    for name in recipe.tree:
        if name not in known:
            inner = (f"{top}.{name}" for top, value in recipe.tree.items() if name in dict(children(value)))
            meant = "trainer._target_" if name == "_target_" else next(inner, _KNOWN_AS.get(name))
            hint = f"Did you mean {meant!r}?" if meant else suggestion(name, known)
            if "." in str(name) and str(name).partition(".")[0] in known:
                hint = "In a file, put the inner key on a line of its own, indented under the outer one."
            raise recipe.error((name,), f"Unknown key. {hint}")


def check(recipe: Recipe) -> None:
    check_version(recipe)
    tree = recipe.tree
    for entry in fields(Schema):
        name, value = entry.name, tree.get(entry.name)
        if (recipe.written((name,)) or "").lower() == "none" and isinstance(value, str):
            value = tree[name] = None
        if value is None:
            if entry.default is not None and name != "seed":
                tree.pop(name, None)
            continue
        if name in _CALLS and isinstance(value, str) and re.fullmatch(r"\w+([.:]\w+)+", value):
            tree[name] = {"_target_": value}
        elif name in _CALLS and not is_built(value):
            _refuse_call(recipe, name)
        elif name in (*_LISTS, "metrics") and isinstance(value, str):
            tree[name] = [each.strip() for each in value.split(",")]
        elif name in _LISTS and isinstance(value, dict):
            recipe.enlist(name)
        conform(recipe, (name,), entry.type)
    if isinstance(tree.get("device"), str) and type(index := scalar(tree["device"])) is int:
        tree["device"] = index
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


def _refuse_call(recipe: Recipe, name: str) -> None:
    value = recipe.tree[name]
    if isinstance(value, dict) and (close := closest("_target_", value)):
        raise recipe.error((name, close), "Unknown key. Did you mean '_target_'?")
    remedy = "Add one that names a function or a class, such as `_target_: my_file.make`."
    if name == "data" and any(is_built(child) for _, child in children(value)):
        remedy = "Put the training data's _target_ right under data, and the validation's under val_loader."
    if not isinstance(value, dict):
        remedy = f"To set one of its arguments, write {name}.KEY=VALUE."
    raise recipe.error((name,), f"Expected a mapping with a _target_, not {shown(value)}. {remedy}")
