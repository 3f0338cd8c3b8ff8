"""Says what takes the memory of the leanest plan, and what would help."""

import linecache
from collections.abc import Collection, Iterator
from pathlib import Path

from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.costs.trace import Allocation, Line
from lean_trainer._planner.explain.breakdown import PeakBreakdown
from lean_trainer._report.data import Part

_MOST_PARTS, _MOST_TENSORS = 4, 4
#: What takes less than this share of the peak goes unnamed.
_NOTABLE = 0.04
_OF_THE_PASS = {Part.ACTIVATIONS, Part.TEMPORARIES, Part.ACTIVATION_COPIES, Part.INPUT_COPIES, Part.BATCH}


def what_takes_the_memory(leanest: Candidate, excluded: Collection[str]) -> Iterator[str]:
    peak = PeakBreakdown(leanest.cost)
    breakdown = peak.breakdown()
    total, parts = sum(breakdown.parts.values()), sorted(breakdown.parts.items(), key=lambda item: -item[1])
    names = ", ".join(strategy.name for strategy in sorted(leanest.strategies, key=lambda s: s.order)) or "no strategy"
    listed = ", ".join(
        f"{part.value} {format_bytes(size)}" for part, size in parts[:_MOST_PARTS] if size > _NOTABLE * total
    )
    yield f"The leanest plan ({names}) peaks in {breakdown.moment}: {listed}."
    tensors = [each for each in _largest_tensors(leanest, peak) if each[0] > _NOTABLE * total]
    for size, text in tensors[:_MOST_TENSORS]:
        yield f"  {format_bytes(size)}: {text}"
    if 2 * sum(size for part, size in parts if part in _OF_THE_PASS) > total:
        split = leanest.cost.microbatches()[1] * leanest.profiled.rows <= 1
        less = "Shorter or smaller samples" if split else "Smaller batches, or shorter samples,"
        yield (
            f"{less} would help"
            + ", and so would code at these lines that needs no whole tensor." * bool(tensors)
            + "." * (not tensors)
        )
    elif parts[0][0] is Part.STATE:
        yield "An optimizer with less state would help, and so would training fewer weights, as with LoRA."
    else:
        yield "A smaller model would help, or training fewer weights, as with LoRA. Smaller batches would not."
    if excluded:
        yield f"Not tried, because of exclude=: {', '.join(sorted(excluded))}."


def _largest_tensors(leanest: Candidate, peak: PeakBreakdown) -> list[tuple[float, str]]:
    """Those of one shape from one line count together. The backward pass has no lines, so its shapes must tell."""
    allocations = leanest.profiled.profile.trace.allocations
    first_of_shape = {each.shape: each.lines for each in reversed(allocations) if each.lines}
    groups: dict[str, list[float]] = {}
    for index, size in peak.held_at_peak().items():
        allocation = allocations[index]
        if allocation.lines:
            where = f"made at {_located(allocation.lines)}"
        elif allocation.born < leanest.profiled.profile.trace.backward_start:
            where = "made in the forward pass"
        else:
            like = first_of_shape.get(allocation.shape)
            where = "made in the backward pass" + (f", in the shape of that at {_located(like)}" if like else "")
        groups.setdefault(f"{_described(allocation, size)}, {where}", []).append(size)
    return sorted(((sum(s), f"{len(s)} of {text}" if len(s) > 1 else text) for text, s in groups.items()), reverse=True)


def _described(allocation: Allocation, size: float) -> str:
    """The profile may have had other rows than the plan."""
    shape, factor = list(allocation.shape), size / max(1, allocation.size)
    if shape and abs(shape[0] * factor - round(shape[0] * factor)) < 1e-6:
        shape[0] = round(shape[0] * factor)
    return f"{str(allocation.dtype).removeprefix('torch.')} {shape}"


def _located(lines: tuple[Line, ...]) -> str:
    file, number = lines[0]
    code, callers = linecache.getline(file, number).strip(), (f", from {Path(f).name}:{n}" for f, n in lines[1:])
    return f"{Path(file).name}:{number}" + f" (`{code}`)" * bool(code) + "".join(callers)
