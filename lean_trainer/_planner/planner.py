"""From batches to a plan for training, or to a refusal that names the smallest budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from lean_trainer._core import _torch, trees
from lean_trainer._core.errors import (
    BudgetError,
    DoubleBackward,
    KeepWhole,
    NoWayAcrossRanks,
    StartOver,
    Unsuitable,
    UntrackedModule,
    warn,
)
from lean_trainer._core.memory import link
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.status import doing
from lean_trainer._planner.autotuner import Autotuner, timed
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.constraints import Constraints, conflict, is_within, traits_of
from lean_trainer._planner.explain.accounting import PlanOrigin, account_for
from lean_trainer._planner.explain.notes import notes_on
from lean_trainer._planner.explain.prices import price_list
from lean_trainer._planner.explain.refusal import what_takes_the_memory
from lean_trainer._planner.minimum import estimated_minimum, lack_of_host_memory, measured_minimum, raise_users_error
from lean_trainer._planner.plan import Plan, fidelity_of
from lean_trainer._planner.plan_search import Findings, PlanSearch, Tried
from lean_trainer._planner.profiling import initialise_lazy_layers
from lean_trainer._planner.sandbox import released
from lean_trainer._planner.strategy import FIDELITIES, Strategy, named, registered
from lean_trainer._planner.trials import largest, run_trial
from lean_trainer._step.job import Job

T = TypeVar("T")
#: If planning itself peaks this far above the plan's steps, the plan says so.
_NOTABLE = 1.03


@dataclass(frozen=True)
class Leaner:
    """Asks for a plan under so many bytes, and no less true than `fidelity`."""

    bytes: int
    fidelity: str | None = None


@dataclass(frozen=True)
class PlanRequest:
    """`preferred` is taken if it fits, and a `leaner` plan if there is one. `steps` are those still to run."""

    preferred: Plan | None = None
    leaner: Leaner | None = None
    steps: int = 0
    #: The budgets of a price list.
    prices: Sequence[int] | None = None
    #: Whether the report is worth a profile that the search has not needed.
    thorough: bool = False
    #: Whether another search may follow. This one then lowers no fidelity, and looks for no smallest budget.
    tentative: bool = False
    may_tile: bool = True


class Planner:
    def __init__(self, job: Job, constraints: Constraints) -> None:
        self._job, self._constraints = job, constraints
        #: The constraints from before `keep_as`.
        self._free_constraints: Constraints | None = None
        self._last: Plan | None = None
        self._autotuner = Autotuner()
        self._rejections: list[tuple[tuple[Strategy, ...], Exception]] = []

    @property
    def permanent(self) -> Strategy | None:
        """What has replaced the optimizer, or must."""
        return next((strategy for strategy in self._constraints.required if strategy.replaces_optimizer), None)

    def check_constraints(self, traits: frozenset[str]) -> None:
        self._constraints.check(traits, own_optimizer=False)

    def commit(self, plan: Plan) -> None:
        self._last = plan
        self.keep_optimizer(plan.strategies)

    def keep_optimizer(self, strategies: Sequence[Strategy]) -> None:
        """After the first update, the optimizer in use is the optimizer for good."""
        constraints = self._constraints
        kept = [s for s in strategies if s.replaces_optimizer and s.name not in {r.name for r in constraints.required}]
        optional = tuple(strategy for strategy in constraints.optional if not strategy.replaces_optimizer)
        self._constraints = replace(constraints, required=(*constraints.required, *kept), optional=optional)

    def keep_as(self, plan: Plan | None) -> None:
        """Later plans keep the weights and the state as that one does, while any such plan fits."""
        free = self._free_constraints or self._constraints
        self._constraints, self._free_constraints = (free.keeping_as(plan), free) if plan else (free, None)

    def reject(self, plan: Plan, error: Exception) -> None:
        """Remembers that a real step has shown a strategy to be unsuitable."""
        self._rejections.append((plan.strategies, error))

    def plan(self, batches: Sequence[Any], request: PlanRequest) -> Plan:
        batches = trees.detached(batches)
        while True:
            try:
                return self._retrying(batches, lambda: self._plan(batches, request))
            except BudgetError:
                if self._free_constraints is None:
                    raise
            self.keep_as(None)

    def confirm(self, batches: Sequence[Any], plan: Plan) -> Plan | None:
        """A plan from a checkpoint, if it passes the same checks and trial as a new one."""
        batches = trees.detached(batches)

        def check() -> Plan | None:
            return self._as_given(self._search(batches, self._job.meter.room), plan) if self._is_sound(plan) else None

        return self._retrying(batches, check)

    def fits(self, batches: Sequence[Any], plan: Plan) -> bool:
        """Tries a plan on other batches than it was made for."""
        try:
            batch = trees.detached(largest(batches))
            run_trial(self._job, plan.strategies, plan.bucketing, batch, self._job.meter.room)
        except (Exception, DoubleBackward, UntrackedModule, StartOver, KeepWhole):
            return False
        return True

    def _is_sound(self, plan: Plan) -> bool:
        return not conflict(plan.strategies, traits_of(self._job))

    def _retrying(self, batches: Sequence[Any], work: Callable[[], T]) -> T:
        """Starts over whenever the user's code turns out to need another setting."""
        job = self._job
        initialise_lazy_layers(job, batches[0])
        if not job.optim.trainable():
            raise ValueError("The optimizer has no parameter with requires_grad=True, so there is nothing to train.")
        failure = job.optim.facts().failure
        if failure is not None and job.options.named_optimizer and not isinstance(failure, torch.OutOfMemoryError):
            problem = f"{type(job.optim.get()).__name__} cannot step this model's parameters ({failure})"
            raise ValueError(f"{problem}. Choose another optimizer.") from failure
        job.facts.hidden_state = job.facts.hidden_state or None  # The code may have changed since its check.
        while True:
            try:
                return work()
            except DoubleBackward:
                job.facts.double_backward = True
            except UntrackedModule as call:
                job.state.auxiliary.admit(released(call), job.meter.budget)
            except StartOver:
                continue
            except (RuntimeError, ValueError, TypeError) as error:
                if operator := _torch.refused_operator(error):
                    raise NotImplementedError(
                        f"The step calls torch's {operator}, a higher-order operator whose memory the planner cannot "
                        "see. Use scaled_dot_product_attention in place of flex_attention (attn_implementation='sdpa' "
                        "in transformers), and Python's `if` and loops in place of the others."
                    ) from error
                if isinstance(error, BudgetError | NoWayAcrossRanks) or not job.upcast_frozen():
                    raise

    def _search(
        self, batches: Sequence[Any], limit: int | None, known: Findings | None = None, *, may_tile: bool = True
    ) -> PlanSearch:
        search = PlanSearch(self._job, self._constraints, batches, limit, known)
        search.may_tile = may_tile
        for strategies, error in self._rejections:
            search.search_space.reject(strategies, error)
        return search

    def _plan(self, batches: Sequence[Any], request: PlanRequest) -> Plan:
        job, levels, preferred, leaner = self._job, self._constraints.levels(), request.preferred, request.leaner
        compiled_before = job.runtime.timings.compiling
        self.check_constraints(traits_of(job))
        if job.facts.hidden_state and preferred and not self._is_sound(preferred):
            preferred = None
        search = self._search(batches, job.meter.room, may_tile=request.may_tile)
        if preferred and (given := self._as_given(search, preferred)):
            return given
        if leaner and leaner.bytes < job.meter.room:
            level = min(levels[0], leaner.fidelity or levels[0], key=FIDELITIES.index)
            if tried := search.fastest(level, leaner.bytes):
                return self._as_plan(search, tried, level, leaner.bytes, request, compiled_before)
        if leaner or preferred:  # What was learnt under other terms would mislead.
            search = self._search(batches, job.meter.room, search.findings, may_tile=request.may_tile)
        for level in levels:
            tried = search.fastest(level, job.meter.room)
            while not tried and link.is_accelerator(job.device) and search.search_space.drop_speed_strategy():
                tried = search.fastest(level, job.meter.room)
            if tried:
                if level != levels[0]:
                    _warn_of_lower_fidelity(search, tried.candidate, levels[0])
                return self._as_plan(search, tried, level, job.meter.room, request, compiled_before)
            raise_users_error(search)
            if request.tentative:
                raise BudgetError("No plan fits.", job.meter.budget)
        if not (preferred or leaner or self._rejections) and (last := self._last):
            # Profiles run beside the optimizer's state in a second fit, and may lack room that its last plan has.
            doubted = any(strategy.name in search.search_space.reasons for strategy in last.strategies)
            if not doubted and self._is_sound(last) and Planner.fits(self, batches, last):  # On this rank alone.
                return last
        with doing("looking for the smallest budget"):
            raise self._refusal(search, levels[-1])

    def _as_given(self, search: PlanSearch, plan: Plan) -> Plan | None:
        self._check_given(plan)
        job, candidate = self._job, _candidate_for(search, plan)
        if not candidate or (peak := search.trial(candidate, job.meter.room)) is None:
            return None
        level = max(self._constraints.levels()[0], plan.fidelity, key=FIDELITIES.index)
        origin = PlanOrigin(search, self._constraints, Tried(candidate, peak), level, job.meter.room, None)
        # A plan that is checked again in mid-run has already had larger batches.
        plan = replace(plan, predicted_bytes=max(peak, plan.predicted_bytes * (plan is self._last)), planning_excess=0)
        account = account_for(origin, plan.account)
        return replace(plan, budget=job.meter.budget, device=str(job.device), account=account, ranks=())

    def _check_given(self, plan: Plan) -> None:
        job, found = self._job, conflict(plan.strategies, traits_of(self._job))
        replaces = [s.name for s in plan.strategies if s.replaces_optimizer]
        if self._last and replaces != [s.name for s in self._last.strategies if s.replaces_optimizer]:
            found = "it uses another optimizer than the updates so far"
        elif replaces and job.options.own_optimizer and self._constraints.fidelity == "auto":
            found = f"{replaces[0]} would replace the optimizer that you gave"
        elif job.world.size > 1 and not any(s.is_distributed and not s.is_noop for s in plan.strategies):
            found = "it was made for a single process"
        if found:
            raise ValueError(f"The given plan does not suit this run: {found}. Leave plan= out to get a new one.")

    def _as_plan(
        self, search: PlanSearch, tried: Tried, level: str, room: int, request: PlanRequest, compiled_before: float
    ) -> Plan:
        job, tuner, on_gpu = self._job, self._autotuner, link.is_accelerator(self._job.device)
        compile_seconds = job.runtime.timings.compiling - compiled_before
        if on_gpu:
            tried = tuner.run(search, tried, level, room, request.steps)
        elif request.prices is not None:
            tried = timed(search, tried)
        chosen, placement, peak = tried.candidate, tried.candidate.cost.placement, tried.peak
        notes = notes_on(job, search.search_space, chosen, job.meter.room)
        notes += [f"passed over {name}: {reason}" for name, reason in (tuner.rejected | tuner.postponed).items()]
        if job.device.type == "cuda" and not (job.optim.updates or request.leaner) and job.meter.peak > _NOTABLE * peak:
            peak = job.meter.peak
            notes.append(f"the steps take {format_bytes(tried.peak)}; the peak is that of trying other plans")
        # The CPU's meter cannot follow compiled code, so each new size needs a trial of the plain code.
        blind = not on_gpu and any(s.for_speed and s.profiled_as() is None and not s.is_noop for s in chosen.strategies)
        # A rank that ran out of memory would leave the others waiting in the loss's own collectives.
        may_hang = job.options.hosted and job.world.size > 1
        weights = placement.sharded, len(placement.offloaded_weights)
        return Plan(
            tuple(sorted(chosen.strategies, key=lambda strategy: strategy.order)),
            peak,
            job.meter.budget,
            str(job.device),
            chosen.bucketing,
            tuple(notes),
            (
                *weights,
                placement.packed,
                placement.offloaded_share,
                placement.compensated,
                chosen.profiled.half_gradient_bytes,
            ),
            retryable=not (chosen.cost.in_backward or blind or may_hang),
            strained=any(map(search.search_space.is_a_burden, chosen.strategies)),
            predicted_seconds=search.step_seconds(tried),
            compile_seconds=compile_seconds + tuner.seconds,
            prices=() if request.prices is None else price_list(search, tried, level, request.prices),
            repaid_from=tuner.repaid_from,
            planning_excess=peak - tried.peak,
            account=account_for(PlanOrigin(search, self._constraints, tried, level, room, tuner, request.thorough)),
        )

    def _refusal(self, search: PlanSearch, level: str) -> BudgetError:
        job, fidelity, reasons = self._job, self._constraints.fidelity, search.search_space.reasons
        advice = []
        if not link.is_accelerator(job.device):
            with job.meter.off_the_record():
                minimum, leanest = measured_minimum(
                    lambda limit: self._search(search.batches, limit, search.findings), level
                )
        else:
            if search.leanest(level, untried=False, any_host=True) is None:  # Not even a profile fits the budget.
                search.search_space.measure_all(level, on_host=True)
            estimate, advice = estimated_minimum(search, level), list(lack_of_host_memory(search, level))
            if estimate is None and advice:
                return BudgetError(f"No plan fits, whatever the budget.\n  {advice[0]}", job.meter.budget)
            minimum = estimate or 2 * job.weights.bytes_as_arrived() + job.meter.budget
            leanest = search.leanest(level, untried=False)
        keeps_optimizer = fidelity == "auto" and (job.options.own_optimizer or job.options.own_rate) and not job.phase
        if keeps_optimizer and any(named(name).replaces_optimizer for name in reasons.keys() & registered):
            kept = 'Since you chose the optimizer or its rate, it is kept. fidelity="any" allows one with less state.'
            advice.insert(0, kept)
        advice[:0] = what_takes_the_memory(leanest, self._constraints.excluded) if leanest else ()
        used = {strategy.name for strategy in leanest.strategies} if leanest else set()
        advice += [f"{name} cannot help: {reason}" for name, reason in reasons.items() if name not in used]
        problem = (
            f"No plan fits the budget of {format_bytes(job.meter.budget)} at fidelity={fidelity!r}. "
            f"The smallest budget that works is {format_bytes(minimum, round_up=True)} ({minimum} bytes). "
            "Raise the budget, use smaller batches, or allow more through fidelity= and exclude=."
        )
        return BudgetError("\n  ".join([problem, *advice]), minimum)


