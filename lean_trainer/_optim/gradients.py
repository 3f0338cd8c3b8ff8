"""Gradients between the backward pass and the update: their norm, clipping, loss scale, hooks and offloading."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.memory.host import pinned_like
from lean_trainer._core.state.holders import GradientHooks, refill
from lean_trainer._core.tensors import SIXTEEN_BITS, full_dtype, row_slices


def norms(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each gradient's norm, in fp32 or better."""
    grads = [p.grad.detach() for p in parameters if p.grad is not None]
    grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    found: list[Tensor] = []
    for dtype, place in dict.fromkeys((grad.dtype, grad.device) for grad in grads):
        same = [grad for grad in grads if grad.dtype is dtype and grad.device == place]
        found += _torch.norms(same, torch.float32 if dtype in SIXTEEN_BITS else None)
    return [norm.cpu() for norm in found] if len({grad.device for grad in grads}) > 1 else found


def total_norm(parts: Sequence[Tensor]) -> Tensor:
    if not parts:
        return torch.zeros((), dtype=torch.float32, device="cpu")
    return torch.linalg.vector_norm(torch.stack(list(parts)))


def _clipping(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1.0)


def factor_or_nan(factor: Any, norm: Tensor | None, limit: float | None, *finite: Tensor) -> Tensor:
    """`factor` with the clipping folded in, or NaN unless the norm and the others are finite. The host never waits."""
    if norm is not None and limit is not None:
        factor = factor * _clipping(norm, limit)
    total = sum((value.detach().reshape(()).float() for value in finite), 0 if norm is None else norm)
    return (total * 0 + factor).float()


def clip_factor(norm: Tensor, limit: float | None) -> float:
    """The factor of `clip_grad_norm_`, to the bit."""
    return 1.0 if limit is None else _clipping(norm, limit).item()


def scale(parameters: Iterable[Tensor], factor: float) -> None:
    grads = [p.grad for p in parameters if p.grad is not None] if factor != 1 else []
    if grads:
        _torch.multiply_all(grads, factor)


def upcast_gradients(parameters: Iterable[Tensor]) -> None:
    """Makes 16-bit gradients fp32. Autograd then adds to them in fp32."""
    for parameter in parameters:
        grad = parameter.grad
        if grad is not None and grad.dtype in SIXTEEN_BITS and not grad.is_sparse:
            grad.data = grad.data.float()


