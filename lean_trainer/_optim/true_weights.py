"""Shows the user's code the weights that a plain loop would have, whatever format and place a plan keeps them in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.tensors import HOST, SIXTEEN_BITS, slices
from lean_trainer._core.trees import map_leaves
from lean_trainer._optim import gradients, values
from lean_trainer._optim.weights import Weights

_METADATA = ("shape", "ndim", "layout", "device", "is_cuda", "is_cpu", "is_sparse", "is_meta")
#: The functions that need no value of a weight.
_VALUE_FREE = {
    *(getattr(Tensor, name).__get__ for name in (*_METADATA, "requires_grad", "is_leaf", "grad", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.is_complex),
    *(Tensor.requires_grad.__set__, Tensor.requires_grad_, Tensor.__hash__, Tensor.__len__),  # type: ignore[attr-defined]
}
_GET_DTYPE, _SET_GRAD = Tensor.dtype.__get__, Tensor.grad.__set__  # type: ignore[attr-defined, union-attr]
_ALIASES = {Tensor.data.__get__, Tensor.data.__set__, Tensor.detach}  # type: ignore[attr-defined]
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class TrueWeights(TorchFunctionMode):
    """Upcasts a 16-bit weight to its fp32 value when it is first touched, and downcasts it again afterwards.

    A sharded weight is gathered in the same way.
    Beyond `allowance` bytes, those to which no other tensor refers are downcast early.
    """

    def __init__(self, weights: Weights, allowance: Callable[[], int]) -> None:
        super().__init__()
        self._weights, self._allowance = weights, allowance
        #: For each weight that is now fp32: its 16-bit data, and its storage's use count before the user's code ran.
        self._upcast: dict[Tensor, tuple[Tensor, int]] = {}
        self._checksums: dict[Tensor, int] = {}
        self._bytes = self._hidden = self._shown = 0

    @property
    def is_hidden(self) -> bool:
        return bool(self._hidden)

    @contextmanager
    def shown(self) -> Iterator[None]:
        weights = self._weights
        if not (weights.shards.shapes or (weights.is_arranged and (weights.masters or weights.offloaded))):
            yield
            return
        hidden, self._hidden = self._hidden, 0
        try:
            self._shown += 1
            self._show_shapes()
            with nullcontext() if self in _torch.function_modes() else _torch.beneath_other_modes(self):
                yield
        finally:
            self._hidden += hidden
            self._shown -= 1
            self._downcast(list(self._upcast))
            self._show_shapes()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For a hook that hands the model back to the trainer."""
        self._downcast(list(self._upcast))
        self._hidden += 1
        try:
            self._show_shapes()
            yield
        finally:
            self._hidden -= 1
            self._show_shapes()

    def _show_shapes(self) -> None:
        self._weights.shards.show(whole=self._shown > 0 and not self._hidden)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._hidden or func in _VALUE_FREE:
            return func(*args, **kwargs)
        if sharded := self._weights.shards.shapes:
            self._gather(func, set(sharded) if func in _BACKWARD else sharded.keys() & tensors_in((args, kwargs)))
        touched = [tensor for tensor in tensors_in((args, kwargs)) if tensor in self._weights.masters]
        if touched and func == _SET_GRAD and args[1] is not None and not args[1].is_sparse:
            return gradients.attach({args[0]: args[1]})
        if touched and func == _GET_DTYPE and args[0].dtype in SIXTEEN_BITS:
            return torch.float32
        # The model's own forward pass computes in 16 bits, as it does in a step.
        writes = func in _ALIASES or getattr(func, "__name__", "").endswith("_")
        if touched and func != _SET_GRAD and (writes or not torch.is_autocast_enabled(touched[0].device.type)):
            for parameter in (tensor for tensor in touched if tensor.dtype in SIXTEEN_BITS):
                self._upcast_weight(parameter, keep=set(touched))
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "same device" not in str(error) or len({tensor.device for tensor in tensors_in((args, kwargs))}) < 2:
                raise
        return _across_devices(func, args, kwargs)

    def _make_room(self, parameter: Tensor, keep: set[Tensor]) -> None:
        if self._bytes + 4 * parameter.numel() > self._allowance():
            idle = [p for p, (_, users) in self._upcast.items() if p not in keep and _torch.storage_users(p) <= users]
            self._downcast(idle)

    def _gather(self, func: Callable[..., Any], used: set[Tensor]) -> None:
        """An alias may be kept, as by `state_dict`, so those beyond the allowance go to the host."""
        shards = self._weights.shards
        for parameter in (
            (p for p in shards.shapes if p in used and p not in self._upcast) if used and func != _GET_DTYPE else ()
        ):
            self._make_room(parameter, used)
            is_beyond = func in _ALIASES and self._bytes > self._allowance()
            placeholder, dtype = parameter.data, values.true_dtype(self._weights, parameter)
            try:
                parameter.data = shards.fetch(parameter, dtype, HOST if is_beyond else parameter.device)
            except torch.OutOfMemoryError:
                parameter.data = shards.fetch(parameter, dtype, HOST)
            self._checksums[parameter] = values.checksum(parameter.data)
            self._upcast[parameter] = placeholder, _torch.storage_users(parameter)
            self._bytes += 4 * parameter.numel()

    def _upcast_weight(self, parameter: Tensor, keep: set[Tensor]) -> None:
        self._make_room(parameter, keep)
        try:
            full = torch.empty_like(parameter.data, dtype=torch.float32)
        except torch.OutOfMemoryError:
            full = torch.empty_like(parameter.data, dtype=torch.float32, device=HOST)
        for rows in slices(full, full.device):
            full[rows] = values.read(self._weights, parameter, rows, full.device)
        stored, parameter.data = parameter.data, full
        del full
        self._upcast[parameter] = stored, _torch.storage_users(parameter)
        self._bytes += 4 * stored.numel()

    def _downcast(self, parameters: list[Tensor]) -> None:
        with _torch.without_function_modes():
            for parameter in parameters:
                full, (stored, _) = parameter.data, self._upcast.pop(parameter)
                self._bytes -= 4 * stored.numel()
                if parameter in self._weights.shards.shapes:
                    values.write_own_rows(self._weights, parameter, full, self._checksums.pop(parameter))
                    parameter.data = stored
                    continue
                if full.shape != stored.shape:
                    stored = stored.new_empty(full.shape)
                    self._weights.masters[parameter] = self._weights.masters[parameter].new_empty(full.shape)
                parameter.data = stored
                for rows in slices(full, stored.device):
                    values.write(self._weights, parameter, rows, full[rows].float())


def as_stored() -> AbstractContextManager[None]:
    """For this package's own code, where a hook calls it."""
    return next((mode.hidden() for mode in _torch.function_modes() if isinstance(mode, TrueWeights)), nullcontext())


def _across_devices(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Some weights are on the host and others are not. The first argument's place decides, since it may be written."""
    if isinstance(args[0], list | tuple) and func.__name__.startswith("_foreach") and len(args[0]) > 1:
        calls = ([(arg[at],) if isinstance(arg, list | tuple) else arg for arg in args] for at in range(len(args[0])))
        results = [_across_devices(func, one, kwargs) for one in calls]
        return results[0] and [result for each in results for result in each]
    place = next(tensors_in((kwargs.get("out"), args))).device
    args, kwargs = map_leaves(lambda leaf: leaf.to(place) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
    return func(*args, **kwargs)
