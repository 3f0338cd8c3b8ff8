"""The forward and backward passes of one update: each batch, in its pieces, weighted as one."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._audit import Audit
from lean_trainer._costs.cost import WIDE_SUM_PASSES
from lean_trainer._errors import Unsuitable
from lean_trainer._forward import Forward
from lean_trainer._inventory import Stocktaker
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.tally import QuietTally, Tally
from lean_trainer._memory import link
from lean_trainer._optim import gradients
from lean_trainer._optim.far_gradients import FarGradients
from lean_trainer._optim.layout import Layout
from lean_trainer._ranks.exchange import Exchange, Joint
from lean_trainer.strategies.base import Setup
from lean_trainer.strategies.microbatch import Microbatch


class Passes:
    def __init__(self, job: Job, setup: Setup, layout: Layout, inventory: Stocktaker) -> None:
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
        self._job, self._setup, self._layout, self._inventory = job, setup, layout, inventory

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

    def gather(self, batches: Sequence[Any], scale: float, check: Callable[[], None] = lambda: None) -> Tally | Joint:
        """Leaves the summed gradient, which the tally's correction and the scale must still be applied to.

        `check` may still fail the step, on every rank.
        """
        job, exchange = self._job, self.exchange
        groups = [job.cutter.split(batch, self._pieces(batch)) for batch in batches]
        passes = sum(map(len, groups))
        quiet = passes > 1 and link.is_remote(job.device) and not job.findings.reads_counts
        weighting = job.findings.weighting
        if exchange:  # Among ranks, even a single pass is one of several.
            tally = Tally(max(passes, 2), weighting, keeps_terms=passes == 1)
        else:
            tally = (QuietTally if quiet else Tally)(passes, weighting)
        wide = max(passes, max(map(len, groups), default=0) * job.accumulate) >= WIDE_SUM_PASSES
        self.forward.scale = scale
        with (
            self.far.gathering(
                wide=wide or (job.before_update is not None and scale != 1), also=self._outbound if passes > 1 else ()
            ),
            exchange.step(tally) if exchange else nullcontext(),
        ):
            for pieces in groups:
                tally.next_batch()
                counters = self._inventory().counters() if len(pieces) > 1 else None
                for index, piece in enumerate(taken := pieces[: self.most_pieces]):
                    if counters and index:
                        counters.rewind()  # A count of forward passes must advance once a batch.
                    last = pieces is groups[-1] and index == len(taken) - 1
                    self._add(tally, piece, scale, index if len(pieces) > 1 else None, last=last)
                    if wide:
                        gradients.widen(self._parameters)
            check()
        return exchange.result if exchange and exchange.result else tally

    def _add(self, tally: Tally, batch: Any, scale: float, piece: int | None, *, last: bool) -> None:
        loss = self.loss(batch, first_piece=piece == 0)
        weight = tally.add(loss, lambda: self._job.cutter.rows(batch), piece=piece is not None)
        if not tally.consistent:
            raise Unsuitable(Microbatch.name, "the counts that the loss divides by do not add up over pieces")
        if last and self.exchange:
            self.exchange.before_last_backward()
        if isinstance(weight, Tensor) or weight:
            self._backward(loss.value, weight * scale)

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
