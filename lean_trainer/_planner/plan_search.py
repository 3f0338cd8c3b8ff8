"""Looks for a plan under one limit: search, try, correct the estimate, and search again."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lean_trainer._core.errors import summary
from lean_trainer._core.memory import link
from lean_trainer._core.memory.meter import Reading
from lean_trainer._core.trees import Size
from lean_trainer._planner.candidates import Candidate, Space, key_of
from lean_trainer._planner.constraints import Constraints, traits_of
from lean_trainer._planner.costs.time_model import rates_of
from lean_trainer._planner.plan import fidelity_of
from lean_trainer._planner.profiling import Recordings
from lean_trainer._planner.pruning import in_order, is_needless
from lean_trainer._planner.sandbox import released
from lean_trainer._planner.search_space import SearchSpace, compute_dtype_of
from lean_trainer._planner.trial_checks import TrialChecks
from lean_trainer._planner.trials import LONG_STEP, Lap, largest, run_trial
from lean_trainer._step.job import Job

_log = logging.getLogger("lean_trainer")
_MOST_MISSES = 8
#: An estimate this far above the measurement may have hidden a faster plan.
_SLACK = 0.04
#: A plan that is estimated this far above the limit is not worth a trial.
_HOPELESS = 1.5
#: Page-locking so many bytes takes seconds.
_SLOW_TO_LOCK = 4 << 30
#: If the step fits a GPU as it is, another plan replaces it only with this share of its time.
_CLEARLY_FASTER = 0.9
#: Where the weights take this share of the room, streaming some of them may beat squeezing the step in beside them.
_CRAMPED = 0.8


@dataclass(frozen=True)
class Tried:
    candidate: Candidate
    peak: int
    #: A step's time, if a trial has been timed.
    seconds: float = 0.0

    @property
    def score(self) -> float:
        now = self.candidate.again()
        return now.score * (self.seconds or now.seconds) / now.seconds


@dataclass(frozen=True)
class Findings:
    """What searches on the same batches need not find again, whatever their limits."""

    passes: Recordings
    #: The peak of each plan that has run.
    peaks: dict[object, int] = field(default_factory=dict)
    #: The least of those for each estimate.
    peaks_by_estimate: dict[object, int] = field(default_factory=dict)

    def note_peak(self, candidate: Candidate, peak: int) -> None:
        estimate, self.peaks[candidate.key] = _estimate_of(candidate), peak
        self.peaks_by_estimate[estimate] = min(peak, self.peaks_by_estimate.get(estimate, peak))


class PlanSearch:
    def __init__(
        self, job: Job, constraints: Constraints, batches: Sequence[Any], limit: int | None, known: Findings | None
    ) -> None:
        self.job, self.batches, self.batch = job, batches, largest(batches)
        self.findings = known or Findings(Recordings(job, self.batch))
        self.search_space = SearchSpace(job, constraints, traits_of(job), self.findings.passes, limit)
        self.checks = TrialChecks(job, self.search_space, batches, self.batch, limit)
        #: What the last trial of each candidate measured.
        self.readings: dict[object, Reading] = {}
        #: The time of a long step, where its trial has shown that too.
        self.laps: dict[object, Lap] = {}
        #: The microbatch sizes and formats that code has been compiled for, and how many it is worth compiling for.
        self.compiled_for: set[object] = set()
        self.most_compilations = 1
        self.may_tile = True
        self._miscompiled: set[object] = set()
        self._too_large: set[object] = set()
        self._timed: set[object] = set()
        self._peaks: dict[object, int] = {}
        self._shortfalls: dict[object, int] = {}
        #: Whether weights may be streamed although a plan without that fits.
        self._streams_by_choice = False
        self._tried_against_estimate = False
        #: Whether a long shot that takes much time is held back, and whether one has been.
        self._puts_off = self._has_put_off = False

    def step_seconds(self, tried: Tried) -> float:
        """For a step of batches like these. Trials and estimates take each to be as large as the largest."""
        cost, seconds = tried.candidate.cost, tried.seconds or tried.candidate.seconds
        most, estimate = max(1, Size.of(self.batch).elements), cost.seconds()

        def filled_with(batch: Any) -> float:
            # Fewer rows make fewer microbatches, and shorter rows make smaller ones.
            count = cost.microbatches(self.job.splitter.rows(batch))[0] if cost.microbatch_rows else 1
            share = max(1, Size.of(batch).elements) / most * cost.microbatches()[0] / count
            return cost.seconds(passes=count * self.job.options.accumulate, share=share)

        return seconds * statistics.fmean(map(filled_with, self.batches)) / estimate if estimate else seconds

    def fastest(self, level: str, room: int, ceiling: float = math.inf) -> Tried | None:
        """The fastest plan whose trial stays inside `room`, of those whose estimated score is under `ceiling`."""
        self._puts_off, self._has_put_off = True, False
        found, search_space = self._fastest(level, room, ceiling), self.search_space
        if found is None and ceiling == math.inf and not search_space.added and search_space.offer_last_resorts():
            found = self._fastest(level, room, ceiling)
        if found is None and ceiling == math.inf and not search_space.added and self.offer_tiling(level, room):
            found = self._fastest(level, room, ceiling)
        self._puts_off = False
        return self._fastest(level, room, ceiling) if found is None and self._has_put_off else found

    def offer_tiling(self, level: str, room: float) -> bool:
        """On top of the leanest variant, unless even that has no room between its steps."""
        space = self.search_space
        if not self.may_tile or space.tiled_on is not None:
            return False
        if leanest := self.leanest(level, untried=False):
            if leanest.cost.floor_bytes() > room:
                return False
            return space.offer_tiling(tuple(s for s in leanest.strategies if s.profiled))
        cramped = [variant for variant in space.variants(level) if space.measure(variant).lacked_room]
        cramped.sort(key=lambda v: (any(s.downcasts_weights for s in v), not compute_dtype_of(v), len(v)))
        return bool(cramped) and space.offer_tiling(cramped[-1])

    def _fastest(self, level: str, room: int, ceiling: float) -> Tried | None:
        best: Tried | None = None
        self._tried_against_estimate = False
        terms = (
            level,
            room,
            tuple(self.search_space.added),
            self.search_space.offers_last_resorts,
            self.search_space.tiled_on,
        )
        misses, refinements, shortfall = 0, 0, self._shortfalls.get(terms, 0)
        while misses < 2 * _MOST_MISSES:
            candidate = self.search(level, room - shortfall, ceiling) if misses < _MOST_MISSES else None
            if best is not None and (candidate is None or candidate.score >= 0.98 * best.score):
                break
            if best is None and self._is_cramped(candidate, room) and self.search_space.offer_last_resorts():
                self._streams_by_choice = True
                return self._fastest(level, room, ceiling)
            candidate = candidate or (self._long_shot(level, room) if ceiling == math.inf else None)
            if candidate is None or candidate.score >= ceiling:
                break
            peak = self.trial(candidate, room)
            if peak is not None:
                best, overestimate = Tried(candidate, peak), candidate.bytes - peak
                if self._streams_by_choice and candidate.cost.placement.offloaded_weights:
                    break  # Its unused buffers say nothing of the other plans on this profile.
                if shortfall or overestimate <= _SLACK * room or refinements == 2:
                    break
                refinements += 1
                if overestimate < 0.25 * room or not self.search_space.measure_whole(candidate.profiled):
                    candidate.profiled.correction -= overestimate
            elif candidate.key in self._too_large:
                misses += 1
                shortfall = self._shortfalls[terms] = self._shortfall(candidate, room, shortfall, misses)
                if best is not None:
                    break
        return best

    def _is_cramped(self, candidate: Candidate | None, room: int) -> bool:
        if candidate is None or not any(map(self.search_space.is_a_burden, candidate.strategies)):
            return False
        return candidate.profiled.weight_bytes > _CRAMPED * room

    def _shortfall(self, candidate: Candidate, room: int, shortfall: int, misses: int) -> int:
        """How far below the limit to aim. Running out of memory shows that estimates are low, but not by how much."""
        if misses >= 2 and self.search_space.measure_whole(candidate.profiled):
            return shortfall
        transient = candidate.bytes - candidate.cost.floor_bytes()
        # A GPU's allocator and compiled code add errors that do not shrink with the pass.
        uncertain = max(transient, room // 2 * candidate.profiled.rates.asynchronous)
        return max(shortfall, room - candidate.bytes) + int(uncertain * 0.01 * 1.7**misses)

    def _long_shot(self, level: str, room: int) -> Candidate | None:
        """The leanest plan, where no estimate fits. It gets one trial against its estimate, and no more."""
        candidate = None if self.search_space.added else self.leanest(level)
        if candidate is None or candidate.cost.floor_bytes() > room:
            return None
        estimate = candidate.bytes - candidate.profiled.correction
        if room < min(estimate, self.findings.peaks_by_estimate.get(_estimate_of(candidate), 0)):
            return None  # A trial has borne the estimate out.
        if room < estimate <= _HOPELESS * room and self._puts_off and _is_slow_to_try(candidate, room):
            self._has_put_off = True  # Until the last resorts and tiling have failed.
            return None
        if estimate <= (1 if self._tried_against_estimate else _HOPELESS) * room:
            self._tried_against_estimate = True
            return candidate
        return self._long_shot(level, room) if self.search_space.measure_whole(candidate.profiled) else None

    def search(self, level: str, room: int, ceiling: float = math.inf) -> Candidate | None:
        """The best by the estimates alone, if its score is under `ceiling`."""
        search_space, rates = self.search_space, rates_of(self.job.device)
        revision, best, bound = search_space.revision, None, ceiling
        variants = in_order(self.job, search_space, search_space.variants(level), room)
        if search_space.revision != revision:
            return self.search(level, room, ceiling)
        for variant in variants:
            is_new = not search_space.is_measured(variant)
            if is_new and is_needless(search_space, rates, variant, variants, best, ceiling):
                continue
            if search_space.is_outdone(variant, variants):
                continue
            space = search_space.space(variant, level)
            if search_space.revision != revision:
                return self.search(level, room, ceiling)
            if space and best is None and (plain := self._plain_if_it_fits(space, room)):
                is_named = any(axis.required and not axis.options[0].is_distributed for axis in space.axes)
                if is_named or not rates.asynchronous:
                    return plain
                best, bound = plain, min(bound, _CLEARLY_FASTER * plain.score)
            if space and (found := space.fastest(room, self._is_allowed, bound)):
                best, bound = found, found.score
        return best

    def _plain_if_it_fits(self, space: Space, room: int) -> Candidate | None:
        """If the step fits as it is, only what the user asked for is added, and in its default form."""
        burdened = any(map(self.search_space.is_a_burden, space.fixed))
        if burdened or Candidate.of(space.profiled, space.fixed, 0).bytes > room:
            return None
        demanded = [axis.options[0].default_option(axis.options) for axis in space.axes if axis.required]
        candidate = Candidate.of(space.profiled, (*space.fixed, *demanded), 0)
        if link.is_accelerator(self.job.device) and not self.job.phase and fidelity_of(space.fixed) != "exact":
            # On large weights the Adam kernel, which comes with buckets, is faster than the optimizer's own.
            candidate = min(candidate, Candidate.of(space.profiled, candidate.strategies, 1), key=lambda c: c.score)
        return candidate if candidate.bytes <= room and candidate.fits_host and self._is_allowed(candidate) else None

    def _is_allowed(self, candidate: Candidate) -> bool:
        code = _compiled_code(candidate)
        if code and (code in self._miscompiled or len(self.compiled_for | {code}) > self.most_compilations):
            return False
        if not self.checks.may_have_room(candidate):
            return False
        return candidate.key not in self._too_large and _outline(candidate) not in self._too_large

    def leanest(self, level: str, *, untried: bool = True, any_host: bool = False) -> Candidate | None:
        self.search_space.measure_all(level)
        allowed = self._is_allowed if untried else lambda candidate: True
        found = filter(None, (space.leanest(allowed, any_host=any_host) for space in self.search_space.spaces(level)))
        return min(found, key=lambda c: (c.bytes - max(0, c.profiled.correction), c.score), default=None)

    def least_peak(self, level: str) -> int | None:
        """A plan that exceeds its estimate may leave another the leanest, so that one is tried too."""
        peaks = self._peaks_of_leanest(level, [])
        self.search_space.room = min(peaks, default=0)
        if self.offer_tiling(level, (1 - _SLACK) * min(peaks, default=math.inf)):
            peaks = self._peaks_of_leanest(level, sorted(peaks)[:1])
        return min(peaks, default=None)

    def _peaks_of_leanest(self, level: str, peaks: list[int]) -> list[int]:
        while len(peaks) < _MOST_MISSES and (leanest := self.leanest(level)):
            if peaks and leanest.bytes >= (1 - _SLACK) * min(peaks):
                break
            if peak := self.trial(leanest, None):
                peaks.append(peak)
                self._too_large |= {leanest.key, _outline(leanest)}
        return peaks

    def trial(self, candidate: Candidate, room: int | None) -> int | None:
        """The candidate's peak. None means that it is too large, or that what is on offer has changed."""
        key, floor, code = candidate.key, candidate.cost.floor_bytes(), _compiled_code(candidate)
        if room is not None and max(floor, self.findings.peaks.get(key, 0)) > room:
            self._too_large.add(key)
            return None
        recompiles = False
        try:
            if (key, room) not in self._peaks and self.checks.learn_how_losses_add(candidate):
                self.checks.check_gradient_uses(candidate)
                timing = self.job.device.type == "cuda" and candidate.profiled not in self._timed
                if recompiles := bool(code and self.compiled_for and code not in self.compiled_for):
                    self._count_compilation(code)  # Its time is spent, whatever comes of it.
                reading, lap = run_trial(
                    self.job, candidate.strategies, candidate.bucketing, self.batch, room, timing=timing
                )
                self._timed.add(candidate.profiled)
                self.checks.note_run(candidate)
                self._peaks[key, room], self.readings[key] = max(reading.peak, floor), reading
                if not link.is_accelerator(self.job.device):  # A GPU's allocator takes less under a lower limit.
                    self.findings.note_peak(candidate, reading.peak)
                if lap:
                    self.laps[key] = lap
                if code:
                    self._count_compilation(code)
        except torch.OutOfMemoryError:
            self._too_large |= {key, _outline(candidate)} if link.is_accelerator(self.job.device) else {key}
        except Exception as error:
            released(error)
            if recompiles:  # The code that was compiled before still works.
                self._miscompiled.add(code)
                _log.debug("could not compile %s: %s", candidate.strategies, summary(error))
            else:
                self.search_space.reject(candidate.strategies, error)
        _log.debug("tried %s: measured %s bytes of %s", candidate, self._peaks.get((key, room)), room)
        return self._peaks.get((key, room))

    def _count_compilation(self, code: object) -> None:
        self.compiled_for.add(code)
        self.most_compilations = max(self.most_compilations, len(self.compiled_for))


def _is_slow_to_try(candidate: Candidate, room: int) -> bool:
    """On a GPU, where it would page-lock more than the budget, or run a long step."""
    is_long = candidate.profiled.rates.asynchronous and candidate.seconds > LONG_STEP
    return is_long or candidate.cost.host_bytes() > max(room, _SLOW_TO_LOCK)


def _outline(candidate: Candidate) -> object:
    """Plans that agree in this differ only in what does not lower the peak, so one failed trial answers for all."""
    cost = candidate.cost
    return candidate.profiled, candidate.bytes, cost.microbatch_rows, cost.recomputed, cost.in_backward


def _estimate_of(candidate: Candidate) -> object:
    """The same in every search, for plans that the cost model cannot tell apart by their memory."""
    profiled = tuple(strategy for strategy in candidate.strategies if strategy.profiled)
    return key_of(profiled), candidate.bytes - candidate.profiled.correction


def _compiled_code(candidate: Candidate) -> object:
    """Plans that agree in this share their compiled code. None for a plan without any."""
    cost, profiled = candidate.cost, candidate.profiled
    return (
        (cost.microbatches(), profiled.compute_dtype, profiled.half_gradient_bytes)
        if "fused" in profiled.mode
        else None
    )
