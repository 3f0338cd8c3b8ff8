"""Turns each rank's gradient into that of the joined batch, through DDP and FSDP2.

Each rank weights its passes against a total that all have guessed alike. The true counts travel with the gradients,
and one factor then corrects the sum. A rank that fails finishes the step's collectives, so that all can try again.
"""

import functools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.errors import GraphChanged, KeepWhole, Unsuitable
from lean_trainer._core.guards import BeforeEachOperator, reads_values
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.state.holders import GradientHooks
from lean_trainer._core.tensors import full_dtype
from lean_trainer._core.world import RankFailure
from lean_trainer._distributed.ddp import Replicas
from lean_trainer._distributed.fsdp import NotGathered, Router, Units, blocks_of
from lean_trainer._distributed.group import Group, RankRetry
from lean_trainer._optim import gradients
from lean_trainer._optim.gradients import OffloadedGradients, deliver, on_gradient
from lean_trainer._step.job import Job
from lean_trainer._step.losses.accumulator import LossAccumulator, Totals, UnevenTerms
from lean_trainer._step.losses.shares import Pass, from_json, shares_of, to_json
from lean_trainer._step.losses.terms import Loss
from lean_trainer._step.setup import FP32_SUM_PASSES, StepSetup


class OutOfOrder(Exception):
    """A rank has needed other collectives than in the steps before. All run the passes again."""


