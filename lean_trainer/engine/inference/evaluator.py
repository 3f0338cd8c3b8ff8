"""`evaluate`, `predict` and `run`, on their own or in the middle of a fit."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch

from lean_trainer._core import trees
from lean_trainer._core.errors import BudgetError, DoubleBackward, StartOver, UntrackedModule
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.state.holders import parts_of, refill
from lean_trainer._core.state.reachable import Held
from lean_trainer._core.tensors import HOST, SIXTEEN_BITS
from lean_trainer._planner.checks.splitting import concealed
from lean_trainer._planner.constraints import Constraints
from lean_trainer._planner.forward_only import ForwardPlanner, ForwardTask
from lean_trainer._planner.profiling import initialise_lazy_layers
from lean_trainer._planner.sandbox import released
from lean_trainer._step.forward import Forward
from lean_trainer._step.job import Job
from lean_trainer._step.losses.terms import Loss, terms_of
from lean_trainer._step.losses.weighting import Weighting
from lean_trainer._step.setup import StepSetup
from lean_trainer.engine.inference.tasks import Evaluation, Prediction, Unjoinable, check_metrics
from lean_trainer.engine.session import Session


class Evaluator:
    def __init__(self, job: Job, constraints: Constraints, session: Session) -> None:
        self._job, self._constraints, self._session = job, constraints, session
        check_metrics(job.loop.metrics.values(), job.world)
        #: While the session holds the model in place between two predictions: for which code, and how they run.
        self._held: tuple[object, ForwardExecutor, Prediction] | None = None

    def evaluate(self, loss_fn: Callable[[Any], Any], batches: Iterable[Any]) -> dict[str, Any]:
        """The loss and the metrics over every rank's batches, in eval mode."""
        job = self._job
        with torch.inference_mode(False), job.world.together(), self._session.borrowed(), ExitStack() as stack:
            self._session.use_loss(loss_fn)
            batches = iter(batches)
            first, has_batches = self._first_batch(batches)
            stack.enter_context(job.loop.around_sample(first))
            initialise_lazy_layers(job, first)
            self._session.broadcast_buffers()
            stack.enter_context(job.state.eval_mode())
            tasks = {phase: Evaluation(job, {} if at else job.loop.metrics) for at, phase in enumerate(job.phases())}
            executors = [stack.enter_context(closing(self._executor(phase, task))) for phase, task in tasks.items()]
            batches, first = itertools.chain([first], batches), None
            for batch in batches:
                for executor in executors:
                    executor.run(batch)
                    if len(executors) > 1:
                        executor.close()
            results = {phase: task.result(has_batches=has_batches) for phase, task in tasks.items()}
        metrics = {name: value for result in reversed(results.values()) for name, value in result.items()}
        return metrics | {f"{phase}_loss": result["loss"] for phase, result in results.items() if phase is not None}

    def _first_batch(self, batches: Iterator[Any]) -> tuple[Any, bool]:
        """A rank without any runs another's and discards the result, since it must find the same metric objects."""
        world, own = self._job.world, list(itertools.islice(batches, 1))
        having = world.gather("a batch to evaluate", bool(own))
        if not any(having):
            raise ValueError(
                "The loader to evaluate is empty. A generator is exhausted after one pass, so pass a list, a "
                "DataLoader or another iterable that starts anew."
            )
        if all(having):
            return own[0], True
        source = having.index(True)
        borrowed = world.gather("a batch to borrow", trees.move(own, HOST) if world.rank == source else None)[source]
        return (own or borrowed)[0], bool(own)

    def predict(self, function: Callable[[Any], Any], loader: Iterable[Any]) -> Iterator[Any]:
        """Each batch's output on the host, in eval mode. The budget is lifted while the caller has one."""
        owner = object()
        try:
            for batch in loader:
                output = self._output(owner, function, batch, predicting=True)
                self._job.meter.lift()
                yield output
        finally:
            if self._held and self._held[0] is owner:
                self._session.release()

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """As a plain loop would call it: in the model's own mode, and with the next random draws."""
        try:
            output = self._output(parts_of(function)[0], function, batch, predicting=False)
        finally:
            if not self._session.is_training:
                self._session.release()
        device = next((tensor.device for _, tensor in trees.tensors(batch)), HOST)
        return output if device == HOST else trees.move(output, device)

    def _output(self, owner: object, function: Callable[[Any], Any], batch: Any, *, predicting: bool) -> Any:
        """Keeps the model in place between batches, until anything else wants it."""
        job = self._job
        with torch.inference_mode(False):
            if self._held is None or self._held[0] != owner or self._session.is_stepping:
                self._session.release()
                self._session.hold(self._in_place(owner, function, batch, keep_rng=predicting))
            assert self._held is not None
            _, executor, task = self._held
            task.start(function)
            if not predicting:
                executor.planner.forget_proofs()
            job.meter.reimpose()
            with job.state.eval_mode() if predicting else nullcontext():
                executor.run(batch)
            try:
                return task.pop()
            except Unjoinable as error:
                raise BudgetError(
                    f"A batch fits the budget of {format_bytes(job.meter.budget)} only in microbatches, and {error}. "
                    "Return a value for each row, in a list or padded to one shape, or use smaller batches.",
                    2 * job.meter.budget,
                ) from None

    @contextmanager
    def _in_place(self, owner: object, function: Callable[[Any], Any], batch: Any, *, keep_rng: bool) -> Iterator[None]:
        weights = self._job.weights
        if weights.on_meta:
            raise ValueError("This rank has the model on the meta device. Predict on rank 0, or during the run.")
        with self._session.borrowed(keep_rng=keep_rng):
            initialise_lazy_layers(self._job, batch, function)
            came_in_16_bits = any(weights.arrived_dtype(p) in SIXTEEN_BITS for p in self._job.model.parameters())
            task = Prediction(function, upcasts=not came_in_16_bits)
            with closing(self._executor(None, task)) as executor:
                try:
                    self._held = owner, executor, task
                    yield
                finally:
                    self._held = None

    def _executor(self, phase: str | None, task: ForwardTask) -> "ForwardExecutor":
        job, plans = self._job, self._session.plans
        trained = plans.get(phase, next(iter(plans.values()), None))
        return ForwardExecutor(job, ForwardPlanner(job, self._constraints, trained, job.facts_of(phase), task), phase)


