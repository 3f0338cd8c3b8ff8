"""Runs convolutions in the layout that tensor cores want."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable
from lean_trainer._patching import Switch, can_patch, patched_alike
from lean_trainer.strategies._accelerator import Accelerator
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_RESHAPES = {
    Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel, Tensor.contiguous,
    torch.reshape, torch.flatten, torch.ravel,
}  # fmt: skip
_RAW = {Tensor.as_strided, torch.as_strided, Tensor.data_ptr}
#: Between steps a hook gets the plain model, and so does a copy that it makes.
_in_a_step = Switch()


@register
class ChannelsLast(Accelerator):
    """Gives each convolution its input with the channels last, and later layers follow. No weight is changed."""

    name = "channels_last"
    order = 12
    _hope = 0.3
    _careful = False

    def _obstacle(self, situation: Situation) -> str:
        return "" if _convolutions(situation.model) else "the model has no 2D or 3D convolution"

    def _effect(self) -> str:
        return "convolutions with the channels last" + "; view copies where it must" * self._careful

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        if not (self._careful or self._idle) and "view" in (
            error.reason if isinstance(error, Unsuitable) else str(error)
        ):
            return self._with(_careful=True)
        return super()._amended(error, required=required)

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        with ExitStack() as patches:
            if not self._idle:
                patches.enter_context(_in_a_step.set(setup.trial))
                setup._step_contexts.append(_in_a_step.set)
                for module in _convolutions(setup.model):
                    patches.enter_context(patched_alike(module, _channels_last))
                setup._watch_trials(_Aliases)
                if self._careful:
                    setup.forward_contexts.append(_ViewsCopy)
            yield


def _convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _CONVOLUTIONS) and can_patch(module)]


def _channels_last(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _in_a_step.on and args and isinstance(args[0], Tensor) and args[0].ndim == len(module.kernel_size) + 2:
        args = (args[0].contiguous(memory_format=_FORMATS[args[0].ndim]), *args[1:])
    return forward(*args, **kwargs)


class _Aliases(TorchFunctionMode):
    """Finds a write to one of two tensors that would have shared their memory in the plain layout."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs: list[tuple[list[weakref.ref[Tensor]], list[int]]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW and args and _has_channels_last(args[0]):
            raise Unsuitable(ChannelsLast.name, "the model reads a tensor's memory by address")
        result = func(*args, **(kwargs or {}))
        for references, versions in list(self._pairs):
            pair: list[Any] = [reference() for reference in references]
            if any(tensor is None for tensor in pair):
                self._pairs = [other for other in self._pairs if other[0] is not references]
            elif list(map(_torch.version, pair)) != versions:
                raise Unsuitable(ChannelsLast.name, "the model writes to a tensor through another shape of it")
        if func in _RESHAPES and args and _has_channels_last(args[0]) and result.data_ptr() != args[0].data_ptr():
            self._pairs.append(([weakref.ref(args[0]), weakref.ref(result)], [*map(_torch.version, (args[0], result))]))
        return result


def _has_channels_last(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return ordinary and tensor.ndim in _FORMATS and tensor.stride(1) == 1 and not tensor.is_contiguous()


class _ViewsCopy(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as):
                raise
        return func(args[0].contiguous(), *args[1:], **(kwargs or {}))
