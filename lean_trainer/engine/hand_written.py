"""The loop that a user writes. Any code may run between two calls of the engine, and none may train wrongly."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lean_trainer._core import _torch
from lean_trainer._core.errors import warn
from lean_trainer._core.memory.storages import aliased
from lean_trainer._core.optimizers import layers, parameters_of
from lean_trainer._core.state.holders import parts_of
from lean_trainer._optim import gradients
from lean_trainer._step.job import Job
from lean_trainer._step.loop import Loop
from lean_trainer._step.train_step import StepResult
from lean_trainer.engine.arguments import refuse_wrappers
from lean_trainer.engine.session import Session
from lean_trainer.engine.weight_copy import WeightAccess

#: The guards of the engines whose blocks are open.
_open: list["LoopGuard"] = []


class HandWrittenLoop(Loop):
    def __init__(self, total: int | None, *, quiet: bool) -> None:
        self.steps, self.quiet, self._total = 0, quiet, total
        self.function: Callable[[Any], Any] | None = None

    def entry_points(self) -> dict[str, Any]:
        return {"loss_fn": self.function, "global hooks": _torch.global_module_hooks()}

    def progress(self) -> tuple[int, int | None]:
        return self.steps + 1, self._total if self._total and self.steps < self._total else None

    def announce(self, plan: str, reason: str) -> None:
        if not self.quiet:
            print(f"New plan at step {self.steps + 1}: {reason}.\n{plan}" if reason else plan, flush=True)


class LoopGuard:
    def __init__(self, job: Job, session: Session, weights: WeightAccess, loop: HandWrittenLoop) -> None:
        self._job, self._session, self._weights, self._loop = job, session, weights, loop
        loop.quiet |= not job.world.leads
        #: Shows the true weights while the user's code has the model, between two calls.
        self._between_calls: ExitStack | None = None
        self._has_stepped = False

    @contextmanager
    def around_block(self) -> Iterator[None]:
        optim = self._job.optim

        # Functions, since a copy of the optimizer would copy a method's object too.
        def read_state(*_: Any) -> None:
            if not self._session.is_stepping:
                list(optim.arriving_state())

        def refuse_part(*_: Any) -> None:
            if (optim.sharded or optim.replaced) and not self._session.is_stepping:
                where = "is divided among the ranks" if optim.sharded else "is that of the optimizer in the plan"
                raise RuntimeError(f"optimizer.state_dict() lacks the state, which {where}. Use engine.state_dict().")

        with ExitStack() as stack:
            self._has_stepped = False
            _open.append(self)
            stack.callback(_open.remove, self)
            stack.callback(register_optimizer_step_pre_hook(self._refuse_step).remove)
            for layer in filter(_torch.takes_hooks, layers(optim.get())):
                refusal = layer.register_state_dict_pre_hook(refuse_part)
                stack.callback(lambda refusal=refusal: optim.sharded or refusal.remove())  # type: ignore[misc]
                stack.callback(layer.register_state_dict_pre_hook(read_state).remove)
                stack.callback(layer.register_load_state_dict_pre_hook(read_state).remove)
            self._between_calls = stack.enter_context(ExitStack())
            stack.callback(setattr, self, "_between_calls", None)
            yield
            self._between_calls.close()
            self._session.synchronize()
            self._session.broadcast_buffers()

    def _refuse_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Sees the step of every optimizer in the process."""
        if any(guard.is_updating() for guard in _open):
            return
        if optimizer in layers(self._job.optim.get()):
            raise RuntimeError(
                "optimizer.step() was called inside an Engine's `with` block. engine.step(loss_fn, batch) makes "
                "the whole update, so remove loss.backward() and optimizer.step() from the loop."
            )
        ours = {p for p in parameters_of(optimizer) if p.requires_grad}.intersection(self._job.weights.parameters())
        if ours and all(parameter.grad is None for parameter in ours):
            raise RuntimeError(
                "A second optimizer.step() would train nothing, since engine.step leaves no gradient on the model. "
                'Give the engine all of its optimizers: Engine(model, {"body": first, "head": second}).'
            )

    def trainable(self) -> list[Tensor]:
        return self._job.optim.trainable()

    def is_updating(self) -> bool:
        return self._session.is_stepping and not self._job.differentiate  # The latter is set inside the loss.

    @contextmanager
    def around_call(self, function: Callable[[Any], Any] | None = None) -> Iterator[None]:
        between, self._between_calls = self._between_calls, None
        try:
            if between:
                between.close()
            if function is not None:
                self._track(function)
            yield
        finally:
            if between:
                self._between_calls = between
                between.enter_context(self._job.state.true_weights.shown())

    def _track(self, function: Callable[[Any], Any]) -> None:
        """A lambda in a loop is a new object in each step, but leads to the same state."""
        old, new = parts_of(self._loop.function), parts_of(function)
        if len(old) != len(new) or not all(map(operator.is_, old, new)):
            reachable = self._job.state.reachable
            self._loop.function, reachable.last = function, None
            refuse_wrappers(value for value, _ in reachable()[-1].found.values())

    def step(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any]) -> StepResult:
        with self.around_call(loss_fn):
            if any(parameter.grad is not None for parameter in self.trainable()):
                raise RuntimeError(
                    "The parameters have gradients from a backward() outside the engine, which its update would leave "
                    "out. Add that loss to loss_fn, or call optimizer.zero_grad() first."
                )
            if not self._has_stepped:
                self._session.prepare(loss_fn, batches)
                in_place = (p for p in self._job.weights.parameters() if p.device == self._job.device)
                self._job.state.written.aliased = set(map(id, aliased(in_place)))
                self._weights.track_changes()  # `state_dict` must know which frozen tensors the run has changed.
            of_others = [p for guard in _open if guard is not self for p in guard.trainable() if p.grad is None]
            result = self._session.step(loss_fn, batches)
            self._session.synchronize()
            gradients.clear(of_others)  # As a generator's loss leaves on its discriminator.
        self._has_stepped = True
        self._loop.steps += 1
        for layer in layers(self._job.optim.get()):
            _torch.mark_stepped(layer)
        if result.skipped and not result.harmless:
            warn(f"Step {self._loop.steps} made no update: {result.skip_reason}.")
        return result
