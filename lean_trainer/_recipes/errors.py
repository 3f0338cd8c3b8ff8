"""The errors of recipes and data files, and the wording that they share."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lean_trainer._core.encoding import secrets

#: A shorter value of an environment variable, such as "1" or "cuda", is likely to be in any text by chance.
SHORTEST_SECRET = 6
_MOST_CHOICES, _LONGEST_VALUE = 30, 60
_EXTRAS = {"transformers": "text", "PIL": "images"}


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


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def closest(name: object, known: Iterable[object]) -> str | None:
    choices = {str(each).lower(): str(each) for each in known}
    close = difflib.get_close_matches(str(name).lower()[:100], choices, n=1)
    return choices[close[0]] if close else None


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence with the known name that was probably meant, or else with all of them."""
    choices = [str(each)[:_LONGEST_VALUE] for each in known]
    begun = [choice for choice in choices if choice.startswith(f"{name}_")]
    if close := closest(name, choices) or next(iter(begun), None):
        return f"Did you mean {close!r}?"
    more = ", ..." if len(choices) > _MOST_CHOICES else "."
    return f"Choose from: {', '.join(choices[:_MOST_CHOICES])}{more}" if choices else "There is none to choose from."


def install_hint(module: str, extra: str | None = None) -> str:
    extra, package = extra or _EXTRAS.get(module), "pillow" if module == "PIL" else module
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


def concealed(text: str, variables: Mapping[str, str]) -> str:
    """Puts `${oc.env:NAME}` in place of each variable's value, also where a message has quoted or shortened it."""
    names: dict[str, str] = {}
    for name, value in variables.items():
        if len(value) >= SHORTEST_SECRET or (value and secrets.NAME.search(name)):
            for whole in (value, repr(value)[1:-1]):
                shortened = (f"{whole[:end]}..." for end in range(SHORTEST_SECRET, min(len(whole), len(text))))
                names = {form: name for form in (whole, *shortened) if form in text} | names
    forms = sorted(names, key=len, reverse=True)
    patterns = (re.escape(f) if len(f) >= SHORTEST_SECRET else rf"(?<!\w){re.escape(f)}(?!\w)" for f in forms)
    return re.sub("|".join(patterns), lambda found: f"${{oc.env:{names[found[0]]}}}", text) if names else text
