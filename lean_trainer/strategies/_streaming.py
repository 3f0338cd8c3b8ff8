"""What the strategies that fetch weights for each use have in common."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable
from lean_trainer._job import Findings
from lean_trainer._optim.weights import Weights, is_quantized
from lean_trainer._patching import can_patch, patched
from lean_trainer.strategies._weight_sources import Source
from lean_trainer.strategies._weight_stream import WeightStream
from lean_trainer.strategies.base import Setup, Strategy


class Streaming(Strategy):
    _checked = _keeps = _fetches = True

    def __init__(self) -> None:
        self._names: frozenset[str] = frozenset()
        self._bytes = 0
        self._stay: frozenset[str] = frozenset()

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, Unsuitable) and not self._stay.issuperset(error.modules):
            return self._with(_stay=self._stay.union(error.modules))
        return None


def movable(model: nn.Module, findings: Findings, fewest_elements: int) -> dict[Tensor, str]:
    """cuDNN wants a recurrent layer's weights in one piece, and a quantized layer keeps its own."""
    fixed = {
        parameter
        for module in model.modules()
        if isinstance(module, nn.RNNBase) or is_quantized(module) or getattr(module, "sparse", None) is True
        for parameter in module.parameters(recurse=False)
    }
    return {
        p: name
        for name, p in model.named_parameters()
        if p.numel() >= fewest_elements and not (p in fixed or findings.written.pins(p))
    }


def working_bytes(setup: Setup, parameter: Tensor) -> int:
    dtype = setup._narrowed.get(parameter, torch.float32 if parameter.requires_grad else parameter.dtype)
    return parameter.numel() * dtype.itemsize


@contextmanager
def streamed(setup: Setup, names: Mapping[Tensor, str], source: Source, window: int) -> Iterator[None]:
    stream = WeightStream(setup._weights, names, source, setup.device, window)
    with ExitStack() as stack:
        stack.callback(stream.forget)
        setup.forward_contexts.append(lambda: stream.forward_pass(checking=setup._audited))
        setup._holders.insert(0, stream.hold)
        if setup.trial:
            setup._step_contexts.append(lambda: nullcontext() if setup._timed else stream.watching_stand_ins())
        owners = (m for m in setup.model.modules() if any(p in names for p in m.parameters(recurse=False)))
        for module in filter(can_patch, dict.fromkeys([setup.model, *owners])):
            stack.enter_context(patched(module, _fetching, _Access(stream, setup._weights)))
        yield


@dataclasses.dataclass
class _Access:
    stream: WeightStream | None = None
    weights: Weights | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, made in a hook, has weights of its own."""
        return _Access, ()


def _fetching(access: _Access, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a call from outside the step's forward pass: by a hook, or by the model's own checkpointing."""
    if access.stream is None or access.weights is None or access.stream in _torch.function_modes():
        return forward(*args, **kwargs)
    with access.stream if access.weights.concealed else access.stream.pass_of_a_hook():
        return forward(*args, **kwargs)
