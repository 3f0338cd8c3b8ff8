"""Activation checkpointing: finds the blocks worth recomputing, and offers as many of them as the budget needs."""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from torch import nn

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory import link
from lean_trainer._core.patching import patched
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profile import Block, Profile, Span
from lean_trainer._planner.costs.trace import Call
from lean_trainer._planner.strategy import BuiltInStrategy, PlanSituation, Strategy
from lean_trainer._step.setup import StepSetup
from lean_trainer.strategies.checkpointing.recompute import NAME, Checkpointer, InputChanged, OpRangeFailed, OpRanges

_MOST_OPTIONS, _ATTENTION_STEPS = 48, 8
#: Attention with a smaller share of a block's arithmetic is not worth keeping.
_NOTABLE_ATTENTION = 0.1
#: A module is split into its children only if they hold this share of what it saves.
_COVERAGE = 0.6
#: A finer partition is preferred if it has at most this share of the peak. Op ranges cost the host more time.
_WORTH_FINER, _WORTH_OP_RANGES, _WORTH_OFFLOADING = 0.95, 0.9, 0.9
_ROUNDS, _FINEST = 24, 16


class Checkpointing(BuiltInStrategy):
    """Keeps only the inputs of some blocks, and runs those blocks again in the backward pass."""

    name = NAME
    order = 30
    training_only = needs_recheck = spares_copies = True

    def __init__(self) -> None:
        self._blocks: tuple[Block, ...] = ()
        self._total_blocks = 0
        # The rest is what failed trials have taught.
        self._avoid: frozenset[str] = frozenset()
        self._copy_inputs: frozenset[int] = frozenset()
        self._op_ranges = True
        self._failure = ""

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        profile, regions = situation.profiled.profile, {call.name for call in situation.profiled.regions}
        # An op range holds on to what its tiled chains have made, and so saves less than the trace suggests.
        blocks = _find_blocks(profile, self._avoid, regions, op_ranges=False) if profile.trace.tiled else ()
        blocks = blocks or _find_blocks(profile, self._avoid, regions, op_ranges=self._op_ranges)
        if situation.facts.hidden_state and self._avoid:
            raise Unsuitable(self.name, f"a block has state that cannot be put back ({self._failure})")
        if not blocks:
            own = "the model already recomputes its blocks" if profile.trace.rerun else ""
            if profile.trace.overwritten and not own:
                own = "the forward pass writes to tensors that it has saved, or shares them with NumPy"
            raise Unsuitable(self.name, self._failure or own or "no submodule keeps more than its input and output")
        # The last block would be recomputed at once, so it is checkpointed only if that lowers the peak.
        skip_last = len(blocks) > 1 and _peak(profile, blocks[:-1]) <= _peak(profile, blocks)
        counts = {math.ceil((len(blocks) - skip_last) * step / _MOST_OPTIONS) for step in range(1, _MOST_OPTIONS + 1)}
        keeping = tuple(_keeping_attention(profile, block) for block in blocks)
        ladder = [keeping[:count] for count in sorted(counts)]
        if keeping != blocks:  # Attention is the dearest to run again, so it is the last to go.
            most = max(counts)
            ends = sorted({math.ceil(most * step / _ATTENTION_STEPS) for step in range(1, _ATTENTION_STEPS + 1)})
            ladder += [(*blocks[:end], *keeping[end:most]) for end in ends]
        options = [self.with_settings(_blocks=each, _total_blocks=len(blocks)) for each in dict.fromkeys(ladder)]
        if link.is_accelerator(situation.device) and profile.trace.hooked and not regions:
            # Smaller blocks keep more inputs, which cost nothing if they are offloaded.
            finer = _find_blocks(profile, self._avoid, regions, op_ranges=False, quota=math.inf)
            leaner = _peak(profile, finer, math.inf) < _WORTH_OFFLOADING * _peak(profile, blocks, math.inf)
            if leaner and len(finer) > len(blocks):
                options.append(self.with_settings(_blocks=finer, _total_blocks=len(finer), is_side_option=True))
        return options

    def default_option(self, options: Sequence[Strategy]) -> Strategy:
        ladder = (option for option in options if isinstance(option, Checkpointing) and not option.is_side_option)
        return max(ladder, key=Checkpointing.count_blocks)

    def count_blocks(self) -> int:
        return len(self._blocks)

    def estimate(self, cost: PlanCost) -> None:
        cost.recomputed = self._blocks

    def _effect(self) -> str:
        left_out = f"; not {self._failure}" if self._failure else ""
        keeping = sum(bool(block.keeps_attention) for block in self._blocks)
        kept = f", but not the attention of {keeping}" if keeping else ""
        return f"recomputes {len(self._blocks)} of {self._total_blocks} blocks{kept}{left_out}" if self._blocks else ""

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if not isinstance(error, Unsuitable) or self._avoid.issuperset(error.modules):
            return None
        if isinstance(error, OpRangeFailed) and self._op_ranges:
            return self.with_settings(_op_ranges=False)
        if isinstance(error, InputChanged) and error.position not in self._copy_inputs:
            return self.with_settings(_copy_inputs=self._copy_inputs | {error.position})
        failure = f"{error.modules[0]}: {error.reason}"
        return self.with_settings(_avoid=self._avoid.union(error.modules), _failure=failure)

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        written, find = setup.state.written, setup.model.get_submodule
        checkpointer = Checkpointer(setup.device, written, lambda: setup.checking, self._copy_inputs, setup.holders)
        checkpointer.weights = setup.state.weights.parameters()
        stack.callback(checkpointer.release)
        setup.forward_contexts.append(checkpointer.forward_pass)
        setup.spares_cache = True  # A generation cache would hold on to part of what checkpointing frees.
        names = {module: name for name, module in setup.model.named_modules()}
        by_module = {name: [b for b in self._blocks if b.module == name] for name in {b.module for b in self._blocks}}
        for name, blocks in by_module.items():
            if whole := next((block for block in blocks if not (block.children or block.op_range)), None):
                keeps = bool(whole.keeps_attention)
                if not (setup.compiler and setup.compiler.takes_over(name, keeps_attention=keeps)):
                    stack.enter_context(patched(find(name), Checkpointer.run_module, checkpointer, name, keeps))
            elif stops := dict(block.children for block in blocks if block.children):
                stack.enter_context(patched(find(name), Checkpointer.run_sequential, checkpointer, names, stops))
        for name, blocks in by_module.items():  # Last, so that an op range ends before the next block begins.
            if ranges := [block for block in blocks if block.op_range]:
                members = {find(block.op_range[0]): {n: find(n) for n in block.op_range} for block in ranges}
                op_ranges = OpRanges(checkpointer, members)
                stack.enter_context(patched(find(name), OpRanges.run_parent, op_ranges))
                for border in {child for block in ranges for child in (block.op_range[0], block.until) if child}:
                    stack.enter_context(patched(find(border), OpRanges.run_border, op_ranges))


