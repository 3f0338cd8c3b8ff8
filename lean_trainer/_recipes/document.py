"""One YAML document as plain values, with the line that each came from.

omegaconf's own loader keeps neither the lines nor the words as written, has no limit on nesting, and reads 010 as 8.
"""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from lean_trainer._recipes.errors import Key, RecipeError, shown

MOST_BYTES, MOST_VALUES, DEEPEST = 100_000, 5_000, 20
TOO_MANY = f"The recipe is past the limit of {MOST_VALUES:,} values, each alias and reference counted in full."
TOO_DEEP = f"The recipe is nested past the limit of {DEEPEST} levels."
SIMPLIFY = "Move that part into a Python function, and name it in _target_."
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,40}")
_REAL = re.compile(r"[-+]?([0-9](_?[0-9]){0,400}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_YAML = "tag:yaml.org,2002:"
_TAGS = {_YAML + name for name in ("str", "int", "float", "bool", "null", "seq", "map")} | {None, "!"}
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


@dataclass(frozen=True)
class Place:
    source: str
    line: int | None = None
    #: The text of a value that had no quotes, since only its use tells whether `no` or `1.10` is meant as a word.
    written: str | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


def scalar(text: str) -> Any:
    """The value of a text without quotes."""
    word = text.lower()
    if word in ("", "~", "null"):
        return None
    if word in TRUTHS:
        return TRUTHS[word]
    if _INTEGER.fullmatch(text):
        return int(text)
    if word.lstrip("+-") == ".inf" or word == ".nan":
        return float("-" * word.startswith("-") + word[-3:])
    return float(text) if _REAL.fullmatch(text) else text


class Document:
    """`key` is where the document will stand in the recipe. Only a file is `numbered`."""

    def __init__(self, text: str, source: str, key: Key = (), *, numbered: bool = True) -> None:
        self.places: dict[Key, Place] = {}
        self._source, self._numbered, self._lines, self._count = source, numbered, text.split("\n"), 0
        try:
            self._check_events(text)
            nodes = [node for node in yaml.compose_all(text, _Parser) if node.value != ""]
        except yaml.YAMLError as error:
            self._explain(error, text)
        if len(nodes) > 1:
            self._refuse(nodes[1], "A second document starts here. Remove the --- above it, or use extends.")
        self.value = self._read(nodes[0], key, nodes[0]) if nodes else None

    def _place(self, index: int, written: str | None = None) -> Place:
        return Place(self._source, index + 1 if self._numbered else None, written)

    def _refuse(self, at: Any, problem: str) -> NoReturn:
        raise RecipeError(f"{self._place(at.start_mark.line)}: {problem}")

    def _check_events(self, text: str) -> None:
        """The parser does not recurse, and what follows it does."""
        depth = 0
        for event in yaml.parse(text, _Parser):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST:
                self._refuse(event, f"{TOO_DEEP} {SIMPLIFY}")
            if (tag := getattr(event, "tag", None)) not in _TAGS:
                self._refuse(event, f"A recipe takes no tag such as {shown(tag)}. Build an object with _target_.")

    def _explain(self, error: Any, text: str) -> NoReturn:
        if isinstance(error, yaml.reader.ReaderError):
            index = text.count("\n", 0, max(0, text.find(chr(error.character))))
            raise RecipeError(f"{self._place(index)}: It has the control character {error.character:#x}. Remove it.")
        marks = [min(mark.line, len(self._lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
        if "nesting" in str(error.problem):  # The parser looks ahead along a line, and has a limit of its own.
            raise RecipeError(f"{self._place(marks[0])}: {TOO_DEEP} {SIMPLIFY}")
        for index in (*marks, max(0, marks[0] - 1)):
            for pattern, hint in _HINTS.items():
                if re.search(pattern, re.split(r"(?:^| )#", self._lines[index][:1000])[0]):
                    raise RecipeError(f"{self._place(index)}: {hint}")
        begun = f" from line {marks[-1] + 1} on" if self._numbered and marks[-1] != marks[0] else ""
        raise RecipeError(
            f"{self._place(marks[0])}: This is not YAML ({error.problem}). Check the indentation, quotes and "
            f"brackets{begun}, and put quotes around a value that has `: ` in it."
        )

    def _read(self, node: Any, key: Key, at: Any) -> Any:
        self._spend(at, len(key))
        self.places[key] = self._place(at.start_mark.line)
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*key, index), item) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, len(key))
            return {name: self._read(value, (*key, name), label) for name, (label, value) in entries.items()}
        if node.style:
            return node.value
        if re.fullmatch("[\u201c\u2018\u201e].*[\u201d\u2019\u201c]", node.value):
            self._refuse(at, f'{shown(node.value)} has typographic quotes. Type plain ones: ".')
        if re.match(r"\w+:[\u00a0\u3000]", node.value):
            self._refuse(node, _SPECIAL_SPACE)
        self.places[key] = self._place(at.start_mark.line, node.value)
        return scalar(node.value)

    def _spend(self, at: Any, depth: int) -> None:
        self._count += 1
        if self._count > MOST_VALUES or depth > DEEPEST:
            self._refuse(at, f"{TOO_DEEP if depth > DEEPEST else TOO_MANY} {SIMPLIFY}")

    def _entries(self, node: Any, depth: int) -> dict[str | int, tuple[Any, Any]]:
        """A mapping's own, over those that `<<` brings in."""
        own: dict[str | int, tuple[Any, Any]] = {}
        for label, value in node.value:
            if not isinstance(label, yaml.ScalarNode):
                self._refuse(label, "A key must be a word. Put quotes around a value that starts with { or [.")
            if label.value != label.value.lstrip("\u00a0\u200b\u3000"):
                self._refuse(label, _SPECIAL_SPACE)
            name = int(label.value) if not label.style and _INTEGER.fullmatch(label.value) else label.value
            if name in own:
                first = f", first on line {own[name][0].start_mark.line + 1}" * self._numbered
                self._refuse(label, f"Duplicate key {shown(name)}: it is set twice{first}. Keep one.")
            own[name] = label, value
        label, merged = own.pop("<<", (None, None))
        for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged] if merged else []:
            if not isinstance(other, yaml.MappingNode):
                self._refuse(label, "<< takes a mapping's alias, such as *name.")
            self._spend(label, depth + 1)
            own = self._entries(other, depth + 1) | own
        return own
