"""The sentences and rows that the table and the page share."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lean_trainer._memory.sizes import format_bytes
from lean_trainer._report.figures import Account, Block, Figures, Part, Point, Rank, Section, Verdict

PREDICTED, MEASURED = "predicted", "measured"
NO_PROFILE = "This process has no profile of the plan: it had no rows, or has not run the plan yet."
STRATEGIES = (
    "Peak and time are for this plan with the strategy, against this plan without it. They are blank where no profile "
    "shows that."
)
CURVE = "Speed is a multiple of this plan's. The other plans have had neither their checks nor a trial."
BLOCKS = "What each block holds at the peak, and what it saves for the backward pass if nothing is dropped."
#: A rank that takes this multiple of the others' median stands out.
_LOPSIDED = 1.25
_MOST_RUNS = 12
Run = tuple[Block, ...]


class Line(NamedTuple):
    """A row of the peak's table. A total is the sum of the rows above it, back to and with the last total."""

    label: str
    bytes: int
    source: str
    part: Part | None = None
    total: bool = False


def printable(name: str) -> str:
    """Control characters, and marks that turn the direction of writing, are spelt out."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def size(amount: int) -> str:
    return "-" * (amount < 0) + format_bytes(abs(amount))


def headline(figures: Figures) -> str:
    peak = f"{'Measured' if figures.trained else 'Predicted'} peak {size(figures.peak)}"
    if not figures.ranks:
        return peak
    own = next((s.account.trial for s in figures.sections if s.account), None)
    if own is None and len(figures.ranks) > 1:
        return f"{peak} on this rank"
    own = own or figures.ranks[0]
    rank = f", rank {own.rank}" * (len(figures.ranks) > 1)
    return f"{peak} of a budget of {size(own.budget)} on {own.device}{rank}"


def ranks_title(figures: Figures) -> str:
    return "Peak of the whole fit, with planning and validation" if figures.trained else "Peak of a trial step"


def ranks_legend(figures: Figures) -> str:
    if not any(rank.usage.context or rank.usage.cache for rank in figures.ranks):
        return "On the CPU the budget counts live tensors, so there is no cache and no context."
    legend = "Cache is what the allocator held beyond the tensors, and context what CUDA itself takes. "
    if any(rank.usage.assumed for rank in figures.ranks):
        return legend + "The driver does not show this process, so its context is an estimate."
    return legend + "The total is what nvidia-smi shows."


def alerts(figures: Figures) -> Iterator[str]:
    for rank in figures.ranks:
        yield from rank.strays
        others = [other.usage.peak for other in figures.ranks if other is not rank and other.usage.peak]
        if others and rank.usage.peak > _LOPSIDED * (usual := statistics.median(others)):
            yield f"Rank {rank.rank} takes {size(int(rank.usage.peak - usual))} more than the other ranks' median."
    if not figures.sections:
        yield "No step was made, so there is no plan to take apart."


def rank_row(rank: Rank) -> list[str]:
    usage = rank.usage
    return [
        str(rank.rank),
        rank.device,
        *map(size, (usage.tensors, usage.cache, usage.context, usage.peak, rank.budget)),
    ]


RANK_COLUMNS = ("rank", "device", "tensors", "cache", "context", "total", "budget")


def plan_title(section: Section) -> str:
    phase = f" for {section.phase}" * (section.phase is not None)
    taken = ", ".join(verdict.name for verdict in section.verdicts if verdict.taken)
    return f"The plan{phase}, at {section.fidelity} fidelity: {taken or 'the plain step'}"


def peak_title(account: Account) -> str:
    return f"At a step's peak, in {account.breakdown.moment}"


def peak_lines(account: Account) -> list[Line]:
    usage, parts = account.trial.usage, account.breakdown.parts
    # The absence of these is worth a row too.
    always = {Part.WEIGHTS, Part.STATE, Part.GRADIENTS, Part.ACTIVATIONS, Part.TEMPORARIES}
    lines = [Line(part.value, parts.get(part, 0), PREDICTED, part) for part in Part if part in always or part in parts]
    lines.append(Line("error of the prediction", account.unexplained, "difference"))
    lines.append(Line("tensors in a trial step", usage.tensors, MEASURED, total=True))
    if usage.cache or usage.context:
        lines.append(Line("allocator's cache", usage.cache, MEASURED))
        lines.append(Line("CUDA context", usage.context, "estimated" if usage.assumed else MEASURED))
        lines.append(Line("on the card", usage.peak, MEASURED, total=True))
    return lines


def notes(account: Account) -> Iterator[str]:
    yield from account.notes
    if on_host := account.breakdown.on_host:
        yield f"On the host: {', '.join(f'{size(amount)} of {part.value}' for part, amount in on_host.items())}."


def runs(blocks: Sequence[Block]) -> tuple[list[Run], list[Block]]:
    """Neighbours that are alike, as many as a table has room for, and the blocks that remain."""
    alike = itertools.groupby(blocks, lambda b: (re.sub(r"\d+", "", b.name), b.kind, b.saved_bytes, b.recomputed))
    found = [tuple(run) for _, run in alike]
    by_size = sorted(found, key=lambda run: (sum(b.peak_bytes for b in run), sum(b.saved_bytes for b in run)))
    rest = set(by_size[: 1 - _MOST_RUNS] if len(found) > _MOST_RUNS else ())
    return [run for run in found if run not in rest], [block for run in rest for block in run]


def totals(blocks: Sequence[Block]) -> list[str]:
    return [size(sum(block.peak_bytes for block in blocks)), size(sum(block.saved_bytes for block in blocks))]


def remark(run: Run) -> str:
    count = f"{len(run)} x " * (len(run) > 1)
    return ", ".join(filter(None, (count + run[0].kind, "recomputed" * run[0].recomputed)))


def effect(verdict: Verdict) -> tuple[str, str]:
    """On the peak, and on the time."""
    if verdict.bytes is None or verdict.time is None:
        return "", ""
    percent = round(100 * (verdict.time - 1))
    time = f"{verdict.time:.1f}x" if verdict.time >= 2 else f"{percent:+d}%" if percent else "0%"
    return "+" * (verdict.bytes > 0) + size(verdict.bytes), time


def point_row(point: Point) -> list[str]:
    forms = (f"{name} ({form})" if form else name for name, form in point.strategies.items())
    speed = f"{point.speed:.2f}x" if point.speed >= 0.01 else "<0.01x"
    return [size(point.budget), speed, "this plan: " * point.chosen + (", ".join(forms) or "the plain step")]


POINT_COLUMNS = ("budget", "speed", "strategies")
