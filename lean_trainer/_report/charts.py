"""The page's pictures. Positions are in percent, so they fill any window and their text keeps its size."""

import math
from collections.abc import Iterator, Sequence

from lean_trainer._report import wording
from lean_trainer._report.figures import Block, Part, Point, Timeline
from lean_trainer._report.markup import Content, Markup, tag
from lean_trainer._report.wording import size

#: The update's share of the width. The trace has no operators for it.
_UPDATE = 14.0
_HEADROOM = 1.14
#: A budget that is more than this multiple of the largest figure would squeeze the picture.
_NEAR = 1.6
_UNITS = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3), ("B", 1))


def colour(part: Part) -> str:
    return f"lt-{part.name.lower().replace('_', '-')}"


def over_a_step(timeline: Timeline, room: int) -> Markup:
    """`room` is what the budget leaves for tensors."""
    totals = [sum(column) for column in zip(*timeline.series.values(), strict=True)]
    peak, updates = max(totals), len(totals) > timeline.update
    near = room <= _NEAR * peak
    top = _HEADROOM * max(peak, room * near, 1)
    edges = [(100 - _UPDATE * updates) * at / timeline.update for at in range(timeline.update + 1)] + [100] * updates
    layers, heights = [], [0] * len(totals)
    for part, sizes in timeline.series.items():
        # What a strategy says that it takes off has no place of its own in the stack.
        floor, heights = heights, [height + each for height, each in zip(heights, sizes, strict=True)]
        outline = [*_steps(edges, heights, top), *reversed(_steps(edges, floor, top))]
        title = tag("title", f"{part.value}: up to {size(max(sizes, key=abs))}")
        layers += [tag("polygon", title, points=" ".join(outline), class_=colour(part))] * (max(sizes) > 0)
    stretches = [("forward", 0.0), ("backward" if updates else "backward and update", edges[timeline.backward])]
    stretches += [("update", edges[timeline.update])] * updates
    ends = [start for _, start in stretches[1:]] + [100.0]
    x, y = (edges[timeline.peak] + edges[timeline.peak + 1]) / 2, _down(peak, top)
    return _chart(
        f"Memory over a step, with a peak of {size(peak)}",
        _rules([(at, _amount(at)) for at in _ticks(top)], top),
        _stretched(layers),
        [_line(start, 0, start, 100, "lt-divide") for _, start in stretches[1:]],
        [_label(name, (start + end) / 2, 100, dy=18) for (name, start), end in zip(stretches, ends, strict=True)],
        [_line(0, _down(room, top), 100, _down(room, top), "lt-limit")] * near,
        [_label("budget", 100 * (x < 50), _down(room, top), dy=-6, class_="lt-limit-label")] * near,
        tag("circle", cx=_percent(x), cy=_percent(y), r=4, class_="lt-peak"),
        _label(f"peak {size(peak)}", x, y, dy=-9, class_="lt-callout"),
    )


def speed_against_budget(points: Sequence[Point], budget: int) -> Markup:
    """A staircase: each plan is the fastest from its own budget up to the next one's."""
    largest = max(point.budget for point in points)
    near = budget <= _NEAR * largest
    right, top = _HEADROOM * max(largest, budget * near), _HEADROOM * 1.05 * max(point.speed for point in points)
    edges = [100 * point.budget / right for point in points] + [100.0]
    stairs = _steps(edges, [point.speed for point in points], top)
    area = [f"{edges[0]:.2f},100", *stairs, "100,100"]
    own, limit = next(at for at, point in enumerate(points) if point.chosen), 100 * budget / right
    dots = (
        tag(
            "circle",
            tag("title", ", ".join(wording.point_row(point))),
            cx=_percent(x),
            cy=_percent(_down(point.speed, top)),
            r=6 if point.chosen else 4,
            class_="lt-chosen" if point.chosen else "lt-dot",
        )
        for x, point in zip(edges, points, strict=False)
    )
    return _chart(
        f"Speed against budget, from {size(points[0].budget)} to {size(largest)}",
        _rules([(at, f"{at:g}x") for at in _ticks(top)], top),
        _stretched(
            [tag("polygon", points=" ".join(area), class_="lt-under"), tag("polyline", points=" ".join(stairs))]
        ),
        [_label(_amount(at), 100 * at / right, 100, dy=18, text_anchor="middle") for at in _ticks(0.96 * right)],
        [_line(limit, 0, limit, 100, "lt-limit"), _label("budget", limit, 0, dy=-5, class_="lt-limit-label")] * near,
        dots,
        _label("this plan", edges[own], _down(points[own].speed, top), dy=-11, class_="lt-callout"),
    )


