"""A recipe's values, and where each was written."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lean_trainer._recipes.errors import RecipeError, concealed

#: The path to a value in a recipe.
Key = tuple[Any, ...]
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,40}")
_FLOAT = re.compile(r"[-+]?([0-9](_?[0-9]){0,400}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass
class Recipe:
    source: str
    tree: dict[str, Any] = field(default_factory=dict)
    #: Each key's file and line, as an error shows them.
    places: dict[Key, str] = field(default_factory=dict)
    #: The text of each value that had no quotes, since only its use tells whether `no` or `1.10` is a string.
    unquoted: dict[Key, str | None] = field(default_factory=dict)
    #: For a value that is only a reference, the key that it refers to. That is the one to mend.
    origins: dict[Key, Key] = field(default_factory=dict)
    #: The environment variables that it uses.
    variables: dict[str, str] = field(default_factory=dict)
    #: Each value that depends on them, as it was written. A saved recipe has that in its place.
    unresolved: dict[Key, str] = field(default_factory=dict)
    #: The top-level keys whose one item has been wrapped in a list since the references were resolved.
    wrapped: set[str] = field(default_factory=set)

    def __getitem__(self, key: Key) -> Any:
        return self[key[:-1]][key[-1]] if key else self.tree

    def __setitem__(self, key: Key, value: Any) -> None:
        self[key[:-1]][key[-1]] = value

    def wrap_in_list(self, name: str) -> None:
        self.tree[name] = [self.tree[name]]
        self.places |= {(name, 0, *key[1:]): place for key, place in self.places.items() if key[:1] == (name,)}
        self.unquoted |= {(name, 0, *key[1:]): text for key, text in self.unquoted.items() if key[:1] == (name,)}
        self.wrapped.add(name)

    def _origin(self, key: Key) -> Key:
        return self._origin(self.origins[key]) if key in self.origins else key

    def written(self, key: Key) -> str:
        """The value's text if it had no quotes and is no reference. Otherwise it is empty."""
        text = self.unquoted.get(self._origin(key)) or ""
        return "" if "${" in text else text

    def where(self, key: Key) -> str:
        key = self._origin(key)
        known = (self.places[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.places)
        return f"{next(known, self.source)}: {dotted(key)}" if key else self.source

    def error(self, key: Key, problem: str) -> RecipeError:
        return RecipeError(f"{self.where(key)}: {concealed(problem, self.variables)}", self.variables)


@dataclass(frozen=True)
class ModelHooks:
    """What a model's builder needs from the rest of a run. It is the builder's attribute `recipe_hooks`."""

    #: Given the folders that the run may resume from, it returns arguments for the builder. The recipe's own win.
    resume_arguments: Callable[[list[Path]], dict[str, Any]] = lambda folders: {}
    #: It gets the model and the data's processor, if any, once both have been built.
    match_processor: Callable[[Any, Any], None] = lambda model, processor: None


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def scalar(text: str) -> Any:
    """The value of a text without quotes. Unlike in YAML 1.1, which omegaconf reads, 010 is ten and 1:30 a string."""
    word = text.lower()
    if word in ("", "~", "null", *BOOLEANS):
        return BOOLEANS.get(word)
    if INTEGER.fullmatch(text):
        return int(text)
    if word.lstrip("+-") == ".inf" or word == ".nan":
        return float("-" * word.startswith("-") + word[-3:])
    return float(text) if _FLOAT.fullmatch(text) else text


def is_built(value: Any) -> bool:
    return isinstance(value, dict) and ("_target_" in value or "_from_" in value)


def children(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    yield key, value
    for name, child in children(value).items():
        yield from walk(child, (*key, name))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(function, child) for name, child in value.items()}
    return [map_leaves(function, child) for child in value] if isinstance(value, list) else function(value)
