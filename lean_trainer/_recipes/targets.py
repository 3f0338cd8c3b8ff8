"""`_target_` and its arguments. Every call is checked before the first is made, since one may load a large model."""

import difflib
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lean_trainer._recipes.blame import blaming
from lean_trainer._recipes.document import scalar
from lean_trainer._recipes.errors import Key, closest, install_hint, shown, suggestion
from lean_trainer._recipes.kinds import adapter, conform, is_built, is_unclear_truth
from lean_trainer._recipes.recipe import Recipe

#: Makes a value that has been checked.
Maker = Callable[[], Any]
_SPECIAL = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")
_SOURCES = ("model", "data")


class Targets:
    """`built` gives the recipe's model or its data, for `_from_`."""

    def __init__(self, recipe: Recipe, built: Callable[[str], Any]) -> None:
        self.recipe, self._built = recipe, built
        if not {"", os.getcwd()} & set(sys.path):  # `python -m` has done this, and a console script has not.
            sys.path.insert(0, os.getcwd())

    def value(self, key: Key) -> Maker:
        node = self.recipe[key]
        if isinstance(node, list):
            items = [self.value((*key, index)) for index in range(len(node))]
            return lambda: [make() for make in items]
        if not isinstance(node, dict):
            return lambda: node
        if "_from_" in node:
            return self._taken(key)
        if "_target_" in node:
            return self.call(key)
        for name in node:
            if str(name).startswith("_") and (close := closest(name, ("_target_", "_from_"))) and "_" in name[1:]:
                raise self.recipe.error((*key, name), f"Unknown key. Did you mean {close!r}?")
        entries = {name: self.value((*key, name)) for name in node}
        return lambda: {name: make() for name, make in entries.items()}

    def call(
        self, key: Key, target: Any = None, *, skip: str = "", partial: bool = False, may_wait: bool = False
    ) -> Maker:
        """Calls the mapping's `_target_`, or else `target`, with its keys but `skip`.

        With `may_wait`, a call that lacks its first argument is a partial one without saying so.
        """
        recipe = self.recipe
        node = recipe[key] if isinstance(recipe[key], dict) else {}
        target = target or self.locate((*key, "_target_"))
        for name, kind in (("_partial_", bool), ("_recursive_", bool), ("_args_", list)):
            if name in node:
                conform(recipe, (*key, name), kind)
        parameters, takes_more = _parameters(target)
        slots = [p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY]
        places: dict[Any, Key] = {index: (*key, "_args_", index) for index in range(len(node.get("_args_", ())))}
        hints = dict(zip(places, slots, strict=False))
        filled = [parameter.name for parameter in hints.values()]
        by_position = [p.name for p in slots[len(filled) :] if p.kind is p.POSITIONAL_ONLY and p.name in node]
        for name in (name for name in node if name not in (*_SPECIAL, skip)):
            special = str(name).startswith("_") and closest(name, _SPECIAL)
            if name not in parameters and (special or not takes_more or not isinstance(name, str)):
                hint = suggestion(name, [special] if special else [p for p in parameters if p not in filled])
                raise recipe.error((*key, name), f"{_name(target)} takes no argument {shown(name)}. {hint}")
            places[name] = (*key, name)
            hints |= {name: parameters[name]} if name in parameters else {}
        lacking = [p.name for p in parameters.values() if p.default is p.empty and p.name not in (*filled, *node)]
        waits = partial or node.get("_partial_", may_wait and bool(slots) and slots[0].name in lacking)
        if lacking and not waits:
            raise recipe.error(key, f"{_name(target)} needs {', '.join(map(repr, lacking))}. Add it under this key.")
        makers = {
            name: self._argument(place, target, hints.get(name), nested=node.get("_recursive_", True))
            for name, place in places.items()
        }

        def make() -> Any:
            values = {name: maker() for name, maker in makers.items()}
            args = [values.pop(name) for name in (*range(len(node.get("_args_", ()))), *by_position)]
            with blaming(recipe, key):
                return functools.partial(target, *args, **values) if waits else target(*args, **values)

        return make

    def _argument(self, key: Key, target: Any, parameter: inspect.Parameter | None, *, nested: bool) -> Maker:
        hint = self.check(key, target, parameter)
        make, adapt = self.value(key) if nested else lambda: self.recipe[key], adapter(hint, key[-1])
        return lambda: adapt(make())

    def check(self, key: Key, target: Any, parameter: inspect.Parameter | None) -> Any:
        """Returns the parameter's type, as far as it is known."""
        recipe, hint = self.recipe, Any if parameter is None else parameter.annotation
        if parameter is not None and (hint is parameter.empty or isinstance(hint, str)):
            hint = {bool: bool, int: float, float: float}.get(type(parameter.default), Any)
            hint = str if isinstance(parameter.default, str) and is_unclear_truth(recipe, key) else hint
            read = scalar(recipe[key]) if isinstance(recipe[key], str) else None
            if isinstance(read, str):  # A default does not rule out a word such as "auto".
                hint = Any
        ours = getattr(target, "__module__", None) == "lean_trainer.builders"
        conform(recipe, key, hint, strict=ours and hint is not Any and not is_built(recipe[key]))
        if hint is Any and is_unclear_truth(recipe, key):
            meant, word = str(recipe[key]).lower(), recipe.written(key)
            warnings.warn(
                f'{recipe.where(key)}: {word} is read as {meant}. For the word, write "{word}".', stacklevel=2
            )
        return hint

    def locate(self, key: Key) -> Any:
        """The function or class at a dotted path."""
        recipe, path = self.recipe, self.recipe[key]
        parts = path.strip().replace(":", ".").split(".") if isinstance(path, str) else []
        if len(parts) < 2 or not all(part.isidentifier() for part in parts):
            raise recipe.error(key, f"{shown(path)} is no dotted path. Write my_file.make for `make` in my_file.py.")
        found = None
        for end, part in enumerate(parts, 1):
            with blaming(recipe, key):
                if end > 1 and hasattr(found, part):
                    found = getattr(found, part)
                elif (end == 1 or hasattr(found, "__path__")) and (module := _imported(".".join(parts[:end]))):
                    found = module
                else:
                    raise recipe.error(key, self._absence(parts[:end], found))
        if not callable(found):
            raise recipe.error(key, f"{path} is a {type(found).__name__}. Name a function or a class.")
        return found

    def _absence(self, parts: list[str], owner: Any) -> str:
        if parts[-1] == "py":
            return "A dotted path has no .py in it. Write my_file.make for `make` in my_file.py."
        if owner is not None:
            inner = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
            names = [name for name in (*getattr(owner, "__all__", dir(owner)), *inner) if not name.startswith("_")]
            return f"{'.'.join(parts[:-1])} has no {parts[-1]!r}. {suggestion(parts[-1], dict.fromkeys(names))}"
        name, beside = parts[0], Path(self.recipe.source).parent
        problem = f"The module {name!r} is not installed, and not in {Path.cwd()}."
        if (beside / f"{name}.py").is_file():
            return f"{problem} It is in {beside}, so run the command there."
        near = closest(name, (module.name for module in pkgutil.iter_modules([os.getcwd()])))
        near = near or next(iter(difflib.get_close_matches(name, ("lean_trainer", "torch"), cutoff=0.8)), None)
        return f"{problem} Did you mean {near!r}?" if near else f"{problem} {install_hint(name)}"

    def _taken(self, key: Key) -> Maker:
        recipe, path = self.recipe, self.recipe[key]["_from_"]
        source, *parts = str(path).split(".")
        if source not in _SOURCES or len(recipe[key]) > 1:
            raise recipe.error(key, "_from_ stands alone, and starts with model or data: {_from_: data.classes}.")

        def take() -> Any:
            value = self._built(source)
            for part in parts:
                if isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
                    value = value[int(part)]
                elif part in value if isinstance(value, Mapping) else hasattr(value, part):
                    value = value[part] if isinstance(value, Mapping) else getattr(value, part)
                else:
                    names = value if isinstance(value, Mapping) else [n for n in dir(value) if not n.startswith("_")]
                    raise recipe.error(key, f"The {source} has no {part!r} for {path}. {suggestion(part, names)}")
            return value

        return take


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
    """The named ones, and whether it takes other keywords too."""
    for evaluate in (True, False):
        try:
            found = inspect.signature(target, eval_str=evaluate).parameters.values()
        except Exception:  # An annotation may name what only a type checker imports, and a builtin has no signature.
            continue
        named = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        return named, any(p.kind is p.VAR_KEYWORD for p in found)
    return {}, True
