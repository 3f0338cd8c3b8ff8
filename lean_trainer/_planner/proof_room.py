"""Estimates the memory for showing that a batch can be split. That takes two rows, though a microbatch may have one."""

import numpy as np

from lean_trainer._planner.candidates import Candidate, Choice, key_of
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.trace import NEVER

#: The share of an estimated working set that is taken for certain.
_CERTAIN = 0.9


class ProofRoom:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._least: dict[ProfiledStep, float] = {}
        self._failed: set[object] = set()
        #: A plan that has run on whole batches, by its essentials.
        self._ran_whole: dict[object, Choice] = {}

    def note_run(self, candidate: Candidate) -> None:
        if not candidate.cost.microbatch_rows:
            self._ran_whole[key_of(candidate.essentials)] = candidate.without_speed

    def roomy_choices(self, candidate: Candidate) -> list[Choice]:
        """Under which the activations can stay on the device: the essentials, the plan, and one that has run whole."""
        essentials, everything = candidate.essentials, candidate.without_speed
        options = (essentials, everything) if len(essentials) + 1 < len(everything) else (essentials,)
        found = [strategies for strategies in options if self._suffices_under(candidate, strategies)]
        whole = self._ran_whole.get(key_of(essentials))
        return [*found, whole] if whole else found

    def _suffices_under(self, candidate: Candidate, strategies: Choice) -> bool:
        """With the activations that these of its strategies leave on the device."""
        profiled = candidate.profiled
        cost = Candidate.of(profiled, strategies, 0).cost
        peaks = profiled.profile.peaks(cost.recomputed, 2 / profiled.rows, "freed", cost.activation_quota)
        return self._limit is None or _weight_bytes(candidate) + max(peaks) <= self._limit

    def may_suffice(self, candidate: Candidate) -> bool:
        """With the activations outside the budget."""
        if (profiled := candidate.profiled) not in self._least:
            self._least[profiled] = _CERTAIN * _working_set(profiled)
        fits = self._limit is None or _weight_bytes(candidate) + self._least[profiled] <= self._limit
        return fits and _setting(candidate) not in self._failed

    def note_lack(self, candidate: Candidate) -> None:
        self._failed.add(_setting(candidate))


def bytes_for_proof(candidate: Candidate) -> int:
    """With the activations outside the budget. It is 0 for a plan that splits nothing."""
    profiled = candidate.profiled
    if not candidate.cost.microbatch_rows:
        return 0
    return int(profiled.foreign_bytes + _weight_bytes(candidate) + _working_set(profiled))


def _weight_bytes(candidate: Candidate) -> int:
    return candidate.profiled.weight_bytes - candidate.cost.update().offloaded_weights


def _working_set(profiled: ProfiledStep) -> float:
    """The peak of a backward pass on two rows that has each saved tensor only while it uses it."""
    trace, sizes = profiled.profile.trace, profiled.profile.sizes(2 / max(2, profiled.rows))
    lives = [
        (at, made.born, made.freed) for at, made in enumerate(trace.allocations) if made.born > trace.backward_start
    ]
    lives += {(s.allocation, s.unpacked, s.released) for s in trace.saves if trace.backward_start < s.unpacked < NEVER}
    changes = np.zeros(len(trace.ops) + 1)
    for allocation, start, end in lives:
        changes[start] += sizes[allocation]
        changes[min(end, len(trace.ops))] -= sizes[allocation]
    return float(changes.cumsum().max())


def _setting(candidate: Candidate) -> object:
    """Plans that agree in this have the same room for it."""
    cost = candidate.cost
    recomputed = cost.recomputed if candidate.profiled.job.facts.double_backward else bool(cost.recomputed)
    return candidate.profiled, recomputed, cost.placement.offloaded_weights
