"""Planning on several ranks: each plans for its own GPU and batch, and all take the fastest plan that suits all.

Weights are whole or sharded on all ranks alike, so each of the two gets a search of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lean_trainer._core.errors import BudgetError, KeepWhole, NoWayAcrossRanks
from lean_trainer._core.memory.host import host_memory
from lean_trainer._planner import records
from lean_trainer._planner.constraints import traits_of
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.planner import Leaner, Planner, PlanRequest
from lean_trainer._planner.strategy import Strategy
from lean_trainer._step import sharding

#: If no rank's plan suits all, each looks for one that needs this share of its memory, and so on.
_LEANER, _ROUNDS = 0.8, 4
#: The share of its free host memory that a rank may spend on weights that it could do without.
_HOST_SHARE = 0.5


class VotingPlanner(Planner):
    """No trial talks to another rank, so each may fail in its own way. A rank without rows agrees to anything."""

    def plan(self, batches: Sequence[Any], request: PlanRequest) -> Plan:
        job = self._job
        may_replicate, may_shard = self._ways()
        if not (may_replicate and may_shard):
            return self._planned(batches, request, sharded=may_shard)
        if request.preferred and _shards(request.preferred.strategies):
            return self._planned(batches, request, sharded=True)
        may_gather, untiled = self._is_worth_gathering(), replace(request, may_tile=False)  # Sharding is faster.
        replicated = self._tentative(batches, untiled, sharded=False) if may_gather else None
        # Once the optimizer has state, there is no way back from sharding it.
        if replicated and (request.preferred or not replicated.strained or job.optim.has_state()):
            return replicated
        if replicated:
            other = self._tentative(batches, request, sharded=True)
            if other and other.predicted_seconds < replicated.predicted_seconds:
                return other
            self._arrange(sharded=False)
            return replicated
        try:
            return self._planned(batches, replace(request, preferred=None), sharded=True)
        except NoWayAcrossRanks:
            if job.optim.sharded:
                raise
        except BudgetError:
            if not may_gather or job.optim.sharded or not (tiled := self._tentative(batches, request, sharded=False)):
                raise
            return tiled
        return self._planned(batches, request, sharded=False)

    def _ways(self) -> tuple[bool, bool]:
        """Whether `ddp` is allowed on all ranks, and whether sharding is."""
        job = self._job
        sharding.check_state(job)
        sharding.broadcast_new_parameters(job)
        job.optim.sharded |= bool(sharding.with_sharded_state(job))
        ways = self._constraints.ways_across_ranks(traits_of(job))
        own = not all(way.shards for way in ways), _shards(ways)
        replicated, sharded = map(all, zip(*job.world.gather("the ways to work together", own), strict=True))
        if any(way.shards for way in self._constraints.required) or job.optim.sharded:
            return False, True
        return replicated, sharded

    def _is_worth_gathering(self) -> bool:
        """For a model that has been sharded from the start: whether plain `ddp` could hold it."""
        job, shapes = self._job, self._job.weights.shards.shapes
        if not shapes:
            return True
        footprints, ranks = job.optim.facts().footprints, job.world.size
        weights = sum(shapes.get(p, p.shape).numel() * p.element_size() for p in job.weights.parameters())
        trained = sum(
            (4 * p.numel() + footprints[p].state) * (ranks if p in shapes else 1) for p in job.optim.trainable()
        )
        fits = weights + trained <= job.meter.room and weights <= _HOST_SHARE * host_memory()[0] / job.world.neighbours
        return all(job.world.gather("whether the whole model fits", fits))

    def _arrange(self, *, sharded: bool) -> None:
        job = self._job
        if not sharded:
            sharding.gather(job)
        elif not job.weights.shards.is_open:
            sharding.scatter(job, sharding.shardable(job))

    def _tentative(self, batches: Sequence[Any], request: PlanRequest, *, sharded: bool) -> Plan | None:
        try:
            return self._planned(batches, replace(request, tentative=True), sharded=sharded)
        except (BudgetError, NoWayAcrossRanks):
            return None

    def _planned(self, batches: Sequence[Any], request: PlanRequest, *, sharded: bool) -> Plan:
        job, rounds = self._job, 0
        self._arrange(sharded=sharded)
        while rounds < _ROUNDS:
            own = self._proposal(batches, request)
            offers = job.world.gather("a plan", records.of_plan(own) if isinstance(own, Plan) else own)
            if names := {name for offer in offers if isinstance(offer, KeepWhole) for name in offer.args}:
                self._keep_whole(names)
                continue
            for error in (offer for offer in offers if isinstance(offer, NoWayAcrossRanks)):
                raise error
            if refusals := [(rank, offer) for rank, offer in enumerate(offers) if isinstance(offer, BudgetError)]:
                rank, refusal = max(refusals, key=lambda pair: pair[1].minimum_bytes)
                raise BudgetError(f"On rank {rank}: {refusal}", refusal.minimum_bytes)
            distinct = {str((offer["strategies"], offer["grain"])): offer for offer in offers if offer}
            for offer in sorted(distinct.values(), key=lambda offer: offer["predicted_seconds"]):
                if plan := self._adopted(batches, offer, own if isinstance(own, Plan) else None):
                    return plan
            rounds += 1
            request = replace(request, preferred=None, leaner=Leaner(int(_LEANER**rounds * job.meter.room)))
        raise BudgetError(
            "Each rank has a plan of its own, but none suits them all. Give the ranks batches of like size, or raise "
            "the budget.",
            int(job.meter.budget / _LEANER),
        )

    def _keep_whole(self, names: set[str]) -> None:
        job = self._job
        parameters = list(map(job.model.get_parameter, sorted(names)))
        job.state.written.add(parameters)
        sharding.gather_some(job, parameters)

    def _proposal(self, batches: Sequence[Any], request: PlanRequest) -> Plan | BaseException | None:
        try:
            return super().plan(batches, request) if batches else None
        except BudgetError as error:
            return BudgetError(str(error), error.minimum_bytes)
        except (KeepWhole, NoWayAcrossRanks) as error:
            return type(error)(*error.args)

    def confirm(self, batches: Sequence[Any], plan: Plan) -> Plan | None:
        return self._confirmed(batches, plan) if self._arranged_for(plan) else None

    def _arranged_for(self, plan: Plan) -> bool:
        if allowed := self._ways()[sharded := _shards(plan.strategies)]:
            self._arrange(sharded=sharded)
        return allowed

    def _confirmed(self, batches: Sequence[Any], plan: Plan) -> Plan | None:
        try:
            found = super().confirm(batches, plan) if batches else plan
        except (KeepWhole, NoWayAcrossRanks):
            found = None
        return self._unanimous(batches, found)

    def fits(self, batches: Sequence[Any], plan: Plan) -> bool:
        fits = self._arranged_for(plan) and (not batches or super().fits(batches, plan))
        return self._unanimous(batches, plan if fits else None) is not None

    def _adopted(self, batches: Sequence[Any], offer: dict[str, Any], own: Plan | None) -> Plan | None:
        job, plan = self._job, records.plan_of(offer, self._job, self._constraints)
        if plan is None:
            return self._unanimous(batches, None)
        if own is not None and plan == own and _special_weights(plan) == _special_weights(own):
            return self._unanimous(batches, replace(own, **records.conduct(offer)))
        return self._confirmed(batches, replace(plan, budget=job.meter.budget, device=str(job.device)))

    def _unanimous(self, batches: Sequence[Any], plan: Plan | None) -> Plan | None:
        """Also agrees on what each rank's trials have found anew, such as the order in which gradients travel."""
        job, facts = self._job, self._job.facts
        parameters = job.optim.trainable()
        seen = [facts.arrival.get(p) for p in parameters], facts.pass_weight, records.of_findings(facts)
        own = plan is not None, seen if batches else None, facts.compiles_by_shape, facts.gradients_in_parts
        votes, findings, compiles, in_parts = zip(*job.world.gather("a vote on a plan", own), strict=True)
        order, facts.pass_weight, found = next(filter(None, findings))
        facts.compiles_by_shape, facts.gradients_in_parts = any(compiles), any(in_parts)
        facts.arrival = {p: rank for p, rank in zip(parameters, order, strict=True) if rank is not None}
        if not batches:
            records.restore_findings(facts, found)
        return plan if all(votes) else None


def _shards(strategies: Sequence[Strategy]) -> bool:
    return any(strategy.shards and not strategy.is_noop for strategy in strategies)


def _special_weights(plan: Plan) -> list[frozenset[str]]:
    """Two plans that read alike may still differ in a few weights."""
    return [strategy.streamed_names | strategy.resident_names for strategy in plan.strategies]
