"""Recomputes stretches of a module's own code, such as `x = F.relu(norm(conv(x)))` in a loop.

No module holds such a stretch, so there is nothing to call again. Its torch calls are taped instead.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lean_trainer import _torch
from lean_trainer._batches import map_leaves
from lean_trainer._memory.storages import tensors_in
from lean_trainer.strategies._recompute import Frame, Recomputer


class _Slot:
    """Stands for a tensor on the tape."""

    last_use = -1


class _Entry(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    reads: list[_Slot]
    results: list[_Slot]
    grad: bool
    autocast: torch.dtype | None


class _Tape(TorchFunctionMode):
    def __init__(self, owner: Recomputer) -> None:
        super().__init__()
        self._device_type, self._copied, self._keeps_output = owner.device.type, owner.copy_inputs, owner.checking()
        self._slots = WeakIdKeyDictionary()
        self._entries: list[_Entry] = []
        self._input_slots: list[_Slot] = []
        self.inputs: list[Tensor] = []
        self.versions: list[int] = []
        self.output: Any = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outside = [t for t in dict.fromkeys(tensors_in((args, kwargs))) if t not in self._slots]
        kept = [
            t.clone() if at in self._copied and not isinstance(t, nn.Parameter) else t
            for at, t in enumerate(outside, len(self.inputs))
        ]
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
        narrow = torch.is_autocast_enabled(self._device_type)
        autocast = torch.get_autocast_dtype(self._device_type) if narrow else None
        self._entries.append(_Entry(func, arguments, reads, results, torch.is_grad_enabled(), autocast))
        self.output = result if self._keeps_output else None
        return result

    def replay(self, *inputs: Tensor) -> Any:
        values = dict(zip(self._input_slots, inputs, strict=True))
        result = None
        for index, entry in enumerate(self._entries):
            args, kwargs = map_leaves(lambda leaf: values[leaf] if type(leaf) is _Slot else leaf, entry.arguments)
            del result
            autocast = torch.autocast(self._device_type, entry.autocast, enabled=entry.autocast is not None)
            with torch.set_grad_enabled(entry.grad), autocast:
                result = entry.function(*args, **kwargs)
            values.update(zip(entry.results, tensors_in(result), strict=True))
            for slot in (*entry.reads, *entry.results):
                if slot.last_use <= index:
                    values.pop(slot, None)
        return result


class Stretches:
    """The stretches in one parent. Each runs from the call of one child to that of another, or to the end."""

    def __init__(self, owner: Recomputer, members: Mapping[nn.Module, Mapping[str, nn.Module]]) -> None:
        self._owner = owner
        self._members = members
        self._inside = False
        self._open: tuple[Frame, _Tape, ExitStack] | None = None

    def parent(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._inside = self._owner.switch.on
        try:
            return forward(*args, **kwargs)
        finally:
            self._inside = False
            self._close()

    def border(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._close()
        if self._inside and module in self._members and self._owner.switch.on and torch.is_grad_enabled():
            members, tape, stack = self._members[module], _Tape(self._owner), ExitStack()
            frame = Frame(self._owner, tuple(members), list(members.values()), tape.replay, ((), {}), taped=True)
            stack.enter_context(frame.recording())
            stack.enter_context(tape)
            self._open = frame, tape, stack
        return forward(*args, **kwargs)

    def _close(self) -> None:
        if self._open is not None:
            (frame, tape, stack), self._open = self._open, None
            stack.close()
            frame.take_inputs(tape.inputs, tape.versions)
            frame.finish(tape.output)
            tape.output, tape.inputs = None, []
