"""Shows that microbatches give the whole batch's result, before any batch is split.

Nothing may be left unexplained. The loss is a recognised mean or sum, or the user states its weight. The rows do not
affect each other, in torch or through Python. The result and the step's writes are the same whole and split.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lean_trainer._core import _torch, trees
from lean_trainer._core.errors import Unsuitable, summary
from lean_trainer._core.state.snapshot import Rewinder, Snapshot, metric_totals
from lean_trainer._core.status import doing
from lean_trainer._optim.gradients import held_back, on_gradient
from lean_trainer._planner.checks.gradient_uses import watch_gradients
from lean_trainer._planner.checks.python_numbers import CHANGES, HostReads, without_python_rows
from lean_trainer._planner.checks.row_flow import DisableRandomness, Flow, FlowRecorder, coupling, may_clamp_a_count
from lean_trainer._planner.sandbox import ActivationDropper, ActivationSpiller, released, sandbox
from lean_trainer._planner.strategy import Strategy
from lean_trainer._step.forward import Forward, applied, arranged
from lean_trainer._step.job import Job
from lean_trainer._step.losses.accumulator import LossAccumulator, UnevenTerms, read_pass
from lean_trainer._step.losses.shares import Pass, Shares
from lean_trainer._step.losses.terms import Loss, terms_of
from lean_trainer._step.losses.weighting import MEAN, SUM, Reading, Weighting
from lean_trainer._step.saved_tensors import holding
from lean_trainer._step.setup import MICROBATCH, StepSetup

NO_ROOM = "there is no room to compare a split batch with a whole one"
#: Each gradient is folded into this many sums. It is a prime, so that no axis of the weight sums away whole.
_SKETCH_SIZE = 61
_GAIN = 2.0**20
#: The relative difference between two results that rounding explains.
_TOLERANCE = {None: 1e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}
_FEW_ROWS, _MOST_MICROBATCHES = 4, 16

#: How far the result for some microbatches is from that for their whole, which is the first argument.
Difference = Callable[[Any, list[Any]], float]
#: A pass, with the sizes of its loss's terms if they can be told.
_SizedPass = tuple[Pass, list[int]]


class _Survey(NamedTuple):
    reading: Reading
    flows: list[Flow]
    #: Whether Python has read a number from the batch, and whether the loss came with its weight.
    reads: bool
    has_weight: bool


class SplitChecker:
    """The checks for training and for forward passes alone. Each raises `Unsuitable` with its reason."""

    def __init__(self, job: Job, setup: StepSetup, compute: Callable[[Any], Loss] | None = None) -> None:
        self._job, self._setup, self._compute, self._splitter = job, setup, compute, job.splitter
        in_tf32 = job.device.type == "cuda" and setup.compute_dtype is None  # As convolutions run by default.
        self._tolerance = _TOLERANCE[setup.compute_dtype] * (5 if in_tf32 else 1)
        #: How the loss adds up over rows, once `inspect` has seen that.
        self.weighting: Weighting | None = None
        #: The places that each microbatch of the last comparison has written to.
        self.writes: frozenset[str] = frozenset()
        #: The writes and the metrics' totals of each `run`.
        self._effects: list[tuple[Rewinder, dict[str, float]]] = []

    def forward(self, batch: Any, compute: Callable[[Any], Loss] | None = None) -> Loss:
        forward = Forward(self._job, self._setup, compute or self._compute)
        forward.records = True
        return forward(batch)

    def watch_gradients(self) -> set[Tensor]:
        """In all passes from now on. A later microbatch would find the earlier ones' gradient, or drop it."""
        return watch_gradients(self._job, self._setup)

    def _without_activations(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._job.facts.double_backward else holding([ActivationDropper()])

    @contextmanager
    def spilling(self) -> Iterator[None]:
        with closing(ActivationSpiller(self._job.weights.parameters())) as spiller:
            self._setup.holders.append(spiller)
            try:
                yield
            finally:
                self._setup.holders.remove(spiller)

    def _survey(self, batch: Any, change: Callable[[Any], Any] | None = None) -> _Survey:
        """`change` alters the numbers that Python reads in the pass."""
        recorder = FlowRecorder([tensor for _, tensor in trees.tensors(batch)])
        with sandbox(self._job, self._setup, [batch]), DisableRandomness():
            with recorder, HostReads(recorder, change) as reads, self._without_activations():
                loss = self.forward(batch)
            terms = terms_of(loss.value) or []
            values = [term.value_in(loss.scalars) for term in terms]
            from_batch = [recorder.nodes.get(_torch.node_number(term.node), False) for term in terms]
            divisors = [float(divisor) for divisor in loss.scalars.divisors] if loss.scalars else []
            reading = Reading(loss.value.item(), [replace(t, node=None) for t in terms], values, from_batch, divisors)
            return _Survey(reading, recorder.flows, reads.seen, loss.weight is not None)

    def inspect(self, batch: Any, count: int = 2, *, to_split: bool = True, has_loss: bool = True) -> None:
        """Finds the `weighting` from `count` rows and twice as many. `to_split` needs the rows to be independent."""
        rows = list(range(min(count, self._splitter.rows(batch))))
        try:
            fewer, more = self._splitter.take(batch, rows), self._splitter.take(batch, rows * 2)
            if not (doubled := fewer is not None):  # The user's own split cannot repeat rows.
                more = self._splitter.head(batch, 2 * count)
                fewer = self._splitter.split(more, 2)[0]
            once, twice = self._survey(fewer), self._survey(more)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _unsplittable(f"the model fails on a part of the batch ({summary(released(error))})") from None
        python_dependence = functools.cache(lambda: self._python_dependence(once, fewer, more))
        if doubled or trees.Size.of(fewer) != trees.Size.of(more):
            clamped = may_clamp_a_count(twice.flows)
            self.weighting = Weighting.compare(once.reading, twice.reading, doubled=doubled, clamped=clamped)
        if self.weighting and doubled and any(term.averaged and term.divided for term in once.reading.terms):
            self.weighting = replace(self.weighting, scheduled=not python_dependence())
        if not to_split or twice.has_weight:
            return
        if doubled and (coupled := coupling(once.flows, twice.flows)):
            raise _unsplittable(coupled)
        if has_loss and not (self.weighting and self.weighting.adds_up):
            remedy = "return it with its 'weight' if it is one"
            raise _unsplittable(f"the loss is not a recognised mean or sum over rows; {remedy}")
        if has_loss and (dependence := python_dependence()):
            remedy = "return the count that the loss is a mean over as its 'weight' if the rows are independent"
            raise _unsplittable(f"{dependence}; {remedy}")

    def _python_dependence(self, survey: _Survey, fewer: Any, more: Any) -> str:
        """How the loss depends on the batch outside torch, if it does. `survey` is that of `fewer`."""
        expected = survey.reading

        def differs(sample: Any, change: Callable[[Any], Any] | None) -> bool:
            try:
                found = self._survey(sample, change).reading
            except Exception as error:
                if isinstance(released(error), torch.OutOfMemoryError):
                    raise
                return True
            same = math.isclose(found.loss, expected.loss, rel_tol=self._tolerance / 30) or math.isnan(expected.loss)
            return not same or found.terms != expected.terms

        if survey.reads and any(differs(fewer, change) for change in CHANGES):
            return "the loss depends on a Python number that is read from the batch"
        bare, paths = without_python_rows(fewer, more)
        if paths and differs(bare, None):
            names = " or ".join(map(trees.name_of, paths))
            return f"the loss reads {names}, which is no tensor, so what it takes from there cannot be seen"
        return ""

    def fewest_rows(self, batch: Any, most: int, difference: Difference, result: str) -> int:
        """Compares a few rows whole and split, and returns the fewest that a microbatch may have.

        To stay below the plan's own peak, it takes no more than `most` rows where it can. `difference` must `run` the
        whole and then the microbatches, and `result` names what it compares.
        """
        rows, reason = self._splitter.rows(batch), ""
        # A model that squeezes its output may be wrong on one row and right on two.
        for fewest, counts in ((1, range(min(4, max(2, most)), 1, -1)), (2, [5])):
            for count in dict.fromkeys(min(count, rows) for count in counts if rows >= 2 * fewest):
                try:
                    found = self._compare(self._splitter.head(batch, count), fewest, difference)
                except torch.OutOfMemoryError:
                    if count == min(counts[-1], rows) and fewest == 1:
                        raise
                    continue
                except Unsuitable:
                    raise
                except Exception as error:
                    reason = reason or f"the model fails on a microbatch ({summary(released(error))})"
                    break
                if found <= self._tolerance:
                    return fewest
                reason = reason or f"the {result} of a split batch differs from the whole one's by {found:.0%}"
                break
        raise _unsplittable(reason or NO_ROOM)

    def _compare(self, whole: Any, first_rows: int, difference: Difference) -> float:
        microbatches = [self._splitter.take(whole, rows) for rows in (slice(first_rows), slice(first_rows, None))]
        if microbatches[0] is None:
            microbatches = self._splitter.split(whole, self._splitter.rows(whole) // first_rows)
        found = difference(whole, microbatches)
        (expected, whole_totals), (written, totals) = self._effects[-2:]
        self._effects.clear()
        written.compare(expected.writes)
        if written.fault:
            raise _unsplittable(written.fault)
        for name, total in whole_totals.items():
            if not math.isclose(total, totals.get(name, 0), rel_tol=self._tolerance):
                example = "as when a metric is given a mean"
                raise _unsplittable(f"{name} would add up to something else over microbatches, {example}")
        self.writes = frozenset(written.writes or ())
        return found

    def run(self, batches: Sequence[Any], one_pass: Callable[[Any], None], around: Any = None) -> None:
        """Gives each batch the same state and random draws, inside the context `around`, and notes what they write."""
        job = self._job
        with sandbox(job, self._setup, batches) as effects, DisableRandomness(), around or nullcontext():
            rewinder = job.rewinder()
            generators = (generator for each in job.state.reachable() for generator in each.generators)
            rng = Snapshot((), job.device, generators=generators)
            for batch in batches:
                rewinder.rewind()
                rng.restore()
                one_pass(batch)
                rewinder.note_pass()
            self._effects.append((rewinder, metric_totals(job.state.reachable())))
        for place in effects.written:
            if not place.adds_up:
                rewinder.refuse_write(place)

    def gradient_difference(self, whole: Any, microbatches: list[Any]) -> float:
        together, apart = self._sketch([whole]), self._sketch(microbatches)
        error = sum((together.get(p, 0) - apart.get(p, 0)).abs().square().sum().item() for p in together | apart)
        size = sum(sums.abs().square().sum().item() for sums in together.values())
        return math.sqrt(error / size) if size > 0 else math.inf

    def _sketch(self, batches: Sequence[Any]) -> dict[Tensor, Any]:
        """A few sums over each gradient, which add up as the gradients do and take no room."""
        parameters, is_split = self._job.optim.trainable(), len(batches) > 1
        sums: dict[Tensor, Tensor] = {}
        accumulator = LossAccumulator(len(batches), self.weighting)
        # A microbatch's gradient has another scale than the whole one's, which a clamp inside backward would notice.
        gain = _GAIN if is_split and self._setup.compute_dtype is not torch.float16 else 1.0

        def fold(parameter: Tensor) -> None:
            assert parameter.grad is not None
            grad, parameter.grad = parameter.grad, None
            flat = (grad.to_dense() if grad.is_sparse else grad).reshape(-1)
            width = max(1, min(len(flat), _SKETCH_SIZE))
            folded = flat[: len(flat) - len(flat) % width].view(-1, width).sum(dim=0)
            sums[parameter] = sums.get(parameter, 0) + folded.to(torch.promote_types(folded.dtype, torch.float32))

        def one_pass(batch: Any) -> None:
            loss = self.forward(batch)
            accumulator.add(loss, functools.partial(self._splitter.rows, batch), is_microbatch=is_split)
            if weight := accumulator.weight():
                with held_back(parameters):
                    (loss.value * (weight * gain)).backward()

        self.run(batches, one_pass, on_gradient(parameters, fold))
        with suppress(UnevenTerms):  # The comparison shows that.
            accumulator.close()
        return {parameter: total * (accumulator.correction / gain) for parameter, total in sums.items()}

    def check_at_size(self, batch: Any, fewest: int, most: int, metered: Callable[[], Any]) -> None:
        """Compares the loss of as many rows as fit inside `metered()` with that of microbatches of these sizes.

        A few rows cannot show a threshold on their number, as in `output[:8]`.
        """
        splitter, rows = self._splitter, self._splitter.rows(batch)
        while rows > _FEW_ROWS:
            # Without a graph a pass takes less memory, and tells nothing of its terms.
            for graph in (True, False) if rows <= _MOST_MICROBATCHES * most else (True,):
                sample = splitter.head(batch, rows)
                count = 1 if graph else max(1, min(-(-rows // most), (rows - fewest) // fewest))
                if (rest := splitter.take(sample, slice(fewest, None))) is None:
                    microbatches = splitter.split(sample, count + 1)
                else:
                    microbatches = [splitter.head(sample, fewest), *splitter.split(rest, count)]
                try:
                    with metered():
                        whole, parts = self._read(sample, graph=graph), list(map(self._read, microbatches))
                except RuntimeError as error:
                    if graph and not isinstance(error, torch.OutOfMemoryError):
                        raise
                    released(error)
                    continue
                if not _add_up(whole, parts, self._tolerance):
                    raise _unsplittable(f"the loss of {rows} rows is not that of their parts")
                return
            rows //= 2

    def _read(self, batch: Any, *, graph: bool = True) -> _SizedPass:
        def compute(batch: Any) -> Loss:
            with torch.set_grad_enabled(graph):
                return Loss.read(self._job.loss_fn(batch), training=graph and not self._setup.evaluating)

        with sandbox(self._job, self._setup, [batch]), DisableRandomness():
            with self._without_activations():
                loss = self.forward(batch, compute)
            terms = terms_of(loss.value) if loss.weight is None else None
            one = read_pass(loss, terms, self.weighting, functools.partial(self._splitter.rows, batch))
            return one, [term.size for term in terms or ()]


def _add_up(whole: _SizedPass, parts: list[_SizedPass], tolerance: float) -> bool:
    (joined, sizes), counted = whole, [(one, own) for one, own in parts if one.weight]
    if sizes and any(len(own) != len(sizes) for _, own in counted):
        return False
    for at, term in enumerate(joined.terms if sizes and counted else ()):
        count = sum(one.terms[at].counted for one, _ in counted)
        if term.kind == MEAN and not math.isclose(term.counted, count, rel_tol=0.01):
            return False
        if term.kind == SUM and sizes[at] != sum(own[at] for _, own in counted):
            return False
    scale = abs(joined.loss) + sum(abs(term.value or 0) for one, _ in counted[-1:] for term in one.terms)
    return not abs(Shares([one for one, _ in parts]).means()[None] - joined.loss) > tolerance / 6 * scale


@contextmanager
def _training_checker(job: Job, strategies: Sequence[Strategy], limit: int | None) -> Iterator[SplitChecker]:
    # Whether BatchNorm may see microbatches is a matter of fidelity, and is decided before this.
    norms = [m for m in job.model.modules() if isinstance(m, _torch.NormWithStatistics) and m.training]
    norms = [norm for norm in norms if norm.running_mean is not None]
    with applied(job, strategies, trial=False) as setup, job.meter.measure(limit), arranged(job, setup):
        try:
            for norm in norms:
                norm.training = False
            yield SplitChecker(job, setup)
        finally:
            for norm in norms:
                norm.training = True


def learn_weighting(job: Job, strategies: Sequence[Strategy], batch: Any, limit: int | None) -> None:
    """For gradient accumulation, which has a fair guess to fall back on if a batch cannot be split."""
    try:
        with doing("checking how losses add up"), _training_checker(job, strategies, limit) as checker:
            checker.inspect(batch, to_split=False)
            job.facts.weighting = checker.weighting
    except Exception as error:
        released(error)


class SplitProof:
    """For a plan whose microbatches have up to `rows`, and whose steps take `peak`.

    After running out of memory it can be run again in a leaner way, and does not repeat what it has shown.
    """

    def __init__(self, job: Job, batch: Any, rows: int, limit: int | None, peak: int) -> None:
        self._job, self._batch, self._rows, self._limit, self._peak = job, batch, rows, limit, peak
        self._inspected = False

    def run(self, strategies: Sequence[Strategy], *, spills: bool = False, cramped: bool = False) -> int:
        """Returns the fewest rows that a microbatch may have.

        If it `spills`, the activations wait outside the budget. If it is `cramped`, it makes do with two rows.
        """
        job, batch, rows, limit, peak = self._job, self._batch, self._rows, self._limit, self._peak
        with doing("checking that the batch can be split"), _training_checker(job, strategies, limit) as checker:
            used_gradients = checker.watch_gradients()
            if not self._inspected:
                self._inspect(checker, cramped=cramped)
                job.facts.weighting, self._inspected = checker.weighting, True
            checker.weighting = job.facts.weighting
            with checker.spilling() if spills else nullcontext():
                fewest = checker.fewest_rows(batch, rows, checker.gradient_difference, "gradient")
            checker.check_at_size(batch, fewest, rows, lambda: job.meter.measure(min(peak, limit or peak)))
            if used_gradients:
                raise _unsplittable("the forward pass reads or clears a weight's grad, as zero_grad() does")
            job.facts.split_forms |= {trees.form_of(batch)}
            job.facts.split_writes |= checker.writes
            return fewest

    def _inspect(self, checker: SplitChecker, *, cramped: bool) -> None:
        try:
            checker.inspect(self._batch)
        except torch.OutOfMemoryError as error:
            if not cramped:
                raise
            released(error)
            try:
                checker.inspect(self._batch, 1)
            except Unsuitable:  # Code may treat a single row differently, so a leaner plan may yet show more.
                raise error from None


def fails_whole(job: Job, setup: StepSetup, batch: Any, kind: type[BaseException]) -> bool:
    """Whether the forward pass raises such an error on all rows too. It keeps no activation, so it may well fit."""
    try:
        with concealed(job), job.meter.watch(), sandbox(job, setup, [batch]), holding([ActivationDropper()]):
            Forward(job, setup)(batch)
    except Exception as error:
        return type(released(error)) is kind
    return False


@contextmanager
def concealed(job: Job) -> Iterator[None]:
    """Around passes under a plan that is in force: the weights are as a step's passes see them."""
    job.weights.conceal()
    try:
        with job.weights.shards.in_passes():
            yield
    finally:
        job.weights.reveal()


def _unsplittable(reason: str) -> Unsuitable:
    return Unsuitable(MICROBATCH, reason)
