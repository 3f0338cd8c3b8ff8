"""Reads a recipe's files and overrides, noting each key's line, and has omegaconf merge, check and resolve them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml
from omegaconf import OmegaConf

from lean_trainer._recipes import references, schema
from lean_trainer._recipes.errors import BadArgument, RecipeError, shown
from lean_trainer._recipes.files import read_text
from lean_trainer._recipes.recipe import INTEGER, Key, Recipe, children, dotted, map_leaves, scalar, walk
from lean_trainer._recipes.references import MAX_BYTES, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY
from lean_trainer._recipes.shipped import display_name, find

_MAX_FILES = 20
_OVERRIDE = re.compile(r"(~|\+{0,2})\s*(\w[\w-]*(?:\.[\w-]+|\[\d{1,9}\])*)\s*(?:=(.*))?", re.DOTALL)
#: The length of the key at which each kind of part stands. A part may be a bare name, short for `{name: ...}`.
_PART_DEPTHS = {"optimizer": 1, "scheduler": 1, "loss": 1, "callbacks": 2, "strategies": 2}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")} | {None, "!"}
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_SPECIAL_SPACE = "It has a special space, as text from a web page does. Type plain spaces."
#: What a line that cannot be parsed may show, and what to do about it.
_HINTS = {
    r"^ *\t": "It is indented with a tab, which YAML forbids. Use spaces.",
    r"(^ *|:)[\u00a0\u2000-\u200b\u3000]": _SPECIAL_SPACE,
    r"^```": "This fence belongs to Markdown. Remove it.",
    r'"[^"]*\\': "A backslash starts an escape inside double quotes. Use single quotes, or / in a path.",
    r"^\s*[\w.]+\s*=": "Write `key: value`. Only the command line takes key=value.",
    r"^\s*(- )?\w+:[^\s/\\]": "Put a space after the colon.",
    r"[\[{,].*\$\{": "Put quotes around a ${reference} that stands inside brackets or braces.",
    r"\t": "It has a tab. Use spaces.",
}


def load(name: str, overrides: Iterable[str] = ()) -> Recipe:
    """The recipe with its references resolved, and checked against the schema."""
    try:
        recipe = Recipe(display_name(path := find(name)))
        _add_file(recipe, path, (), [])
    except BadArgument as error:
        raise RecipeError(str(error)) from None
    for override in overrides:
        _add_override(recipe, override)
    schema.check_keys(recipe)
    references.resolve(recipe)
    schema.check_values(recipe)
    return recipe


def _add_file(recipe: Recipe, path: Path, chain: tuple[Path, ...], seen: list[Path]) -> None:
    """`chain` has the files that extend this one, and `seen` all that have been read."""
    if path.resolve() in map(Path.resolve, chain):
        cycle = " -> ".join(map(display_name, (*chain, path)))
        raise BadArgument(f"The recipes extend each other in a cycle: {cycle}. Remove one extends.")
    seen.append(path)
    if len(seen) > _MAX_FILES:
        raise BadArgument(f"The recipe is past the limit of {_MAX_FILES} files. Join some of them.")
    reader = _YamlReader(read_text(path, limit=MAX_BYTES), display_name(path))
    if not isinstance(tree := reader.read(), dict):
        found = "is empty" if tree is None else f"holds {shown(tree)}"
        raise BadArgument(f"{path} {found}. A recipe is lines of `key: value`, as `lean-trainer cp quickstart` shows.")
    own = Recipe(reader.source, tree, reader.places, reader.unquoted)
    schema.check_version(own)
    parents = tree.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise own.error(("extends",), f"Expected a recipe's name or path, not {shown(parent)}.")
        try:
            _add_file(recipe, find(parent, path), (*chain, path), seen)
        except BadArgument as error:
            raise own.error(("extends",), str(error)) from None
    recipe.places |= own.places
    recipe.unquoted |= own.unquoted
    recipe.tree = _merged(recipe.tree, tree, ())
    if len(list(walk(recipe.tree))) > MAX_VALUES:  # Each further merge would take longer.
        raise own.error((), TOO_MANY)


def _add_override(recipe: Recipe, override: str) -> None:
    """omegaconf's dotlist would cut a path at # or :, and can neither add an item to a list nor remove a key."""
    source, match = f"{recipe.source}, on the command line", _OVERRIDE.fullmatch(override)
    if match is None or (match[3] is None and match[1] != "~"):
        remedy = "Write one such as steps=100, with no space around the =, and in quotes if the value has spaces."
        raise RecipeError(f"{source}: {shown(override)} is not key=value. {remedy}")
    key = tuple(int(part) if re.fullmatch("[0-9]{1,9}", part) else part for part in re.findall(r"[\w-]+", match[2]))
    if len(key) > MAX_DEPTH or len(override) > MAX_BYTES:
        limit = f"{MAX_DEPTH} levels" if len(key) > MAX_DEPTH else f"{MAX_BYTES // 1000} kB"
        raise RecipeError(f"{source}: An override is past the limit of {limit}. Shorten {shown(override)}.")
    if key[0] == "extends":
        raise RecipeError(f"{source}: extends can only be set in a file. Name that recipe in this one's place.")
    parent, last = _make_parent(recipe, key, source), key[-1]
    if isinstance(parent, list) and last == len(parent):
        parent.append(None)
    if match[1] == "~":
        if last not in children(parent):
            raise RecipeError(f"{source}: There is no {dotted(key)} to remove. Check its name.")
        del parent[last]
        return
    if last == "_target_" and _is_part(key[:-1]) and "_target_" not in parent:
        parent.pop("name", None)
    text = match[3].strip()
    recipe.variables |= (pasted := references.pasted_secrets(str(last), text))
    if text.startswith(("[", "{", '"', "'")):
        reader = _YamlReader(text, f"{source}: {dotted(key)}", has_lines=False)
        value, unquoted = reader.read(key), reader.unquoted
    else:  # The shell has taken the quotes off a path with # or : in it.
        value, unquoted = scalar(text), {key: text}
    recipe.places |= dict.fromkeys(unquoted, source)
    recipe.unquoted |= unquoted
    value = text if text in pasted.values() else value  # A secret may look like a number.
    parent[last] = _merged(children(parent).get(last), references.with_references(value, pasted), key)


