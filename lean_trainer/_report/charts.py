"""The page's charts. Positions are in percent, so they fill any window and their text keeps its size."""

import math
from collections.abc import Callable, Iterator, Sequence
from xml.etree.ElementTree import Element

from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._report.data import Block, Part, Point, Rank, Timeline
from lean_trainer._report.markup import Content, tag
from lean_trainer._report.style import fill

#: The update's share of the width. The trace has no operators for it.
_UPDATE_WIDTH = 14.0
_HEADROOM = 1.14
#: A budget above this multiple of the largest value would squeeze the chart, and is not drawn.
_NEAR = 1.6


def key(name: str, label: str = "") -> Content:
    """A square of a fill's colour, and its label."""
    return tag("span", class_=f"lt-key {fill(name)}"), label or name


def describe(point: Point) -> list[str]:
    forms = ", ".join(f"{name} ({form})" if form else name for name, form in point.strategies.items())
    speed = f"{point.speed:.2f}x" if point.speed >= 0.01 else "<0.01x"
    return [format_bytes(point.budget), speed, "this plan: " * point.chosen + (forms or "the plain step")]


def over_a_step(timeline: Timeline, trial: Rank) -> Iterator[Content]:
    totals = [sum(column) for column in zip(*timeline.series.values(), strict=True)]
    peak, updates, room = max(totals), len(totals) > timeline.update, trial.budget - trial.usage.context
    near = room <= _NEAR * peak
    top, width = _HEADROOM * max(peak, room * near, 1), 100 - _UPDATE_WIDTH * updates
    edges = [width * at / timeline.update for at in range(timeline.update + 1)] + [100] * updates
    layers, heights = {}, [0] * len(totals)
    for part, sizes in timeline.series.items():
        floor, heights = heights, [height + size for height, size in zip(heights, sizes, strict=True)]
        if max(sizes) > 0:  # What a strategy says that it takes off has no place of its own in the stack.
            outline = [*_stairs(edges, heights, top), *reversed(_stairs(edges, floor, top))]
            title = tag("title", f"{part}: up to {format_bytes(max(sizes, key=abs))}")
            layers[part] = tag("polygon", title, points=" ".join(outline), class_=fill(part))
    turn, limit = edges[timeline.backward], _y(room, top)
    stages = [("forward", 0.0, turn), ("backward" if updates else "backward and update", turn, width)]
    stages += [("update", width, 100.0)] * updates
    marks = [_line(start, 0, start, 100, "lt-divide") for _, start, _ in stages[1:]]
    marks += [_label(name, (start + end) / 2, 100, dy=18) for name, start, end in stages]
    x, y = (edges[timeline.peak] + edges[timeline.peak + 1]) / 2, _y(peak, top)
    if near:
        marks.append(_line(0, limit, 100, limit, "lt-limit"))
        marks.append(_label("budget", 100 * (x < 50), limit, dy=-6, class_="lt-limit-label"))
    marks += [_dot(x, y, 4, "lt-peak"), _label(f"peak {format_bytes(peak)}", x, y, dy=-9, class_="lt-callout")]
    yield _chart(f"Memory over a step, with a peak of {format_bytes(peak)}", _grid(top), layers.values(), marks)
    yield _legend(*map(key, layers))
    passes = f" It is one of the step's {timeline.passes} passes." * (timeline.passes > 1)
    context = " The budget's line is what the context leaves of it." * bool(trial.usage.context)
    yield tag("p", f"The tensors of a pass, operator by operator.{passes}{context}")


def speed_against_budget(points: Sequence[Point], budget: int) -> Element:
    """A staircase: each plan is the fastest from its own budget up to the next one's."""
    largest, speeds = max(point.budget for point in points), [point.speed for point in points]
    near = budget <= _NEAR * largest
    right, top = _HEADROOM * max(largest, budget * near), _HEADROOM * 1.05 * max(speeds)
    edges, limit = [100 * point.budget / right for point in points] + [100.0], 100 * budget / right
    stairs = " ".join(_stairs(edges, speeds, top))
    area = tag("polygon", points=f"{edges[0]:.2f},100 {stairs} 100,100", class_="lt-under")
    marks = [_label(format_bytes(at), 100 * at / right, 100, dy=18, anchor="middle") for at in _ticks(0.96 * right)]
    if near:
        marks += [_line(limit, 0, limit, 100, "lt-limit"), _label("budget", limit, 0, dy=-5, class_="lt-limit-label")]
    for x, point in sorted(zip(edges, points, strict=False), key=lambda pair: pair[1].chosen):  # The plan's on top.
        y, title = _y(point.speed, top), tag("title", ", ".join(describe(point)))
        marks.append(_dot(x, y, 6, "lt-chosen", title) if point.chosen else _dot(x, y, 4, "lt-dot", title))
        marks += [_label("this plan", x, y, dy=-11, class_="lt-callout")] * point.chosen
    description = f"Speed against budget, from {format_bytes(points[0].budget)} to {format_bytes(largest)}"
    return _chart(description, _grid(top, "{:g}x".format), [area, tag("polyline", points=stairs)], marks)


