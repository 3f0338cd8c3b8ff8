"""Keeps activations on the host until the backward pass needs them."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory import link
from lean_trainer._core.memory.host import pinned_like
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.memory.storages import storage_ids
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profile import SMALLEST_OFFLOADED
from lean_trainer._planner.strategy import BuiltInStrategy, PlanSituation, Strategy
from lean_trainer._step.saved_tensors import ChangedInPlace
from lean_trainer._step.setup import StepSetup

#: The milder option offloads this share of what a plain pass saves.
_SHARE = 0.25
_LARGEST_CHUNK = 1 << 28


class OffloadActivations(BuiltInStrategy):
    """Copies what the forward pass saves, and the inputs of recomputed blocks, to the host and back."""

    name = "offload_activations"
    training_only = True
    conflicts = {"double_backward": "the forward pass reads what it has saved"}
    noop_reason = "there is no GPU, or no activation large enough to offload"

    def __init__(self) -> None:
        self._quota = 0.0

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        if link.is_accelerator(situation.device):
            if not situation.profiled.profile.trace.hooked:
                raise Unsuitable(self.name, "the model does not allow hooks on what it saves")
            if situation.profiled.profile.trace.overwritten:
                raise Unsuitable(self.name, "the forward pass writes to a tensor that it has saved")
            if total := situation.profiled.profile.offloading((), 1.0, math.inf).total:
                return [self.with_settings(_quota=quota) for quota in (_SHARE * total, math.inf)]
        return [self.with_settings(is_noop=True)]

    def estimate(self, cost: PlanCost) -> None:
        cost.activation_quota = self._quota

    def _effect(self) -> str:
        amount = "all" if self._quota == math.inf else f"the first {format_bytes(self._quota)} of"
        return f"offloads {amount} saved activations" if self._quota else ""

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        def region_call() -> object:
            return setup.compiler and setup.compiler.running

        offloader = ActivationOffloader(setup.state.models(), setup.device, self._quota, region_call)
        setup.forward_contexts.append(offloader.forward_pass)
        setup.holders.append(offloader.hold)
        stack.callback(offloader.close)


class _Arena:
    """Pinned chunks that are filled end to end, so that tensors of any sizes lock about their sum."""

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self._chunk = self._offset = 0

    def clear(self) -> None:
        self._chunk = self._offset = 0

    def take(self, size: int) -> list[Tensor]:
        parts = []
        while size:
            if self._chunk == len(self._chunks):
                length = min(max(size, sum(map(len, self._chunks)) // 8), _LARGEST_CHUNK)
                self._chunks.append(pinned_like(torch.empty(length, dtype=torch.uint8, device="meta")))
            parts.append(self._chunks[self._chunk][self._offset : self._offset + size])
            size, self._offset = size - len(parts[-1]), self._offset + len(parts[-1])
            if self._offset == len(self._chunks[self._chunk]):
                self._chunk, self._offset = self._chunk + 1, 0
        return parts


@dataclass(eq=False)
class _Offloaded:
    """One storage. It lives as long as autograd may ask for a view of it."""

    lane: link.Link
    on_host: list[Tensor]
    origin: "weakref.ref[torch.UntypedStorage]"
    version: int
    #: Its bytes, while they are being copied out and once they are being copied back.
    on_device: Tensor | None
    #: Shares the saved tensor's version counter while it is being copied out.
    alias: Tensor | None
    #: The events at the end of the two copies.
    stored: Any = None
    loaded: Any = None
    overwritten: bool = False

    def was_overwritten(self) -> bool:
        return self.overwritten if self.alias is None else _torch.version(self.alias) != self.version

    def __del__(self) -> None:
        if self.on_device is not None and self.stored is not None:
            self.lane.main.wait_event(self.loaded or self.stored)


#: Storages that leave together and come back together.
_Burst = list["weakref.ref[_Offloaded]"]


def _living(burst: _Burst) -> list[_Offloaded]:
    return [entry for reference in burst if (entry := reference())]


class ActivationOffloader:
    """Device memory is freed only after the compute stream has waited for the copy that uses it.

    A compiled region saves its tensors all at once, and asks for them all at once. `region_call` tells those apart.
    """

    def __init__(self, model: nn.Module, device: torch.device, quota: float, region_call: Callable[[], object]) -> None:
        self._model, self._device, self._quota, self._region_call = model, device, quota, region_call
        self._lane, self._arena = link.link_of(device, "activations"), _Arena()
        self._weights: set[int] | None = None
        self._entries: weakref.WeakValueDictionary[int, _Offloaded] = weakref.WeakValueDictionary()
        self._burst: _Burst = []
        self._previous: _Burst = []
        self._call: object = None
        self._bytes = 0

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._weights is None:
            with _torch.without_function_modes():
                self._weights = storage_ids([*self._model.parameters(), *self._model.buffers()])
        self._lane.main.wait_stream(self._lane.inbound)
        self._arena.clear()
        self._entries.clear()
        self._burst, self._previous, self._bytes = [], [], 0
        yield

    def close(self) -> None:
        """The next plan needs the host's memory before the garbage collector would free it."""
        self._arena = _Arena()

    def hold(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if not plain or tensor.device != self._device or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        key = _torch.storage_id(storage)
        if storage.nbytes() < SMALLEST_OFFLOADED or key in (self._weights or ()):
            return None
        entry, call = self._entries.get(key), self._region_call()
        if entry and (entry.origin() is not storage or entry.version != _torch.version(tensor)):
            entry = None
        if call is not self._call or (entry is None and call is None):
            self._end_burst()
        self._call = call
        if entry is None:
            if self._bytes >= self._quota:
                return None
            entry = self._entries[key] = self._copy_out(tensor, storage)
        layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return functools.partial(self._get, entry, self._burst, self._previous, *layout)

    def _copy_out(self, tensor: Tensor, storage: torch.UntypedStorage) -> _Offloaded:
        lane, alias = self._lane, tensor.detach()
        with _torch.unobserved():
            data = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            on_host = self._arena.take(len(data))
            entry = _Offloaded(lane, on_host, weakref.ref(storage), _torch.version(tensor), data, alias)
            pairs = list(zip(on_host, data.split([len(part) for part in on_host]), strict=True))
            entry.stored = lane.copy(lane.outbound, pairs, after=lane.mark(lane.main))
        self._burst.append(weakref.ref(entry))
        self._bytes += len(data)
        return entry

    def _end_burst(self) -> None:
        """Each burst of copies overlaps with compute until the next one starts."""
        for entry in _living(self._burst):
            self._lane.main.wait_event(entry.stored)
            entry.overwritten = entry.was_overwritten()
            entry.on_device = entry.alias = None
        if self._burst:
            self._burst, self._previous = [], self._burst

    def _get(self, entry: _Offloaded, burst: _Burst, previous: _Burst, dtype: torch.dtype, *layout: Any) -> Tensor:
        if entry.was_overwritten():
            raise ChangedInPlace
        with _torch.without_function_modes():
            data = self._copy_back(entry)
            for other in _living(burst and [*burst, *previous]):  # Backward will ask for these next.
                self._copy_back(other)
            self._lane.main.wait_event(entry.loaded or entry.stored)
            with _torch.unobserved():
                return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *layout)

    def _copy_back(self, entry: _Offloaded) -> Tensor:
        if entry.on_device is None:
            lane, lengths = self._lane, [len(part) for part in entry.on_host]
            entry.on_device = torch.empty(sum(lengths), dtype=torch.uint8, device=self._device)
            pairs = list(zip(entry.on_device.split(lengths), entry.on_host, strict=True))
            entry.loaded = lane.copy(lane.inbound, pairs, after=lane.mark(lane.main))
        return entry.on_device