def _peak(profile: Profile, blocks: tuple[Block, ...], quota: float = 0) -> float:
    return max(profile.peaks(blocks, 1.0, "freed", quota))


def _keeping_attention(profile: Profile, block: Block) -> Block:
    """The block that does so, if a byte of its attention's result spares more arithmetic than one of all the rest."""
    spans, ops, sizes = profile.spans[block], profile.trace.ops, profile.sizes(1.0)
    if block.children or block.op_range:
        return block
    found = list(map(profile.attention_in, spans))
    flops, size = sum(ops[tick].flops for ticks, _ in found for tick in ticks), sum(sizes[a].sum() for _, a in found)
    all_flops = sum(op.flops for span in spans for op in ops[span.start : span.end])
    if flops <= _NOTABLE_ATTENTION * all_flops or flops * sum(map(profile.interior_bytes, spans)) <= all_flops * size:
        return block
    keeping = replace(block, keeps_attention=True)
    profile.spans[keeping] = [span._replace(keeps_attention=True) for span in spans]
    return keeping


def _find_blocks(
    profile: Profile, avoid: frozenset[str], regions: Container[str], *, op_ranges: bool, quota: float = 0
) -> tuple[Block, ...]:
    """The leanest partition, in the order of the forward pass, since early blocks' memory is held the longest.

    A compiled region is a block of its own, or in none. `quota` bytes of inputs are offloaded.
    """
    if "" in regions:
        return ()
    best: tuple[Block, ...] = ()
    best_peak, seen, root = math.inf, set(), profile.trace.root
    for with_ranges in (False, True) if op_ranges else (False,):
        partitioner = _Partitioner(profile, avoid, regions, with_ranges)
        limit = total = profile.interior_bytes(_span(root))
        best_peak *= _WORTH_OP_RANGES if with_ranges else 1
        for _ in range(_ROUNDS):
            limit /= 1.5
            blocks = tuple(dict.fromkeys(block for block, size in partitioner.split(root, limit) if size))
            if blocks in seen and limit * _FINEST < total / max(1, len(blocks)):  # Nothing splits any finer.
                break
            if blocks and blocks not in seen:
                seen.add(blocks)
                if (peak := _peak(profile, blocks, quota)) < _WORTH_FINER * best_peak:
                    best, best_peak = blocks, peak
    return best


