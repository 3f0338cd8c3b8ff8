"""The ways to run a forward pass alone, from the one that training uses to the leanest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._errors import DoubleBackward, Unsuitable
from lean_trainer._forward import applied, working_dtypes
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._optim import placement
from lean_trainer._patching import Switch
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.rules import Rules
from lean_trainer.strategies._blocks import without_generation_cache
from lean_trainer.strategies._precision import Precision
from lean_trainer.strategies.base import Setup, Situation, Strategy
from lean_trainer.strategies.checkpointing import Checkpointing
from lean_trainer.strategies.chunked_loss import ChunkedLoss
from lean_trainer.strategies.half import Half
from lean_trainer.strategies.offload_weights import OffloadWeights


@dataclass(frozen=True)
class Way:
    strategies: tuple[Strategy, ...]
    #: Whether the optimizer's state and the master bits leave the card.
    clears: bool = False


def ways(job: Job, rules: Rules, plan: Plan | None, *, has_loss: bool) -> list[Way]:
    """Each is leaner than the one before. The plan's precision is kept, so that all figures of a run compare."""
    situation = Situation(job.model, job.device, job.findings, job.own_optimizer)
    on_offer = {strategy.name: strategy for strategy in (*rules.optional, *rules.required)}
    twice = job.findings.double_backward

    def leanest(name: str) -> tuple[Strategy, ...]:
        with suppress(Unsuitable, KeyError):
            if not (twice and "double_backward" in on_offer[name].conflicts):
                level = rules.levels()[0]
                options = [
                    o
                    for o in on_offer[name].options(situation)
                    if rules.allows(o, level, required=False) or on_offer[name] in rules.required
                ]
                # No trial has shown where 16 bits will not do.
                return tuple(
                    o._with(_careful=True) if o._arithmetic() else o
                    for o in (options[:1] if options and options[0]._arithmetic() else options[-1:])
                    if not o._idle
                )
        return ()

    if plan is None:
        first = tuple(o for s in rules.required if isinstance(s, Precision) for o in leanest(s.name))
    else:
        useful = (s for s in plan.strategies if not s._training_only or (twice and isinstance(s, Checkpointing)))
        first = tuple(
            s
            for s in useful
            if not (s._idle or isinstance(s, ChunkedLoss) or (twice and "double_backward" in s.conflicts))
        )
    chunked = leanest(ChunkedLoss.name) if has_loss else ()
    chunks = plan is not None and any(isinstance(strategy, ChunkedLoss) for strategy in plan.strategies)
    found = [Way(first + chunked * chunks), Way(first + chunked)]
    if link.is_remote(job.device):
        found.append(replace(found[-1], clears=True))
        if not any(strategy._narrows for strategy in first) and (half := leanest(Half.name)):
            found.append(Way((*(s for s in found[-1].strategies if not s._arithmetic()), *half), True))
        if away := leanest(OffloadWeights.name):
            found.append(Way((*(s for s in found[-1].strategies if s.name != away[0].name), *away), True))
    return list(dict.fromkeys(found))


@contextmanager
def in_force(job: Job, way: Way, *, forgetful: bool) -> Iterator[Setup]:
    """A `forgetful` pass builds its graph, which tells what the loss is a mean over, and keeps no activation."""
    with applied(job, way.strategies, trial=False, evaluating=True) as setup:
        setup.forward_contexts.append(lambda: without_generation_cache(job.model))
        if forgetful:
            running = Switch()
            setup.forward_contexts.append(running.set)
            setup._holders.append(lambda tensor: _forgotten(tensor, running))
        with job.meter.watch(enforce=False):
            for optimizer in job.optimizers() if way.clears else ():
                placement.park(optimizer)
            near = {p for p, master in job.weights.masters.items() if master.device == job.device and not way.clears}
            job.weights.arrange(job.device, working_dtypes(job, setup), near=near, away=setup._keeping.away)
            job.weights.reveal()
        yield setup


def _forgotten(tensor: Tensor, running: Switch) -> Callable[[], Tensor] | None:
    is_labels = tensor.dtype is torch.int64 and tensor.ndim <= 3
    if is_labels or tensor.numel() <= 1 or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device

    def stand_in() -> Tensor:
        if running.on:
            raise DoubleBackward
        with _torch.unobserved():
            return torch.zeros((), dtype=dtype, device=device).expand(shape)

    return stand_in
