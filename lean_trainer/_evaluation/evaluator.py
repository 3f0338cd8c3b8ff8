"""`evaluate` and `predict`, on their own or in the middle of a fit."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any, TypeVar

import torch

from lean_trainer import _batches
from lean_trainer._errors import BudgetError
from lean_trainer._evaluation.figures import Figures
from lean_trainer._evaluation.inference import Inference
from lean_trainer._evaluation.outputs import Outputs, Unjoinable
from lean_trainer._job import Job
from lean_trainer._losses.objective import Objective
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._modes import eval_mode
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer._optim.weights import HOST
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.profiling import initialise_lazy_layers
from lean_trainer._planning.rules import Rules
from lean_trainer._ranks.dealing import dealt
from lean_trainer._ranks.levelling import level_ranks

T = TypeVar("T")


class Evaluator:
    """`borrow` gives the model for a while, free of any plan. `plans` gives the last of each phase."""

    def __init__(
        self,
        job: Job,
        rules: Rules,
        objective: Objective,
        metrics: Mapping[str, Any],
        borrow: Callable[[], AbstractContextManager[Any]],
        plans: Callable[[], Mapping[str | None, Plan]],
    ) -> None:
        self._job, self._rules, self._objective, self._metrics = job, rules, objective, metrics
        self._borrow, self._plans = borrow, plans

    def evaluate(self, loader: Iterable[Any], between: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """`between` is called before each batch, and may raise."""
        job = self._job
        with torch.inference_mode(False), job.world.together(), ExitStack() as stack:
            stack.enter_context(self._borrow())
            batches = iter(dealt(loader, job.world))
            first, counts = self._first_batch(batches)
            stack.enter_context(self._objective.for_now(first))
            initialise_lazy_layers(job, first)
            level_ranks(job, weights=False)
            stack.enter_context(eval_mode(job))
            phases = enumerate(job.phases())
            tasks = {phase: Figures(job, self._objective, {} if at else self._metrics) for at, phase in phases}
            runs = [stack.enter_context(closing(self._inference(phase, task))) for phase, task in tasks.items()]
            batches, first = itertools.chain([first], batches), None
            for batch in batches:
                between()
                for run in runs:
                    run.run(batch)
                    if len(runs) > 1:
                        run.close()
            results = {phase: task.result(counts=counts) for phase, task in tasks.items()}
        figures = {name: value for result in reversed(results.values()) for name, value in result.items()}
        return figures | {f"{phase}_loss": result["loss"] for phase, result in results.items() if phase is not None}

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
        lender = having.index(True)
        lent = world.gather("a batch to borrow", _batches.move(own, HOST) if world.rank == lender else None)[lender]
        return (own or lent)[0], bool(own)

    def predict(self, loader: Iterable[Any], compute: Callable[[Any], Any]) -> Iterator[Any]:
        """Keeps the model in place between batches, but lets go of it as soon as anything else wants it."""
        job = self._job
        with closing(_Lease(job)) as lease:
            for batch in loader:
                with torch.inference_mode(False):
                    if not lease.held:
                        lease.take(self._borrow())
                        initialise_lazy_layers(job, batch, compute)
                        wide = not any(job.weights.arrived_dtype(p) in SIXTEEN_BITS for p in job.weights.parameters())
                        task = Outputs(compute, widens=wide)
                        inference = lease.take(closing(self._inference(None, task)))
                    job.meter.reimpose()
                    with eval_mode(job):
                        inference.run(batch)
                    output = self._popped(task)
                job.meter.lift()
                yield output

    def _popped(self, task: Outputs) -> Any:
        try:
            return task.pop()
        except Unjoinable as error:
            budget = self._job.meter.budget
            raise BudgetError(
                f"A batch fits the budget of {format_bytes(budget)} only in pieces, and {error}. Pad it to one shape "
                "or return a list of rows from compute_output, or use smaller batches.",
                2 * budget,
            ) from None

    def _inference(self, phase: str | None, task: Figures | Outputs) -> Inference:
        plans = self._plans()
        return Inference(self._job, self._rules, plans.get(phase, next(iter(plans.values()), None)), phase, task)


class _Lease:
    """Contexts that stay open between two outputs, until `job.release` is called."""

    def __init__(self, job: Job) -> None:
        self.held = False
        self._job, self._stack = job, ExitStack()

    def take(self, context: AbstractContextManager[T]) -> T:
        entered = self._stack.enter_context(context)
        self.held, self._job.release = True, self.close
        return entered

    def close(self) -> None:
        if self.held:
            self.held, self._job.release = False, lambda: None
            self._job.meter.reimpose()
            with torch.inference_mode(False):
                self._stack.close()
