"""Writes down, as plain data, what the memory report says about a plan."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lean_trainer._errors import summary
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._planning.alternatives import Alternatives, Comparison, estimate
from lean_trainer._planning.breakdown import Anatomy
from lean_trainer._planning.curve import curve
from lean_trainer._planning.verdicts import NOISE, Judge, Occasion
from lean_trainer._report.figures import THE_WEIGHTS, Account, Breakdown, Copies
from lean_trainer._report.ranks import this_rank

#: What takes this share of the peak is worth a sentence.
_NOTABLE = 0.05
_MOST_NAMED = 3
#: Late state is worth a sentence if it adds this share to a plain loop's peak, or takes it past the budget.
_LATE = 0.5
#: A prediction that is further than this from its trial gets a warning.
_ROUGH = 0.15


def account_for(occasion: Occasion, earlier: Account | None = None) -> Account | None:
    """A plan that is given for the step that it was made for keeps the reasons of its `earlier` account."""
    try:
        return _account(occasion, earlier)
    except Exception as error:  # The plan has passed its trial, and no report is worth the run.
        warnings.warn(f"The memory report lacks this plan's details ({summary(error)}).", stacklevel=2)
        return None


def _account(occasion: Occasion, earlier: Account | None) -> Account:
    job, chosen = occasion.attempt.job, occasion.tried.candidate
    trial = this_rank(job, occasion.attempt.readings[chosen.key])
    breakdown = Anatomy(chosen.cost).breakdown()
    if earlier and (earlier.trial.budget, earlier.breakdown.blocks) == (trial.budget, breakdown.blocks):
        return replace(earlier, trial=trial, breakdown=breakdown)
    alternatives = Alternatives(occasion.attempt, chosen, occasion.level)
    judge = Judge(occasion, alternatives)
    verdicts = judge.verdicts()
    notes = [*_on_late_state(alternatives, occasion.room), *_on_copies(alternatives, breakdown, judge.precisions)]
    notes += _on_buckets(alternatives)
    if occasion.race is None:
        notes.append("The plan was not searched for here: it came through plan=, a checkpoint or another rank.")
    if abs(trial.usage.tensors - sum(breakdown.parts.values())) > _ROUGH * trial.usage.tensors:
        notes.append("The prediction is far from what the trial measured, so take the predicted figures as rough.")
    if occasion.tried.peak > trial.usage.peak:
        size = format_bytes(occasion.tried.peak)
        notes.append(f"Between steps, or while the model is handed back, the plan may take {size}: more than a step.")
    return Account(trial, breakdown, verdicts, curve(occasion, alternatives), tuple(notes))


def _on_late_state(alternatives: Alternatives, room: int) -> Iterator[str]:
    """A loop that survives its first backward pass may still die in its first update."""
    chosen = alternatives.chosen
    job, footprints = chosen.basis.job, chosen.basis.facts(None).footprints
    state = sum(footprints[parameter].state for parameter in job.trainable())
    if state < _NOTABLE * estimate(chosen):
        return
    note = f"The optimizer's state, {format_bytes(state)} in a plain loop, exists only from the first update on."
    entry = alternatives.profile_of(())
    if entry and entry.basis and (plain := alternatives.cost(entry.basis, (), 0)):
        basis = entry.basis
        first = basis.foreign_bytes + basis.weight_bytes + max(basis.profile.peaks((), 1.0, "arriving"))
        if estimate(plain) < (1 + _LATE) * first and not first <= room < estimate(plain):
            return
        note += (
            f" Such a loop would pass its first backward() in about {format_bytes(first)}, and go on to need "
            f"{format_bytes(estimate(plain))}."
        )
    yield f"{note} The plan has counted it from the start."


def _on_buckets(alternatives: Alternatives) -> Iterator[str]:
    """They save memory and cost time, but are no strategy, so no row of the table would explain them."""
    chosen = alternatives.chosen
    usual = alternatives.cost(chosen.basis, chosen.strategies, 0)
    if usual and usual.grain < chosen.grain and (found := Comparison(chosen, usual)).bytes < 0:
        slower = f", and makes a step take {found.time:.1f} times as long" * (found.time > 1 + _NOTABLE)
        yield f"The update takes a few weights at a time. That saves about {format_bytes(-found.bytes)}{slower}."


def _on_copies(alternatives: Alternatives, breakdown: Breakdown, precisions: dict[str, Comparison]) -> Iterator[str]:
    chosen = alternatives.chosen
    if kept := _listed(breakdown.copies, estimate(chosen)):
        yield f"The forward pass retains {kept}."
    for name, found in precisions.items():
        if found.bytes < NOISE * estimate(found.lacking):
            continue
        more = f"about {format_bytes(found.bytes)} more than a step in full precision"
        if any(strategy.name == name for strategy in chosen.strategies):
            yield f"{name} costs memory here: {more}."
        else:
            kept = _listed(Anatomy(found.using.cost).copies(), found.bytes)
            yield f"{name} would cost memory here: {more}." + f" It would retain {kept}." * bool(kept)


def _listed(copies: Sequence[Copies], whole: int) -> str:
    return " and ".join(_in_words(each) for each in copies[:_MOST_NAMED] if each.bytes >= _NOTABLE * whole)


def _in_words(copies: Copies) -> str:
    if copies.of == THE_WEIGHTS:
        return f"16-bit copies of the weights ({format_bytes(copies.bytes)})"
    count = "1 copy" if copies.count == 1 else f"{copies.count} copies"
    return f"{count} of {copies.of} in 16 bits ({format_bytes(copies.bytes)})"
