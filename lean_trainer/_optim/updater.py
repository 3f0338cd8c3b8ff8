"""What all updaters share: they take gradients a bucket at a time, and prefetch each bucket's offloaded state."""

import operator
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._core import _torch
from lean_trainer._core.memory import link
from lean_trainer._core.memory.host import pinned, pinned_like
from lean_trainer._core.memory.link import link_of
from lean_trainer._core.memory.storages import aligned_bytes, bytes_on, tensors_in
from lean_trainer._core.optimizers import only, state_tensors, step_with
from lean_trainer._optim import gradients, packing
from lean_trainer._optim.layout import Layout, Part
from lean_trainer._optim.probe import is_movable, movable_state
from lean_trainer._optim.weights import Weights, join, split

#: What the gradients are multiplied by. If it is a tensor and NaN, the device skips the update.
Factor = float | Tensor
#: A bucket's offloaded tensors, by their part and their key in the state, or `_MASTER` or `_WEIGHT`.
StagedTensors = dict[Hashable, Tensor]
_MASTER, _WEIGHT = object(), object()


@dataclass(eq=False)
class Updater:
    optimizer: Optimizer
    layout: Layout
    weights: Weights
    device: torch.device
    in_backward: bool

    #: Whether `step` takes a tensor as its factor, so that the host need not know the gradient's norm first.
    skips_on_device = False
    #: False while that tensor can only be 1 or NaN.
    rescales = True

    def __post_init__(self) -> None:
        #: True from the step's first change to a weight or to the state. It cannot be retried after that.
        self.committed = False
        #: The gradients that have been taken from their parameters. Those of offloaded weights may be on the host.
        self.grads: dict[Tensor, Tensor] = {}
        #: The parameters that have had one in this step.
        self.reached: set[Tensor] = set()
        #: Factors for single parameters, which take the place of their bucket's.
        self.factors: dict[Tensor, Factor] = {}
        self._state = self.optimizer.state
        self._prefetcher: StatePrefetcher | None = None
        self._lag_bytes = self.layout.lag_bytes * self.in_backward
        self._reserve()

    @property
    def reloaded(self) -> bool:
        """Whether `load_state_dict` has since brought state that is in no plan's place or format."""
        return self.optimizer.state is not self._state

    def _reserve(self) -> None:
        for parameter in self.layout.offloaded_state & self.layout.downcast:
            self.weights.masters[parameter] = pinned(self.weights.masters[parameter])
        if self.layout.offloaded_state:
            self._link = link_of(self.device, "state")
        if self.layout.slot_bytes:
            self._prefetcher = StatePrefetcher(self.layout, self.device, self._host_tensors)

    def begin(self, updates: int) -> None:
        """The number of `updates` so far dithers what is rounded."""
        self.committed, self._updates = False, updates
        if self._prefetcher:
            states = (self.optimizer.state.get(parameter, {}) for parameter in self.layout.offloaded_state)
            self._prefetcher.begin([value for state in states for value in state.values()])

    def step(self, index: int, factor: Factor) -> None:
        """Updates one bucket from its gradients times `factor`, and frees them."""
        parts = [part for part in self.layout.buckets[index] if self._take_gradient(part.parameter)]
        if self._prefetcher and self.layout.staged_bytes[index]:
            self._update_offloaded(self._prefetcher, index, parts, factor)
        else:
            self._update(index, parts, {}, factor)
        for part in parts:
            if part.last:
                del self.grads[part.parameter]
                self.reached.add(part.parameter)

    def step_with_closure(self, closure: Callable[[], Any]) -> None:
        self.committed = True
        step_with(self.optimizer, closure)

    def conclude(self, *, skipped: bool, applied: Collection[Tensor] = ()) -> None:
        """Takes note of whether the device skipped this update, and of the parameters that it had `applied` before."""
        self.committed &= not skipped or bool(applied)

    def end(self) -> None:
        self.grads.clear()
        self.reached.clear()
        self.factors.clear()
        if self._prefetcher and self.layout.offloaded_weights:  # The next fetch must find each weight up to date.
            self._link.main.wait_stream(self._link.outbound)

    def synchronize(self) -> None:
        """Waits until what lives on the host is up to date, for a hook that may read it."""
        if self._prefetcher:
            self._link.outbound.wait_stream(self._link.main)
            self._link.mark(self._link.outbound).synchronize()

    def close(self) -> None:
        self.end()
        if self._prefetcher:
            torch.get_device_module(self.device).synchronize(self.device)
            self._prefetcher = None

    def _update(self, index: int, parts: list[Part], staged: StagedTensors, factor: Factor) -> None:
        """`staged` holds the device's copies of what lives on the host."""
        raise NotImplementedError

    def _update_offloaded(self, prefetcher: "StatePrefetcher", index: int, parts: list[Part], factor: Factor) -> None:
        main = self._link.main
        self._update(index, parts, prefetcher.acquire(index, main), factor)
        prefetcher.release(index, self._link.mark(main))

    def _take_gradient(self, parameter: Tensor) -> bool:
        if parameter.grad is not None:
            grad, parameter.grad = parameter.grad, None
            densify = grad.is_sparse and parameter not in self.layout.facts.sparse
            self.grads[parameter] = grad.to_dense() if densify else grad
        return parameter in self.grads

    def _host_tensors(self, part: Part) -> StagedTensors:
        parameter = part.parameter
        found = movable_state(self.optimizer.state.get(parameter, {}), parameter)
        if parameter in self.layout.downcast:
            found[_MASTER] = self.weights.masters[parameter]
        if parameter in self.layout.offloaded_weights:
            found[_WEIGHT] = self.weights.offloaded[parameter]
        return {(part, key): part.of(tensor) for key, tensor in found.items()}

    def _tensors(self, part: Part, staged: StagedTensors) -> tuple[Tensor, Tensor | None, Tensor]:
        """The part's weight, master bits and gradient, on the device."""
        parameter, master = part.parameter, staged.get((part, _MASTER))
        weight = staged[part, _WEIGHT] if parameter in self.layout.offloaded_weights else part.of(parameter.data)
        if master is None and parameter in self.layout.downcast:
            master = part.of(self.weights.masters[parameter])
        return weight, master, part.of(self.grads[parameter]).to(self.device, non_blocking=True)


