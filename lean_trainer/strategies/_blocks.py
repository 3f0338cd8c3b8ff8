"""Finds the blocks worth recomputing, from the calls that the profile saw."""

import math
from collections.abc import Container
from dataclasses import dataclass

from torch import nn

from lean_trainer import _torch
from lean_trainer._costs.profile import Block, Profile, Span
from lean_trainer._costs.trace import Call

#: A module is cut into its children only if they hold this share of what it saves.
_COVERAGE = 0.6
#: A finer partition must be this much leaner to be preferred.
_WORTH = 0.95
_ROUNDS, _FINEST = 24, 16
#: And by this much more if it needs tapes, which cost the host more time.
_WORTH_TAPING = 0.9


def find_blocks(
    profile: Profile, avoid: frozenset[str], regions: Container[str], *, tapes: bool, quota: float = 0
) -> tuple[Block, ...]:
    """The leanest partition, in the order of the forward pass. Early blocks' memory is held the longest.

    A compiled region is a block of its own, or in none. `quota` bytes of inputs wait on the host.
    """
    if "" in regions:
        return ()
    best: tuple[Block, ...] = ()
    best_peak = float("inf")
    seen = set()
    for taping in (False, True)[: 1 + tapes]:
        finder = _Finder(profile, avoid, regions, taping)
        limit = total = finder.interior(profile.trace.root)
        best_peak *= _WORTH_TAPING if taping else 1
        for _ in range(_ROUNDS):
            limit /= 1.5
            blocks = tuple(dict.fromkeys(block for block, size in finder.inside(profile.trace.root, limit) if size))
            if blocks in seen and limit * _FINEST < total / max(1, len(blocks)):  # Nothing is cut any finer.
                break
            if blocks and blocks not in seen:
                seen.add(blocks)
                peak = max(profile.peaks(blocks, 1.0, "freed", quota))
                if peak < _WORTH * best_peak:
                    best, best_peak = blocks, peak
    return best


def is_plain_sequential(module: nn.Module) -> bool:
    return _torch.forward_of(module) is nn.Sequential.forward


def _span(call: Call) -> Span:
    return Span(call.start, call.end, tuple(call.inputs))


@dataclass
class _Finder:
    profile: Profile
    avoid: frozenset[str]
    regions: Container[str]
    taping: bool

    def __post_init__(self) -> None:
        self._calls: dict[str, list[Call]] = {}
        self._usable: dict[int, bool] = {}
        self._index(self.profile.trace.root)

    def _index(self, call: Call) -> bool:
        self._calls.setdefault(call.name, []).append(call)
        below = [self._index(child) for child in call.children]
        usable = all(below) and not call.lazy and call.name not in self.avoid | self.profile.trace.rerun
        self._usable[id(call)] = usable
        return usable and call.name not in self.regions

    def interior(self, call: Call) -> float:
        return self.profile.interior_bytes(_span(call))

    def _cover(self, call: Call, limit: float) -> list[tuple[Block, float]]:
        size = self.interior(call)
        if not size:
            return []
        usable = self._usable[id(call)]
        if call.name in self.regions:
            if not usable:
                return []
        elif size > limit or not usable:
            finer = self.inside(call, limit)
            if not usable or sum(part for _, part in finer) >= _COVERAGE * size:
                return finer
        block = Block(call.name)
        if block not in self.profile.spans:
            self.profile.spans[block] = [_span(each) for each in self._calls[call.name]]
        return [(block, size)]

    def inside(self, call: Call, limit: float) -> list[tuple[Block, float]]:
        """Layers that save only their input and output give nothing alone, but do in runs."""
        children = call.children
        chain = is_plain_sequential(call.module) and self._is_regular(call, list(call.module))  # type: ignore[call-overload]
        if not (chain or (self.taping and self._is_regular(call, [child.module for child in children]))):
            return [found for child in children for found in self._cover(child, limit)]
        # A tape starts and ends at a child that is called nowhere else.
        calls = len(self._calls[call.name])
        cuts = [at for at, child in enumerate(children) if chain or len(self._calls[child.name]) == calls]
        cuts.append(len(children))
        found = [block for child in children[: cuts[0]] for block in self._cover(child, limit)]

        def size(start: int, stop: int) -> float:
            if not all(self._usable[id(c)] and c.name not in self.regions for c in children[start:stop]):
                return math.inf
            return self.profile.interior_bytes(_run(call, start, stop, chain))

        first = 0
        while first < len(cuts) - 1:
            last = first + 1
            while last < len(cuts) - 1 and size(cuts[first], cuts[last + 1]) <= limit:
                last += 1
            start, stop, first = cuts[first], cuts[last], last
            apart = [block for child in children[start:stop] for block in self._cover(child, limit)]
            together = size(start, stop)
            if together == math.inf or (
                stop == start + 1 if chain else together * _COVERAGE <= sum(n for _, n in apart)
            ):
                found += apart
                continue
            names, until = tuple(c.name for c in children[start:stop]), children[stop].name if children[stop:] else None
            block = Block(call.name, (start, stop)) if chain else Block(call.name, stretch=names, until=until)
            self.profile.spans[block] = [_run(each, start, stop, chain) for each in self._calls[call.name]]
            found.append((block, together))
        return found

    def _is_regular(self, call: Call, modules: list[nn.Module]) -> bool:
        """Whether every call of this module calls just these, in this order."""
        return all([child.module for child in each.children] == modules for each in self._calls[call.name])


def _run(parent: Call, start: int, stop: int, chain: bool) -> Span:
    children = parent.children
    end = children[stop - 1].end if chain else children[stop].start if stop < len(children) else parent.end
    return Span(children[start].start, end, tuple(children[start].inputs))
