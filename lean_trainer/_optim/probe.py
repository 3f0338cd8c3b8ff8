"""Measures an optimizer by stepping a miniature: a copy of it over small stand-ins for the parameters.

Each long axis of a stand-in gets a prime length of its own. The size of any tensor that the optimizer makes from it
can then be factored and scaled back up, whether that is a copy, a row or a square.
"""

import copy
import inspect
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
import torch_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer._core import _torch
from lean_trainer._core.guards import named_arguments, written_tensors
from lean_trainer._core.memory.host import dense_strides
from lean_trainer._core.memory.storages import new_storages, tensors_in
from lean_trainer._core.optimizers import MultiOptimizer, departs_from_adam, layers, only, parameters_of, step_with
from lean_trainer._core.state.snapshot import Snapshot
from lean_trainer._core.tensors import full_dtype
from lean_trainer._optim import gradients, packing


class ClosureUse(Enum):
    #: `backward(); step()` is all that it needs.
    NONE = auto()
    #: It takes a closure that its first steps do not call. A later step may.
    UNCALLED = auto()
    #: `step(closure)`, with a first call at the weights as they are, as in L-BFGS.
    FIRST = auto()
    #: `step(closure)`, with a first call after it has moved the weights.
    AFTER_MOVING = auto()
    #: `backward(); step(closure)`, as in sharpness-aware minimisation.
    AFTER_GRADIENT = auto()


_PRIMES = (17, 19, 23, 29, 31, 37, 41, 43)


@dataclass(frozen=True)
class Footprint:
    """What an optimizer needs for one parameter, in bytes."""

    state: int
    temporary: int
    #: In one call for many parameters: how much of `temporary` lives until all are stepped, how much more lives
    #: while the next one is stepped, and how much of that may live on after it.
    until_end: int
    until_next: int = 0
    beyond_next: int = 0
    #: The part of the state that has the parameter's shape, and so can be sliced and offloaded.
    movable: int = 0
    #: How many of those tensors can be kept in 8 bits.
    packable: int = 0


@dataclass
class OptimizerFacts:
    #: In the optimizer's order.
    footprints: dict[Tensor, Footprint] = field(default_factory=dict)
    #: Stepping the parameters one at a time gives the same result as stepping them together.
    separable: bool = False
    #: So does stepping slices of a parameter.
    elementwise: bool = False
    #: The temporaries of all parameters in one call exist at once.
    batched: bool = True
    #: The parameters whose sparse gradients it takes as they are. Any other is made dense.
    sparse: Collection[Tensor] = ()
    closure: ClosureUse = ClosureUse.NONE
    needs_graph: bool = False
    #: Operators launched for each parameter, and bytes moved for each of its elements.
    launches: float = 8.0
    traffic: float = 60.0
    #: Why the measurement failed, if it did. The numbers are then Adam's.
    failure: Exception | None = None
    plain_adam: bool = False
    #: Whether `step` had hooks, and a wrapper, when it was measured.
    additions: tuple[bool, bool] = (False, False)

    @property
    def needs_closure(self) -> bool:
        return self.closure not in (ClosureUse.NONE, ClosureUse.UNCALLED)

    @property
    def may_call_closure(self) -> bool:
        """False if `step` is wrapped, since a wrapper need not accept a closure that has never been called."""
        _, wrapped = self.additions
        return self.closure is ClosureUse.UNCALLED and not wrapped


def is_movable(value: Any, parameter: Tensor) -> bool:
    """Whether a value of the optimizer's state has the parameter's shape, and so can be sliced with it."""
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dense and parameter.ndim > 0 and value.shape == parameter.shape


def movable_state(state: dict[str, Any], parameter: Tensor) -> dict[Any, Tensor]:
    return {key: value for key, value in state.items() if is_movable(value, parameter)}


