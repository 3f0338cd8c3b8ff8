"""The plans near a chosen one, costed on the profiles that planning has made. None of them is tried."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.cost import Cost
from lean_trainer._errors import DoubleBackward, Uninvited, Unsuitable, summary
from lean_trainer._planning.attempt import Attempt
from lean_trainer._planning.catalogue import Measured
from lean_trainer._planning.profiling import profile_like
from lean_trainer._planning.rules import conflict
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.search import Axis, Candidate, Choice
from lean_trainer.strategies.base import Strategy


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
    """Without what trials have added for its profile, which others have not had."""
    return max(candidate.bytes - candidate.basis.correction, candidate.cost._floor_bytes())


class Alternatives:
    def __init__(self, attempt: Attempt, chosen: Candidate, level: str) -> None:
        self.chosen = chosen.again()
        self._attempt, self._catalogue, self._level = attempt, attempt.catalogue, level
        self._axes: dict[Basis, Sequence[Axis]] = {}
        #: The catalogue's profiles, and those that only the report has asked for.
        self.profiles = list(attempt.catalogue.measured.values())

    def axes(self, entry: Measured) -> Sequence[Axis]:
        """The options that the search had on a profile."""
        assert entry.basis is not None
        if entry.basis not in self._axes:
            self._axes[entry.basis] = ()
            if any(entry is known for known in self._catalogue.measured.values()):
                with suppress(Exception):  # A given plan has run without them, and goes on without them.
                    space = self._catalogue.space(entry.strategies, self._level)
                    self._axes[entry.basis] = space.axes if space else ()
        return self._axes[entry.basis]

    def options(self, strategy: Strategy, basis: Basis) -> Sequence[Strategy]:
        """At any fidelity. Raises `Unsuitable`, or whatever a strategy of the user's own does."""
        entries = (entry for entry in self.profiles if entry.basis is basis)
        offered = [o for entry in entries for axis in self.axes(entry) for o in axis.options if o.name == strategy.name]
        if offered or strategy._fixed:
            return offered or [strategy]
        return self._catalogue.current(strategy).options(
            self._catalogue.situation(None if strategy.profiled else basis)
        )

    def cost(self, basis: Basis, strategies: Choice, grain: int) -> Candidate | None:
        """None where that would mean measuring another optimizer, or where a user's estimate fails."""
        with suppress(Exception):
            if any(strategy._permanent for strategy in strategies):
                probe = Cost(basis)
                for strategy in strategies:
                    strategy.estimate(probe)
                if probe._replacement not in basis._facts:
                    return None
            candidate = Candidate.of(basis, strategies, grain)
            return candidate if candidate.seconds > 0 else None
        return None

    def rivals(self, option: Strategy) -> Choice:
        """Those in the plan that it could only replace."""
        others = (strategy for strategy in self.chosen.strategies if strategy.name != option.name)
        return tuple(s for s in others if conflict((s, option), ()) or (s._spreads and option._spreads))

    def toggled(self, option: Strategy) -> Choice:
        """The plan without a strategy that it has, or with one that it lacks."""
        dropped = {option.name, *(rival.name for rival in self.rivals(option))}
        kept = tuple(strategy for strategy in self.chosen.strategies if strategy.name not in dropped)
        return kept if self.has(option) else (*kept, option)

    def has(self, option: Strategy) -> bool:
        return any(strategy.name == option.name for strategy in self.chosen.strategies)

    def compare(self, option: Strategy) -> Comparison | None:
        """None also for a step without the ranks' exchange, which would be another training."""
        if any(s._spreads and not s._idle for s in self.chosen.strategies) > any(
            s._spreads for s in self.toggled(option)
        ):
            return None
        if other := self._costed(self.toggled(option)):
            return Comparison(self.chosen, other) if self.has(option) else Comparison(other, self.chosen)
        return self._compare_alone(option) if option.profiled else None

    def _compare_alone(self, option: Strategy) -> Comparison | None:
        """From any two profiles that differ only in that strategy."""
        for entry in sorted(self.profiles, key=lambda entry: len(entry.strategies)):
            rest = tuple(strategy for strategy in entry.strategies if strategy.name != option.name)
            if entry.basis and len(rest) < len(entry.strategies):
                using, lacking = self.cost(entry.basis, entry.strategies, 0), self._costed(rest, grain=0)
                if using and lacking:
                    base = f"a step with only {' and '.join(s.name for s in rest)}" if rest else "the plain step"
                    return Comparison(using, lacking, f"against {base}")
        return None

    def profile_of(self, strategies: Iterable[Strategy]) -> Measured | None:
        wanted = [strategy for strategy in strategies if strategy.profiled]
        found = [entry for entry in self.profiles if _names(entry.strategies) == _names(wanted)]
        forms = set(map(repr, wanted))
        return max(found, key=lambda e: (e.basis is not None, forms == set(map(repr, e.strategies))), default=None)

    def bare(self, option: Strategy) -> Choice:
        """The plan with neither a strategy nor its rivals."""
        return tuple(strategy for strategy in self.toggled(option) if strategy.name != option.name)

    def compare_with_bare(self, option: Strategy) -> Comparison | None:
        """What a strategy does by itself, where the plan has a rival of it."""
        using, lacking = self._costed(self.toggled(option)), self._costed(self.bare(option))
        return Comparison(using, lacking) if using and lacking else self._compare_alone(option)

    def add_profiles(self, option: Strategy) -> None:
        """Profiles the plan with that strategy and without it, unless the search has."""
        for strategies in (self.toggled(option), self.bare(option)):
            # Compiled code has no profile of its own. Such a plan is compared without it.
            profiled = tuple(s for s in strategies if s.profiled and (s._traced() or s._idle))
            if self.profile_of(profiled) is None:
                with suppress(DoubleBackward, Uninvited):
                    self.profiles.append(self._profiled(profiled, (), option))

    def _profiled(self, strategies: Choice, aids: Choice, option: Strategy) -> Measured:
        try:
            return Measured(strategies, profile_like(self.chosen.basis, (*strategies, *aids), self._attempt.batch))
        except Exception as error:
            entry = Measured(strategies, error=released(error))
            amended = option in strategies and not entry.lacked_room and option._amended(error, required=False)
        if amended:
            return self._profiled(tuple(amended if s is option else s for s in strategies), aids, amended)
        fetchers = tuple(strategy for strategy in self.chosen.strategies if strategy._fetches and not strategy._idle)
        return self._profiled(strategies, fetchers, option) if entry.lacked_room and fetchers and not aids else entry

    def failure(self, option: Strategy) -> Exception | None:
        """What stopped the profile of the plan with that strategy toggled, or one of it alone."""
        entries = (self.profile_of(choice) for choice in (self.toggled(option), *[(option,)] * (not self.has(option))))
        return next((entry.error for entry in entries if entry and entry.error), None)

    def _costed(self, strategies: Choice, grain: int | None = None) -> Candidate | None:
        if grain is None:  # Buckets that only a strategy has called for go with it.
            implied = Candidate.of(self.chosen.basis, self.chosen.strategies, 0).grain
            grain = self.chosen.grain * (self.chosen.grain > implied)
        if _names(s for s in strategies if s.profiled) == _names(s for s in self.chosen.strategies if s.profiled):
            return self.cost(self.chosen.basis, strategies, grain)
        entry = self.profile_of(strategies)
        if entry is None or entry.basis is None:
            return None
        try:
            carried = tuple(self._counterpart(s, entry.basis) for s in strategies if not s.profiled)
        except Exception:
            return None
        return self.cost(entry.basis, (*entry.strategies, *carried), grain)

    def _counterpart(self, option: Strategy, basis: Basis) -> Strategy:
        """An option may name what only its own profile has, so another profile's takes its place."""
        there = self.options(option, basis)
        if same := next((other for other in there if repr(other) == repr(option)), None):
            return same
        here = list(map(repr, self.options(option, self.chosen.basis)))
        return there[round((len(there) - 1) * here.index(repr(option)) / max(1, len(here) - 1))]


def reason_of(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "not even a profile on a few rows fits the budget"
    return error.reason if isinstance(error, Unsuitable) else f"the step fails ({summary(error)})"


def _names(strategies: Iterable[Strategy]) -> frozenset[str]:
    return frozenset(strategy.name for strategy in strategies)
