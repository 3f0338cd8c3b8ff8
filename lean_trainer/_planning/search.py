"""Finds the fastest and the leanest combination of options on one profile."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.cost import Cost
from lean_trainer._optim.layout import GRAINS, Keeping
from lean_trainer._planning.plan import fidelity_of
from lean_trainer.strategies.base import FIDELITIES, Strategy

Choice = tuple[Strategy, ...]
# Within noise, the simpler and the truer plan wins.
_PRICE_OF_A_STRATEGY = {False: 0.02, True: 0.01}
_PRICE_OF_A_LEVEL = 0.03
#: Where the host or the link sets the pace, the plan with less arithmetic suffers less from their jitter.
_PRICE_OF_DEVICE_TIME = 0.1
#: The host's other work can halve the link's rate for seconds, and then copies that were hidden are not.
_PRICE_OF_LINK_TIME = 0.1
#: Pieces of two sizes are compiled twice.
_PRICE_OF_UNEVEN_PIECES = 0.1


@dataclass(frozen=True)
class Axis:
    options: Sequence[Strategy]
    required: bool

    @cached_property
    def ladder(self) -> list[Strategy]:
        return [option for option in self.options if not option._aside]

    @cached_property
    def asides(self) -> list[Strategy]:
        return [option for option in self.options if option._aside]

    @cached_property
    def ends(self) -> "Axis":
        return Axis([*self.ladder[-1:], *self.asides], self.required)


@dataclass(frozen=True)
class Candidate:
    strategies: Choice
    cost: Cost
    bytes: int

    @classmethod
    def of(cls, basis: Basis, strategies: Choice, grain: int) -> "Candidate":
        cost = Cost(basis)
        for strategy in strategies:
            strategy.estimate(cost)
        # These make sense only a bucket at a time.
        grain = max(grain, int(cost._in_backward or cost._keeping != Keeping() or basis.narrow_gradient_bytes > 0))
        cost._grain = grain if basis.facts(cost._replacement).separable else 0
        return cls(strategies, cost, cost._bytes())

    def again(self) -> "Candidate":
        """With all that has been measured since."""
        return Candidate.of(self.basis, self.strategies, self.grain)

    @property
    def basis(self) -> Basis:
        return self.cost._basis

    @property
    def grain(self) -> int:
        return self.cost._grain

    @property
    def fits_host(self) -> bool:
        needed = self.cost._host_bytes()
        return not needed or needed <= self.basis.host_room

    @cached_property
    def seconds(self) -> float:
        return self.cost._seconds()

    @cached_property
    def score(self) -> float:
        price = _PRICE_OF_A_STRATEGY[self.basis.machine.asynchronous] * (len(self.strategies) + self.grain)
        price += _PRICE_OF_A_LEVEL * FIDELITIES.index(fidelity_of(self.strategies))
        price += _PRICE_OF_UNEVEN_PIECES * bool(self.basis.mode and self.basis.rows % self.cost._pieces()[0])
        busy = _PRICE_OF_DEVICE_TIME * self.cost._times().device * self.cost._passes()
        busy += _PRICE_OF_LINK_TIME * self.cost._link_seconds()
        return (self.seconds + busy * self.basis.machine.asynchronous) * self.cost._aversion * (1 + price)

    @property
    def key(self) -> object:
        return frozenset(map(repr, self.strategies)), self.grain


@dataclass(frozen=True)
class Space:
    """`fixed` are the profiled strategies. `sound` says whether strategies may be used together."""

    basis: Basis
    fixed: Choice
    axes: Sequence[Axis]
    sound: Callable[[Choice], bool]

    def fastest(self, room: int, allowed: Callable[[Candidate], bool], bound: float) -> Candidate | None:
        """The best whose score is below `bound`."""
        switches = [axis for axis in self.axes if len(axis.options) <= 1]
        dials = sorted((axis for axis in self.axes if len(axis.options) > 1), key=lambda axis: len(axis.options))
        search = _Search(self, room, allowed, bound)
        for choice in self.choices(self.fixed, switches):
            for grain in GRAINS:
                if Candidate.of(self.basis, choice, grain).grain == grain:
                    search.explore(choice, grain, dials)
        return search.best

    def leanest(self, allowed: Callable[[Candidate], bool], *, any_host: bool = False) -> Candidate | None:
        def end(axis: Axis) -> Axis:
            ends = (
                o for o in reversed(axis.ladder) if any_host or Candidate.of(self.basis, (*self.fixed, o), 1).fits_host
            )
            return Axis([*itertools.islice(ends, 1), *axis.asides], axis.required)

        choices = self.choices(self.fixed, list(map(end, self.axes)))
        candidates = (Candidate.of(self.basis, choice, grain) for choice in choices for grain in GRAINS)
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

    def explore(self, choice: Choice, grain: int, axes: Sequence[Axis]) -> bool:
        """Returns whether a leaner form of the last option chosen could still do better."""
        found = Candidate.of(self.space.basis, choice, grain)
        if found.score >= self.bound or not found.fits_host:
            return False
        if found.bytes <= self.room and not any(axis.required for axis in axes) and self.allowed(found):
            self.best, self.bound = found, found.score
            return False
        if not axes or not self._may_fit(choice, grain, axes):
            return True
        axis, *rest = axes
        if not axis.required:
            self.explore(choice, grain, rest)
        if axis.ladder and self.space.sound((*choice, axis.ladder[-1])):
            first = bisect.bisect_left(axis.ladder, True, key=lambda o: self._may_fit((*choice, o), grain, rest))
            for option in axis.ladder[first:]:
                if not self.explore((*choice, option), grain, rest):
                    break
        for option in axis.asides:
            if self.space.sound((*choice, option)):
                self.explore((*choice, option), grain, rest)
        return True

    def _may_fit(self, choice: Choice, grain: int, axes: Sequence[Axis]) -> bool:
        ends = list(self.space.choices(choice, [axis.ends for axis in axes]))
        return any(Candidate.of(self.space.basis, end, grain).bytes <= self.room for end in reversed(ends))
