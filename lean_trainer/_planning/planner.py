"""From batches to a plan, or to a refusal that names the smallest budget."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lean_trainer._errors import BudgetError, DoubleBackward, OtherRows, Unsuitable
from lean_trainer._job import Job
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._optim.weights import SIXTEEN_BITS
from lean_trainer._planning import explain
from lean_trainer._planning.attempt import Attempt, Tried, largest, run_trial
from lean_trainer._planning.plan import Plan, fidelity_of
from lean_trainer._planning.profiling import initialise_lazy_layers
from lean_trainer._planning.rules import Rules, conflict, is_within, traits_of
from lean_trainer._planning.search import Candidate
from lean_trainer.strategies.base import FIDELITIES, Strategy

#: Added to an estimate that is named as a budget without having been tried.
_UNTRIED_MARGIN = 1.06


@dataclass(frozen=True)
class Leaner:
    """A wish for a plan under so many bytes, and no less true than `fidelity`."""

    bytes: int
    fidelity: str | None = None


class Planner:
    def __init__(self, job: Job, rules: Rules) -> None:
        self._job = job
        self._rules = rules
        self._last: Plan | None = None
        self._rejections: list[tuple[tuple[Strategy, ...], Exception]] = []

    def commit(self, plan: Plan) -> None:
        """After the first update, the optimizer in use is the optimizer for good."""
        self._last, rules = plan, self._rules
        kept = [s for s in plan.strategies if s._permanent and s.name not in {r.name for r in rules.required}]
        optional = tuple(strategy for strategy in rules.optional if not strategy._permanent)
        self._rules = replace(rules, required=(*rules.required, *kept), optional=optional)

    def reject(self, plan: Plan, error: Exception) -> None:
        """Remembers that a real step has shown a strategy to be unsuitable."""
        self._rejections.append((plan.strategies, error))

    def plan(self, batches: Sequence[Any], *, preferred: Plan | None = None, leaner: Leaner | None = None) -> Plan:
        """`preferred` is taken if it fits. A `leaner` plan is taken if there is one."""
        job = self._job
        initialise_lazy_layers(job, batches[0])
        self._check_optimizer()
        while True:
            try:
                return self._plan(batches, preferred, leaner)
            except DoubleBackward:
                job.findings.double_backward = True
            except OtherRows:
                continue
            except (RuntimeError, ValueError, TypeError) as error:
                if isinstance(error, BudgetError) or not self._widen_frozen():
                    raise

    def fits(self, batches: Sequence[Any], plan: Plan) -> bool:
        """Tries a plan on other batches than it was made for."""
        try:
            run_trial(self._job, plan.strategies, plan._grain, largest(batches), self._job.meter.room)
        except (Exception, DoubleBackward):
            return False
        return True

    def _check_optimizer(self) -> None:
        job = self._job
        if not job.trainable():
            raise ValueError("The optimizer has no parameter with requires_grad=True, so there is nothing to train.")
        failure = job.optimizer_facts().failure
        if failure is not None and job.named_optimizer and not isinstance(failure, torch.OutOfMemoryError):
            raise ValueError(
                f"{type(job.optimizer()).__name__} cannot step this model's parameters ({failure}). "
                "Choose another optimizer."
            ) from failure

    def _widen_frozen(self) -> bool:
        job = self._job
        frozen = any(not p.requires_grad and p.dtype in SIXTEEN_BITS for p in job.weights.parameters())
        if job.findings.widen_frozen or not frozen:
            return False
        job.findings.widen_frozen = True
        return True

    def _attempt(self, batches: Sequence[Any], limit: int | None) -> Attempt:
        attempt = Attempt(self._job, self._rules, batches, limit)
        for strategies, error in self._rejections:
            attempt.catalogue.reject(strategies, error)
        return attempt

    def _plan(self, batches: Sequence[Any], preferred: Plan | None, leaner: Leaner | None) -> Plan:
        job, rules = self._job, self._rules
        rules.check(traits_of(job), own_optimizer=False)
        attempt = self._attempt(batches, job.meter.room)
        if preferred is not None and (tried := self._try_given(attempt, preferred)):
            return replace(preferred, predicted_bytes=tried.peak, _budget=job.meter.budget, _device=str(job.device))
        first = rules.levels()[0]
        tried = None
        if leaner is not None and leaner.bytes < job.meter.room:
            level = min(first, leaner.fidelity or first, key=FIDELITIES.index)
            tried = attempt.fastest(level, leaner.bytes)
        if tried is None and (leaner or preferred):  # What was learnt under other terms would mislead.
            attempt = self._attempt(batches, job.meter.room)
        for level in rules.levels():
            tried = tried or attempt.fastest(level, job.meter.room)
            if tried is not None:
                if level != first:
                    self._warn_of_descent(attempt, tried.candidate, first)
                return self._as_plan(attempt, tried)
            _raise_own_error(attempt)
        if preferred is None and leaner is None and self._last and self._still_holds(self._last, attempt, batches):
            return self._last
        raise self._refusal(attempt, batches)

    def _still_holds(self, plan: Plan, attempt: Attempt, batches: Sequence[Any]) -> bool:
        """Profiles run beside the optimizer's state in a second fit, and may lack room that its last plan has."""
        doubted = self._rejections or any(strategy.name in attempt.catalogue.reasons for strategy in plan.strategies)
        return not doubted and not conflict(plan.strategies, traits_of(self._job)) and self.fits(batches, plan)

    def _try_given(self, attempt: Attempt, plan: Plan) -> Tried | None:
        found = conflict(plan.strategies, traits_of(self._job))
        replaces = [s.name for s in plan.strategies if s._permanent]
        if self._last and replaces != [s.name for s in self._last.strategies if s._permanent]:
            found = "it uses another optimizer than the updates so far"
        elif replaces and self._job.own_optimizer and self._rules.fidelity == "auto":
            found = f"{replaces[0]} would replace the optimizer that you gave"
        if found:
            raise ValueError(f"The given plan does not suit this run: {found}. Leave plan= out to get a new one.")
        basis = attempt.catalogue.measure(tuple(s for s in plan.strategies if s.profiled)).basis
        if basis is None:
            return None
        try:
            situation = attempt.catalogue.situation(basis)
            # Asking again shows whether the model still suits them, and lets the profile find their blocks.
            offered = tuple(o for s in plan.strategies if not s.profiled for o in s.options(situation)[:1])
        except Unsuitable:
            return None
        if not is_within(fidelity_of(offered), plan.fidelity):
            return None
        candidate = Candidate.of(basis, plan.strategies, plan._grain)
        peak = attempt.trial(candidate, self._job.meter.room) if candidate.grain == plan._grain else None
        return None if peak is None else Tried(candidate, peak)

    def _as_plan(self, attempt: Attempt, tried: Tried) -> Plan:
        job, chosen = self._job, tried.candidate
        notes = explain.notes(job, attempt.catalogue, chosen, job.meter.room)
        strategies = tuple(sorted(chosen.strategies, key=lambda strategy: strategy.order))
        strained = any(not attempt.catalogue.is_required(s) and s._arithmetic() is None for s in strategies)
        return Plan(
            strategies,
            tried.peak,
            job.meter.budget,
            str(job.device),
            chosen.grain,
            tuple(notes),
            chosen.layout,
            chosen.retryable,
            strained,
        )

    def _warn_of_descent(self, attempt: Attempt, chosen: Candidate, level: str) -> None:
        changes = "; ".join(f"{s.name} ({s.describe()})" for s in chosen.strategies if not is_within(s.fidelity, level))
        enough = self._estimated_minimum(attempt, level)
        remedy = f"A budget of {format_bytes(enough, round_up=True)}" if enough else "A larger budget"
        warnings.warn(
            f"Nothing fits {format_bytes(self._job.meter.budget)} at {level!r} fidelity, so the plan goes down to "
            f"{fidelity_of(chosen.strategies)!r}: {changes}. {remedy} would avoid this; "
            f"fidelity={level!r} refuses instead.",
            stacklevel=2,
        )

    def _estimated_minimum(self, attempt: Attempt, level: str) -> int | None:
        meter = self._job.meter
        leanest = attempt.leanest(level, untried=False)
        if leanest is None:
            return None
        needed = max(leanest.bytes - min(0, leanest.basis.correction), meter.room)
        return math.ceil(needed * _UNTRIED_MARGIN) + meter.budget - meter.room

    def _measured_minimum(self, batches: Sequence[Any], level: str) -> int:
        """On the CPU the budget is no physical limit, so the answer is tried before it is given."""
        attempt = self._attempt(batches, None)
        peak = None
        while peak is None:
            leanest = attempt.leanest(level)
            if leanest is None:
                _raise_own_error(attempt)
                raise torch.OutOfMemoryError("The step runs out of memory even without a limit.")
            peak = attempt.trial(leanest, None)
        meter = self._job.meter
        budget = max(math.ceil(peak * 1.006), math.ceil(meter.budget * 1.01), 1024)
        for misses in range(20):
            room = meter.room_in(budget)
            if not self._job.updates:  # A new run must also pay for converting the weights.
                self._job.weights.hand_back(None)
            if self._attempt(batches, room).fastest(level, room):
                break
            budget = math.ceil(budget * (1.02 + 0.02 * misses))
        return budget

    def _refusal(self, attempt: Attempt, batches: Sequence[Any]) -> BudgetError:
        job, level = self._job, self._rules.levels()[-1]
        if job.device.type == "cpu":
            minimum = self._measured_minimum(batches, level)
        else:
            if attempt.leanest(level, untried=False) is None:  # Not even a profile fits the card's budget.
                variants = attempt.catalogue.variants(level)
                for variant in sorted(variants, key=len, reverse=True)[:2]:
                    attempt.catalogue.measure(variant, on_host=True)
            minimum = self._estimated_minimum(attempt, level) or 2 * job.weights.bytes_as_arrived() + job.meter.budget
        lines = [
            f"No plan fits the budget of {format_bytes(job.meter.budget)} at fidelity={self._rules.fidelity!r}. "
            f"The smallest budget that works is {format_bytes(minimum, round_up=True)} ({minimum} bytes). "
            "Raise the budget, use smaller batches, or allow more through fidelity= and exclude=.",
            *(f"  {name} cannot help: {reason}" for name, reason in attempt.catalogue.reasons.items()),
        ]
        return BudgetError("\n".join(lines), minimum)


def _raise_own_error(attempt: Attempt) -> None:
    """If nothing ran, and not for lack of memory, the fault is in the user's model, loss or batch."""
    entries = list(attempt.catalogue.measured.values())
    errors = [e for e in entries if e.error and not isinstance(e.error, torch.OutOfMemoryError | Unsuitable)]
    if errors and not any(entry.basis for entry in entries):
        error = min(errors, key=lambda entry: len(entry.strategies)).error
        assert error is not None
        raise error