@dataclass
class _Slot:
    memory: Tensor
    #: The events of the last copy to it, and from it.
    loaded: Any = None
    stored: Any = None
    #: For each bucket that has been here, its tensors on the host and their views of `memory`.
    views: dict[int, tuple[StagedTensors, StagedTensors]] = field(default_factory=dict)


class StatePrefetcher:
    """A ring of fixed slots on the GPU. One stream fills them ahead of the update and another empties them behind it.

    The slots are never freed while a copy runs, so the allocator cannot hand their memory out too early.
    """

    def __init__(self, layout: Layout, device: torch.device, host_tensors: Callable[[Part], StagedTensors]) -> None:
        self._layout, self._link, self._host_tensors = layout, link_of(device, "state"), host_tensors
        allocations = (torch.empty(layout.slot_bytes, dtype=torch.uint8, device=device) for _ in range(layout.slots))
        self._slots = list(map(_Slot, allocations))
        self._order = [index for index, size in enumerate(layout.staged_bytes) if size]
        self._used: list[int] = []
        self._state: list[Any] = []

    def begin(self, state: list[Any]) -> None:
        """Starts on a step's first buckets, which it expects in the order of the last step."""
        if len(self._used) == len(self._order):
            self._order = self._used
        for stream in (self._link.main, self._link.outbound):
            self._link.inbound.wait_stream(stream)
        if len(state) != len(self._state) or not all(map(operator.is_, state, self._state)):
            for slot in self._slots:
                slot.views.clear()
        self._state, self._used = state, []
        self._free, self._waiting = deque(self._slots), deque(self._order)
        self._filled: dict[int, _Slot] = {}
        self._fill()

    def acquire(self, bucket: int, stream: Any) -> StagedTensors:
        """Makes the `stream` wait for the bucket's tensors."""
        self._used.append(bucket)
        if bucket not in self._filled:  # Gradients came out of order. What was prefetched is fetched again at the end.
            self._waiting.extend(self._filled)
            self._waiting.rotate(-self._waiting.index(bucket))
            self._free.extend(self._filled.values())
            self._filled.clear()
            self._fill()
        stream.wait_event(self._filled[bucket].loaded)
        return self._filled[bucket].views[bucket][1]

    def release(self, bucket: int, done: Any) -> None:
        """Copies the bucket's tensors back after the event `done`."""
        slot = self._filled.pop(bucket)
        host, staged = slot.views[bucket]
        slot.stored = self._link.copy(self._link.outbound, [(host[key], staged[key]) for key in host], after=done)
        self._free.append(slot)
        self._fill()

    def _fill(self) -> None:
        while self._free and self._waiting:
            bucket = self._waiting.popleft()
            slot = self._filled[bucket] = self._free.popleft()
            if bucket not in slot.views:
                slot.views[bucket] = self._views(bucket, slot.memory)
            host, staged = slot.views[bucket]
            pairs = [(staged[key], host[key]) for key in host]
            slot.loaded = self._link.copy(self._link.inbound, pairs, after=slot.stored)

    def _views(self, bucket: int, memory: Tensor) -> tuple[StagedTensors, StagedTensors]:
        parts = (part for part in self._layout.buckets[bucket] if part.parameter in self._layout.offloaded_state)
        host = {key: tensor for part in parts for key, tensor in self._host_tensors(part).items()}
        staged, offset = {}, 0
        for key, like in host.items():
            staged[key] = memory[offset : offset + like.nbytes].view(like.dtype).as_strided(like.shape, like.stride())
            offset += aligned_bytes(like)
        return host, staged