def by_block(blocks: Sequence[Block]) -> Iterator[Content]:
    top, width, columns = _HEADROOM * max(max(b.saved_bytes, b.peak_bytes) for b in blocks), 100 / len(blocks), []
    for at, block in enumerate(blocks):
        place = {"x": f"{(at + 0.1) * width:.3f}", "width": f"{0.8 * width:.3f}"}
        bars = (
            tag("rect", **place, y=f"{_y(size, top):.2f}", height=f"{100 * size / top:.2f}", class_=fill(name))
            for name, size in (("saved", block.saved_bytes), (Part.ACTIVATIONS, block.peak_bytes))
        )
        title = tag("title", f"{block.name}: {format_bytes(block.peak_bytes)} of {format_bytes(block.saved_bytes)}")
        columns.append(tag("g", title, bars))
    axis = _label("blocks, in the order of the forward pass", 50, 100, dy=18)
    yield _chart(f"The activations of {len(blocks)} blocks", _grid(top), columns, axis, height=120)
    yield _legend(key(Part.ACTIVATIONS, "held at the peak"), key("saved", "saved, and not held at the peak"))


def _chart(description: str, grid: Content, shapes: Content, marks: Content, height: int = 250) -> Element:
    """`shapes` stretch with the chart, and `marks` keep their size."""
    layers = grid, tag("svg", shapes, viewBox="0 0 100 100", preserveAspectRatio="none"), marks
    size = {"width": "100%", "height": height, "style": f"height:{height}px"}
    return tag("div", tag("svg", layers, **size, role="img", aria_label=description), class_="lt-chart")


def _legend(*keys: Content) -> Element:
    return tag("p", (tag("span", each) for each in keys), class_="lt-legend")


def _grid(top: float, name: Callable[[float], str] = format_bytes) -> Iterator[Element]:
    for value in _ticks(top):
        yield _line(0, _y(value, top), 100, _y(value, top), "lt-rule")
        yield _label(name(value), 0, _y(value, top), dx=-8, dy=4, anchor="end")


def _ticks(top: float) -> list[float]:
    """Round numbers from zero, at most five."""
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10, 20) if top / (factor * power) < 5)
    return [round(step * at, 9) for at in range(int(top / step) + 1)]


def _stairs(edges: Sequence[float], heights: Sequence[float], top: float) -> list[str]:
    """The corners of a staircase, without those inside a level stretch."""
    levels, corners = [f"{_y(height, top):.2f}" for height in heights], []
    for at, level in enumerate(levels):
        corners += [f"{edges[at]:.2f},{level}"] * (at == 0 or levels[at - 1] != level)
        corners += [f"{edges[at + 1]:.2f},{level}"] * (levels[at + 1 : at + 2] != [level])
    return corners


def _y(value: float, top: float) -> float:
    return 100 * (1 - value / top)


def _line(x1: float, y1: float, x2: float, y2: float, kind: str) -> Element:
    return tag("line", x1=f"{x1:.2f}%", y1=f"{y1:.2f}%", x2=f"{x2:.2f}%", y2=f"{y2:.2f}%", class_=kind)


def _dot(x: float, y: float, radius: int, kind: str, *title: Content) -> Element:
    return tag("circle", title, cx=f"{x:.2f}%", cy=f"{y:.2f}%", r=radius, class_=kind)


def _label(text: str, x: float, y: float, anchor: str = "", **attributes: object) -> Element:
    anchor = anchor or ("start" if x < 6 else "end" if x > 94 else "middle")
    return tag("text", text, x=f"{x:.2f}%", y=f"{y:.2f}%", text_anchor=anchor, **attributes)