def densify(parameters: Iterable[Tensor], keep: Container[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse and parameter not in keep:
            parameter.grad = parameter.grad.to_dense()


def attach(grads: Mapping[Tensor, Tensor]) -> None:
    """Gives parameters their gradients, which may have more bits than they do."""
    for parameter, grad in grads.items():
        parameter.grad = parameter.new_empty(()).expand(parameter.shape)
        parameter.grad.data = grad


def detach(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    grads = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    clear(grads)
    return grads


def clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


@dataclass
class OutsideGradients:
    """Those of tensors that are not the engine's, such as an input. Each gets one step's true gradient, once."""

    tensors: Collection[Tensor] = ()
    sums: dict[Tensor, Tensor] = field(default_factory=dict)
    #: What undoes the loss scale, and corrects the weights of the microbatches.
    factor: Tensor | float = 1.0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around a backward pass, which adds to `sums` and leaves each `grad` alone."""
        earlier = detach(self.tensors)
        for tensor, grad in self.sums.items():
            tensor.grad = grad
        try:
            yield
        finally:
            self.sums = detach(self.tensors)
            for tensor, grad in earlier.items():
                tensor.grad = grad

    def hand_over(self) -> None:
        for tensor, grad in self.sums.items():
            grad = grad if (factor := float(self.factor)) == 1 else grad.mul_(factor)
            tensor.grad = grad if tensor.grad is None else tensor.grad.add_(grad)


@contextmanager
def on_gradient(parameters: Iterable[Tensor], action: Callable[[Tensor], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for parameter in (parameter for parameter in parameters if parameter.requires_grad):
            hooks.callback(parameter.register_post_accumulate_grad_hook(action).remove)
        yield


class OffloadedGradients:
    """Every copy is on the main stream, so none can overtake another."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        #: This step's gradients, and their norms on the device.
        self.sums: dict[Tensor, Tensor] = {}
        self.norms: dict[Tensor, Tensor] = {}
        self._parameters = dict.fromkeys(parameters)
        self._buffers: dict[Tensor, Tensor] = {}
        self._upcast = False

    def gathering(self, *, in_fp32: bool) -> AbstractContextManager[None]:
        """`in_fp32` keeps the sums in fp32."""
        self.sums, self.norms, self._upcast = {}, {}, in_fp32
        return on_gradient(self._parameters, self._add)

    def blank(self, parameter: Tensor) -> Tensor:
        """Gives a parameter a gradient of zeros, where its gradient belongs."""
        if parameter in self._parameters:
            self.sums[parameter] = self._buffers[parameter] = pinned_like(parameter).zero_()
            return self.sums[parameter]
        parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def _add(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        grad, parameter.grad = parameter.grad.detach().to_dense(), None
        dtype = full_dtype(grad.dtype) if self._upcast else grad.dtype
        if parameter not in self._buffers or self._buffers[parameter].dtype is not dtype:
            self._buffers[parameter] = pinned_like(grad, dtype)
        buffer, norms = self._buffers[parameter], []
        for rows in row_slices(grad):
            total = grad[rows].to(dtype)
            if parameter in self.sums:
                total = buffer[rows].to(grad.device, non_blocking=True, copy=True).add_(total)
            buffer[rows].copy_(total, non_blocking=True)
            norms.append(torch.linalg.vector_norm(total, dtype=full_dtype(dtype)))
        self.sums[parameter], self.norms[parameter] = buffer, total_norm(norms)


@contextmanager
def held_back(parameters: Sequence[Tensor]) -> Iterator[None]:
    hooks = GradientHooks(parameters, alone=True)
    if found := hooks.read():
        refill(hooks, {})
    try:
        yield
    finally:
        if found:
            refill(hooks, found)


def deliver(parameters: Sequence[Tensor], offloaded: OffloadedGradients, factor: Any, *, scaled: bool) -> None:
    """Calls the hooks, in the order of `parameters`, on the true gradients: `factor` times those that there are."""
    by_parameter: dict[int, list[tuple[str, Any]]] = {}
    for (at, kind, _), hook in GradientHooks(parameters, alone=True).read().items():
        by_parameter.setdefault(at, []).append((kind, hook))
    for at, hooks in sorted(by_parameter.items()):
        parameter = parameters[at]
        if (stored := offloaded.sums.get(parameter, parameter.grad)) is None:
            continue
        with torch.set_grad_enabled(stored.requires_grad):
            true = stored.to(parameter.device, full_dtype(stored.dtype)) * factor
            overflow = true.sum() * 0 if scaled else None  # A clamp must not hide that the loss scale is too large.
            if (result := _call(hooks, parameter, true)) is not None:
                result = result / factor if overflow is None or result.is_sparse else result / factor + overflow
        parameter.grad = None
        if result is None:
            offloaded.sums.pop(parameter, None)
            offloaded.norms.pop(parameter, None)
        elif parameter in offloaded.sums:
            stored.copy_(result)
            offloaded.norms[parameter] = torch.linalg.vector_norm(result)
        else:
            _set_grad(parameter, result.to(stored.dtype))


def _call(hooks: list[tuple[str, Any]], parameter: Tensor, grad: Tensor) -> Tensor | None:
    on_grad, post_accumulate = ([hook for kind, hook in hooks if kind == wanted] for wanted in _torch.TENSOR_HOOKS)
    for hook in on_grad:
        grad = grad if (changed := hook(grad)) is None else changed
    if not post_accumulate:
        return grad
    _set_grad(parameter, grad)
    for hook in post_accumulate:
        hook(parameter)
    return parameter.grad


def _set_grad(parameter: Tensor, grad: Tensor) -> None:
    if grad.dtype is parameter.dtype:
        parameter.grad = grad
    else:
        attach({parameter: grad})


_GROWTH_INTERVAL = 2000
_SMALLEST = 2.0**-8


@dataclass
class LossScale:
    """`torch.amp.GradScaler`'s rule. That class refuses fp16 gradients and an update made in parts."""

    value: float
    good_steps: int = 0

    def record_success(self) -> None:
        self.good_steps += 1
        if self.good_steps == _GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0

    def back_off(self) -> bool:
        """Halves the scale after an overflow. False if it can fall no further."""
        self.good_steps = 0
        if self.value <= _SMALLEST:
            return False
        self.value /= 2
        return True