def measure(optimizer: Optimizer, device: torch.device, sparse: Collection[Tensor]) -> OptimizerFacts:
    if isinstance(optimizer, MultiOptimizer):
        return _measure_members(optimizer, device, sparse)
    facts = OptimizerFacts(sparse=sparse, additions=_torch.step_additions(optimizer))
    facts.needs_graph = isinstance(optimizer, torch_optimizer.Adahessian)
    facts.plain_adam = _is_plain_adam(optimizer) and not any(facts.additions)

    def attempt(measurement: Callable[[OptimizerFacts, Callable[[], _Miniature]], None]) -> None:
        # Adagrad makes its state in its constructor, so a miniature may need to keep it.
        for with_sparse, keep_state in itertools.product((sparse, ()) if sparse else ((),), (False, True)):
            try:
                measurement(facts, partial(_Miniature, optimizer, device, keep_state, with_sparse))
            except Exception as error:
                facts.failure = error.with_traceback(None)
            else:
                facts.sparse, facts.failure = with_sparse, None
                return

    with warnings.catch_warnings(), Snapshot((), device).revisited():
        warnings.simplefilter("ignore")
        if not (facts.plain_adam or facts.needs_graph):
            facts.closure = _closure_use(optimizer, device)
        history = optimizer.param_groups[0].get("history_size", 0)
        for parameter in parameters_of(optimizer):  # A guess, which stands if nothing can be measured.
            size = parameter.numel() * full_dtype(parameter.dtype).itemsize
            temporary = (4 if facts.needs_closure else 1) * size
            facts.footprints[parameter] = Footprint((2 * history + 2) * size, temporary, temporary)
        if not facts.needs_closure:
            attempt(_measure_apart)
        elif history:  # A line search keeps a history that no short probe would fill.
            return facts
        if not (facts.separable or facts.needs_graph):
            measured = not (facts.needs_closure or facts.failure)
            attempt(_measure_whole)
            facts.failure = None if measured else facts.failure
    return facts


def _measure_members(optimizer: MultiOptimizer, device: torch.device, sparse: Collection[Tensor]) -> OptimizerFacts:
    found = [measure(member, device, sparse) for member in optimizer.members.values()]
    for (name, member), facts in zip(optimizer.members.items(), found, strict=True):
        if facts.needs_closure or facts.needs_graph:
            raise ValueError(
                f"{name!r} is a {type(member).__name__}, which runs passes of its own and so cannot be one "
                "of several optimizers. Choose another."
            )
    return OptimizerFacts(
        footprints={parameter: size for facts in found for parameter, size in facts.footprints.items()},
        separable=all(facts.separable for facts in found),
        elementwise=all(facts.elementwise for facts in found),
        batched=any(facts.batched for facts in found),
        sparse={parameter for facts in found for parameter in facts.sparse if parameter in facts.footprints},
        launches=max(facts.launches for facts in found),
        traffic=max(facts.traffic for facts in found),
        plain_adam=all(facts.plain_adam for facts in found),
        additions=(any(facts.additions[0] for facts in found), any(facts.additions[1] for facts in found)),
    )


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether the update is Adam's or AdamW's formula and nothing else, on dense fp32 or 16-bit weights."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or departs_from_adam(optimizer):
        return False
    trainable = [p for p in parameters_of(optimizer) if p.requires_grad]
    ordinary = all(type(p) is nn.Parameter and full_dtype(p.dtype) is torch.float32 for p in trainable)
    return ordinary and all(p.stride() == dense_strides(p) for p in trainable)


def _measure_apart(facts: OptimizerFacts, miniature: Callable[[], "_Miniature"]) -> None:
    """Steps each parameter by itself, and then all together, to see whether that makes a difference."""
    apart = miniature()
    counters, footprints = apart.counters(), {}
    recorders = [apart.run([small]) for small in apart.real]
    for (small, real), recorder in zip(apart.real.items(), recorders, strict=True):
        state, movable = apart.state_of(small), movable_state(apart.optimizer.state.get(small, {}), small)
        margin = apart.third_party * recorder.real_bytes([small])  # Its temporaries may depend on the data.
        temporary = recorder.peak - recorder.live + margin
        own = Footprint(recorder.real_bytes(state), temporary, temporary, movable=recorder.real_bytes(movable.values()))
        # Orthogonalising a momentum, as Muon does, would magnify its rounding.
        averages = set() if recorder.reduces and "momentum_buffer" in movable else movable.keys() & packing.SIGNED
        for parameter in real:
            packs = small.dtype is torch.float32 and parameter.is_contiguous() and parameter.numel() >= packing.SMALLEST
            footprints[parameter] = replace(own, packable=packs * len(averages))
        recorder.reduces |= any(t.numel() > 1 for t in set(state).difference(movable.values()))
    stepped_apart, has_counters = [small.detach() for small in apart.real], apart.counters() != counters
    del apart, state, movable

    together = miniature()
    together.run(list(together.real))
    same = all(map(torch.allclose, stepped_apart, together.real))
    hooked, _ = facts.additions
    facts.footprints |= footprints
    facts.separable = same and not (has_counters or hooked or facts.needs_graph)
    facts.elementwise = facts.separable and not any(recorder.reduces for recorder in recorders)
    facts.batched = not facts.separable or any(recorder.batched for recorder in recorders)
    facts.launches = sum(recorder.launches for recorder in recorders) / (together.steps * len(recorders))
    facts.traffic = sum(r.traffic for r in recorders) / (together.steps * max(1, sum(map(Tensor.numel, together.real))))


