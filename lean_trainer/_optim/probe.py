"""Measures an optimizer by stepping a copy of it on miniatures of the parameters.

Each long axis of a miniature gets a prime length of its own, so that the size of any tensor that the
optimizer makes from it can be factored and scaled back up, whether it is a copy, a row or a square.
"""

import copy
import inspect
import math
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer import _kernels, _torch
from lean_trainer._guards import named_arguments, written_tensors
from lean_trainer._memory.host import dense_strides
from lean_trainer._memory.storages import new_storages, tensors_in
from lean_trainer._optim import packing
from lean_trainer._optim.groups import departs_from_adam, layers, only, parameters_of, step_additions
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.team import Team
from lean_trainer._reach.snapshot import Snapshot

_PRIMES = (17, 19, 23, 29, 31, 37, 41, 43)


@dataclass(frozen=True)
class Footprint:
    """What an optimizer needs for one parameter, in bytes."""

    state: int
    #: The part of the state that has the parameter's shape, and so can be sliced and streamed.
    movable: int
    temporary: int
    #: How many of those tensors can be kept in 8 bits.
    packable: int = 0


@dataclass
class OptimizerFacts:
    footprints: dict[Tensor, Footprint] = field(default_factory=dict)
    #: Stepping the parameters one at a time gives the same result as stepping them together.
    separable: bool = False
    #: So does stepping slices of a parameter.
    elementwise: bool = False
    #: The temporaries of all parameters in one call exist at once.
    batched: bool = True
    #: The parameters whose sparse gradients it takes as they are. Any other is made dense.
    sparse: Collection[Tensor] = ()
    needs_closure: bool = False
    needs_graph: bool = False
    #: Operators launched for each parameter, and bytes moved for each of its elements.
    launches: float = 8.0
    traffic: float = 60.0
    #: Why the measurement failed, if it did. The figures are then Adam's.
    failure: Exception | None = None
    plain_adam: bool = False
    #: Whether `step` had hooks, and a wrapper, when it was measured.
    additions: tuple[bool, bool] = (False, False)

    def has_kernel(self, device: torch.device) -> bool:
        return self.plain_adam and self.elementwise and _kernels.usable(device)


def measure(optimizer: Optimizer, device: torch.device, sparse: Collection[Tensor]) -> OptimizerFacts:
    if isinstance(optimizer, Team):
        return _measure_team(optimizer, device, sparse)
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    facts = OptimizerFacts(
        sparse=sparse,
        needs_closure=closure is not None and closure.default is inspect.Parameter.empty,
        needs_graph=isinstance(optimizer, torch_optimizer.Adahessian),
        plain_adam=_is_plain_adam(optimizer),
        additions=_torch.step_additions(optimizer),
    )
    # A line search keeps a history that no short probe would fill.
    copies = 2 * optimizer.param_groups[0].get("history_size", 0) + 2
    for parameter in parameters_of(optimizer):
        size = parameter.numel() * full_dtype(parameter.dtype).itemsize
        facts.footprints[parameter] = Footprint(copies * size, 0, (4 if facts.needs_closure else 1) * size)
    if facts.needs_closure:
        return facts
    with warnings.catch_warnings(), Snapshot((), device).revisited():
        warnings.simplefilter("ignore")
        for with_sparse in (sparse, ()) if sparse else ((),):
            for keep_state in (False, True):  # Adagrad makes its state in its constructor.
                try:
                    _measure(facts, (optimizer, device, with_sparse, keep_state, facts.needs_graph))
                except Exception as error:
                    facts.failure = error.with_traceback(None)
                else:
                    facts.sparse, facts.failure = with_sparse, None
                    return facts
    return facts


def _measure_team(team: Team, device: torch.device, sparse: Collection[Tensor]) -> OptimizerFacts:
    each = {name: measure(member, device, sparse) for name, member in team.members.items()}
    for name, facts in each.items():
        if facts.needs_closure or facts.needs_graph:
            raise ValueError(
                f"{name!r} is a {type(team.members[name]).__name__}, which runs passes of its own and so cannot be one "
                "of several optimizers. Choose another."
            )
    found = each.values()
    return OptimizerFacts(
        footprints={parameter: size for facts in found for parameter, size in facts.footprints.items()},
        separable=all(facts.separable for facts in found),
        elementwise=all(facts.elementwise for facts in found),
        batched=any(facts.batched for facts in found),
        sparse={parameter for facts in found for parameter in facts.sparse if parameter in facts.footprints},
        launches=max(facts.launches for facts in found),
        traffic=max(facts.traffic for facts in found),
        plain_adam=all(facts.plain_adam for facts in found),
        additions=step_additions(team),
    )


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether the update is Adam's or AdamW's formula and nothing else, on dense fp32 or 16-bit weights."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and not any(_torch.step_additions(optimizer))
        and not departs_from_adam(optimizer)
        and all(
            type(p) is nn.Parameter and full_dtype(p.dtype) is torch.float32 and p.stride() == dense_strides(p)
            for p in parameters_of(optimizer)
            if p.requires_grad
        )
    )


