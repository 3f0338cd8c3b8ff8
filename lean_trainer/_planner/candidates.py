"""Finds the fastest and the leanest combination of options on one profile."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from lean_trainer._optim.layout import BUCKETINGS, StatePlacement
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.plan import fidelity_of
from lean_trainer._planner.strategy import FIDELITIES, Strategy

Choice = tuple[Strategy, ...]
# Within noise, the simpler and the truer plan wins.
_PRICE_OF_A_STRATEGY = {False: 0.02, True: 0.01}
_PRICE_OF_A_LEVEL = 0.03
#: Where the host or the link sets the pace, the plan with less arithmetic suffers less from their jitter.
_PRICE_OF_DEVICE_TIME = 0.1
#: The host's other work can halve the link's rate for seconds, and then copies that were hidden are not.
_PRICE_OF_LINK_TIME = 0.1
#: Microbatches of two sizes are compiled twice.
_PRICE_OF_UNEVEN_MICROBATCHES = 0.1


def key_of(choice: Choice) -> frozenset[str]:
    return frozenset(map(repr, choice))


@dataclass(frozen=True)
class Axis:
    """One strategy's options. Those on its `ladder` get leaner and slower, and `side_options` have no order."""

    options: Sequence[Strategy]
    required: bool

    @cached_property
    def ladder(self) -> list[Strategy]:
        return [option for option in self.options if not option.is_side_option]

    @cached_property
    def side_options(self) -> list[Strategy]:
        return [option for option in self.options if option.is_side_option]

    @cached_property
    def ends(self) -> "Axis":
        return Axis([*self.ladder[-1:], *self.side_options], self.required)


@dataclass(frozen=True)
class Candidate:
    strategies: Choice
    cost: PlanCost
    bytes: int

    @classmethod
    def of(cls, profiled: ProfiledStep, strategies: Choice, bucketing: int) -> "Candidate":
        cost = PlanCost(profiled)
        for strategy in strategies:
            strategy.estimate(cost)
        # These make sense only a bucket at a time.
        bucketing = max(
            bucketing, int(cost.in_backward or cost.placement != StatePlacement() or profiled.half_gradient_bytes > 0)
        )
        cost.bucketing = bucketing if profiled.facts(cost.replacement).separable else 0
        return cls(strategies, cost, cost.peak_bytes())

    def again(self) -> "Candidate":
        """With all that has been measured since."""
        return Candidate.of(self.profiled, self.strategies, self.bucketing)

    @property
    def profiled(self) -> ProfiledStep:
        return self.cost.profiled

    @property
    def bucketing(self) -> int:
        return self.cost.bucketing

    @property
    def fits_host(self) -> bool:
        needed = self.cost.host_bytes()
        return not needed or needed <= self.profiled.host_room

    @cached_property
    def seconds(self) -> float:
        return self.cost.seconds()

    @cached_property
    def score(self) -> float:
        price = _PRICE_OF_A_STRATEGY[self.profiled.rates.asynchronous] * (len(self.strategies) + self.bucketing)
        price += _PRICE_OF_A_LEVEL * FIDELITIES.index(fidelity_of(self.strategies))
        price += _PRICE_OF_UNEVEN_MICROBATCHES * bool(
            self.profiled.mode and self.profiled.rows % self.cost.microbatches()[0]
        )
        busy = _PRICE_OF_DEVICE_TIME * self.cost.times().device * self.cost.passes()
        busy += _PRICE_OF_LINK_TIME * self.cost.link_seconds()
        return (self.seconds + busy * self.profiled.rates.asynchronous) * self.cost.aversion * (1 + price)

    @property
    def key(self) -> object:
        return key_of(self.strategies), self.bucketing

    @property
    def without_speed(self) -> Choice:
        return tuple(strategy for strategy in self.strategies if not strategy.for_speed)

    @property
    def essentials(self) -> Choice:
        """What it takes to run a pass at all."""
        return tuple(s for s in self.strategies if (s.profiled and not s.for_speed) or s.fetches_weights)

    def __str__(self) -> str:
        return f"{self.strategies}, bucketing {self.bucketing}, about {self.bytes} bytes and {self.seconds:.4f} s"