def _measure_whole(facts: OptimizerFacts, miniature: Callable[[], "_Miniature"]) -> None:
    """For an optimizer that steps all parameters in one call.

    Runs on one, two and three parameters of a shape show which temporaries add up, and which come one after another.
    """

    def run(position: int, count: int, *, spaced: bool = False) -> tuple[int, int]:
        copied = miniature()
        small = list(copied.real)[position]
        chosen = copied.repeat(small, count, spaced=spaced)
        initial = _Recorder(copied.real[small][0].shape).real_bytes(copied.state_of(small))
        recorder = copied.run(chosen, whole=True, closure=facts.needs_closure)
        weights = count * recorder.real_bytes([small])
        grads = weights * (small not in copied.sparse)
        # Memory that has been assigned to a weight's `.data` is no state. It is there beside the old during a step.
        assigned = weights * recorder.has_made(small)
        return initial + (recorder.live - assigned) // count, max(0, recorder.peak - recorder.live - grads)

    footprints: dict[Tensor, Footprint] = {}
    for position, real in enumerate(list(miniature().real.values())):
        (state, one), (_, two), (_, three) = (run(position, count) for count in (1, 2, 3))
        until_end = max(0, three - two)
        until_next = beyond_next = max(0, two - one - until_end)
        if until_next:
            with suppress(Exception):  # It may not take a vector.
                beyond_next = min(until_next, max(0, run(position, 2, spaced=True)[1] - one - until_end))
        footprints |= dict.fromkeys(real, Footprint(state, max(one, until_end), until_end, until_next, beyond_next))
    facts.footprints |= footprints


def _closure_use(optimizer: Optimizer, device: torch.device) -> ClosureUse:
    declared = inspect.signature(type(optimizer).step).parameters.get("closure")
    start = Snapshot((), device)

    def run(keep_state: bool, *, gradient: bool = True, closure: bool = True) -> _ClosureRun | None:
        with start.revisited(), suppress(Exception):
            return _ClosureRun(_Miniature(optimizer, device, keep_state, ()), gradient=gradient, closure=closure)
        return None

    for keep_state in (False, True):
        if (both := run(keep_state)) is None:
            continue
        if not any(both.calls):
            return ClosureUse.UNCALLED if declared else ClosureUse.NONE
        if not both.agrees_with(run(keep_state, gradient=False)):
            return ClosureUse.AFTER_GRADIENT
        if both.moved_first:
            return ClosureUse.AFTER_MOVING
        needless = set(both.calls) == {1} and not both.read_loss and both.agrees_with(run(keep_state, closure=False))
        return ClosureUse.NONE if needless else ClosureUse.FIRST
    # No miniature of it runs with a closure, which leaves only what it declares.
    if declared is None or declared.default is not inspect.Parameter.empty:
        return ClosureUse.NONE
    return ClosureUse.FIRST if isinstance(optimizer, torch.optim.LBFGS) else ClosureUse.AFTER_GRADIENT


