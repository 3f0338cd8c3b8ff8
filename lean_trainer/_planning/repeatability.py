"""Runs a forward pass again from the restored state: to see that nothing was missed, and what it can do without."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._errors import StartOver
from lean_trainer._forward import Forward
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._planning.sandbox import forgetting, released, sandbox
from lean_trainer.strategies._generation_cache import cache_withheld, decoders_of
from lean_trainer.strategies._recompute import agree, sample_of
from lean_trainer.strategies.base import Setup

_OUTPUT_SAMPLES = 256


class Repeater:
    """`forgets` says that the pass can do without what it saves for a backward pass."""

    def __init__(
        self, job: Job, setup: Setup, batch: Any, compute: Callable[[Any], Loss] | None = None, *, forgets: bool
    ) -> None:
        self._job, self._setup, self._batch, self._compute, self._forgets = job, setup, batch, compute, forgets
        self._decoders = decoders_of(job.model)
        self._plain: tuple[float, list[Tensor]] | None = None
        # A device adds in an order of its own.
        self._tolerance = 2e-3 if setup._compute_dtype else 1e-4 if job.device.type == "cuda" else 1e-6

    def _run(self, *, cache: bool = True) -> tuple[float, list[Tensor]]:
        """The loss, and a sample of what each decoder returns."""
        job, samples = self._job, list[Tensor]()

        def note(module: Any, args: Any, output: Any) -> None:
            with _torch.unobserved(), _torch.without_function_modes():
                samples.extend(sample_of(output, _OUTPUT_SAMPLES))

        with ExitStack() as stack:
            for decoder in self._decoders:
                stack.callback(decoder.register_forward_hook(note).remove)
            if not cache:
                stack.enter_context(stack.enter_context(cache_withheld(job.model, lambda: True))())
            stack.enter_context(sandbox(job, self._setup, [self._batch]))
            if self._forgets:
                stack.enter_context(forgetting())
            forward = Forward(job, self._setup, self._compute)
            return forward(self._batch).value.item(), samples

    def _same(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self._tolerance) or (math.isnan(first) and math.isnan(second))

    def repeats(self, loss: float) -> bool:
        """A library's first call may set something up, so only a third pass that differs again counts."""
        self._plain = self._run()
        return self._same(loss, self._plain[0]) or self._same(self._plain[0], self._run()[0])

    def spares_cache(self) -> bool:
        """Layers may share keys through the cache, and a loss may read it."""
        if not self._decoders:
            return False
        loss, samples = self._plain or self._run()
        try:
            without, others = self._run(cache=False)
        except Exception as error:
            if isinstance(released(error), torch.OutOfMemoryError):
                raise
            return False
        return self._same(loss, without) and agree(samples, others)


def check_state(job: Job, setup: Setup, batch: Any, loss: float, iterator: str, *, forgets: bool) -> None:
    """After a pass on this batch that gave `loss`, and drew from `iterator` if that names one."""
    findings = job.findings
    if findings.hidden_state is not None:
        return
    repeater, findings.spares_cache = Repeater(job, setup, batch, forgets=forgets), False
    if iterator:
        cause = f"The loss draws from {iterator}, which cannot be wound back. What planning takes is handed out again."
    elif not repeater.repeats(loss):
        cause = (
            "The loss has hidden state: two trials from the same restored state gave different losses. What planning "
            "has done to that state stays, so keep it in Python attributes, containers, tensors or arrays, and seed "
            "each generator outside the loss."
        )
    else:
        findings.spares_cache, findings.hidden_state = repeater.spares_cache(), ""
        return
    findings.hidden_state, findings.reads_counts = cause, True
    warnings.warn(f"{cause} No strategy that runs that code twice is used.", stacklevel=2)
    raise StartOver
