"""From batches to a plan, or to a refusal that names the smallest budget."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from lean_trainer._errors import BudgetError, DoubleBackward, StartOver, Uninvited, Unsuitable
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._planning import explain
from lean_trainer._planning.accounting import Occasion, account_for
from lean_trainer._planning.attempt import Attempt, Tried
from lean_trainer._planning.plan import Plan, fidelity_of
from lean_trainer._planning.prices import price_list
from lean_trainer._planning.profiling import initialise_lazy_layers
from lean_trainer._planning.race import Race, timed
from lean_trainer._planning.refusal import estimated_minimum, raise_own_error, refusal
from lean_trainer._planning.rules import Rules, conflict, is_within, traits_of
from lean_trainer._planning.search import Candidate
from lean_trainer._planning.trials import largest, run_trial
from lean_trainer.strategies.base import FIDELITIES, Strategy

T = TypeVar("T")
_NOTABLE = 1.03


@dataclass(frozen=True)
class Leaner:
    """A wish for a plan under so many bytes, and no less true than `fidelity`."""

    bytes: int
    fidelity: str | None = None


@dataclass(frozen=True)
class Wishes:
    """`preferred` is taken if it fits, and a `leaner` plan if there is one. `steps` are those still to run."""

    preferred: Plan | None = None
    leaner: Leaner | None = None
    steps: int = 0
    #: The budgets of a price list.
    prices: Sequence[int] | None = None
    #: Whether the report is worth a profile that the search has not needed.
    thorough: bool = False


class Planner:
    def __init__(self, job: Job, rules: Rules) -> None:
        self._job = job
        self._rules = rules
        self._free_rules: Rules | None = None
        self._last: Plan | None = None
        self._race = Race()
        self._rejections: list[tuple[tuple[Strategy, ...], Exception]] = []

    @property
    def permanent(self) -> Strategy | None:
        """What has replaced the optimizer, or must."""
        return next((strategy for strategy in self._rules.required if strategy._permanent), None)

    def commit(self, plan: Plan) -> None:
        self._last = plan
        self.keep_optimizer(plan.strategies)

    def keep_optimizer(self, strategies: Sequence[Strategy]) -> None:
        """After the first update, the optimizer in use is the optimizer for good."""
        rules = self._rules
        kept = [s for s in strategies if s._permanent and s.name not in {r.name for r in rules.required}]
        optional = tuple(strategy for strategy in rules.optional if not strategy._permanent)
        self._rules = replace(rules, required=(*rules.required, *kept), optional=optional)

    def keep_as(self, plan: Plan | None) -> None:
        """Later plans keep the weights and the state as that one does, while any such plan fits."""
        free = self._free_rules or self._rules
        self._rules, self._free_rules = (free.keeping_as(plan), free) if plan else (free, None)

    def reject(self, plan: Plan, error: Exception) -> None:
        """Remembers that a real step has shown a strategy to be unsuitable."""
        self._rejections.append((plan.strategies, error))

    def plan(self, batches: Sequence[Any], wishes: Wishes) -> Plan:
        while True:
            try:
                return self._discovering(batches, lambda: self._plan(batches, wishes))
            except BudgetError:
                if self._free_rules is None:
                    raise
            self.keep_as(None)

    def confirm(self, batches: Sequence[Any], plan: Plan) -> Plan | None:
        """A plan from a checkpoint, if it passes the same checks and trial as a new one."""

        def check() -> Plan | None:
            sound = not conflict(plan.strategies, traits_of(self._job))
            return self._as_given(self._attempt(batches, self._job.meter.room), plan) if sound else None

        return self._discovering(batches, check)

    def _discovering(self, batches: Sequence[Any], work: Callable[[], T]) -> T:
        """Starts over whenever the user's code turns out to need another setting."""
        job = self._job
        initialise_lazy_layers(job, batches[0])
        self._check_optimizer()
        job.findings.hidden_state = job.findings.hidden_state or None  # The code may have changed since its check.
        while True:
            try:
                return work()
            except DoubleBackward:
                job.findings.double_backward = True
            except Uninvited as call:
                job.guests.admit(call.module, job.meter.budget)
            except StartOver:
                continue
            except (RuntimeError, ValueError, TypeError) as error:
                if isinstance(error, BudgetError) or not job.widen_frozen():
                    raise

    def fits(self, batches: Sequence[Any], plan: Plan) -> bool:
        """Tries a plan on other batches than it was made for."""
        return self._fits_here(batches, plan)

    def _fits_here(self, batches: Sequence[Any], plan: Plan) -> bool:
        try:
            run_trial(self._job, plan.strategies, plan._grain, largest(batches), self._job.meter.room)
        except (Exception, DoubleBackward, Uninvited, StartOver):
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

    def _attempt(self, batches: Sequence[Any], limit: int | None) -> Attempt:
        attempt = Attempt(self._job, self._rules, batches, limit)
        for strategies, error in self._rejections:
            attempt.catalogue.reject(strategies, error)
        return attempt

    def _plan(self, batches: Sequence[Any], wishes: Wishes) -> Plan:
        job, rules, preferred, leaner = self._job, self._rules, wishes.preferred, wishes.leaner
        start = job.findings.timings.compiling
        rules.check(traits_of(job), own_optimizer=False)
        if job.findings.hidden_state and preferred and conflict(preferred.strategies, traits_of(job)):
            preferred = None
        attempt = self._attempt(batches, job.meter.room)
        if preferred is not None and (given := self._as_given(attempt, preferred)):
            return given
        first = rules.levels()[0]
        if leaner is not None and leaner.bytes < job.meter.room:
            level = min(first, leaner.fidelity or first, key=FIDELITIES.index)
            if tried := attempt.fastest(level, leaner.bytes):
                return self._as_plan(attempt, tried, level, leaner.bytes, wishes, start)
        if leaner or preferred:  # What was learnt under other terms would mislead.
            attempt = self._attempt(batches, job.meter.room)
        for level in rules.levels():
            tried = attempt.fastest(level, job.meter.room)
            while not tried and link.is_remote(job.device) and attempt.catalogue.drop_accelerator():
                tried = attempt.fastest(level, job.meter.room)
            if tried:
                if level != first:
                    self._warn_of_descent(attempt, tried.candidate, first)
                return self._as_plan(attempt, tried, level, job.meter.room, wishes, start)
            raise_own_error(attempt)
        if preferred is None and leaner is None and self._last and self._still_holds(self._last, attempt, batches):
            return self._last
        raise refusal(attempt, functools.partial(self._attempt, batches), rules.levels()[-1], rules.fidelity)

    def _still_holds(self, plan: Plan, attempt: Attempt, batches: Sequence[Any]) -> bool:
        """Profiles run beside the optimizer's state in a second fit, and may lack room that its last plan has."""
        doubted = self._rejections or any(strategy.name in attempt.catalogue.reasons for strategy in plan.strategies)
        return not doubted and not conflict(plan.strategies, traits_of(self._job)) and self._fits_here(batches, plan)

    def _as_given(self, attempt: Attempt, plan: Plan) -> Plan | None:
        job, tried = self._job, self._try_given(attempt, plan)
        if tried is None:
            return None
        # A plan that is checked again in mid-run has already had larger batches.
        peak = max(tried.peak, plan.predicted_bytes * (plan is self._last))
        level = max(self._rules.levels()[0], plan.fidelity, key=FIDELITIES.index)
        account = account_for(Occasion(attempt, self._rules, tried, level, job.meter.room, None), plan._account)
        return replace(
            plan,
            predicted_bytes=peak,
            _budget=job.meter.budget,
            _device=str(job.device),
            _planning_excess=0,
            _account=account,
            _ranks=(),
        )

    def _try_given(self, attempt: Attempt, plan: Plan) -> Tried | None:
        found = conflict(plan.strategies, traits_of(self._job))
        replaces = [s.name for s in plan.strategies if s._permanent]
        if self._last and replaces != [s.name for s in self._last.strategies if s._permanent]:
            found = "it uses another optimizer than the updates so far"
        elif replaces and self._job.own_optimizer and self._rules.fidelity == "auto":
            found = f"{replaces[0]} would replace the optimizer that you gave"
        elif self._job.world.size > 1 and not any(s._spreads and not s._idle for s in plan.strategies):
            found = "it was made for a single process"
        if found:
            raise ValueError(f"The given plan does not suit this run: {found}. Leave plan= out to get a new one.")
        if any(s._last_resort for s in plan.strategies):
            attempt.catalogue.call_up_last_resorts()
        situation = attempt.catalogue.situation(None)
        if any(
            s._accelerates and not s._idle and attempt.catalogue.current(s).options(situation)[0]._idle
            for s in plan.strategies
        ):
            return None
        basis = attempt.catalogue.measure(tuple(s for s in plan.strategies if s.profiled)).basis
        if basis is None:
            return None
        try:
            situation = attempt.catalogue.situation(basis)
            # Asking again shows whether the model still suits them, and lets the profile find their blocks.
            offered = tuple(o for s in plan.strategies if not s.profiled for o in s.options(situation)[:1])
            candidate = Candidate.of(basis, plan.strategies, plan._grain)
        except (Unsuitable, KeyError):  # The latter for a block that this profile does not have.
            return None
        if not is_within(fidelity_of(offered), plan.fidelity):
            return None
        peak = (
            attempt.trial(candidate, self._job.meter.room)
            if candidate.grain == plan._grain and candidate.fits_host
            else None
        )
        return None if peak is None else Tried(candidate, peak)

    def _as_plan(self, attempt: Attempt, tried: Tried, level: str, room: int, wishes: Wishes, start: float) -> Plan:
        job, race, remote = self._job, self._race, link.is_remote(self._job.device)
        compiling = job.findings.timings.compiling - start
        if remote:
            tried = race.run(attempt, tried, level, room, wishes.steps)
        elif wishes.prices is not None:
            tried = timed(attempt, tried)
        chosen, cost = tried.candidate, tried.candidate.cost
        notes = explain.notes(job, attempt.catalogue, chosen, job.meter.room)
        notes += [f"passed over {name}: {reason}" for name, reason in (race.verdicts | race.postponed).items()]
        # The CPU's meter cannot follow compiled code, so each new size needs a trial of the plain code.
        blind = not remote and any(s._accelerates and s._traced() is None and not s._idle for s in chosen.strategies)
        peak = tried.peak
        if job.device.type == "cuda" and not (job.updates or wishes.leaner) and job.meter.peak > _NOTABLE * peak:
            peak = job.meter.peak
            notes.append(f"the steps take {format_bytes(tried.peak)}; the peak is that of trying other plans")
        return Plan(
            tuple(sorted(chosen.strategies, key=lambda strategy: strategy.order)),
            peak,
            job.meter.budget,
            str(job.device),
            chosen.grain,
            tuple(notes),
            _layout=(
                cost._keeping.sharded,
                len(cost._keeping.away | cost._keeping.fetched),
                cost._keeping.packed,
                cost._keeping.offloaded,
                cost._keeping.compensated,
                chosen.basis.narrow_gradient_bytes,
            ),
            _retryable=not (cost._in_backward or blind),
            _strained=any(map(attempt.catalogue.is_a_burden, chosen.strategies)),
            predicted_seconds=attempt.step_seconds(tried),
            compile_seconds=compiling + race.seconds,
            prices=() if wishes.prices is None else price_list(attempt, tried, level, wishes.prices),
            _repaid_from=race.repaid_from,
            _planning_excess=peak - tried.peak,
            _account=account_for(Occasion(attempt, self._rules, tried, level, room, race, wishes.thorough)),
        )

    def _warn_of_descent(self, attempt: Attempt, chosen: Candidate, level: str) -> None:
        changes = "; ".join(f"{s.name} ({s.describe()})" for s in chosen.strategies if not is_within(s.fidelity, level))
        enough = estimated_minimum(attempt, level)
        remedy = f"A budget of {format_bytes(enough, round_up=True)}" if enough else "A larger budget"
        warnings.warn(
            f"Nothing fits {format_bytes(self._job.meter.budget)} at {level!r} fidelity, so the plan goes down to "
            f"{fidelity_of(chosen.strategies)!r}: {changes}. {remedy} would avoid this; "
            f"fidelity={level!r} refuses instead.",
            stacklevel=2,
        )