def _make_parent(recipe: Recipe, key: Key, source: str) -> Any:
    """The list or mapping that an override's key is in. It is created if the recipe lacks it."""
    for depth, part in enumerate(key):
        node, is_last = recipe[key[:depth]], depth == len(key) - 1
        start = f"{source}: {dotted(key)}: {dotted(key[:depth])} is"
        if isinstance(node, list) and not (isinstance(part, int) and part < len(node) + is_last):
            raise RecipeError(f"{start} a list of {len(node)}. Give an index, from 0.")
        if not isinstance(node, list | dict):
            raise RecipeError(f"{start} {shown(node)}, which has no keys. Set it whole.")
        if not is_last:
            child = _as_mapping(children(node).get(part), key[: depth + 1])
            recipe.places.setdefault(key[: depth + 1], source)
            node[part] = ([] if key[depth + 1] == 0 else {}) if child is None else child
    return node


def _merged(old: Any, new: Any, key: Key) -> Any:
    """Strings pass through omegaconf as bytes. It would parse references that are replaced later, and skip a `???`."""
    layers = [{"value": _inherited(old, new, key)}, {"value": new}]
    layers = map_leaves(lambda leaf: leaf.encode(errors="surrogatepass") if isinstance(leaf, str) else leaf, layers)
    merged = OmegaConf.to_container(OmegaConf.merge(*layers))
    tree = map_leaves(lambda leaf: leaf.decode(errors="surrogatepass") if isinstance(leaf, bytes) else leaf, merged)
    return tree["value"]


def _inherited(old: Any, new: Any, key: Key) -> Any:
    """`old` without what `new` replaces whole. A mapping with another target or name inherits no arguments."""
    if not isinstance(new, dict) or not isinstance(old := _as_mapping(old, key), dict):
        return None
    kinds = ("_target_", "_from_", *(("name",) if _is_part(key) and "_target_" not in old else ()))
    if any(kind in new and new[kind] != old.get(kind) for kind in kinds):
        return None
    return old | {name: _inherited(old[name], new[name], (*key, name)) for name in old.keys() & new.keys()}


def _is_part(key: Key) -> bool:
    return bool(key) and _PART_DEPTHS.get(key[0]) == len(key)


def _as_mapping(value: Any, key: Key) -> Any:
    """A bare name or dotted path as the mapping that it is short for, so that options can be added to it."""
    if isinstance(value, str) and "${" not in value and (_is_part(key) or key == ("trainer",)):
        return {"_target_" if "." in value and not value.startswith("torch_optimizer.") else "name": value}
    return value


