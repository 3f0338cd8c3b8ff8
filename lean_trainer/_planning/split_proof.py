"""Shows that pieces give the whole batch's gradient, before any batch is split.

It takes three things: a loss that is a recognised mean or sum, or whose weight the user states; rows that
do not affect each other; and one comparison of the gradients, whole against unevenly split.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _batches, _torch
from lean_trainer._errors import Unsuitable, summary
from lean_trainer._forward import Forward, applied, arrange
from lean_trainer._inventory import Inventory
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.tally import Tally, Weighting
from lean_trainer._losses.terms import Term, terms_of
from lean_trainer._optim.in_backward import on_gradient
from lean_trainer._planning.row_flow import Flow, FlowRecorder, WithoutChance, coupling, may_clamp_a_count
from lean_trainer._planning.sandbox import released, sandbox
from lean_trainer._snapshot import Snapshot
from lean_trainer.strategies.base import Setup, Strategy
from lean_trainer.strategies.microbatch import Microbatch

_SKETCH_SIZE = 64
#: The relative difference between two gradients that rounding explains.
_TOLERANCE = {None: 1e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}


class Lab:
    def __init__(self, job: Job, setup: Setup, compute: Callable[[Any], Loss] | None = None) -> None:
        self._job, self._setup = job, setup
        self._forward = Forward(job, setup, compute)
        reduced = job.device.type == "cuda" and setup._compute_dtype is None  # Convolutions run in TF32.
        self.tolerance = _TOLERANCE[setup._compute_dtype] * (5 if reduced else 1)
        self.declared = False

    def survey(self, batch: Any) -> tuple[list[Term] | None, list[Flow]]:
        """One forward pass that keeps next to nothing for a backward."""
        recorder = FlowRecorder([tensor for _, tensor in _batches.tensors(batch)])
        forgetful = torch.autograd.graph.saved_tensors_hooks(_forget, lambda kept: kept)
        with sandbox(self._job, self._setup, [batch]), WithoutChance():
            with recorder, nullcontext() if self._job.findings.double_backward else forgetful:
                loss = self._forward(batch)
            self.declared = loss.weight is not None
            return terms_of(loss.value), recorder.flows

    def weighting(self, batch: Any, count: int = 2) -> tuple[Weighting | None, str | None]:
        """How the loss adds up over rows, and how the rows are coupled, where that can be seen."""
        cutter = self._job.cutter
        rows = list(range(min(count, cutter.rows(batch))))
        fewer, more = cutter.take(batch, rows), cutter.take(batch, rows * 2)
        exact = fewer is not None
        if not exact:
            more = cutter.head(batch, 2 * count)
            fewer = cutter.split(more, 2)[0]
        (few_terms, once), (more_terms, twice) = self.survey(fewer), self.survey(more)
        weighting = Weighting.compare(few_terms, more_terms, doubled=exact, clamped=may_clamp_a_count(twice))
        return weighting, coupling(once, twice) if exact else None

    def sketch(self, pieces: Sequence[Any]) -> dict[Tensor, Tensor]:
        """A few sums over each gradient. They add up as the gradients do, and take no room."""
        job = self._job
        sums: dict[Tensor, Tensor] = {}
        tally = Tally(len(pieces), job.findings.weighting)

        def take(parameter: Tensor) -> None:
            assert parameter.grad is not None
            grad, parameter.grad = parameter.grad, None
            flat = (grad.to_dense() if grad.is_sparse else grad).reshape(-1)
            width = min(len(flat), _SKETCH_SIZE - 3)  # A prime, so that no axis of the weight sums away whole.
            folded = flat[: len(flat) - len(flat) % max(1, width)].view(-1, max(1, width)).sum(dim=0)
            sums[parameter] = sums.get(parameter, 0) + folded.to(torch.promote_types(folded.dtype, torch.float32))

        # State that a forward pass leaves for the next passes from piece to piece, as it would in a step.
        with sandbox(job, self._setup, pieces), WithoutChance(), on_gradient(job.trainable(), take):
            counters, dice = Inventory([job.model]).counters(), Snapshot((), job.device, job.own_generators())
            for piece in pieces:
                counters.rewind()
                dice.restore()
                loss = self._forward(piece)
                weight = tally.add(loss, lambda piece=piece: job.cutter.rows(piece), piece=len(pieces) > 1)  # type: ignore[misc]
                if weight:
                    (loss.value * weight).backward()
                del loss
        return {parameter: total * tally.correction for parameter, total in sums.items()}

    def difference(self, batch: Any, first: int, rows: int) -> float:
        cutter = self._job.cutter
        whole = cutter.head(batch, rows)
        pieces = [cutter.take(whole, slice(first)), cutter.take(whole, slice(first, None))]
        if pieces[0] is None:
            pieces = cutter.split(whole, cutter.rows(whole) // first)
        together, apart = self.sketch([whole]), self.sketch(pieces)
        errors = [(together.get(p, 0) - apart.get(p, 0)).abs().square().sum().item() for p in together | apart]  # type: ignore[union-attr]
        sizes = [sums.abs().square().sum().item() for sums in together.values()]
        return math.sqrt(sum(errors) / sum(sizes)) if sum(sizes) > 0 else math.inf


def _forget(tensor: Tensor) -> Tensor:
    if tensor.numel() <= 1 or tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.detach()
    with _torch.unobserved():
        return tensor.new_zeros(()).expand(tensor.shape)


@contextmanager
def _lab(job: Job, strategies: Sequence[Strategy], limit: int | None) -> Iterator[Lab]:
    # Whether BatchNorm may see pieces is a matter of fidelity, and is settled before this.
    norms = [m for m in job.model.modules() if isinstance(m, _torch.NormWithStatistics) and m.training]
    norms = [norm for norm in norms if norm.running_mean is not None]
    with applied(job, strategies, trial=False) as setup, job.meter.measure(limit):
        arrange(job, setup)
        try:
            for norm in norms:
                norm.training = False
            yield Lab(job, setup)
        finally:
            for norm in norms:
                norm.training = True


def learn_weighting(job: Job, strategies: Sequence[Strategy], batch: Any, limit: int | None) -> None:
    """For `accumulate=`, which has a fair guess to fall back on if a batch cannot be cut."""
    try:
        with _lab(job, strategies, limit) as lab:
            job.findings.weighting = lab.weighting(batch)[0]
    except Exception as error:
        released(error)


def prove_split(job: Job, strategies: Sequence[Strategy], batch: Any, piece_rows: int, limit: int | None) -> int:
    """Returns the fewest rows that a piece may have, or raises `Unsuitable`."""
    reason = ""
    with _lab(job, strategies, limit) as lab:
        try:
            weighting, coupled = lab.weighting(batch)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _refusal(f"the model fails on a part of the batch ({summary(released(error))})") from None
        if not lab.declared and (coupled or weighting is None):
            unread = (
                "the loss is not a recognised mean or sum over rows; return its 'weight' from compute_loss if it is one"
            )
            raise _refusal(coupled or unread)
        job.findings.weighting = weighting
        rows = job.cutter.rows(batch)
        # A model that squeezes its output may be wrong on one row and right on two.
        # The comparison takes no more rows than a piece where it can, to stay below the plan's own peak.
        for first, counts in ((1, range(min(4, max(2, piece_rows)), 1, -1)), (2, [5])):
            for count in dict.fromkeys(min(count, rows) for count in counts if rows >= 2 * first):
                try:
                    difference = lab.difference(batch, first, count)
                except torch.OutOfMemoryError:
                    if count == counts[-1] and first == 1:
                        raise
                    continue
                except Exception as error:
                    reason = reason or f"the model fails on a piece ({summary(released(error))})"
                    break
                if difference <= lab.tolerance:
                    return first
                reason = reason or f"the gradient of a split batch differs from the whole one's by {difference:.0%}"
                break
    raise _refusal(reason or "there is no room to compare a split batch with a whole one")


def _refusal(reason: str) -> Unsuitable:
    return Unsuitable(Microbatch.name, reason)
