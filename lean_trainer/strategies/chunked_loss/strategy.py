"""Keeps a large vocabulary's logits from ever existing whole. Each output layer, or head, returns a lazy tensor."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil, prod
from typing import Any

from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory import link
from lean_trainer._core.patching import patched, without_numbers
from lean_trainer._planner.strategy import BuiltInStrategy, PlanSituation, Strategy
from lean_trainer._step.lazy.axes import Axis
from lean_trainer._step.lazy.graph import Scope
from lean_trainer._step.lazy.recording import STALE
from lean_trainer._step.lazy.tensor import LazyTensor, can_seed, made_real, recording, refuse_escapes, seed
from lean_trainer._step.setup import StepSetup
from lean_trainer.strategies.chunked_loss.cross_entropy import NAME, chunk_size, fused_loss

#: A layer with so many times more outputs than inputs may be a head, if it has a vocabulary's size or any size.
_WIDE, _VERY_WIDE = 2, 8
#: The backward pass of a usual loss holds three tensors of a chunk's size, in fp32.
_BYTES_PER_LOGIT = 12
#: Beside `tiling`, a chunk shrinks towards a tile's size by up to this factor.
_MOST_SHRUNK = 4


class ChunkedLoss(BuiltInStrategy):
    """Computes each head, and what the loss does to each token's logits, a chunk of tokens at a time.

    Any other use of the logits computes the real tensor, so the result is always right.
    """

    name = NAME
    order = 20
    profiled = True
    conflicts = {"double_backward": "the chunked loss can be differentiated only once"}

    def __init__(self) -> None:
        self._heads: tuple[str, ...] = ()
        #: The heads whose logits have turned out to be needed whole.
        self._whole: tuple[str, ...] = ()
        self._careful = False

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        if self.is_noop:
            return [self.with_settings(_heads=())]
        modules = situation.state.named_modules()
        linears: dict[str, Any] = {name: module for name, module in modules.items() if _is_plain_linear(module)}
        if not linears:
            raise Unsuitable(self.name, "the model has no nn.Linear to end in")
        heads = tuple(name for name in _likely_heads(situation.model, modules, linears) if name not in self._whole)
        if not heads:
            raise Unsuitable(self.name, _NEEDS_WHOLE)
        few_classes = all(linears[name].out_features <= linears[name].in_features for name in heads)
        return [self.with_settings(_heads=heads, is_noop=few_classes)]

    def describe(self) -> str:
        if not self._heads:
            return f"no effect: {_NEEDS_WHOLE}"
        others = f"; not those of {', '.join(self._whole)}, which the loss needs whole" * bool(self._whole)
        return f"computes the logits a chunk at a time{others}"

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if not isinstance(error, Unsuitable) or self.is_noop:
            return None
        if error.reason == STALE and not self._careful:
            return self.with_settings(_careful=True)
        if isinstance(error, _SomeWhole) and (new := [name for name in error.modules if name not in self._whole]):
            return self.with_settings(_whole=(*self._whole, *new))
        return self.with_settings(is_noop=True) if required else None

    @contextmanager
    def apply(self, setup: StepSetup) -> Iterator[None]:
        """With few classes it saves nothing and is marked `is_noop`, but a user who names it still gets it."""
        heads, modules = _LazyHeads(setup, self._careful), setup.state.named_modules()
        present = [name for name in self._heads if name in modules]
        setup.forward_contexts.append(lambda: heads.forward_pass(checking=setup.trial and bool(present)))
        with ExitStack() as stack:
            for name in present:
                stack.enter_context(patched(modules[name], _run_head, heads, name))
            yield


_NEEDS_WHOLE = "the loss needs the whole logits"


class _SomeWhole(Unsuitable):
    """These heads gain nothing, but others do."""


def _is_plain_linear(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")  # A parametrized one runs code when read.
    plain_weight = type(weight) is nn.Parameter and weight.is_floating_point()
    return plain_weight and _torch.forward_of(module) is nn.Linear.forward


def _likely_heads(model: nn.Module, modules: Mapping[str, nn.Module], linears: Mapping[str, Any]) -> list[str]:
    """The last layer, and those that are wide and feed no other. The profile shows whether the guess was right."""
    own = set(model.modules())
    last = [name for name, linear in linears.items() if linear in own][-1:]
    widths = {linear.in_features for linear in linears.values()}
    vocabularies = {module.num_embeddings for module in modules.values() if isinstance(module, nn.Embedding)}
    vocabularies |= {linears[name].out_features for name in last}
    widest = max(linear.out_features for linear in linears.values())
    only_widest = sum(linear.out_features == widest for linear in linears.values()) == 1

    kinds = Counter(map(without_numbers, linears))

    def is_head(name: str, inputs: int, outputs: int) -> bool:
        if kinds[without_numbers(name)] > 1 and outputs not in vocabularies:  # Such as an adapter in every block.
            return False
        feeds_another = outputs in widths or (outputs / 2 in widths and outputs not in vocabularies)  # As in a gate.
        wide = outputs >= inputs * (_WIDE if outputs in vocabularies else _VERY_WIDE)
        return not feeds_another and (wide or (only_widest and outputs == widest))

    wide = [name for name, linear in linears.items() if is_head(name, linear.in_features, linear.out_features)]
    return list(dict.fromkeys([*wide, *last]))


class _LazyHeads:
    def __init__(self, setup: StepSetup, careful: bool) -> None:
        self.setup, self._careful = setup, careful
        self.scope: Scope | None = None
        #: For each call in this pass, by its seed's name: the head, and the number of its logits.
        self.calls: dict[str, tuple[str, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a patched model runs its plain code."""
        return type(None), ()

    @contextmanager
    def forward_pass(self, *, checking: bool) -> Iterator[None]:
        scope = Scope(NAME, self.setup.state.written, fused_loss=None if self.setup.evaluating else fused_loss)
        scope.sampled, scope.careful = self.setup.samples_tiles, self._careful
        scope.checking = self.setup.checking and self.setup.trial  # A real step must not wait for the device.
        if link.is_accelerator(self.setup.device) and not (self.setup.facts.uneven or self.setup.stream):
            scope.compiler = self.setup.compiler  # It compiles for each size of chunk, and cannot fetch a weight.
        self.scope, self.calls = scope, {}
        try:
            with recording(scope):
                yield
        finally:
            self.scope = None
        if checking:
            self._check(scope)
        refuse_escapes(scope)

    def _check(self, scope: Scope) -> None:
        calls = self.calls.items()
        chunked = {head for call, (head, size) in calls if 2 * scope.largest.get(call, 0) <= size}
        chunked -= {head for call, (head, _) in calls if call in scope.escaped}
        if not chunked:
            raise Unsuitable(NAME, _NEEDS_WHOLE)
        if whole := {head for head, _ in self.calls.values()} - chunked:
            raise _SomeWhole(NAME, _NEEDS_WHOLE, modules=tuple(sorted(whole)))