def _measure(facts: OptimizerFacts, arguments: tuple[Any, ...]) -> None:
    # Outside torch, state may come in a later step and temporaries may depend on the data.
    foreign = not type(arguments[0]).__module__.startswith(("torch.", "lean_trainer."))
    steps = 7 if foreign else 2
    apart = _Miniature(*arguments)
    before = apart.counters()
    footprints: dict[Tensor, Footprint] = {}
    recorders = []
    for small, real in apart.real.items():
        recorder = _Recorder(real[0].shape)
        for step in range(steps):
            apart.step([small], step, recorder)
        state = [t for layer in layers(apart.optimizer) for t in tensors_in(layer.state.get(small, {}))]
        movable = [t for t in apart.optimizer.state.get(small, {}).values() if is_movable(t, small)]
        in_all, to_move = (sum(recorder.scaled(t.numel()) * t.element_size() for t in ts) for ts in (state, movable))
        spare = foreign * recorder.scaled(small.nbytes)
        averages = sum(is_movable(apart.optimizer.state.get(small, {}).get(key), small) for key in packing.SIGNED)
        for parameter in real:
            fits = small.dtype is torch.float32 and parameter.is_contiguous() and parameter.numel() >= packing.SMALLEST
            footprints[parameter] = Footprint(in_all, to_move, recorder.peak - recorder.live + spare, averages * fits)
        recorder.reduces |= any(t.numel() > 1 for t in state if not any(t is known for known in movable))
        recorders.append(recorder)
    stepped_apart = [small.detach() for small in apart.real]
    has_counters = apart.counters() != before
    del apart, state, movable

    together = _Miniature(*arguments)
    for step in range(steps):
        together.step(list(together.real), step, _Recorder(()))
    same = all(map(torch.allclose, stepped_apart, together.real))
    hooked, _ = facts.additions
    facts.footprints = footprints
    facts.separable = same and not (has_counters or hooked or facts.needs_graph)
    facts.elementwise = facts.separable and not any(recorder.reduces for recorder in recorders)
    facts.batched = not facts.separable or any(recorder.batched for recorder in recorders)
    facts.launches = sum(recorder.launches for recorder in recorders) / (steps * len(recorders))
    facts.traffic = sum(r.traffic for r in recorders) / (steps * max(1, sum(p.numel() for p in together.real)))


def is_movable(value: Any, parameter: Tensor) -> bool:
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dense and parameter.ndim > 0 and value.shape == parameter.shape


def _shrunk(shape: Iterable[int]) -> list[int]:
    return [length if length < _PRIMES[0] else _PRIMES[axis] for axis, length in enumerate(shape)]


class _Miniature:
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
                    stand_ins[key] = nn.Parameter(_wave(_shrunk(real.shape), full_dtype(real.dtype), device, 0))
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
            group["params"] = list(dict.fromkeys(group["params"]))
            if isinstance(group.get("lr"), float):
                group["lr"] = max(group["lr"], 1e-2)  # A warm-up's zero would hide every difference.

    def step(self, chosen: list[Tensor], step: int, recorder: "_Recorder") -> None:
        for small in chosen:
            wave = _wave(small.shape, small.dtype, small.device, step + 1) * 10.0 ** (step % 2)
            small.grad = wave * small if self._graph else wave.to_sparse(1) if small in self._sparse else wave
        with only(self.optimizer, set(chosen)), recorder:
            self.optimizer.step()
        for small in chosen:
            small.grad = None

    def counters(self) -> list[Any]:
        """Whatever is kept for all parameters together, which a step in parts would advance too often."""
        homes = [vars(self.optimizer), *self.optimizer.param_groups]
        numbers = [(k, v) for home in homes for k, v in home.items() if type(v) in (int, float)]
        return [numbers, {k: repr(v) for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)}]


def _wave(shape: Any, dtype: torch.dtype, device: torch.device, phase: int) -> Tensor:
    steps = torch.arange(math.prod(shape), dtype=torch.float32, device=device)
    return steps.square_().add_(phase + 1).sin_().to(dtype).view(shape)


class _Recorder(_torch.TorchDispatchMode):
    """Follows the allocations of a step on one miniature, at their real size."""

    def __init__(self, real_shape: Iterable[int]) -> None:
        super().__init__()
        self._lengths = {_PRIMES[axis]: n for axis, n in enumerate(real_shape) if n >= _PRIMES[0]}
        self._refs: list[Any] = []
        self.live = self.peak = self.launches = self.traffic = 0
        self.reduces = self.batched = False

    def scaled(self, count: int) -> int:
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
            size = self.scaled(storage.nbytes())
            self.live += size
            self._refs.append(weakref.ref(storage, lambda _, size=size: self._free(size)))  # type: ignore[misc]
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size
