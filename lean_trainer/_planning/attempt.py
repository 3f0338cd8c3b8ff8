"""Looks for a plan under one limit: search, try, correct the estimate, and search again."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from lean_trainer._batches import Size
from lean_trainer._costs.machine import machine_for
from lean_trainer._errors import OtherRows, Unsuitable
from lean_trainer._job import Job
from lean_trainer._planning.catalogue import Catalogue, arithmetic
from lean_trainer._planning.rules import Rules
from lean_trainer._planning.sandbox import released, sandbox
from lean_trainer._planning.search import Candidate, Choice, Space
from lean_trainer._planning.split_proof import learn_weighting, prove_split
from lean_trainer._step import prepared

_log = logging.getLogger("lean_trainer")
_MOST_MISSES = 8
_TRIAL_PIECES = 4
#: An estimate this far above the measurement may have hidden a faster plan.
_SLACK = 0.04
#: A plan that is estimated this far above the limit is not worth a trial.
_HOPELESS = 1.5


@dataclass(frozen=True)
class Tried:
    candidate: Candidate
    peak: int


class Attempt:
    def __init__(self, job: Job, rules: Rules, batches: Sequence[Any], limit: int | None) -> None:
        self._job = job
        self._limit = limit
        self.batch = largest(batches)
        self.catalogue = Catalogue(job, rules, self.batch, limit)
        self._too_large: set[object] = set()
        self._proven = self._weighed = self._hoped = False

    def fastest(self, level: str, room: int) -> Tried | None:
        """The fastest plan whose trial stays inside `room`."""
        best: Tried | None = None
        self._hoped = False
        misses = refinements = shortfall = 0
        while misses < 2 * _MOST_MISSES:
            candidate = self._search(level, room - shortfall) if misses < _MOST_MISSES else None
            if best is not None and (candidate is None or candidate.score >= 0.98 * best.candidate.score):
                break
            candidate = candidate or self._last_hope(level, room)
            if candidate is None:
                break
            peak = self.trial(candidate, room)
            _log.debug(
                "tried %s: estimated %d bytes and %.4f s, measured %s of %d",
                candidate.strategies,
                candidate.bytes,
                candidate.seconds,
                peak,
                room,
            )
            if peak is None:
                if candidate.key in self._too_large:
                    if best is not None:
                        break
                    misses += 1
                    shortfall = self._shortfall(candidate, room, shortfall, misses)
                continue
            best = Tried(candidate, peak)
            overestimate = candidate.bytes - peak
            if shortfall or overestimate <= _SLACK * room or refinements == 2:
                break
            refinements += 1
            if overestimate < 0.25 * room or not self.catalogue.measure_whole(candidate.basis):
                candidate.basis.correction -= overestimate
        return best

    def _shortfall(self, candidate: Candidate, room: int, shortfall: int, misses: int) -> int:
        """How far below the limit to aim. Running out of memory shows that estimates are low, but not by how much."""
        if misses >= 2 and self.catalogue.measure_whole(candidate.basis):
            return shortfall
        return max(shortfall, room - candidate.bytes) + int(
            (candidate.bytes - candidate.floor_bytes) * 0.01 * 1.7**misses
        )

    def _search(self, level: str, room: int) -> Candidate | None:
        catalogue, machine = self.catalogue, machine_for(self._job.device)
        revision = catalogue.revision
        best: Candidate | None = None
        for variant in catalogue.variants(level):
            if best is not None and not catalogue.is_measured(variant):
                dtype = arithmetic(variant)
                if best.basis.profile.flops / machine.rate(dtype) * machine.slowdown(dtype) >= best.seconds:
                    continue  # Its matrix products alone would take longer.
            space = catalogue.space(variant, level)
            if catalogue.revision != revision:
                return self._search(level, room)
            if space is None:
                continue
            if best is None and (roomy := self._with_room_to_spare(space, room)):
                return roomy
            found = space.fastest(room, self.is_untried)
            if found is not None and (best is None or found.score < best.score):
                best = found
        return best

    def _with_room_to_spare(self, space: Space, room: int) -> Candidate | None:
        """If the step fits as it is, only what the user asked for is added, and in its usual form."""
        if any(not self.catalogue.is_required(s) and s._arithmetic() is None for s in space.fixed):
            return None
        if Candidate.of(space.basis, space.fixed, 0).bytes > room:
            return None
        demanded = [axis.options[0]._customary(axis.options) for axis in space.axes if axis.required]
        candidate = Candidate.of(space.basis, (*space.fixed, *demanded), 0)
        return candidate if candidate.bytes <= room and self.is_untried(candidate) else None

    def is_untried(self, candidate: Candidate) -> bool:
        return candidate.key not in self._too_large

    def leanest(self, level: str, *, untried: bool = True) -> Candidate | None:
        revision = None
        while revision != self.catalogue.revision:
            revision = self.catalogue.revision
            for variant in self.catalogue.variants(level):
                if revision == self.catalogue.revision:
                    self.catalogue.measure(variant)
        found = [
            candidate
            for space in self.catalogue.spaces(level)
            if (candidate := space.leanest(lambda c: not untried or self.is_untried(c)))
        ]
        return min(found, key=lambda c: (c.bytes - max(0, c.basis.correction), c.score), default=None)

    def _last_hope(self, level: str, room: int) -> Candidate | None:
        candidate = self.leanest(level)
        if candidate is None or candidate.floor_bytes > room:
            return None
        # One try is worth it against the estimate. More are only where estimates say that they fit.
        if candidate.bytes - candidate.basis.correction <= (1 if self._hoped else _HOPELESS) * room:
            self._hoped = True
            return candidate
        return self._last_hope(level, room) if self.catalogue.measure_whole(candidate.basis) else None

    def trial(self, candidate: Candidate, room: int | None) -> int | None:
        """The candidate's peak. None means that it is too large, or that what is on offer has changed."""
        if room is not None and candidate.floor_bytes > room:
            self._too_large.add(candidate.key)
            return None
        try:
            if self._learn_how_losses_add(candidate):
                peak = run_trial(self._job, candidate.strategies, candidate.grain, self.batch, room)
                return max(peak, candidate.floor_bytes)
        except torch.OutOfMemoryError:
            self._too_large.add(candidate.key)
        except Exception as error:
            self.catalogue.reject(candidate.strategies, released(error))
        return None

    def _learn_how_losses_add(self, candidate: Candidate) -> bool:
        job = self._job
        if candidate.piece_rows and not self._proven:
            try:
                smallest = self._prove(candidate, candidate.piece_rows)
            except Unsuitable:
                if job.cutter.guess_again(self.batch, lambda: self._is_provable(candidate)):
                    raise OtherRows from None
                raise
            self._proven = self._weighed = True
            if smallest > job.findings.smallest_piece:
                job.findings.smallest_piece = smallest
                self.catalogue.forget_options()
                return False
        if job.accumulate > 1 and not self._weighed:
            learn_weighting(job, _profiled(candidate), self.batch, self._limit)
            self._weighed = True
        return True

    def _is_provable(self, candidate: Candidate) -> bool:
        try:
            self._prove(candidate, candidate.piece_rows or 1)
        except (Unsuitable, torch.OutOfMemoryError):
            return False
        return True

    def _prove(self, candidate: Candidate, rows: int) -> int:
        try:
            return prove_split(self._job, _profiled(candidate), self.batch, rows, self._limit)
        except torch.OutOfMemoryError:
            if len(_profiled(candidate)) + 1 == len(candidate.strategies):
                raise
        # The comparison needs more rows than a piece has, so it may need the plan's other savings.
        return prove_split(self._job, candidate.strategies, self.batch, rows, self._limit)


def largest(batches: Sequence[Any]) -> Any:
    return max(batches, key=lambda batch: Size.of(batch).elements)


def run_trial(job: Job, strategies: Choice, grain: int, batch: Any, room: int | None) -> int:
    """The peak of a real step, beside the optimizer's state to come, without the update itself."""
    batches = [batch] * min(job.accumulate, 2)
    with ExitStack() as stack:
        with job.meter.measure(room and max(room, job.meter.room)):
            step = stack.enter_context(prepared(job, strategies, grain=grain, trial=True))
        with job.meter.measure(room) as reading, sandbox(job, step.setup, batches):
            step.most_pieces = _TRIAL_PIECES
            step.run(batches)
    return reading.peak


def _profiled(candidate: Candidate) -> Choice:
    return tuple(strategy for strategy in candidate.strategies if strategy.profiled)
