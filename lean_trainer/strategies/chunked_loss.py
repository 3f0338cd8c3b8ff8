"""Keeps a large vocabulary's logits from ever existing whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._errors import Unsuitable
from lean_trainer._patching import Switch, patched
from lean_trainer.strategies._lazy_logits import NAME, Head, lazy_logits
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy


@register
class ChunkedLoss(Strategy):
    """The output layer returns a promise of its logits, which `cross_entropy` redeems a chunk at a time.

    Any use that the promise does not know turns it into the real tensor, so the result is always right.
    """

    name = NAME
    order = 20
    conflicts = {"double_backward": "the chunked loss can be differentiated only once"}

    def __init__(self) -> None:
        self._heads: tuple[str, ...] = ()

    def options(self, situation: Situation) -> Sequence[Strategy]:
        if self._idle:
            return [self]
        modules = situation.model.named_modules()
        linears = {
            name: m for name, m in modules if _torch.forward_of(m) is nn.Linear.forward and _has_ordinary_weight(m)
        }
        if not linears:
            raise Unsuitable(self.name, "the model has no nn.Linear to end in")
        # The output layer is the last one or the widest, and the profile shows whether the guess was right.
        widest = max(linear.out_features for linear in linears.values())
        wide = [name for name, linear in linears.items() if linear.out_features == widest]
        heads = tuple(dict.fromkeys([*(wide if len(wide) == 1 else ()), list(linears)[-1]]))
        narrow = all(linears[name].out_features <= linears[name].in_features // 2 for name in heads)
        return [self._with(_heads=heads, _idle=narrow)]

    def describe(self) -> str:
        return (
            "the logits exist only a chunk at a time" if self._heads else "no effect: the loss needs the whole logits"
        )

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        return self._with(_idle=True) if required and isinstance(error, Unsuitable) and not self._idle else None

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        state = _State(eager=not setup._evaluating)
        setup.forward_contexts.append(lambda: state.forward(checking=setup.trial and bool(self._heads)))
        with ExitStack() as patches:
            for name in self._heads:
                patches.enter_context(patched(setup.model.get_submodule(name), _promise, state))
            yield


@dataclass
class _State:
    #: Whether the gradients may be made in the forward pass.
    eager: bool
    switch: Switch = field(default_factory=Switch)
    chunked: bool = False
    heads: list[Head] = field(default_factory=list)

    @contextmanager
    def forward(self, *, checking: bool) -> Iterator[None]:
        self.chunked = False
        try:
            with self.switch.set():
                yield
            for head in self.heads:  # Logits that were kept for a hook must not be made from updated weights.
                head.redeem_all()
        finally:
            self.heads.clear()
        if checking and not self.chunked:
            raise Unsuitable(NAME, "the output layer does not lead straight to cross_entropy")

    def note_use(self) -> None:
        self.chunked = True


def _has_ordinary_weight(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")  # A parametrized one runs code when read.
    return type(weight) is nn.Parameter and weight.is_floating_point()


def _promise(state: _State, module: nn.Linear, forward: Callable[..., Tensor], /, input: Tensor) -> Tensor:
    ordinary = type(input) is Tensor and input.ndim > 1 and input.numel() and not input.is_nested
    if not (state.switch.on and torch.is_grad_enabled() and ordinary):
        return forward(input)
    # A weight that lives on the host is fetched by its first use, which must not be inside a custom function.
    state.heads.append(Head(module.weight[...], module.bias, input.device, state.note_use, state.eager))
    return lazy_logits(input, state.heads[-1], lambda: forward(input))
