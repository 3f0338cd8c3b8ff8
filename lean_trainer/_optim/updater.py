"""Steps any optimizer a bucket at a time.

For each call the optimizer sees ordinary fp32 parameters with their state beside them. So the weights'
format, the state's place and the moment of the step are independent choices, and none is the optimizer's
business.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._memory.host import pinned, pinned_like
from lean_trainer._memory.storages import bytes_on, tensors_in
from lean_trainer._optim import gradients
from lean_trainer._optim.groups import only, state_tensors
from lean_trainer._optim.layout import STAGING_SLOTS, Layout, Part
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.streaming import Cargo, Conveyor
from lean_trainer._optim.weights import join, split

_MASTER = object()


@dataclass
class _Loan:
    """A parameter that is dressed up as one of its parts for one call of the optimizer."""

    part: Part
    data: Tensor
    state: dict[str, Any]
    lent: dict[str, Any]
    master: Tensor | None


class Updater:
    def __init__(
        self, optimizer: Optimizer, layout: Layout, masters: dict[Tensor, Tensor], device: torch.device
    ) -> None:
        self.layout = layout
        #: True from the step's first change to a weight or to the state. It cannot be retried after that.
        self.committed = False
        self._optimizer = optimizer
        self._masters = masters
        self._device = device
        self._grads: dict[Tensor, Tensor] = {}
        self._next_state: dict[Tensor, dict[str, Any]] = {}
        self._streamed = [i for i, b in enumerate(layout.buckets) if any(p.parameter in layout.offloaded for p in b)]
        self._conveyor: Conveyor | None = None
        self._reserve()

    def _reserve(self) -> None:
        if self._streamed:
            for parameter in self.layout.offloaded & self.layout.narrow:
                self._masters[parameter] = pinned(self._masters[parameter])
            self._conveyor = Conveyor(self._device, self.layout.slot_bytes, self._streamed, self._cargo)

    def begin(self) -> None:
        self.committed = False
        if self._conveyor:
            self._conveyor.begin()

    def end(self) -> None:
        self._grads.clear()
        self._next_state.clear()
        if self._conveyor:
            self._conveyor.drain()  # A hook may read the state.

    def close(self) -> None:
        self.end()
        if self._conveyor:
            torch.cuda.synchronize(self._device)
            self._conveyor = None

    def step_with_closure(self, closure: Callable[[], Any]) -> None:
        self.committed = True
        self._optimizer.step(closure)

    def step(self, index: int, factor: float) -> None:
        """Updates one bucket from its gradients times `factor`, and frees them."""
        parts = [part for part in self.layout.buckets[index] if self._take_gradient(part.parameter)]
        conveyor = self._conveyor if index in self._streamed else None
        staged = conveyor.acquire(index) if conveyor else {}
        loans: list[_Loan] = []
        try:
            with torch.no_grad():
                for part in parts:
                    self._lend(part, staged, loans)
                gradients.scale([part.parameter for part in parts], factor)
            if parts:
                self._call({part.parameter for part in parts})
            with torch.no_grad():
                for loan in loans:
                    self._collect(loan)
        finally:
            for part in parts:
                part.parameter.grad = None
            for loan in loans:
                self._undress(loan)
        for part in parts:
            if part.last:
                del self._grads[part.parameter]
                if part.parameter in self._next_state:
                    self._optimizer.state[part.parameter].update(self._next_state.pop(part.parameter))
        if conveyor:
            conveyor.release(index)

    def _call(self, chosen: set[Tensor]) -> None:
        untouched = None if self.committed else _Versions(self._optimizer, chosen)
        self.committed = True
        try:
            with only(self._optimizer, chosen) if len(self.layout.buckets) > 1 else nullcontext():
                self._optimizer.step()
        except torch.OutOfMemoryError:
            if untouched is not None and untouched.roll_back():
                self.committed = False
            raise

    def _take_gradient(self, parameter: Tensor) -> bool:
        if parameter.grad is not None:
            grad, parameter.grad = parameter.grad, None
            self._grads[parameter] = (
                grad.to_dense() if grad.is_sparse and parameter not in self.layout.facts.sparse else grad
            )
        return parameter in self._grads

    def _cargo(self, index: int) -> Cargo:
        cargo: Cargo = {}
        for part in self.layout.buckets[index]:
            parameter = part.parameter
            if parameter in self.layout.offloaded:
                for key, value in self._optimizer.state.get(parameter, {}).items():
                    if is_movable(value, parameter):
                        cargo[part, key] = part.of(value)
                if parameter in self.layout.narrow:
                    cargo[part, _MASTER] = part.of(self._masters[parameter])
        return cargo

    def _lend(self, part: Part, staged: Cargo, loans: list[_Loan]) -> None:
        parameter, grad = part.parameter, self._grads[part.parameter]
        narrow = parameter in self.layout.narrow
        if part.rows is None and not narrow and parameter not in self.layout.offloaded:
            parameter.grad = grad
            return
        state = self._optimizer.state[parameter]
        lent = {}
        for key, value in state.items():
            if is_movable(value, parameter):
                lent[key] = staged.get((part, key), part.of(value))
            else:  # Every slice starts from the same step count, and the last one's is kept.
                lent[key] = value.clone() if isinstance(value, Tensor) and not part.last else value
        weight = part.of(parameter.data)
        master = staged.get((part, _MASTER), part.of(self._masters[parameter])) if narrow else None
        loans.append(_Loan(part, parameter.data, state, dict(lent), master))
        self._optimizer.state[parameter] = lent
        parameter.data = weight if master is None else join(weight, master)
        parameter.grad = part.of(grad).to(parameter.dtype)

    def _collect(self, loan: _Loan) -> None:
        part, parameter = loan.part, loan.part.parameter
        weight = part.of(loan.data)
        if loan.master is not None:
            split(parameter.data, weight, loan.master)
        elif parameter.data_ptr() != weight.data_ptr():  # Some optimizers assign to `.data`.
            weight.copy_(parameter.data)
        offloaded = parameter in self.layout.offloaded
        kept = self._next_state.setdefault(parameter, {})
        for key, value in self._optimizer.state[parameter].items():
            if not (is_movable(value, parameter) and (offloaded or part.rows is not None)):
                kept[key] = value
            elif isinstance(loan.lent.get(key), Tensor):
                if value is not loan.lent[key]:
                    loan.lent[key].copy_(value)
            else:
                if key not in kept:
                    like = torch.empty_like(loan.data, dtype=value.dtype, device="meta")
                    kept[key] = pinned_like(like) if offloaded else torch.empty_like(like, device=value.device)
                part.of(kept[key]).copy_(value, non_blocking=True)

    def _undress(self, loan: _Loan) -> None:
        loan.part.parameter.data = loan.data
        self._optimizer.state[loan.part.parameter] = loan.state


class Rehearsal(Updater):
    """Takes the memory that the updates would, state to come included, and changes nothing."""

    def _reserve(self) -> None:
        self._observer: Callable[[Tensor, Tensor, float], None] | None = None
        held = [*state_tensors(self._optimizer), *(self._masters[p] for p in self.layout.narrow)]
        missing = max(0, self.layout.resident_bytes - bytes_on(self._device, held))
        self._ballast = [
            self._take(missing),
            *(self._take(self.layout.slot_bytes) for _ in range(STAGING_SLOTS)),
        ]

    def only_observe(self, observer: Callable[[Tensor, Tensor, float], None]) -> None:
        """Takes no memory, and shows each gradient with its factor to `observer`."""
        self._ballast.clear()
        self._observer = observer

    def close(self) -> None:
        super().close()
        self._ballast.clear()

    def step_with_closure(self, closure: Callable[[], Any]) -> None:
        spare = self._take(self.layout.temporary_bytes[0])
        closure()
        del spare
        self.step(0, 1.0)

    def step(self, index: int, factor: float) -> None:
        parts = [part for part in self.layout.buckets[index] if self._take_gradient(part.parameter)]
        if self._observer is None:
            if self.layout.facts.needs_graph:  # Such an optimizer differentiates the gradients.
                live = {p: grad for p, grad in self._grads.items() if grad.requires_grad}
                torch.autograd.grad(
                    list(live.values()),
                    list(live),
                    [g.detach().clone() for g in live.values()],
                    retain_graph=True,
                    allow_unused=True,
                )
            self._take(self.layout.temporary_bytes[index])
        for part in parts:
            if part.last:
                grad = self._grads.pop(part.parameter)
                if self._observer is not None:
                    self._observer(part.parameter, grad, factor)

    def _take(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


class _Versions:
    """Tells whether a call of the optimizer that ran out of memory had changed anything yet."""

    def __init__(self, optimizer: Optimizer, parameters: set[Tensor]) -> None:
        self._optimizer = optimizer
        self._fresh = [parameter for parameter in parameters if not optimizer.state.get(parameter)]
        self._states = [optimizer.state[parameter] for parameter in parameters if optimizer.state.get(parameter)]
        self._parameters = list(parameters)
        self._before = self._read()

    def _read(self) -> list[Any]:
        numbers = [value for state in self._states for value in state.values() if isinstance(value, int | float)]
        return [numbers, [_torch.version(tensor) for tensor in tensors_in([self._parameters, self._states])]]

    def roll_back(self) -> bool:
        # Writes through `.data` leave no mark, and only torch's own optimizers are known to make none.
        trusted = any(cls.__module__.startswith("torch.optim.") for cls in type(self._optimizer).__mro__[:-2])
        if not trusted or self._read() != self._before:
            return False
        for parameter in self._fresh:
            self._optimizer.state.pop(parameter, None)
        return True