def _run_head(
    heads: _LazyHeads | None, name: str, module: nn.Linear, forward: Callable[..., Any], /, input: Any
) -> Any:
    if heads is None or heads.scope is None:
        return forward(input)
    input = made_real(input) if isinstance(input, LazyTensor) else input
    if not can_seed(input, heads.scope):
        return forward(input)
    call = f"{name}:{len(heads.calls)}"
    heads.calls[call] = name, prod(input.shape[:-1]) * module.out_features
    return forward(seed(input, heads.scope, call, _chunks(input, module.weight, heads.setup.tile_bytes)))


def _chunks(input: Tensor, weight: Tensor, tile_bytes: int) -> dict[Axis, int]:
    """All tokens as one axis. Where the loss puts the classes between them, one dimension must do."""
    *sizes, _ = input.shape
    tokens = prod(sizes)
    most = chunk_size(tokens, weight)
    most = (
        min(most, max(ceil(most / _MOST_SHRUNK), tile_bytes // (_BYTES_PER_LOGIT * len(weight))))
        if tile_bytes
        else most
    )
    axes = [
        Axis(prod(sizes[:dim]), size) for dim, size in enumerate(sizes) if size == max(sizes) or size * most >= tokens
    ]
    return {axis: ceil(most * axis.length / tokens) for axis in (Axis(1, tokens), *axes) if axis.length > 1}
