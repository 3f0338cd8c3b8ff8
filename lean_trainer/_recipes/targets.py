"""Builds what a recipe names. Every call is checked before the first is made, since one may load a large model."""

import difflib
import functools
import importlib
import inspect
import os
import pkgutil
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

import torch
from torch import Tensor, nn

from lean_trainer import callbacks
from lean_trainer._planner.strategy import registered
from lean_trainer._recipes.blame import blaming
from lean_trainer._recipes.errors import closest, install_hint, shown, suggestion
from lean_trainer._recipes.recipe import Key, Recipe, children, is_built, scalar
from lean_trainer._recipes.schema import conform, union_members
from lean_trainer.trainer.named_optimizers import catalog

#: Makes a value that has been checked.
Maker = Callable[[], Any]
_SPECIAL = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_IGNORED = -100


@dataclass
class Targets:
    """Turns `_target_`, `_from_` and plain values into makers."""

    recipe: Recipe
    #: Gives the recipe's "model" or its "data", for `_from_`.
    built: Callable[[str], Any]

    def value(self, key: Key) -> Maker:
        node = self.recipe[key]
        if is_built(node):
            return self._from(key) if "_from_" in node else self.call(key)
        for name in map(str, children(node)):
            if name.startswith("_") and "_" in name[1:] and (close := closest(name, ("_target_", "_from_"))):
                raise self.recipe.error((*key, name), f"Unknown key. Did you mean {close!r}?")
        return self.each(key, self.value) if isinstance(node, list | dict) else lambda: node

    def each(self, key: Key, maker_of: Callable[[Key], Maker]) -> Maker:
        """Makes a list or a mapping, item by item."""
        makers = {name: maker_of((*key, name)) for name in children(self.recipe[key])}
        if isinstance(self.recipe[key], list):
            return lambda: [make() for make in makers.values()]
        return lambda: {name: make() for name, make in makers.items()}

    def call(self, key: Key, target: Any = None, *, skip: str = "", partial: bool | None = False) -> Maker:
        """Calls `target`, or else the mapping's `_target_`, with the mapping's keys other than `skip`.

        With `partial=None`, a call that lacks its first argument is partial without saying so.
        """
        recipe, target = self.recipe, target or self.locate((*key, "_target_"))
        node = children(recipe[key])
        for name, kind in (("_partial_", bool), ("_recursive_", bool), ("_args_", list)):
            if name in node:
                conform(recipe, (*key, name), kind)
        parameters, takes_more = _parameters(target)
        slots = [p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY]
        args = [(*key, "_args_", index) for index in range(len(node.get("_args_", ())))]
        unfilled = [p for p in parameters.values() if p not in slots[: len(args)]]
        keywords = [name for name in node if name not in (*_SPECIAL, skip)]
        for name in keywords:
            special = str(name).startswith("_") and closest(name, _SPECIAL)
            if name not in parameters and (special or not takes_more or not isinstance(name, str)):
                hint = suggestion(name, [special] if special else [p.name for p in unfilled])
                raise recipe.error((*key, name), f"{_name(target)} takes no argument {shown(name)}. {hint}")
        lacking = [p.name for p in unfilled if p.default is p.empty and p.name not in node]
        partial = partial or node.get("_partial_", partial is None and bool(slots) and slots[0].name in lacking)
        if lacking and not partial:
            raise recipe.error(key, f"{_name(target)} needs {', '.join(map(repr, lacking))}. Add it under this key.")
        argument = functools.partial(self._argument, target, recursive=node.get("_recursive_", True))
        makers: dict[Any, Maker] = {place[-1]: argument(place, children(slots).get(place[-1])) for place in args}
        makers |= {name: argument((*key, name), parameters.get(name)) for name in keywords}
        by_position = [*range(len(args)), *(p.name for p in unfilled if p.kind is p.POSITIONAL_ONLY and p.name in node)]

        def make() -> Any:
            values: dict[Any, Any] = {name: maker() for name, maker in makers.items()}
            first = [values.pop(name) for name in by_position]
            with blaming(recipe, key):
                return functools.partial(target, *first, **values) if partial else target(*first, **values)

        return make

    def _argument(self, target: Any, key: Key, parameter: inspect.Parameter | None, *, recursive: bool) -> Maker:
        hint = self.check_argument(target, key, parameter)
        make = self.value(key) if recursive else lambda: self.recipe[key]
        return lambda: _adapted(make(), hint, str(key[-1]))

    def check_argument(self, target: Any, key: Key, parameter: inspect.Parameter | None) -> Any:
        """Returns the parameter's type, as far as it is known."""
        recipe, hint = self.recipe, Any if parameter is None else parameter.annotation
        value, word = recipe[key], recipe.written(key)
        may_be_word = isinstance(value, bool) and word.lower() in ("yes", "no", "on", "off")
        if parameter is not None and (hint is parameter.empty or isinstance(hint, str)):
            hints = {bool: bool, int: float, float: float, str: str if may_be_word else Any}
            # A default does not rule out a word such as "auto".
            is_text = isinstance(value, str) and isinstance(scalar(value), str)
            hint = Any if is_text else hints.get(type(parameter.default), Any)
        is_ours = getattr(target, "__module__", None) == "lean_trainer.builders"
        conform(recipe, key, hint, strict=is_ours and not is_built(value))
        if hint is Any and may_be_word:
            problem = f"{recipe.where(key)}: {word} is read as {str(value).lower()}"
            warnings.warn(f'{problem}. For the word, write "{word}".', stacklevel=2)
        return hint

    def locate(self, key: Key) -> Any:
        """The function or class at a dotted path."""
        recipe, path, found = self.recipe, self.recipe[key], None
        parts = path.strip().replace(":", ".").split(".") if isinstance(path, str) else []
        if len(parts) < 2 or not all(part.isidentifier() for part in parts):
            raise recipe.error(key, f"{shown(path)} is no dotted path. Write my_file.make for `make` in my_file.py.")
        for end, part in enumerate(parts, 1):
            with blaming(recipe, key):
                if end > 1 and hasattr(found, part):
                    found = getattr(found, part)
                elif (end == 1 or hasattr(found, "__path__")) and (module := _imported(".".join(parts[:end]))):
                    found = module
                else:
                    raise recipe.error(key, self._not_found(parts[:end], found))
        if not callable(found):
            raise recipe.error(key, f"{path} is a {type(found).__name__}. Name a function or a class.")
        return found

    def _not_found(self, parts: list[str], owner: Any) -> str:
        name, beside = parts[-1], Path(self.recipe.source).parent
        if name == "py":
            return "A dotted path has no .py in it. Write my_file.make for `make` in my_file.py."
        if owner is not None:
            inner = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
            names = [each for each in (*getattr(owner, "__all__", dir(owner)), *inner) if not each.startswith("_")]
            return f"{'.'.join(parts[:-1])} has no {name!r}. {suggestion(name, dict.fromkeys(names))}"
        problem = f"The module {name!r} is not installed, and not in {Path.cwd()}."
        if (beside / f"{name}.py").is_file():
            return f"{problem} It is in {beside}, so run the command there."
        near = closest(name, (module.name for module in pkgutil.iter_modules([os.getcwd()])))
        near = near or next(iter(difflib.get_close_matches(name, ("lean_trainer", "torch"), cutoff=0.8)), None)
        return f"{problem} Did you mean {near!r}?" if near else f"{problem} {install_hint(name)}"

    def _from(self, key: Key) -> Maker:
        recipe, path = self.recipe, self.recipe[key]["_from_"]
        source, *parts = str(path).split(".")
        if source not in ("model", "data") or len(recipe[key]) > 1:
            raise recipe.error(key, "_from_ stands alone, and starts with model or data: {_from_: data.classes}.")

        def select(value: Any, part: str) -> Any:
            if isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
                return value[int(part)]
            if part in value if isinstance(value, Mapping) else hasattr(value, part):
                return value[part] if isinstance(value, Mapping) else getattr(value, part)
            names = value if isinstance(value, Mapping) else [name for name in dir(value) if not name.startswith("_")]
            raise recipe.error(key, f"The {source} has no {part!r} for {path}. {suggestion(part, names)}")

        return lambda: functools.reduce(select, parts, self.built(source))


