"""Modules beside the model that a step uses: a teacher, a reference model, a critic or a metric."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import BudgetError, UntrackedModule
from lean_trainer._core.guards import known_row_wise
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.memory.storages import aliased, tensors_in
from lean_trainer._core.state.reachable import StateTracker, is_metric
from lean_trainer._core.tensors import HOST
from lean_trainer._optim.true_weights import TrueWeights
from lean_trainer._optim.weights import Weights
from lean_trainer._step.loop import Loop
from lean_trainer._step.runtime import Runtime

#: A longer list among the trainer's attributes is data, and holds no module.
_MOST_LISTED_MODULES = 16
#: The model of every engine in this process. No other engine may cast or move it.
_trained: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
#: By its id, who has each frozen module in its weights. One that two engines call stays as it is.
_keepers: "weakref.WeakValueDictionary[int, AuxiliaryModules]" = weakref.WeakValueDictionary()
_shared: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class AuxiliaryModules:
    """Once the loss calls one, it counts toward the budget, and is on the device or in the plan's care.

    A frozen one joins the `Weights`, so that strategies cast and offload it as they do the model.
    """

    def __init__(
        self,
        roots: list[nn.Module],
        weights: Weights,
        true_weights: TrueWeights,
        reachable: StateTracker,
        runtime: Runtime,
        loop: Loop,
    ) -> None:
        self._roots, self._weights, self._reachable, self._loop = roots, weights, reachable, loop
        self._device, self._is_alone = runtime.device, runtime.world.size == 1
        self._true_weights = true_weights
        _trained[id(roots[0])] = roots[0]
        #: Those that count toward the budget, by a name that is the same in another process.
        self.admitted: dict[str, nn.Module] = {}
        #: Those of them that came from the host, and those that need no watching.
        self._moved: list[nn.Module] = []
        self._ignored: list[nn.Module] = []
        #: Each metric with the device that it came from, or None if it is part of the model.
        self._metrics: list[tuple[nn.Module, torch.device | None]] = []
        self._found: tuple[object, dict[str, nn.Module]] = None, {}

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

    def _elsewhere(self) -> dict[str, nn.Module]:
        """The outermost modules that the loss reaches in any other way, such as through a global or a closure."""
        if (walk := self._reachable.last) is None:
            return {}
        if self._found[0] is not walk.structure:
            known = [*self._roots, *self.candidates().values(), *_trained.values()]
            inner = {id(m) for root in known for m in root.modules()} | {
                id(c) for m in walk.modules for c in m.children()
            }
            outermost = (module for module in walk.modules if id(module) not in inner and not is_metric(module))
            self._found = walk.structure, {str(walk.found[id(module)][1]): module for module in outermost}
        return self._found[1]

    def tensors(self) -> list[Tensor]:
        modules = (*self.admitted.values(), *(metric for metric, origin in self._metrics if origin))
        return [tensor for module in modules for tensor in self._unmanaged(module)]

    @contextmanager
    def moved_to_device(self) -> Iterator[None]:
        """For one `fit` or `evaluate`. Each module then goes back to where it was, or where its weights are now."""
        inside = {id(module): module for module in self._weights.modules() if is_metric(module)}
        held = {id(m): m for candidate in self.candidates().values() for m in candidate.modules() if is_metric(m)}
        outside = [metric for key, metric in held.items() if key not in inside]
        self._metrics = [(m, getattr(m, "device", HOST)) for m in outside] + [(m, None) for m in inside.values()]
        self._ignored = list(outside)
        try:
            yield
        finally:
            self.release()
            for module in self._moved:
                unmanaged = set(self._unmanaged(module))
                device = next((p.device for p in module.parameters() if p not in unmanaged), HOST)
                for tensor in unmanaged:
                    tensor.data, tensor.grad = tensor.data.to(device), None
            for metric, origin in self._metrics:
                metric.to(origin or self._weights.parameters()[0].device)
            self.admitted, self._moved, self._ignored, self._metrics, self._found = {}, [], [], [], (None, {})

    def release(self) -> None:
        """Gives the frozen ones back as they came. Each joins again when the loss next calls it."""
        self.admitted = {n: m for n, m in self.admitted.items() if not _is_among(m, self._weights.companions)}
        for module in self._weights.companions:
            _keepers.pop(id(module), None)
        with self._true_weights.hidden() if self._weights.companions else nullcontext():
            self._weights.release_companions()

    def admit(self, call: UntrackedModule, budget: int) -> None:
        module = call.module
        present = [*self.candidates().values(), *self._elsewhere().values()]
        # One has been replaced, or has begun to need gradients.
        if any(each is module or not _is_among(each, present) for each in self._weights.companions):
            self.release()
        if keeper := _keepers.get(id(module)):
            keeper.release()
            _shared[id(module)] = module
        tensors = self._unmanaged(module)
        self.admitted[call.name] = module
        if call.frozen and self._is_alone and id(module) not in _shared:
            _keepers[id(module)] = self
            self._reachable.written.aliased |= set(map(id, aliased(t for t in tensors if t.device == self._device)))
            self._weights.add_companion(module)
        elif all(tensor.is_cpu for tensor in tensors):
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
        held, settled = self.candidates(), [*self._ignored, *self.admitted.values()]
        for name, candidate in (held | self._elsewhere()).items():
            if _is_among(candidate, settled):
                if _is_among(candidate, self._weights.companions) and self._weights.unfrozen_companions:
                    self._hook(stack, candidate, functools.partial(self._on_later_call, name, candidate))
            elif self._unmanaged(candidate):
                self._hook(stack, candidate, functools.partial(self._on_first_call, name, candidate, name in held))
            else:
                self._ignored.append(candidate)
        for metric, _ in self._metrics:
            stack.enter_context(_following_its_input(metric, "update"))
            stack.enter_context(_following_its_input(metric, "forward"))

    def _hook(self, stack: ExitStack, candidate: nn.Module, hook: Callable[..., None]) -> None:
        shared = {module for root in self._roots for module in root.modules()}
        for module in candidate.modules():
            if module not in shared and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _unmanaged(self, module: nn.Module) -> list[Tensor]:
        """`Weights` sees to those that the model shares, and to those in the optimizer."""
        known = {*self._weights.parameters(), *(b for own in self._weights.modules() for b in own.buffers(False))}
        return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor not in known]

    def _on_first_call(self, name: str, candidate: nn.Module, is_held: bool, _: Any, args: Any, kwargs: Any) -> None:
        if _is_among(candidate, self._ignored):
            return
        on_meta, frozen = any(tensor.is_meta for tensor in self._unmanaged(candidate)), self._is_frozen(candidate)
        if on_meta and is_held:
            raise ValueError(
                f"The loss calls a {type(candidate).__name__} on the meta device that is not part of the model. Load "
                "it on every rank, or pass both as one nn.ModuleDict."
            )
        # One that is given its input on another device is there on purpose.
        on_device = all(tensor.device == self._device for tensor in tensors_in((args, kwargs)))
        if on_device and not on_meta and (is_held or frozen):
            raise UntrackedModule(candidate, name, frozen=frozen)
        self._ignored.append(candidate)

    def _on_later_call(self, name: str, candidate: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and not self._weights.unfrozen_companions.isdisjoint(module.parameters(False)):
            raise UntrackedModule(candidate, name, frozen=False)

    def _is_frozen(self, candidate: nn.Module) -> bool:
        """Whether nothing trains it, as far as this call shows, and its code can run on other weights than its own."""
        own = [tensor for tensor in self._unmanaged(candidate) if isinstance(tensor, nn.Parameter)]
        modules = list(candidate.modules())
        if any(isinstance(m, torch.jit.ScriptModule) or is_metric(m) or _torch.uncompiled(m) is not m for m in modules):
            return False
        if any(id(module) in _trained and module is not self._roots[0] for module in modules):
            return False
        if not own or any(map(nn.parameter.is_lazy, own)):
            return False
        only_reads = not (candidate.training or torch.is_grad_enabled())
        # The search for optimizers walks the whole heap, so it comes last.
        return (only_reads or not any(p.requires_grad for p in own)) and _in_any_optimizer().isdisjoint(own)


def _in_any_optimizer() -> set[Tensor]:
    """The user's code may step them between our steps, where it needs them as they are."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    return {p for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()) for p in group["params"]}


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