class _Partitioner:
    """Covers the profiled calls with blocks that each free at most `limit` bytes. It lists each with its bytes."""

    def __init__(self, profile: Profile, avoid: frozenset[str], regions: Container[str], op_ranges: bool) -> None:
        self._profile, self._regions, self._op_ranges = profile, regions, op_ranges
        self._avoid = avoid | profile.trace.rerun
        self._calls: dict[str, list[Call]] = {}
        self._usable: dict[int, bool] = {}
        self._index(profile.trace.root)

    def _index(self, call: Call) -> bool:
        """Returns whether a larger block may contain this call."""
        self._calls.setdefault(call.name, []).append(call)
        below = [self._index(child) for child in call.children]
        self._usable[id(call)] = all(below) and not call.lazy and call.name not in self._avoid
        return self._can_join(call)

    def _can_join(self, call: Call) -> bool:
        return self._usable[id(call)] and call.name not in self._regions

    def _can_recompute(self, spans: Iterable[Span]) -> bool:
        trace = self._profile.trace
        return not trace.overwritten or all(trace.can_recompute(span.start, span.end) for span in spans)

    def _cover(self, call: Call, limit: float) -> list[tuple[Block, float]]:
        size, usable = self._profile.interior_bytes(_span(call)), self._usable[id(call)]
        usable &= self._can_recompute(map(_span, self._calls[call.name]))
        if not size or (call.name in self._regions and not usable):
            return []
        if call.name not in self._regions and (size > limit or not usable):
            finer = self.split(call, limit)
            if not usable or sum(part for _, part in finer) >= _COVERAGE * size:
                return finer
        if (block := Block(call.name)) not in self._profile.spans:
            self._profile.spans[block] = list(map(_span, self._calls[call.name]))
        return [(block, size)]

    def split(self, call: Call, limit: float) -> list[tuple[Block, float]]:
        """Layers that save only their input and output free nothing alone, so neighbours are joined into ranges."""
        children, calls = call.children, self._calls[call.name]

        def always_calls(modules: list[nn.Module]) -> bool:
            return all([child.module for child in each.children] == modules for each in calls)

        def one_by_one(start: int, stop: int) -> list[tuple[Block, float]]:
            return [found for child in children[start:stop] for found in self._cover(child, limit)]

        def size(start: int, stop: int) -> float:
            joinable = all(map(self._can_join, children[start:stop]))
            joinable &= self._can_recompute(_range_span(each, start, stop, sequential) for each in calls)
            return self._profile.interior_bytes(_range_span(call, start, stop, sequential)) if joinable else math.inf

        sequential = _torch.forward_of(call.module) is nn.Sequential.forward and always_calls(list(call.module))  # type: ignore[call-overload]
        if not (sequential or (self._op_ranges and always_calls([child.module for child in children]))):
            return one_by_one(0, len(children))
        # An op range starts and ends at a child that is called nowhere else.
        cuts = [at for at, child in enumerate(children) if sequential or len(self._calls[child.name]) == len(calls)]
        cuts.append(len(children))
        found = one_by_one(0, cuts[0])
        while len(cuts) > 1:
            start = cuts.pop(0)
            while len(cuts) > 1 and size(start, cuts[1]) <= limit:
                del cuts[0]
            stop = cuts[0]
            apart, together = one_by_one(start, stop), size(start, stop)
            no_gain = stop == start + 1 if sequential else together * _COVERAGE <= sum(part for _, part in apart)
            if no_gain or together == math.inf:
                found += apart
                continue
            names, until = tuple(c.name for c in children[start:stop]), children[stop].name if children[stop:] else None
            block = Block(call.name, (start, stop)) if sequential else Block(call.name, op_range=names, until=until)
            self._profile.spans[block] = [_range_span(each, start, stop, sequential) for each in calls]
            found.append((block, together))
        return found


def _span(call: Call) -> Span:
    return Span(call.start, call.end, tuple(call.inputs))


def _range_span(parent: Call, start: int, stop: int, sequential: bool) -> Span:
    children = parent.children
    end = children[stop - 1].end if sequential else children[stop].start if stop < len(children) else parent.end
    return Span(children[start].start, end, tuple(children[start].inputs))
