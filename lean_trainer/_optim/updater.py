"""What every way of updating shares: gradients are taken a bucket at a time, and state travels with them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._memory.host import pinned
from lean_trainer._memory.link import link_of
from lean_trainer._optim.groups import step_with
from lean_trainer._optim.layout import Layout, Part
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.streaming import Cargo, Conveyor
from lean_trainer._optim.weights import Weights

_MASTER, _WEIGHT = object(), object()
#: What the gradients are multiplied by. A tensor is a gate: if it is NaN, the device skips the update.
Factor = float | Tensor


class Updater(ABC):
    #: Whether `step` takes a gate, so that the host need not know the gradient's norm first.
    gated = False
    #: False while a gate can only be 1 or NaN.
    rescales = True

    def __init__(
        self, optimizer: Optimizer, layout: Layout, weights: Weights, device: torch.device, *, in_backward: bool
    ) -> None:
        self.layout = layout
        #: True from the step's first change to a weight or to the state. It cannot be retried after that.
        self.committed = False
        #: The gradients that have been taken from their parameters. Those of absent weights may be on the host.
        self.grads: dict[Tensor, Tensor] = {}
        #: Gates of single parameters, which take the place of their bucket's.
        self.gates: dict[Tensor, Tensor] = {}
        self._optimizer = optimizer
        self._state = optimizer.state
        self._weights = weights
        self._device = device
        self._streamed = dict.fromkeys(index for index, size in enumerate(layout.staged_bytes) if size)
        self._conveyor: Conveyor | None = None
        self._homes: list[Any] = []
        self._lag_bytes = layout.lag_bytes * in_backward
        self._reserve()

    @property
    def reloaded(self) -> bool:
        """Whether `load_state_dict` has since brought state that is in no plan's place or format."""
        return self._optimizer.state is not self._state

    def _reserve(self) -> None:
        layout, masters = self.layout, self._weights.masters
        if self._streamed:
            for parameter in layout.offloaded & layout.narrow:
                masters[parameter] = pinned(masters[parameter])
            self._link = link_of(self._device, "state")
            slots = [
                torch.empty(layout.slot_bytes, dtype=torch.uint8, device=self._device) for _ in range(layout.slots)
            ]
            self._conveyor = Conveyor(self._link, slots, list(self._streamed), self._cargo)

    def begin(self, turn: int) -> None:
        """`turn` counts the updates so far. It dithers what is rounded."""
        self.committed, self._turn = False, turn
        if self._conveyor:
            states = (self._optimizer.state.get(parameter, {}) for parameter in self.layout.offloaded)
            homes = [value for state in states for value in state.values()]
            same = len(homes) == len(self._homes) and all(map(operator.is_, homes, self._homes))
            self._homes = homes
            self._conveyor.begin(same_tensors=same)

    def conclude(self, *, skipped: bool, applied: Collection[Tensor] = ()) -> None:
        """Says whether the gate of this step's update turned out to be shut, and which parameters passed before."""
        self.committed &= not skipped or bool(applied)

    def end(self) -> None:
        self.grads.clear()
        self.gates.clear()
        if self._conveyor and self.layout.away:  # The next fetch must find each weight up to date.
            self._link.main.wait_stream(self._link.outbound)

    def settle(self) -> None:
        """Waits until what lives on the host is up to date, for a hook that may read it."""
        if self._conveyor:
            self._link.outbound.wait_stream(self._link.main)
            self._link.mark(self._link.outbound).synchronize()

    def close(self) -> None:
        self.end()
        if self._conveyor:
            torch.get_device_module(self._device).synchronize(self._device)
            self._conveyor = None

    def step_with_closure(self, closure: Callable[[], Any]) -> None:
        self.committed = True
        step_with(self._optimizer, closure)

    def step(self, index: int, factor: Factor) -> None:
        """Updates one bucket from its gradients times `factor`, and frees them."""
        parts = [part for part in self.layout.buckets[index] if self._take_gradient(part.parameter)]
        if self._conveyor and index in self._streamed:
            self._update_streamed(self._conveyor, index, parts, factor)
        else:
            self._update(index, parts, {}, factor)
        for part in parts:
            if part.last:
                del self.grads[part.parameter]

    def _update_streamed(self, conveyor: Conveyor, index: int, parts: list[Part], factor: Factor) -> None:
        main = self._link.main
        self._update(index, parts, conveyor.acquire(index, main), factor)
        conveyor.release(index, self._link.mark(main))

    @abstractmethod
    def _update(self, index: int, parts: list[Part], staged: Cargo, factor: Factor) -> None:
        """`staged` holds the card's copies of what lives on the host."""

    def _take_gradient(self, parameter: Tensor) -> bool:
        if parameter.grad is not None:
            grad, parameter.grad = parameter.grad, None
            dense = grad.is_sparse and parameter not in self.layout.facts.sparse
            self.grads[parameter] = grad.to_dense() if dense else grad
        return parameter in self.grads

    def _cargo(self, index: int) -> Cargo:
        cargo: Cargo = {}
        for part in self.layout.buckets[index]:
            parameter = part.parameter
            if parameter in self.layout.offloaded:
                for key, value in self._optimizer.state.get(parameter, {}).items():
                    if is_movable(value, parameter):
                        cargo[part, key] = part.of(value)
                if parameter in self.layout.narrow:
                    cargo[part, _MASTER] = part.of(self._weights.masters[parameter])
                if parameter in self.layout.away:
                    cargo[part, _WEIGHT] = part.of(self._weights.away[parameter])
        return cargo

    def _tensors(self, part: Part, staged: Cargo) -> tuple[Tensor, Tensor | None, Tensor]:
        """The part's weight, master bits and gradient, on the device."""
        parameter, master = part.parameter, None
        weight = staged[part, _WEIGHT] if parameter in self.layout.away else part.of(parameter.data)
        if parameter in self.layout.narrow:
            travels = parameter in self.layout.offloaded
            master = staged[part, _MASTER] if travels else part.of(self._weights.masters[parameter])
        return weight, master, part.of(self.grads[parameter]).to(self._device, non_blocking=True)
