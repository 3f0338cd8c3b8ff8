"""Finds a recipe's file, among the user's own and those that come with the package."""

import os
import warnings
from pathlib import Path

from lean_trainer._recipes.errors import BadArgument, closest, missing

SUFFIXES = (".yaml", ".yml")


def shipped() -> dict[str, Path]:
    """The recipes that come with the package. A wheel has them inside it, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    found = sorted((package / "_shipped").glob("*.yaml")) or sorted((package.parent / "recipes").glob("*.yaml"))
    return {path.stem: path for path in found}


def shipped_as(name: str) -> Path | None:
    return shipped().get(name.removeprefix("recipes/").removesuffix(".yaml").replace("-", "_"))


def find(name: str, child: Path | None = None) -> Path:
    """A path, else a shipped recipe, else a path without its suffix. `child` is the recipe that extends it."""
    path = (child.parent if child else Path()) / os.path.expanduser(name)
    # A copy may extend the shipped recipe whose name it has.
    is_child = child is not None and os.path.realpath(path) == os.path.realpath(child)
    if os.path.exists(path) and not os.path.isdir(path) and not is_child:
        return path
    if child is None and shipped_as(name) and os.path.isfile(f"{path}.yaml"):
        warnings.warn(f"{name} is the shipped recipe. For your own copy, name {path}.yaml.", stacklevel=2)
    for candidate in (shipped_as(name), path, *(Path(f"{path}{suffix}") for suffix in SUFFIXES), path / "recipe.yaml"):
        if candidate and os.path.isfile(candidate):
            return candidate
    if os.path.isdir(path):
        raise BadArgument(f"{path} is a folder without a recipe.yaml. Name a recipe's file.")
    if Path(name).name == name and path.suffix not in SUFFIXES and (close := closest(name, shipped())):
        raise BadArgument(f"There is no recipe {name!r}. Did you mean {close!r}?")
    raise BadArgument(f"{missing(path, 'recipe')} `lean-trainer ls` lists the shipped ones.")


def display_name(path: Path) -> str:
    return path.name if path in shipped().values() else str(path)
