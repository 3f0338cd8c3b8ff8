"""The report is one tree of HTML elements. This builds such trees, and writes them as HTML or as ASCII text."""

import textwrap
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, tostring

Content = str | Element | Iterable["Content"]
_WIDTH, _BAR_WIDTH, _NAME_WIDTH = 100, 30, 44
_BULLETS = {"lt-note": "  * ", "lt-alert": "  ! "}


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """An underscore in an attribute's name is a hyphen, or at the end nothing. An empty attribute is left out."""
    given = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items() if value != ""}
    return _append(Element(name, given), content)


def _append(parent: Element, content: Content) -> Element:
    if isinstance(content, Element):
        parent.append(content)
    elif not isinstance(content, str):
        for item in content:
            _append(parent, item)
    elif len(parent):
        parent[-1].tail = (parent[-1].tail or "") + _printable(content)
    else:
        parent.text = (parent.text or "") + _printable(content)
    return parent


def _printable(text: str) -> str:
    """Control characters, and marks that turn the direction of writing, are spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_html(root: Element) -> str:
    return tostring(root, method="html").decode("ascii")


def as_text(root: Element) -> str:
    """The headings, paragraphs and tables at the top level. What lies in a `section` or `details` is left out."""
    lines = []
    for element in root:
        if element.tag in ("h1", "h2", "h3"):
            badges = "".join(f" ({badge.text})" for badge in element)
            lines += ["", *_wrapped(f"{element.text}{badges}", "")]
        elif element.tag == "p":
            lines += _wrapped("".join(element.itertext()), _BULLETS.get(element.get("class", ""), "  "))
        elif rows := element.findall("table/*/tr"):
            lines += _table_lines(rows)
    return "\n".join(line.rstrip() for line in lines[1:])


def _table_lines(rows: list[Element]) -> Iterator[str]:
    """Numbers are aligned to the right. The last column takes the room that remains, and wraps."""
    texts = [[_cell_text(cell) for cell in row] for row in rows]
    for row, cells in zip(rows, texts, strict=True):
        cells[0] = "= " * (row.get("class") == "lt-total") + cells[0]
    sides = [">" if cell.get("class") == "lt-number" else "<" for cell in rows[0]]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for *cells, last in texts:
        start = "".join(f"  {cell:{side}{width}}" for cell, side, width in zip(cells, sides, widths, strict=False))
        yield from _wrapped(last, f"{start}  ") or [start]


def _cell_text(cell: Element) -> str:
    if (bar := cell.find("*[@role='meter']")) is not None:
        return "#" * round(_BAR_WIDTH * float(bar.attrib["aria-valuenow"]) / 100)
    names = cell.findall("*[@class='lt-name']")
    for name in names:  # The end of a module's name tells more than its start.
        whole, room = _ascii(name.text or ""), _NAME_WIDTH // len(names)
        name.text = whole if len(whole) <= room else "..." + whole[3 - room :]
    return "".join(cell.itertext())


def _wrapped(text: str, start: str) -> list[str]:
    indent = " " * len(start)
    return textwrap.wrap(_ascii(text), _WIDTH, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False)


def _ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()
