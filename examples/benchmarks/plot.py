"""Speed against budget, a panel a workload."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from results import Record, over_budget
from rows import FIDELITIES, RUNNERS, WORKLOADS, Row

# Mid-tones on a transparent ground read on both light and dark pages.
_INK = "#808892"
_LOOKS = {
    "lean": ("Trainer", "#2f81f7"),
    "hand": ("set by hand", "#d9820b"),
    "peer": ("fastest peer", "#c061cb"),
}
_MARKERS = dict(zip(FIDELITIES, "so^vD", strict=True))
_STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "speed",
}


def draw(records: list[Record], path: Path) -> None:
    """Leaves out plans picked by hand, and whatever did not keep its budget."""
    kept = [(Row.parse(record["row"]), record) for record in records if "speed" in record and not over_budget(record)]
    kept = [(row, record) for row, record in kept if not row.options and _gigabytes(row, record)]
    names = [name for name in WORKLOADS if any(row.workload == name for row, _ in kept)]
    if not names:
        return
    columns = min(len(names), 3)
    lines = -(-len(names) // columns)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(3.1 * columns, 7), 2.5 * lines + 0.8), layout="constrained")
        legend = {}
        for index, name in enumerate(names):
            axes = figure.add_subplot(lines, columns, index + 1, title=name, xlabel="budget, GB")
            axes.set_ylabel("speed, plain = 1" if index % columns == 0 else "")
            _panel(axes, [(row, record) for row, record in kept if row.workload == name])
            legend |= {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _panel(axes: Axes, points: list[tuple[Row, Record]]) -> None:
    axes.axhline(1, color=_INK, linestyle=":", linewidth=1)
    for runner in RUNNERS:
        for fidelity in FIDELITIES:
            series = [(row, r) for row, r in points if (r["runner"], row.fidelity) == (runner, fidelity)]
            if not series:
                continue
            x, y = zip(*sorted((_gigabytes(row, r), r["speed"]) for row, r in series), strict=True)
            if runner == "plain":
                axes.plot(x, y, "X", color=_INK, markersize=8, label="plain loop, at its peak")
                continue
            name, colour = _LOOKS[runner]
            label = name if runner == "peer" else f"{name}, {fidelity}"
            # Hollow and larger, so that one does not hide ours at the same place.
            look = {"markersize": 6, "zorder": 3} if runner == "lean" else {"markersize": 9, "fillstyle": "none"}
            axes.plot(x, y, marker=_MARKERS[fidelity], color=colour, linewidth=1.3, label=label, **look)
    sizes = sorted({_gigabytes(row, record) for row, record in points})
    ticks = [size for size, before in zip(sizes, [0, *sizes], strict=False) if size > 1.25 * before]
    axes.set(xscale="log", xlim=(sizes[0] / 1.4, sizes[-1] * 1.4))
    axes.set_ylim(0, 1.15 * max(1, *(record["speed"] for _, record in points)))
    axes.set_xticks(ticks, [f"{tick:.{2 if tick < 100 else 3}g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _gigabytes(row: Row, record: Record) -> float:
    return (row.bytes or record.get("peak_bytes", 0)) / 1e9
