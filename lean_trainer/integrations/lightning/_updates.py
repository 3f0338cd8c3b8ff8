"""Lightning's automatic optimisation, on the engine.

Lightning calls `training_step`, `zero_grad` and `backward` in a closure, and the optimizer around that. The engine does
all of it in one call. So the closure runs afterwards on what that call has recorded, and where the user's hooks need
the gradients it runs inside that call, just before the update.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.optimizers import parameters_of
from lean_trainer.integrations._hosted import (
    HostedEngine,
    NoGradients,
    no_loss,
    overridden,
    refuse_catching_out_of_memory,
    without_own_checkpointing,
)
from lean_trainer.integrations.lightning._carried import CarriedGradients
from lean_trainer.integrations.lightning._earlier_gradients import EarlierGradients

#: The hooks that Lightning calls between a batch's forward pass and its update.
_BEFORE_UPDATE = (
    "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step",
    "configure_gradient_clipping", "clip_gradients", "optimizer_zero_grad",
)  # fmt: skip
#: Those that it calls between two batches of one update.
_BETWEEN_BATCHES = ("on_train_batch_start", "on_train_batch_end", *_BEFORE_UPDATE[:3], "optimizer_step")
#: Lightning's callbacks that look at no batch's output, and change nothing that the next one uses.
_BYSTANDERS = (
    pl.callbacks.ProgressBar, pl.callbacks.ModelCheckpoint, pl.callbacks.LearningRateMonitor, pl.callbacks.Timer,
)  # fmt: skip


def check_module(module: pl.LightningModule, *, synchronizes_norms: bool) -> None:
    refuse_catching_out_of_memory(module.training_step)
    refusals = {
        "manual optimisation (automatic_optimization = False)": (
            not module.automatic_optimization,
            "Use automatic optimisation, or write the loop on lean_trainer.Engine.",
        ),
        "a module with its own backward()": (is_overridden("backward", module), "Return that loss instead."),
        "training_step(dataloader_iter)": (
            is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True),
            "Take a batch instead.",
        ),
        "sync_batchnorm=True": (synchronizes_norms, "Leave it out."),
    }
    for what, (applies, remedy) in refusals.items():
        if applies:
            raise ValueError(f"BudgetStrategy does not support {what}. {remedy}")


@dataclass(eq=False)
class _Batch:
    data: Any
    index: int
    #: What its `training_step` has returned and logged, once that has run.
    has_run: bool = False
    output: Any = None
    logs: list[tuple[Any, Any]] = field(default_factory=list)


class _NoLoss(Exception):
    """`training_step` has returned None."""


class Updates:
    def __init__(
        self,
        hosted: HostedEngine,
        module: pl.LightningModule,
        precision: Callable[[], AbstractContextManager[Any]],
        *,
        exact: bool,
    ) -> None:
        trainer = module.trainer
        self._hosted, self._module, self._precision, self.optimizer = hosted, module, precision, trainer.optimizers[0]
        self._takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        self._parts = list(module.modules())
        #: The batches whose passes or logs are still to come, and the last.
        self._waiting: dict[int, _Batch] = {}
        self._batch: _Batch
        #: Lightning's closure until it has been called, and its result.
        self._closure: Callable[[], Any] | None = None
        self._result: Any = None
        self._hidden: dict[Tensor, Tensor] = {}
        self._has_gradients = False
        self._marked: Tensor | None = None
        self._earlier = EarlierGradients(self.optimizer)
        #: The weights that a batch has given a gradient, until Lightning comes to its `backward`.
        self._early: set[Tensor] = set()
        scheduled = any(isinstance(each, pl.callbacks.GradientAccumulationScheduler) for each in _callbacks(module))
        # The batches of an update can wait for its last only if nothing in between could tell.
        could_tell = exact or trainer.val_check_interval != 1.0 or self._overrides(_BETWEEN_BATCHES)
        self._begin(one_by_one=(trainer.accumulate_grad_batches > 1 or scheduled) and could_tell)

    def _begin(self, *, one_by_one: bool) -> None:
        trainer = self._module.trainer
        by_value = trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value"
        needs_gradients = one_by_one or by_value or self._overrides(_BEFORE_UPDATE)
        self._hosted.begin_training(
            self.optimizer,
            steps=_steps_left(trainer),
            accumulate=1 if one_by_one else trainer.accumulate_grad_batches,
            clip_norm=trainer.gradient_clip_val or None,
            gradient_hook=self._on_gradients if needs_gradients else None,
        )
        self._hosted.loop.note_reached = self._note_reached
        self._carried = CarriedGradients(self._hosted.engine) if one_by_one else None

    def _overrides(self, hooks: tuple[str, ...]) -> bool:
        """Whether the module or a callback has one of them."""
        owners = [
            (self._module, pl.LightningModule),
            *((callback, pl.Callback) for callback in _callbacks(self._module)),
        ]
        return any(
            hasattr(base, hook) and is_overridden(hook, owner, base)
            for owner, base in owners
            if not (isinstance(owner, _BYSTANDERS) and type(owner).__module__.startswith("lightning."))
            for hook in hooks
        )

    def watching_hooks(self) -> AbstractContextManager[None]:
        return self._earlier.watching_hooks(self._module.trainer, self._finds_earlier_gradients)

    def watching(self, step: str) -> AbstractContextManager[None]:
        return self._earlier.watching(step)

    def _finds_earlier_gradients(self, hook: str) -> bool:
        if hook == "on_before_backward":
            return not self._is_first(self._batch.index)
        return hook == "on_before_zero_grad" or hook not in _BEFORE_UPDATE

    def _is_first(self, index: int) -> bool:
        """Whether that batch begins an update, so that Lightning zeroes the gradients after its `training_step`."""
        return index % self._module.trainer.accumulate_grad_batches == 0

    def _note_reached(self, weights: set[Tensor]) -> None:
        if weights and self._hosted.loop.accumulating:
            self._early = weights
        else:
            self._add_gradients(weights)

    def _add_gradients(self, weights: set[Tensor]) -> None:
        self._earlier.add(weights, accumulating=bool(self._carried) and not self._is_first(self._batch.index))

    def begin_batch(self, data: Any, index: int) -> None:
        if self._is_first(index):
            self._waiting.clear()
            if self._carried:
                self._carried.clear()
        self._batch = self._waiting[index] = _Batch(data, index)

    def optimizer_step(self, closure: Callable[[], Any]) -> Any:
        self._closure = closure
        with self._earlier.watching(""):
            self._step(accumulating=False)
            self._call_closure()
        return self._result

    def training_step(self) -> Any:
        """Makes the logs of the batches that have run, and returns what the last has returned."""
        batch, module = self._batch, self._module
        if not (self._carried or batch.has_run) and self._overrides(("optimizer_step",)):
            self._begin(one_by_one=True)  # The hook calls the closure itself, and may or may not step afterwards.
        if self._carried and not batch.has_run:
            self._step(accumulating=True)
        if not batch.has_run:
            return torch.zeros(())
        for each in self._waiting.values():
            for args, kwargs in each.logs:
                if each is not batch and kwargs.get("on_epoch") and kwargs.get("batch_size") is None:
                    kwargs["batch_size"] = extract_batch_size(each.data)
                module.log(*args, **kwargs)
        self._waiting.clear()
        if self._has_gradients:  # Lightning zeroes them between this and `backward`.
            self._hidden = {p: p.grad for p in parameters_of(self.optimizer) if p.grad is not None}
            for parameter in self._hidden:
                parameter.grad = None
        if batch.output is not None and self._is_first(batch.index):
            self._leave_marker()
        return batch.output

    def _leave_marker(self) -> None:
        """A gradient that shows whether the module's own `optimizer_zero_grad` does what its name says."""
        if self._overrides(("optimizer_zero_grad",)) and not self._skips_backward():
            self._marked = min((p for p in parameters_of(self.optimizer) if p.requires_grad), key=Tensor.numel)
            self._marked.grad = torch.ones_like(self._marked)

    def _check_marker(self) -> None:
        if (marked := self._marked) is not None:
            grad, marked.grad, self._marked = marked.grad, None, None
            if grad is not None and grad.any():
                raise NotImplementedError(
                    "BudgetStrategy does not support an optimizer_zero_grad that keeps gradients. Use "
                    "accumulate_grad_batches."
                )

    def backward(self, loss: Tensor) -> None:
        plugin, module = self._module.trainer.precision_plugin, self._module
        self._check_marker()
        earlier = self._earlier.weights - self._earlier.zeroed
        Precision.pre_backward(plugin, loss, module)
        if len(self._earlier.weights - self._earlier.zeroed) < len(earlier):
            raise NotImplementedError("on_before_backward clears gradients while batches accumulate. Remove that.")
        if self._early:
            self._add_gradients(self._early)
            self._early = set()
        self._reveal_gradients()
        remedy = "Move that code to on_before_optimizer_step, which sees the accumulated gradient."
        with NoGradients("on_after_backward", remedy) if self._hosted.loop.accumulating else nullcontext():
            Precision.post_backward(plugin, loss, module)

    def _reveal_gradients(self) -> None:
        while self._hidden:
            parameter, grad = self._hidden.popitem()
            parameter.grad = grad

    def _step(self, *, accumulating: bool) -> None:
        hosted, batches = self._hosted, [each for each in self._waiting.values() if not each.has_run]
        hosted.loop.accumulating = accumulating
        if self._carried:
            self._carried.reserve()
            self._carried.follow(self._earlier.weights, self._earlier.zeroed)
        for batch in batches:
            batch.has_run = True
        inputs = [{"data": each.data, "index": each.index} for each in batches]
        if inputs and not self._skips_backward():
            with suppress(_NoLoss), without_own_checkpointing(self._parts):
                hosted.step(self._loss if len(inputs) > 1 else self._loss_or_raise, inputs)
                return
        for each in inputs:  # The engine has taken the pass back, and what it does to the module must stay.
            hosted.run(self._forward, each)
        if inputs:
            self._note_reached(set())
        if not accumulating and self._carried and self._carried.any_weight() is not None:
            hosted.step(self._nothing, [()])  # The last batch has no loss, but earlier ones had.

    def _skips_backward(self) -> bool:
        """`StochasticWeightAveraging` asks for an epoch of that, and Lightning has no public name for it."""
        return getattr(self._module.trainer.fit_loop, "_skip_backward", False)

    def _nothing(self, batch: Any) -> Tensor:
        weight = self._carried.any_weight() if self._carried else None
        assert weight is not None
        return 0 * weight.sum()

    def _forward(self, batch: dict[str, Any]) -> Tensor | None:
        module, index, once = self._module, batch["index"], self._hosted.once
        if index not in self._waiting:
            raise NotImplementedError(
                f"{type(self.optimizer).__name__} evaluates the loss again within an update. BudgetStrategy supports "
                "that only without accumulation, clipping by value and hooks between training_step and the update."
            )

        def log(*args: Any, **kwargs: Any) -> None:
            once(self._record_log, index, args, kwargs)

        guard = self._carried.refusing_to_clear() if self._carried else nullcontext()
        zeroing = _dropping_new_gradients(self.optimizer) if self._is_first(index) else nullcontext()
        with zeroing, overridden(module, log=log), self._precision(), self._earlier.watching_training_step(), guard:
            output = module.training_step(batch["data"], *[index] * self._takes_index)
        once(self._record_output, index, output)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if output is not None and not isinstance(loss, Tensor):
            raise TypeError(f"training_step must return the loss, a dict with 'loss', or None, not {output!r}.")
        return None if loss is None else loss / (module.trainer.accumulate_grad_batches * module.trainer.world_size)

    def _loss(self, batch: dict[str, Any]) -> Tensor:
        return no_loss(self._hosted.device) if (loss := self._forward(batch)) is None else loss

    def _loss_or_raise(self, batch: dict[str, Any]) -> Tensor:
        """A step without a backward pass would mislead the planner."""
        if (loss := self._forward(batch)) is None:
            raise _NoLoss
        return loss

    def _record_log(self, index: int, args: Any, kwargs: Any) -> None:
        self._waiting[index].logs.append((args, kwargs))

    def _record_output(self, index: int, output: Any) -> None:
        self._waiting[index].output = output

    def _on_gradients(self) -> None:
        if self._carried and self._hosted.loop.accumulating:
            self._carried.keep()
            return
        if self._carried:
            self._carried.hand_over()
        self._has_gradients = True
        try:
            self._call_closure()
        finally:
            self._has_gradients = False

    def _call_closure(self) -> None:
        """Through the precision plugin, which goes on to `on_before_optimizer_step` and the clipping."""
        closure, self._closure = self._closure, None
        if closure is None:
            return
        if self._hosted.loop.gradient_hook is None:
            self._result = closure()
            return

        def with_gradients() -> Any:
            self._result = closure()
            self._reveal_gradients()

        with overridden(self.optimizer, step=lambda closure: closure()):
            plugin = self._module.trainer.precision_plugin
            Precision.optimizer_step(plugin, self.optimizer, self._module, with_gradients)


@contextmanager
def _dropping_new_gradients(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Lightning's `zero_grad` comes after an update's first `training_step`, which may call `backward` itself."""
    with _torch.without_function_modes():
        bare = [parameter for parameter in parameters_of(optimizer) if parameter.grad is None]
    yield
    with _torch.without_function_modes():
        for parameter in bare:
            parameter.grad = None


def _callbacks(module: pl.LightningModule) -> list[pl.Callback]:
    return module.trainer.callbacks  # type: ignore[attr-defined]


def _steps_left(trainer: pl.Trainer) -> int | None:
    total = trainer.estimated_stepping_batches
    return int(total) - trainer.global_step if trainer.global_step < total < float("inf") else None
