"""Drops what a block saves for backward, and makes it again from the block's inputs and its earlier state.

`torch.utils.checkpoint` restores torch's generators and nothing else. A block also reads its attributes,
buffers, caches and other generators, and may write to them and to its input.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lean_trainer._core import _torch
from lean_trainer._core.errors import GraphChanged, Unsuitable
from lean_trainer._core.guards import agree, sample_of
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.patching import Switch
from lean_trainer._core.state.reachable import ReachableState, StateTracker, Writes
from lean_trainer._core.state.snapshot import Snapshot
from lean_trainer._core.trees import map_leaves
from lean_trainer._step.saved_tensors import ChangedInPlace, ForwardSettings, Holder, hand_over
from lean_trainer.strategies.checkpointing.attention import KeptAttention

NAME = "checkpointing"
_OUTPUT_SAMPLES, _SAVED_SAMPLES = 128, 4
#: The modules of one block, by name.
Members = Mapping[str, nn.Module]
#: A call's arguments: the positional ones by index, and the others by name.
Inputs = dict[Any, Any]


class InputChanged(Unsuitable):
    """A block can be run again only from a copy of the tensor at this position among its inputs."""

    def __init__(self, position: int, modules: tuple[str, ...]) -> None:
        super().__init__(NAME, "its input is changed in place", modules=modules)
        self.position = position


class OpRangeFailed(Unsuitable):
    """An op range did something that its tape does not record, such as call a custom function."""


@dataclass
class Checkpointer:
    device: torch.device
    written: Writes
    #: Whether each block's second forward pass now runs to its end and is compared with the first.
    checking: Callable[[], bool]
    #: The positions of the input tensors that some block changes in place.
    copy_inputs: frozenset[int]
    holders: Sequence[Holder] = ()
    #: The model's weights, whose gradients a second forward pass must leave alone.
    weights: Sequence[Tensor] = ()
    switch: Switch = field(default_factory=Switch)
    trackers: dict[tuple[str, ...], StateTracker] = field(default_factory=dict)
    frames: "weakref.WeakSet[_Frame]" = field(default_factory=weakref.WeakSet)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self.release()
        with self.switch.set():
            yield

    def release(self) -> None:
        """A cache among a block's inputs leads back to its frame through the graph, a cycle that `gc` cannot see."""
        for frame in list(self.frames):
            vars(frame).clear()
        self.frames.clear()
        for tracker in self.trackers.values():
            if tracker.last and tracker.last.loose:  # It would keep the last pass's activations alive.
                tracker.forget_if_changed()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model gets a checkpointer that is never switched on."""
        return Checkpointer, (self.device, None, bool, frozenset())

    def run_module(
        self, name: str, keeps_attention: bool, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._run({name: module}, forward, args, kwargs, KeptAttention() if keeps_attention else None)

    def run_sequential(
        self, names: Mapping[nn.Module, str], stops: Mapping[int, int], module: nn.Sequential, _: Any, /, input: Any
    ) -> Any:
        """`stops` maps the first layer of each checkpointed range to its end."""
        layers, start = list(module), 0
        while start < len(layers):
            if start in stops:
                block = layers[start : stops[start]]
                input = self._run({names[m]: m for m in block}, functools.partial(_chain, block), (input,), {})
            else:
                input = layers[start](input)
            start = stops.get(start, start + 1)
        return input

    def _run(
        self, members: Members, function: Callable[..., Any], args: Any, kwargs: Any, kept: KeptAttention | None = None
    ) -> Any:
        if not (self.switch.on and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        function = functools.partial(kept.run, function) if kept else function
        frame = _Frame(self, members, function, dict(enumerate(args)) | kwargs)
        with frame.recording():
            output = function(*args, **kwargs)
        frame.finish(output)
        if self.holders:
            if kept:  # First, since the last to leave is the first to come back.
                kept.offload(self.holders)
            frame.offload_inputs()
        return output


def _chain(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


class _Saved:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "frame", "metadata", "tensor")

    def __init__(self, frame: "_Frame", tensor: Tensor) -> None:
        self.frame, self.metadata = frame, _metadata(tensor)
        self.tensor: Tensor | None = None

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.frame.recompute()
        tensor, self.tensor = self.tensor, None
        assert tensor is not None
        return tensor


@dataclass
class _OffloadedInput:
    get: Callable[[], Tensor]
    requires_grad: bool


class _StopRecomputing(BaseException):
    """Ends a second forward pass once all that the first saved is back."""


class _Frame:
    """One call of a block, with all that it takes to repeat it."""

    failure = Unsuitable

    def __init__(self, owner: Checkpointer, members: Members, function: Callable[..., Any], inputs: Inputs) -> None:
        owner.frames.add(self)
        self._owner, self._names, self._function, self._checking = owner, tuple(members), function, owner.checking()
        self._inputs = _with_copies(inputs, owner.copy_inputs)
        if self._names not in owner.trackers:
            owner.trackers[self._names] = StateTracker(lambda: members, owner.written)
        with _torch.without_function_modes():
            self._versions: list[int | None] = list(map(_torch.version, tensors_in(self._inputs)))
            (own,) = owner.trackers[self._names]()
            # Tensors among the inputs have checks of their own, and must stay free to leave the device.
            known = {id(tensor) for tensor in tensors_in(self._inputs) if tensor not in owner.written}
            others = {str(key): value for key, value in self._inputs.items() if id(value) not in known}
            given = ReachableState(others, owner.written, known)
            self._parameters, self._requires_grad = own.parameters, [p.requires_grad for p in own.parameters]
        self._past, self._ambient = Snapshot([own, given], owner.device, owner.written), ForwardSettings(owner.device)
        self._saved: list[weakref.ref[_Saved]] = []
        self._samples: list[Tensor] = []

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, tensor)
        self._saved.append(weakref.ref(saved))
        if self._checking and tensor.requires_grad:  # Equal outputs may hide a branch that is weighted by zero.
            self._samples += sample_of(tensor, _SAVED_SAMPLES)
        return saved

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._owner.switch.set(False), torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack):
            yield

    def take_inputs(self, inputs: Sequence[Tensor], versions: Sequence[int]) -> None:
        """For an op range, whose inputs are known only at its end. The snapshot looks after its buffers."""
        self._inputs = dict(enumerate(inputs))
        self._versions = [None if self._past.has_copy_of(t) else mark for t, mark in zip(inputs, versions, strict=True)]

    def finish(self, output: Any) -> None:
        if self._checking:
            self._samples += sample_of(output, _OUTPUT_SAMPLES)
        if self._past.lost():
            raise GraphChanged("a recomputed block has begun to write to a large tensor")
        self._owner.trackers[self._names].forget_if_changed()

    def offload_inputs(self) -> None:
        with _torch.without_function_modes():
            unchanged = list(map(_torch.version, tensors_in(self._inputs))) == self._versions
        for key, value in self._inputs.items():
            if unchanged and type(value) is Tensor and (get := hand_over(self._owner.holders, value)):
                self._inputs[key] = _OffloadedInput(get, value.requires_grad)

    def _fetch_inputs(self) -> None:
        """Raises if an input is no longer what the first forward pass got."""
        versions, position = self._versions, 0
        for key, value in self._inputs.items():
            if isinstance(value, _OffloadedInput):
                try:
                    value = self._inputs[key] = value.get().detach().requires_grad_(value.requires_grad)
                except ChangedInPlace:
                    raise InputChanged(position, self._names) from None
                versions[position] = None
            for tensor in tensors_in(value):
                if position < len(versions) and versions[position] not in (_torch.version(tensor), None):
                    raise InputChanged(position, self._names)
                position += 1

    def recompute(self) -> None:
        self._fetch_inputs()
        remaining = list(reversed(self._saved))
        samples: list[Tensor] = []

        def refill(tensor: Tensor) -> None:
            if not remaining:
                self._refuse("its second forward pass saves more than its first")
            if self._checking and tensor.requires_grad:
                samples.extend(sample_of(tensor, _SAVED_SAMPLES))
            if (saved := remaining.pop()()) is not None:
                if saved.metadata != _metadata(tensor):
                    self._refuse("its second forward pass has other shapes than its first")
                saved.tensor = tensor.detach()
            if not remaining and not self._checking:
                raise _StopRecomputing

        def unpack(_: Any) -> Tensor:
            self._refuse("it differentiates inside its own forward pass")

        requires_grad_now = [parameter.requires_grad for parameter in self._parameters]
        gradients = _gradient_marks(self._owner.weights) if self._checking else None
        try:
            self._set_requires_grad(self._requires_grad)  # Switching an adapter changes these.
            with self._past.revisited(), self._ambient.entered(), self._owner.switch.set(False):
                kwargs = dict(_with_copies(self._inputs, self._owner.copy_inputs))
                args = [kwargs.pop(key) for key in self._inputs if isinstance(key, int)]
                with torch.autograd.graph.saved_tensors_hooks(refill, unpack):
                    output = self._function(*args, **kwargs)
        except _StopRecomputing:
            return
        finally:
            self._set_requires_grad(requires_grad_now)
        if remaining or (self._checking and not agree(self._samples, samples + sample_of(output, _OUTPUT_SAMPLES))):
            self._refuse("its second forward pass differs from its first")
        if self._checking and gradients != _gradient_marks(self._owner.weights):
            self._refuse("its second forward pass changes a gradient")

    def _set_requires_grad(self, flags: Sequence[bool]) -> None:
        for parameter, flag in zip(self._parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)

    def _refuse(self, reason: str) -> NoReturn:
        raise self.failure(NAME, reason, modules=self._names)


def _metadata(tensor: Tensor) -> Any:
    with _torch.without_function_modes():
        return None if tensor.is_nested and tensor.layout is torch.strided else (tensor.shape, tensor.dtype)


def _gradient_marks(weights: Sequence[Tensor]) -> list[tuple[int, int] | None]:
    with _torch.without_function_modes():
        return [None if (grad := weight.grad) is None else (id(grad), _torch.version(grad)) for weight in weights]


def _with_copies(inputs: Inputs, positions: frozenset[int]) -> Inputs:
    chosen = {t for at, t in enumerate(tensors_in(inputs)) if at in positions and not isinstance(t, nn.Parameter)}
    if not chosen:
        return inputs
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) and leaf in chosen else leaf, inputs)


@dataclass(eq=False)
class OpRanges:
    """Checkpoints ranges of a module's own code, such as `x = F.relu(norm(conv(x)))` in a loop.

    Each runs from the call of one child to that of another, or to the end. No module holds such a range, so there is
    nothing to call again. Its torch calls are recorded on a tape instead.
    """

    owner: Checkpointer
    #: Each range by its first child.
    ranges: Mapping[nn.Module, Members]
    _in_parent: bool = False
    _open: "tuple[_Frame, _Tape, ExitStack] | None" = None

    def run_parent(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._in_parent = self.owner.switch.on
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_parent = False
            self._close()

    def run_border(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._close()
        if self._in_parent and module in self.ranges and self.owner.switch.on and torch.is_grad_enabled():
            tape, stack = _Tape(self.owner), ExitStack()
            frame = _Frame(self.owner, self.ranges[module], tape.replay, {})
            frame.failure = OpRangeFailed
            stack.enter_context(frame.recording())
            self._open = frame, stack.enter_context(tape), stack
        return forward(*args, **kwargs)

    def _close(self) -> None:
        if self._open is not None:
            (frame, tape, stack), self._open = self._open, None
            stack.close()
            frame.take_inputs(tape.inputs, tape.versions)
            frame.finish(tape.output)
            tape.output, tape.inputs = None, []


class _Slot:
    """Stands for a tensor on the tape."""

    last_use = -1


class _TapeEntry(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    reads: list[_Slot]
    results: list[_Slot]
    grad_enabled: bool
    autocast: torch.dtype | None


class _Tape(TorchFunctionMode):
    def __init__(self, owner: Checkpointer) -> None:
        self._device_type, self._copied, self._keeps_output = owner.device.type, owner.copy_inputs, owner.checking()
        self._slots = WeakIdKeyDictionary()
        self._entries: list[_TapeEntry] = []
        self._input_slots: list[_Slot] = []
        self.inputs: list[Tensor] = []
        self.versions: list[int] = []
        self.output: Any = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outside = [t for t in dict.fromkeys(tensors_in((args, kwargs))) if t not in self._slots]
        numbered = enumerate(outside, len(self.inputs))
        kept = [t.clone() if at in self._copied and not isinstance(t, nn.Parameter) else t for at, t in numbered]
        versions = [_torch.version(tensor) for tensor in kept]
        result = func(*args, **kwargs)
        outputs = list(tensors_in(result))
        if not outputs and func is not Tensor.__setitem__:
            return result
        self._input_slots += [self._slots.setdefault(tensor, _Slot()) for tensor in outside]
        self.inputs += kept
        self.versions += versions
        reads = [self._slots[tensor] for tensor in tensors_in((args, kwargs))]
        for slot in reads:
            slot.last_use = len(self._entries)
        arguments = map_leaves(lambda leaf: self._slots[leaf] if isinstance(leaf, Tensor) else leaf, (args, kwargs))
        results = [self._slots.setdefault(tensor, _Slot()) for tensor in outputs]
        autocast = torch.get_autocast_dtype(self._device_type) if torch.is_autocast_enabled(self._device_type) else None
        self._entries.append(_TapeEntry(func, arguments, reads, results, torch.is_grad_enabled(), autocast))
        self.output = result if self._keeps_output else None
        return result

    def replay(self, *inputs: Tensor) -> Any:
        values, result = dict(zip(self._input_slots, inputs, strict=True)), None
        for index, entry in enumerate(self._entries):
            args, kwargs = map_leaves(lambda leaf: values[leaf] if type(leaf) is _Slot else leaf, entry.arguments)
            del result
            autocast = torch.autocast(self._device_type, entry.autocast, enabled=entry.autocast is not None)
            with torch.set_grad_enabled(entry.grad_enabled), autocast:
                result = entry.function(*args, **kwargs)
            values.update(zip(entry.results, tensors_in(result), strict=True))
            for slot in (*entry.reads, *entry.results):
                if slot.last_use <= index:
                    values.pop(slot, None)
        return result
