"""The report as its user meets it."""

import os
from dataclasses import asdict
from typing import Any

from lean_trainer import _checks
from lean_trainer._memory.meter import Reading
from lean_trainer._report import page, text
from lean_trainer._report.figures import Figures, Rank, Section

#: That of `to_dict`. Keys may be added without a new one.
VERSION = 1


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

    def to_dict(self) -> dict[str, Any]:
        """The figures, in bytes, as what `json.dumps` takes."""
        figures = self._figures
        return {
            "version": VERSION,
            "peak_bytes": figures.peak,
            "ranks": [_rank(rank) for rank in figures.ranks],
            "plans": [_plan(section) for section in figures.sections],
        }

    def __str__(self) -> str:
        return text.render(self._figures)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return page.fragment(self._figures)


def _usage(usage: Reading) -> dict[str, int]:
    return {"tensors": usage.tensors, "cache": usage.cache, "context": usage.context, "total": usage.peak}


def _rank(rank: Rank) -> dict[str, Any]:
    place = {"rank": rank.rank, "device": rank.device, "budget": rank.budget}
    return place | _usage(rank.usage) | {"context_assumed": rank.usage.assumed, "strays": list(rank.strays)}


def _plan(section: Section) -> dict[str, Any]:
    known: dict[str, Any] = {"phase": section.phase, "fidelity": section.fidelity}
    known["strategies"] = [asdict(verdict) | {"why": verdict.why.value} for verdict in section.verdicts]
    if (account := section.account) is None:
        return known | {"trial": None, "predicted": None, "notes": []}
    breakdown = account.breakdown
    predicted = {
        "moment": breakdown.moment,
        "parts": {part.value: size for part, size in breakdown.parts.items()},
        "unexplained": account.unexplained,
        "blocks": [asdict(block) for block in breakdown.blocks],
        "copies": [asdict(copies) for copies in breakdown.copies],
        "on_host": {part.value: size for part, size in breakdown.on_host.items()},
        "timeline": {part.value: list(sizes) for part, sizes in breakdown.timeline.series.items()},
        "curve": [asdict(point) for point in account.curve],
    }
    return known | {"trial": _usage(account.trial.usage), "predicted": predicted, "notes": list(account.notes)}
