"""The ways to run a forward pass alone, from the one that training uses to the leanest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._errors import DoubleBackward, Unsuitable
from lean_trainer._forward import applied, working_dtypes
from lean_trainer._job import Job
from lean_trainer._losses.terms import FEW_TERMS
from lean_trainer._memory import link
from lean_trainer._optim import placement
from lean_trainer._patching import Switch
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.rules import Rules, conflict
from lean_trainer.strategies._precision import Precision
from lean_trainer.strategies.base import Setup, Situation, Strategy
from lean_trainer.strategies.checkpointing import Checkpointing
from lean_trainer.strategies.chunked_loss import ChunkedLoss
from lean_trainer.strategies.half import Half
from lean_trainer.strategies.offload_weights import OffloadWeights


@dataclass(frozen=True)
class Way:
    strategies: tuple[Strategy, ...]
    #: Whether a model that arrived in 16 bits is left so, as it is until it has trained.
    as_arrived: bool
    #: Whether the optimizer's state and the master bits leave the card.
    clears: bool = False
    warning: str = ""

    def plus(self, option: Strategy | None) -> "Way":
        """With that option in the place of any that it rules out."""
        if option is None:
            return self
        others = (s for s in self.strategies if s.name != option.name and not conflict([s, option], ()))
        return replace(self, strategies=(*others, option))


def ways(job: Job, rules: Rules, plan: Plan | None, *, has_loss: bool) -> list[Way]:
    """Each is leaner than the one before. Only the last may leave the plan's precision."""
    traits = {"double_backward"} if job.findings.double_backward else set()
    on_offer = {s.name: s for s in (*rules.optional, *rules.required) if not conflict([s], traits)}

    def options(name: str) -> list[Strategy]:
        situation = Situation(job.model, job.device, job.findings, job.own_optimizer)
        try:
            return (
                [option for option in on_offer[name].options(situation) if not option._idle] if name in on_offer else []
            )
        except Unsuitable:
            return []

    def precision(name: str) -> Strategy | None:
        """No trial has shown where 16 bits will not do, so it watches for that."""
        return next((option._with(_careful=True) for option in options(name)), None)

    way = Way((), as_arrived=plan is None and not job.weights.masters)
    chunked = next(iter(options(ChunkedLoss.name)), None) if has_loss else None
    for strategy in rules.required if plan is None else ():
        way = way.plus(precision(strategy.name) if isinstance(strategy, Precision) else None)
    for strategy in plan.strategies if plan else ():
        useful = not strategy._training_only or (traits and isinstance(strategy, Checkpointing))
        if useful and not strategy._idle and not conflict([strategy], traits):
            way = way.plus(chunked if isinstance(strategy, ChunkedLoss) else strategy)
    found = [way, way.plus(chunked)]
    if link.is_remote(job.device):
        found.append(replace(found[-1], clears=True))
        found.append(found[-1].plus(next(reversed(options(OffloadWeights.name)), None)))
        if rules.fidelity != "exact" and not any(s._narrows for s in way.strategies) and (half := precision(Half.name)):
            found.append(replace(found[-1].plus(half), warning=f"goes on with {half.describe()}"))
    return list(dict.fromkeys(found))


@contextmanager
def in_force(job: Job, way: Way, *, forgetful: bool) -> Iterator[Setup]:
    """A `forgetful` pass builds its graph, which tells what the loss is a mean over, and keeps no activation."""
    with applied(job, way.strategies, trial=False, evaluating=True) as setup:
        if forgetful:
            running = Switch()
            setup.forward_contexts.append(running.set)
            setup._holders.append(lambda tensor: _forgotten(tensor, running))
        dtypes = working_dtypes(job, setup)
        if way.as_arrived:
            dtypes = {p: setup._narrowed.get(p, job.weights.arrived_dtype(p)) for p in dtypes}
        with job.meter.watch(enforce=False):
            for optimizer in job.optimizers() if way.clears else ():
                placement.park(optimizer)
            near = {p for p, master in job.weights.masters.items() if master.device == job.device and not way.clears}
            job.weights.arrange(job.device, dtypes, near=near, away=setup._keeping.away, updating=False)
            job.weights.reveal()
        yield setup


def _forgotten(tensor: Tensor, running: Switch) -> Callable[[], Tensor] | None:
    is_labels = tensor.dtype is torch.int64 and tensor.ndim <= 3
    if is_labels or tensor.numel() <= FEW_TERMS or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device

    def stand_in() -> Tensor:
        if running.on:
            raise DoubleBackward
        with _torch.unobserved():
            return torch.zeros((), dtype=dtype, device=device).expand(shape)

    return stand_in
