"""The forward and backward passes of one update: each batch, in its pieces, weighted as one."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _batches, _torch
from lean_trainer._audit import Audit
from lean_trainer._costs.cost import WIDE_SUM_PASSES
from lean_trainer._errors import OtherCode, Unsuitable
from lean_trainer._forward import Forward
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.shares import Shares
from lean_trainer._losses.tally import QuietTally, Tally, UnevenTerms
from lean_trainer._memory import link
from lean_trainer._optim import gradient_hooks, gradients
from lean_trainer._optim.far_gradients import FarGradients
from lean_trainer._optim.layout import Layout
from lean_trainer._ranks.exchange import Exchange, Joint
from lean_trainer._reach.iterators import replaying
from lean_trainer._reach.rewinding import Rewinder
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer.strategies.base import Setup
from lean_trainer.strategies.microbatch import Microbatch


class Passes:
    def __init__(self, job: Job, setup: Setup, layout: Layout) -> None:
        self.forward = Forward(job, setup)
        self._parameters = job.trainable()
        self.far = FarGradients(setup._keeping.away.intersection(self._parameters))
        self.exchange = Exchange(job, self.far, setup._keeping, trial=setup.trial) if setup._spread else None
        #: Over several passes, a card sums on the host what it will send to other ranks.
        self._outbound = setup._keeping.elsewhere.intersection(self._parameters) if link.is_remote(job.device) else ()
        self.audit: Audit | None = None
        #: A trial needs only the first few pieces of a batch to reach its peak.
        self.most_pieces: int | None = None
        #: The least time that the host has taken to queue a forward pass.
        self.quickest_forward = math.inf
        #: Whether the user's code is running on a part of a batch, or was when it failed.
        self.in_a_piece = False
        self._arriving = job.update_order()
        self._job, self._setup, self._layout = job, setup, layout

    def loss(self, batch: Any, *, first_piece: bool = False) -> Loss:
        start = time.perf_counter()
        with self.audit.watching(self._nodes_made, operators=first_piece) if self.audit else nullcontext():
            loss = self.forward(batch)
        self.quickest_forward = min(self.quickest_forward, time.perf_counter() - start)
        return loss

    def _nodes_made(self) -> int:
        """A region that is compiled anew runs other code, so that counts as a node."""
        compiler, known = self._setup._compiler, self.audit is not None and not self.audit.learning
        return _torch.graph_nodes_made() + (known * compiler.compilations - compiler.own_nodes if compiler else 0)

    def gather(
        self,
        batches: Sequence[Any],
        scale: float,
        past: Snapshot | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> Tally | Joint:
        """Leaves the summed gradient, which the tally's correction and the scale must still be applied to.

        `past` is the state before the passes. `check` may still fail the step, on every rank.
        """
        job = self._job
        self.in_a_piece = False
        groups = [self._split(batch) for batch in batches]
        if self.exchange or sum(map(len, groups)) > 1:
            past = past or Snapshot(job.reachable(), job.device, job.findings.written)
        # A loss that cannot be run again as it was must not fail first.
        found = job.findings.weighting if job.world.size == 1 and job.findings.hidden_state else None
        wary = found is not None and len(found.kinds) > 1
        self.forward.scale, self.forward.records = scale, job.findings.uneven_terms or wary
        try:
            return self._gather(groups, scale, check)
        except UnevenTerms:
            assert past is not None
            # No rank knows of another's trials, and all must count alike.
            self.forward.records, job.findings.uneven_terms = True, not self._setup.trial
        gradients.clear(job.weights.parameters())
        past.restore()
        return self._gather(groups, scale, check)

    def _gather(self, groups: list[list[Any]], scale: float, check: Callable[[], None]) -> Tally | Joint:
        job, exchange, passes = self._job, self.exchange, sum(map(len, groups))
        tally, apart = self._tally(groups)
        wide = max(passes, max(map(len, groups), default=0) * job.accumulate) >= WIDE_SUM_PASSES
        whole = passes == 1 and scale == 1 and not exchange
        with (
            self.far.gathering(
                wide=wide or (job.before_update is not None and scale != 1), also=self._outbound if passes > 1 else ()
            ),
            exchange.step(tally, scale, apart=apart) if exchange else nullcontext(),
        ):
            for loss, last in self._losses(groups, tally):
                if last:
                    (exchange.before_last_backward if exchange else tally.close)()
                if isinstance(weight := tally.weight(), Tensor) or weight:
                    with nullcontext() if whole else gradient_hooks.held_back(self._parameters):
                        self._backward(loss.pop(), weight * scale)
                loss.clear()
                if wide:
                    gradients.widen(self._parameters)
            check()
        if exchange and exchange.result:
            return exchange.result
        if not whole:
            gradient_hooks.deliver(self._arriving, self.far, tally.correction / scale, scaled=scale != 1)
        return tally

    def _tally(self, groups: list[list[Any]]) -> tuple[Tally, bool]:
        """Terms that need weights of their own get them from a forward pass ahead, unless each rank has only one."""
        job, exchange, weighting = self._job, self.exchange, self._job.findings.weighting
        passes = sum(map(len, groups))
        expected = max(passes, 2) if exchange else passes  # Among ranks, even a single pass is one of several.
        if not self.forward.records or expected == 1:
            quiet = link.is_remote(job.device) and not (exchange or job.findings.reads_counts or passes == 1)
            return (QuietTally if quiet else Tally)(expected, weighting), False
        if exchange and max(exchange.gather("the passes of a step", passes)) == 1:
            return Tally(expected, weighting), True
        ahead = Tally(expected, weighting)
        with replaying(job.reachable()):
            past = Snapshot(job.reachable(), job.device, job.findings.written)
            for loss, _ in self._losses(groups, ahead):
                ahead.weight()
                loss.clear()
            past.restore()
        everyones, start = exchange.everyones(ahead.passes) if exchange else (ahead.passes, 0)
        return Tally(expected, weighting, Shares(everyones).of[start:]), False

    def _losses(self, groups: list[list[Any]], tally: Tally) -> Iterator[tuple[list[Tensor], bool]]:
        """Each pass's loss, in a list that the caller empties to free the graph, and whether it is the last."""
        job = self._job
        for at, pieces in enumerate(groups, 1):
            tally.next_batch()
            rewinder = Rewinder(job.reachable(), job.device, job.findings.written) if len(pieces) > 1 else None
            for index, piece in enumerate(taken := pieces[: self.most_pieces]):
                self.in_a_piece = rewinder is not None
                if rewinder:
                    rewinder.rewind()
                loss = self.loss(piece, first_piece=self.in_a_piece and not index)
                tally.add(loss, functools.partial(job.cutter.rows, piece), piece=self.in_a_piece)
                if not tally.consistent:
                    raise Unsuitable(Microbatch.name, "the counts that the loss divides by do not add up over pieces")
                box = [loss.value]
                del loss
                yield box, at == len(groups) and index == len(taken) - 1
                if rewinder:
                    self._check_writes(rewinder)
                self.in_a_piece = False

    def _check_writes(self, rewinder: Rewinder) -> None:
        rewinder.note_pass(waiting=self._setup._audited)
        if rewinder.fault:
            raise Unsuitable(Microbatch.name, rewinder.fault)
        for name in (rewinder.writes or {}).keys() - self._job.findings.split_writes:
            raise self._unchecked(f"the step changes {name}")

    def _unchecked(self, what: str) -> Exception:
        """It is checked once. If that does not explain it, the batch is not split."""
        checked = self.audit is None or self.audit.learning
        return Unsuitable(Microbatch.name, f"{what}, which its checks do not explain") if checked else OtherCode(what)

    def _split(self, batch: Any) -> list[Any]:
        pieces = self._job.cutter.split(batch, self._pieces(batch))
        if len(pieces) > 1 and _batches.form_of(batch) not in self._job.findings.split_forms:
            raise self._unchecked("the batch has another structure than the first")
        return pieces

    def _pieces(self, batch: Any) -> int:
        if self._setup._piece_rows is None:
            return 1
        rows = self._job.cutter.rows(batch)
        return max(1, min(-(-rows // self._setup._piece_rows), rows // self._setup._smallest_piece))

    def _backward(self, loss: Tensor, factor: Any) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
        if not self._layout.facts.needs_graph:
            loss.backward()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using backward.. with create_graph")  # The step clears the cycle.
            loss.backward(create_graph=True)
