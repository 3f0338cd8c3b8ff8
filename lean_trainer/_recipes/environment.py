"""Keeps the values of environment variables out of saved recipes and messages."""

import os
import re
from collections.abc import Mapping

from lean_trainer._encoding import secrets as _secrets

#: A shorter value, such as "1" or "cuda", is likely to be in any text by chance.
_SHORTEST = 6


def named_in(text: str) -> dict[str, str]:
    return {word: os.environ[word] for word in re.findall(r"[\w.-]+", text) if word in os.environ}


def pasted_into(key: str, text: str) -> dict[str, str]:
    """The secrets that a shell has put into the override `key=text`, by their variables' names."""

    def is_pasted(name: str, value: str) -> bool:
        is_secret = _secrets.is_secret(name, value)
        return value in text if is_secret else value == text and bool(_secrets.NAME.search(key))

    return {
        name: value
        for name, value in sorted(os.environ.items(), key=lambda pair: (not _secrets.NAME.search(pair[0]), pair[0]))
        if len(value) >= _SHORTEST and is_pasted(name, value)
    }


def as_references(text: str, variables: Mapping[str, str]) -> str:
    """A text of a recipe that resolves to `text`, and has none of those values in it."""
    names = {value: name for name, value in reversed(list(variables.items()))}
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    # Backslashes count double before a reference.
    return (
        re.sub(rf"(\\*)({values})", lambda found: f"{found[1] * 2}${{oc.env:{names[found[2]]}}}", text)
        if names
        else text
    )


def concealed(text: str, variables: Mapping[str, str]) -> str:
    """With a reference in the place of each variable's value, also where a message has quoted it or cut it short."""
    forms: dict[str, str] = {}
    for name, value in variables.items():
        if len(value) >= _SHORTEST or (value and _secrets.NAME.search(name)):
            for whole in (value, repr(value)[1:-1]):
                cut = (f"{whole[:end]}..." for end in range(_SHORTEST, min(len(whole), len(text))))
                forms = {form: name for form in (whole, *cut) if form in text} | forms
    if not forms:
        return text
    choices = (
        re.escape(form) if len(form) >= _SHORTEST else rf"(?<!\w){re.escape(form)}(?!\w)"
        for form in sorted(forms, key=len, reverse=True)
    )
    return re.sub("|".join(choices), lambda found: f"${{oc.env:{forms[found[0]]}}}", text)
