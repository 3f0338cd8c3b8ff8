"""The report as its user meets it."""

import os

from lean_trainer import _checks
from lean_trainer._report import page, text
from lean_trainer._report.figures import Figures


class MemoryReport:
    """Where the bytes are, what each strategy saves, and what another budget would buy.

    It prints as a table and shows as a page in a notebook.
    """

    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file, no network and no script."""
        target = _checks.as_path("The report's path", path)
        if target.is_dir():
            raise ValueError(f"{target} is a folder. Name the file to write, such as {target / 'memory.html'}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page.document(self._figures), encoding="utf-8")

    def __str__(self) -> str:
        return text.render(self._figures)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return page.fragment(self._figures)
