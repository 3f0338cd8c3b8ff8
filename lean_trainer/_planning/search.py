"""Finds the fastest and the leanest combination of options on one profile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lean_trainer._costs.cost import Basis, Cost
from lean_trainer._optim.layout import GRAINS
from lean_trainer._planning.plan import fidelity_of
from lean_trainer.strategies.base import FIDELITIES, Strategy

Choice = tuple[Strategy, ...]
# Within noise, the simpler and the truer plan wins.
_PRICE_OF_A_STRATEGY = 0.02
_PRICE_OF_A_LEVEL = 0.03


@dataclass(frozen=True)
class Axis:
    options: Sequence[Strategy]
    required: bool


@dataclass(frozen=True)
class Candidate:
    basis: Basis
    strategies: Choice
    grain: int
    bytes: int
    floor_bytes: int
    seconds: float
    piece_rows: int | None
    retryable: bool
    #: Plans that differ in this keep their weights or state in another format or place.
    layout: object

    @classmethod
    def of(cls, basis: Basis, strategies: Choice, grain: int) -> "Candidate":
        cost = Cost(basis)
        for strategy in strategies:
            strategy.estimate(cost)
        # These make sense only a bucket at a time.
        grain = max(grain, int(cost._in_backward or cost._offloaded > 0 or basis.narrow_gradient_bytes > 0))
        cost._grain = grain if basis.job.optimizer_facts(cost._replacement).separable else 0
        return cls(
            basis,
            strategies,
            cost._grain,
            cost._bytes(),
            cost._floor_bytes(),
            cost._seconds(),
            cost._piece_rows,
            not cost._in_backward,
            (basis.narrow_gradient_bytes, cost._offloaded),
        )

    @property
    def score(self) -> float:
        level = FIDELITIES.index(fidelity_of(self.strategies))
        return self.seconds * (
            1 + _PRICE_OF_A_STRATEGY * (len(self.strategies) + self.grain) + _PRICE_OF_A_LEVEL * level
        )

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

    def fastest(self, room: int, untried: Callable[[Candidate], bool]) -> Candidate | None:
        """Walks all axes but the longest, and bisects that one, whose options get leaner and slower."""
        *others, longest = sorted([Axis((), False), *self.axes], key=lambda axis: len(axis.options))
        best: Candidate | None = None

        def fits(candidate: Candidate) -> bool:
            return candidate.bytes <= room and untried(candidate)

        for choice in self._choices(self.fixed, others):
            for grain in GRAINS:
                found = Candidate.of(self.basis, choice, grain)
                if found.grain != grain or (best is not None and found.score >= best.score):
                    continue
                if longest.required or not fits(found):
                    usable = longest.options and self.sound((*choice, longest.options[-1]))
                    found = self._first(choice, grain, longest.options, fits) if usable else found
                    if not usable or not fits(found):
                        continue
                if best is None or found.score < best.score:
                    best = found
        return best

    def leanest(self, untried: Callable[[Candidate], bool]) -> Candidate | None:
        ends = [Axis(axis.options[-1:], axis.required) for axis in self.axes]
        candidates = [
            Candidate.of(self.basis, choice, grain) for choice in self._choices(self.fixed, ends) for grain in GRAINS
        ]
        return min(filter(untried, candidates), key=lambda candidate: (candidate.bytes, candidate.score), default=None)

    def _choices(self, chosen: Choice, axes: Sequence[Axis]) -> Iterator[Choice]:
        if not axes:
            yield chosen
            return
        if not axes[0].required:
            yield from self._choices(chosen, axes[1:])
        for option in axes[0].options:
            if self.sound((*chosen, option)):
                yield from self._choices((*chosen, option), axes[1:])

    def _first(
        self, choice: Choice, grain: int, options: Sequence[Strategy], fits: Callable[[Candidate], bool]
    ) -> Candidate:
        low, high = 0, len(options) - 1
        found = Candidate.of(self.basis, (*choice, options[high]), grain)
        while low < high and fits(found):
            middle = (low + high) // 2
            candidate = Candidate.of(self.basis, (*choice, options[middle]), grain)
            if fits(candidate):
                high, found = middle, candidate
            else:
                low = middle + 1
        return found
