"""The report as HTML: a fragment for a notebook, or a whole page."""

from collections.abc import Iterable, Iterator, Sequence

from lean_trainer._report import charts, style, wording
from lean_trainer._report.figures import Account, Block, Figures, Part, Point, Rank, Section, Verdict
from lean_trainer._report.markup import Content, Markup, joined, tag
from lean_trainer._report.wording import MEASURED, PREDICTED, size

#: Fewer blocks are read more easily from their table.
_WORTH_A_PICTURE = 6
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    f"<style>body{{margin:0;background:{style.LIGHT}}}"
    f"@media (prefers-color-scheme:dark){{body{{background:{style.DARK}}}}}</style>"
)


def document(figures: Figures) -> str:
    head = tag("head", Markup(_HEAD), tag("title", "Memory report"))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', fragment(figures)), lang='en')}\n"


def fragment(figures: Figures) -> Markup:
    return tag(
        "div",
        tag("style", Markup(style.CSS)),
        tag("p", "Memory report"),
        tag("h1", wording.headline(figures)),
        _ranks(figures) if figures.ranks else (),
        (tag("p", alert, class_="lt-alert") for alert in wording.alerts(figures)),
        map(_section, figures.sections),
        # A notebook would otherwise read what stands between two dollar signs in a name as a formula.
        class_=f"{style.ROOT} tex2jax_ignore mathjax_ignore",
    )


def _ranks(figures: Figures) -> Iterator[Content]:
    kinds = ["lt-word", "lt-word lt-device"] + ["lt-number"] * 5 + ["lt-share"]
    whole = max(max(rank.budget, rank.usage.peak) for rank in figures.ranks)

    def row(rank: Rank) -> Markup:
        shares = {"lt-tensors": rank.usage.tensors, "lt-cache": rank.usage.cache, "lt-context": rank.usage.context}
        return _row([*wording.rank_row(rank), _bar(shares, whole)], kinds, "lt-bad" * bool(rank.strays))

    keyed = ("tensors", "cache", "context")
    columns = [[_key(f"lt-{name}"), name] if name in keyed else name for name in wording.RANK_COLUMNS]
    yield _heading(wording.ranks_title(figures), MEASURED)
    yield _table([*columns, "share of the budget"], kinds, map(row, figures.ranks))
    yield tag("p", wording.ranks_legend(figures))


def _section(section: Section) -> Iterator[Content]:
    account = section.account
    yield tag("h2", wording.plan_title(section))
    yield (tag("p", note, class_="lt-note") for note in (wording.notes(account) if account else [wording.NO_PROFILE]))
    if account:
        yield from (_timeline(account), _peak(account), _blocks(account.breakdown.blocks))
    if section.verdicts:
        yield _verdicts(section.verdicts)
    if account:
        yield _curve(account.curve, account.trial.budget)


def _timeline(account: Account) -> Iterator[Content]:
    timeline, trial = account.breakdown.timeline, account.trial
    shown = [part for part, sizes in timeline.series.items() if max(sizes) > 0]
    passes = f" It is one of the step's {timeline.passes} passes." * (timeline.passes > 1)
    context = " The budget's line is what the context leaves of it." * bool(trial.usage.context)
    yield _heading("Memory over a step", PREDICTED)
    yield charts.over_a_step(timeline, trial.budget - trial.usage.context)
    yield _legend({charts.colour(part): part.value for part in shown})
    yield tag("p", f"The tensors of a pass, operator by operator.{passes}{context}")


def _peak(account: Account) -> Iterator[Content]:
    lines, kinds = wording.peak_lines(account), ["", "lt-number", "lt-word lt-soft", "lt-share"]
    whole = max(line.bytes for line in lines)
    fills = {"allocator's cache": "lt-cache", "CUDA context": "lt-context"}

    def row(line: wording.Line) -> Markup:
        fill = charts.colour(line.part) if line.part else fills.get(line.label, "")
        cells = [[_key(fill), line.label], size(line.bytes), line.source, fill and _bar({fill: line.bytes}, whole)]
        return _row(cells, kinds, "lt-total" * line.total)

    yield tag("h3", wording.peak_title(account))
    yield _table([], kinds, map(row, lines))