class Exchange:
    """A trial takes the same memory, and sends nothing. `count_passes` gives those of a batch with so many rows."""

    def __init__(self, job: Job, setup: StepSetup, count_passes: Callable[[int], int]) -> None:
        assert isinstance(job.world, Group)
        self._job, self._world, self._setup, self._count_passes = job, job.world, setup, count_passes
        resting = set(job.resting())
        self._parameters = [parameter for parameter in job.update_order() if parameter not in resting]
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in job.model.named_parameters()}
        self._replicas: Replicas | None = None
        self._units: Units | None = None
        self._patches, self._stack, self._in_fp32 = ExitStack(), ExitStack(), False
        self._blocks = blocks_of(job.model, job.weights.shards, setup.sharding.in_root) if setup.sharding else {}
        self._router = Router(self._blocks, self._patches)
        #: Whether the other ranks will wait for this one's part in a reduction.
        self._is_owed = False
        #: The most passes of any rank in this step, and those of all.
        self.most_passes = self._all_passes = 1
        #: The shares of this rank's terms, if a first run of the step has found them uneven.
        self.term_shares: list[list[float]] | None = None
        #: Set once every rank knows that the step's gradients are whole. From then on it cannot be retried.
        self.result: Totals | None = None

    @property
    def counts_ahead(self) -> bool:
        """Whether the ranks exchange their counts before any backward pass. FSDP2 takes no forward pass alone."""
        return self._job.facts.uneven_terms and self._setup.sharding is None

    @property
    def guessed_total(self) -> float:
        """A power of two, so that the guess changes no rounding. It is 0 if a trial is to make its own."""
        if self._setup.trial:
            return 0.0
        return float(2.0 ** round(math.log2((self._job.facts.pass_weight or 1) * self._all_passes)))

    def close(self) -> None:
        with self._patches:
            self._tear_down()

    def _tear_down(self) -> None:
        self._stack.close()
        self._replicas = self._units = self._router.units = None

    @contextmanager
    def update(self, batches: Sequence[Any]) -> Iterator[None]:
        """Around a whole update, of which the other ranks expect this one's part from the start."""
        job, header = self._job, self._job.headers.current
        rows = [list(map(job.splitter.rows, batches))] if self._setup.trial or not header else header.rows
        counts = [list(map(self._count_passes, each)) for each in rows]
        self.most_passes, self._all_passes = max(1, *map(sum, counts)), max(1, sum(map(sum, counts)))
        most_parts = max(chain([1], *counts))
        in_fp32 = max(self.most_passes, most_parts * job.options.accumulate) >= FP32_SUM_PASSES
        self.result = self.term_shares = None
        if self._replicas is None or in_fp32 > self._in_fp32:
            self._build(in_fp32=in_fp32)
        self._owe(not self.counts_ahead)
        try:
            yield
        except BaseException as error:
            if self._is_owed and not isinstance(error, RankFailure | RankRetry):
                self._abandon(error)
            raise

    def _build(self, *, in_fp32: bool) -> None:
        job, sharding, shards = self._job, self._setup.sharding, self._job.weights.shards
        self._tear_down()
        self._in_fp32 = in_fp32

        def like(parameter: Tensor) -> Tensor:
            dtype = full_dtype(parameter.dtype) if in_fp32 else parameter.dtype
            return torch.empty_like(job.weights.stored(parameter)[0], dtype=dtype, device="meta")

        self._replicas = Replicas(self._world, {p: like(p) for p in self._parameters if p not in shards.shapes})
        if sharding:
            sums = {p: torch.empty_like(like(p), device=job.device) for p in self._parameters if p in shards.shapes}
            blocks, trial = self._blocks, self._setup.trial
            self._units = Units(self._world, shards, blocks, sums, job.meter, reshard=sharding.reshard, trial=trial)
            self._router.units = self._stack.enter_context(closing(self._units))
            if self._setup.holders:
                self._setup.holders.insert(0, self._units.keep_saved)
                self._stack.callback(self._setup.holders.remove, self._units.keep_saved)
        self.gather("a plan in force", None)  # A rank without room for all that says so here.

    def _owe(self, owed: bool) -> None:
        if owed and not self._is_owed and not self._setup.trial:
            self._is_owed = True
            if self._units:
                self._units.lockstep.begin(self.most_passes)

    def _abandon(self, error: BaseException) -> None:
        assert self._replicas is not None
        self._is_owed = False
        traceback.clear_frames(error.__traceback__)  # The collectives may need the memory of the failed pass.
        with self._job.meter.committed():
            if self._units:
                self._units.free_gathered()
                self._units.lockstep.finish()
            self._replicas.finish(None)

    @contextmanager
    def passes(self, accumulator: LossAccumulator, scale: float) -> Iterator[None]:
        """Around the passes of an update."""
        replicas, units, trial = self._replicas, self._units, self._setup.trial
        assert replicas is not None
        self._accumulator, self._is_closed, self.result = accumulator, False, None
        self._owe(not self.counts_ahead)
        replicas.collect()
        with ExitStack() as stack:
            arrive = functools.partial(replicas.note_gradient, communicate=not trial)
            stack.enter_context(on_gradient(replicas.sums, arrive))
            if units:
                stack.enter_context(self._sharded_passes(units))
            try:
                yield
            finally:
                self._job.facts.gradients_in_parts |= replicas.has_come_in_parts
            if not self._is_closed:
                self.before_last_backward()
        self._conclude(replicas, units, scale)

    @contextmanager
    def _sharded_passes(self, units: Units) -> Iterator[None]:
        weights = list(self._job.weights.shards.shapes)
        if GradientHooks(weights, alone=True).read():
            raise ValueError("A weight has got a gradient hook since it was sharded. Register it before the run.")
        read: set[Tensor] = set()

        def note_reads(op: Any, args: Any, kwargs: Any) -> None:
            if reads_values(op) or (getattr(op, "is_view", False) and _torch.op_name(op) != "detach"):
                placeholders, freed = units.absent_among(list(tensors_in((args, kwargs))))
                read.update(placeholders if reads_values(op) else (), freed)  # Freed memory cannot even be viewed.
                if freed:
                    raise self._misplaced(read)

        watches = self._setup.trial and not (self._setup.timed or self._setup.compiler)
        with units.step(), BeforeEachOperator(note_reads) if watches else nullcontext():
            with _torch.without_function_modes():
                versions = list(map(_torch.version, weights))
            try:
                yield
            except NotGathered as error:
                raise self._misplaced({error.weight}) from error
            with _torch.without_function_modes():
                written = [
                    weight for weight, before in zip(weights, versions, strict=True) if _torch.version(weight) != before
                ]
            if written := [*written, *units.reassigned]:
                names = map(self._names.__getitem__, written)
                raise KeepWhole(*names) if self._setup.trial else GraphChanged("the loss now writes to a weight")
            if misplaced := read.union(units.unreduced()):
                raise self._misplaced(misplaced)

    def _misplaced(self, weights: set[Tensor]) -> Unsuitable:
        assert self._setup.sharding is not None
        names = tuple(sorted(map(self._names.__getitem__, weights)))
        return Unsuitable(self._setup.sharding.strategy, f"{names[0]} is used outside its block", modules=names)

    def forward(self, call: Callable[[], Loss]) -> Loss:
        return self._units.forward(call, lambda loss: loss.value) if self._units else call()

    def needs_empty_backward(self) -> bool:
        """Call it for a pass in which nothing counts."""
        if self._units:
            self._units.discard_gradients()
        return self._units is not None

    def before_last_backward(self) -> None:
        assert self._replicas is not None
        self._is_closed = True
        if self._accumulator.weighs_terms:
            self._accumulator.close(*self.passes_of_all_ranks(self._accumulator.passes))
        self._owe(True)
        # Beside FSDP2's collectives, DDP's would come in another order on each rank.
        if not (self._units or self._job.facts.gradients_in_parts):
            self._replicas.overlap_with_backward()

    def passes_of_all_ranks(self, own: list[Pass]) -> tuple[list[Pass], int]:
        """The passes of all ranks, and where this one's start among them. After it, they go on to a reduction."""
        joined = self._joined(self.gather("the counts of a step", to_json(own, self._parameters)))
        self._owe(True)
        return joined

    def _joined(self, each: list[Any]) -> tuple[list[Pass], int]:
        return from_json(chain(*each)), sum(map(len, each[: 0 if self._setup.trial else self._world.rank]))

    def gather(self, topic: str, message: Any) -> list[Any]:
        return [message] if self._setup.trial else self._world.gather(topic, message, as_json=True)

    def _conclude(self, replicas: Replicas, units: Units | None, scale: float) -> None:
        job, accumulator, trial = self._job, self._accumulator, self._setup.trial
        note: dict[str, Any] = {"passes": to_json(accumulator.passes, self._parameters), "square": 0.0}
        replicas.fill_unused()
        used = replicas.used | (units.used if units else set())
        note["unused"] = [at for at, parameter in enumerate(self._parameters) if parameter not in used]
        if units:
            units.lockstep.finish()
            gradients.attach(units.sums)
            note["square"] = float(gradients.total_norm(gradients.norms(units.sums))) ** 2  # Waits for the device.
            note["departed"] = units.lockstep.departed
        self._is_owed = False
        if None in (notes := [note] if trial else replicas.finish(note)):
            self._world.gather("why a step has failed")  # The rank that knows makes this raise.
        if units and any(each["departed"] for each in notes):
            units.lockstep.forget_pattern()
            raise OutOfOrder
        passes, start = self._joined([each["passes"] for each in notes])
        job.facts.pass_weight = sum(each.weight for each in passes) / max(1, len(passes)) or job.facts.pass_weight
        try:
            accumulator.close(passes, start)
        except UnevenTerms:
            self.term_shares = shares_of(passes).of[start:]
            raise
        for at in set.intersection(*(set(each["unused"]) for each in notes)):
            self._parameters[at].grad = None  # A zero would still decay the weight.
        self.result = totals = accumulator.totals(scale)
        for parameter in (p for p in job.optim.facts().sparse if p.grad is not None):
            parameter.grad = parameter.grad.to_sparse(1)  # type: ignore[union-attr]
        deliver(list(replicas.sums), OffloadedGradients(()), totals.factor, scaled=scale != 1)
        if units:
            square = gradients.total_norm(gradients.norms(replicas.sums)).double().square()
            self.result = replace(totals, norm=(square + sum(each["square"] for each in notes)).sqrt())
