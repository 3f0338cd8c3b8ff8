"""Steps any optimizer a bucket at a time.

For each call the optimizer sees ordinary fp32 parameters with fp32 state beside them. So the format of the
weights and of the state, their place and the moment of the step are independent choices, and none is the
optimizer's business.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._memory import link
from lean_trainer._memory.host import pinned_like
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim import gradients, packing
from lean_trainer._optim.groups import only, step_with
from lean_trainer._optim.layout import Part
from lean_trainer._optim.masters import join, split
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.streaming import Cargo
from lean_trainer._optim.updater import Factor, Updater


@dataclass
class _Loan:
    """A parameter that is dressed up as one of its parts for one call of the optimizer."""

    part: Part
    data: Tensor
    state: dict[str, Any]
    weight: Tensor
    master: Tensor | None
    #: The part's share of each tensor of the state that has the parameter's shape, as it is stored.
    stored: dict[str, Tensor]


class Lender(Updater):
    def _reserve(self) -> None:
        super()._reserve()
        layout = self.layout
        self._next_state: dict[Tensor, dict[str, Any]] = {}
        untouched = len(layout.buckets) == 1 and not layout.converts
        self.gated = untouched and link.is_remote(self._device) and _torch.takes_a_gate(self._optimizer)

    def end(self) -> None:
        super().end()
        self._next_state.clear()

    def _update(self, index: int, parts: list[Part], staged: Cargo, factor: Factor) -> None:
        loans: list[_Loan] = []
        try:
            with torch.no_grad():
                for part in parts:
                    self._lend(part, staged, loans)
                if not isinstance(factor, Tensor):
                    gradients.scale([part.parameter for part in parts], factor)
            if parts:
                with self._gate(factor) if isinstance(factor, Tensor) else nullcontext():
                    self._call({part.parameter for part in parts})
            with torch.no_grad():
                for loan in loans:
                    self._collect(loan)
        finally:
            for part in parts:
                part.parameter.grad = None
            for loan in loans:
                loan.part.parameter.data = loan.data
                self._optimizer.state[loan.part.parameter] = loan.state
        for part in parts:
            if part.last and part.parameter in self._next_state:
                self._optimizer.state[part.parameter].update(self._next_state.pop(part.parameter))

    @contextmanager
    def _gate(self, factor: Tensor) -> Iterator[None]:
        """Speaks to a fused optimizer as `GradScaler` does. Given a scale, it would write every gradient back."""
        attributes = vars(self._optimizer)
        attributes.update(grad_scale=factor.reciprocal() if self.rescales else None, found_inf=factor.isnan().float())
        try:
            yield
        finally:
            del attributes["grad_scale"], attributes["found_inf"]

    def _call(self, chosen: set[Tensor]) -> None:
        # A fused kernel allocates nothing once its state exists.
        harmless = self.committed or (self.gated and len(self._optimizer.state) >= len(chosen))
        untouched = None if harmless else _Versions(self._optimizer, chosen)
        self.committed = True
        try:
            with only(self._optimizer, chosen) if len(self.layout.buckets) > 1 else nullcontext():
                step_with(self._optimizer, _refuse_closure if self.layout.facts.may_call_closure else None)
        except torch.OutOfMemoryError:
            if untouched is not None and untouched.roll_back():
                self.committed = False
            raise

    def _lend(self, part: Part, staged: Cargo, loans: list[_Loan]) -> None:
        parameter, layout = part.parameter, self.layout
        if part.rows is None and not any(
            parameter in kind for kind in (layout.narrow, layout.offloaded, layout.packed)
        ):
            parameter.grad = self.grads[parameter]
            return
        state = self._optimizer.state[parameter]
        stored = {key: staged.get((part, key), part.of(v)) for key, v in state.items() if is_movable(v, parameter)}
        # Every slice starts from the same step count, and the last one's is kept.
        lent = {key: stored.get(key, v) for key, v in state.items()}
        for key in packing.packed_keys(state):
            scales = part.blocks(lent.pop(packing.scales_key(key)))
            lent[key] = packing.unpack(stored[key], scales, signed=packing.SIGNED[key])
        if not part.last:
            lent |= {key: v.clone() for key, v in lent.items() if key not in stored and isinstance(v, Tensor)}
        weight, master, grad = self._tensors(part, staged)
        loans.append(_Loan(part, parameter.data, state, weight, master, stored))
        self._optimizer.state[parameter] = lent
        parameter.data = weight if master is None else join(weight, master)
        parameter.grad = grad.to(parameter.dtype)

    def _collect(self, loan: _Loan) -> None:
        part, parameter = loan.part, loan.part.parameter
        if loan.master is not None:
            split(parameter.data, loan.weight, loan.master, self._turn)
        elif parameter.data_ptr() != loan.weight.data_ptr():  # Some optimizers assign to `.data`.
            loan.weight.copy_(parameter.data)
        offloaded, packed = parameter in self.layout.offloaded, parameter in self.layout.packed
        kept = self._next_state.setdefault(parameter, {})
        for key, value in self._optimizer.state[parameter].items():
            packs = packed and key in packing.SIGNED
            if not (is_movable(value, parameter) and (offloaded or packs or part.rows is not None)):
                kept[key] = value
                continue
            if packs:
                value = self._packed(loan, key, value, kept)
            if key in loan.stored:
                if value is not loan.stored[key]:
                    loan.stored[key].copy_(value)
            else:
                if key not in kept:
                    like = torch.empty_like(
                        self._weights.away.get(parameter, loan.data), dtype=value.dtype, device="meta"
                    )
                    kept[key] = pinned_like(like) if offloaded else torch.empty_like(like, device=value.device)
                part.of(kept[key]).copy_(value, non_blocking=True)

    def _packed(self, loan: _Loan, key: str, value: Tensor, kept: dict[str, Any]) -> Tensor:
        name = packing.scales_key(key)
        if name not in kept:
            kept[name] = (
                loan.state[name] if name in loan.state else value.new_zeros(packing.scales_shape(loan.data.numel()))
            )
        codes = loan.stored[key] if key in loan.stored else torch.empty_like(value, dtype=torch.uint8)
        packing.pack(value, codes, loan.part.blocks(kept[name]), signed=packing.SIGNED[key], turn=self._turn)
        return codes


def _refuse_closure() -> None:
    raise ValueError(
        "The optimizer has begun to call its closure, which its first steps did not, and this plan steps it on parts "
        "or copies of the weights. Make it call the closure from its first step, or pass fidelity='exact' and a "
        "budget that holds all gradients and state."
    )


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
