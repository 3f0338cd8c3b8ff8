"""Why each strategy is in a plan or not, and what it does to the peak and the time."""

from dataclasses import dataclass

import torch

from lean_trainer._errors import Unsuitable, summary
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._planning.alternatives import Alternatives, Comparison, estimate, reason_of
from lean_trainer._planning.attempt import Attempt, Tried
from lean_trainer._planning.race import Race
from lean_trainer._planning.rules import Rules, conflict, traits_of
from lean_trainer._report.figures import Verdict, Why
from lean_trainer.strategies.base import Strategy

#: Smaller differences in the peak or the time are the estimate's noise.
NOISE = 0.01


@dataclass(frozen=True)
class Occasion:
    """How a plan came to be. There has been no race for one that was given."""

    attempt: Attempt
    rules: Rules
    tried: Tried
    level: str
    room: int
    race: Race | None
    thorough: bool = False


class Judge:
    def __init__(self, occasion: Occasion, alternatives: Alternatives) -> None:
        self._occasion, self._alternatives = occasion, alternatives
        self._job, self._catalogue = occasion.attempt.job, occasion.attempt.catalogue
        self._traits = traits_of(self._job)
        #: For each strategy that only changes the arithmetic, the step with it and in full precision.
        self.precisions: dict[str, Comparison] = {}

    def verdicts(self) -> tuple[Verdict, ...]:
        rules, alternatives = self._occasion.rules, self._alternatives
        taken = [self._taken(s) for s in sorted(alternatives.chosen.strategies, key=lambda s: s.order)]
        passed = [self._passed(s) for s in (*rules.required, *rules.optional) if not alternatives.has(s)]
        passed += [Verdict(name, False, Why.EXCLUDED, "it is in exclude=") for name in sorted(rules.excluded)]
        return (*taken, *sorted(passed, key=lambda verdict: (verdict.bytes is None, verdict.why is Why.NO_EFFECT)))

    def _taken(self, option: Strategy) -> Verdict:
        required = self._catalogue.is_required(option)
        if option._idle:
            return Verdict(option.name, True, Why.NO_EFFECT, self._idleness(option))
        found = self._compare(option)
        failure = None if found or not option.profiled else self._alternatives.failure(option)
        if required and not option._fixed:
            why, reason = Why.REQUIRED, ""
        elif self._occasion.race is None or option._fixed:
            why, reason = Why.GIVEN, "it keeps things as another optimizer's plan does" * option._fixed
        elif option._spreads:
            why, reason = Why.NEEDED, ""
        elif isinstance(failure, torch.OutOfMemoryError):
            why, reason = Why.NEEDED, f"without it {reason_of(failure)}"
        elif found and not found.terms and estimate(found.lacking) > self._occasion.room:
            why, reason = Why.NEEDED, f"without it the step would take {format_bytes(estimate(found.lacking))}"
        elif option._accelerates or (found.time < 1 if found else not self._catalogue.is_a_burden(option)):
            why, reason = Why.FASTER, ""
        else:
            why, reason = Why.NEEDED, "no faster plan passed its trial"
        lack = "" if found or failure or not option.profiled else self._unmeasured(option, "the step without it")
        return _verdict(option, True, why, found, option.describe(), reason, lack)

    def _passed(self, strategy: Strategy) -> Verdict:
        name, catalogue, basis = strategy.name, self._catalogue, self._alternatives.chosen.basis
        if clash := conflict([strategy], self._traits):
            return Verdict(name, False, Why.CONFLICT, clash.removeprefix(f"{name} conflicts "))
        if not catalogue.sound((strategy,)):
            return Verdict(name, False, Why.FAILED, catalogue.reasons.get(name, "the step fails under it"))
        try:
            offered = self._alternatives.options(strategy, basis)
            useful = [option for option in offered if not option._idle]
            allowed = [o for o in useful if self._occasion.rules.allows(o, self._occasion.level, required=False)]
        except Exception as error:
            return Verdict(
                name, False, Why.UNSUITABLE, error.reason if isinstance(error, Unsuitable) else summary(error)
            )
        if not useful:
            reason = self._idleness(offered[0]) if offered else "it has no option for this model"
            return Verdict(name, False, Why.NO_EFFECT, reason)
        options = allowed or useful
        option = options[0] if strategy.profiled else options[0]._customary(options)
        if not allowed:
            found = self._alternatives.compare(option)
            # A form that is less true than its strategy says why.
            detail = option.describe() if found or option.fidelity != strategy.fidelity else ""
            return _verdict(option, False, Why.FIDELITY, found, f"it needs fidelity={option.fidelity!r}", detail)
        return self._weighed(option)

    def _weighed(self, option: Strategy) -> Verdict:
        """For one that was allowed and has an effect."""
        name, alternatives, race = option.name, self._alternatives, self._occasion.race
        found, rivals = self._compare(option), alternatives.rivals(option)
        failure = None if found or not option.profiled else alternatives.failure(option)
        detail = option.describe() if found else ""
        lack = "" if found or not option.profiled else self._unmeasured(option, "it")
        if race and name in race.verdicts:
            why = Why.FAILED if name in race.failed else Why.SLOWER
            return _verdict(option, False, why, found, race.verdicts[name])
        instead = f"the figures are for it in place of {' and '.join(rival.name for rival in rivals)}"
        instead = instead if rivals and found and not found.terms else ""
        if rivals and (not option._spreads or any(map(self._catalogue.is_required, rivals))):
            clash = conflict((rivals[0], option), ()) or ""
            reason = f"with {rivals[0].name}: {clash.partition(': ')[2]}"
            lack = f"under it {reason_of(failure)}" if failure else lack
            return _verdict(option, False, Why.CONFLICT, found, reason, instead, lack)
        if failure:
            why = Why.COSTS_MEMORY if isinstance(failure, torch.OutOfMemoryError) else Why.FAILED
            return _verdict(option, False, why, None, reason_of(failure))
        if name in self._catalogue.reasons:
            return _verdict(option, False, Why.FAILED, None, self._catalogue.reasons[name])
        if not self._catalogue.sound(alternatives.toggled(option)):
            return _verdict(option, False, Why.FAILED, None, "the step fails under it beside the others")
        if option._accelerates and race:
            expected = "it was not expected to repay its trial" if link.is_remote(self._job.device) else ""
            reason = race.postponed.get(name) or expected or "on the CPU it is used only where strategies= names it"
            return _verdict(option, False, Why.NOT_TRIED, None, reason)
        if found and found.bytes > NOISE * estimate(found.lacking):
            larger = f"the step would take {format_bytes(estimate(found.using))}"
            return _verdict(option, False, Why.COSTS_MEMORY, found, detail, larger, instead)
        if race is None:
            return _verdict(option, False, Why.NOT_TRIED, found, "the given plan fits", detail, instead, lack)
        strained = any(map(self._catalogue.is_a_burden, alternatives.chosen.strategies))
        slower = found and found.time > 1 + NOISE and (strained or rivals or option._arithmetic())
        why = Why.SLOWER if slower else Why.NOT_NEEDED
        return _verdict(option, False, why, found, detail or "the plan fits without it", instead, lack)

    def _compare(self, option: Strategy) -> Comparison | None:
        alternatives = self._alternatives
        if not _is_cheap_to_profile(option):
            return alternatives.compare(option)
        if self._occasion.thorough:
            alternatives.add_profiles(option)
        found = alternatives.compare(option)
        if by_itself := alternatives.compare_with_bare(option) if alternatives.rivals(option) else found:
            self.precisions[option.name] = by_itself
        return found

    def _unmeasured(self, option: Strategy, what: str) -> str:
        hint = "; trainer.plan(batch) does that" * (_is_cheap_to_profile(option) and not self._occasion.thorough)
        return f"{what} was not profiled{hint}"

    def _idleness(self, option: Strategy) -> str:
        _, stated, reason = option.describe().partition("no effect: ")
        return reason if stated else f"nothing to act on in this model on {self._job.device.type}"


def _is_cheap_to_profile(option: Strategy) -> bool:
    """Another arithmetic on the same weights. Whether that saves memory or costs some only a profile tells."""
    return option.profiled and option._leaves_model and option._arithmetic() is not None


def _verdict(option: Strategy, taken: bool, why: Why, found: Comparison | None, *reasons: str) -> Verdict:
    reason = "; ".join(filter(None, (*reasons, found and found.terms and f"the figures are {found.terms}")))
    return Verdict(option.name, taken, why, reason, *((found.bytes, found.time) if found else (None, None)))