class Parts(Targets):
    """Adds the loss, the optimizer and the other parts of a run, which may also be a name, or `name` with options."""

    def argument(self, name: str) -> Maker:
        """Makes that argument of `Trainer`."""
        single = {"loss": self._loss, "optimizer": self._optimizer, "scheduler": self._scheduler}
        if name in ("callbacks", "strategies"):
            return self.each((name,), self._list_item)
        return self._metrics((name,)) if name == "metrics" else single.get(name, self.value)((name,))

    def _by_path(self, key: Key, *, instantiate: bool = True, partial: bool | None = None) -> Maker | None:
        """For a target, or a dotted path alone. That gives a function itself, and with `instantiate` builds a class."""
        node = self.recipe[key]
        if is_built(node):
            return self.call(key, partial=partial) if "_target_" in node else self.value(key)
        if not isinstance(node, str) or "." not in node or node.strip().lower() in catalog():
            return None
        found = self.locate(key)
        return self.call(key, found) if instantiate and isinstance(found, type) else lambda: found

    def _name_key(self, key: Key) -> Key:
        """Where a part's name is."""
        if isinstance(node := self.recipe[key], dict) and "name" not in node:
            self.value(key)  # It may have a misspelt _target_.
            if close := closest("name", node) or closest("_target_", node):
                raise self.recipe.error((*key, close), f"Unknown key. {suggestion(close, ('name', '_target_'))}")
            form = "Write it like {name: NAME, option: value}."
            raise self.recipe.error(key, f"Expected a name or a _target_ among the keys {shown(list(node))}. {form}")
        key = (*key, "name") if isinstance(node, dict) else key
        if not isinstance(self.recipe[key], str):
            raise self.recipe.error(key, f"Expected a name, not {shown(self.recipe[key])}.")
        return key

    def _look_up(self, key: Key, kind: str, known: Mapping[str, Any]) -> Any:
        name = self.recipe[key := self._name_key(key)]
        normalized = {_normalized(each): value for each, value in known.items()}
        for candidate in (_normalized(name), _normalized(name).removesuffix(kind)):
            if candidate in normalized:
                return normalized[candidate]
        raise self.recipe.error(key, f"Unknown {kind} {shown(name)}. {suggestion(name, known)}")

    def _list_item(self, key: Key) -> Maker:
        if make := self._by_path(key, partial=False):
            return make
        if key[0] == "strategies":
            return self.call(key, self._look_up(key, "strategy", registered), skip="name")
        return self.call(key, self._look_up(key, "callback", _classes(callbacks, callbacks.Callback)), skip="name")

    def _loss(self, key: Key) -> Maker:
        if make := self._by_path(key):
            return make
        make_loss = self.call(key, _with_tensors(self._look_up(key, "loss", _losses())), skip="name")
        return lambda: _OnLogits(make_loss())

    def _optimizer(self, key: Key) -> Maker:
        if make := self._by_path(key, instantiate=False):
            return make
        node = self.recipe[key]
        if isinstance(node, dict) and node and all(map(is_built, node.values())):  # Several, by their names.
            return self.value(key)
        if isinstance(node, dict) and not (closest("name", node) or closest("_target_", node)):
            node["name"] = "adamw"
        kind = self._look_up(key, "optimizer", catalog())
        for option, parameter in inspect.signature(kind).parameters.items():
            if option in children(node):
                self.check_argument(kind, (*key, option), parameter)
        return self.value(key)

    def _scheduler(self, key: Key) -> Maker:
        if make := self._by_path(key, instantiate=False):
            return make
        if isinstance(node := self.recipe[key], str):
            return self.value(key)
        # A mapping without a name is by the names of several optimizers, or has a scheduler with its timing.
        if not node or not all(isinstance(value, dict | str | None) for value in node.values()):
            self._name_key(key)
        return self.each(key, lambda at: self._scheduler(at) if isinstance(self.recipe[at], dict) else self.value(at))

    def _metrics(self, key: Key) -> Maker:
        if is_built(node := self.recipe[key]):
            return self.value(key)
        names = [str(name) for name in node] if isinstance(node, dict) else []
        for index, item in enumerate(node) if isinstance(node, list) else ():
            path = children(item).get("_target_") or self.recipe[self._name_key((*key, index))]
            if (name := _snake_case(str(path).rpartition(".")[2])) in names:
                raise self.recipe.error(key, f"Two metrics are called {name!r}. Write a mapping from names to them.")
            names.append(name)
        make = self.each(key, self._metric)
        return lambda: dict(zip(names, children(make()).values(), strict=True))

    def _metric(self, key: Key) -> Maker:
        if make := self._by_path(key):
            return make
        known, has_options = {"accuracy": accuracy}, len(children(self.recipe[key])) > 1
        is_ours = _normalized(self.recipe[self._name_key(key)]) == "accuracy" and not has_options
        if not is_ours and (torchmetrics := _imported("torchmetrics")):
            known = _classes(torchmetrics, torchmetrics.Metric)
        kind = self._look_up(key, "metric", known)
        return self.call(key, kind, skip="name", partial=None if kind is accuracy else False)


