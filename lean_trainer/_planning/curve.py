"""Speed against budget, from a few forms of each strategy. A price list searches them all, and takes far longer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from lean_trainer._memory.meter import Meter
from lean_trainer._planning.alternatives import Alternatives, estimate
from lean_trainer._planning.catalogue import Measured
from lean_trainer._planning.search import Axis, Candidate
from lean_trainer._planning.verdicts import Occasion
from lean_trainer._report.figures import Point
from lean_trainer.strategies.base import Strategy

#: How many plans are carried from one strategy to the next.
_BEAM = 5
#: Of more forms than this, only some are costed.
_FEW = 3
#: A slower plan is worth a point if it takes this share of the memory.
_LEANER = 0.97
#: A strategy must gain this much time, or it only lengthens the list.
_SIMPLER = 1.01


def curve(occasion: Occasion, alternatives: Alternatives) -> tuple[Point, ...]:
    chosen, meter = alternatives.chosen, occasion.attempt.job.meter
    entries = [entry for entry in alternatives.profiles if _is_on_offer(occasion, chosen, entry)]
    found = [candidate for entry in entries for candidate in _plans_on(occasion, alternatives, entry)]
    # Inside the budget the search has had the last word, and it knows which plans have failed their trials.
    leaner = [c for c in found if c.seconds >= chosen.seconds and estimate(c) < _LEANER * estimate(chosen)]
    faster = [c for c in found if c.seconds < chosen.seconds and estimate(c) > occasion.room]
    leaner, faster = _front(leaner), _front(faster)
    forms = Counter(
        name for name, _ in {(s.name, s.describe()) for c in (*leaner, chosen, *faster) for s in c.strategies}
    )
    # Where the trial took less than its estimate, so would the others. What stands between steps is known exactly.
    standing = chosen.cost._standing_bytes()
    scale = min(1.0, max(0, occasion.tried.peak - standing) / max(1, estimate(chosen) - standing))

    def scaled(candidate: Candidate) -> float:
        own = candidate.cost._standing_bytes()
        return max(candidate.cost._floor_bytes(), own + scale * (estimate(candidate) - own))

    def point(candidate: Candidate, size: float) -> Point:
        used = (s for s in sorted(candidate.strategies, key=lambda s: s.order) if not s._idle)
        names = {s.name: re.split("[;,]", s.describe())[0] * (forms[s.name] > 1) for s in used}
        return Point(_budget_for(meter, int(size)), chosen.seconds / candidate.seconds, names, candidate is chosen)

    points = [point(c, scaled(c)) for c in leaner if scaled(c) < occasion.tried.peak]
    points += [point(chosen, occasion.tried.peak), *(point(c, estimate(c)) for c in faster)]
    points.sort(key=lambda each: (each.budget, -each.speed))
    return tuple(p for at, p in enumerate(points) if p.chosen or all(p.speed > less.speed for less in points[:at]))


def _is_on_offer(occasion: Occasion, chosen: Candidate, entry: Measured) -> bool:
    """Of the strategies for speed, only those that have won their race count."""
    catalogue, rules = occasion.attempt.catalogue, occasion.rules
    names, won = {s.name for s in entry.strategies}, {s.name for s in chosen.strategies}
    return (
        entry.basis is not None
        and any(entry is known for known in catalogue.measured.values())
        and catalogue.sound(entry.strategies)
        and all(s.name in names for s in rules.required if s.profiled)
        and all(rules.allows(s, occasion.level, required=catalogue.is_required(s)) for s in entry.strategies)
        and all(s.name in won for s in entry.strategies if s._accelerates)
    )


def _plans_on(occasion: Occasion, alternatives: Alternatives, entry: Measured) -> Iterator[Candidate]:
    basis, sound = entry.basis, occasion.attempt.catalogue.sound
    assert basis is not None
    # Another optimizer is not the same training at another speed.
    fixed = (*entry.strategies, *(s for s in alternatives.chosen.strategies if s._permanent))
    axes = [axis for axis in alternatives.axes(entry) if axis.options and not axis.options[0]._permanent]
    axes.sort(key=lambda axis: (not axis.required, len(axis.ladder)))
    beam = list(filter(None, [alternatives.cost(basis, fixed, 0)]))
    for axis in axes:
        choices = ((*plan.strategies, option) for plan in beam for option in _rungs(axis))
        grown = [
            c for choice in choices if sound(choice) and (c := alternatives.cost(basis, choice, 0)) and c.fits_host
        ]
        if axis.required:
            beam = grown
        else:
            yield from (*beam, *grown)
            beam = [*beam[:1], *_thinned(_front([*beam[1:], *grown]), _BEAM - 1)]
    yield from beam


def _rungs(axis: Axis) -> list[Strategy]:
    ladder, count = axis.ladder, len(axis.ladder)
    if count <= _FEW:
        return [*ladder, *axis.asides]
    # Each place of the weights or the state means a new layout, which is slow to work out.
    places = {count // 2, count - 1, *(() if ladder[0]._keeps else (0, count // 5)), *[0] * axis.required}
    return [*(ladder[at] for at in sorted(places)), *axis.asides]


def _front(candidates: Iterable[Candidate]) -> list[Candidate]:
    """From the fastest to the leanest, without those that another beats in both."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (c.seconds * _SIMPLER ** len(c.strategies), estimate(c))):
        if not front or estimate(candidate) < _LEANER * estimate(front[-1]):
            front.append(candidate)
    return front


def _thinned(front: Sequence[Candidate], most: int) -> list[Candidate]:
    return [front[at] for at in sorted({round(step * (len(front) - 1) / (most - 1)) for step in range(most)}) if front]


def _budget_for(meter: Meter, size: int) -> int:
    """The budget whose room that is. The margin is a small share, so a few rounds come within bytes."""
    budget = size
    for _ in range(4):
        budget += size - meter.room_in(budget)
    return budget