class ForwardExecutor:
    """Runs batches under the planner's present plan. Out of memory, it asks for microbatches or for a leaner plan."""

    def __init__(self, job: Job, planner: ForwardPlanner, phase: str | None) -> None:
        self._job, self.planner, self._phase = job, planner, phase
        self._stack = ExitStack()
        self._setup: StepSetup | None = None
        #: The elements of the smallest batch that has not fitted under this plan.
        self._too_large = math.inf
        #: Whether the loss has had several terms, whose values are then recorded.
        self._records = False
        #: What the last microbatch has changed, as it was before. The next one starts from that too.
        self._changed: list[Held] = []

    def close(self) -> None:
        self._setup = None
        self._stack.close()

    def run(self, batch: Any) -> None:
        job, planner = self._job, self.planner
        with job.in_phase(self._phase):
            job.facts = planner.facts
            batch = trees.map_leaves(_outside_inference_mode, batch)
            pending, self._changed = [batch], []
            while pending:
                try:
                    pending[:1] = self._attempt(pending[0], batch)
                    continue
                except StartOver:
                    continue
                except torch.OutOfMemoryError as error:
                    released(error)
                    if not planner.go_leaner():
                        raise planner.refusal(self._setup, pending[0], error) from None
                    self._too_large = math.inf
                except (Exception, DoubleBackward, UntrackedModule) as error:
                    if not planner.amend(error):
                        raise
                self.close()
                job.meter.refresh()

    def _attempt(self, part: Any, batch: Any) -> list[Any]:
        """Runs a part of the batch, and returns what is left of it: nothing, its halves, or itself once more."""
        job, planner, elements = self._job, self.planner, trees.Size.of(part).elements
        setup = self._setup = self._setup or self._stack.enter_context(planner.applied())
        weighting, is_split = planner.weighting(setup, batch), part is not batch
        if elements >= self._too_large and (halves := planner.halves(setup, part, batch)):
            return halves
        try:
            with job.meter.watch(), concealed(job):
                loss = self._pass(setup, part, weighting, is_split=is_split)
        except torch.OutOfMemoryError as error:
            released(error)
            job.meter.refresh()
            if not (halves := planner.halves(setup, part, batch)):
                raise
            self._too_large = elements
            return halves
        if loss is None:
            return [part]
        planner.task.add(loss, job.splitter.rows(part), weighting, is_split=is_split)
        return []

    def _pass(self, setup: StepSetup, part: Any, weighting: Weighting | None, *, is_split: bool) -> Loss | None:
        """Leaves no trace unless it returns a loss."""
        job, task = self._job, self.planner.task
        for held in self._changed:
            refill(held.holder, held.contents)
        before, forward = job.snapshot(), Forward(job, setup, task.compute)
        forward.records = self._records or (weighting is not None and weighting.needs_scalars)
        try:
            loss = forward(part)
        except BaseException:
            before.restore()
            raise
        new_metrics = task.new_metrics(loss)
        unrecorded = loss.scalars is None and loss.weight is None and len(terms_of(loss.value) or ()) > 1
        if new_metrics or unrecorded:
            self._records |= unrecorded
            before.restore()
            for metric in new_metrics:
                metric.reset()
            return None
        self._changed = [held for held in before.changed() if not held.place.adds_up] if is_split else []
        return loss


def _outside_inference_mode(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) and leaf.is_inference() else leaf
