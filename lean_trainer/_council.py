"""Planning on several ranks: each plans for its own card and batch, and all take the fastest plan that suits all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lean_trainer._errors import BudgetError
from lean_trainer._optim.groups import layers, parameters_of
from lean_trainer._planning import records
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.planner import Leaner, Planner, Wishes
from lean_trainer.strategies._streaming import Streaming

#: If no rank's plan suits all, each looks for one that needs this share of its memory, and so on.
_LEANER, _ROUNDS = 0.8, 4


class Council(Planner):
    """No trial talks to another rank, so each may fail in its own way. A rank without rows agrees to anything."""

    def plan(self, batches: Sequence[Any], wishes: Wishes) -> Plan:
        job = self._job
        self._find_state()
        for attempt in range(_ROUNDS):
            own = self._proposal(batches, wishes)
            offers = job.world.gather("a plan", records.of_plan(own) if isinstance(own, Plan) else own)
            if refusals := [(rank, offer) for rank, offer in enumerate(offers) if isinstance(offer, BudgetError)]:
                rank, refusal = max(refusals, key=lambda pair: pair[1].minimum_bytes)
                raise BudgetError(f"On rank {rank}: {refusal}", refusal.minimum_bytes)
            distinct = {str((offer["strategies"], offer["grain"])): offer for offer in offers if offer}
            for offer in sorted(distinct.values(), key=lambda offer: offer["predicted_seconds"]):
                if plan := self._adopted(batches, offer, own if isinstance(own, Plan) else None):
                    return plan
            wishes = replace(wishes, preferred=None, leaner=Leaner(int(_LEANER ** (attempt + 1) * job.meter.room)))
        raise BudgetError(
            "Each rank has a plan of its own, but none suits them all. Give the ranks batches of like size, or raise "
            "the budget.",
            int(job.meter.budget / _LEANER),
        )

    def confirm(self, batches: Sequence[Any], plan: Plan) -> Plan | None:
        self._find_state()
        return self._confirmed(batches, plan)

    def _confirmed(self, batches: Sequence[Any], plan: Plan) -> Plan | None:
        return self._unanimous(batches, super().confirm(batches, plan) if batches else plan)

    def fits(self, batches: Sequence[Any], plan: Plan) -> bool:
        return self._unanimous(batches, plan if not batches or self._fits_here(batches, plan) else None) is not None

    def _find_state(self) -> None:
        """An optimizer that another trainer has sharded has each parameter's state on one rank only."""
        job = self._job
        parameters = parameters_of(job.optimizer())
        states = [layer.state for layer in layers(job.optimizer())]
        own = {at for at, p in enumerate(parameters) if p in job.unread or any(state.get(p) for state in states)}
        held = job.world.gather("the optimizer's state", own)
        job.owners()
        if not job.trained and (divided := set.union(*held) - set.intersection(*held)):
            job.adopt_owners({parameters[at]: [at in each for each in held].index(True) for at in divided})

    def _proposal(self, batches: Sequence[Any], wishes: Wishes) -> Plan | BudgetError | None:
        try:
            return super().plan(batches, wishes) if batches else None
        except BudgetError as error:
            return BudgetError(str(error), error.minimum_bytes)

    def _adopted(self, batches: Sequence[Any], offer: dict[str, Any], own: Plan | None) -> Plan | None:
        job, plan = self._job, records.plan_of(offer, self._job, self._rules)
        if plan is None:
            return self._unanimous(batches, None)
        if own is not None and plan == own and _fetched(plan) == _fetched(own):
            return self._unanimous(batches, replace(own, **records.conduct(offer)))
        return self._confirmed(batches, replace(plan, _budget=job.meter.budget, _device=str(job.device)))

    def _unanimous(self, batches: Sequence[Any], plan: Plan | None) -> Plan | None:
        """Also settles the order in which gradients travel, which each rank's profile has found anew."""
        job = self._job
        parameters = job.trainable()
        seen = (
            ([job.findings.arrival.get(p) for p in parameters], records.of_findings(job.findings)) if batches else None
        )
        votes = job.world.gather("a vote on a plan", (plan is not None, seen, job.findings.compiles_by_shape))
        order, findings = next(seen for _, seen, _ in votes if seen)
        job.findings.compiles_by_shape = any(compiles for _, _, compiles in votes)
        job.findings.arrival = {p: rank for p, rank in zip(parameters, order, strict=True) if rank is not None}
        if not batches:
            records.restore_findings(job.findings, findings)
        return plan if all(vote for vote, _, _ in votes) else None


def _fetched(plan: Plan) -> list[frozenset[str]]:
    """Two plans that read alike may still differ in a few weights."""
    return [strategy._names for strategy in plan.strategies if isinstance(strategy, Streaming)]
