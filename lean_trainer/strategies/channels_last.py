"""Runs convolutions in the memory format that tensor cores want."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.patching import Switch, can_patch, patched_as_method
from lean_trainer._planner.strategy import PlanSituation, SpeedStrategy, Strategy
from lean_trainer._step.setup import StepSetup

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_RESHAPES = {
    Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel, Tensor.contiguous,
    torch.reshape, torch.flatten, torch.ravel,
}  # fmt: skip
_BY_ADDRESS = {Tensor.as_strided, torch.as_strided, Tensor.data_ptr}
#: Between steps a hook gets the plain model, and so does a copy that it makes.
_in_a_step = Switch()


class ChannelsLast(SpeedStrategy):
    """Gives each convolution its input in channels-last format, and later layers follow. No weight is changed."""

    name = "channels_last"
    order = 12
    expected_gain = 0.3
    _careful = False

    def obstacle(self, situation: PlanSituation) -> str:
        if situation.state.weights.shards.shapes:
            return "FSDP2 takes only contiguous weights"
        return "" if _convolutions(situation.model) else "the model has no 2D or 3D convolution"

    def _effect(self) -> str:
        return "convolutions in channels-last format" + "; view() copies where it must" * self._careful

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if "view" in str(error) and not (self._careful or self.is_noop):
            return self.with_settings(_careful=True)
        return super().amended_for(error, required=required)

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        stack.enter_context(_in_a_step.set(setup.trial))
        setup.step_contexts.append(_in_a_step.set)
        for module in _convolutions(setup.model):
            stack.enter_context(patched_as_method(module, _channels_last))
        setup.watch_trials(_AliasCheck)
        if self._careful:
            setup.forward_contexts.append(_ViewOrCopy)


def _convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _CONVOLUTIONS) and can_patch(module)]


def _channels_last(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _in_a_step.on and args and isinstance(args[0], Tensor) and args[0].ndim == len(module.kernel_size) + 2:
        args = (args[0].contiguous(memory_format=_FORMATS[args[0].ndim]), *args[1:])
    return forward(*args, **kwargs)


class _AliasCheck(TorchFunctionMode):
    """A reshape that was a view may now be a copy, which matters if either tensor is then written to."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BY_ADDRESS and args and _is_channels_last(args[0]):
            raise Unsuitable(ChannelsLast.name, "the model reads a tensor's memory by address")
        result = func(*args, **(kwargs or {}))
        for copy, (reference, versions) in self._copies.items():
            if (source := reference()) is not None and (_torch.version(source), _torch.version(copy)) != versions:
                raise Unsuitable(ChannelsLast.name, "the model writes to a tensor through another shape of it")
        if func in _RESHAPES and args and _is_channels_last(args[0]) and result.data_ptr() != args[0].data_ptr():
            self._copies[result] = weakref.ref(args[0]), (_torch.version(args[0]), _torch.version(result))
        return result


def _is_channels_last(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return ordinary and tensor.ndim in _FORMATS and tensor.stride(1) == 1 and not tensor.is_contiguous()


class _ViewOrCopy(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as):
                raise
        return func(args[0].contiguous(), *args[1:], **(kwargs or {}))
