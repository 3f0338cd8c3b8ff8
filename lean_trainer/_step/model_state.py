"""The model, the modules beside it, and everything else that a step can change."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core.errors import BudgetError, UntrackedModule
from lean_trainer._core.guards import known_row_wise
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.state.reachable import StateTracker, Writes, is_metric
from lean_trainer._core.tensors import HOST
from lean_trainer._optim import values
from lean_trainer._optim.shards import WEIGHTS, Shards
from lean_trainer._optim.true_weights import TrueWeights
from lean_trainer._optim.weights import Weights
from lean_trainer._step.loop import Loop
from lean_trainer._step.runtime import Runtime

#: A longer list among the trainer's attributes is data, and holds no module.
_MOST_LISTED_MODULES = 16


class ModelState:
    """`upcast_bytes` gives the room for the fp32 weights that the user's code sees between steps."""

    def __init__(self, model: nn.Module, loop: Loop, runtime: Runtime, upcast_bytes: Callable[[], int]) -> None:
        self.model, device = model, runtime.device
        self.written = Writes(skipped={id(each): each for each in loop.unreachable()})
        self.roots = [model] if loop.loss_module is None else [model, loop.loss_module]
        self.weights = Weights(self.roots, Shards(runtime.world, device, self.written.sharded))
        self.weights.shards.tables[WEIGHTS] = functools.partial(values.read, self.weights)
        self.true_weights = TrueWeights(self.weights, upcast_bytes)
        self.auxiliary = AuxiliaryModules(self.roots, self.weights, device, loop)
        modules = StateTracker(lambda: dict(zip(("model", "loss"), self.roots, strict=False)), self.written)
        self.reachable = StateTracker(loop.entry_points, self.written, modules)

    def models(self) -> list[nn.Module]:
        """The model, and the frozen ones beside it."""
        return [self.model]

    def named_modules(self) -> dict[str, nn.Module]:
        return dict(self.model.named_modules())

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        roots = [*self.roots, *self.auxiliary.candidates().values()]
        modes = {module: module.training for root in roots for module in root.modules()}
        try:
            with self.true_weights.shown():  # An adapter may fold itself into its weight.
                for root in roots:
                    root.eval()
            yield
        finally:
            with self.true_weights.shown():
                for module, training in modes.items():  # Through `train`, where some layers undo what `eval` did.
                    if module.training != training:
                        module.train(training)
                        module.training = training


