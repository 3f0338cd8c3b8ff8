"""The checks that a candidate must pass before its trial, and what they have shown in this search."""

from collections.abc import Sequence
from typing import Any

import torch

from lean_trainer._core.errors import KeepWhole, StartOver, Unsuitable
from lean_trainer._core.trees import form_of
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.checks.gradient_uses import used_gradients
from lean_trainer._planner.checks.splitting import SplitProof, learn_weighting
from lean_trainer._planner.proof_room import ProofRoom
from lean_trainer._planner.sandbox import released
from lean_trainer._planner.search_space import SearchSpace
from lean_trainer._step.job import Job


class TrialChecks:
    def __init__(
        self, job: Job, search_space: SearchSpace, batches: Sequence[Any], batch: Any, limit: int | None
    ) -> None:
        self._job, self._search_space, self._batches, self._batch = job, search_space, batches, batch
        self._limit, self._proof_room = limit, ProofRoom(limit)
        self._used_gradients: dict[torch.Tensor, str] | None = None
        self._split_is_proven = self._knows_weighting = False

    def may_have_room(self, candidate: Candidate) -> bool:
        return not self._needs_proof(candidate) or self._proof_room.may_suffice(candidate)

    def note_run(self, candidate: Candidate) -> None:
        self._proof_room.note_run(candidate)

    def learn_how_losses_add(self, candidate: Candidate) -> bool:
        """False if that has changed what is on offer."""
        job = self._job
        if self._needs_proof(candidate):
            try:
                fewest_rows = self.prove(candidate)
            except Unsuitable:
                if job.splitter.guess_again(self._batch, lambda: self._is_provable(candidate)):
                    raise StartOver from None
                raise
            except torch.OutOfMemoryError:
                self._proof_room.note_lack(candidate)
                return False
            self._split_is_proven = self._knows_weighting = True
            if fewest_rows > job.facts.min_microbatch_rows:
                job.facts.min_microbatch_rows = fewest_rows
                self._search_space.forget_options()
                return False
        if (job.options.accumulate > 1 or job.world.joined) and not (self._knows_weighting or job.options.hosted):
            learn_weighting(job, candidate.essentials, self._batch, self._limit)
            self._knows_weighting = True
        return True

    def _needs_proof(self, candidate: Candidate) -> bool:
        """A last batch of one row cannot show again what the run that is being resumed has shown."""
        is_resumed = candidate.profiled.rows == 1 and self._job.facts.weighting is not None
        return bool(candidate.cost.microbatch_rows) and not (self._split_is_proven or is_resumed)

    def _is_provable(self, candidate: Candidate) -> bool:
        try:
            return self.prove(candidate) > 0
        except (Unsuitable, torch.OutOfMemoryError):
            return False

    def prove(self, candidate: Candidate) -> int:
        """On the largest batch, and on one of each other structure among those of the step."""
        others = {form_of(batch): batch for batch in self._batches if self._job.splitter.rows(batch) > 1}
        others.pop(form_of(self._batch), None)
        return max(self._prove_on(batch, candidate) for batch in (*others.values(), self._batch))

    def _prove_on(self, batch: Any, candidate: Candidate) -> int:
        essentials = candidate.essentials
        proof = SplitProof(self._job, batch, candidate.cost.microbatch_rows or 1, self._limit, candidate.bytes)
        attempts = [(strategies, False) for strategies in self._proof_room.roomy_choices(candidate)]
        untiled = tuple(strategy for strategy in essentials if not strategy.splits_modules)
        if untiled != essentials and self._search_space.has_run(untiled):  # A proof runs every tile, which is slow.
            attempts.insert(0, (untiled, True))
        for strategies, spills in attempts:
            try:
                return proof.run(strategies, spills=spills)
            except torch.OutOfMemoryError as error:
                released(error)
        return proof.run(candidate.without_speed, spills=True, cramped=True)

    def check_gradient_uses(self, candidate: Candidate) -> None:
        """An offloaded or sharded weight's gradient accumulates where a later batch's pass does not find it."""
        job, streaming = self._job, [strategy for strategy in candidate.strategies if strategy.streamed_names]
        if job.options.accumulate == 1 or not (streaming or job.weights.shards.shapes):
            return
        if self._used_gradients is None:
            self._used_gradients = used_gradients(job, candidate, self._batch, self._limit)
        used = self._used_gradients
        if sharded := [name for parameter, name in used.items() if parameter in job.weights.shards.shapes]:
            raise KeepWhole(*sharded)
        for strategy in streaming:
            if names := tuple(strategy.streamed_names.intersection(used.values())):
                raise Unsuitable(strategy.name, "the forward pass uses its gradient", modules=names)
