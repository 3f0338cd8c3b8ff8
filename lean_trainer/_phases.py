"""A step in which several optimizers take turns, each under a plan of its own. A lone one is the phase None."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lean_trainer._council import Council
from lean_trainer._errors import BudgetError, unknown
from lean_trainer._feed import Feed
from lean_trainer._job import Job
from lean_trainer._optim.groups import parameters_of
from lean_trainer._optim.team import members_of
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.planner import Planner, Wishes
from lean_trainer._planning.rules import Rules
from lean_trainer._runner import Runner
from lean_trainer._step import Outcome

Phase = str | None


class Planners:
    def __init__(self, job: Job, rules: Rules) -> None:
        self.rules = rules
        self._job = job
        self._each: dict[Phase, Planner] = {}

    def __getitem__(self, phase: Phase) -> Planner:
        if phase not in self._each:
            self._each[phase] = (Council if self._job.world.size > 1 else Planner)(self._job, self.rules)
        return self._each[phase]

    def plan(self, batches: Sequence[Any], wishes: Wishes) -> dict[Phase, Plan]:
        """The leanest plan decides where the weights and the state are, or each turn would have to move them."""
        plans, refusals = {}, []
        members = members_of(self._job.optimizer()) if self._job.takes_turns else {}
        # An optimizer with nothing to train yet gets its plan at its first turn.
        active = [p for p in self._job.phases() if p is None or any(t.requires_grad for t in parameters_of(members[p]))]
        for phase in active or self._job.phases():
            self[phase].keep_as(None)
            try:
                plans[phase] = self._plan(phase, batches, wishes)
            except BudgetError as error:
                refusals.append(error)
        if refusals:
            raise max(refusals, key=lambda error: error.minimum_bytes)
        leader = max(plans.values(), key=lambda plan: plan._layout)
        for phase, plan in plans.items() if len(plans) > 1 else ():
            self[phase].keep_as(leader)
            if plan._layout != leader._layout:
                plans[phase] = self._plan(phase, batches, replace(wishes, preferred=None))
        return plans

    def _plan(self, phase: Phase, batches: Sequence[Any], wishes: Wishes) -> Plan:
        with self._job.phase(phase):
            return self[phase].plan(
                batches, replace(wishes, preferred=wishes.preferred and wishes.preferred._for(phase))
            )


class Stepper:
    """The steps of one fit. `choose` picks among the optimizers' names those whose turn it is."""

    def __init__(
        self,
        job: Job,
        planners: Planners,
        feed: Feed,
        given: Plan | None,
        announce: Callable[[Plan, str], None],
        choose: Callable[[list[str]], Sequence[str]],
    ) -> None:
        self.planners, self.given = planners, given
        self.runners: dict[Phase, Runner] = {}
        self._job, self._feed, self._announce, self._choose = job, feed, announce, choose

    @property
    def plans(self) -> dict[Phase, Plan]:
        return {phase: runner.plan for phase, runner in self.runners.items() if runner.plan}

    @property
    def familiar(self) -> bool:
        return bool(self.runners) and all(runner.familiar for runner in self.runners.values())

    def make_runners(self) -> None:
        for phase in self._job.phases():
            given, announce = self.given and self.given._for(phase), functools.partial(self._announce_for, phase)
            self.runners[phase] = Runner(self._job, self.planners[phase], self._feed, given, announce)

    def step(self, batches: Sequence[Any], after_update: Callable[[Phase], None]) -> dict[Phase, Outcome]:
        if not self.runners:
            self.make_runners()
        if None in self.runners:
            outcome = self.runners[None].step(batches)
            if outcome.skipped is None:
                after_update(None)
            return {None: outcome}
        if not any(runner.repertoires for runner in self.runners.values()):  # A refusal must come before any update.
            for phase, plan in self.planners.plan(
                batches, Wishes(self.given, steps=self._feed.steps_to_come())
            ).items():
                with self._job.phase(phase):
                    self.runners[phase].begin_with(batches, plan)
        outcomes: dict[Phase, Outcome] = {}
        for phase in self._turns():
            self._make_way(phase, [runner for runner in self.runners.values() if not _is_bare(runner.plan)])
            with self._job.phase(phase):
                outcome = self.runners[phase].step(batches)
            if not _is_bare(self.runners[phase].plan):
                self._make_way(phase, list(self.runners.values()))
            if outcome.skipped is None:
                after_update(phase)
            if phase not in outcomes or outcomes[phase].skipped is None:
                outcomes[phase] = outcome
        return outcomes

    def settle(self) -> None:
        for runner in self.runners.values():
            runner.settle()

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Frees the model of the plan's patches, and the device of its graphs and buffers."""
        resumes = {phase: runner.suspend() for phase, runner in self.runners.items()}
        try:
            yield
        finally:
            for phase, resume in resumes.items():
                with self._job.phase(phase):
                    resume()

    def _turns(self) -> list[str]:
        names = [str(phase) for phase in self.runners]
        turns = self._choose(list(names))
        turns = [turns] if isinstance(turns, str) else list(turns or ())
        if not turns:
            raise ValueError(f"choose_phases must return at least one of: {', '.join(names)}.")
        for name in set(turns) - set(names):
            raise unknown("optimizer in choose_phases", str(name), names)
        return turns

    def _make_way(self, phase: Phase, runners: list[Runner]) -> None:
        for runner in runners:
            if runner is not self.runners[phase]:
                runner.close()

    def _announce_for(self, phase: Phase, plan: Plan, reason: str) -> None:
        self._announce(Plan._of_phases({phase: plan}), reason)


def _is_bare(plan: Plan | None) -> bool:
    """Such a plan leaves the model as it is, and so can stay in force during another one's turn."""
    return plan is not None and not plan._grain and all(s._leaves_model or s._idle for s in plan.strategies)


def merged(outcomes: Mapping[Phase, Outcome]) -> Outcome:
    """The loss is the first phase's, and each one's is among the metrics."""
    if None in outcomes:
        return outcomes[None]
    each = list(outcomes.values())
    metrics = {f"{phase}_loss": outcome.loss for phase, outcome in outcomes.items()}
    metrics |= {name: value for outcome in reversed(each) for name, value in outcome.metrics.items()}
    worst = max(each, key=lambda outcome: (outcome.skipped is not None, not outcome.harmless))
    return Outcome(each[0].loss, metrics, worst.skipped, worst.harmless)
