"""Modules beside the model that a step uses: a teacher or a critic kept as an attribute, or a metric."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._errors import BudgetError, Uninvited
from lean_trainer._guards import known_row_wise
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.weights import HOST, Weights
from lean_trainer._reach.inventory import is_metric

#: A longer list among the trainer's attributes is data.
_FEW = 16


class Guests:
    """They are put on the device, counted, and restored after a trial. No strategy touches them."""

    def __init__(self, roots: list[nn.Module], weights: Weights, device: torch.device) -> None:
        #: The attributes of the trainer, and the objects in its `metrics=`.
        self.attributes: dict[str, Any] = {}
        self.invited: list[Any] = []
        #: The roots, and the guests that have been admitted.
        self.everyone = list(roots)
        self._roots, self._weights, self._device = roots, weights, device
        self._moved: list[nn.Module] = []
        self._metrics: list[tuple[nn.Module, torch.device | None]] = []
        self._passed_over: list[nn.Module] = []

    def candidates(self) -> dict[str, nn.Module]:
        """Every module that the trainer holds beside the roots, whether the loss calls it or not."""
        found: dict[str, nn.Module] = {}
        for name, value in (*self.attributes.items(), ("metrics", self.invited)):
            if isinstance(value, nn.Module):
                found[name] = value
            elif isinstance(value, list | tuple | dict) and len(value) <= _FEW:
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                found |= {f"{name}.{key}": item for key, item in items if isinstance(item, nn.Module)}
        return {name: module for name, module in found.items() if not _is_among(module, self._roots)}

    def tensors(self) -> list[Tensor]:
        return [tensor for guest in self.everyone[len(self._roots) :] for tensor in self._unmanaged(guest)]

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """For one `fit` or `evaluate`. Each guest then goes back to where it was, or where its weights are now."""
        inside = {id(module): module for module in self._weights.modules() if is_metric(module)}
        held = {id(m): m for guest in self.candidates().values() for m in guest.modules() if is_metric(m)}
        outside = [metric for key, metric in held.items() if key not in inside]
        self._metrics = [(m, getattr(m, "device", HOST)) for m in outside] + [(m, None) for m in inside.values()]
        self.everyone += outside
        try:
            yield
        finally:
            for guest in self._moved:
                unmanaged = self._unmanaged(guest)
                home = next((p.device for p in guest.parameters() if p not in set(unmanaged)), HOST)
                for tensor in unmanaged:
                    tensor.data, tensor.grad = tensor.data.to(home), None
            for metric, place in self._metrics:
                metric.to(place or self._weights.parameters()[0].device)
            self._moved, self._metrics, self._passed_over = [], [], []
            del self.everyone[len(self._roots) :]

    def admit(self, guest: nn.Module, budget: int) -> None:
        tensors = self._unmanaged(guest)
        self.everyone.append(guest)
        if all(tensor.is_cpu for tensor in tensors):
            self._moved.append(guest)
            try:
                for tensor in tensors:
                    tensor.data = tensor.data.to(self._device)
            except torch.OutOfMemoryError:
                size = sum(tensor.nbytes for tensor in tensors)
                raise BudgetError(
                    f"The loss calls a {type(guest).__name__} of {format_bytes(size)} that is not part of the model, "
                    "and there is no room for it. Pass both as one nn.ModuleDict, so that the plan covers it too.",
                    budget + size,
                ) from None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass. Raises `Uninvited` when it calls a module that is neither the model's nor a guest."""
        with ExitStack() as stack:
            for stranger in self.candidates().values():
                if not _is_among(stranger, [*self._passed_over, *self.everyone]):
                    for module in self._own_modules(stranger):
                        notice = functools.partial(self._notice, stranger)
                        stack.callback(module.register_forward_pre_hook(notice, with_kwargs=True).remove)
            for metric, _ in self._metrics:
                for name in ("update", "forward"):
                    stack.enter_context(_attended(metric, name))
            yield

    def _unmanaged(self, guest: nn.Module) -> list[Tensor]:
        """`Weights` sees to those that the model shares, and to those in the optimizer."""
        known = {*self._weights.parameters(), *(b for module in self._weights.modules() for b in module.buffers(False))}
        return [tensor for tensor in (*guest.parameters(), *guest.buffers()) if tensor not in known]

    def _own_modules(self, stranger: nn.Module) -> list[nn.Module]:
        if not self._unmanaged(stranger):
            self._passed_over.append(stranger)
            return []
        shared = set(self._weights.modules())
        return [m for m in stranger.modules() if m not in shared and not isinstance(m, torch.jit.ScriptModule)]

    def _notice(self, stranger: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        # One that is given its input somewhere else is there on purpose.
        if all(tensor.device == self._device for tensor in tensors_in((args, kwargs))):
            raise Uninvited(stranger)
        self._passed_over.append(stranger)


def _is_among(module: nn.Module, others: list[nn.Module]) -> bool:
    """A metric's `==` builds another metric, and its hash changes with its state."""
    return any(module is other for other in others)


@contextmanager
def _attended(metric: nn.Module, name: str) -> Iterator[None]:
    own = vars(metric).get(name)
    vars(metric)[name] = functools.partial(_measure, metric, getattr(metric, name))
    try:
        yield
    finally:
        vars(metric)[name] = own
        if own is None:
            del vars(metric)[name]


def _measure(metric: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A metric goes where its input is. That it pools the rows says nothing about the loss."""
    place = next((tensor.device for tensor in tensors_in((args, kwargs))), None)
    with known_row_wise.set():
        if place is not None and getattr(metric, "device", place) != place:
            metric.to(place)
        return method(*args, **kwargs)
