"""Mixed precision: `autocast`, and `half`, which also stores the weights in 16 bits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch
from lean_trainer._core.errors import unknown
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.patching import can_patch, patched, patched_as_method
from lean_trainer._core.tensors import SIXTEEN_BITS, graph_nodes, upcast
from lean_trainer._core.trees import map_leaves
from lean_trainer._optim.weights import is_quantized
from lean_trainer._planner.strategy import BuiltInStrategy, CostOrSetup, PlanSituation, Strategy
from lean_trainer._step.setup import StepSetup

# A 16-bit sigmoid saturates, and BCE's gradient with it.
_NEED_FP32 = {F.binary_cross_entropy, torch.sigmoid, Tensor.sigmoid, F.sigmoid}
_FEW_COORDINATES = 4
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm, torch.bmm, Tensor.bmm, torch.einsum}


def native_dtype(device: torch.device) -> torch.dtype:
    emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if emulated else torch.bfloat16


def _traits(dtype: torch.dtype | None) -> frozenset[str]:
    return frozenset({"loss_scaling"} if dtype is torch.float16 else ())


class Precision(BuiltInStrategy):
    fidelity = "standard"
    order = 10
    profiled = True

    def __init__(self, dtype: torch.dtype | None = None, *, initial_scale: float = 2.0**16) -> None:
        if dtype is not None and dtype not in SIXTEEN_BITS:
            raise ValueError(f"{type(self).__name__} takes torch.bfloat16 or torch.float16, not {dtype!r}.")
        if not initial_scale > 0:
            raise ValueError(f"initial_scale={initial_scale!r} must be positive.")
        self.dtype = dtype
        self.initial_scale = initial_scale
        self.implied_traits = _traits(dtype)
        self._careful = False

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        dtype = self.dtype or native_dtype(situation.device)
        return [self.with_settings(dtype=dtype, implied_traits=_traits(dtype))]

    def _effect(self) -> str:
        text = {torch.float16: "fp16 with a dynamic loss scale", torch.bfloat16: "bf16", None: "16 bits"}[self.dtype]
        return text + "; fp32 for the operators that need it" * self._careful

    def compute_dtype(self) -> torch.dtype | None:
        return self.dtype

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        # Watching every call costs time, so it starts only once a plain attempt has failed.
        retry = isinstance(error, RuntimeError | ValueError | TypeError) and not self._careful
        return self.with_settings(_careful=True) if retry else None

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        device_type, dtype = setup.device.type, self.dtype or native_dtype(setup.device)
        setup.compute_dtype = dtype
        setup.initial_scale = self.initial_scale if dtype is torch.float16 else None
        setup.forward_contexts.append(partial(torch.autocast, device_type, dtype))
        if self._careful:
            setup.forward_contexts.append(partial(_Fp32WhereNeeded, device_type))
            setup.before_backward.append(partial(_autocast_custom_backwards, device_type, dtype))
        else:
            setup.watch_trials(partial(_RefuseToRoundData, device_type))


class Autocast(Precision):
    """`torch.autocast` in bf16, or in fp16 with a dynamic loss scale on a GPU without native bf16."""

    name = "autocast"
    patches_nothing = True


def _rounds_data(device_type: str, func: Callable[..., Any], args: Any) -> bool:
    """Whether autocast is about to round an outer product without weights, such as positions by frequencies."""
    if func not in _PRODUCTS or not torch.is_autocast_enabled(device_type):
        return False
    operands = list(tensors_in(args))
    plain = all(t.dtype is torch.float32 and not t.requires_grad for t in operands)
    return plain and any(t.ndim < 2 or min(t.shape[-2:]) <= _FEW_COORDINATES for t in operands)


@dataclass(eq=False)
class _RefuseToRoundData(TorchFunctionMode):
    device_type: str

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _rounds_data(self.device_type, func, args):
            raise RuntimeError("16 bits would round the model's input")
        return func(*args, **(kwargs or {}))


@dataclass(eq=False)
class _Fp32WhereNeeded(TorchFunctionMode):
    device_type: str

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _NEED_FP32 and not _rounds_data(self.device_type, func, args):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                has_16_bits = any(tensor.dtype in SIXTEEN_BITS for tensor in tensors_in((args, kwargs)))
                if isinstance(error, torch.OutOfMemoryError) or not has_16_bits:
                    raise
            name = getattr(func, "__name__", "")
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):  # In place.
                return func(args[0], *_cast_floats(args[1:], args[0].dtype), **_cast_floats(kwargs, args[0].dtype))
        with torch.autocast(self.device_type, enabled=False):
            return func(*upcast(args), **upcast(kwargs))


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda t: t.to(dtype) if isinstance(t, Tensor) and t.is_floating_point() else t, value)


def _autocast_custom_backwards(device_type: str, dtype: torch.dtype, outputs: Sequence[Tensor]) -> None:
    """Does for each `autograd.Function` what `torch.amp.custom_bwd` would have."""

    def switch(on: bool, *_: Any) -> None:
        torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_enabled(device_type, on)
        if not on:
            torch.clear_autocast_cache()

    for node in graph_nodes(outputs):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.register_prehook(partial(switch, True))
            node.register_hook(partial(switch, False))


# Their weights are tiny, and their kernels take 16-bit input with fp32 weights on every device.
_NORMS = (_torch.NormWithStatistics, nn.LayerNorm, nn.GroupNorm)
_SMALL = 1 << 14
#: These only repeat values. Autocast would widen them, and with them the largest tensors of a U-Net.
_COPYING = [f"{name}{dims}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)]


class Half(Precision):
    """Stores the weights in 16 bits, beside the master bits that make each update a full fp32 one.

    `keep` lists modules, by name, instance or class, that keep fp32 weights and compute in fp32.
    Buffers and inputs are never cast. `compensated=True` keeps only 8 master bits, which is `compressed`
    fidelity. Left unset, the planner does so where that level is allowed and it pays.
    """

    name = "half"
    downcasts_weights = sets_placement = True
    conflicts = {
        "autocast": "half already computes in 16 bits",
        "closure_optimizer": "the optimizer evaluates the model between its own changes to the weights",
    }

    def __init__(
        self,
        dtype: torch.dtype | None = None,
        keep: Iterable[str | nn.Module | type[nn.Module]] = (),
        *,
        initial_scale: float = 2.0**16,
        compensated: bool | None = None,
    ) -> None:
        super().__init__(dtype, initial_scale=initial_scale)
        self.keep = [keep] if isinstance(keep, str | nn.Module | type) else list(keep)
        if compensated and dtype is torch.float16:
            raise ValueError("compensated=True needs bf16, which has fp32's range. Leave the dtype out.")
        self.compensated = compensated
        self.fidelity = "compressed" if compensated else "standard"

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        (form,) = super().options(situation)
        full = form.with_settings(keep=self._kept(situation.model), compensated=False, fidelity="standard")
        if full.compute_dtype() is torch.float16 or self.compensated is False:
            return [full]
        compensated = full.with_settings(compensated=True, fidelity="compressed")
        return [compensated] if self.compensated else [full, compensated]

    def profiled_as(self) -> Strategy:
        return self.with_settings(compensated=False, fidelity="standard")

    def _effect(self) -> str:
        names = [entry for entry in self.keep if isinstance(entry, str)]
        kept = f"; fp32 in {', '.join(names[:3])}{' and more' * (len(names) > 3)}" if names else ""
        updates = "; compensated updates" if self.compensated else ""
        return f"weights and activations in {super()._effect()}{kept}{updates}"

    def check_model(self, model: nn.Module) -> None:
        self._kept(model)

    def _kept(self, model: nn.Module) -> list[str]:
        modules, names = dict(model.named_modules(remove_duplicate=False)), []
        for entry in self.keep:
            if isinstance(entry, str):
                found = [entry] if entry in modules else [name for name in modules if name.endswith(f".{entry}")]
            elif isinstance(entry, type):
                found = [name for name, module in modules.items() if isinstance(module, entry)]
            else:
                found = [name for name, module in modules.items() if module is entry]
            if not found:
                raise unknown("module to keep in fp32", str(entry), list(filter(None, modules))[:60])
            names += found
        return names

    def _configure(self, plan: CostOrSetup) -> None:
        plan.placement = replace(plan.placement, compensated=bool(self.compensated))

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        super()._install(setup, stack)
        model, dtype = setup.model, self.dtype or native_dtype(setup.device)
        if setup.device.type == "cuda":
            stack.enter_context(_torch.without_autocast(_COPYING))
        kept = set(map(model.get_submodule, self._kept(model)))
        stay_fp32 = {parameter for module in kept for parameter in module.parameters()}
        models = setup.state.models()
        for module in models.modules():
            if isinstance(module, _NORMS) or is_quantized(module):
                stay_fp32.update(module.parameters(recurse=False))
            if module in kept:
                stack.enter_context(patched_as_method(module, _in_fp32))
            elif isinstance(module, _NORMS) and can_patch(module):
                stack.enter_context(patched_as_method(module, _in_input_dtype))
        for root in filter(can_patch, models):  # So that a hook can call it.
            stack.enter_context(patched(root, _with_autocast, setup.device.type, dtype))
        for parameter in models.parameters():
            castable = parameter.dtype is torch.float32 or parameter.dtype in SIXTEEN_BITS
            # A small frozen tensor may be a table of frequencies, and one that is written to has no master bits.
            delicate = not setup.state.weights.trains(parameter) and (parameter.ndim < 2 or parameter.numel() < _SMALL)
            if castable and not (parameter in stay_fp32 or delicate or setup.state.written.pins(parameter)):
                setup.downcast[parameter] = dtype


def _in_fp32(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False):
        return forward(*upcast(args), **upcast(kwargs))


def _in_input_dtype(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    downcast = args and isinstance(args[0], Tensor) and args[0].dtype in SIXTEEN_BITS
    return output.to(args[0].dtype) if downcast and isinstance(output, Tensor) else output


def _with_autocast(
    device_type: str, dtype: torch.dtype, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # A copy made in a hook keeps this patch, and may since have been given fp32 weights.
    with torch.autocast(device_type, dtype, enabled=any(p.element_size() == 2 for p in module.parameters())):
        return forward(*args, **kwargs)