def _candidate_for(search: PlanSearch, plan: Plan) -> Candidate | None:
    """A given plan on a new profile, unless it no longer suits the model or the machine."""
    space = search.search_space
    if any(s.is_last_resort for s in plan.strategies):
        space.offer_last_resorts()
    for_speed = (space.current(s) for s in plan.strategies if s.for_speed and not s.is_noop)
    if any(strategy.options(space.situation(None))[0].is_noop for strategy in for_speed):
        return None
    if (profiled := space.measure(tuple(s for s in plan.strategies if s.profiled)).profiled) is None:
        return None
    try:
        # Asking again shows whether the model still suits them, and lets the profile find their blocks.
        options = [s.options(space.situation(profiled)) for s in plan.strategies if not (s.profiled or s.is_noop)]
        candidate = Candidate.of(profiled, plan.strategies, plan.bucketing)
    except (Unsuitable, KeyError):  # The latter for a block that this profile does not have.
        return None
    if any(each and all(option.is_noop for option in each) for each in options):
        return None
    offered = tuple(option for each in options for option in each[:1])
    is_same = is_within(fidelity_of(offered), plan.fidelity) and candidate.bucketing == plan.bucketing
    return candidate if is_same and candidate.fits_host else None


def _warn_of_lower_fidelity(search: PlanSearch, chosen: Candidate, level: str) -> None:
    changes = "; ".join(f"{s.name} ({s.describe()})" for s in chosen.strategies if not is_within(s.fidelity, level))
    enough = estimated_minimum(search, level)
    remedy = f"A budget of {format_bytes(enough, round_up=True)}" if enough else "A larger budget"
    warn(
        f"Nothing fits {format_bytes(search.job.meter.budget)} at {level!r} fidelity, so the plan goes down to "
        f"{fidelity_of(chosen.strategies)!r}: {changes}. {remedy} would avoid this; "
        f"fidelity={level!r} refuses instead."
    )
