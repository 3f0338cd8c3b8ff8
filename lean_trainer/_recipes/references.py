"""Resolves `${key}` and `${oc.env:NAME}` with omegaconf, once it is known that the result is small."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lean_trainer._recipes import environment
from lean_trainer._recipes.document import DEEPEST, MOST_BYTES, MOST_VALUES, SIMPLIFY, TOO_DEEP, TOO_MANY
from lean_trainer._recipes.errors import Key, closest, dotted, shown
from lean_trainer._recipes.recipe import Recipe, children, walk

_OPENING = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*")
_PATH = re.compile(r"(\.*)([\w-]+(?:\.[\w-]+|\[[\w-]+\])*)\s*\}")
_BRACKET = re.compile(r"\$\{|[][{}]")
_TOO_NESTED = f"A reference or its default is nested past the limit of {DEEPEST} levels. {SIMPLIFY}"
_LITERAL = r"For the characters themselves, write \${ outside double quotes."


def resolve(recipe: Recipe) -> None:
    measure = _Measure(recipe)
    measure.visit((), ())
    values = dict(walk(recipe.tree))
    for key, value in values.items():
        if value == "???":
            raise recipe.error(
                key, f"This needs a value. Set it in the recipe, or add {dotted(key)}=... to the command."
            )
    pending = {key: value for key, value in values.items() if isinstance(value, str) and "${" in value}
    if measure.environmental:  # A variable's name may itself come from another key.
        recipe.variables |= environment.named_in(" ".join(text for text in values.values() if isinstance(text, str)))
    key = ()
    try:
        for key in pending:
            OmegaConf.create([pending[key]])
        config, resolved = OmegaConf.create(recipe.tree), {}
        for key in pending:
            node: Any = config
            for part in key:
                node = node[part]
            resolved[key] = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, RecursionError) as error:
        if isinstance(error, RecursionError) or "RecursionError" in str(error):  # Deep values lead to deep values.
            raise recipe.error(key, _TOO_NESTED) from None
        cause = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
        remedy = "Set it, or give a default as ${oc.env:NAME,default}." if "Environment" in cause else _LITERAL
        raise recipe.error(key, f"Cannot resolve {shown(values[key])}: {cause[:200]}. {remedy}") from None
    recipe.origins = measure.origins
    for key, value in resolved.items():
        recipe[key] = value
        if key in measure.environmental:
            recipe.unresolved[key] = pending[key]


def escaped(value: Any) -> Any:
    """What resolves to `value`."""
    if isinstance(value, dict):
        return {name: escaped(child) for name, child in value.items()}
    if isinstance(value, list):
        return [escaped(child) for child in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _nesting(text: str) -> int:
    """The most brackets that are open at once inside a reference."""
    depth = deepest = 0
    for bracket in _BRACKET.findall(text):
        if depth or bracket == "${":
            depth += -1 if bracket in "]}" else 1
            deepest = max(deepest, depth)
    return deepest


class _Measure:
    """Follows every reference as omegaconf will. A few lines can otherwise stand for gigabytes."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._values, self._characters = recipe, 0, 0
        self.origins: dict[Key, Key] = {}
        #: The keys whose values depend on the environment, by however many references.
        self.environmental: set[Key] = set()

    def visit(self, key: Key, way: tuple[Key, ...]) -> None:
        recipe, value = self._recipe, self._recipe[key]
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if key in way:
            raise recipe.error(way[-1], "Its reference leads back to itself. Write a value in its place.")
        if self._values > MOST_VALUES or len(way) > DEEPEST:
            raise recipe.error(key, f"{TOO_DEEP if len(way) > DEEPEST else TOO_MANY} {SIMPLIFY}")
        if self._characters > MOST_BYTES:
            raise recipe.error(key, f"The recipe expands past the limit of {MOST_BYTES // 1000} kB. {SIMPLIFY}")
        for name, _ in children(value):
            self.visit((*key, name), (*way, key))
        openings = list(_OPENING.finditer(value)) if isinstance(value, str) else []
        if len(openings) > DEEPEST:
            raise recipe.error(key, f"One value is past the limit of {DEEPEST} references. {SIMPLIFY}")
        if openings and _nesting(value) > DEEPEST:
            raise recipe.error(key, _TOO_NESTED)
        for opening in openings:
            if path := _PATH.match(value, opening.end()):
                target, exact = self._target(key, len(path[1]), path[2])
                self.visit(target, (*way, key))
                if exact and (opening.start(), path.end()) == (0, len(value)) and value[0] == "$":
                    self.origins[key] = target
            elif value.startswith("oc.env:", opening.end()):
                self.environmental.update((*way, key))
            else:
                raise recipe.error(key, f"{shown(value)} is neither ${{a.key}} nor ${{oc.env:NAME}}. {_LITERAL}")

    def _target(self, key: Key, dots: int, path: str) -> tuple[Key, bool]:
        found = key[:-dots] if dots else ()
        for part in re.findall(r"[\w-]+", path):
            node = self._recipe[found]
            if isinstance(node, str) and "${" in node:
                return found, False  # The whole of what that refers to is counted.
            names = {str(name): name for name, _ in children(node)}
            if part not in names:
                close = closest(part, names)
                hint = (
                    f"Did you mean {close!r}?" if close else f"For an environment variable, write ${{oc.env:{part}}}."
                )
                raise self._recipe.error(key, f"${{{path}}} refers to a key that the recipe lacks. {hint} {_LITERAL}")
            found = (*found, names[part])
        return found, True
