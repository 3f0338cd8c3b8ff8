"""Works out what the memory report says about a plan: its notes, and why each strategy is in it or not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lean_trainer._core.errors import Unsuitable, summary, warn
from lean_trainer._core.memory import link
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._planner.constraints import conflict, traits_of
from lean_trainer._planner.explain.alternatives import Alternatives, Comparison, PlanOrigin, cost_of, estimate
from lean_trainer._planner.explain.breakdown import THE_WEIGHTS, PeakBreakdown
from lean_trainer._planner.strategy import Strategy
from lean_trainer._report.data import Account, Copies, StrategyNote, Why, this_rank

#: Smaller differences in the peak or the time are the estimate's noise.
_NOISE = 0.01
#: What takes this share of the peak is worth a sentence.
_NOTABLE = 0.05
_MOST_NAMED = 3
#: Late state is worth a sentence if it adds this share to a plain loop's peak, or takes it past the budget.
_LATE = 0.5
#: A prediction that is further than this from its trial gets a warning.
_ROUGH = 0.15


def account_for(origin: PlanOrigin, earlier: Account | None = None) -> Account | None:
    """A plan that is given for the step that it was made for keeps the reasons of its `earlier` account."""
    try:
        chosen = origin.tried.candidate
        trial = this_rank(origin.search.job.runtime, origin.search.readings[chosen.key])
        breakdown = PeakBreakdown(chosen.cost).breakdown()
        if earlier and (earlier.trial.budget, earlier.breakdown.blocks) == (trial.budget, breakdown.blocks):
            return replace(earlier, trial=trial, breakdown=breakdown)
        explainer = PlanExplainer(origin)
        account = Account(trial, breakdown, explainer.strategies(), explainer.alternatives.curve())
        return replace(account, notes=tuple(explainer.notes(account)))
    except Exception as error:  # The plan has passed its trial, and no report is worth the run.
        warn(f"The memory report lacks this plan's details ({summary(error)}).")
        return None


class PlanExplainer:
    def __init__(self, origin: PlanOrigin) -> None:
        self.alternatives = Alternatives(origin)
        self._occasion, self._job, self._space = origin, origin.search.job, origin.search.search_space
        self._chosen = self.alternatives.chosen
        #: For each strategy that only changes the precision, the step with it and in full precision.
        self._precisions: dict[str, Comparison] = {}

    def strategies(self) -> tuple[StrategyNote, ...]:
        constraints, names = self._occasion.constraints, self.alternatives.names
        taken = [self._taken(s) for s in sorted(self._chosen.strategies, key=lambda s: s.order)]
        passed = [self._passed(s) for s in (*constraints.required, *constraints.optional) if s.name not in names]
        passed += [StrategyNote(name, False, "excluded", "it is in exclude=") for name in sorted(constraints.excluded)]
        return (*taken, *sorted(passed, key=lambda note: (note.bytes is None, note.why == "no effect")))

    def _taken(self, option: Strategy) -> StrategyNote:
        if option.is_noop:
            return self._note(option, "no effect", self._noop_reason(option))
        found, failure, missing = self._compare(option, "the step without it")
        why: Why = "needed"
        reason = ""
        if option.is_fixed:
            why, reason = "given", "it keeps things as another optimizer's plan does"
        elif self._space.is_required(option):
            why = "required"
        elif self._occasion.autotuner is None:
            why = "given"
        elif option.is_distributed:
            why = "needed"
        elif isinstance(failure, torch.OutOfMemoryError):
            reason = f"without it {_failure_reason(failure)}"
        elif found and not found.terms and estimate(found.lacking) > self._occasion.room:
            reason = f"without it the step would take {format_bytes(estimate(found.lacking))}"
        elif option.for_speed or (found.time < 1 if found else not self._space.is_a_burden(option)):
            why = "faster"
        else:
            reason = "no faster plan passed its trial"
        return self._note(option, why, option.describe(), reason, missing, found=found)

    def _passed(self, strategy: Strategy) -> StrategyNote:
        name, constraints, level = strategy.name, self._occasion.constraints, self._occasion.level
        if clash := conflict([strategy], traits_of(self._job)):
            return self._note(strategy, "conflict", clash.removeprefix(f"{name} conflicts "))
        if not self._space.sound((strategy,)):
            return self._note(strategy, "failed its check", self._space.reasons.get(name, "the step fails under it"))
        try:
            offered = self.alternatives.options(strategy, self._chosen.profiled)
            useful = [option for option in offered if not option.is_noop]
            allowed = [option for option in useful if constraints.allows(option, level, required=False)]
        except Exception as error:
            return self._note(strategy, "unsuitable", error.reason if isinstance(error, Unsuitable) else summary(error))
        if not useful:
            reason = self._noop_reason(offered[0]) if offered else "it has no option for this model"
            return self._note(strategy, "no effect", reason)
        options = allowed or useful
        option = options[0] if strategy.profiled else options[0].default_option(options)
        if allowed:
            return self._outweighed(option)
        found = self.alternatives.compare(option)
        # An option of lower fidelity than its strategy says why.
        detail = option.describe() if found or option.fidelity != strategy.fidelity else ""
        return self._note(option, "fidelity", f"it needs fidelity={option.fidelity!r}", detail, found=found)

    def _outweighed(self, option: Strategy) -> StrategyNote:
        """For one that was allowed and has an effect."""
        name, space, autotuner = option.name, self._space, self._occasion.autotuner
        (found, failure, missing), rivals = self._compare(option, "it"), self.alternatives.rivals(option)
        if autotuner and name in autotuner.rejected:
            why: Why = "failed its check" if name in autotuner.failed else "slower"
            return self._note(option, why, autotuner.rejected[name], found=found)
        detail, instead = option.describe() if found else "", ""
        if rivals and found and not found.terms:
            instead = f"the numbers are for it in place of {' and '.join(rival.name for rival in rivals)}"
        if rivals and (not option.is_distributed or any(map(space.is_required, rivals))):
            clash = f"with {rivals[0].name}: " + (conflict((rivals[0], option), ()) or "").partition(": ")[2]
            missing = f"under it {_failure_reason(failure)}" if failure else missing
            return self._note(option, "conflict", clash, instead, missing, found=found)
        if failure:
            why = "costs memory" if isinstance(failure, torch.OutOfMemoryError) else "failed its check"
            return self._note(option, why, _failure_reason(failure))
        if name in space.reasons or not space.sound(self.alternatives.toggled(option)):
            reason = space.reasons.get(name, "the step fails under it beside the others")
            return self._note(option, "failed its check", reason)
        if option.for_speed and autotuner:
            reason = "it was not expected to repay its trial"
            if not link.is_accelerator(self._job.device):
                reason = "on the CPU it is used only where strategies= names it"
            return self._note(option, "not tried", autotuner.postponed.get(name) or reason)
        if found and found.bytes > _NOISE * estimate(found.lacking):
            larger = f"the step would take {format_bytes(estimate(found.using))}"
            return self._note(option, "costs memory", detail, larger, instead, found=found)
        if autotuner is None:
            return self._note(option, "not tried", "the given plan fits", detail, instead, missing, found=found)
        strained = any(map(space.is_a_burden, self._chosen.strategies))
        slower = found and found.time > 1 + _NOISE and (strained or rivals or option.compute_dtype())
        why = "slower" if slower else "not needed"
        return self._note(option, why, detail or "the plan fits without it", instead, missing, found=found)

    def _compare(self, option: Strategy, other: str) -> tuple[Comparison | None, Exception | None, str]:
        """One of three: the comparison, the error that stopped its profile, or words on why `other` has none."""
        alternatives, thorough = self.alternatives, self._occasion.thorough
        # Whether another precision on the same weights saves memory or costs some, only a profile tells. That is cheap.
        is_precision = option.profiled and option.patches_nothing and option.compute_dtype() is not None
        if is_precision and thorough:
            alternatives.add_profiles(option)
        found = alternatives.compare(option)
        if is_precision and (alone := alternatives.compare_with_bare(option) if alternatives.rivals(option) else found):
            self._precisions[option.name] = alone
        if found or not option.profiled:
            return found, None, ""
        if failure := alternatives.failure(option):
            return None, failure, ""
        hint = "; trainer.plan(batch) does that" * (is_precision and not thorough)
        return None, None, f"{other} was not profiled{hint}"

    def _noop_reason(self, option: Strategy) -> str:
        _, stated, reason = option.describe().partition("no effect: ")
        return reason if stated else f"nothing to act on in this model on {self._job.device.type}"

    def _note(self, option: Strategy, why: Why, *reasons: str, found: Comparison | None = None) -> StrategyNote:
        reason = "; ".join(filter(None, (*reasons, found and found.terms and f"the numbers are {found.terms}")))
        note = StrategyNote(option.name, option.name in self.alternatives.names, why, reason)
        return replace(note, bytes=found.bytes, time=found.time) if found else note

    def notes(self, account: Account) -> Iterator[str]:
        """What is easy to miss. It needs the comparisons that `strategies` has made."""
        chosen, usage, peak = self._chosen, account.trial.usage, self._occasion.tried.peak
        yield from self._late_state()
        yield from self._copies(account.breakdown.copies)
        # Buckets save memory and cost time, but are no strategy, so no row of the table would explain them.
        usual = cost_of(chosen.profiled, chosen.strategies)
        if usual and usual.bucketing < chosen.bucketing and (found := Comparison(chosen, usual)).bytes < 0:
            slower = f", and makes a step take {found.time:.1f} times as long" * (found.time > 1 + _NOTABLE)
            yield f"The update takes a few weights at a time. That saves about {format_bytes(-found.bytes)}{slower}."
        if self._occasion.autotuner is None:
            yield "The plan was not searched for here: it came through plan=, a checkpoint or another rank."
        if abs(account.unexplained) > _ROUGH * usage.tensors:
            yield "The prediction is far from what the trial measured, so take the predicted numbers as rough."
        if peak > usage.peak:
            size = format_bytes(peak)
            yield f"Between steps, or while the model is handed back, the plan may take {size}: more than a step."

    def _late_state(self) -> Iterator[str]:
        """A loop that survives its first backward pass may still die in its first update."""
        footprints = self._chosen.profiled.facts(None).footprints
        state = sum(footprints[parameter].state for parameter in self._job.optim.trainable())
        if state < _NOTABLE * estimate(self._chosen):
            return
        note = f"The optimizer's state, {format_bytes(state)} in a plain loop, exists only from the first update on."
        entry = self.alternatives.profile_of(())
        if entry and (profiled := entry.profiled) and (plain := cost_of(profiled, ())):
            first = profiled.foreign_bytes + profiled.weight_bytes + max(profiled.profile.peaks((), 1.0, "arriving"))
            if (later := estimate(plain)) < (1 + _LATE) * first and not first <= self._occasion.room < later:
                return
            note += f" Such a loop would pass its first backward() in about {format_bytes(first)},"
            note += f" and go on to need {format_bytes(later)}."
        yield f"{note} The plan has counted it from the start."

    def _copies(self, copies: Sequence[Copies]) -> Iterator[str]:
        if kept := _listed(copies, estimate(self._chosen)):
            yield f"The forward pass retains {kept}."
        for name, found in self._precisions.items():
            if found.bytes < _NOISE * estimate(found.lacking):
                continue
            more = f"about {format_bytes(found.bytes)} more than a step in full precision"
            if name in self.alternatives.names:
                yield f"{name} costs memory here: {more}."
            else:
                kept = _listed(PeakBreakdown(found.using.cost).copies(), found.bytes)
                yield f"{name} would cost memory here: {more}." + f" It would retain {kept}." * bool(kept)


def _listed(copies: Sequence[Copies], whole: int) -> str:
    def in_words(each: Copies) -> str:
        count = "1 copy" if each.count == 1 else f"{each.count} copies"
        what = "16-bit copies of the weights" if each.of == THE_WEIGHTS else f"{count} of {each.of} in 16 bits"
        return f"{what} ({format_bytes(each.bytes)})"

    return " and ".join(in_words(each) for each in copies[:_MOST_NAMED] if each.bytes >= _NOTABLE * whole)


def _failure_reason(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "not even a profile on a few rows fits the budget"
    return error.reason if isinstance(error, Unsuitable) else f"the step fails ({summary(error)})"
