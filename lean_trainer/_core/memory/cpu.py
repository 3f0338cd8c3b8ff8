"""The CPU's meter: live tensor bytes, followed storage by storage."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.memory.meter import Held, Meter, Reading
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.memory.storages import new_storages, storages_of, tensors_in

#: With this much room left, predicting an operator's output is not worth its time.
_PLENTY = 4 << 30
_MARGIN = 0.005
_FAR_BELOW = 16


class CpuMeter(Meter):
    def __init__(self, budget: int, held: Held, beside: Held = tuple) -> None:
        """The tensors `beside` the engine's own, such as a moving average, count too."""
        self.budget, self._held, self._beside = budget, held, beside
        self.live = 0
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._reading = Reading()
        self._limit: int | None = None
        self._counting = True

    def room_in(self, budget: int) -> int:
        return int(budget * (1 - _MARGIN))

    @contextmanager
    def session(self) -> Iterator[None]:
        self.peak = 0
        try:
            yield
        finally:
            self._storages.clear()
            self.live = 0

    def measure(self, limit: int | None) -> AbstractContextManager[Reading]:
        self.refresh()
        return self._follow(limit)

    @contextmanager
    def _follow(self, limit: int | None) -> Iterator[Reading]:
        self._reading = Reading()
        for tensor in (*self._held(), *self._beside()):
            for storage in storages_of(tensor):
                self._count(storage)
        with self._set("_limit", limit), _Counter(self):
            self._note_peak()
            yield self._reading

    def watch(self, *, enforce: bool = True, familiar: bool = False) -> AbstractContextManager[Reading]:
        # Counting slows small operators down, so it stops where the budget is in no danger.
        if familiar and self.peak <= self.budget // _FAR_BELOW:
            return nullcontext(Reading())
        return self._follow(self.budget if enforce else None)

    def foreign_bytes(self) -> int:
        own = {_torch.storage_id(s) for tensor in self._held() for s in storages_of(tensor)}
        return sum(size for key, (_, size) in list(self._storages.items()) if key not in own)

    def recount(self, tensors: Iterable[Tensor]) -> None:
        for storage in (storage for tensor in tensors for storage in storages_of(tensor)):
            self._count(storage)

    def committed(self) -> AbstractContextManager[None]:
        return self._set("_limit", None)

    def paused(self) -> AbstractContextManager[None]:
        return self._set("_counting", False)

    @contextmanager
    def _set(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._counting:
            return op(*args, **kwargs)
        if self._limit is not None and self._limit - self.live < _PLENTY:
            # An allocator refuses before it allocates, and so must this.
            self._refuse_above(self.live + _predicted_bytes(op, args, kwargs))
        result = op(*args, **kwargs)
        unknown = False
        for tensor in tensors_in(result):
            for storage in storages_of(tensor):
                if _torch.storage_id(storage) in self._storages:
                    self._count(storage)  # An operator may resize a storage that it was given.
                else:
                    unknown = True
        if unknown:
            for _, storage in new_storages(op, (args, kwargs), result):
                self._count(storage)
        self._note_peak()
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = _torch.storage_id(storage)
        if key in self._storages:
            ref, counted = self._storages[key]
        elif storage.device.type == "cpu":
            ref, counted = weakref.ref(storage, lambda _: self._forget(key)), 0
        else:
            return
        self._storages[key] = (ref, storage.nbytes())
        self.live += storage.nbytes() - counted

    def _forget(self, key: int) -> None:
        if key in self._storages:
            self.live -= self._storages.pop(key)[1]

    def _note_peak(self) -> None:
        if self.live > self._reading.peak:
            self._reading.peak = self.live
            self.peak = max(self.peak, self.live)
            self._refuse_above(self.live)

    def _refuse_above(self, needed: int) -> None:
        if self._limit is not None and needed > self._limit:
            raise torch.OutOfMemoryError(
                f"Live tensors would take {format_bytes(needed)}; the limit is {format_bytes(self._limit)}."
            )


class _Counter(_torch.DispatchMode):
    supports_higher_order_operators = True  # A compiled backward pass replays random draws with one.

    def __init__(self, meter: CpuMeter) -> None:
        super().__init__()
        self._meter = meter

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._meter.run(op, args, kwargs or {})


_predicted: dict[Any, int] = {}


def _predicted_bytes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """What an operator will allocate, from a run on the meta device; 0 where its data decides."""
    try:
        key = (op, _signature(args), _signature(list(kwargs.items())))
        if key not in _predicted:
            if len(_predicted) > 50_000:
                _predicted.clear()
            _predicted[key] = 0
            if _torch.op_allocates(op) and ("device" in kwargs or list(tensors_in(args))):
                with _torch.unobserved():
                    inputs = _on_meta(args), {k: _on_meta(v) for k, v in kwargs.items() if k != "generator"}
                    if "device" in kwargs:
                        inputs[1]["device"] = torch.device("meta")
                    result = op(*inputs[0], **inputs[1])
                    _predicted[key] = sum(s.nbytes() for _, s in new_storages(op, inputs, result))
            if _torch.op_name(op) == "mkldnn_rnn_layer":
                _predicted[key] += _lstm_workspace(*args[0].shape, hidden=args[2].shape[1])
        return _predicted[key]
    except Exception:
        return 0


def _lstm_workspace(length: int, rows: int, features: int, *, hidden: int) -> int:
    """oneDNN returns about this much beside an LSTM's output, and the meta kernel leaves it out."""
    gates, cell, state = (-(-width // 16) * 16 for width in (4 * hidden, hidden, max(features, hidden)))
    return int(4.16 * rows * (length * (gates + cell) + 2 * (length + 1) * (3 * state + 2 * cell)))


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    return None if isinstance(value, torch.Generator) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_on_meta(item) for item in value]
    return value
