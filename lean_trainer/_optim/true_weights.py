"""Shows the user's code the weights that a plain loop would have, whatever format and place a plan keeps them in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lean_trainer import _torch
from lean_trainer._batches import map_leaves
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim import gradients, values
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer._optim.weights import HOST, Weights

_PROPERTIES = (
    "shape",
    "ndim",
    "device",
    "is_cuda",
    "is_cpu",
    "is_sparse",
    "is_meta",
    "is_leaf",
    "layout",
    "grad",
    "grad_fn",
)
#: What needs no value of a weight.
_BLIND = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.is_complex),
    *(Tensor.requires_grad.__set__, Tensor.requires_grad_, Tensor.__hash__, Tensor.__len__),  # type: ignore[attr-defined]
}
_GET_DTYPE, _SET_GRAD = Tensor.dtype.__get__, Tensor.grad.__set__  # type: ignore[attr-defined, union-attr]
_ALIASES = {Tensor.data.__get__, Tensor.data.__set__, Tensor.detach}  # type: ignore[attr-defined]


@dataclass
class _Upcast:
    #: The 16-bit weight, which keeps its address, and how many use the fp32 one while the user's code does not.
    stored: Tensor
    users: int


class TrueWeights(TorchFunctionMode):
    """A 16-bit weight becomes fp32 when it is first touched, and is split again afterwards. The rest costs nothing.

    Beyond `allowance` bytes, those to which no other tensor refers are split early.
    """

    def __init__(self, weights: Weights, allowance: Callable[[], int]) -> None:
        super().__init__()
        self._weights, self._allowance = weights, allowance
        self._upcast: dict[Tensor, _Upcast] = {}
        self._bytes = 0
        self._hidden = 0

    @property
    def is_hidden(self) -> bool:
        return bool(self._hidden)

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not (self._weights.is_arranged and (self._weights.masters or self._weights.away)):
            yield
            return
        hidden, self._hidden = self._hidden, 0
        try:
            with nullcontext() if self in _torch.function_modes() else self:
                yield
        finally:
            self._hidden += hidden
            self._downcast(list(self._upcast))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For a hook that hands the model back to the trainer."""
        self._downcast(list(self._upcast))
        self._hidden += 1
        try:
            yield
        finally:
            self._hidden -= 1

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._hidden or func in _BLIND:
            return func(*args, **kwargs)
        touched = [tensor for tensor in tensors_in((args, kwargs)) if tensor in self._weights.masters]
        if touched and func == _SET_GRAD and args[1] is not None and not args[1].is_sparse:
            return gradients.attach({args[0]: args[1]})
        if touched and func == _GET_DTYPE and self._is_split(args[0]):
            return torch.float32
        # The model's own forward pass computes in 16 bits, as it does in a step.
        writes = func in _ALIASES or getattr(func, "__name__", "").endswith("_")
        if touched and func != _SET_GRAD and (writes or not torch.is_autocast_enabled(touched[0].device.type)):
            for parameter in filter(self._is_split, touched):
                self._make_true(parameter, keep=set(touched))
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            places = [tensor.device for tensor in tensors_in((args, kwargs))]
            if "same device" not in str(error) or len(set(places)) < 2:
                raise
        return _across_devices(func, args, kwargs)

    def _is_split(self, parameter: Tensor) -> bool:
        return parameter.dtype in SIXTEEN_BITS

    def _make_true(self, parameter: Tensor, keep: set[Tensor]) -> None:
        if self._bytes + 4 * parameter.numel() > self._allowance():
            idle = [p for p, own in self._upcast.items() if p not in keep and _torch.storage_users(p) <= own.users]
            self._downcast(idle)
        full = None
        with suppress(torch.OutOfMemoryError):
            full = torch.empty_like(parameter.data, dtype=torch.float32)
        full = torch.empty_like(parameter.data, dtype=torch.float32, device=HOST) if full is None else full
        for rows in values.slices(full, full.device):
            full[rows] = values.read(self._weights, parameter, rows, full.device)
        stored, parameter.data = parameter.data, full
        del full
        self._upcast[parameter] = _Upcast(stored, _torch.storage_users(parameter))
        self._bytes += 4 * stored.numel()

    def _downcast(self, parameters: list[Tensor]) -> None:
        with _torch.without_function_modes():
            for parameter in parameters:
                full, stored = parameter.data, self._upcast.pop(parameter).stored
                self._bytes -= 4 * stored.numel()
                if full.shape != stored.shape:
                    stored = stored.new_empty(full.shape)
                    self._weights.masters[parameter] = self._weights.masters[parameter].new_empty(full.shape)
                parameter.data = stored
                for rows in values.slices(full, stored.device):
                    values.write(self._weights, parameter, rows, full[rows].float())


def as_stored() -> AbstractContextManager[None]:
    """For this package's own code, where a hook calls it."""
    return next((mode.hidden() for mode in _torch.function_modes() if isinstance(mode, TrueWeights)), nullcontext())


def _across_devices(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Some weights are on the host and others are not. The first argument's place decides, since it may be written."""
    if isinstance(args[0], list | tuple) and func.__name__.startswith("_foreach"):
        results = [
            _across_devices(func, [(arg[at],) if isinstance(arg, list | tuple) else arg for arg in args], kwargs)
            for at in (range(len(args[0])) if len(args[0]) > 1 else ())
        ]
        if results:
            return results[0] and [result for each in results for result in each]
    place = next(tensors_in((kwargs.get("out"), args))).device
    args, kwargs = map_leaves(lambda leaf: leaf.to(place) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
    return func(*args, **kwargs)
