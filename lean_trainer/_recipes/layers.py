"""Lays a recipe over those that it extends, and the command line over all of them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lean_trainer._recipes import environment, references, schema, shipped
from lean_trainer._recipes.document import DEEPEST, MOST_BYTES, TOO_DEEP, Document, Place, scalar
from lean_trainer._recipes.errors import BadArgument, Key, RecipeError, dotted, shown
from lean_trainer._recipes.files import read_text
from lean_trainer._recipes.recipe import Recipe

MOST_FILES = 20
_OVERRIDE = re.compile(r"(~|\+{0,2})\s*(\w[\w-]*(?:\.[\w-]+|\[\d{1,9}\])*)\s*(?:=(.*))?", re.DOTALL)
#: These take a bare name for a mapping with that name, so an override can add an option to it.
_NAMED = ("optimizer", "scheduler", "loss", "callbacks", "strategies")


def load(name: str, overrides: Iterable[str] = ()) -> Recipe:
    """The recipe with its references resolved, and checked against the schema."""
    try:
        path = shipped.find(name)
        recipe = Recipe(_label(path))
        _add_file(recipe, path, (), [])
    except BadArgument as error:
        raise RecipeError(str(error)) from None
    for override in overrides:
        _add_override(recipe, override)
    schema.check_keys(recipe)
    references.resolve(recipe)
    schema.check(recipe)
    return recipe


def _label(path: Path) -> str:
    return path.name if path in shipped.shipped().values() else str(path)


def _add_file(recipe: Recipe, path: Path, chain: tuple[Path, ...], seen: list[Path]) -> None:
    if path.resolve() in (each.resolve() for each in chain):
        circle = " -> ".join(map(_label, (*chain, path)))
        raise BadArgument(f"The recipes extend each other in a cycle: {circle}. Remove one extends.")
    seen.append(path)
    if len(seen) > MOST_FILES:
        raise BadArgument(f"The recipe is past the limit of {MOST_FILES} files. Join some of them.")
    document = Document(read_text(path, limit=MOST_BYTES), _label(path))
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else f"holds {shown(document.value)}"
        raise BadArgument(f"{path} {found}. A recipe is lines of `key: value`, as `lean-trainer cp quickstart` shows.")
    own = Recipe(_label(path), document.value, document.places)
    schema.check_version(own)
    parents = own.tree.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise own.error(("extends",), f"Expected a recipe's name or path, not {shown(parent)}.")
        try:
            _add_file(recipe, shipped.find(parent, path), (*chain, path), seen)
        except BadArgument as error:
            raise own.error(("extends",), str(error)) from None
    recipe.tree = _merged(recipe.tree, own.tree, ())
    recipe.places |= own.places


def _is_named(key: Key) -> bool:
    return bool(key) and key[0] in _NAMED and len(key) == 1 + (key[0] in ("callbacks", "strategies"))


def _opened(value: Any, key: Key) -> Any:
    """A name as the mapping that it is short for."""
    if isinstance(value, str) and "${" not in value and (_is_named(key) or key == ("trainer",)):
        return {"_target_" if "." in value and not value.startswith("torch_optimizer.") else "name": value}
    return value


def _merged(old: Any, new: Any, key: Key) -> Any:
    """Unlike in omegaconf's merge, a mapping that names something else does not inherit the old one's arguments."""
    if not isinstance(new, dict) or not isinstance(old := _opened(old, key), dict):
        return new
    kinds = ("_target_", "_from_", *(("name",) if _is_named(key) and "_target_" not in old else ()))
    if any(kind in new and new[kind] != old.get(kind) for kind in kinds):
        return new
    return old | {name: _merged(old.get(name), value, (*key, name)) for name, value in new.items()}


def _add_override(recipe: Recipe, override: str) -> None:
    source = f"{recipe.source}, on the command line"
    match = _OVERRIDE.fullmatch(override)
    if match is None or (match[3] is None and match[1] != "~"):
        raise RecipeError(
            f"{source}: {shown(override)} is not key=value. Write one such as steps=100, with no space around the "
            "=, and in quotes if the value has spaces."
        )
    key: tuple[Any, ...] = tuple(
        int(part) if re.fullmatch("[0-9]{1,9}", part) else part for part in re.findall(r"[\w-]+", match[2])
    )
    if len(key) > DEEPEST or len(override) > MOST_BYTES:
        problem = TOO_DEEP if len(key) > DEEPEST else f"An override is past the limit of {MOST_BYTES // 1000} kB."
        raise RecipeError(f"{source}: {problem} Shorten {shown(override)}.")
    if key[0] == "extends":
        raise RecipeError(f"{source}: extends can only be set in a file. Name that recipe in this one's place.")
    parent, last = _parent(recipe, key, source), key[-1]
    if isinstance(parent, list) and last == len(parent):
        parent.append(None)
    if match[1] == "~":
        if isinstance(parent, dict) and last not in parent:
            raise RecipeError(f"{source}: There is no {dotted(key)} to remove. Check its name.")
        del parent[last]
        return
    if last == "_target_" and _is_named(key[:-1]) and "_target_" not in parent:
        parent.pop("name", None)
    text = match[3].strip()
    recipe.variables |= (pasted := environment.pasted_into(str(last), text))
    if text.startswith(("[", "{", '"', "'")):
        document = Document(text, f"{source}: {dotted(key)}", key, numbered=False)
        value, places = document.value, {k: Place(source, None, p.written) for k, p in document.places.items()}
    else:  # The shell has taken the quotes off a path with # or : in it.
        value, places = scalar(text), {key: Place(source, None, text)}
    value = _with_references(text if text in pasted.values() else value, pasted)  # A secret may look like a number.
    parent[last] = _merged(parent[last] if isinstance(parent, list) else parent.get(last), value, key)
    recipe.places |= places


def _with_references(value: Any, variables: dict[str, str]) -> Any:
    """What `key=$NAME` would have been as `key=${oc.env:NAME}`."""
    if isinstance(value, dict):
        return {name: _with_references(child, variables) for name, child in value.items()}
    if isinstance(value, list):
        return [_with_references(child, variables) for child in value]
    return environment.as_references(value, variables) if isinstance(value, str) else value


def _parent(recipe: Recipe, key: tuple[Any, ...], source: str) -> Any:
    node: Any = recipe.tree
    for depth, part in enumerate(key, 1):
        above, last = dotted(key[: depth - 1]), depth == len(key)
        if isinstance(node, list) and not (isinstance(part, int) and part < len(node) + last):
            raise RecipeError(f"{source}: {dotted(key)}: {above} is a list of {len(node)}. Give an index, from 0.")
        if not isinstance(node, list | dict):
            raise RecipeError(f"{source}: {dotted(key)}: {above} is {shown(node)}, which has no keys. Set it whole.")
        if not last:
            child = _opened(node[part] if isinstance(node, list) else node.get(part), key[:depth])
            recipe.places.setdefault(key[:depth], Place(source))
            node[part] = ([] if key[depth] == 0 else {}) if child is None else child
            node = node[part]
    return node
