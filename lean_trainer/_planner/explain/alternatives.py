"""Other plans than the chosen one, costed on the profiles that planning has made. None of them is tried."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lean_trainer._core.errors import DoubleBackward, UntrackedModule
from lean_trainer._planner.autotuner import Autotuner
from lean_trainer._planner.candidates import Axis, Candidate, Choice
from lean_trainer._planner.constraints import Constraints, conflict
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.plan_search import PlanSearch, Tried
from lean_trainer._planner.profiling import profile_like
from lean_trainer._planner.sandbox import released
from lean_trainer._planner.search_space import Measured
from lean_trainer._planner.strategy import Strategy
from lean_trainer._report.data import Point, evenly_spaced

#: How many plans the curve's beam search carries from one strategy to the next.
_BEAM = 5
#: Of more options than this, only some are costed.
_FEW = 3
#: A slower plan is worth a point if it takes this share of the memory.
_LEANER = 0.97
#: A strategy must gain this much time, or it only lengthens the list.
_SIMPLER = 1.01


class PlanOrigin(NamedTuple):
    """How a plan came to be. One that was given has no `autotuner`. `thorough` allows profiles only for the report."""

    search: PlanSearch
    constraints: Constraints
    tried: Tried
    level: str
    room: int
    autotuner: Autotuner | None
    thorough: bool = False


class Comparison(NamedTuple):
    """A step with a strategy and one without it. `terms` says how else they differ from the plan."""

    using: Candidate
    lacking: Candidate
    terms: str = ""

    @property
    def bytes(self) -> int:
        return estimate(self.using) - estimate(self.lacking)

    @property
    def time(self) -> float:
        return self.using.seconds / self.lacking.seconds


def estimate(candidate: Candidate) -> int:
    """The peak without the correction that trials have found, since only some profiles have had a trial."""
    return max(candidate.bytes - candidate.profiled.correction, candidate.cost.floor_bytes())


def cost_of(profiled: ProfiledStep, strategies: Choice, bucketing: int = 0) -> Candidate | None:
    """None where that would mean measuring another optimizer, or where a user's estimate fails."""
    with suppress(Exception):
        if any(strategy.replaces_optimizer for strategy in strategies):
            probe = PlanCost(profiled)
            for strategy in strategies:
                strategy.estimate(probe)
            if probe.replacement not in profiled.known_facts:
                return None
        if (candidate := Candidate.of(profiled, strategies, bucketing)).seconds > 0:
            return candidate
    return None


