"""`BudgetStrategy`: Lightning's loops, with the engine's placement, passes and update."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.compile import to_uncompiled
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lean_trainer._core import trees
from lean_trainer._core.state.holders import origin_of
from lean_trainer._core.tensors import HOST
from lean_trainer.engine import MemoryReport, Plan, Strategy
from lean_trainer.integrations._hosted import HostedEngine, Settings, overridden
from lean_trainer.integrations.lightning._ranks import OneOrMoreDevices
from lean_trainer.integrations.lightning._updates import Updates, check_module


class BudgetStrategy(OneOrMoreDevices):
    """Trains, validates, tests and predicts inside the budget. The arguments are `Engine`'s."""

    strategy_name = "budget"

    def __init__(
        self,
        budget: str | int | None = None,
        *,
        fidelity: str = "auto",
        strategies: Iterable[str | Strategy] = (),
        exclude: Iterable[str] = (),
        quiet: bool = False,
    ) -> None:
        super().__init__()
        self._settings = Settings.parse(budget, fidelity, strategies, exclude, quiet=quiet)
        self._hosted_engine: HostedEngine | None = None
        self._updates: Updates | None = None
        self._attributes: dict[str, Any] = {}
        self._watching = ExitStack()

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _hosted(self) -> HostedEngine:
        module = self._module
        if self._hosted_engine is None or self._hosted_engine.model is not module:
            self._hosted_engine = HostedEngine(
                self._settings, module, self.root_device, self._attributes, lambda: (module.trainer, self)
            )
        return self._hosted_engine

    @property
    def plan(self) -> Plan | None:
        """The last plan that ran. There is none before the first step."""
        return self._hosted_engine.engine.plan if self._hosted_engine else None

    @property
    def memory(self) -> MemoryReport:
        """The measured peak, and where the last plan's bytes are."""
        return self._hosted.engine.memory

    def setup(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            check_module(self._module, synchronizes_norms=self.is_distributed and self._layer_sync is not None)
        with suppress(ValueError):  # It is not compiled. The plan compiles where that pays.
            to_uncompiled(self._module)
        # A step may keep state in the user's own callbacks, and trials must leave no trace there.
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._attributes["callbacks"] = [each for each in callbacks if origin_of(type(each).__module__) == "user"]
        self._updates = None
        super().setup(trainer)

    def model_to_device(self) -> None:
        """In any case the module's `device` becomes the one that it runs on."""
        with nullcontext() if self._hosted.has_room_for_model() else _WeightsStay():
            self._module.to(self.root_device)

    def on_exception(self, exception: BaseException) -> None:
        self._watching.close()
        if self._hosted_engine:
            self._hosted_engine.close(exception)

    def teardown(self) -> None:
        self._watching.close()
        if self._hosted_engine:
            self._hosted_engine.close()
        super().teardown()

    def _in_precision(self, context: Callable[[], Any]) -> Any:
        """fp16 needs a loss scale, so the plan chooses the 16 bits and scales as it must."""
        return nullcontext() if getattr(self.precision_plugin, "scaler", None) else context()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._updates is None or self._updates.optimizer is not self.optimizers[0]:
            context = functools.partial(self._in_precision, self.precision_plugin.train_step_context)
            self._updates = Updates(self._hosted, self._module, context, exact=self._settings.fidelity == "exact")
            self._watching.close()
            self._watching.enter_context(self._updates.watching_hooks())
        self._updates.begin_batch(batch, batch_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._updates is not None
        return self._updates.training_step()

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._updates is not None
        self._updates.backward(closure_loss)
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self._updates is not None
        return self._updates.optimizer_step(closure)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._module.validation_step, self.precision_plugin.val_step_context, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._module.test_step, self.precision_plugin.test_step_context, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._module.predict_step, self.precision_plugin.predict_step_context, *args, **kwargs)

    def on_validation_start(self) -> None:
        self._hosted.open()
        self._hosted.engine.session.broadcast_buffers()

    on_test_start = on_predict_start = on_validation_start

    def _run(self, step: Callable[..., Any], context: Callable[[], Any], batch: Any, *args: Any) -> Any:
        def forward(batch: Any) -> Any:
            watch = self._updates.watching("validation_step") if self._updates else nullcontext()
            with self._in_precision(context), watch:
                return step(batch, *args)

        # Lightning collects predictions on the host, and the other outputs go to the user's hooks.
        batch = trees.move(batch, HOST) if self._module.trainer.predicting else batch
        with overridden(self._module, log=functools.partial(self._hosted.once, self._module.log)):
            return self._hosted.run(forward, batch)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with torch.inference_mode(False), self._hosted.plain_model():
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._hosted.optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._hosted.load_optimizer_state(optimizer, state)
        self._updates = None  # A tuner loads in mid-run, and training then begins anew.
        self.model_to_device()


class _WeightsStay(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.to and isinstance(args[0], nn.Parameter) else func(*args, **(kwargs or {}))
