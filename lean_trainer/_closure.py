"""The update by an optimizer that evaluates the loss itself, as often as it likes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lean_trainer._job import Job
from lean_trainer._optim import gradients
from lean_trainer._optim.closures import ClosureUse
from lean_trainer._optim.probe import OptimizerFacts
from lean_trainer._optim.scale import LossScale
from lean_trainer._optim.weights import HOST
from lean_trainer._passes import Passes


@dataclass
class Closure:
    """Each call returns the loss at the weights as they are, and leaves the true gradient, clipped."""

    job: Job
    passes: Passes
    facts: OptimizerFacts
    scale: LossScale | None
    clip_norm: float | None
    batches: Sequence[Any]
    _known: list[tuple[float, dict[Tensor, Tensor]]] = field(default_factory=list)

    def follow(self, loss: float, factor: float, undo: Callable[[], None], *, trial: bool) -> None:
        """The step's own pass comes before all calls, or answers the first, or is undone."""
        parameters = self.job.trainable()
        gradients.densify(parameters, self.facts.sparse)
        gradients.scale(parameters, factor)
        if self.facts.closure is ClosureUse.FIRST and not trial:
            self._known.append((loss, gradients.detach(parameters)))
        elif self.facts.closure is ClosureUse.AFTER_MOVING:
            gradients.clear(parameters)
            undo()

    def __call__(self) -> Tensor:
        if self._known:
            loss, grads = self._known.pop()
            gradients.attach(grads)
        else:
            with torch.enable_grad():
                loss = self._evaluate()
        return torch.tensor(loss, dtype=torch.float64, device=HOST)

    def _evaluate(self) -> float:
        parameters = self.job.trainable()
        self.job.findings.reads_counts = True
        while True:  # It is too late to skip the step, so an fp16 overflow is tried again at a lower scale.
            gradients.clear(parameters)
            scale = self.scale.value if self.scale else 1.0
            tally = self.passes.gather(self.batches, scale)
            loss, factor = float(tally.figures()[None]), tally.correction / scale
            norm = gradients.total_norm(gradients.norms(parameters)) * factor
            if not (self.scale and math.isfinite(loss) and not norm.isfinite() and self.scale.fall()):
                break
        gradients.densify(parameters, self.facts.sparse)
        gradients.scale(parameters, factor * gradients.clip_factor(norm, self.clip_norm))
        return loss