class AuxiliaryModules:
    """Modules beside the model that a step uses: a teacher or a critic kept as an attribute, or a metric.

    They are put on the device, counted, and restored after a trial. No strategy touches them.
    """

    def __init__(self, roots: list[nn.Module], weights: Weights, device: torch.device, loop: Loop) -> None:
        self._roots, self._weights, self._device, self._loop = roots, weights, device, loop
        #: Those that count toward the budget, those of them that came from the host, and those that need no watching.
        self._admitted: list[nn.Module] = []
        self._moved: list[nn.Module] = []
        self._ignored: list[nn.Module] = []
        #: Each metric with the device that it came from, or None if it is part of the model.
        self._metrics: list[tuple[nn.Module, torch.device | None]] = []

    def candidates(self) -> dict[str, nn.Module]:
        """Every module that the trainer holds beside the roots, whether the loss calls it or not."""
        found: dict[str, nn.Module] = {}
        for name, value in (*self._loop.attributes.items(), ("metrics", list(self._loop.metrics.values()))):
            if isinstance(value, nn.Module):
                found[name] = value
            elif isinstance(value, list | tuple | dict) and len(value) <= _MOST_LISTED_MODULES:
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                found |= {f"{name}.{key}": item for key, item in items if isinstance(item, nn.Module)}
        return {name: module for name, module in found.items() if not _is_among(module, self._roots)}

    def tensors(self) -> list[Tensor]:
        return [tensor for module in self._admitted for tensor in self._unmanaged(module)]

    @contextmanager
    def moved_to_device(self) -> Iterator[None]:
        """For one `fit` or `evaluate`. Each module then goes back to where it was, or where its weights are now."""
        inside = {id(module): module for module in self._weights.modules() if is_metric(module)}
        held = {id(m): m for candidate in self.candidates().values() for m in candidate.modules() if is_metric(m)}
        outside = [metric for key, metric in held.items() if key not in inside]
        self._metrics = [(m, getattr(m, "device", HOST)) for m in outside] + [(m, None) for m in inside.values()]
        self._admitted += outside
        try:
            yield
        finally:
            for module in self._moved:
                unmanaged = set(self._unmanaged(module))
                device = next((p.device for p in module.parameters() if p not in unmanaged), HOST)
                for tensor in unmanaged:
                    tensor.data, tensor.grad = tensor.data.to(device), None
            for metric, origin in self._metrics:
                metric.to(origin or self._weights.parameters()[0].device)
            self._admitted, self._moved, self._ignored, self._metrics = [], [], [], []

    def admit(self, module: nn.Module, budget: int) -> None:
        tensors = self._unmanaged(module)
        self._admitted.append(module)
        if all(tensor.is_cpu for tensor in tensors):
            self._moved.append(module)
            try:
                for tensor in tensors:
                    tensor.data = tensor.data.to(self._device)
            except torch.OutOfMemoryError:
                size = sum(tensor.nbytes for tensor in tensors)
                raise BudgetError(
                    f"The loss calls a {type(module).__name__} of {format_bytes(size)} that is not part of the model, "
                    "and there is no room for it. Pass both as one nn.ModuleDict, so that the plan covers it too.",
                    budget + size,
                ) from None

    def watch(self, stack: ExitStack) -> None:
        """Until the stack closes, a call of a module that has not been admitted raises `UntrackedModule`."""
        for candidate in self.candidates().values():
            if _is_among(candidate, self._ignored + self._admitted):
                continue
            if not self._unmanaged(candidate):
                self._ignored.append(candidate)
                continue
            shared, hook = set(self._weights.modules()), functools.partial(self._on_call, candidate)
            for module in candidate.modules():
                if module not in shared and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for metric, _ in self._metrics:
            stack.enter_context(_following_its_input(metric, "update"))
            stack.enter_context(_following_its_input(metric, "forward"))

    def _unmanaged(self, module: nn.Module) -> list[Tensor]:
        """`Weights` sees to those that the model shares, and to those in the optimizer."""
        known = {*self._weights.parameters(), *(b for own in self._weights.modules() for b in own.buffers(False))}
        return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor not in known]

    def _on_call(self, candidate: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        if any(tensor.is_meta for tensor in self._unmanaged(candidate)):
            raise ValueError(
                f"The loss calls a {type(candidate).__name__} on the meta device that is not part of the model. Load "
                "it on every rank, or pass both as one nn.ModuleDict."
            )
        if all(tensor.device == self._device for tensor in tensors_in((args, kwargs))):
            raise UntrackedModule(candidate)
        self._ignored.append(candidate)  # One that is given its input on another device is there on purpose.


def _is_among(module: nn.Module, others: list[nn.Module]) -> bool:
    """A metric's `==` builds another metric, and its hash changes with its state."""
    return any(module is other for other in others)


@contextmanager
def _following_its_input(metric: nn.Module, method: str) -> Iterator[None]:
    own = vars(metric).get(method)
    vars(metric)[method] = functools.partial(_call_metric, metric, getattr(metric, method))
    try:
        yield
    finally:
        vars(metric)[method] = own
        if own is None:
            del vars(metric)[method]


def _call_metric(metric: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A metric moves to the device of its input. That it reduces over the rows says nothing about the loss."""
    device = next((tensor.device for tensor in tensors_in((args, kwargs))), None)
    with known_row_wise.set():
        if device is not None and getattr(metric, "device", device) != device:
            metric.to(device)
        return method(*args, **kwargs)
