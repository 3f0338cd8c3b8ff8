"""`evaluate` and `predict`, on their own or in the middle of a fit."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

from lean_trainer._evaluation.figures import Figures
from lean_trainer._evaluation.inference import Inference
from lean_trainer._evaluation.outputs import Outputs
from lean_trainer._job import Job
from lean_trainer._losses.objective import Objective
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.profiling import initialise_lazy_layers
from lean_trainer._planning.rules import Rules
from lean_trainer._session import eval_mode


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

    def evaluate(self, loader: Iterable[Any]) -> dict[str, Any]:
        job = self._job
        with ExitStack() as stack:
            stack.enter_context(self._borrow())
            batches = iter(loader)
            if not (first := list(itertools.islice(batches, 1))):
                raise ValueError(
                    "The loader to evaluate is empty. A generator is exhausted after one pass, so pass a list, a "
                    "DataLoader or another iterable that starts anew."
                )
            stack.enter_context(self._objective.for_now(first[0]))
            initialise_lazy_layers(job, first[0])
            stack.enter_context(eval_mode(job))
            tasks = {phase: Figures(job, self._objective, self._metrics) for phase in job.phases()}
            runs = [stack.enter_context(closing(self._inference(phase, task))) for phase, task in tasks.items()]
            for batch in itertools.chain([first.pop()], batches):
                for run in runs:
                    run.run(batch)
                    if len(runs) > 1:
                        run.close()
            results = {phase: task.result() for phase, task in tasks.items()}
        figures = {name: value for result in reversed(results.values()) for name, value in result.items()}
        return figures | {f"{phase}_loss": result["loss"] for phase, result in results.items() if phase is not None}

    def predict(self, loader: Iterable[Any], compute: Callable[[Any], Any]) -> Iterator[Any]:
        """Keeps the model in place between batches, but lets go of it as soon as anything else wants it."""
        job, inference, held = self._job, None, False

        def release() -> None:
            nonlocal held
            if held:
                held, job.release = False, lambda: None
                stack.close()

        stack = ExitStack()
        try:
            for batch in loader:
                if not held:
                    stack.enter_context(self._borrow())
                    held, job.release = True, release
                    initialise_lazy_layers(job, batch, compute)
                    wide = not any(job.weights.arrived_dtype(p) in SIXTEEN_BITS for p in job.weights.parameters())
                    task = Outputs(compute, widens=wide)
                    inference = stack.enter_context(closing(self._inference(None, task)))
                assert inference is not None
                with eval_mode(job):
                    inference.run(batch)
                yield task.pop()
        finally:
            release()

    def _inference(self, phase: str | None, task: Figures | Outputs) -> Inference:
        plans = self._plans()
        return Inference(self._job, self._rules, plans.get(phase, next(iter(plans.values()), None)), phase, task)