class _ClosureRun:
    """Steps a miniature with a gradient, a closure or both. With both, each is of another loss, so their use shows."""

    def __init__(self, miniature: "_Miniature", *, gradient: bool, closure: bool) -> None:
        self._parameters, self.weights = list(miniature.real), _bytes_of(miniature.real)
        #: How often each step called the closure.
        self.calls: list[int] = []
        self.moved_first = self.read_loss = False
        for step in range(1, miniature.steps + 1):
            self.calls.append(0)
            if gradient:
                self._backward(-step if closure else step)
            step_with(miniature.optimizer, self._closure if closure else None)
            gradients.clear(self._parameters)
            self.weights = _bytes_of(self._parameters)
        self._parameters.clear()  # Frees the device's memory for the next run.

    def agrees_with(self, other: "_ClosureRun | None") -> bool:
        return other is not None and self.weights == other.weights

    @torch.no_grad()
    def _backward(self, phase: int) -> Tensor:
        gradients.clear(self._parameters)
        for small in self._parameters:
            small.grad = _wave(small.shape, small.dtype, small.device, phase).add_(small)
        return gradients.total_norm(gradients.norms(self._parameters)).double() ** 2 / 2

    def _closure(self) -> Tensor:
        self.moved_first |= not self.calls[-1] and _bytes_of(self._parameters) != self.weights
        self.calls[-1] += 1
        loss = self._backward(len(self.calls))
        with _torch.unobserved():
            watched = loss.as_subclass(_WatchedLoss)
        watched.run = self
        return watched


class _WatchedLoss(Tensor):
    """Tells its run when anything is computed from it."""

    run: _ClosureRun

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for loss in tensors_in((args, kwargs)):
            if isinstance(loss, cls):
                loss.run.read_loss = True
        with _torch.as_plain_tensors():
            return function(*args, **(kwargs or {}))


class _Miniature:
    """A copy of the optimizer over one small stand-in for each distinct shape in each group."""

    def __init__(self, optimizer: Optimizer, device: torch.device, keep_state: bool, sparse: Container[Tensor]) -> None:
        self.third_party = not type(optimizer).__module__.startswith(("torch.", "lean_trainer."))
        self.steps = 7 if self.third_party else 2  # Outside torch, state may come in a later step.
        #: The parameters that each stand-in stands for.
        self.real: dict[Tensor, list[Tensor]] = {}
        memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers(optimizer)}
        stand_ins: dict[Any, Tensor] = {}
        for index, group in enumerate(optimizer.param_groups):
            for position, real in enumerate(group["params"]):
                # The first has a stand-in of its own, so that there are two to step both together and apart.
                key = (index, position == 0, real.shape, real.dtype, real in sparse)
                if key not in stand_ins:
                    stand_ins[key] = nn.Parameter(_wave(_shrunk(real.shape), full_dtype(real.dtype), device, 0))
                memo[id(real)] = stand_ins[key]
                self.real.setdefault(stand_ins[key], []).append(real)
        self.sparse = {small for small, real in self.real.items() if real[0] in sparse}
        for owner, state in (item for layer in layers(optimizer) for item in layer.state.items()):
            if isinstance(owner, Tensor) and not keep_state:
                memo[id(state)] = {}
            for tensor in tensors_in(state) if keep_state else ():
                place = device if tensor.ndim else tensor.device
                memo[id(tensor)] = torch.ones(_shrunk(tensor.shape), dtype=full_dtype(tensor.dtype), device=place)
        for layer in layers(optimizer):
            # A scheduler's wrapper of `step`, and any hooks, belong to the real optimizer.
            kept = {k: type(v)() if k in _torch.STEP_HOOKS else v for k, v in vars(layer).items() if k != "step"}
            vars(memo[id(layer)]).update(copy.deepcopy(kept, memo))
        self.optimizer: Optimizer = memo[id(optimizer)]
        for group in self.optimizer.param_groups:
            group["params"][:] = dict.fromkeys(group["params"])
            if isinstance(group.get("lr"), float):
                group["lr"] = max(group["lr"], 1e-2)  # A warm-up's zero would hide every difference.

    def state_of(self, small: Tensor) -> list[Tensor]:
        return [tensor for layer in layers(self.optimizer) for tensor in tensors_in(layer.state.get(small, {}))]

    def counters(self) -> list[Any]:
        """Whatever is kept for all parameters together, which a step in buckets would advance too often."""
        shared = [item for home in (vars(self.optimizer), *self.optimizer.param_groups) for item in home.items()]
        numbers = [(k, repr(v)) for k, v in shared if type(v) in (int, float) or (isinstance(v, Tensor) and not v.ndim)]
        return [numbers, {k: repr(v) for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)}]

    def repeat(self, small: Tensor, count: int, *, spaced: bool) -> list[Tensor]:
        """Leaves the optimizer with only `count` parameters like this one. `spaced` puts a tiny one second."""
        twins = [copy.deepcopy(small) for _ in range(count - 1)]
        spacer = [nn.Parameter(_wave((2,), small.dtype, small.device, 0))] if spaced else []
        if small in self.sparse:
            self.sparse.update(twins)
        for layer in layers(self.optimizer):
            layer.param_groups[:] = [group for group in layer.param_groups if small in set(group["params"])]
            for group in layer.param_groups:
                group["params"][:] = [small, *spacer, *twins]
            if small in layer.state:
                layer.state.update({twin: copy.deepcopy(layer.state[small]) for twin in twins})
        return [small, *spacer, *twins]

    def run(self, chosen: list[Tensor], *, whole: bool = False, closure: bool = False) -> "_Recorder":
        """`whole` records the gradients too, since an optimizer may keep one set while its closure makes the next."""
        recorder = _Recorder(self.real[chosen[0]][0].shape)
        loss = torch.ones((), dtype=torch.float64, device="cpu")

        def backward(step: int) -> Tensor:
            gradients.clear(chosen)
            for small in chosen:
                with _torch.unobserved():
                    grad = _wave(small.shape, small.dtype, small.device, step + 1) * 10.0 ** (step % 2)
                    if isinstance(self.optimizer, torch_optimizer.Adahessian):
                        grad = grad * small
                    elif small in self.sparse:
                        grad = grad.to_sparse(1)
                small.grad = grad.clone() if whole and not grad.is_sparse else grad
            return loss

        for step in range(self.steps):
            # A real step can roll back, so it keeps the memory of a weight whose `.data` is assigned to.
            before = [small.data for small in chosen if whole]
            with only(self.optimizer, set(chosen)), recorder:
                backward(step)
                step_with(self.optimizer, partial(backward, step) if closure else None)
            gradients.clear(chosen)
            del before
        return recorder


