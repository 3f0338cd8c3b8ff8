"""Among plans that fit a card, lets the clock decide, and tries what may make the winner faster."""

import logging
import time
from dataclasses import dataclass, field, replace

import torch

from lean_trainer._errors import Unsuitable, summary
from lean_trainer._planning.attempt import Attempt, Tried
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.trials import time_trial
from lean_trainer.strategies._accelerator import Accelerator

_log = logging.getLogger("lean_trainer")
#: A rival is tried if its estimate is this share of the leader's time, and wins with this share.
_PROMISING, _FASTER = 0.95, 0.97
_ROUNDS = 2
#: The time that an accelerator is expected to save must be this many times what it takes to try.
_REPAID = 2


@dataclass
class Race:
    #: Why an accelerator is not tried again in this job, and why one was not tried this time.
    verdicts: dict[str, str] = field(default_factory=dict)
    postponed: dict[str, str] = field(default_factory=dict)
    #: Those whose verdict is a failure, and not a defeat.
    failed: set[str] = field(default_factory=set)
    #: The shortest run that would repay one of the latter, and the time that went into trying the others.
    repaid_from: int | None = None
    seconds: float = 0.0
    #: Those that have worked and lost. Compiled code that waits for the host may yet win in a graph.
    _reserves: list[str] = field(default_factory=list)

    def run(self, attempt: Attempt, tried: Tried, level: str, room: int, steps: int) -> Tried:
        self.postponed, self.repaid_from, self._reserves = {}, None, []
        timings = attempt.job.findings.timings
        compiled = timings.compiling
        again = bool(attempt.compiled_for) and _repays_compiling(steps * tried.candidate.seconds, compiled)
        best = _heats(attempt, tried, level, room, compile_again=again)
        self.seconds = timings.compiling - compiled
        for strategy in attempt.catalogue.accelerators(level):
            if strategy.name not in self.verdicts:
                start = time.perf_counter()
                best = self._challenge(attempt, best, strategy, level, room, steps)
                self.seconds += time.perf_counter() - start
        return best

    def _challenge(
        self, attempt: Attempt, best: Tried, strategy: Accelerator, level: str, room: int, steps: int
    ) -> Tried:
        catalogue, name = attempt.catalogue, strategy.name
        assert best.seconds is not None
        needed = (s for s in best.candidate.strategies if s._fetches)
        if strategy._obstacle(catalogue.situation(None)) or not catalogue.sound((*needed, strategy)):
            return best
        if not strategy._could_help(best.candidate.cost):
            return best
        before, catalogue.added = catalogue.added, [*catalogue.added, name]
        try:
            self._call_up_reserves(attempt, level, room, best.score)
            if self._is_worth_trying(attempt, best, strategy, level, room, steps):
                setup, compiled = strategy._setup_seconds(best.candidate.basis), len(attempt.compiled_for)
                found = attempt.fastest(level, room, best.score * (1 + strategy._hope))
                again = len(attempt.compiled_for) > compiled and _repays_compiling(steps * best.seconds, setup)
                rival = found and _heats(attempt, found, level, room, compile_again=again)
                if rival and rival.seconds and rival.score < _FASTER * best.score:
                    self.verdicts = {key: why for key, why in self.verdicts.items() if key not in catalogue.added}
                    return rival
                self._reserves += [name] * bool(rival)
                self.verdicts[name] = (
                    f"it measured {rival.seconds * 1e3:.3g} ms a step"
                    if rival and rival.seconds
                    else "no plan with it is faster in this memory"
                )
        except Exception as error:
            released(error)
            self.failed.add(name)
            self.verdicts[name] = error.reason if isinstance(error, Unsuitable) else summary(error)
        catalogue.added = before
        return best

    def _call_up_reserves(self, attempt: Attempt, level: str, room: int, ceiling: float) -> None:
        catalogue = attempt.catalogue
        for name in self._reserves:
            added, alone = catalogue.added, attempt.search(level, room, ceiling)
            catalogue.added = list(dict.fromkeys([*added, name]))
            if not attempt.search(level, room, _PROMISING * alone.score if alone else ceiling):
                catalogue.added = added

    def _is_worth_trying(
        self, attempt: Attempt, best: Tried, strategy: Accelerator, level: str, room: int, steps: int
    ) -> bool:
        assert best.seconds is not None
        setup = strategy._setup_seconds(best.candidate.basis)
        saved = strategy._hope * best.seconds
        if not saved:
            # Estimating takes time too, so it waits for a run that even a free step could repay.
            estimate = attempt.search(level, room, best.score) if steps * best.seconds > _REPAID * setup else None
            saved = best.seconds * (
                1 - estimate.score / best.score if estimate else 0.5 * (steps * best.seconds <= _REPAID * setup)
            )
        _log.debug("%s may save %.4f s a step and takes %.0f s to try", strategy.name, saved, setup)
        if saved < (1 - _PROMISING) * best.seconds:
            return False
        needed = int(_REPAID * setup / saved) + 1
        if steps < needed:
            self.postponed[strategy.name] = "the run is too short to repay it"
            self.repaid_from = min(needed, self.repaid_from or needed)
        return steps >= needed


def timed(attempt: Attempt, tried: Tried) -> Tried:
    try:
        seconds = time_trial(attempt.job, tried.candidate, attempt.batch)
    except torch.OutOfMemoryError:  # The real steps will find a leaner plan if this was no accident.
        seconds = tried.candidate.again().seconds
    cost, job = tried.candidate.cost, attempt.job
    _log.debug("timed %s: %.4f s, %s", tried.candidate.strategies, seconds, cost._times())
    _log.debug("paces %s on %s; peak so far %d", job.findings.timings.paces, cost._basis.machine, job.meter.peak)
    return replace(tried, seconds=seconds)


def _repays_compiling(run_seconds: float, compile_seconds: float) -> bool:
    return (1 - _PROMISING) * run_seconds > _REPAID * compile_seconds


def _heats(attempt: Attempt, tried: Tried, level: str, room: int, *, compile_again: bool) -> Tried:
    """What a timing teaches may put another plan ahead, which is then timed too.

    Only compiled code can show its host time, and that may speak for other pieces or formats: `compile_again`.
    """
    best = timed(attempt, tried)
    run = {best.candidate.key}
    attempt.most_compilations += compile_again
    try:
        for _ in range(_ROUNDS):
            estimate = attempt.search(level, room, _PROMISING * best.score)
            if estimate is None or estimate.key in run or estimate.score > _PROMISING * best.score:
                break
            rival = attempt.fastest(level, room, _PROMISING * best.score)
            if rival is None or rival.candidate.key in run:
                break
            run.add(rival.candidate.key)
            try:
                rival = timed(attempt, rival)
            except Exception as error:  # The leader has been timed, so it works.
                _log.debug("could not time %s: %s", rival.candidate.strategies, summary(released(error)))
                break
            best = rival if rival.score < best.score else best
    finally:
        attempt.most_compilations = max(1, len(attempt.compiled_for))
    return best
