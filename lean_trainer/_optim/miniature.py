"""A copy of an optimizer over miniatures of its parameters, and a record of what its steps allocate.

Each long axis of a miniature gets a prime length of its own, so that the size of any tensor that the
optimizer makes from it can be factored and scaled back up, whether it is a copy, a row or a square.
"""

import copy
import math
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._guards import named_arguments, written_tensors
from lean_trainer._memory.storages import new_storages, tensors_in
from lean_trainer._optim.groups import layers, only, step_with
from lean_trainer._optim.masters import full_dtype

_PRIMES = (17, 19, 23, 29, 31, 37, 41, 43)


def _shrunk(shape: Iterable[int]) -> list[int]:
    return [length if length < _PRIMES[0] else _PRIMES[axis] for axis, length in enumerate(shape)]


class Miniature:
    """A copy of the optimizer over one small stand-in for each distinct shape in each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        sparse: Collection[Tensor],
        keep_state: bool,
        graph: bool,
    ) -> None:
        self.real: dict[Tensor, list[Tensor]] = {}
        self._sparse: set[Tensor] = set()
        self._graph = graph
        memo: dict[int, Any] = {}
        stand_ins: dict[Any, Tensor] = {}
        for index, group in enumerate(optimizer.param_groups):
            for position, real in enumerate(group["params"]):
                # The first stands alone, so that there are two to tell together from apart.
                key = (index, position == 0, real.shape, real.dtype, real in sparse)
                if key not in stand_ins:
                    stand_ins[key] = nn.Parameter(wave(_shrunk(real.shape), full_dtype(real.dtype), device, 0))
                small = memo[id(real)] = stand_ins[key]
                self.real.setdefault(small, []).append(real)
                if real in sparse:
                    self._sparse.add(small)
        for layer in layers(optimizer):
            memo[id(layer)] = object.__new__(type(layer))
            for real, state in layer.state.items():
                if isinstance(real, Tensor) and not keep_state:
                    memo[id(state)] = {}
                for tensor in tensors_in(state) if keep_state else ():
                    place = device if tensor.ndim else tensor.device
                    memo[id(tensor)] = torch.ones(_shrunk(tensor.shape), dtype=full_dtype(tensor.dtype), device=place)
        for layer in layers(optimizer):
            # A scheduler's wrapper of `step`, and any hooks, belong to the real optimizer.
            attributes: dict[str, Any] = {
                k: OrderedDict() if k in _torch.STEP_HOOKS else v for k, v in vars(layer).items() if k != "step"
            }
            vars(memo[id(layer)]).update(copy.deepcopy(attributes, memo))
        self.optimizer: Optimizer = memo[id(optimizer)]
        for group in self.optimizer.param_groups:
            group["params"][:] = dict.fromkeys(group["params"])
            if isinstance(group.get("lr"), float):
                group["lr"] = max(group["lr"], 1e-2)  # A warm-up's zero would hide every difference.

    def is_sparse(self, small: Tensor) -> bool:
        return small in self._sparse

    def repeat(self, small: Tensor, count: int, *, spaced: bool) -> list[Tensor]:
        """Leaves the optimizer with only that many parameters like this one. `spaced` puts a tiny one second."""
        chosen = [small, *(copy.deepcopy(small) for _ in range(count - 1))]
        twins = chosen[1:]
        if small in self._sparse:
            self._sparse.update(twins)
        if spaced:
            chosen.insert(1, nn.Parameter(wave((2,), small.dtype, small.device, 0)))
        for layer in layers(self.optimizer):
            layer.param_groups[:] = [group for group in layer.param_groups if small in set(group["params"])]
            for group in layer.param_groups:
                group["params"][:] = chosen
            if small in layer.state:
                layer.state.update({twin: copy.deepcopy(layer.state[small]) for twin in twins})
        return chosen

    def step_whole(self, chosen: list[Tensor], step: int, recorder: "Recorder", *, closure: bool) -> None:
        """Records the gradients too, since an optimizer may keep one set while its closure makes the next."""

        def backward() -> Tensor:
            for small in chosen:
                small.grad = None
            for small in chosen:
                with _torch.unobserved():
                    grad = wave(small.shape, small.dtype, small.device, step + 1) * 10.0 ** (step % 2)
                    sparse = grad.to_sparse(1) if small in self._sparse else None
                small.grad = grad.clone() if sparse is None else sparse
            return loss

        loss = torch.ones((), dtype=torch.float64, device="cpu")
        # A real step can roll back, so it keeps the memory of a weight whose `.data` is assigned to.
        before = [small.data for small in chosen]
        with recorder:
            backward()
            step_with(self.optimizer, backward if closure else None)
        for small in chosen:
            small.grad = None
        del before

    def step(self, chosen: list[Tensor], step: int, recorder: "Recorder") -> None:
        for small in chosen:
            grad = wave(small.shape, small.dtype, small.device, step + 1) * 10.0 ** (step % 2)
            small.grad = grad * small if self._graph else grad.to_sparse(1) if small in self._sparse else grad
        with only(self.optimizer, set(chosen)), recorder:
            self.optimizer.step()
        for small in chosen:
            small.grad = None

    def counters(self) -> list[Any]:
        """Whatever is kept for all parameters together, which a step in parts would advance too often."""
        homes = [vars(self.optimizer), *self.optimizer.param_groups]
        numbers = [(k, v) for home in homes for k, v in home.items() if type(v) in (int, float)]
        numbers += [(k, repr(v)) for home in homes for k, v in home.items() if isinstance(v, Tensor) and not v.ndim]
        return [numbers, {k: repr(v) for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)}]


def wave(shape: Any, dtype: torch.dtype, device: torch.device, phase: int) -> Tensor:
    steps = torch.arange(math.prod(shape), dtype=torch.float32, device=device)
    return steps.square_().add_(phase + 1).sin_().to(dtype).view(shape)


class Recorder(_torch.TorchDispatchMode):
    """Follows the allocations of a step on one miniature, at their real size."""

    def __init__(self, real_shape: Iterable[int]) -> None:
        super().__init__()
        self._lengths = {_PRIMES[axis]: n for axis, n in enumerate(real_shape) if n >= _PRIMES[0]}
        self._growth = math.prod(length / prime for prime, length in self._lengths.items())
        self._refs: list[Any] = []
        self.live = self.peak = self.launches = self.traffic = 0
        self.reduces = self.batched = False

    def scaled(self, count: int) -> int:
        if count > _PRIMES[0] and all(count % prime for prime in self._lengths):  # Such as every tenth element.
            return math.ceil(count * self._growth)
        factor = 1
        for prime, length in self._lengths.items():
            while count and count % prime == 0:
                count, factor = count // prime, factor * length
        return count * factor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs = list(tensors_in((args, kwargs)))
        name = _torch.op_name(op)
        self.batched |= name.startswith(("_foreach", "_fused"))
        self.launches += bool(inputs)
        if not op.is_view:
            # An operator on lists writes in place and returns nothing.
            outputs = written_tensors(op, named_arguments(op, args, kwargs or {})) if result is None else result
            self.traffic += sum(t.numel() * t.element_size() for t in [*inputs, *tensors_in(outputs)])
        widest = max((tensor.numel() for tensor in inputs), default=0)
        for tensor, storage in new_storages(op, inputs, result):
            self.reduces |= widest > 1 and tensor.numel() != widest and not name.startswith("new_")
            size = self.scaled(storage.nbytes() // tensor.element_size()) * tensor.element_size()
            self.live += size
            self._refs.append(weakref.ref(storage, lambda _, size=size: self._free(size)))  # type: ignore[misc]
        self.peak = max(self.peak, self.live)
        return result

    def has_made(self, tensor: Tensor) -> bool:
        return any(ref() is tensor.untyped_storage() for ref in self._refs)

    def _free(self, size: int) -> None:
        self.live -= size
