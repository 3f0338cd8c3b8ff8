"""Keeps weights on the host, so that a model larger than the budget trains."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._costs.cost import Cost
from lean_trainer._costs.update import fetch_window
from lean_trainer._errors import Unsuitable
from lean_trainer._job import Findings
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._optim.layout import SMALLEST_STREAMED, spread
from lean_trainer._optim.weights import Weights, is_quantized
from lean_trainer._patching import can_patch, patched
from lean_trainer.strategies._registry import register
from lean_trainer.strategies._weight_stream import NAME, WeightStream
from lean_trainer.strategies.base import Setup, Situation, Strategy

_LEVELS = 8


@register
class OffloadWeights(Strategy):
    """Fetches a weight for each use, ahead of time. Its gradient and its optimizer state live with it."""

    name = NAME
    order = 15
    conflicts = {
        "whole_optimizer": "the optimizer must step all parameters in one call",
        "double_backward": "the gradient's own graph would keep every weight on the card",
    }
    _last_resort = True
    _checked = _keeps = True

    def __init__(self) -> None:
        self._names: frozenset[str] = frozenset()
        self._bytes = 0
        self._stay: frozenset[str] = frozenset()

    def options(self, situation: Situation) -> Sequence[Strategy]:
        names = _movable(situation.model, situation._findings, self._stay)
        if not (link.is_remote(situation.device) and names):
            return [self._with(_idle=True)]
        dtypes = situation._measured.dtypes if situation._measured else {p: p.dtype for p in names}
        sizes = {parameter: parameter.numel() * dtypes[parameter].itemsize for parameter in reversed(names)}
        choices = (spread(sizes, level / _LEVELS) for level in range(1, _LEVELS + 1))
        by_size = {sum(sizes[parameter] for parameter in chosen): chosen for chosen in choices}
        return [self._with(_names=frozenset(map(names.get, by_size[size])), _bytes=size) for size in sorted(by_size)]

    def estimate(self, cost: Cost) -> None:
        cost._keeping = dataclasses.replace(cost._keeping, away=cost._basis.parameters_named(self._names))

    def describe(self) -> str:
        if not self._names:
            return "nothing to move"
        return f"{format_bytes(self._bytes)} of weights live on the host, with their gradients and state"

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        if isinstance(error, Unsuitable) and not self._stay.issuperset(error.modules):
            return self._with(_stay=self._stay.union(error.modules))
        return None

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        names = {p: name for p, name in _movable(setup.model, setup._findings, ()).items() if name in self._names}
        with ExitStack() as stack:
            if names and link.is_remote(setup.device):
                setup._keeping = dataclasses.replace(setup._keeping, away=frozenset(names))
                dtypes = {p: setup._narrowed.get(p, torch.float32 if p.requires_grad else p.dtype) for p in names}
                window = fetch_window(p.numel() * dtype.itemsize for p, dtype in dtypes.items())
                stream = WeightStream(setup._weights, names, setup.device, window)
                stack.callback(stream.forget)
                setup.forward_contexts.append(lambda: stream.forward_pass(checking=setup._audited))
                setup._holders.insert(0, stream.hold)
                if setup.trial:
                    setup._step_contexts.append(lambda: nullcontext() if setup._timed else stream.watching_stand_ins())
                owners = (m for m in setup.model.modules() if any(p in names for p in m.parameters(recurse=False)))
                for module in filter(can_patch, dict.fromkeys([setup.model, *owners])):
                    stack.enter_context(patched(module, _fetching, _Access(stream, setup._weights)))
            yield


def _movable(model: nn.Module, findings: Findings, stay: Container[str]) -> dict[Tensor, str]:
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
        if 4 * p.numel() >= SMALLEST_STREAMED and not (p in fixed or id(p) in findings.written or name in stay)
    }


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