def _adapted(value: Any, hint: Any, name: str) -> Any:
    """Makes what YAML has no form for: a tuple, a dtype or a path."""
    kinds = [get_origin(member) or member for member in union_members(hint)]
    if isinstance(value, list) and tuple in kinds and list not in kinds:
        return tuple(value)
    if not isinstance(value, str) or str in kinds:
        return value
    if torch.dtype in kinds or (name.endswith("dtype") and value.startswith("torch.")):
        dtype = getattr(torch, _DTYPES.get(value, value.removeprefix("torch.")), None)
        return dtype if isinstance(dtype, torch.dtype) else value
    paths = [k for k in kinds if isinstance(k, type) and issubclass(k, os.PathLike) and k is not os.PathLike]
    return paths[0](os.path.expanduser(value)) if paths else value  # type: ignore[call-arg]


def _name(target: Any) -> str:
    return getattr(target, "__name__", type(target).__name__)


def _imported(name: str) -> Any:
    """None if there is no such module. One that is there and fails to import raises."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def _parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, and whether it takes other keywords too."""
    for evaluate in (True, False):
        try:
            found = inspect.signature(target, eval_str=evaluate).parameters.values()
        except Exception:  # An annotation may name what only a type checker imports, and a builtin has no signature.
            continue
        named = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        return named, any(p.kind is p.VAR_KEYWORD for p in found)
    return {}, True


