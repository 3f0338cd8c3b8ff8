"""Puts strategies in force, and runs one forward pass under them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lean_trainer import _batches, _torch
from lean_trainer._errors import DoubleBackward
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.terms import Scalars
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer._uploads import Uploads
from lean_trainer.strategies._ambient import cudnn_enabled
from lean_trainer.strategies._generation_cache import cache_withheld
from lean_trainer.strategies._holding import holding
from lean_trainer.strategies._precision import widened
from lean_trainer.strategies.base import Setup, Strategy


@contextmanager
def applied(job: Job, strategies: Iterable[Strategy], *, trial: bool, evaluating: bool = False) -> Iterator[Setup]:
    """The one place where strategies are applied, and so the owner of their order."""
    setup = Setup(job.model, job.device, trial, job.findings, job.weights, job.courier, _evaluating=evaluating)
    setup._spares_cache = evaluating
    with ExitStack() as stack:
        for strategy in sorted(strategies, key=lambda strategy: strategy.order):
            stack.enter_context(strategy.apply(setup))
        if setup._spares_cache:  # Last, so that no strategy's patch is handed the cache.
            withheld = stack.enter_context(cache_withheld(job.model, lambda: job.findings.spares_cache))
            setup.forward_contexts.append(withheld)
        if job.findings.double_backward:  # The fused attention and RNN kernels have no second derivative.
            setup.forward_contexts.append(functools.partial(sdpa_kernel, SDPBackend.MATH))
            if any(isinstance(module, nn.RNNBase) for module in job.weights.modules()):
                setup.forward_contexts.append(functools.partial(cudnn_enabled, False))
        elif job.findings.uneven:  # cuDNN compiles a kernel for each shape, which is slow and grows the context.
            others: list[SDPBackend] = [k for k in _torch.attention_kernels() if k != SDPBackend.CUDNN_ATTENTION]
            if others:
                setup.forward_contexts.append(functools.partial(sdpa_kernel, others))
        stack.callback(job.weights.reveal)
        yield setup


def working_dtypes(job: Job, setup: Setup) -> dict[Tensor, torch.dtype]:
    return job.weights.working_dtypes(setup._narrowed, widen_frozen=job.findings.widen_frozen)


def arrange(job: Job, setup: Setup) -> dict[Tensor, torch.dtype]:
    """Puts the weights in place for passes without an update."""
    dtypes = working_dtypes(job, setup)
    job.weights.arrange(job.device, dtypes, away=setup._keeping.absent)
    return dtypes


def _unshared(leaf: Any) -> Any:
    """Nothing can tell whether a pass writes to an array."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Forward:
    def __init__(self, job: Job, setup: Setup, compute: Callable[[Any], Loss] | None = None) -> None:
        self._compute = compute or (lambda batch: Loss.read(job.compute_loss(batch)))
        self._job = job
        self._setup = setup
        #: The loss scale that `Trainer.grad` uses, and whether the last pass called it.
        self.scale = 1.0
        self.differentiated = False
        self.uploads: Uploads | None = None
        #: Whether the values of the loss's terms are wanted.
        self.records = False
        # Inputs that were cast to match a 16-bit model must now match its widened weights.
        parameters = job.weights.parameters()
        arrived_narrow = any(job.weights.arrived_dtype(p) in SIXTEEN_BITS for p in parameters)
        self._widens_inputs = arrived_narrow and not any(p.dtype in SIXTEEN_BITS for p in parameters)

    def __call__(self, batch: Any) -> Loss:
        job = self._job
        batch = self.uploads.take(batch) if self.uploads else batch
        # New containers in any case, since popping the labels off a batch is common.
        batch = _batches.clone(batch) if job.findings.copies_batch else _batches.map_leaves(_unshared, batch)
        batch = job.move_batch(batch)
        if self._widens_inputs:
            batch = widened(batch)
        self.differentiated = False
        job.differentiate = self._differentiate
        try:
            with ExitStack() as contexts:
                contexts.enter_context(torch.enable_grad())
                contexts.enter_context(job.guests.watching())
                for context in self._setup.forward_contexts:
                    contexts.enter_context(context())
                if self._setup._holders:
                    contexts.enter_context(holding(self._setup._holders))
                weighting = job.findings.weighting
                records = self.records or (weighting is not None and weighting.needs_scalars)
                scalars = contexts.enter_context(Scalars()) if records else None
                loss = self._compute(batch)
                loss.scalars = scalars
        finally:
            job.differentiate = None
        self._prepare_backward([loss.value])
        return loss

    def _prepare_backward(self, outputs: Sequence[Tensor]) -> None:
        for prepare in self._setup._before_backward:
            prepare(outputs)

    def _differentiate(self, outputs: Sequence[Tensor], inputs: Any, **keywords: Any) -> Any:
        if not self._job.findings.double_backward:
            raise DoubleBackward
        self.differentiated = True
        self._prepare_backward(outputs)
        with torch.autocast(self._job.device.type, enabled=False):
            if self.scale == 1:
                return torch.autograd.grad(outputs, inputs, **keywords)
            grads = torch.autograd.grad([output * self.scale for output in outputs], inputs, **keywords)
            return _batches.map_leaves(lambda grad: None if grad is None else widened(grad) / self.scale, grads)