def by_block(blocks: Sequence[Block]) -> Markup:
    top, width = _HEADROOM * max(max(b.saved_bytes, b.peak_bytes) for b in blocks), 100 / len(blocks)

    def column(at: int, block: Block) -> Markup:
        place = {"x": f"{(at + 0.1) * width:.3f}", "width": f"{0.8 * width:.3f}"}
        bars = (
            tag("rect", **place, y=f"{_down(amount, top):.2f}", height=f"{100 * amount / top:.2f}", class_=fill)
            for fill, amount in (("lt-saved", block.saved_bytes), (colour(Part.ACTIVATIONS), block.peak_bytes))
        )
        return tag("g", tag("title", f"{block.name}: {size(block.peak_bytes)} of {size(block.saved_bytes)}"), bars)

    return _chart(
        f"The activations of {len(blocks)} blocks",
        _rules([(at, _amount(at)) for at in _ticks(top)], top),
        _stretched(column(at, block) for at, block in enumerate(blocks)),
        _label("blocks, in the order of the forward pass", 50, 100, dy=18),
        height=120,
    )


def _chart(description: str, *content: Content, height: int = 250) -> Markup:
    picture = tag(
        "svg", content, width="100%", height=height, style=f"height:{height}px", role="img", aria_label=description
    )
    return tag("div", picture, class_="lt-chart")


def _stretched(shapes: Content) -> Markup:
    return tag("svg", shapes, viewBox="0 0 100 100", preserveAspectRatio="none")


def _steps(edges: Sequence[float], heights: Sequence[float], top: float) -> list[str]:
    """The corners of a staircase, without those inside a level stretch."""
    levels, corners = [f"{_down(height, top):.2f}" for height in heights], []
    for at, level in enumerate(levels):
        corners += [f"{edges[at]:.2f},{level}"] * (at == 0 or levels[at - 1] != level)
        corners += [f"{edges[at + 1]:.2f},{level}"] * (levels[at + 1 : at + 2] != [level])
    return corners


def _rules(marks: Sequence[tuple[float, str]], top: float) -> Iterator[Markup]:
    for value, name in marks:
        yield _line(0, _down(value, top), 100, _down(value, top), "lt-rule")
        yield _label(name, 0, _down(value, top), dx=-8, dy=4, text_anchor="end")


def _line(x1: float, y1: float, x2: float, y2: float, kind: str) -> Markup:
    return tag("line", x1=_percent(x1), y1=_percent(y1), x2=_percent(x2), y2=_percent(y2), class_=kind)


def _label(text: str, x: float, y: float, **attributes: object) -> Markup:
    anchor = "start" if x < 6 else "end" if x > 94 else "middle"
    return tag("text", text, x=_percent(x), y=_percent(y), **{"text_anchor": anchor, **attributes})


def _ticks(top: float) -> list[float]:
    """Round numbers from zero, at most five."""
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10, 20) if top / (factor * power) < 5)
    return [round(step * at, 9) for at in range(int(top / step) + 1)]


def _amount(value: float) -> str:
    return next((f"{value / unit:g} {name}" for name, unit in _UNITS if value >= unit), "0")


def _down(value: float, top: float) -> float:
    return 100 * (1 - value / top)


def _percent(value: float) -> str:
    return f"{value:.2f}%"
