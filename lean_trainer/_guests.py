"""Modules beside the model that a step uses: a teacher kept as an attribute, or a metric."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._errors import BudgetError, Uninvited
from lean_trainer._guards import known_row_wise
from lean_trainer._inventory import is_metric
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.weights import HOST, Weights


class Guests:
    """They are put on the device, counted, and restored after a trial. No strategy touches them."""

    def __init__(self, roots: list[nn.Module], weights: Weights, device: torch.device) -> None:
        #: The attributes of the trainer, and the objects in its `metrics=`.
        self.attributes: dict[str, Any] = {}
        self.invited: list[Any] = []
        #: The roots, and the guests that have been admitted.
        self.everyone = list(roots)
        self._roots, self._weights, self._device = roots, weights, device
        self._homes: dict[nn.Module, torch.device] = {}
        self._passed_over: set[nn.Module] = set()

    def tensors(self) -> list[Tensor]:
        guests = self.everyone[len(self._roots) :]
        return [tensor for guest in guests for tensor in (*guest.parameters(), *guest.buffers())]

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """For one `fit` or `evaluate`. Each guest then goes back to where it was."""
        try:
            inside = set(self._weights.modules())
            for metric in dict.fromkeys(filter(is_metric, (*self._candidates(), *inside))):
                self._homes[metric] = getattr(metric, "device", HOST)
                self.everyone += [metric] * (metric not in inside)
                metric.to(self._device)
            yield
        finally:
            for guest, home in self._homes.items():
                guest.to(home)
            self._homes, self._passed_over = {}, set()
            del self.everyone[len(self._roots) :]

    def admit(self, guest: nn.Module, budget: int) -> None:
        tensors = [*guest.parameters(), *guest.buffers()]
        self.everyone.append(guest)
        if all(tensor.is_cpu for tensor in tensors):
            self._homes[guest] = HOST
            try:
                guest.to(self._device)
            except torch.OutOfMemoryError:
                size = sum(tensor.nbytes for tensor in tensors)
                raise BudgetError(
                    f"The loss calls a {type(guest).__name__} of {format_bytes(size)} that is not part of the model, "
                    "and there is no room for it. Pass both as one nn.ModuleDict, so that the plan covers it too.",
                    budget + size,
                ) from None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises `Uninvited` when a forward pass calls a module that is neither the model's nor a guest."""
        with ExitStack() as hooks:
            for stranger in self._candidates():
                if stranger not in self._passed_over and not any(stranger is known for known in self.everyone):
                    for module in self._own_modules(stranger):
                        notice = functools.partial(self._notice, stranger)
                        hooks.callback(module.register_forward_pre_hook(notice, with_kwargs=True).remove)
            yield

    @contextmanager
    def metrics_aside(self) -> Iterator[None]:
        """A metric pools the rows, which says nothing about the loss."""
        metrics: list[Any] = [guest for guest in self._homes if is_metric(guest)]
        before = [(vars(metric), name, vars(metric).get(name)) for metric in metrics for name in ("update", "forward")]
        for metric in metrics:
            for name in ("update", "forward"):
                vars(metric)[name] = functools.partial(_row_wise, getattr(metric, name))
        try:
            yield
        finally:
            for attributes, name, own in before:
                attributes[name] = own
                if own is None:
                    del attributes[name]

    def _candidates(self) -> Iterator[nn.Module]:
        for value in (*self.attributes.values(), *self.invited):
            few = isinstance(value, list | tuple | dict) and len(value) <= 16
            items = (value.values() if isinstance(value, Mapping) else value) if few else [value]
            yield from (item for item in items if isinstance(item, nn.Module))

    def _own_modules(self, stranger: nn.Module) -> list[nn.Module]:
        tensors = {*stranger.parameters(), *stranger.buffers()}
        known = {*self._weights.parameters(), *(b for module in self._weights.modules() for b in module.buffers(False))}
        modules = [m for m in stranger.modules() if not isinstance(m, torch.jit.ScriptModule)]
        if not (tensors and modules) or tensors & known:
            self._passed_over.add(stranger)
            return []
        return modules

    def _notice(self, stranger: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        # One that is given its input somewhere else is there on purpose.
        if all(tensor.device == self._device for tensor in tensors_in((args, kwargs))):
            raise Uninvited(stranger)
        self._passed_over.add(stranger)


def _row_wise(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with known_row_wise.set():
        return function(*args, **kwargs)
