"""Recomputes as many blocks as the budget needs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from lean_trainer._costs.cost import Cost
from lean_trainer._costs.profile import Block
from lean_trainer._errors import Unsuitable
from lean_trainer._memory import link
from lean_trainer._patching import patched
from lean_trainer.strategies._blocks import find_blocks
from lean_trainer.strategies._recompute import NAME, InputChanged, Recomputer, TapeFailed
from lean_trainer.strategies._registry import register
from lean_trainer.strategies._stretches import Stretches
from lean_trainer.strategies.base import Setup, Situation, Strategy

_MOST_OPTIONS = 48
_WORTH_A_FINER_CUT = 0.9


@register
class Checkpointing(Strategy):
    """Keeps only the inputs of some blocks, and runs those blocks again in the backward pass."""

    name = NAME
    _training_only = True
    order = 30
    _checked = True

    def __init__(self) -> None:
        self._blocks: tuple[Block, ...] = ()
        self._found = 0
        self._avoid: frozenset[str] = frozenset()
        self._copy_inputs: frozenset[int] = frozenset()
        self._tapes = True
        self._failure = ""

    def options(self, situation: Situation) -> Sequence[Strategy]:
        profile, regions = situation._basis.profile, {call.name for call in situation._basis.regions}
        blocks = find_blocks(profile, self._avoid, regions, tapes=self._tapes)
        if situation._findings.hidden_state and self._avoid:
            raise Unsuitable(self.name, f"a block has state that cannot be put back ({self._failure})")
        if not blocks:
            own = "the model already recomputes its blocks" if profile.trace.rerun else ""
            raise Unsuitable(self.name, self._failure or own or "no submodule keeps more than its input and output")
        # The last block's tensors would be made again at once, so they are dropped only if that helps.
        if len(blocks) > 1 and max(profile.peaks(blocks[:-1], 1.0, "freed")) <= max(
            profile.peaks(blocks, 1.0, "freed")
        ):
            useful = len(blocks) - 1
        else:
            useful = len(blocks)
        counts = {math.ceil(useful * step / _MOST_OPTIONS) for step in range(1, _MOST_OPTIONS + 1)}
        options = [self._with(_blocks=blocks[:count], _found=len(blocks)) for count in sorted(counts)]
        if link.is_remote(situation.device) and profile.trace.hooked and not regions:
            # Smaller blocks keep more inputs, which cost nothing if they wait on the host.
            finer = find_blocks(profile, self._avoid, regions, tapes=False, quota=math.inf)
            peaks = [max(profile.peaks(each, 1.0, "freed", math.inf)) for each in (finer, blocks)]
            if len(finer) > len(blocks) and peaks[0] < _WORTH_A_FINER_CUT * peaks[1]:
                options.append(self._with(_blocks=finer, _found=len(finer), _aside=True))
        return options

    def _customary(self, options: Sequence[Strategy]) -> Strategy:
        return [option for option in options if not option._aside][-1]

    def estimate(self, cost: Cost) -> None:
        cost._recomputed = self._blocks

    def describe(self) -> str:
        left = f"; not {self._failure}" if self._failure else ""
        return f"recomputes {len(self._blocks)} of {self._found} blocks{left}" if self._blocks else ""

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        if not isinstance(error, Unsuitable) or self._avoid.issuperset(error.modules):
            return None
        if isinstance(error, TapeFailed) and self._tapes:
            return self._with(_tapes=False)
        if isinstance(error, InputChanged) and error.position not in self._copy_inputs:
            return self._with(_copy_inputs=self._copy_inputs | {error.position})
        return self._with(_avoid=self._avoid.union(error.modules), _failure=f"{error.modules[0]}: {error.reason}")

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        model = setup.model
        written, holders = setup._findings.written, setup._holders
        recomputer = Recomputer(setup.device, written, lambda: setup._audited, self._copy_inputs, holders)
        setup.forward_contexts.append(recomputer.forward_pass)
        setup._spares_cache = True  # It would hold on to part of what recomputing lets go.
        names = {module: name for name, module in model.named_modules()}
        by_module = {name: [b for b in self._blocks if b.module == name] for name in {b.module for b in self._blocks}}
        with ExitStack() as stack:
            stack.callback(recomputer.release)
            for name, blocks in by_module.items():
                if Block(name) in blocks and setup._compiler and setup._compiler.takes_over(name):
                    continue
                if Block(name) in blocks:
                    stack.enter_context(patched(model.get_submodule(name), _whole, recomputer, name))
                elif stops := dict(block.children for block in blocks if block.children):
                    stack.enter_context(patched(model.get_submodule(name), _in_runs, recomputer, names, stops))
            for name, blocks in by_module.items():  # Last, so that a stretch ends before the next block begins.
                if taped := [block for block in blocks if block.stretch]:
                    stack.enter_context(_in_stretches(recomputer, model, name, taped))
            yield


@contextmanager
def _in_stretches(recomputer: Recomputer, model: nn.Module, parent: str, blocks: list[Block]) -> Iterator[None]:
    find = model.get_submodule
    stretches = Stretches(recomputer, {find(b.stretch[0]): {name: find(name) for name in b.stretch} for b in blocks})
    with ExitStack() as stack:
        stack.enter_context(patched(find(parent), Stretches.parent, stretches))
        for name in {name for block in blocks for name in (block.stretch[0], block.until) if name}:
            stack.enter_context(patched(find(name), Stretches.border, stretches))
        yield


def _whole(
    recomputer: Recomputer,
    name: str,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return recomputer.run((name,), [module], forward, args, kwargs)


def _in_runs(
    recomputer: Recomputer,
    names: dict[nn.Module, str],
    stops: dict[int, int],
    module: nn.Sequential,
    forward: Any,
    /,
    input: Any,
) -> Any:
    layers, start = list(module), 0
    while start < len(layers):
        run = layers[start : stops.get(start, start + 1)]
        if start in stops:
            input = recomputer.run(
                tuple(names[layer] for layer in run), run, functools.partial(_chain, run), (input,), {}
            )
        else:
            input = _chain(run, input)
        start += len(run)
    return input


def _chain(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