class BucketedUpdater(Updater):
    def _reserve(self) -> None:
        super()._reserve()
        #: The new state of parameters whose last part is yet to come, since each part starts from the old step count.
        self._next_state: dict[Tensor, dict[str, Any]] = {}
        plain = len(self.layout.buckets) == 1 and not self.layout.converted
        self.skips_on_device = plain and link.is_accelerator(self.device) and _torch.takes_found_inf(self.optimizer)

    def end(self) -> None:
        super().end()
        self._next_state.clear()

    def _update(self, index: int, parts: list[Part], staged: StagedTensors, factor: Factor) -> None:
        parameters = {part.parameter for part in parts}
        with ExitStack() as stack:
            stack.callback(gradients.clear, parameters)
            with torch.no_grad():
                for part in parts:
                    if part.rows is None and part.parameter not in self.layout.converted:
                        part.parameter.grad = self.grads[part.parameter]
                    else:
                        stack.enter_context(self._as_plain_parameter(part, staged))
                if not isinstance(factor, Tensor):
                    gradients.scale(parameters, factor)
            if parts:
                with self._found_inf(factor) if isinstance(factor, Tensor) else nullcontext():
                    self._call_optimizer(parameters)

    @contextmanager
    def _found_inf(self, factor: Tensor) -> Iterator[None]:
        """Speaks to a fused optimizer as `GradScaler` does. Given a scale, it would write every gradient back."""
        attributes = vars(self.optimizer)
        attributes.update(grad_scale=factor.reciprocal() if self.rescales else None, found_inf=factor.isnan().float())
        try:
            yield
        finally:
            del attributes["grad_scale"], attributes["found_inf"]

    def _call_optimizer(self, parameters: set[Tensor]) -> None:
        """If it runs out of memory before it has changed anything, the step can still be retried."""
        optimizer, state, before = self.optimizer, self.optimizer.state, None
        # A fused kernel allocates nothing once its state exists.
        if not (self.committed or (self.skips_on_device and len(state) >= len(parameters))):
            existing = {parameter: state[parameter] for parameter in parameters if state.get(parameter)}
            before = _versions(parameters, existing)
        self.committed = True
        try:
            with only(optimizer, parameters) if len(self.layout.buckets) > 1 else nullcontext():
                step_with(optimizer, _refuse_closure if self.layout.facts.may_call_closure else None)
        except torch.OutOfMemoryError:
            # Writes through `.data` leave no mark, and only torch's own optimizers are known to make none.
            trusted = any(cls.__module__.startswith("torch.optim.") for cls in type(optimizer).__mro__[:-2])
            if trusted and before is not None and _versions(parameters, existing) == before:
                for parameter in parameters.difference(existing):
                    state.pop(parameter, None)
                self.committed = False
            raise

    @contextmanager
    def _as_plain_parameter(self, part: Part, staged: StagedTensors) -> Iterator[None]:
        """Puts the part's fp32 weight, gradient and state in its parameter's place, and then stores the result."""
        parameter, data, state = part.parameter, part.parameter.data, self.optimizer.state[part.parameter]
        stored = {key: staged.get((part, key), part.of(v)) for key, v in movable_state(state, parameter).items()}
        plain = packing.unpacked(state | stored, self.device, part.blocks)
        if not part.last:
            plain |= {key: v.clone() for key, v in plain.items() if key not in stored and isinstance(v, Tensor)}
        weight, master, grad = self._tensors(part, staged)
        try:
            self.optimizer.state[parameter] = plain
            parameter.data = weight if master is None else join(weight, master)
            parameter.grad = grad.to(parameter.dtype)
            del grad
            yield
            if master is not None:
                split(parameter.data, weight, master, self._updates)
            elif parameter.data_ptr() != weight.data_ptr():  # Some optimizers assign to `.data`.
                weight.copy_(parameter.data)
            self._store_state(part, state, stored, self.weights.offloaded.get(parameter, data))
        finally:
            parameter.grad, parameter.data, self.optimizer.state[parameter] = None, data, state
        if part.last:
            state.update(self._next_state.pop(parameter))

    @torch.no_grad()
    def _store_state(self, part: Part, old: dict[str, Any], stored: dict[str, Tensor], whole: Tensor) -> None:
        """`stored` has the part's rows of the `old` state. What is not there yet is made like the `whole` weight."""
        parameter, new = part.parameter, self._next_state.setdefault(part.parameter, {})
        offloaded, packed = parameter in self.layout.offloaded_state, parameter in self.layout.packed
        for key, value in self.optimizer.state[parameter].items():
            packs = packed and key in packing.SIGNED
            if not (is_movable(value, parameter) and (offloaded or packs or part.rows is not None)):
                new[key] = value
                continue
            if packs:
                if (name := packing.scales_key(key)) not in new:
                    new[name] = old[name] if name in old else value.new_zeros(packing.scales_shape(whole.numel()))
                codes = stored[key] if key in stored else torch.empty_like(value, dtype=torch.uint8)
                packing.pack(value, codes, part.blocks(new[name]), signed=packing.SIGNED[key], updates=self._updates)
                value = codes
            if key not in stored:
                if key not in new:
                    like = torch.empty_like(whole, dtype=value.dtype, device="meta")
                    new[key] = pinned_like(like) if offloaded else torch.empty_like(like, device=value.device)
                part.of(new[key]).copy_(value, non_blocking=True)
            elif value is not stored[key]:
                stored[key].copy_(value)


