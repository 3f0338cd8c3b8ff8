"""Finds the weights whose `grad` a forward pass reads or clears, and so must find as a plain loop leaves it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lean_trainer._planner.sandbox import ActivationDropper, released, sandbox
from lean_trainer._planner.strategy import Strategy
from lean_trainer._step.forward import Forward, applied, arranged
from lean_trainer._step.job import Job
from lean_trainer._step.saved_tensors import holding

_ACCESSORS = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]


class GradientUses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: set[Tensor] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ACCESSORS and isinstance(args[0], nn.Parameter) and args[0].requires_grad:
            self.found.add(args[0])
        return func(*args, **(kwargs or {}))


def used_gradients(job: Job, strategies: Sequence[Strategy], batch: Any, limit: int | None) -> frozenset[str]:
    """Their names, from a pass on as few rows as the loss takes."""
    uses = GradientUses()
    with applied(job, strategies, trial=False) as setup, job.meter.measure(limit), arranged(job, setup):
        for rows in 1, 2, None:
            try:
                sample = job.splitter.head(batch, rows) if rows else batch
                with sandbox(job, setup, [sample]), uses, holding([ActivationDropper()]):
                    Forward(job, setup)(sample)
                break
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # If the whole batch fails too, the trial that follows reports that.
                released(error)
    return frozenset(name for parameter, name in job.state.named_parameters().items() if parameter in uses.found)
