"""Finds the regions in a profile: the modules that repeat, so that one compilation serves many."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from lean_trainer._core.errors import Unsuitable
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.trace import Call, Trace

COMPILE = "compile"
#: A module with fewer operators, or a single layer with fewer than the square, has nothing to fuse.
#: And more kinds than this take too long to compile.
_FEWEST_OPERATORS, _MOST_KINDS = 3, 24
#: A module that occurs once, such as a convolutional stem, is worth compiling with this share of a pass's traffic.
_LONE_SHARE = 0.06


def with_regions(profiled: ProfiledStep, strategy: str) -> ProfiledStep:
    """The profile with its regions marked. They are also noted in the cache that the real steps read."""
    if profiled.regions:
        return profiled
    trace, cache = profiled.profile.trace, profiled.job.facts.compilation
    calls = list(_calls(trace.root))
    kinds = {id(call): _kind(call, trace) for call in calls}
    counts = Counter(kinds.values())

    def usable(call: Call, fewest: int) -> bool:
        """A loss is not compiled, since its autograd graph tells what it is a mean over."""
        work = sum(op.kind is not None for op in trace.ops[call.start : call.end])
        enough = work >= fewest * (1 if call.children else fewest)
        if trace.overwrites_in(call.start, call.end):
            return False
        return enough and not any(c.lazy or c.tiled or c.scalar or c.name in trace.rerun for c in _calls(call))

    def repeated(parent: Call) -> Iterator[Call]:
        """A sibling of the same class comes along: the first block of a stage often differs."""
        classes = {type(c.module) for c in parent.children if counts[kinds[id(c)]] > 1 and c.children}
        for child in parent.children:
            alike = counts[kinds[id(child)]] > 1 or (type(child.module) in classes and child.children)
            yield from [child] if alike and usable(child, _FEWEST_OPERATORS) else repeated(child)

    def largest(calls: list[Call], fewest: int) -> Iterator[Call]:
        for call in calls:
            yield from [call] if usable(call, fewest) else largest(call.children, fewest)

    def traffic(call: Call) -> int:
        return sum(op.scaled_bytes for op in trace.ops[call.start : call.end])

    def lone(parent: Call, taken: set[int]) -> Iterator[Call]:
        for child in parent.children:
            if id(child) not in taken and traffic(child) >= worth_alone:
                free = not any(id(call) in taken for call in _calls(child))
                yield from [child] if free and usable(child, _FEWEST_OPERATORS) else lone(child, taken)

    found, worth_alone = list(repeated(trace.root)), _LONE_SHARE * traffic(trace.root)
    if 2 * sum(call.end - call.start for call in found) < trace.root.end:
        top = [trace.root] if trace.root_is_called else trace.root.children
        found = list(largest(top, _FEWEST_OPERATORS)) or list(largest(top, 1))
    else:
        found += list(lone(trace.root, set(map(id, found))))
    common = {kind for kind, _ in Counter(kinds[id(call)] for call in found).most_common(_MOST_KINDS)}
    regions = {call.name: kinds[id(call)] for call in found if kinds[id(call)] in common}
    if not (regions or (trace.tiled and strategy == COMPILE)):
        raise Unsuitable(strategy, "no module does enough work of its own")
    if _grouping(regions) != _grouping(cache.regions):  # Compiled code is found by its kind.
        cache.regions = regions
    frozen = Counter(call.name for call in calls if call.without_grad)
    cache.without_grad = frozenset(name for name in regions if frozen[name] == 1)
    in_regions = (call for call in calls if call.name in regions)
    return profiled.marked([call for call in in_regions if not call.without_grad or call.name in cache.without_grad])


def _grouping(regions: Mapping[str, Hashable]) -> dict[str, str]:
    """Each region with the first of its kind."""
    firsts: dict[Hashable, str] = {}
    return {name: firsts.setdefault(kind, name) for name, kind in regions.items()}


def _calls(call: Call) -> Iterator[Call]:
    yield call
    for child in call.children:
        yield from _calls(child)


def _kind(call: Call, trace: Trace) -> tuple[object, ...]:
    shapes = tuple((tuple(parameter.shape), parameter.requires_grad) for parameter in call.module.parameters())
    sizes = tuple(trace.allocations[index].size for index in call.inputs)
    return type(call.module), shapes, max(sizes, default=0), call.end - call.start
