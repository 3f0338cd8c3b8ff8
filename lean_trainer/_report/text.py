"""The report as a table, in ASCII, so that any terminal and any log can take it."""

import textwrap
from collections.abc import Iterator, Sequence

from lean_trainer._report import wording
from lean_trainer._report.figures import Account, Block, Figures, Point, Section, Verdict
from lean_trainer._report.wording import size

_WIDTH, _BAR = 100, 30
_LONGEST_NAME, _LONGEST_STRATEGY = 44, 22
_MOST_POINTS = 8


def render(figures: Figures) -> str:
    paragraphs = [[*_wrapped(wording.headline(figures), "")]]
    if figures.ranks:
        rows = [wording.RANK_COLUMNS, *map(wording.rank_row, figures.ranks)]
        title = f"{wording.ranks_title(figures)} (measured)"
        paragraphs.append([title, *_table(rows, "><>>>>>"), *_wrapped(wording.ranks_legend(figures))])
    paragraphs[-1] += [line for alert in wording.alerts(figures) for line in _wrapped(alert, "  ! ")]
    for section in figures.sections:
        paragraphs += _section(section)
    return "\n\n".join("\n".join(line.rstrip() for line in lines) for lines in paragraphs if lines)


def _section(section: Section) -> Iterator[list[str]]:
    account = section.account
    remarks = wording.notes(account) if account else [wording.NO_PROFILE]
    yield [*_wrapped(wording.plan_title(section), ""), *(line for r in remarks for line in _wrapped(r, "  * "))]
    if account:
        yield [wording.peak_title(account), *_peak(account)]
    if account and account.breakdown.blocks:
        yield ["Activations by block (predicted)", *_blocks(account.breakdown.blocks)]
    if section.verdicts:
        legend = "Those with a + are in the plan. " + wording.STRATEGIES
        yield ["Strategies (predicted)", *_verdicts(section.verdicts), *_wrapped(legend)]
    if account:
        yield ["Speed against budget (predicted)", *_curve(account.curve), *_wrapped(wording.CURVE)]


def _peak(account: Account) -> Iterator[str]:
    lines = wording.peak_lines(account)
    whole = max(1, *(line.bytes for line in lines))
    rows = [
        (
            "= " * line.total + line.label,
            size(line.bytes),
            line.source,
            "#" * round(_BAR * line.bytes / whole) * (not line.total),
        )
        for line in lines
    ]
    return _table(rows, "<><<")


def _blocks(blocks: Sequence[Block]) -> Iterator[str]:
    runs, rest = wording.runs(blocks)
    rows = [("block", "at the peak", "saves", "")]
    for run in runs:
        ends = [run[0], *run[1:][-1:]]
        name = " to ".join(_cut(block.name, _LONGEST_NAME // len(ends)) for block in ends)
        peak, saved = wording.totals(run)
        rows.append((name, peak, saved, wording.remark(run)))
    peak, saved = wording.totals(rest)
    return _table(rows + [(f"{len(rest)} other blocks", peak, saved, "")] * bool(rest), "<>><")


def _verdicts(verdicts: Sequence[Verdict]) -> Iterator[str]:
    rows = [("  strategy", "peak", "time", "why")]
    for verdict in verdicts:
        name = f"{'+' if verdict.taken else ' '} {_cut(verdict.name, _LONGEST_STRATEGY)}"
        rows.append((name, *wording.effect(verdict), ": ".join(filter(None, (verdict.why.value, verdict.reason)))))
    return _table(rows, "<>><")


def _curve(points: Sequence[Point]) -> Iterator[str]:
    places = {round(step * (len(points) - 1) / (_MOST_POINTS - 1)) for step in range(_MOST_POINTS)}
    rows = [wording.point_row(point) for at, point in enumerate(points) if at in places or point.chosen]
    return _table([wording.POINT_COLUMNS, *rows], ">><")


def _table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    """A last column that is aligned to the left takes the room that remains, and wraps."""
    fixed = alignments.removesuffix("<")
    widths = [max(len(row[column]) for row in rows) for column in range(len(fixed))]
    for row in rows:
        start = "".join(f"  {cell:{side}{width}}" for cell, side, width in zip(row, fixed, widths, strict=False))
        yield from _wrapped(row[-1], f"{start}  ") if fixed != alignments and row[-1] else [start]


def _wrapped(sentence: str, start: str = "  ") -> list[str]:
    indents = {"initial_indent": start, "subsequent_indent": " " * len(start)}
    return textwrap.TextWrapper(_WIDTH, **indents, break_on_hyphens=False).wrap(_plain(sentence))  # type: ignore[arg-type]


def _plain(name: str) -> str:
    return wording.printable(name).encode("ascii", "backslashreplace").decode()


def _cut(name: str, length: int) -> str:
    """The end of a module's name tells more than its start."""
    plain = _plain(name)
    return plain if len(plain) <= length else "..." + plain[3 - length :]