@dataclass
class _YamlReader:
    """omegaconf's loader keeps neither the lines nor the text as written, and before 2.4 has no limit on aliases."""

    text: str
    source: str
    has_lines: bool = True
    places: dict[Key, str] = field(default_factory=dict)
    unquoted: dict[Key, str | None] = field(default_factory=dict)
    _count: int = 0

    def read(self, key: Key = ()) -> Any:
        """The text as plain values. `key` is where they will stand in the recipe."""
        try:
            depth = 0
            for event in yaml.parse(self.text, _Parser):  # Parsing does not recurse, and composing does.
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_DEPTH:
                    self._refuse(event, TOO_DEEP)
                if (tag := getattr(event, "tag", None)) not in _TAGS:
                    self._refuse(event, f"A recipe takes no tag such as {shown(tag)}. Build an object with _target_.")
            documents = [node for node in yaml.compose_all(self.text, _Parser) if node.value != ""]
        except yaml.YAMLError as error:
            line, problem = self._explain(error)
            raise RecipeError(f"{self._place(line)}: {problem}") from None
        if len(documents) > 1:
            self._refuse(documents[1], "A second document starts here. Remove the --- above it, or use extends.")
        return self._value(documents[0], key, documents[0]) if documents else None

    def _place(self, line: int) -> str:
        return f"{self.source}, line {line + 1}" if self.has_lines else self.source

    def _refuse(self, at: Any, problem: str) -> NoReturn:
        raise RecipeError(f"{self._place(at.start_mark.line)}: {problem}")

    def _explain(self, error: Any) -> tuple[int, str]:
        """The line of a syntax error, from 0, and its likely cause."""
        if isinstance(error, yaml.reader.ReaderError):
            line = self.text.partition(chr(error.character))[0].count("\n")
            return line, f"It has the control character {error.character:#x}. Remove it."
        lines = self.text.split("\n")
        marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
        if "nesting" in str(error.problem):  # The parser looks ahead along a line, and has a limit of its own.
            return marks[0], TOO_DEEP
        for line in (*marks, max(0, marks[0] - 1)):
            for pattern, hint in _HINTS.items():
                if re.search(pattern, re.split(r"(?:^| )#", lines[line][:1000])[0]):
                    return line, hint
        start = f" from line {marks[-1] + 1} on" if self.has_lines and marks[-1] != marks[0] else ""
        remedy = f"Check the indentation, quotes and brackets{start}, and quote a value that has `: ` in it."
        return marks[0], f"This is not YAML ({error.problem}). {remedy}"

    def _value(self, node: Any, key: Key, at: Any) -> Any:
        self._count_value(at, len(key))
        self.places[key], self.unquoted[key] = self._place(at.start_mark.line), None
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*key, index), item) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, len(key))
            return {name: self._value(value, (*key, name), label) for name, (label, value) in entries.items()}
        if node.style:
            return node.value
        if re.fullmatch("[\u201c\u2018\u201e].*[\u201d\u2019\u201c]", node.value):
            self._refuse(at, f'{shown(node.value)} has typographic quotes. Type plain ones: ".')
        if re.match(r"\w+:[\u00a0\u3000]", node.value):
            self._refuse(node, _SPECIAL_SPACE)
        self.unquoted[key] = node.value
        return scalar(node.value)

    def _count_value(self, at: Any, depth: int) -> None:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            self._refuse(at, TOO_DEEP if depth > MAX_DEPTH else TOO_MANY)

    def _entries(self, node: Any, depth: int) -> dict[str | int, tuple[Any, Any]]:
        """The nodes of each key and value of a mapping, with those that `<<` brings in."""
        own: dict[str | int, tuple[Any, Any]] = {}
        for label, value in node.value:
            if not isinstance(label, yaml.ScalarNode):
                self._refuse(label, "A key must be a word. Put quotes around a value that starts with { or [.")
            if label.value.startswith(("\u00a0", "\u200b", "\u3000")):
                self._refuse(label, _SPECIAL_SPACE)
            name = int(label.value) if not label.style and INTEGER.fullmatch(label.value) else label.value
            if name in own:
                first = f", first on line {own[name][0].start_mark.line + 1}" if self.has_lines else ""
                self._refuse(label, f"Duplicate key {shown(name)}: it is set twice{first}. Keep one.")
            own[name] = label, value
        label, merged = own.pop("<<", (None, None))
        for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged] if merged else []:
            if not isinstance(other, yaml.MappingNode):
                self._refuse(label, "<< takes a mapping's alias, such as *name.")
            self._count_value(label, depth + 1)
            own = self._entries(other, depth + 1) | own
        return own
