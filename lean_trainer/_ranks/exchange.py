"""Turns each rank's gradient into the joined batch's, a bucket at a time while the last backward pass runs.

`DistributedDataParallel` does not serve: it keeps a second copy of the gradients in one format on the card, cannot
leave a gradient on one rank alone, and cannot go on after one rank has run out of memory. Here a rank that fails, or
has no rows, sends zeros for the rest of the step, so every collective finds its partners.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lean_trainer._errors import OtherCode
from lean_trainer._job import Job
from lean_trainer._losses.shares import Pass, portable
from lean_trainer._losses.tally import Tally
from lean_trainer._memory import link
from lean_trainer._optim import gradient_hooks, gradients
from lean_trainer._optim.far_gradients import FarGradients
from lean_trainer._optim.in_backward import on_gradient
from lean_trainer._optim.layout import Keeping
from lean_trainer._optim.masters import full_dtype
from lean_trainer._ranks.buckets import BUFFERS, Bucket, buckets_of, buffer_bytes
from lean_trainer._ranks.levelling import share
from lean_trainer._reach.holders import GradientHooks
from lean_trainer._world.world import Group, RankFailure


@dataclass
class Joint:
    """A tally over all ranks, whose correction is already in the gradients."""

    counted: bool
    norm: Tensor
    _figures: dict[str | None, float]
    correction = 1.0

    def figures(self) -> dict[str | None, Any]:
        return self._figures

    def doubts(self) -> list[Tensor]:
        return []


class Exchange:
    """A sharded gradient ends up on its owner alone. In a trial it takes its memory and sends nothing."""

    def __init__(self, job: Job, far: FarGradients, keeping: Keeping, *, trial: bool) -> None:
        assert isinstance(job.world, Group)
        sharded, self._fetching = keeping.sharded, bool(keeping.fetched)
        self._job, self._world, self._far, self._sharded, self._trial = job, job.world, far, sharded, trial
        resting = set(job.resting())
        self._parameters = [parameter for parameter in job.update_order() if parameter not in resting]
        self._owners = job.owners() if sharded else None
        self._buckets = buckets_of(self._parameters, self._owners, job.device)
        self._last = {parameter: bucket for bucket in self._buckets for parameter, _ in bucket.parts}
        replicated = [parameter for parameter in self._parameters if parameter not in keeping.fetched]
        self._returning = buckets_of(replicated, self._owners, job.device)
        self._kept = set(job.owned(self._parameters) if sharded else self._parameters)
        if trial and not link.is_remote(job.device):
            self._make_room_for(keeping.elsewhere)
        size = buffer_bytes([*self._buckets, *self._returning])
        self._memory = [torch.empty(size, dtype=torch.uint8, device=job.device) for _ in range(BUFFERS)]
        self._sparse = job.optimizer_facts().sparse
        self._hooks = ExitStack()
        #: Set once every rank knows that the step's gradients are whole. From then on it cannot be retried.
        self.result: Joint | None = None

    def _make_room_for(self, weights: Iterable[Tensor]) -> None:
        """A trial asks nobody, so on the CPU it holds the others' weights. It drops as many bytes of gradients."""
        room = sum(weight.nbytes for weight in weights)
        for parameter in self._parameters:
            if parameter in self._kept and parameter.nbytes <= room:
                room -= parameter.nbytes
                self._kept.remove(parameter)

    @contextmanager
    def step(self, tally: Tally, scale: float, *, apart: bool) -> Iterator[None]:
        self._scale, self._apart = scale, apart
        self._tally, self._sent, self.result = tally, 0, None
        self._factor: float | None = None
        self._flying: deque[tuple[Bucket, Tensor, Any]] = deque()
        self._arrived: set[Tensor] = set()
        self._used: set[Tensor] = set()
        self._made: set[Tensor] = set()
        self._norms: list[Tensor] = []
        try:
            with self._hooks:
                yield
                if self._factor is None:
                    self.before_last_backward()
            self._send(everything=True)
        except BaseException as error:
            if self._factor is not None and not isinstance(error, RankFailure):
                self._abandon()
            raise
        self._conclude()

    def before_last_backward(self) -> None:
        """Every count is known by now, so each rank can weight its gradient before it sends any."""
        self._tally.close(*self.everyones(self._tally.passes), apart=self._apart)
        self._factor = self._tally.correction
        if not self._job.findings.gradients_in_parts:
            self._hooks.enter_context(on_gradient(self._parameters, self._arrive))

    def everyones(self, own: list[Pass]) -> tuple[list[Pass], int]:
        """The passes of all ranks, and where this one's start among them."""
        each = self.gather("the counts of a step", portable(own, self._parameters))
        return [*chain(*each)], sum(map(len, each[: 0 if self._trial else self._world.rank]))

    def gather(self, topic: str, message: Any) -> list[Any]:
        return [message] if self._trial else self._world.gather(topic, message)

    def _arrive(self, parameter: Tensor) -> None:
        if parameter in self._arrived:  # As under reentrant checkpointing.
            self._job.findings.gradients_in_parts = True
            if not self._trial:
                raise OtherCode("a gradient arrives in several parts")
        self._arrived.add(parameter)
        self._send(everything=False)

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        return self._far.sums.get(parameter, parameter.grad)

    def _send(self, *, everything: bool) -> None:
        for bucket in self._buckets[self._sent :]:
            if not (everything or all(parameter in self._arrived for parameter, _ in bucket.parts)):
                return
            if len(self._flying) == BUFFERS:
                self._receive()
            memory = self._memory[self._sent % BUFFERS]
            for parameter, rows, place in bucket.places(memory):
                self._pack(bucket, parameter, rows, place)
            self._launch(bucket, memory)
        while everything and self._flying:
            self._receive()

    def _pack(self, bucket: Bucket, parameter: Tensor, rows: slice | None, place: Tensor) -> None:
        grad = self._gradient(parameter)
        if grad is None or not self._is_own(parameter):
            place.zero_()
            return
        # `to` keeps the order of memory, so the host never reads what the card has yet to write.
        place.copy_(grad.detach()[rows].to(place.device, non_blocking=True))
        if self._last[parameter] is bucket and parameter not in self._kept:
            parameter.grad = None
            self._far.sums.pop(parameter, None)

    def _is_own(self, parameter: Tensor) -> bool:
        """False for a gradient that has been made to receive the other ranks' sum."""
        if parameter not in self._made:
            self._used.add(parameter)
        return parameter not in self._made

    def _launch(self, bucket: Bucket, memory: Tensor) -> None:
        flat = bucket.flat(memory)
        if self._factor is not None and self._factor != 1:
            flat.mul_(self._factor)
        if self._fetching:  # A rank that is behind may need weights before it gets here.
            self.gather("a bucket of gradients", None)
        work = None if self._trial else self._world.add_up(flat, on=bucket.owner if self._sharded else None)
        self._flying.append((bucket, memory, work))
        self._sent += 1

    def _receive(self) -> None:
        bucket, memory, work = self._flying.popleft()
        if work is not None:
            self._world.wait(work)
        if bucket.owner == self._world.rank or self._trial:  # Each bucket counts once toward the norm.
            self._norms.append(torch.linalg.vector_norm(bucket.flat(memory)).double())
        for parameter, rows, place in (each for each in bucket.places(memory) if each[0] in self._kept):
            grad = self._gradient(parameter)
            if grad is None:
                self._made.add(parameter)
                grad = self._far.blank(parameter)
            grad.detach()[rows].copy_(place, non_blocking=True)

    def _abandon(self) -> None:
        """The others are in their backward pass, and learn of the failure when it ends."""
        while self._flying or self._sent < len(self._buckets):
            if self._flying:
                work = self._flying.popleft()[2]
                if work is not None:
                    self._world.wait(work)
            else:
                self._launch(self._buckets[self._sent], self._memory[0].zero_())

    def _conclude(self) -> None:
        device = self._job.device
        torch.get_device_module(device).synchronize(device)  # Waits for the device, also on a rank without a norm.
        square = float(gradients.total_norm(self._norms)) ** 2
        unused = {index for index, parameter in enumerate(self._parameters) if parameter not in self._used}
        reports = self.gather("the gradients of a step", (square, unused, bool(GradientHooks(self._parameters).read())))
        squares = [square for square, _, _ in reports]
        for index in set.intersection(*(unused for _, unused, _ in reports)):
            self._parameters[index].grad = None  # A zero would still decay the weight.
            self._far.sums.pop(self._parameters[index], None)
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)
        if any(hooked for _, _, hooked in reports):
            squares = self.gather("the gradients after their hooks", self._square_after_hooks())
        norm = torch.tensor(math.sqrt(sum(squares)), dtype=torch.float64, device="cpu")
        self.result = Joint(self._tally.counted, norm, self._tally.figures())

    def _square_after_hooks(self) -> float:
        gradient_hooks.deliver(self._parameters, self._far, 1 / self._scale, scaled=self._scale != 1)
        grads = (self._far.sums.get(p, p.grad) for p in self._job.owned(self._parameters))
        dense = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads if grad is not None)
        return sum(float(torch.linalg.vector_norm(grad, dtype=full_dtype(grad.dtype))) ** 2 for grad in dense)

    def share_weights(self) -> None:
        """After a sharded update. The master bits travel too, so that every rank has the same values."""
        if self._sharded and not self._trial:
            self._world.gather("an update")
            share(self._job, self._returning, self._memory)
