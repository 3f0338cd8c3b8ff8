"""Builds HTML and SVG so that text is escaped unless it is known to be markup."""

import html
from collections.abc import Iterable

from lean_trainer._report.wording import printable


class Markup(str):
    """What `tag` has made. Any operation on it gives a plain string again, which would be escaped."""


Content = str | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """An underscore in an attribute's name is a hyphen, or at the end nothing. An empty attribute is left out."""
    pairs = ((key.rstrip("_").replace("_", "-"), str(value)) for key, value in attributes.items() if value != "")
    opening = "".join(f' {key}="{_escaped(value)}"' for key, value in pairs)
    return Markup(f"<{name}{opening}>{joined(content)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    return Markup(_escaped(content) if isinstance(content, str) else "".join(map(joined, content)))


def _escaped(text: str) -> str:
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