class Alternatives:
    def __init__(self, origin: PlanOrigin) -> None:
        self.origin, self.space = origin, origin.search.search_space
        self.chosen = origin.tried.candidate.again()
        self.names = {strategy.name for strategy in self.chosen.strategies}
        #: The search's profiles, and then those that only the report has asked for.
        self._profiles = list(self.space.measured.values())
        self._axes: dict[ProfiledStep, Sequence[Axis]] = {}

    def axes(self, profiled: ProfiledStep) -> Sequence[Axis]:
        """The options that the search had on a profile."""
        if profiled not in self._axes:
            entry = next((entry for entry in self.space.measured.values() if entry.profiled is profiled), None)
            self._axes[profiled] = ()
            with suppress(Exception):  # A given plan has run without them, and goes on without them.
                if entry and (space := self.space.space(entry.strategies, self.origin.level)):
                    self._axes[profiled] = space.axes
        return self._axes[profiled]

    def options(self, strategy: Strategy, profiled: ProfiledStep) -> Sequence[Strategy]:
        """At any fidelity. Raises `Unsuitable`, or whatever a strategy of the user's own does."""
        offered = [option for axis in self.axes(profiled) for option in axis.options if option.name == strategy.name]
        if offered or strategy.is_fixed:
            return offered or [strategy]
        return self.space.current(strategy).options(self.space.situation(None if strategy.profiled else profiled))

    def rivals(self, option: Strategy) -> Choice:
        """The plan's strategies that it could only replace."""
        others = _without(self.chosen.strategies, option)
        return tuple(s for s in others if conflict((s, option), ()) or (s.is_distributed and option.is_distributed))

    def bare(self, option: Strategy) -> Choice:
        """The plan with neither a strategy nor its rivals."""
        return _without(self.chosen.strategies, option, *self.rivals(option))

    def toggled(self, option: Strategy) -> Choice:
        """The plan without a strategy that it has, or with one that it lacks."""
        return self.bare(option) if option.name in self.names else (*self.bare(option), option)

    def compare(self, option: Strategy) -> Comparison | None:
        """None also for a step without the ranks' exchange, which would be another training."""
        toggled = self.toggled(option)
        exchanges = any(s.is_distributed and not s.is_noop for s in self.chosen.strategies)
        if exchanges and not any(s.is_distributed for s in toggled):
            return None
        if other := self._costed(toggled):
            return Comparison(self.chosen, other) if option.name in self.names else Comparison(other, self.chosen)
        return self._compare_profiles(option) if option.profiled else None

    def compare_with_bare(self, option: Strategy) -> Comparison | None:
        """What a strategy does by itself, where the plan has a rival of it."""
        using, lacking = self._costed(self.toggled(option)), self._costed(self.bare(option))
        return Comparison(using, lacking) if using and lacking else self._compare_profiles(option)

    def _compare_profiles(self, option: Strategy) -> Comparison | None:
        """From any two profiles that differ only in that strategy."""
        for entry in sorted(self._profiles, key=lambda entry: len(entry.strategies)):
            if entry.profiled and len(rest := _without(entry.strategies, option)) < len(entry.strategies):
                using, lacking = cost_of(entry.profiled, entry.strategies), self._costed(rest, bucketing=0)
                if using and lacking:
                    base = f"a step with only {' and '.join(s.name for s in rest)}" if rest else "the plain step"
                    return Comparison(using, lacking, f"against {base}")
        return None

    def profile_of(self, strategies: Choice) -> Measured | None:
        found = [entry for entry in self._profiles if _profiled_names(entry.strategies) == _profiled_names(strategies)]
        forms = {repr(strategy) for strategy in strategies if strategy.profiled}
        return max(found, key=lambda e: (e.profiled is not None, forms == set(map(repr, e.strategies))), default=None)

    def failure(self, option: Strategy) -> Exception | None:
        """What stopped the profile of the plan with that strategy toggled, or one of it alone."""
        choices = [self.toggled(option)] + [(option,)] * (option.name not in self.names)
        return next((entry.error for entry in map(self.profile_of, choices) if entry and entry.error), None)

    def add_profiles(self, option: Strategy) -> None:
        """Profiles the plan with that strategy and without it, unless the search has."""
        for strategies in (self.toggled(option), self.bare(option)):
            # Compiled code has no profile of its own. Such a plan is compared without it.
            profiled = tuple(s for s in strategies if s.profiled and (s.profiled_as() or s.is_noop))
            if self.profile_of(profiled) is None:
                with suppress(DoubleBackward, UntrackedModule):
                    self._profiles.append(self._profile(profiled, (), option))

    def _profile(self, strategies: Choice, aids: Choice, option: Strategy) -> Measured:
        try:
            return Measured(strategies, profile_like(self.chosen.profiled, strategies + aids, self.origin.search.batch))
        except Exception as error:
            entry = Measured(strategies, error=released(error))
            amended = option in strategies and not entry.lacked_room and option.amended_for(error, required=False)
        if amended:
            return self._profile(tuple(amended if s is option else s for s in strategies), aids, amended)
        fetchers = tuple(s for s in self.chosen.strategies if s.fetches_weights and not s.is_noop)
        return self._profile(strategies, fetchers, option) if entry.lacked_room and fetchers and not aids else entry

    def _costed(self, strategies: Choice, bucketing: int | None = None) -> Candidate | None:
        chosen = self.chosen
        if bucketing is None:  # Buckets that only a strategy has called for go with it.
            bucketing = chosen.bucketing * (
                chosen.bucketing > Candidate.of(chosen.profiled, chosen.strategies, 0).bucketing
            )
        if _profiled_names(strategies) == _profiled_names(chosen.strategies):
            return cost_of(chosen.profiled, strategies, bucketing)
        if (entry := self.profile_of(strategies)) and entry.profiled:
            with suppress(Exception):
                carried = tuple(self._counterpart(s, entry.profiled) for s in strategies if not s.profiled)
                return cost_of(entry.profiled, entry.strategies + carried, bucketing)
        return None

    def _counterpart(self, option: Strategy, profiled: ProfiledStep) -> Strategy:
        """An option may name what only its own profile has, so another profile's takes its place."""
        there = self.options(option, profiled)
        if same := next((other for other in there if repr(other) == repr(option)), None):
            return same
        here = list(map(repr, self.options(option, self.chosen.profiled)))
        return there[round((len(there) - 1) * here.index(repr(option)) / max(1, len(here) - 1))]

    def curve(self) -> tuple[Point, ...]:
        """Speed against budget, from a few options of each strategy. A price list searches them all, which is slow."""
        chosen, peak, room = self.chosen, self.origin.tried.peak, self.origin.room
        found = [plan for entry in list(self.space.measured.values()) for plan in self._beam_search(entry)]
        # Inside the budget the search has had the last word, and it knows which plans have failed their trials.
        leaner = _front(c for c in found if c.seconds >= chosen.seconds and estimate(c) < _LEANER * estimate(chosen))
        faster = _front(c for c in found if c.seconds < chosen.seconds and estimate(c) > room)
        forms = {(s.name, s.describe()) for candidate in (*leaner, chosen, *faster) for s in candidate.strategies}
        form_counts = Counter(name for name, _ in forms)
        # Where the trial took less than its estimate, so would the others. What stands between steps is known exactly.
        standing = chosen.cost.standing_bytes()
        scale = min(1.0, max(0, peak - standing) / max(1, estimate(chosen) - standing))

        def scaled(candidate: Candidate) -> float:
            own = candidate.cost.standing_bytes()
            return max(candidate.cost.floor_bytes(), own + scale * (estimate(candidate) - own))

        def point(candidate: Candidate, size: int) -> Point:
            used = (s for s in sorted(candidate.strategies, key=lambda s: s.order) if not s.is_noop)
            names = {s.name: re.split("[;,]", s.describe())[0] * (form_counts[s.name] > 1) for s in used}
            budget = size
            for _ in range(4):  # The margin is a small share of the budget, so a few rounds come within bytes.
                budget += size - self.origin.search.job.meter.room_in(budget)
            return Point(budget, chosen.seconds / candidate.seconds, names, candidate is chosen)

        points = [point(c, int(scaled(c))) for c in leaner if scaled(c) < peak]
        points += [point(chosen, peak), *(point(c, estimate(c)) for c in faster)]
        points.sort(key=lambda each: (each.budget, -each.speed))
        return tuple(p for at, p in enumerate(points) if p.chosen or all(p.speed > less.speed for less in points[:at]))

    def _is_on_offer(self, profiled: Choice) -> bool:
        """Of the strategies for speed, only those in the plan count: the others have lost, or were never timed."""
        constraints, level = self.origin.constraints, self.origin.level
        return (
            self.space.sound(profiled)
            and _profiled_names(constraints.required) <= _profiled_names(profiled)
            and all(constraints.allows(s, level, required=self.space.is_required(s)) for s in profiled)
            and all(s.name in self.names for s in profiled if s.for_speed)
        )

    def _beam_search(self, entry: Measured) -> Iterator[Candidate]:
        if entry.profiled is None or not self._is_on_offer(entry.strategies):
            return
        # Another optimizer is not the same training at another speed.
        fixed = (*entry.strategies, *(s for s in self.chosen.strategies if s.replaces_optimizer))
        axes = [axis for axis in self.axes(entry.profiled) if axis.options and not axis.options[0].replaces_optimizer]
        beam = list(filter(None, [cost_of(entry.profiled, fixed)]))
        for axis in sorted(axes, key=lambda axis: (not axis.required, len(axis.ladder))):
            choices = filter(self.space.sound, ((*plan.strategies, o) for plan in beam for o in _some_options(axis)))
            grown = [plan for choice in choices if (plan := cost_of(entry.profiled, choice)) and plan.fits_host]
            if axis.required:
                beam = grown
            else:
                yield from (*beam, *grown)
                beam = [*beam[:1], *evenly_spaced(_front([*beam[1:], *grown]), _BEAM - 1)]
        yield from beam


def _some_options(axis: Axis) -> list[Strategy]:
    ladder, count = axis.ladder, len(axis.ladder)
    if count <= _FEW:
        return [*ladder, *axis.side_options]
    # Each placement of the weights or the state means a new layout, which is slow to work out.
    places = {count // 2, count - 1, *(() if ladder[0].sets_placement else (0, count // 5)), *[0] * axis.required}
    return [*(ladder[at] for at in sorted(places)), *axis.side_options]


def _front(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The Pareto front, from the fastest to the leanest."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (c.seconds * _SIMPLER ** len(c.strategies), estimate(c))):
        if not front or estimate(candidate) < _LEANER * estimate(front[-1]):
            front.append(candidate)
    return front


def _without(strategies: Choice, *dropped: Strategy) -> Choice:
    return tuple(strategy for strategy in strategies if all(strategy.name != other.name for other in dropped))


def _profiled_names(strategies: Iterable[Strategy]) -> set[str]:
    return {strategy.name for strategy in strategies if strategy.profiled}
