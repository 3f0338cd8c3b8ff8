"""Looks for a plan under one limit: search, try, correct the estimate, and search again."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lean_trainer._batches import Size, form_of
from lean_trainer._costs.machine import machine_for
from lean_trainer._errors import StartOver, Unsuitable, summary
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._memory.meter import Reading
from lean_trainer._planning.catalogue import Catalogue, arithmetic
from lean_trainer._planning.plan import fidelity_of
from lean_trainer._planning.rules import Rules
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.search import Candidate, Choice, Space
from lean_trainer._planning.split_proof import learn_weighting, prove_split
from lean_trainer._planning.trials import largest, run_trial

_log = logging.getLogger("lean_trainer")
_MOST_MISSES = 8
#: An estimate this far above the measurement may have hidden a faster plan.
_SLACK = 0.04
#: A plan that is estimated this far above the limit is not worth a trial.
_HOPELESS = 1.5
#: If the step fits a card as it is, another plan must be this much faster to replace it.
_UNPROVOKED = 0.9


@dataclass(frozen=True)
class Tried:
    candidate: Candidate
    peak: int
    #: A step's time, if a trial has been timed.
    seconds: float | None = None

    @property
    def score(self) -> float:
        now = self.candidate.again()
        return now.score * (self.seconds or now.seconds) / now.seconds


class Attempt:
    def __init__(self, job: Job, rules: Rules, batches: Sequence[Any], limit: int | None) -> None:
        self.job = job
        self.batch = largest(batches)
        self.catalogue = Catalogue(job, rules, self.batch, limit)
        self._batches = batches
        self._limit = limit
        self._too_large: set[object] = set()
        self._peaks: dict[object, int] = {}
        #: What the last trial of each candidate measured.
        self.readings: dict[object, Reading] = {}
        self._shortfalls: dict[object, int] = {}
        self._timed: set[object] = set()
        #: The pieces and formats that code has been compiled for, and how many such it is worth compiling.
        self.compiled_for: set[object] = set()
        self.most_compilations = 1
        self._miscompiled: set[object] = set()
        self._proven = self._weighed = self._hoped = False

    def step_seconds(self, tried: Tried) -> float:
        """For a step of batches like these. Trials and estimates take each to be as large as the largest."""
        cost, seconds = tried.candidate.cost, tried.seconds or tried.candidate.seconds
        most, estimate = max(1, Size.of(self.batch).elements), cost._seconds()

        def filled_with(batch: Any) -> float:
            share = max(1, Size.of(batch).elements) / most
            # Fewer rows make fewer pieces, and shorter rows make smaller ones.
            pieces = cost._pieces(self.job.cutter.rows(batch))[0] if cost._piece_rows else 1
            return cost._seconds(passes=pieces * self.job.accumulate, share=share * cost._pieces()[0] / pieces)

        return seconds * statistics.fmean(map(filled_with, self._batches)) / estimate if estimate else seconds

    def fastest(self, level: str, room: int, ceiling: float = math.inf) -> Tried | None:
        """The fastest plan whose trial stays inside `room`, of those whose estimated score is under `ceiling`."""
        found = self._fastest(level, room, ceiling)
        if found is None and ceiling == math.inf and not self.catalogue.added and self.catalogue.call_up_last_resorts():
            found = self._fastest(level, room, ceiling)
        return found

    def _fastest(self, level: str, room: int, ceiling: float) -> Tried | None:
        best: Tried | None = None
        self._hoped = False
        terms = level, room, tuple(self.catalogue.added), self.catalogue.desperate
        misses, refinements, shortfall = 0, 0, self._shortfalls.get(terms, 0)
        while misses < 2 * _MOST_MISSES:
            candidate = self.search(level, room - shortfall, ceiling) if misses < _MOST_MISSES else None
            if best is not None and (candidate is None or candidate.score >= 0.98 * best.score):
                break
            candidate = candidate or (self._last_hope(level, room) if ceiling == math.inf else None)
            if candidate is None or candidate.score >= ceiling:
                break
            peak = self.trial(candidate, room)
            _log.debug(
                "tried %s, grain %d: estimated %d bytes and %.4f s, measured %s of %d",
                *(candidate.strategies, candidate.grain, candidate.bytes, candidate.seconds, peak, room),
            )
            if peak is None:
                if candidate.key in self._too_large:
                    misses += 1
                    shortfall = self._shortfalls[terms] = self._shortfall(candidate, room, shortfall, misses)
                    if best is not None:
                        break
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
        passing = candidate.bytes - candidate.cost._floor_bytes()
        return max(shortfall, room - candidate.bytes) + int(passing * 0.01 * 1.7**misses)

    def search(self, level: str, room: int, ceiling: float = math.inf) -> Candidate | None:
        """The best by the estimates alone, if its score is under `ceiling`."""
        catalogue, asynchronous = self.catalogue, machine_for(self.job.device).asynchronous
        revision = catalogue.revision
        best: Candidate | None = None
        bound = ceiling
        for variant in catalogue.variants(level):
            if not catalogue.is_measured(variant) and self._is_needless(variant, best, ceiling):
                continue
            space = catalogue.space(variant, level)
            if catalogue.revision != revision:
                return self.search(level, room, ceiling)
            if space is None:
                continue
            if best is None and (roomy := self._with_room_to_spare(space, room)):
                if not asynchronous or any(axis.required and not axis.options[0]._spreads for axis in space.axes):
                    return roomy
                best, bound = roomy, min(bound, _UNPROVOKED * roomy.score)
            if found := space.fastest(room, self._is_allowed, bound):
                best, bound = found, found.score
        return best

    def _is_needless(self, variant: Choice, best: Candidate | None, ceiling: float) -> bool:
        """Whether a variant can be passed over without the time of a profile."""
        catalogue, machine, dtype = self.catalogue, machine_for(self.job.device), arithmetic(variant)
        bare = tuple(strategy for strategy in variant if strategy.name not in catalogue.added)
        if (catalogue.added or ceiling < math.inf) and not catalogue.is_measured(bare):
            return True  # The search that found the plan to beat has passed it over.
        if best is None:
            return False
        if catalogue.desperate and best.cost._keeping.away:
            return True  # The leanest come first, and each profile would stream the whole model.
        if catalogue.is_wasteful(variant) and any(strategy._narrows for strategy in best.strategies):
            catalogue.wasteful.update(strategy.name for strategy in variant if strategy._arithmetic())
            return True
        products = best.basis.profile.flops / machine.rate(dtype) * machine.slowdown(dtype)
        return products >= best.seconds * best.cost._aversion

    def _with_room_to_spare(self, space: Space, room: int) -> Candidate | None:
        """If the step fits as it is, only what the user asked for is added, and in its usual form."""
        if any(self.catalogue.is_a_burden(strategy) for strategy in space.fixed):
            return None
        if Candidate.of(space.basis, space.fixed, 0).bytes > room:
            return None
        demanded = [axis.options[0]._customary(axis.options) for axis in space.axes if axis.required]
        candidate = Candidate.of(space.basis, (*space.fixed, *demanded), 0)
        if link.is_remote(self.job.device) and not self.job.state.phase and fidelity_of(space.fixed) != "exact":
            # On large weights the Adam kernel, which comes with buckets, is faster than the optimizer's own.
            candidate = min(candidate, Candidate.of(space.basis, candidate.strategies, 1), key=lambda c: c.score)
        return candidate if candidate.bytes <= room and candidate.fits_host and self._is_allowed(candidate) else None

    def _is_allowed(self, candidate: Candidate) -> bool:
        if "fused" in candidate.basis.mode:
            code = _compilation(candidate)
            if code in self._miscompiled or len(self.compiled_for | {code}) > self.most_compilations:
                return False
        return candidate.key not in self._too_large and _outline(candidate) not in self._too_large

    def leanest(self, level: str, *, untried: bool = True, any_host: bool = False) -> Candidate | None:
        revision = None
        while revision != self.catalogue.revision:
            revision = self.catalogue.revision
            for variant in self.catalogue.variants(level):
                if revision == self.catalogue.revision:
                    self.catalogue.measure(variant)
        found = [
            candidate
            for space in self.catalogue.spaces(level)
            if (candidate := space.leanest(lambda c: not untried or self._is_allowed(c), any_host=any_host))
        ]
        return min(found, key=lambda c: (c.bytes - max(0, c.basis.correction), c.score), default=None)

    def least_peak(self, level: str) -> int | None:
        """A plan that passes its estimate may leave another the leanest, so that one is tried too."""
        peaks: list[int] = []
        while len(peaks) < _MOST_MISSES and (leanest := self.leanest(level)):
            if peaks and leanest.bytes >= (1 - _SLACK) * min(peaks):
                break
            if peak := self.trial(leanest, None):
                peaks.append(peak)
                self._too_large.add(leanest.key)
                _log.debug("%s: estimated %d bytes, measured %d", leanest.strategies, leanest.bytes, peak)
        return min(peaks, default=None)

    def _last_hope(self, level: str, room: int) -> Candidate | None:
        candidate = None if self.catalogue.added else self.leanest(level)
        if candidate is None or candidate.cost._floor_bytes() > room:
            return None
        # One try is worth it against the estimate. More are only where estimates say that they fit.
        if candidate.bytes - candidate.basis.correction <= (1 if self._hoped else _HOPELESS) * room:
            self._hoped = True
            return candidate
        return self._last_hope(level, room) if self.catalogue.measure_whole(candidate.basis) else None

    def trial(self, candidate: Candidate, room: int | None) -> int | None:
        """The candidate's peak. None means that it is too large, or that what is on offer has changed."""
        floor = candidate.cost._floor_bytes()
        if room is not None and floor > room:
            self._too_large.add(candidate.key)
            return None
        code = _compilation(candidate) if "fused" in candidate.basis.mode else None
        another = False
        try:
            if (candidate.key, room) not in self._peaks and self.learn_how_losses_add(candidate):
                timing = self.job.device.type == "cuda" and candidate.basis not in self._timed
                if another := bool(code and self.compiled_for and code not in self.compiled_for):
                    self._count_compilation(code)  # Its time is spent, whatever comes of it.
                reading = run_trial(self.job, candidate.strategies, candidate.grain, self.batch, room, timing=timing)
                self._timed.add(candidate.basis)
                self._peaks[candidate.key, room] = max(reading.peak, floor)
                self.readings[candidate.key] = reading
                if code:
                    self._count_compilation(code)
        except torch.OutOfMemoryError:
            self._too_large.add(candidate.key)
            if link.is_remote(self.job.device):
                self._too_large.add(_outline(candidate))
        except Exception as error:
            released(error)
            if another:  # The code that was compiled before still works.
                self._miscompiled.add(code)
                _log.debug("could not compile %s: %s", candidate.strategies, summary(error))
            else:
                self.catalogue.reject(candidate.strategies, error)
        return self._peaks.get((candidate.key, room))

    def _count_compilation(self, code: object) -> None:
        self.compiled_for.add(code)
        self.most_compilations = max(self.most_compilations, len(self.compiled_for))

    def learn_how_losses_add(self, candidate: Candidate) -> bool:
        """False if that has changed what is on offer."""
        job = self.job
        # A last batch of one row cannot show again what the run that is being resumed has shown.
        self._proven |= candidate.basis.rows == 1 and job.findings.weighting is not None
        if candidate.cost._piece_rows and not self._proven:
            try:
                smallest = self._prove(candidate)
            except Unsuitable:
                if job.cutter.guess_again(self.batch, lambda: self._is_provable(candidate)):
                    raise StartOver from None
                raise
            self._proven = self._weighed = True
            if smallest > job.findings.smallest_piece:
                job.findings.smallest_piece = smallest
                self.catalogue.forget_options()
                return False
        if (job.accumulate > 1 or job.world.joined) and not self._weighed:
            learn_weighting(job, _plainest(candidate), self.batch, self._limit)
            self._weighed = True
        return True

    def _is_provable(self, candidate: Candidate) -> bool:
        try:
            self._prove(candidate)
        except (Unsuitable, torch.OutOfMemoryError):
            return False
        return True

    def _prove(self, candidate: Candidate) -> int:
        """On the largest batch, and on one of each other structure among those of the step."""
        others = {form_of(batch): batch for batch in self._batches if self.job.cutter.rows(batch) > 1}
        others.pop(form_of(self.batch), None)
        return max(self._prove_on(batch, candidate) for batch in (*others.values(), self.batch))

    def _prove_on(self, batch: Any, candidate: Candidate) -> int:
        rows, plainest = candidate.cost._piece_rows or 1, _plainest(candidate)
        everything = tuple(strategy for strategy in candidate.strategies if not strategy._accelerates)
        try:
            return prove_split(self.job, plainest, batch, rows, self._limit, candidate.bytes)
        except torch.OutOfMemoryError:
            if len(plainest) + 1 == len(everything):
                raise
        # The comparison needs more rows than a piece has, so it may need the plan's other savings.
        return prove_split(self.job, everything, batch, rows, self._limit, candidate.bytes)


def _outline(candidate: Candidate) -> object:
    """Plans that agree in this differ only in what does not lower the peak, so one failed trial answers for all."""
    cost = candidate.cost
    return candidate.basis, candidate.bytes, cost._piece_rows, cost._recomputed, cost._in_backward


def _compilation(candidate: Candidate) -> object:
    return candidate.cost._pieces(), candidate.basis.compute_dtype, candidate.basis.narrow_gradient_bytes


def _plainest(candidate: Candidate) -> Choice:
    """What it takes to run a pass at all."""
    return tuple(s for s in candidate.strategies if (s.profiled and not s._accelerates) or s._fetches)
