"""Has omegaconf resolve `${key}` and `${oc.env:NAME}`, and keeps track of the values that come from the environment."""

import functools
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lean_trainer._core.encoding import secrets
from lean_trainer._recipes.errors import SHORTEST_SECRET, closest, shown
from lean_trainer._recipes.recipe import Key, Recipe, children, dotted, map_leaves, walk

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 100_000, 5_000, 20
_SIMPLIFY = "Move that part into a Python function, and name it in _target_."
TOO_MANY = f"The recipe is past the limit of {MAX_VALUES:,} values, with aliases and references expanded. {_SIMPLIFY}"
TOO_DEEP = f"The recipe is nested past the limit of {MAX_DEPTH} levels. {_SIMPLIFY}"
_TOO_NESTED = f"A reference or its default is nested past the limit of {MAX_DEPTH} levels. {_SIMPLIFY}"
_LITERAL = r"For the characters themselves, write \${ outside double quotes."
_OPENING = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*")
_PATH = re.compile(r"(\.*)([\w-]+(?:\.[\w-]+|\[[\w-]+\])*)\s*\}")


def resolve(recipe: Recipe) -> None:
    trace = _Trace(recipe)
    trace.visit((), ())
    texts = {key: value for key, value in walk(recipe.tree) if isinstance(value, str)}
    if trace.from_environment:  # A variable's name may itself come from another key.
        words = re.findall(r"[\w.-]+", " ".join(texts.values()))
        recipe.variables |= {word: os.environ[word] for word in words if word in os.environ}
    # A missing value goes first, so that the error is at it and not at a reference to it.
    pending = [key for key in texts if texts[key] == MISSING] + [key for key in texts if "${" in texts[key]]
    key: Key = ()
    try:
        for key in pending:
            OmegaConf.create([texts[key]])  # This checks its syntax.
        config = OmegaConf.create(recipe.tree)
        for key in pending:
            node: Any = functools.reduce(operator.getitem, key, config)
            recipe[key] = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, RecursionError) as error:
        raise recipe.error(key, _explain(error, key, texts.get(key))) from None
    recipe.origins = trace.origins
    recipe.unresolved = {key: texts[key] for key in pending if key in trace.from_environment}


def _explain(error: Exception, key: Key, text: str | None) -> str:
    if text == MISSING:
        return f"This needs a value. Set it in the recipe, or add {dotted(key)}=... to the command."
    if "RecursionError" in repr(error):  # Defaults that are each within the limit can lead to one another.
        return _TOO_NESTED
    cause = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
    remedy = "Set it, or give a default as ${oc.env:NAME,default}." if "Environment" in cause else _LITERAL
    return f"Cannot resolve {shown(text)}: {cause[:200]}. {remedy}"


def pasted_secrets(key: str, text: str) -> dict[str, str]:
    """The environment variables with secrets that a shell has put into the override `key=text`."""

    def is_pasted(name: str, value: str) -> bool:
        return value in text if secrets.is_secret(name, value) else value == text and bool(secrets.NAME.search(key))

    variables = sorted(os.environ.items(), key=lambda pair: (not secrets.NAME.search(pair[0]), pair[0]))
    return {name: value for name, value in variables if len(value) >= SHORTEST_SECRET and is_pasted(name, value)}


def with_references(tree: Any, variables: Mapping[str, str]) -> Any:
    """A copy with `${oc.env:NAME}` in place of each variable's value. Backslashes count double before a reference."""
    names = {value: name for name, value in reversed(list(variables.items()))}
    pattern = rf"(\\*)({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})"
    replace = functools.partial(re.sub, pattern, lambda found: f"{found[1] * 2}${{oc.env:{names[found[2]]}}}")
    return map_leaves(lambda leaf: replace(leaf) if names and isinstance(leaf, str) else leaf, tree)


def _nesting(text: str) -> int:
    """The most brackets that are open at once inside a reference."""
    depth = deepest = 0
    for bracket in re.findall(r"\$\{|[][{}]", text):
        if depth or bracket == "${":
            depth += -1 if bracket in "]}" else 1
            deepest = max(deepest, depth)
    return deepest


@dataclass
class _Trace:
    """Follows the references before omegaconf does. It sets no limit, and a few lines can stand for gigabytes."""

    recipe: Recipe
    origins: dict[Key, Key] = field(default_factory=dict)
    #: The keys whose values depend on the environment, through however many references.
    from_environment: set[Key] = field(default_factory=set)
    _values: int = 0
    _characters: int = 0

    def visit(self, key: Key, chain: tuple[Key, ...]) -> None:
        """`chain` has the keys that have led here."""
        recipe, text = self.recipe, self.recipe[key] if isinstance(self.recipe[key], str) else ""
        self._values += 1
        self._characters += len(text)
        openings = list(_OPENING.finditer(text))
        if key in chain:
            raise recipe.error(chain[-1], "Its reference leads back to itself. Write a value in its place.")
        if self._values > MAX_VALUES or len(chain) > MAX_DEPTH:
            raise recipe.error(key, TOO_DEEP if len(chain) > MAX_DEPTH else TOO_MANY)
        if self._characters > MAX_BYTES:
            raise recipe.error(key, f"The recipe expands past the limit of {MAX_BYTES // 1000} kB. {_SIMPLIFY}")
        if len(openings) > MAX_DEPTH:
            raise recipe.error(key, f"One value is past the limit of {MAX_DEPTH} references. {_SIMPLIFY}")
        if openings and _nesting(text) > MAX_DEPTH:
            raise recipe.error(key, _TOO_NESTED)
        for name in children(recipe[key]):
            self.visit((*key, name), (*chain, key))
        for opening in openings:
            if path := _PATH.match(text, opening.end()):
                self.visit(self._target(key, path, is_first=opening.start() == 0 and text[0] == "$"), (*chain, key))
            elif text.startswith("oc.env:", opening.end()):
                self.from_environment.update((*chain, key))
            else:
                raise recipe.error(key, f"{shown(text)} is neither ${{a.key}} nor ${{oc.env:NAME}}. {_LITERAL}")

    def _target(self, key: Key, path: re.Match[str], *, is_first: bool) -> Key:
        """The key that a reference in `key` names. If another reference is on the way there, it is that one's key."""
        found = key[: -len(path[1])] if path[1] else ()
        for part in re.findall(r"[\w-]+", path[2]):
            if isinstance(node := self.recipe[found], str) and "${" in node:
                return found
            names = {str(name): name for name in children(node)}
            if part not in names:
                hint = f"For an environment variable, write ${{oc.env:{part}}}."
                hint = f"Did you mean {close!r}?" if (close := closest(part, names)) else hint
                raise self.recipe.error(key, f"${{{path[2]}}} refers to a key that the recipe lacks. {hint} {_LITERAL}")
            found = (*found, names[part])
        if is_first and path.end() == len(path.string):
            self.origins[key] = found
        return found
