"""A step in which several optimizers take turns, each under a plan of its own. A lone one is the phase None."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from lean_trainer._core.errors import BudgetError, unknown
from lean_trainer._core.optimizers import members_of, parameters_of
from lean_trainer._planner.constraints import Constraints
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.planner import Planner, PlanRequest
from lean_trainer._planner.voting import VotingPlanner
from lean_trainer._step.job import Job
from lean_trainer._step.train_step import StepResult
from lean_trainer.engine.executor import PlanExecutor, steps_to_come, waiting

Phase = str | None


class Planners:
    def __init__(self, job: Job, constraints: Constraints) -> None:
        self.constraints = constraints
        self._job = job
        self._each: dict[Phase, Planner] = {}

    def __getitem__(self, phase: Phase) -> Planner:
        if phase not in self._each:
            self._each[phase] = (VotingPlanner if self._job.world.joined else Planner)(self._job, self.constraints)
        return self._each[phase]

    def plan(self, batches: Sequence[Any], request: PlanRequest) -> dict[Phase, Plan]:
        """All phases take the placement of the plan that saves the most, or each turn would have to move the state."""
        plans, refusals = {}, []
        members = members_of(self._job.optim.get()) if self._job.options.takes_turns else {}
        # An optimizer with nothing to train yet gets its plan at its first turn.
        active = [p for p in self._job.phases() if p is None or any(t.requires_grad for t in parameters_of(members[p]))]
        for phase in active or self._job.phases():
            self[phase].keep_as(None)
            try:
                plans[phase] = self._plan(phase, batches, request)
            except BudgetError as error:
                refusals.append(error)
        if refusals:
            raise max(refusals, key=lambda error: error.minimum_bytes)
        leader = max(plans.values(), key=lambda plan: plan.layout)
        for phase, plan in plans.items() if len(plans) > 1 else ():
            self[phase].keep_as(leader)
            if plan.layout != leader.layout:
                plans[phase] = self._plan(phase, batches, replace(request, preferred=None))
        return plans

    def _plan(self, phase: Phase, batches: Sequence[Any], request: PlanRequest) -> Plan:
        preferred = request.preferred and request.preferred.for_phase(phase)
        with self._job.in_phase(phase), waiting(self._job):
            return self[phase].plan(batches, replace(request, preferred=preferred))


class PhaseExecutors:
    """The steps of one run."""

    def __init__(self, job: Job, planners: Planners) -> None:
        self.planners, self._job = planners, job
        #: A plan to use while it fits.
        self.given: Plan | None = None
        self.by_phase: dict[Phase, PlanExecutor] = {}

    @property
    def plans(self) -> dict[Phase, Plan]:
        return {phase: executor.plan for phase, executor in self.by_phase.items() if executor.plan}

    @property
    def familiar(self) -> bool:
        return bool(self.by_phase) and all(executor.familiar for executor in self.by_phase.values())

    def start(self) -> None:
        for phase in self._job.phases():
            given = self.given and self.given.for_phase(phase)
            self.by_phase[phase] = PlanExecutor(self._job, self.planners[phase], given)

    def step(self, batches: Sequence[Any]) -> StepResult:
        if not self.by_phase:
            self.start()
        if self._job.headers.of(batches).interrupted:  # Every rank must put its plan in force anew.
            self.close()
        if None in self.by_phase:
            return self._step(None, batches)
        executors, results = list(self.by_phase.values()), dict[Phase, StepResult]()
        if not any(executor.plan_caches for executor in executors):  # A refusal must come before any update.
            request = PlanRequest(self.given, steps=steps_to_come(self._job.loop))
            for phase, plan in self.planners.plan(batches, request).items():
                with self._job.in_phase(phase):
                    self.by_phase[phase].begin_with(batches, plan)
        for phase in self._turns():
            others = [executor for executor in executors if executor is not self.by_phase[phase]]
            for executor in (executor for executor in others if not _is_bare(executor.plan)):
                executor.close()
            result = self._step(phase, batches)
            for executor in () if _is_bare(self.by_phase[phase].plan) else others:
                executor.close()
            if phase not in results or not results[phase].skipped:
                results[phase] = result
        return _merged(results)

    def _step(self, phase: Phase, batches: Sequence[Any]) -> StepResult:
        with nullcontext() if phase is None else self._job.in_phase(phase):
            result = self.by_phase[phase].step(batches)
        self._job.weights.shards.caught_up()
        if not result.skipped:
            self._job.loop.after_update(phase)
        return result

    def synchronize(self) -> None:
        for executor in self.by_phase.values():
            executor.synchronize()

    def close(self) -> None:
        for executor in self.by_phase.values():
            executor.close()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Frees the model of the plan's patches, and the device of its graphs and buffers."""
        self._job.headers.interrupted = True
        resumes = {phase: executor.suspend() for phase, executor in self.by_phase.items()}
        try:
            yield
        finally:
            for phase, resume in resumes.items():
                with self._job.in_phase(phase):
                    resume()

    def _turns(self) -> list[str]:
        names = [str(phase) for phase in self.by_phase]
        turns = self._job.loop.choose_phases(list(names))
        turns = [turns] if isinstance(turns, str) else list(turns or ())
        if not turns:
            raise ValueError(f"choose_phases must return at least one of: {', '.join(names)}.")
        for name in set(turns) - set(names):
            raise unknown("optimizer in choose_phases", str(name), names)
        return turns


def _is_bare(plan: Plan | None) -> bool:
    """Such a plan leaves the model as it is, and so can stay active during another one's turn."""
    return plan is not None and not plan.bucketing and all(s.patches_nothing or s.is_noop for s in plan.strategies)


def _merged(results: Mapping[Phase, StepResult]) -> StepResult:
    """The loss is the first phase's, and each one's is among the metrics."""
    each = list(results.values())
    metrics = {f"{phase}_loss": result.loss for phase, result in results.items()}
    metrics |= {name: value for result in reversed(each) for name, value in result.metrics.items()}
    worst = max(each, key=lambda result: (result.skipped, not result.harmless))
    return StepResult(each[0].loss, metrics, each[0].grad_norm, worst.skip_reason, worst.harmless)
