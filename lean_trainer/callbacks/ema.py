"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lean_trainer import _checks
from lean_trainer._job import Job
from lean_trainer._optim import values
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.weights import HOST
from lean_trainer._saving.changes import parameters_by_name, trainable_by_name
from lean_trainer._session import session
from lean_trainer._shadow import Shadow
from lean_trainer.callbacks.base import Callback

if TYPE_CHECKING:
    from lean_trainer._run import Run


class EMA(Callback):
    """After each update, `average = decay * average + (1 - decay) * weight`, in fp32, for the weights that train.

    The average starts from the weights before the first step. With `validate`, validation and its hooks see it
    in their place.
    """

    def __init__(self, decay: float = 0.999, *, validate: bool = False) -> None:
        _checks.check_amount("decay", decay, zero=True)
        if decay is None or decay >= 1:
            raise ValueError(f"decay={decay!r} must be below 1, such as 0.999.")
        self.decay, self.validate = decay, validate
        self._average = Shadow("EMA", hot=True)
        self._live: dict[str, Tensor] = {}
        self._job: Job | None = None
        self._run: Run | None = None
        self._applied = False
        self._covered: object = None

    def state_dict(self) -> dict[str, Tensor]:
        """The averages, under the names of the model's own `state_dict`. They go on changing, as that one's do."""
        self._wait()
        if self._applied and self._job is not None:  # They have changed places with the model's.
            weights, live = self._job.weights, parameters_by_name(self._job)
            return {n: values.read(weights, live[n], None, HOST)[0].clone() for n in self._average.tensors if n in live}
        return dict(self._average.tensors)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._adopt_state({name: t.detach().to("cpu", full_dtype(t.dtype), copy=True) for name, t in state.items()})

    def _adopt_state(self, state: Mapping[str, Tensor]) -> None:
        if self._applied:
            raise RuntimeError("An average cannot be loaded while it is applied. Do it outside EMA.applied().")
        self._wait()
        self._average.tensors, self._live = dict(state), {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights, for `evaluate`, `predict` or `save`. It takes no memory."""
        if self._job is None or not self._average.tensors:
            raise RuntimeError("There is no average yet. Pass this EMA in callbacks=, and call fit first.")
        if self._applied:
            yield
            return
        self._swap(self._job)
        try:
            yield
        finally:
            self._swap(self._job)

    def _swap(self, job: Job) -> None:
        job.release()
        with nullcontext() if self._run else session(job, training=False), job.meter.watch(enforce=False):
            self._wait()
            self._average.give(job, parameters_by_name(job), swap=True)
        self._applied = not self._applied

    def _wait(self) -> None:
        if self._job is not None and self._job.device.type == "cuda":
            torch.cuda.synchronize(self._job.device)

    @contextmanager
    def _serving(self, run: "Run") -> Iterator[None]:
        if self._applied:
            raise RuntimeError("fit cannot be called inside EMA.applied(), where the model has the averaged weights.")
        self._job, self._run, self._live = run.job, run, {}
        try:
            yield
        finally:
            self._wait()
            self._run, self._live = None, {}
            self._average.park()

    def _bytes_to_come(self, job: Job) -> int:
        return self._average.bytes_to_come(job, trainable_by_name(job))

    def _before_step(self, run: "Run") -> None:
        if (trainable := run.changes.trainable()) is not self._covered or not self._live:
            # A weight that has been frozen since stays in, so that its average goes on towards it.
            known = {name: p for name, p in parameters_by_name(run.job).items() if name in self._average.tensors}
            self._live, self._covered = known | trainable, trainable
            self._wait()
            self._average.cover(run.job, self._live)

    def _after_step(self, run: "Run", *, updated: bool) -> None:
        if updated:
            run.stepper.settle()
            with run.job.meter.watch(enforce=False, familiar=run.stepper.familiar):
                self._average.blend(run.job, self._live, 1 - self.decay)

    def _validating(self, run: "Run") -> AbstractContextManager[Any]:
        return self.applied() if self.validate and self._average.tensors else nullcontext()