def _normalized(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


def _classes(module: Any, base: type) -> dict[str, Any]:
    classes = {name: kind for name, kind in vars(module).items() if isinstance(kind, type) and kind is not base}
    return {_snake_case(name): kind for name, kind in classes.items() if issubclass(kind, base)}


def _losses() -> dict[str, Any]:
    modules = _classes(nn, nn.Module)
    return {name.removesuffix("_loss"): kind for name, kind in modules.items() if name.endswith("_loss")}


def _with_tensors(kind: type) -> Callable[..., Any]:
    """Class weights are a list in a recipe."""

    @functools.wraps(kind, updated=())
    def build(*args: Any, **options: Any) -> Any:
        weights = {n: torch.tensor(v, dtype=torch.float32) for n, v in options.items() if n.endswith("weight") and v}
        return kind(*args, **options | weights)

    return build


def accuracy(output: Any, target: Tensor) -> Tensor:
    output, target = _classes_second(getattr(output, "logits", output), target)
    counted = target != _IGNORED
    return ((output.argmax(1) == target) & counted).sum() / counted.sum().clamp(min=1)


def _classes_second(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """torch's losses want the classes on the second axis, and a sequence model has them on the last."""
    if output.ndim < 3 or output.shape[:-1] != target.shape:
        return output, target
    if output.shape[:1] + output.shape[2:] == target.shape:
        raise ValueError(
            f"Cannot tell which axis of an output of shape {tuple(output.shape)} holds the classes. Name a function "
            "of your own in place of this loss or metric."
        )
    return output.flatten(0, -2), target.flatten()


class _OnLogits(nn.Module):
    """Lets a loss that is given by name take the output of a classifier of transformers or of a sequence model."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, target: Tensor) -> Any:
        if hasattr(output, "logits") and (output := output.logits).ndim > 2:
            raise ValueError("This model's own loss may shift or mask its labels, and loss= would not. Leave it out.")
        if isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss):
            output, target = _classes_second(output, target)
        return self.loss(output, target)
