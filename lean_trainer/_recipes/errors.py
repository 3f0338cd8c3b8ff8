"""The errors of recipes and data files, and the wording that they share."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

#: The way to a value in a recipe.
Key = tuple[str | int, ...]
_MOST_CHOICES, _LONGEST_VALUE = 30, 60
_EXTRAS = {"transformers": "text", "PIL": "images"}
_PACKAGES = {"PIL": "pillow"}


class RecipeError(Exception):
    """Its text is all that the user needs: the place, the cause and the remedy."""

    def __init__(self, message: str, variables: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        #: The environment variables whose values its traceback must not show.
        self.variables = variables or {}


class BadArgument(ValueError):
    """A builder cannot use an argument, or the file that it names. A recipe adds the argument's own place."""

    def __init__(self, message: str, argument: str = "") -> None:
        super().__init__(message)
        self.argument = argument


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def closest(name: object, known: Iterable[object]) -> str | None:
    choices = {str(each).lower(): str(each) for each in known}
    close = difflib.get_close_matches(str(name).lower()[:100], choices, n=1)
    return choices[close[0]] if close else None


def suggestion(name: object, known: Iterable[object]) -> str:
    """The likely one, or else all of them."""
    choices = [str(each)[:_LONGEST_VALUE] for each in known]
    begun = [choice for choice in choices if choice.startswith(f"{name}_")]
    if close := closest(name, choices) or next(iter(begun), None):
        return f"Did you mean {close!r}?"
    more = ", ..." if len(choices) > _MOST_CHOICES else "."
    return f"Choose from: {', '.join(choices[:_MOST_CHOICES])}{more}" if choices else "There is none to choose from."


def install_hint(module: str, extra: str | None = None) -> str:
    extra, package = extra or _EXTRAS.get(module), _PACKAGES.get(module, module)
    if extra is None:
        return "Check its name, and install the package that has it."
    return f'Run `pip install ".[{extra}]"` in lean_trainer\'s source folder, or `pip install {package}`.'


def missing(path: Path, what: str) -> str:
    try:
        close = closest(path.name, os.listdir(path.parent))
    except (OSError, ValueError):
        close = None
    hint = f"Did you mean {str(path.parent / close)!r}?" if close else "Check the path."
    start = "" if path.is_absolute() else f" in {Path.cwd()}"
    return f"There is no {what} {str(path)!r}{start}. {hint}"
