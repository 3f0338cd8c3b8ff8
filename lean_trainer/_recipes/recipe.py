"""A recipe's values, and where each was written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lean_trainer._recipes.document import Place
from lean_trainer._recipes.environment import concealed
from lean_trainer._recipes.errors import Key, RecipeError, dotted


@dataclass
class Recipe:
    source: str
    tree: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, Place] = field(default_factory=dict)
    #: For each value that depends on the environment, the references that a saved recipe has in its place.
    unresolved: dict[Key, str] = field(default_factory=dict)
    #: The environment variables that it uses.
    variables: dict[str, str] = field(default_factory=dict)
    #: The top-level keys that have become lists since their references were resolved.
    enlisted: set[str] = field(default_factory=set)
    #: For a value that is only a reference, the key that the user would mend.
    origins: dict[Key, Key] = field(default_factory=dict)

    def __getitem__(self, key: Key) -> Any:
        value: Any = self.tree
        for part in key:
            value = value[part]
        return value

    def __setitem__(self, key: Key, value: Any) -> None:
        self[key[:-1]][key[-1]] = value

    def enlist(self, name: str) -> None:
        """Makes a top-level value the one item of a list."""
        self.tree[name] = [self.tree[name]]
        self.places |= {(name, 0, *key[1:]): place for key, place in self.places.items() if key[0:1] == (name,)}
        self.enlisted.add(name)

    def _origin(self, key: Key) -> Key:
        return self._origin(self.origins[key]) if key in self.origins else key

    def written(self, key: Key) -> str | None:
        key = self._origin(key)
        text = self.places[key].written if key in self.places else None
        return None if text is None or "${" in text else text

    def where(self, key: Key) -> str:
        key = self._origin(key)
        known = (self.places[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.places)
        return f"{next(known, self.source)}: {dotted(key)}" if key else self.source

    def error(self, key: Key, problem: str) -> RecipeError:
        return RecipeError(f"{self.where(key)}: {concealed(problem, self.variables)}", self.variables)


def children(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ())


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    yield key, value
    for name, child in children(value):
        yield from walk(child, (*key, name))