def _blocks(blocks: Sequence[Block]) -> Iterator[Content]:
    if not blocks:
        return
    columns, kinds = ["block", "at the peak", "saves"], ["", "lt-number", "lt-number"]

    def row(run: wording.Run) -> Markup:
        name: Content = [_name(run[0].name), *([" to ", _name(last.name)] for last in run[1:][-1:])]
        return _row([[name, " ", tag("span", wording.remark(run), class_="lt-remark")], *wording.totals(run)], kinds)

    runs, rest = wording.runs(blocks)
    rows = [*map(row, runs), *[_row([f"{len(rest)} other blocks", *wording.totals(rest)], kinds)] * bool(rest)]
    yield _heading("Activations by block", PREDICTED)
    if len(blocks) >= _WORTH_A_PICTURE:
        keys = {charts.colour(Part.ACTIVATIONS): "held at the peak", "lt-saved": "saved, and not held at the peak"}
        yield [charts.by_block(blocks), _legend(keys)]
    total = _row(["all blocks", *wording.totals(blocks)], kinds, "lt-total")
    yield _table(columns, kinds, rows + [total] * (len(rows) > 1))
    yield tag("p", wording.BLOCKS)
    if len(runs) < len(blocks):
        yield tag("details", tag("summary", "Every block"), _table(columns, kinds, (row((b,)) for b in blocks)))


def _verdicts(verdicts: Sequence[Verdict]) -> Iterator[Content]:
    kinds = ["", "lt-number", "lt-number", ""]

    def row(verdict: Verdict) -> Markup:
        peak, time = wording.effect(verdict)
        tone = "lt-good" if peak.startswith("-") else "lt-bad" if peak.startswith("+") else ""
        why = [tag("b", verdict.why.value), tag("span", f": {verdict.reason}" * bool(verdict.reason), class_="lt-soft")]
        return _row([_name(verdict.name), tag("span", peak, class_=tone), time, why], kinds, "lt-taken" * verdict.taken)

    yield _heading("Strategies", PREDICTED)
    yield tag("p", wording.STRATEGIES)
    for title, taken in (("in the plan", True), ("passed over", False)):
        if rows := [row(verdict) for verdict in verdicts if verdict.taken is taken]:
            yield _table([title, "peak", "time", "why"], kinds, rows, "lt-verdicts")


def _curve(points: Sequence[Point], budget: int) -> Iterator[Content]:
    kinds = ["lt-number", "lt-number", ""]
    rows = (_row(wording.point_row(point), kinds, "lt-total" * point.chosen) for point in points)
    yield _heading("Speed against budget", PREDICTED)
    yield charts.speed_against_budget(points, budget)
    yield tag("p", wording.CURVE)
    yield tag("details", tag("summary", "The plan at each point"), _table(wording.POINT_COLUMNS, kinds, rows))


def _heading(title: str, source: str) -> Markup:
    return tag("h3", title, tag("span", source, class_=f"lt-badge lt-{source}"))


def _table(columns: Sequence[Content], kinds: Sequence[str], rows: Iterable[Markup], kind: str = "") -> Markup:
    cells = [tag("th", column, class_=each) for column, each in zip(columns, kinds, strict=False)]
    head = [tag("thead", tag("tr", cells))] * bool(cells)
    return tag("div", tag("table", head, tag("tbody", rows), class_=kind), class_="lt-scroll")


def _row(cells: Sequence[Content], kinds: Sequence[str], kind: str = "") -> Markup:
    return tag("tr", (tag("td", cell, class_=each) for cell, each in zip(cells, kinds, strict=True)), class_=kind)


def _bar(shares: dict[str, int], whole: int) -> Markup:
    widths = {fill: 100 * amount / whole for fill, amount in shares.items() if amount > 0}
    return tag("div", (tag("span", class_=f, style=f"width:{w:.2f}%") for f, w in widths.items()), class_="lt-bar")


def _legend(names: dict[str, str]) -> Markup:
    return tag("p", (tag("span", _key(fill), name) for fill, name in names.items()), class_="lt-legend")


def _key(fill: str) -> Markup:
    return tag("span", class_=f"lt-key {fill}") if fill else joined("")


def _name(name: str) -> Markup:
    return tag("span", name, class_="lt-name")
