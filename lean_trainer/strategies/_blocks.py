"""Finds the blocks worth recomputing, from the calls that the profile saw."""

from dataclasses import dataclass

from torch import nn

from lean_trainer._costs.profile import Block, Profile, Span
from lean_trainer._costs.trace import Call

#: A module is cut into its children only if they hold this share of what it saves.
_COVERAGE = 0.6
#: A finer partition must be this much leaner to be preferred.
_WORTH = 0.95


def find_blocks(profile: Profile, avoid: frozenset[str]) -> tuple[Block, ...]:
    """The leanest partition, in the order of the forward pass. Early blocks' memory is held the longest."""
    finder = _Finder(profile, avoid)
    limit = finder.interior(profile.trace.root)
    best: tuple[Block, ...] = ()
    best_peak = float("inf")
    seen = set()
    for _ in range(24):
        limit /= 1.5
        blocks = tuple(dict.fromkeys(block for block, size in finder.inside(profile.trace.root, limit) if size))
        if blocks and blocks not in seen:
            seen.add(blocks)
            peak = max(profile.peaks(blocks, 1.0, "freed"))
            if peak < _WORTH * best_peak:
                best, best_peak = blocks, peak
    return best


def is_plain_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _span(first: Call, last: Call) -> Span:
    return Span(first.start, last.end, tuple(first.inputs))


@dataclass
class _Finder:
    profile: Profile
    avoid: frozenset[str]

    def __post_init__(self) -> None:
        self._calls: dict[str, list[Call]] = {}
        self._usable: dict[int, bool] = {}
        self._index(self.profile.trace.root)

    def _index(self, call: Call) -> bool:
        self._calls.setdefault(call.name, []).append(call)
        below = [self._index(child) for child in call.children]
        self._usable[id(call)] = all(below) and not call.lazy and call.name not in self.avoid | self.profile.trace.rerun
        return self._usable[id(call)]

    def interior(self, first: Call, last: Call | None = None) -> float:
        return self.profile.interior_bytes(_span(first, last or first))

    def _cover(self, call: Call, limit: float) -> list[tuple[Block, float]]:
        size = self.interior(call)
        if not size:
            return []
        usable = self._usable[id(call)]
        if size > limit or not usable:
            finer = self.inside(call, limit)
            if not usable or sum(part for _, part in finer) >= _COVERAGE * size:
                return finer
        block = Block(call.name)
        if block not in self.profile.spans:
            self.profile.spans[block] = [_span(each, each) for each in self._calls[call.name]]
        return [(block, size)]

    def inside(self, call: Call, limit: float) -> list[tuple[Block, float]]:
        chain = self._is_chain(call)
        # Layers that save only their input and output give nothing alone, but do in runs.
        children, found, start = call.children, [], 0
        while start < len(children):
            stop = start + 1
            while stop < len(children) and self._joins(children, start, stop, limit):
                if not (chain or self._relays(children[stop - 1], children[stop])):
                    break
                stop += 1
            if stop == start + 1:
                found += self._cover(children[start], limit)
            elif not chain:
                block = Block(call.name, relay=tuple(child.name for child in children[start:stop]))
                self.profile.spans[block] = [_span(children[start], children[stop - 1])]
                found.append((block, self.interior(children[start], children[stop - 1])))
            else:
                block = Block(call.name, (start, stop))
                chains = [each.children for each in self._calls[call.name]]
                self.profile.spans[block] = [_span(chain[start], chain[stop - 1]) for chain in chains]
                found.append((block, self.interior(children[start], children[stop - 1])))
            start = stop
        return found

    def _is_chain(self, call: Call) -> bool:
        if not is_plain_sequential(call.module):
            return False
        layers = list(call.module)  # type: ignore[call-overload]
        return all([child.module for child in each.children] == layers for each in self._calls[call.name])

    def _relays(self, before: Call, after: Call) -> bool:
        """Only single layers, such as a stem's: a module with layers of its own is a block by itself."""
        return after.follows and all(
            len(self._calls[call.name]) == 1 and not any(list(child.module.parameters()) for child in call.children)
            for call in (before, after)
        )

    def _joins(self, children: list[Call], start: int, index: int, limit: float) -> bool:
        usable = self._usable[id(children[start])] and self._usable[id(children[index])]
        return usable and self.interior(children[start], children[index]) <= limit
