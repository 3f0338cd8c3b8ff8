"""The plans that a run has made for one kind of step, and what is known of the sizes that each can take."""

import math
from dataclasses import dataclass, field

from lean_trainer._core.trees import Size
from lean_trainer._planner.plan import Plan

#: Batches of half the planned size get a plan of their own once this many have come.
_SMALL_BATCHES = 4
#: Moving weights and state takes longer than a step, so a switch of plans waits for this many batches that would gain.
_SWITCH_AFTER = 4
#: After a switch that had to be undone within so many batches, the next waits so many times as long.
_SHORT_STAY, _BACK_OFF = 64, 4


@dataclass(eq=False)
class CachedPlan:
    plan: Plan
    planned_for: Size
    fitted: list[Size]
    failed: list[Size] = field(default_factory=list)
    steps: int = 0
    small_batches: float = 0
    #: False for one from a checkpoint, until it has had its checks and its trial.
    confirmed: bool = True

    def has_fitted(self, size: Size) -> bool:
        return any(size.within(known) for known in self.fitted)

    def may_fit(self, size: Size) -> bool:
        return not any(known.within(size) for known in self.failed)

    def note_fit(self, size: Size) -> None:
        self.steps += 1
        if not self.has_fitted(size):
            self.fitted = [*(known for known in self.fitted[-63:] if not known.within(size)), size]

    def is_small(self, size: Size) -> bool:
        return 2 * size.elements <= self.planned_for.elements

    def is_repaid(self, size: Size, steps: int) -> bool:
        """Whether to try a strategy for speed that the plan has put off. That waits a while for a large batch."""
        needed = self.plan.repaid_from
        return needed is not None and steps >= needed * (1 + self.is_small(size))

    def is_outgrown_by_small(self, size: Size, weight: float) -> bool:
        """True once, when enough batches have been far smaller than the plan had to make room for."""
        before = self.small_batches
        self.small_batches += weight if self.plan.strained and self.is_small(size) else 0
        return before < _SMALL_BATCHES <= self.small_batches


@dataclass
class PlanCache:
    #: From the fastest to the leanest.
    entries: list[CachedPlan] = field(default_factory=list)
    _missed: int = 0
    _switch_after: int = _SWITCH_AFTER
    #: The batches since the last switch to a faster plan, until one is forced.
    _stay: float = math.inf

    @property
    def eagerness(self) -> float:
        """Falls from 1 while the batches' sizes swing too fast for a switch to pay."""
        return _SWITCH_AFTER / self._switch_after

    def choose(self, size: Size, layout: object) -> CachedPlan | None:
        """`layout` is that of the active plan, if leaving it would be slow."""
        possible = [entry for entry in self.entries if entry.may_fit(size)]
        nearest = next((entry for entry in possible if entry.plan.layout == layout), None)
        if nearest is None:
            self._switch_after *= _BACK_OFF if layout is not None and self._stay < _SHORT_STAY else 1
            self._missed, self._stay = 0, math.inf
            return next(iter(possible), None)
        self._stay += 1
        self._missed = 0 if nearest is possible[0] else self._missed + 1
        if self._missed < self._switch_after:
            return nearest
        self._missed = self._stay = 0
        return possible[0]

    def drop_conflicts_with(self, trait: str) -> None:
        self.entries = [e for e in self.entries if not any(trait in s.conflicts for s in e.plan.strategies)]

    def put_ahead(self, entry: CachedPlan, other: CachedPlan) -> None:
        """Prefers a plan that was made for speed to the one that it takes batches from."""
        self.entries.remove(entry)
        self.entries.insert(self.entries.index(other), entry)
        self._stay = 0
