"""Finds the weights whose `grad` a forward pass reads or clears, and so must find as a plain loop leaves it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.sandbox import ActivationDropper, released, sandbox
from lean_trainer._step.forward import Forward, applied, arranged
from lean_trainer._step.job import Job
from lean_trainer._step.setup import StepSetup

_ACCESSORS = [getattr(Tensor.grad, name) for name in ("__get__", "__set__", "__delete__")]


class _GradientUses(TorchFunctionMode):
    def __init__(self, trainable: Iterable[Tensor]) -> None:
        super().__init__()
        self._trainable, self.found = set(trainable), set[Tensor]()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ACCESSORS and args[0] in self._trainable and not _torch.is_converting_a_module():
            self.found.add(args[0])
        return func(*args, **(kwargs or {}))


def watch_gradients(job: Job, setup: StepSetup) -> set[Tensor]:
    """The set fills with what the forward passes use from now on."""
    uses = _GradientUses(job.optim.trainable())
    setup.forward_contexts.append(lambda: uses)
    return uses.found


def used_gradients(job: Job, candidate: Candidate, batch: Any, limit: int | None) -> dict[Tensor, str]:
    """With their names, from a pass on the whole batch, or on a few rows if that does not fit."""
    with applied(job, candidate.essentials, trial=False) as setup, job.meter.measure(limit), arranged(job, setup):
        used, lack = watch_gradients(job, setup), None
        if not candidate.profiled.profile.trace.hooked:  # torch.func refuses hooks on what is saved.
            setup.holders.clear()
        elif not job.facts.double_backward:
            setup.holders.append(ActivationDropper())
        for rows in None, 2, 1:
            try:
                sample = job.splitter.head(batch, rows) if rows else batch
                with sandbox(job, setup, [sample]):
                    Forward(job, setup)(sample)
            except Exception as error:
                if isinstance(released(error), torch.OutOfMemoryError):
                    lack = error
                elif not rows:
                    raise
            else:
                return {p: name for p, name in job.state.named_parameters().items() if p in used}
    assert lack is not None
    raise lack
