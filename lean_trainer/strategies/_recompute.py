"""Drops what a block saves for backward, and makes it again from the block's inputs and its past.

`torch.utils.checkpoint` replays torch's generators and nothing else. A block also reads its attributes,
buffers, caches and other generators, and may write to them and to its input.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._batches import map_leaves
from lean_trainer._errors import OtherCode, Unsuitable
from lean_trainer._memory.storages import tensors_in
from lean_trainer._patching import Switch
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.places import Writes
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer._reach.stocktaker import Stocktaker
from lean_trainer.strategies._ambient import Ambient
from lean_trainer.strategies._holding import ChangedInPlace, Holder, hand_over

NAME = "checkpointing"
_OUTPUT_SAMPLES, _SAVED_SAMPLES = 128, 4


class InputChanged(Unsuitable):
    """A block can be run again only from a copy of the tensor at this position among its inputs."""

    position = 0


class TapeFailed(Unsuitable):
    """A taped stretch did something that the tape does not hold, such as call a custom function."""


@dataclass
class Recomputer:
    device: torch.device
    written: Writes
    #: Whether each block's second forward now runs to its end and is compared with the first.
    checking: Callable[[], bool]
    copy_inputs: frozenset[int]
    holders: Sequence[Holder] = ()
    switch: Switch = field(default_factory=Switch)
    stocktakers: dict[tuple[str, ...], Stocktaker] = field(default_factory=dict)
    _frames: "weakref.WeakSet[Frame]" = field(default_factory=weakref.WeakSet)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self.release()
        with self.switch.set():
            yield

    def release(self) -> None:
        """A cache among a block's inputs leads back to its frame through the graph, where no collector looks."""
        for frame in list(self._frames):
            vars(frame).clear()
        self._frames.clear()
        for stocktaker in self.stocktakers.values():
            if stocktaker.last and stocktaker.last.loose:  # It would keep the last pass's activations alive.
                stocktaker.forget_if_changed()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model gets a recomputer that is never switched on."""
        return Recomputer, (self.device, None, bool, frozenset())

    def run(
        self,
        names: tuple[str, ...],
        modules: Sequence[nn.Module],
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        if not (self.switch.on and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        frame = Frame(self, names, modules, function, (args, kwargs))
        with frame.recording():
            output = function(*args, **kwargs)
        frame.finish(output)
        return output


class _Handle:
    __slots__ = ("__weakref__", "frame", "outline", "tensor")

    def __init__(self, frame: "Frame", tensor: Tensor) -> None:
        self.frame = frame
        self.outline = _outline(tensor)
        self.tensor: Tensor | None = None


@dataclass
class _Parked:
    get: Callable[[], Tensor]
    trainable: bool


class _Enough(BaseException):
    """Ends a second forward pass once all that the first saved is back."""


def _unpack(handle: _Handle) -> Tensor:
    if handle.tensor is None:
        handle.frame.recompute()
    tensor, handle.tensor = handle.tensor, None
    assert tensor is not None
    return tensor


class Frame:
    def __init__(
        self,
        owner: Recomputer,
        names: tuple[str, ...],
        modules: Sequence[nn.Module],
        function: Callable[..., Any],
        inputs: Any,
        *,
        taped: bool = False,
    ) -> None:
        owner._frames.add(self)
        self._checking, self._taped = owner.checking(), taped
        self._owner, self._names, self._function = owner, names, function
        self._inputs: Any = _with_copies(inputs, owner.copy_inputs)
        self._versions: Sequence[int | None] = self._read_versions()
        if names not in owner.stocktakers:
            owner.stocktakers[names] = Stocktaker(lambda: dict(zip(names, modules, strict=True)), owner.written)
        with _torch.without_function_modes():
            (own,) = owner.stocktakers[names]()
            # Tensors among the inputs have checks of their own, and must stay free to leave the device.
            named = dict(enumerate(self._inputs[0])) | self._inputs[1]
            known = {id(tensor) for tensor in tensors_in(named) if tensor not in owner.written}
            given = Inventory({str(k): v for k, v in named.items() if id(v) not in known}, owner.written, known)
        self._past = Snapshot([own, given], owner.device, owner.written)
        self._parameters = own.parameters
        with _torch.without_function_modes():
            self._trainable = [p.requires_grad for p in self._parameters]
        self._ambient = Ambient(owner.device)
        self._handles: list[weakref.ref[_Handle]] = []
        self._samples: list[Tensor] = []

    def _read_versions(self) -> list[int]:
        with _torch.without_function_modes():
            return [_torch.version(tensor) for tensor in tensors_in(self._inputs)]

    def _pack(self, tensor: Tensor) -> _Handle:
        handle = _Handle(self, tensor)
        self._handles.append(weakref.ref(handle))
        if self._checking and tensor.requires_grad:  # Equal outputs may hide a branch that is weighted by zero.
            self._samples += sample_of(tensor, _SAVED_SAMPLES)
        return handle

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._owner.switch.set(False), torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            yield

    def take_inputs(self, inputs: Sequence[Tensor], versions: Sequence[int]) -> None:
        """For a tape, whose inputs are known only at its end. The snapshot looks after its buffers."""
        self._inputs = (tuple(inputs), {})
        self._versions = [None if self._past.has_copy_of(t) else mark for t, mark in zip(inputs, versions, strict=True)]

    def finish(self, output: Any) -> None:
        if self._checking:
            self._samples += sample_of(output, _OUTPUT_SAMPLES)
        if self._past.lost():
            raise OtherCode("a recomputed block has begun to write to a large tensor")
        self._owner.stocktakers[self._names].forget_if_changed()
        if self._owner.holders and not self._taped and self._read_versions() == self._versions:
            args, kwargs = self._inputs
            self._inputs = tuple(map(self._park, args)), {name: self._park(value) for name, value in kwargs.items()}

    def _park(self, value: Any) -> Any:
        get = hand_over(self._owner.holders, value) if type(value) is Tensor else None
        return value if get is None else _Parked(get, value.requires_grad)

    def _fetch_inputs(self) -> None:
        """Raises if an input is no longer what the first forward pass got."""
        versions = list(self._versions)
        args, kwargs = list(self._inputs[0]), dict(self._inputs[1])
        position = 0
        for home, key in (*((args, at) for at in range(len(args))), *((kwargs, name) for name in kwargs)):
            value = home[key]  # type: ignore[index]
            if isinstance(value, _Parked):
                try:
                    value = home[key] = value.get().detach().requires_grad_(value.trainable)  # type: ignore[index]
                except ChangedInPlace:
                    raise self._changed(position) from None
                versions[position] = None
            for tensor in tensors_in(value):
                if position < len(versions) and versions[position] not in (_torch.version(tensor), None):
                    raise self._changed(position)
                position += 1
        self._inputs, self._versions = (tuple(args), kwargs), versions

    def _changed(self, position: int) -> InputChanged:
        error = InputChanged(NAME, "its input is changed in place", modules=self._names)
        error.position = position
        return error

    def recompute(self) -> None:
        self._fetch_inputs()
        remaining = list(reversed(self._handles))
        samples: list[Tensor] = []

        def refill(tensor: Tensor) -> None:
            if not remaining:
                raise self._refusal("its second forward pass saves more than its first")
            if self._checking and tensor.requires_grad:
                samples.extend(sample_of(tensor, _SAVED_SAMPLES))
            handle = remaining.pop()()
            if handle is not None:
                if handle.outline != _outline(tensor):
                    raise self._refusal("its second forward pass has other shapes than its first")
                handle.tensor = tensor.detach()
            if not remaining and not self._checking:
                raise _Enough

        trainable_now = [p.requires_grad for p in self._parameters]
        try:
            _set_trainable(self._parameters, self._trainable)  # Switching an adapter changes these.
            with self._past.revisited(), self._ambient.entered(), self._owner.switch.set(False):
                args, kwargs = _with_copies(self._inputs, self._owner.copy_inputs)
                with torch.autograd.graph.saved_tensors_hooks(refill, self._refuse_backward):
                    output = self._function(*args, **kwargs)
        except _Enough:
            return
        finally:
            _set_trainable(self._parameters, trainable_now)
        if remaining or (self._checking and not agree(self._samples, samples + sample_of(output, _OUTPUT_SAMPLES))):
            raise self._refusal("its second forward pass differs from its first")

    def _refuse_backward(self, _: Any) -> Tensor:
        raise self._refusal("it differentiates inside its own forward pass")

    def _refusal(self, reason: str) -> Unsuitable:
        return (TapeFailed if self._taped else Unsuitable)(NAME, reason, modules=self._names)


def _outline(tensor: Tensor) -> Any:
    with _torch.without_function_modes():
        return None if tensor.is_nested else (tensor.shape, tensor.dtype)


def _set_trainable(parameters: Sequence[Tensor], flags: Sequence[bool]) -> None:
    for parameter, flag in zip(parameters, flags, strict=True):
        if parameter.requires_grad != flag:
            parameter.requires_grad_(flag)


def _with_copies(inputs: Any, positions: frozenset[int]) -> Any:
    chosen = {t for at, t in enumerate(tensors_in(inputs)) if at in positions and not isinstance(t, nn.Parameter)}
    if not chosen:
        return inputs
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) and leaf in chosen else leaf, inputs)


def sample_of(output: Any, count: int) -> list[Tensor]:
    """Evenly spread elements of each output, without a copy of the whole."""
    samples = []
    for tensor in tensors_in(output):
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
            places = torch.arange(0, tensor.numel(), (tensor.numel() // count) | 1, device=tensor.device)
            samples.append(tensor.detach().take(places))
    return samples


def agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Equal but for the order of atomic additions."""

    def close(a: Tensor, b: Tensor) -> bool:
        if torch.equal(a, b):
            return True
        if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
            return False
        a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
        return bool((a - b).abs().max() <= (0.05 if a.element_size() == 2 else 1e-4) * a.abs().max())

    return len(first) == len(second) and all(map(close, first, second))
