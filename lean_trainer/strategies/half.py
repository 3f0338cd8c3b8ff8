"""16-bit weights, gradients and activations, with exact fp32 updates."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._costs.cost import Cost
from lean_trainer._errors import unknown
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer._optim.weights import is_quantized
from lean_trainer._patching import can_patch, patched, patched_alike
from lean_trainer.strategies._precision import Precision, widened
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy

# Their weights are tiny, and their kernels take 16-bit input with fp32 weights on every device.
_NORMS = (_torch.NormWithStatistics, nn.LayerNorm, nn.GroupNorm)
_SMALL = 1 << 14


@register
class Half(Precision):
    """Stores the weights in 16 bits, beside the master bits that make each update a full fp32 one.

    `keep` lists modules, by name, instance or class, that keep fp32 weights and compute in fp32.
    Buffers and inputs are never cast. `compensated=True` keeps only 8 master bits, which is `compressed`
    fidelity. Left unset, the planner does so where that level is allowed and it pays.
    """

    name = "half"
    profiled = True
    _narrows = _keeps = True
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

    def options(self, situation: Situation) -> Sequence[Strategy]:
        form = super().options(situation)[0]._with(keep=self._kept(situation.model))
        if form._arithmetic() is torch.float16:
            return [form._with(compensated=False, fidelity="standard")]
        lossy = [form._with(compensated=True, fidelity="compressed")]
        return (
            lossy if self.compensated else [form._with(compensated=False), *(lossy if self.compensated is None else ())]
        )

    def estimate(self, cost: Cost) -> None:
        cost._keeping = dataclasses.replace(cost._keeping, compensated=bool(self.compensated))

    def _traced(self) -> Strategy:
        return self._with(compensated=False, fidelity="standard")

    def describe(self) -> str:
        names = [wish for wish in self.keep if isinstance(wish, str)]
        kept = f"; fp32 in {', '.join(names[:3])}{' and more' * (len(names) > 3)}" if names else ""
        return f"weights and activations in {super().describe()}{kept}" + "; compensated updates" * bool(
            self.compensated
        )

    def _validate(self, model: nn.Module) -> None:
        self._kept(model)

    def _kept(self, model: nn.Module) -> list[str]:
        modules = dict(model.named_modules(remove_duplicate=False))
        names = []
        for wish in self.keep:
            if isinstance(wish, str):
                found = [wish] if wish in modules else [name for name in modules if name.endswith(f".{wish}")]
            else:
                found = [
                    n for n, m in modules.items() if (isinstance(m, wish) if isinstance(wish, type) else m is wish)
                ]
            if not found:
                raise unknown("module to keep in fp32", str(wish), list(filter(None, modules))[:60])
            names += found
        return names

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        dtype = self._install(setup)
        setup._keeping = dataclasses.replace(setup._keeping, compensated=bool(self.compensated))
        model, device_type = setup.model, setup.device.type
        kept = {model.get_submodule(name) for name in self._kept(model)}
        wide = {parameter for module in kept for parameter in module.parameters()}
        with ExitStack() as patches:
            for module in model.modules():
                if isinstance(module, _NORMS) or is_quantized(module):
                    wide.update(module.parameters(recurse=False))
                if module in kept:
                    patches.enter_context(patched_alike(module, _in_fp32))
                elif isinstance(module, _NORMS) and can_patch(module):
                    patches.enter_context(patched_alike(module, _in_input_format))
            if can_patch(model):  # So that a hook can call the model.
                patches.enter_context(patched(model, _with_autocast, device_type, dtype))
            for parameter in model.parameters():
                castable = parameter.dtype is torch.float32 or parameter.dtype in SIXTEEN_BITS
                # A small frozen tensor may be a table of frequencies, and one that is written to has no master bits.
                delicate = not parameter.requires_grad and (parameter.ndim < 2 or parameter.numel() < _SMALL)
                if castable and not (parameter in wide or delicate or setup._findings.written.pins(parameter)):
                    setup._narrowed[parameter] = dtype
            yield


def _in_fp32(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False):
        return forward(*widened(args), **widened(kwargs))


def _in_input_format(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    narrow = args and isinstance(args[0], Tensor) and args[0].dtype in SIXTEEN_BITS
    return output.to(args[0].dtype) if narrow and isinstance(output, Tensor) else output


def _with_autocast(
    device_type: str,
    dtype: torch.dtype,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A copy made in a hook keeps this patch, and may since have been given fp32 weights.
    with torch.autocast(device_type, dtype, enabled=any(p.element_size() == 2 for p in module.parameters())):
        return forward(*args, **kwargs)
