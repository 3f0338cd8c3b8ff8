"""The plans that a run has made for one kind of step, and what is known of the sizes that each can take."""

from dataclasses import dataclass, field

from lean_trainer._batches import Size
from lean_trainer._planning.plan import Plan

#: Batches of half the planned size get a plan of their own once this many have come.
_SMALL_BATCHES = 4
#: Moving a card's weights and state takes longer than a step, so it waits for this many batches that would gain.
_PATIENCE = 4


@dataclass(eq=False)
class Entry:
    plan: Plan
    planned_for: Size
    fitted: list[Size]
    failed: list[Size] = field(default_factory=list)
    steps: int = 0
    small_batches: int = 0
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

    def is_outgrown_by_small(self, size: Size) -> bool:
        """True once, when enough batches have been far smaller than the plan had to make room for."""
        is_small = 2 * size.elements <= self.planned_for.elements and self.plan._strained
        self.small_batches += is_small
        return is_small and self.small_batches == _SMALL_BATCHES


@dataclass
class Repertoire:
    #: From the fastest to the leanest.
    entries: list[Entry] = field(default_factory=list)
    _forgone: int = 0

    def choose(self, size: Size, layout: object) -> Entry | None:
        """`layout` is that of the plan in force, if leaving it would be slow."""
        possible = [entry for entry in self.entries if entry.may_fit(size)]
        if not possible:
            return None
        nearest = next((entry for entry in possible if entry.plan._layout == layout), possible[0])
        self._forgone = 0 if nearest is possible[0] else self._forgone + 1
        return possible[0] if self._forgone >= _PATIENCE else nearest
