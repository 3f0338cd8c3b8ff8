"""What `autocast` and `half` share: the format, the loss scale, and a way round code that needs fp32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lean_trainer._batches import map_leaves
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer.strategies.base import Setup, Situation, Strategy

# A 16-bit sigmoid saturates, and BCE's gradient with it.
_NEED_FP32 = {F.binary_cross_entropy, torch.sigmoid, Tensor.sigmoid, F.sigmoid}
_FEW_COORDINATES = 4
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm, torch.bmm, Tensor.bmm, torch.einsum}


def native_dtype(device: torch.device) -> torch.dtype:
    emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if emulated else torch.bfloat16


def widened(value: Any) -> Any:
    return map_leaves(lambda t: t.float() if isinstance(t, Tensor) and t.dtype in SIXTEEN_BITS else t, value)


class Precision(Strategy):
    fidelity = "standard"
    order = 10

    def __init__(self, dtype: torch.dtype | None = None, *, initial_scale: float = 2.0**16) -> None:
        if dtype is not None and dtype not in SIXTEEN_BITS:
            raise ValueError(f"{type(self).__name__} takes torch.bfloat16 or torch.float16, not {dtype!r}.")
        if not initial_scale > 0:
            raise ValueError(f"initial_scale={initial_scale!r} must be positive.")
        self.dtype = dtype
        self.initial_scale = initial_scale
        self._traits = frozenset({"loss_scaling"} if dtype is torch.float16 else ())
        self._careful = False

    def options(self, situation: Situation) -> Sequence[Strategy]:
        dtype = self.dtype or native_dtype(situation.device)
        return [self._with(dtype=dtype, _traits=frozenset({"loss_scaling"} if dtype is torch.float16 else ()))]

    def describe(self) -> str:
        text = {torch.float16: "fp16 with a dynamic loss scale", torch.bfloat16: "bf16", None: "16 bits"}[self.dtype]
        return text + ("; fp32 where 16 bits will not do" if self._careful else "")

    def _arithmetic(self) -> torch.dtype | None:
        return self.dtype

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        # Watching every call costs time, so it starts only once a plain attempt has failed.
        retry = isinstance(error, RuntimeError | ValueError | TypeError) and not self._careful
        return self._with(_careful=True) if retry else None

    def _install(self, setup: Setup) -> torch.dtype:
        dtype = self.dtype or native_dtype(setup.device)
        setup._compute_dtype = dtype
        setup._initial_scale = self.initial_scale if dtype is torch.float16 else None
        setup.forward_contexts.append(functools.partial(torch.autocast, setup.device.type, dtype))
        if self._careful:
            setup.forward_contexts.append(functools.partial(_Fp32WhereNeeded, setup.device.type))
            setup._before_backward.append(functools.partial(_autocast_custom_backwards, setup.device.type, dtype))
        else:
            setup._watch_trials(functools.partial(_RefusesToRoundData, setup.device.type))
        return dtype


class _Watcher(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def _multiplies_data(self, func: Callable[..., Any], args: Any) -> bool:
        """Whether autocast is about to round an outer product without weights, such as positions by frequencies."""
        if func not in _PRODUCTS or not torch.is_autocast_enabled(self._device_type):
            return False
        operands = list(tensors_in(args))
        plain = all(t.dtype is torch.float32 and not t.requires_grad for t in operands)
        return plain and any(t.ndim < 2 or min(t.shape[-2:]) <= _FEW_COORDINATES for t in operands)


class _RefusesToRoundData(_Watcher):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._multiplies_data(func, args):
            raise RuntimeError("16 bits would round the model's input")
        return func(*args, **(kwargs or {}))


class _Fp32WhereNeeded(_Watcher):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _NEED_FP32 and not self._multiplies_data(func, args):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                narrow = any(tensor.dtype in SIXTEEN_BITS for tensor in tensors_in((args, kwargs)))
                if isinstance(error, torch.OutOfMemoryError) or not narrow:
                    raise
            name = getattr(func, "__name__", "")
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                return func(args[0], *_cast_floats(args[1:], args[0].dtype), **_cast_floats(kwargs, args[0].dtype))
        with torch.autocast(self._device_type, enabled=False):
            return func(*widened(args), **widened(kwargs))


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda t: t.to(dtype) if isinstance(t, Tensor) and t.is_floating_point() else t, value)


def _autocast_custom_backwards(device_type: str, dtype: torch.dtype, outputs: Sequence[Tensor]) -> None:
    """Does for each `autograd.Function` what `torch.amp.custom_bwd` would have."""

    def switch(on: bool, *_: Any) -> None:
        torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_enabled(device_type, on)
        if not on:
            torch.clear_autocast_cache()

    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_prehook(functools.partial(switch, True))
                node.register_hook(functools.partial(switch, False))
