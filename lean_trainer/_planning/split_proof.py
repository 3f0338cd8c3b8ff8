"""Shows that pieces give the whole batch's gradient, before any batch is split.

Nothing may be left unexplained. The loss is a recognised mean or sum, or the user states its weight. The rows do not
affect each other, in torch or through Python. The gradients and the step's writes are the same whole and split.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lean_trainer import _batches, _torch
from lean_trainer._batches import Size
from lean_trainer._errors import Unsuitable, summary
from lean_trainer._forward import Forward, applied, arrange
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.tally import Tally, UnevenTerms
from lean_trainer._losses.terms import terms_of
from lean_trainer._losses.weighting import Reading, Weighting
from lean_trainer._optim.gradient_hooks import held_back
from lean_trainer._optim.in_backward import on_gradient
from lean_trainer._planning.python_numbers import CHANGES, HostReads, without_python_rows
from lean_trainer._planning.row_flow import Flow, FlowRecorder, WithoutChance, coupling, may_clamp_a_count
from lean_trainer._planning.sandbox import forgetting, released, sandbox
from lean_trainer._planning.size_check import check_at_size
from lean_trainer._reach.rewinding import Rewinder, metric_totals
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer.strategies.base import Setup, Strategy
from lean_trainer.strategies.microbatch import Microbatch

_SKETCH_SIZE = 64
_GAIN = 2.0**20
#: The relative difference between two gradients that rounding explains.
_TOLERANCE = {None: 1e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}


class _Survey(NamedTuple):
    reading: Reading
    flows: list[Flow]
    #: Whether Python has read a number from the batch.
    reads: bool


class Lab:
    def __init__(self, job: Job, setup: Setup, compute: Callable[[Any], Loss] | None = None) -> None:
        self._job, self.setup = job, setup
        self._forward = Forward(job, setup, compute)
        reduced = job.device.type == "cuda" and setup._compute_dtype is None  # Convolutions run in TF32.
        self.tolerance = _TOLERANCE[setup._compute_dtype] * (5 if reduced else 1)
        self._forward.records = True
        self.declared = False
        #: The places that each piece of the last comparison has written to.
        self.writes: frozenset[str] = frozenset()
        self._last: _Survey | None = None
        self._totals: list[dict[str, float]] = []

    def survey(self, batch: Any, change: Callable[[Any], Any] | None = None) -> _Survey:
        """One forward pass that keeps next to nothing for a backward. `change` alters what Python reads in it."""
        recorder = FlowRecorder([tensor for _, tensor in _batches.tensors(batch)])
        with sandbox(self._job, self.setup, [batch]), WithoutChance():
            saving = nullcontext() if self._job.findings.double_backward else forgetting()
            with recorder, HostReads(recorder, change) as reads, saving:
                loss = self._forward(batch)
            self.declared = loss.weight is not None
            terms = terms_of(loss.value) or []
            values = [term.value_in(loss.scalars) for term in terms]
            from_batch = [recorder.nodes.get(_torch.node_number(term.node), False) for term in terms]
            divisors = [float(divisor) for divisor in loss.scalars.divisors] if loss.scalars else []
            plain = [replace(term, node=None) for term in terms]
            return _Survey(Reading(loss.value.item(), plain, values, from_batch, divisors), recorder.flows, reads.seen)

    def _samples(self, batch: Any, count: int) -> tuple[Any, Any, bool]:
        """A few rows and twice as many, and whether those are the same rows twice over."""
        cutter = self._job.cutter
        rows = list(range(min(count, cutter.rows(batch))))
        if (fewer := cutter.take(batch, rows)) is not None:
            return fewer, cutter.take(batch, rows * 2), True
        more = cutter.head(batch, 2 * count)
        return cutter.split(more, 2)[0], more, False

    def weighting(self, batch: Any, count: int = 2) -> tuple[Weighting | None, str | None]:
        """How the loss adds up over rows, and how the rows are coupled, where that can be seen."""
        fewer, more, doubled = self._samples(batch, count)
        self._last = once = self.survey(fewer)
        twice = self.survey(more)
        if not doubled and Size.of(fewer) == Size.of(more):  # It cannot be cut.
            return None, None
        clamped = may_clamp_a_count(twice.flows)
        weighting = Weighting.compare(once.reading, twice.reading, doubled=doubled, clamped=clamped)
        if weighting and doubled and any(term.averaged and term.divided for term in once.reading.terms):
            weighting = replace(weighting, scheduled=self.python_numbers(batch, count) is None)
        return weighting, coupling(once.flows, twice.flows) if doubled else None

    def python_numbers(self, batch: Any, count: int = 2) -> str | None:
        """How the loss depends on the batch outside torch, if it does. Call it after `weighting`."""
        fewer, more, _ = self._samples(batch, count)
        assert self._last is not None
        expected = self._last.reading

        def differs(sample: Any, change: Callable[[Any], Any] | None) -> bool:
            try:
                found = self.survey(sample, change).reading
            except Exception as error:
                if isinstance(released(error), torch.OutOfMemoryError):
                    raise
                return True
            same = math.isclose(found.loss, expected.loss, rel_tol=self.tolerance / 30) or math.isnan(expected.loss)
            return not same or found.terms != expected.terms

        remedy = "return the count that the loss is a mean over as its 'weight' if the rows are independent"
        if self._last.reads and any(differs(fewer, change) for change in CHANGES):
            return f"the loss depends on a Python number that is read from the batch; {remedy}"
        bare, paths = without_python_rows(fewer, more)
        if paths and differs(bare, None):
            names = " or ".join(map(_batches.name_of, paths))
            return f"the loss reads {names}, which is no tensor, so what it takes from there cannot be seen; {remedy}"
        return None

    def sketch(self, pieces: Sequence[Any]) -> tuple[dict[Tensor, Tensor], Rewinder]:
        """A few sums over each gradient, which add up as the gradients do and take no room, and what was written."""
        job, parameters = self._job, self._job.trainable()
        sums: dict[Tensor, Tensor] = {}
        tally = Tally(len(pieces), job.findings.weighting)
        # A piece's gradient has another scale than the whole one's, which a clamp inside backward would notice.
        gain = 1.0 if len(pieces) == 1 or self.setup._compute_dtype is torch.float16 else _GAIN

        def take(parameter: Tensor) -> None:
            assert parameter.grad is not None
            grad, parameter.grad = parameter.grad, None
            flat = (grad.to_dense() if grad.is_sparse else grad).reshape(-1)
            width = min(len(flat), _SKETCH_SIZE - 3)  # A prime, so that no axis of the weight sums away whole.
            folded = flat[: len(flat) - len(flat) % max(1, width)].view(-1, max(1, width)).sum(dim=0)
            sums[parameter] = sums.get(parameter, 0) + folded.to(torch.promote_types(folded.dtype, torch.float32))

        with sandbox(job, self.setup, pieces) as effects, WithoutChance(), on_gradient(parameters, take):
            rewinder = Rewinder(job.reachable(), job.device, job.findings.written)
            generators = (generator for each in job.reachable() for generator in each.generators)
            dice = Snapshot((), job.device, generators=generators)
            for piece in pieces:
                rewinder.rewind()
                dice.restore()
                loss = self._forward(piece)
                tally.add(loss, functools.partial(job.cutter.rows, piece), piece=len(pieces) > 1)
                if weight := tally.weight():
                    with held_back(parameters):
                        (loss.value * (weight * gain)).backward()
                del loss
                rewinder.note_pass()
            self._totals.append(metric_totals(job.reachable()))
        for place in (place for place in effects.written if not place.adds_up):
            rewinder.refuse_write(place)
        with suppress(UnevenTerms):  # The comparison shows that.
            tally.close()
        return {parameter: total * (tally.correction / gain) for parameter, total in sums.items()}, rewinder

    def difference(self, batch: Any, first: int, rows: int) -> float:
        """Raises `Unsuitable` for a write that pieces would not make as the whole does."""
        cutter = self._job.cutter
        whole = cutter.head(batch, rows)
        pieces = [cutter.take(whole, slice(first)), cutter.take(whole, slice(first, None))]
        if pieces[0] is None:
            pieces = cutter.split(whole, cutter.rows(whole) // first)
        (together, expected), (apart, written) = self.sketch([whole]), self.sketch(pieces)
        written.compare(expected.writes)
        if written.fault:
            raise _refusal(written.fault)
        (whole_totals, totals), self._totals = self._totals[-2:], []
        for name, total in whole_totals.items():
            if not math.isclose(total, totals.get(name, 0), rel_tol=self.tolerance):
                raise _refusal(f"{name} would add up to something else over pieces, as when a metric is given a mean")
        self.writes = frozenset(written.writes or ())
        errors = [(together.get(p, 0) - apart.get(p, 0)).abs().square().sum().item() for p in together | apart]  # type: ignore[union-attr]
        sizes = [sums.abs().square().sum().item() for sums in together.values()]
        return math.sqrt(sum(errors) / sum(sizes)) if sum(sizes) > 0 else math.inf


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


def prove_split(
    job: Job, strategies: Sequence[Strategy], batch: Any, piece_rows: int, limit: int | None, peak: int
) -> int:
    """Returns the fewest rows that a piece may have, or raises `Unsuitable`. `peak` is that of the plan's steps."""
    reason = ""
    with _lab(job, strategies, limit) as lab:
        try:
            weighting, coupled = lab.weighting(batch)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _refusal(f"the model fails on a part of the batch ({summary(released(error))})") from None
        if not lab.declared and (coupled or weighting is None or not weighting.adds_up):
            unread = (
                "the loss is not a recognised mean or sum over rows; return its 'weight' from compute_loss if it is one"
            )
            raise _refusal(coupled or unread)
        if not lab.declared and (numbers := lab.python_numbers(batch)):
            raise _refusal(numbers)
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
                except Unsuitable:
                    raise
                except Exception as error:
                    reason = reason or f"the model fails on a piece ({summary(released(error))})"
                    break
                if difference <= lab.tolerance:
                    check_at_size(job, lab.setup, batch, (first, piece_rows), min(peak, limit or peak), lab.tolerance)
                    job.findings.split_forms |= {_batches.form_of(batch)}
                    job.findings.split_writes |= lab.writes
                    return first
                reason = reason or f"the gradient of a split batch differs from the whole one's by {difference:.0%}"
                break
    raise _refusal(reason or "there is no room to compare a split batch with a whole one")


def fails_whole(job: Job, setup: Setup, batch: Any, kind: type[BaseException]) -> bool:
    """Whether the forward pass raises such an error on all rows too. It keeps no activation, so it may well fit."""
    job.weights.conceal()
    try:
        with job.meter.watch(), sandbox(job, setup, [batch]), forgetting():
            Forward(job, setup)(batch)
    except Exception as error:
        return type(released(error)) is kind
    finally:
        job.weights.reveal()
    return False


def _refusal(reason: str) -> Unsuitable:
    return Unsuitable(Microbatch.name, reason)