class _Recorder(_torch.DispatchMode):
    """Follows the allocations of steps on stand-ins of one shape, at their real size."""

    def __init__(self, real_shape: Iterable[int]) -> None:
        super().__init__()
        self._lengths = {_PRIMES[axis]: n for axis, n in enumerate(real_shape) if n >= _PRIMES[0]}
        self._refs: list[Any] = []
        self.live = self.peak = self.launches = self.traffic = 0
        self.reduces = self.batched = False

    def real_bytes(self, tensors: Iterable[Tensor]) -> int:
        return sum(self._real_count(tensor.numel()) * tensor.element_size() for tensor in tensors)

    def has_made(self, tensor: Tensor) -> bool:
        return any(ref() is tensor.untyped_storage() for ref in self._refs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, name = list(tensors_in((args, kwargs))), _torch.op_name(op)
        self.batched |= name.startswith(("_foreach", "_fused"))
        self.launches += bool(inputs)
        if not op.is_view:
            # An operator on lists writes in place and returns nothing.
            outputs = written_tensors(op, named_arguments(op, args, kwargs or {})) if result is None else result
            self.traffic += sum(t.numel() * t.element_size() for t in [*inputs, *tensors_in(outputs)])
        widest = max((tensor.numel() for tensor in inputs), default=0)
        for tensor, storage in new_storages(op, inputs, result):
            self.reduces |= widest > 1 and tensor.numel() != widest and not name.startswith("new_")
            size = self._real_count(storage.nbytes() // tensor.element_size()) * tensor.element_size()
            self.live += size
            self._refs.append(weakref.ref(storage, partial(self._free, size)))
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int, _: object) -> None:
        self.live -= size

    def _real_count(self, count: int) -> int:
        if count > _PRIMES[0] and all(count % prime for prime in self._lengths):  # Such as every tenth element.
            return math.ceil(count * math.prod(length / prime for prime, length in self._lengths.items()))
        factor = 1
        for prime, length in self._lengths.items():
            while count and count % prime == 0:
                count, factor = count // prime, factor * length
        return count * factor


def _shrunk(shape: Iterable[int]) -> list[int]:
    return [length if length < _PRIMES[0] else _PRIMES[axis] for axis, length in enumerate(shape)]


def _wave(shape: Any, dtype: torch.dtype, device: torch.device, phase: int) -> Tensor:
    """Irregular values that take no random draw."""
    steps = torch.arange(math.prod(shape), dtype=torch.float32, device=device)
    return steps.square_().add_(phase + 1).sin_().to(dtype).view(shape)


def _bytes_of(tensors: Iterable[Tensor]) -> list[bytes]:
    return [tensor.numpy(force=True).tobytes() for tensor in tensors]