def _versions(parameters: set[Tensor], states: dict[Tensor, dict[str, Any]]) -> list[Any]:
    numbers = [value for state in states.values() for value in state.values() if isinstance(value, int | float)]
    return [numbers, [_torch.version(tensor) for tensor in tensors_in([*parameters, states])]]


def _refuse_closure() -> None:
    raise ValueError(
        "The optimizer has begun to call its closure, which its first steps did not, and this plan steps it on parts "
        "or copies of the weights. Make it call the closure from its first step, or pass fidelity='exact' and a "
        "budget that holds all gradients and state."
    )


class DryRunUpdater(Updater):
    def _reserve(self) -> None:
        layout, self.skips_on_device = self.layout, self.layout.fused
        self._observer: Callable[[Tensor, Tensor, float], None] | None = None
        held = [*state_tensors(self.optimizer), *(self.weights.masters[p] for p in layout.downcast)]
        missing = max(0, layout.resident_bytes - bytes_on(self.device, held))
        self._reserved = list(map(self._allocate, [missing + self._lag_bytes, *[layout.slot_bytes] * layout.slots]))

    def only_observe(self, observer: Callable[[Tensor, Tensor, float], None]) -> None:
        """Takes no memory, and shows each gradient with its factor to `observer`."""
        self._reserved, self._observer, self.skips_on_device = [], observer, False

    def close(self) -> None:
        super().close()
        self._reserved.clear()

    def step_with_closure(self, closure: Callable[[], Any]) -> None:
        temporaries = self._allocate(self.layout.temporary_bytes[0])
        closure()
        del temporaries
        self.step(0, 1.0)

    def _update(self, index: int, parts: list[Part], staged: StagedTensors, factor: Factor) -> None:
        if self._observer is not None:
            for parameter in (part.parameter for part in parts if part.last):
                self._observer(parameter, self.grads[parameter], float(factor))
            return
        if self.layout.facts.needs_graph:  # Such an optimizer differentiates the gradients.
            live = {p: grad for p, grad in self.grads.items() if grad.requires_grad}
            directions = [grad.detach().clone() for grad in live.values()]
            torch.autograd.grad(list(live.values()), list(live), directions, retain_graph=True, allow_unused=True)
            del directions
        self._allocate(self.layout.temporary_bytes[index])

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)
