"""Brings a weight to the device for each operator that uses it, from the host or from another rank.

In a step such a parameter is a stand-in on the card that holds no data. Every torch call gets a fresh copy in
its place, wherever in the model the call is, and the copy's gradient flows to the parameter as usual.
"""

import functools
import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lean_trainer import _torch
from lean_trainer._batches import map_leaves
from lean_trainer._errors import Unsuitable
from lean_trainer._guards import fetching_weights, named_arguments, written_tensors
from lean_trainer._memory import link
from lean_trainer._memory.storages import storage_ids, tensors_in
from lean_trainer._optim.true_weights import as_stored
from lean_trainer._optim.weights import Weights
from lean_trainer.strategies._fetching import Fetch, FetchForHook, Shares
from lean_trainer.strategies._holding import holding
from lean_trainer.strategies._weight_sources import Source

#: Most calls have only such arguments, and so no weight.
_PLAIN = frozenset({Tensor, int, float, bool, str, type(None), torch.dtype, torch.device})
#: What a stand-in answers itself.
_ABOUT = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "is_cuda", "is_cpu",
    "is_meta", "is_sparse", "is_nested", "is_quantized", "_version", "nbytes", "itemsize", "size", "dim", "numel",
    "nelement", "element_size", "is_floating_point", "is_complex", "is_inference", "get_device", "requires_grad_",
    "register_hook", "__len__", "__hash__",
})  # fmt: skip