@dataclass(frozen=True)
class Space:
    """`fixed` are the profiled strategies. `sound` says whether strategies may be used together."""

    profiled: ProfiledStep
    fixed: Choice
    axes: Sequence[Axis]
    sound: Callable[[Choice], bool]

    def fastest(self, room: int, allowed: Callable[[Candidate], bool], bound: float) -> Candidate | None:
        """The best whose score is below `bound`."""
        switches = [axis for axis in self.axes if len(axis.options) <= 1]
        graded = sorted((axis for axis in self.axes if len(axis.options) > 1), key=lambda axis: len(axis.options))
        search = _Search(self, room, allowed, bound)
        # More of such a strategy can make a plan faster, which the search along its ladder would never see.
        shortcuts = [
            (option, [other for other in graded if other is not axis])
            for axis in graded
            if axis.ladder and axis.ladder[0].spares_copies and self.profiled.rates.asynchronous
            for option in dict.fromkeys([axis.ladder[0].default_option(axis.options), axis.ladder[-1]])
        ]
        for choice in self.choices(self.fixed, switches):
            for bucketing in BUCKETINGS:
                if Candidate.of(self.profiled, choice, bucketing).bucketing == bucketing:
                    search.explore(choice, bucketing, graded)
                    for option, others in shortcuts:
                        if self.sound((*choice, option)):
                            search.explore((*choice, option), bucketing, others)
        return search.best

    def leanest(self, allowed: Callable[[Candidate], bool], *, any_host: bool = False) -> Candidate | None:
        def end(axis: Axis) -> Axis:
            for option in reversed(axis.ladder):
                if any_host or Candidate.of(self.profiled, (*self.fixed, option), 1).fits_host:
                    return Axis([option, *axis.side_options], axis.required)
            return Axis(axis.side_options, axis.required)

        choices = self.choices(self.fixed, list(map(end, self.axes)))
        candidates = (Candidate.of(self.profiled, choice, bucketing) for choice in choices for bucketing in BUCKETINGS)
        found = [candidate for candidate in candidates if allowed(candidate) and (any_host or candidate.fits_host)]
        return min(found, key=lambda candidate: (candidate.bytes, candidate.score), default=None)

    def choices(self, chosen: Choice, axes: Sequence[Axis]) -> Iterator[Choice]:
        """Those with the most strategies come last."""
        if not axes:
            yield chosen
            return
        if not axes[0].required:
            yield from self.choices(chosen, axes[1:])
        for option in axes[0].options:
            if self.sound((*chosen, option)):
                yield from self.choices((*chosen, option), axes[1:])


@dataclass
class _Search:
    """Branch and bound over axes whose options get leaner and slower."""

    space: Space
    room: int
    allowed: Callable[[Candidate], bool]
    bound: float
    best: Candidate | None = None

    def explore(self, choice: Choice, bucketing: int, axes: Sequence[Axis]) -> bool:
        """Returns whether a leaner form of the last option chosen could still do better."""
        found = Candidate.of(self.space.profiled, choice, bucketing)
        if found.score >= self.bound or not found.fits_host:
            return False
        if found.bytes <= self.room and not any(axis.required for axis in axes) and self.allowed(found):
            self.best, self.bound = found, found.score
            return False
        if not axes or not self._may_fit(choice, bucketing, axes):
            return True
        axis, *rest = axes
        if not axis.required:
            self.explore(choice, bucketing, rest)
        if axis.ladder and self.space.sound((*choice, axis.ladder[-1])):
            first = bisect.bisect_left(axis.ladder, True, key=lambda o: self._may_fit((*choice, o), bucketing, rest))
            for option in axis.ladder[first:]:
                if not self.explore((*choice, option), bucketing, rest):
                    break
        for option in axis.side_options:
            if self.space.sound((*choice, option)):
                self.explore((*choice, option), bucketing, rest)
        return True

    def _may_fit(self, choice: Choice, bucketing: int, axes: Sequence[Axis]) -> bool:
        ends = list(self.space.choices(choice, [axis.ends for axis in axes]))
        return any(Candidate.of(self.space.profiled, end, bucketing).bytes <= self.room for end in reversed(ends))
