"""16-bit weights, gradients and activations, with exact fp32 updates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._errors import unknown
from lean_trainer._optim.weights import SIXTEEN_BITS, is_quantized
from lean_trainer._patching import can_patch, patched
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
    Buffers and inputs are never cast.
    """

    name = "half"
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
    ) -> None:
        super().__init__(dtype, initial_scale=initial_scale)
        self.keep = [keep] if isinstance(keep, str | nn.Module | type) else list(keep)

    def options(self, situation: Situation) -> Sequence[Strategy]:
        return [option._with(keep=self._kept(situation.model)) for option in super().options(situation)]

    def describe(self) -> str:
        names = [wish for wish in self.keep if isinstance(wish, str)]
        kept = f"; fp32 in {', '.join(names[:3])}{' and more' * (len(names) > 3)}" if names else ""
        return f"weights and activations in {super().describe()}{kept}"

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
        model, device_type = setup.model, setup.device.type
        kept = {model.get_submodule(name) for name in self._kept(model)}
        wide = {parameter for module in kept for parameter in module.parameters()}
        with ExitStack() as patches:
            for module in model.modules():
                if isinstance(module, _NORMS) or is_quantized(module):
                    wide.update(module.parameters(recurse=False))
                if module in kept:
                    patches.enter_context(patched(module, _in_fp32, device_type))
                elif isinstance(module, _NORMS) and can_patch(module):
                    patches.enter_context(patched(module, _in_input_format))
            if can_patch(model):  # So that a hook can call the model.
                patches.enter_context(patched(model, _with_autocast, device_type, dtype))
            for parameter in model.parameters():
                castable = parameter.dtype is torch.float32 or parameter.dtype in SIXTEEN_BITS
                # A small frozen tensor may be a table of frequencies, and one that is written to has no master bits.
                delicate = not parameter.requires_grad and (parameter.ndim < 2 or parameter.numel() < _SMALL)
                if castable and not (parameter in wide or delicate or id(parameter) in setup._findings.written):
                    setup._narrowed[parameter] = dtype
            yield


def _in_fp32(device_type: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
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
    with torch.autocast(device_type, dtype, enabled=any(p.dtype is dtype for p in module.parameters())):
        return forward(*args, **kwargs)