class WeightStream(TorchFunctionMode):
    """`window` is how many bytes may be on their way ahead of their use."""

    def __init__(
        self, weights: Weights, names: Mapping[Tensor, str], source: Source, device: torch.device, window: int
    ) -> None:
        super().__init__()
        self._weights, self._names, self._device, self._window = weights, names, device, window
        self.shares = Shares(window if link.is_remote(device) else math.inf)
        self._for_hook = False
        self._source = source
        self._live: weakref.WeakValueDictionary[Tensor, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._owners: dict[int, Tensor] = {}
        #: The order of the last pass's fetches foretells this one's.
        self._foretold: deque[Tensor] = deque()
        self._fetched: list[Tensor] = []
        self._ahead: deque[tuple[Tensor, Tensor, Any]] = deque()
        self._lent: deque[Tensor] = deque(maxlen=4)

    @contextmanager
    def forward_pass(self, *, checking: bool = False) -> Iterator[None]:
        self.forget()
        self._foretold, self._fetched = deque(self._fetched), []
        with self, _Writes(self) if checking else nullcontext():
            yield

    @contextmanager
    def pass_of_a_hook(self) -> Iterator[None]:
        """Between steps the parameters show their values on the host, and the hook may go on to write to them."""
        with as_stored(), self._fetching_for_a_hook():
            yield

    @contextmanager
    def _fetching_for_a_hook(self) -> Iterator[None]:
        self._weights.make_whole()
        self._weights.conceal()
        self.forget()
        self._for_hook, self._foretold, fetched = True, deque(), list(self._fetched)
        try:
            with self, holding([self.hold]):
                yield
        finally:
            self._for_hook, self._fetched = False, fetched
            self.forget()
            self._source.settle()
            self._weights.reveal()

    @contextmanager
    def watching_stand_ins(self) -> Iterator[None]:
        """The backward pass can run Python too, and nothing there fetches a weight."""
        reads = _Reads({key: p for p in self._names if p in self._weights.away for key in storage_ids(p)})
        with reads:
            yield
        if reads.found:
            raise Unsuitable(
                self._source.strategy,
                "the backward pass reads it directly",
                modules=tuple(self._names[p] for p in reads.found),
            )

    def forget(self) -> None:
        """The weights may have been updated since any copy was made."""
        self._drop_ahead()
        self._live.clear()
        self._lent.clear()
        self.shares.clear()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _writes(func) or "out" in kwargs or kwargs.get("inplace"):  # Also to a view of a copy, or to its `.data`.
            self._refuse_writes(kwargs.get("out", args[:1]))
        if _PLAIN.issuperset(map(type, args)) and _PLAIN.issuperset(map(type, kwargs.values())):
            return func(*args, **kwargs)
        given = tensors_in((*args, *kwargs.values()))
        used = [tensor for tensor in given if type(tensor) is not Tensor and tensor in self._names]
        if not used:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        subject = getattr(func, "__self__", None) if name in ("__get__", "__set__") else func
        if getattr(subject, "__name__", "") in _ABOUT:
            return func(*args, **kwargs)
        if name == "__set__":
            raise self.refusal(used[0])
        copies = {parameter: self._copy_of(parameter) for parameter in dict.fromkeys(used)}
        if name == "data_ptr":  # A kernel is about to be launched on it.
            self._lent.extend(copies.values())

        def swap(leaf: Any) -> Any:
            return copies.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf

        if kwargs or any(isinstance(value, list | tuple | dict) for value in args):
            args, kwargs = map_leaves(swap, (args, kwargs))
        return func(*map(swap, args), **kwargs)

    def _refuse_writes(self, targets: Any) -> None:
        for tensor in () if self._for_hook else tensors_in(targets):
            owners = [tensor] if tensor in self._names else map(self.owner, storage_ids(tensor))
            for parameter in (owner for owner in owners if owner is not None):
                raise self.refusal(parameter)

    def _copy_of(self, parameter: Tensor) -> Tensor:
        if self._for_hook and parameter not in self._weights.away:
            return parameter
        if not self._for_hook:
            return Fetch.apply(parameter, self)
        anchor = torch.empty(0, device=self._device, requires_grad=parameter.requires_grad)
        return FetchForHook.apply(anchor, [parameter], self)

    def refusal(self, parameter: Tensor) -> Unsuitable:
        return Unsuitable(self._source.strategy, "the forward pass writes to it", modules=(self._names[parameter],))

    def owner(self, key: int) -> Tensor | None:
        return self._owners.get(key)

    def hold(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """What is saved of a weight is fetched again."""
        if tensor in self._names:  # A custom function has saved the stand-in itself.
            return functools.partial(self.fetch, tensor)
        parameter = next(filter(lambda p: p is not None, map(self.owner, storage_ids(tensor))), None)
        if parameter is None:
            return None
        layout: Any = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: self.fetch(parameter).as_strided(*layout)

    def fetch(self, parameter: Tensor) -> Tensor:
        # A copy that is made under inference mode may be used after it.
        with _torch.without_function_modes(), fetching_weights.set(), torch.inference_mode(False):
            storage = self._live.get(parameter)
            if storage is not None:
                with _torch.unobserved():
                    strides = self._source.like(self._home(parameter), "meta").stride()
                    return parameter.new_empty(0, device=self._device).set_(storage, 0, parameter.shape, strides)
            self._fetched.append(parameter)
            if not (self._ahead and self._ahead[0][0] is parameter):
                self._find_place(parameter)
            _, near, arrived = self._ahead.popleft()
            self._send_ahead()
            self._source.wait(arrived)
            if not self._weights.concealed:  # This is a hook's backward pass.
                self._source.settle()
            storage = self._live[parameter] = near.untyped_storage()
            key = _torch.storage_id(storage)
            self._owners[key] = parameter
            weakref.finalize(storage, self._owners.pop, key, None)
            return near

    def _find_place(self, parameter: Tensor) -> None:
        """This pass has left the last one's order, or the weight is too large to have been sent ahead."""
        self._foretold.extendleft(reversed([other for other, _, _ in self._ahead]))
        self._drop_ahead()
        if any(other is parameter for other in self._foretold):
            while self._foretold.popleft() is not parameter:
                pass
        self._send([parameter])

    def _send_ahead(self) -> None:
        room = self._window - sum(near.nbytes for _, near, _ in self._ahead)
        if room < self._source.least_refill * self._window:
            return
        due: dict[Tensor, None] = {}
        while self._foretold and (room := room - self._foretold[0].nbytes) >= 0:
            if self._foretold[0] in due:  # One sending has each weight once.
                self._send(due)
                due = {}
            due[self._foretold.popleft()] = None
        if due:
            self._send(due)

    def _home(self, parameter: Tensor) -> Tensor:
        return self._weights.away.get(parameter, parameter.data)

    def _send(self, parameters: Iterable[Tensor]) -> None:
        homes = {parameter: self._home(parameter) for parameter in parameters}
        sent = self._source.send(homes)
        self._ahead.extend((parameter, *sent[parameter]) for parameter in homes)

    def _drop_ahead(self) -> None:
        while self._ahead:
            self._source.wait(self._ahead.pop()[2])


@functools.lru_cache(maxsize=4096)
def _writes(func: Callable[..., Any]) -> bool:
    """Whether it changes its first argument."""
    name = getattr(func, "__name__", "")
    augmented = name.startswith("__i") and hasattr(operator, name) and name not in ("__index__", "__invert__")
    return augmented or name == "__setitem__" or (name.endswith("_") and name[-2] != "_" and name not in _ABOUT)


class _Reads(_torch.TorchDispatchMode):
    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self.found: set[Tensor] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _torch.op_name(op)
        if not (getattr(op, "is_view", False) or name.startswith("new_") or name.endswith("_like")):
            self.found.update(self._stand_ins[key] for key in storage_ids(args) & self._stand_ins.keys())
        return op(*args, **(kwargs or {}))


class _Writes(_torch.TorchDispatchMode):
    """A write to a copy would be lost."""

    def __init__(self, stream: WeightStream) -> None:
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for key in storage_ids(written_tensors(op, named_arguments(op, args, kwargs or {}))):
            if (parameter := self._stream.owner(key)) is not None:
                raise self._stream.refusal(parameter)
        return op(*args, **(kwargs or {}))
