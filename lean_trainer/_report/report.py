"""What the memory report says. The text and the page are two renderings of this one document."""

import itertools
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from lean_trainer._core import checks
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._report import charts, style
from lean_trainer._report.data import Account, Block, Part, Rank, Section, StrategyNote, evenly_spaced
from lean_trainer._report.markup import Content, as_html, as_text, tag

#: A rank that takes this multiple of the others' median is flagged.
_LOPSIDED = 1.25
_MOST_BLOCK_ROWS, _MOST_POINT_ROWS = 12, 8
#: Fewer blocks are read more easily from their table.
_WORTH_A_CHART = 6
#: The absence of these is worth a row too.
_ALWAYS_LISTED = {Part.WEIGHTS, Part.STATE, Part.GRADIENTS, Part.ACTIVATIONS, Part.TEMPORARIES}
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    f"<style>{style.BODY_CSS}</style><title>Memory report</title>"
)


@dataclass(eq=False)
class MemoryReport:
    """Where the bytes are, what each strategy saves, and what another budget would buy.

    It prints as a table and shows as a page in a notebook.
    """

    _peak: int
    _ranks: tuple[Rank, ...]
    _sections: tuple[Section, ...]
    #: Whether the ranks were measured over a whole fit, and not in a trial step.
    _trained: bool

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file, no network and no script."""
        target = checks.as_path("The report's path", path)
        if target.is_dir():
            raise ValueError(f"{target} is a folder. Name the file to write, such as {target / 'memory.html'}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        page = f'<!DOCTYPE html>\n<html lang="en"><head>{_HEAD}</head><body>{self._repr_html_()}</body></html>\n'
        target.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(tag("div", self._document()))

    def _repr_html_(self) -> str:
        # A notebook would otherwise read what stands between two dollar signs in a name as a formula.
        classes = f"{style.ROOT} tex2jax_ignore mathjax_ignore"
        css = tag("style", style.CSS.splitlines())
        return as_html(tag("div", css, tag("header", "Memory report"), self._document(), class_=classes))

    def _document(self) -> Iterator[Content]:
        yield tag("h1", self._headline())
        if self._ranks:
            title = "Peak of the whole fit, with planning and validation" if self._trained else "Peak of a trial step"
            yield _heading(title, "measured"), _rank_table(self._ranks)
        yield (tag("p", alert, class_="lt-alert") for alert in _alerts(self._ranks))
        if not self._sections:
            yield tag("p", "No step was made, so there is no plan to take apart.", class_="lt-alert")
        yield map(_section, self._sections)

    def _headline(self) -> str:
        peak = f"{'Measured' if self._trained else 'Predicted'} peak {format_bytes(self._peak)}"
        own, several = next((s.account.trial for s in self._sections if s.account), None), len(self._ranks) > 1
        if not self._ranks or (own is None and several):
            return peak + " on this rank" * several
        own = own or self._ranks[0]
        return f"{peak} of a budget of {format_bytes(own.budget)} on {own.device}" + f", rank {own.rank}" * several


def _rank_table(ranks: Sequence[Rank]) -> Iterator[Content]:
    keys, whole, rows = ("tensors", "cache", "context"), max(max(r.budget, r.usage.peak) for r in ranks), []
    for rank in ranks:
        shares = {key: getattr(rank.usage, key) for key in keys}
        sizes = map(format_bytes, (*shares.values(), rank.usage.peak, rank.budget))
        rows.append(_row(str(rank.rank), rank.device, *sizes, _bar(shares, whole), kind="lt-bad" * bool(rank.strays)))
    header = ["rank", "device", *map(charts.key, keys), "total", "budget", "share of the budget"]
    yield _table(header, ["lt-number", "lt-word lt-device", *["lt-number"] * 5, "lt-share"], rows)
    legend = "Cache is what the allocator held beyond the tensors, and context what CUDA itself takes. "
    if not any(rank.usage.context or rank.usage.cache for rank in ranks):
        yield tag("p", "On the CPU the budget counts live tensors, so there is no cache and no context.")
    elif any(rank.usage.assumed for rank in ranks):
        yield tag("p", legend, "The driver does not show this process, so its context is an estimate.")
    else:
        yield tag("p", legend, "The total is what nvidia-smi shows.")


def _alerts(ranks: Sequence[Rank]) -> Iterator[str]:
    for rank in ranks:
        yield from rank.strays
        others = [other.usage.peak for other in ranks if other is not rank and other.usage.peak]
        if others and rank.usage.peak > _LOPSIDED * (usual := statistics.median(others)):
            yield f"Rank {rank.rank} takes {format_bytes(rank.usage.peak - usual)} more than the other ranks' median."


def _section(section: Section) -> Iterator[Content]:
    account, phase = section.account, f" for {section.phase}" * (section.phase is not None)
    taken = ", ".join(note.name for note in section.strategies if note.taken)
    yield tag("h2", f"The plan{phase}, at {section.fidelity} fidelity: {taken or 'the plain step'}")
    if account is None:
        yield _note("This process has no profile of the plan: it had no rows, or has not run the plan yet.")
        yield _strategies(section.strategies)
        return
    yield map(_note, account.notes)
    if on_host := [f"{format_bytes(size)} of {part}" for part, size in account.breakdown.on_host.items()]:
        yield _note(f"On the host: {', '.join(on_host)}.")
    yield tag("section", _heading("Memory over a step"), charts.over_a_step(account.breakdown.timeline, account.trial))
    yield _peak_table(account), _blocks(account.breakdown.blocks), _strategies(section.strategies), _curve(account)


def _peak_table(account: Account) -> Iterator[Content]:
    """A total is the sum of the rows above it, back to and with the last total."""
    usage, parts = account.trial.usage, account.breakdown.parts
    whole = max(usage.peak, *parts.values())

    def row(label: str, size: int, source: str, fill: str = "", kind: str = "") -> Element:
        shown = fill and charts.key(fill, label)
        return _row(shown or label, format_bytes(size), source, fill and _bar({fill: size}, whole), kind=kind)

    rows = [row(part, parts.get(part, 0), "predicted", part) for part in Part if part in {*parts, *_ALWAYS_LISTED}]
    rows.append(row("error of the prediction", account.unexplained, "difference"))
    rows.append(row("tensors in a trial step", usage.tensors, "measured", kind="lt-total"))
    if usage.cache or usage.context:
        rows.append(row("allocator's cache", usage.cache, "measured", "cache"))
        rows.append(row("CUDA context", usage.context, "estimated" if usage.assumed else "measured", "context"))
        rows.append(row("on the GPU", usage.peak, "measured", kind="lt-total"))
    yield tag("h3", f"At a step's peak, in {account.breakdown.moment}")
    yield _table([], ["", "lt-number", "lt-word lt-soft", "lt-share"], rows)


def _blocks(blocks: Sequence[Block]) -> Iterator[Content]:
    if not blocks:
        return
    runs, rest = similar_runs(blocks)
    rows = [*map(_run_row, runs), *[_sum_row(f"{len(rest)} other blocks", rest)] * bool(rest)]
    rows += [_sum_row("all blocks", blocks, kind="lt-total")] * (len(rows) > 1)
    header, kinds = ["block", "at the peak", "saves", ""], ["", "lt-number", "lt-number", "lt-soft"]
    yield _heading("Activations by block")
    if len(blocks) >= _WORTH_A_CHART:
        yield tag("section", charts.by_block(blocks))
    yield _table(header, kinds, rows)
    yield tag("p", "What each block holds at the peak, and what it saves for the backward pass if nothing is dropped.")
    if len(runs) < len(blocks):
        yield tag("details", tag("summary", "Every block"), _table(header, kinds, (_run_row([b]) for b in blocks)))


def similar_runs(blocks: Sequence[Block]) -> tuple[list[tuple[Block, ...]], list[Block]]:
    """Runs of neighbours that are alike, as many as a table has room for, and the blocks that remain."""
    alike = itertools.groupby(blocks, lambda b: (re.sub(r"\d+", "", b.name), b.class_name, b.saved_bytes, b.recomputed))
    runs = [tuple(run) for _, run in alike]
    smallest = sorted(runs, key=_sums)[: 1 - _MOST_BLOCK_ROWS] if len(runs) > _MOST_BLOCK_ROWS else []
    return [run for run in runs if run not in smallest], [block for run in smallest for block in run]


def _sums(blocks: Sequence[Block]) -> tuple[int, int]:
    return sum(block.peak_bytes for block in blocks), sum(block.saved_bytes for block in blocks)


def _sum_row(label: Content, blocks: Sequence[Block], remark: str = "", kind: str = "") -> Element:
    return _row(label, *map(format_bytes, _sums(blocks)), remark, kind=kind)


def _run_row(run: Sequence[Block]) -> Element:
    first, several = run[0], len(run) > 1
    label: Content = [_name(first.name), " to ", _name(run[-1].name)] if several else _name(first.name)
    remarks = f"{len(run)} x " * several + first.class_name, "recomputed" * first.recomputed
    return _sum_row(label, run, ", ".join(filter(None, remarks)))


def _strategies(notes: Sequence[StrategyNote]) -> Iterator[Content]:
    if not notes:
        return
    header, kinds = ["", "strategy", "peak", "time", "why"], ["lt-word", "", "lt-number", "lt-number", ""]
    yield _heading("Strategies"), _table(header, kinds, map(_strategy_row, notes), "lt-strategies")
    legend = "Those with a + are in the plan. Peak and time are for this plan with the strategy, against this plan "
    yield tag("p", legend, "without it. They are blank where no profile shows that.")


def _strategy_row(note: StrategyNote) -> Element:
    peak: Content = ""
    time = ""
    if note.bytes is not None and note.time is not None:
        tone = "lt-good" if note.bytes < 0 else "lt-bad" if note.bytes else ""
        peak = tag("span", "+" * (note.bytes > 0), format_bytes(note.bytes), class_=tone)
        percent = round(100 * (note.time - 1))
        time = f"{note.time:.1f}x" if note.time >= 2 else f"{percent:+d}%" if percent else "0%"
    why = tag("b", note.why), tag("span", note.reason and f": {note.reason}", class_="lt-soft")
    return _row("+" * note.taken, _name(note.name), peak, time, why, kind="lt-taken" * note.taken)


def _curve(account: Account) -> Iterator[Content]:
    points, header, kinds = account.curve, ["budget", "speed", "strategies"], ["lt-number", "lt-number", ""]
    rows = [_row(*charts.describe(point), kind="lt-own" * point.chosen) for point in points]
    spaced = evenly_spaced(points, _MOST_POINT_ROWS)
    shown = [row for row, point in zip(rows, points, strict=True) if point in spaced or point.chosen]
    yield _heading("Speed against budget"), tag("section", charts.speed_against_budget(points, account.trial.budget))
    yield _table(header, kinds, shown)
    yield tag("p", "Speed is a multiple of this plan's. The other plans have had neither their checks nor a trial.")
    if len(shown) < len(rows):
        yield tag("details", tag("summary", "The plan at each point"), _table(header, kinds, rows))


def _heading(title: str, source: str = "predicted") -> Element:
    return tag("h3", title, tag("span", source, class_=f"lt-badge lt-{source}"))


def _note(text: str) -> Element:
    return tag("p", text, class_="lt-note")


def _name(name: str) -> Element:
    return tag("span", name, class_="lt-name")


def _row(*cells: Content, kind: str = "") -> Element:
    return tag("tr", (tag("td", cell) for cell in cells), class_=kind)


def _table(header: Sequence[Content], kinds: Sequence[str], rows: Iterable[Element], kind: str = "") -> Element:
    """`kinds` are the CSS classes of the columns."""
    head = [tag("thead", tag("tr", (tag("th", title) for title in header)))] if header else []
    table = tag("table", head, tag("tbody", rows), class_=kind)
    for row in table.iter("tr"):
        for cell, column in zip(row, kinds, strict=True):
            cell.set("class", column)
    return tag("div", table, class_="lt-scroll")


def _bar(shares: dict[str, int], whole: int) -> Element:
    widths = {style.fill(name): 100 * size / whole for name, size in shares.items() if size > 0}
    spans = (tag("span", class_=fill, style=f"width:{width:.2f}%") for fill, width in widths.items())
    return tag("div", spans, class_="lt-bar", role="meter", aria_valuenow=f"{sum(widths.values()):.2f}")
