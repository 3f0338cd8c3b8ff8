"""Drops what a block saves for backward, and makes it again from the block's inputs and its past.

`torch.utils.checkpoint` replays torch's generators and nothing else. A block also reads its attributes,
buffers, caches and other generators, and may write to them and to its input.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable
from lean_trainer._memory.storages import tensors_in
from lean_trainer._patching import Switch
from lean_trainer._snapshot import Snapshot
from lean_trainer.strategies._ambient import Ambient

NAME = "checkpointing"
#: The reason given for a block that must be run again with a copy of its input.
WRITES_INPUT = "it writes to its input"
_SAMPLES = 256


@dataclass
class Recomputer:
    device: torch.device
    written: dict[int, Any]
    #: In a trial, each block's second forward runs to its end and is compared with the first.
    checking: bool
    copy_inputs: frozenset[str]
    switch: Switch = field(default_factory=Switch)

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
        frame = _Frame(self, names, modules, function, (args, kwargs))
        with self.switch.set(False), torch.autograd.graph.saved_tensors_hooks(frame.pack, _unpack):
            output = function(*args, **kwargs)
        frame.finish(output)
        return output


class _Handle:
    __slots__ = ("__weakref__", "frame", "outline", "tensor")

    def __init__(self, frame: "_Frame", tensor: Tensor) -> None:
        self.frame = frame
        self.outline = _outline(tensor)
        self.tensor: Tensor | None = None


class _Enough(BaseException):
    """Ends a second forward pass once all that the first saved is back."""


def _unpack(handle: _Handle) -> Tensor:
    if handle.tensor is None:
        handle.frame.recompute()
    tensor, handle.tensor = handle.tensor, None
    assert tensor is not None
    return tensor


class _Frame:
    def __init__(
        self,
        owner: Recomputer,
        names: tuple[str, ...],
        modules: Sequence[nn.Module],
        function: Callable[..., Any],
        inputs: Any,
    ) -> None:
        self._owner, self._names, self._function = owner, names, function
        self._copies = names[0] in owner.copy_inputs
        self._inputs = _map_tensors(_copy, inputs) if self._copies else inputs
        self._versions = self._read_versions()
        self._past = Snapshot([*modules, self._inputs], owner.device, owner.written)
        self._parameters = [p for module in modules for p in module.parameters()]
        self._trainable = [p.requires_grad for p in self._parameters]
        self._ambient = Ambient(owner.device)
        self._handles: list[weakref.ref[_Handle]] = []
        self._samples: list[Tensor] = []

    def _read_versions(self) -> list[int]:
        return [_torch.version(tensor) for tensor in tensors_in(self._inputs)]

    def pack(self, tensor: Tensor) -> _Handle:
        handle = _Handle(self, tensor)
        self._handles.append(weakref.ref(handle))
        return handle

    def finish(self, output: Any) -> None:
        if self._owner.checking:
            self._samples = _sample(output)

    def recompute(self) -> None:
        if any(now != then for now, then in zip(self._read_versions(), self._versions, strict=False)):
            raise self._refusal(WRITES_INPUT)
        remaining = list(reversed(self._handles))

        def refill(tensor: Tensor) -> None:
            if not remaining:
                raise self._refusal("its second forward pass saves more than its first")
            handle = remaining.pop()()
            if handle is not None:
                if handle.outline != _outline(tensor):
                    raise self._refusal("its second forward pass has other shapes than its first")
                handle.tensor = tensor.detach()
            if not remaining and not self._owner.checking:
                raise _Enough

        trainable_now = [p.requires_grad for p in self._parameters]
        try:
            _set_trainable(self._parameters, self._trainable)  # Switching an adapter changes these.
            with self._past.revisited(), self._ambient.entered(), self._owner.switch.set(False):
                args, kwargs = _map_tensors(_copy, self._inputs) if self._copies else self._inputs
                with torch.autograd.graph.saved_tensors_hooks(refill, self._refuse_backward):
                    output = self._function(*args, **kwargs)
        except _Enough:
            return
        finally:
            _set_trainable(self._parameters, trainable_now)
        if remaining or not _agree(self._samples, _sample(output)):
            raise self._refusal("its second forward pass differs from its first")

    def _refuse_backward(self, _: Any) -> Tensor:
        raise self._refusal("it differentiates inside its own forward pass")

    def _refusal(self, reason: str) -> Unsuitable:
        return Unsuitable(NAME, reason, modules=self._names)


def _outline(tensor: Tensor) -> Any:
    return None if tensor.is_nested else (tensor.shape, tensor.dtype)


def _set_trainable(parameters: Sequence[Tensor], flags: Sequence[bool]) -> None:
    for parameter, flag in zip(parameters, flags, strict=True):
        if parameter.requires_grad != flag:
            parameter.requires_grad_(flag)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return value


def _copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def _sample(output: Any) -> list[Tensor]:
    """Evenly spread elements of each output, without a copy of the whole."""
    samples = []
    for tensor in tensors_in(output):
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
            places = torch.arange(0, tensor.numel(), (tensor.numel() // _SAMPLES) | 1, device=tensor.device)
            samples.append(tensor.detach().take(places))
    return samples


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Equal but for the order of atomic additions."""

    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
            return torch.equal(a, b)
        a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
        return bool(
            (a - b).abs().max() <= (4 if a.element_size() == 2 else 32) * torch.finfo(a.dtype).eps * a.abs().max()
        )

    return len(first) == len(second) and all(map(close, first, second))
