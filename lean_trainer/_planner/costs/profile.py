"""A trace as arrays, from which a pass's peak follows for any microbatches and recomputed blocks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lean_trainer._core.encoding.tree import store_as
from lean_trainer._planner.costs.trace import Trace

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
#: When a pass holds a gradient: from its arrival, from the start, or not past its arrival.
Gradients = Literal["arriving", "present", "freed"]
#: A smaller activation is not worth a copy to the host.
SMALLEST_OFFLOADED = 1 << 16
Method = TypeVar("Method", bound=Callable[..., Any])


def memoized(method: Method) -> Method:
    """Keeps the results on the instance. `functools.cache` would keep the instance, and with it the model, alive."""

    @functools.wraps(method)
    def cached(self: Any, *args: Any, **keywords: Any) -> Any:
        results, key = self.memo, (method, args, *keywords.items())
        if key not in results:
            results[key] = method(self, *args, **keywords)
        return results[key]

    return cast(Method, cached)


@dataclass(frozen=True)
class Block:
    """A module to recompute, or the run `children` of an `nn.Sequential`."""

    module: str
    children: tuple[int, int] | None = None
    #: Or `module`'s own code, from its call of the first of these to its call of `until` or its end.
    op_range: tuple[str, ...] = ()
    until: str | None = None
    #: Set if its attention does not run again, since its results are kept.
    keeps_attention: Literal[True] | None = None


store_as("Block", Block, "module", "children", "stretch", "until", "keeps_attention")


class Span(NamedTuple):
    """One execution of a block."""

    start: int
    end: int
    inputs: tuple[int, ...]
    keeps_attention: bool = False


@dataclass
class _Recomputation:
    """What recomputing one span does to the lives of its tensors."""

    saves: Ints
    allocations: Ints
    released: Ints
    begins: int
    inputs: Ints
    #: The fixed and the scaled bytes by which the second forward pass exceeds what it leaves.
    overshoot: Floats


class Rerun(NamedTuple):
    """A span's ticks up to its last save, the tick at which they run again, and those of them that do not."""

    start: int
    end: int
    begins: int
    skipped: Ints


class Offloading(NamedTuple):
    """The activations that wait on the host, and the ticks between which each is off the GPU."""

    allocations: Ints
    leave: Ints
    back: Ints
    total: float
    #: The bytes that are saved in bursts, with no compute between their copies to hide them.
    exposed: float


class Lives(NamedTuple):
    """The ticks between which allocations are live. One that is made again has two lives."""

    allocations: Ints
    starts: Ints
    ends: Ints


class Profile:
    """`scale` is the whole batch's rows over the traced rows."""

    def __init__(self, trace: Trace, scale: float, gradient_sizes: Mapping[Tensor, int]) -> None:
        self.trace, self.scale, self.gradient_sizes = trace, scale, gradient_sizes
        self.spans: dict[Block, list[Span]] = {}
        self._ticks = ticks = len(trace.ops)

        def column(values: Iterable[int]) -> Ints:
            return np.minimum(np.fromiter(values, dtype=np.int64), ticks)

        self._born = column(a.born for a in trace.allocations)
        self._freed = column(a.freed for a in trace.allocations)
        sizes = [(a.size * (not a.scales), a.size * a.scales) for a in trace.allocations]
        self._sizes = np.array(sizes, dtype=float).reshape(-1, 2)
        self._saved = np.array([save.allocation for save in trace.saves], dtype=np.int64)
        self._packed = column(save.packed for save in trace.saves)
        self._unpacked = column(save.unpacked for save in trace.saves)
        self._released = column(save.released for save in trace.saves)
        self._remade = np.array([save.remade for save in trace.saves], dtype=bool)
        self._plain_ends = self._ends(np.ones(len(self._saved), dtype=bool))

        arrived = np.zeros(ticks + 1)
        for parameter, tick in trace.arrivals.items():
            arrived[tick + 1] += gradient_sizes.get(parameter, 0)  # A teacher's weight may get one too.
        self._arrived = arrived.cumsum()[:ticks]
        self.gradient_bytes = sum(gradient_sizes.values())

        self._attention = np.flatnonzero([op.attention for op in trace.ops])
        self.flops = scale * sum(op.flops for op in trace.ops)
        self.memo: dict[object, Any] = {}

    @memoized
    def interior_bytes(self, span: Span) -> float:
        """What a span saves for its backward and would otherwise have let go of."""
        saved = self._saved[slice(*np.searchsorted(self._packed, (span.start + 1, span.end + 1)))]
        own = np.unique(saved[(self._born[saved] > span.start) & (self._freed[saved] <= span.end + 1)])
        return float((self._sizes[own] @ (1, self.scale)).sum())

    @memoized
    def peaks(
        self,
        blocks: tuple[Block, ...],
        share: float,
        gradients: Gradients,
        quota: float = 0,
        resident: float = 1,
        fetched: tuple[int, ...] = (),
    ) -> tuple[int, int]:
        """The most that a pass over `share` of the rows allocates, in its forward and in its backward.

        Up to `quota` bytes of activations wait on the host, and `resident` is the share of gradients that do not.
        `fetched` has the sizes of the offloaded weights that count while the backward pass uses them.
        """
        live, turn = self.live(blocks, share, quota) + resident * self.gradients(gradients), self.trace.backward_start
        return int(live[: turn + 1].max()), int((live + self._fetched(fetched))[turn:].max())

    @memoized
    def _fetched(self, sizes: tuple[int, ...]) -> Floats:
        """The bytes that the backward pass holds at each tick, of weights that have these sizes."""
        used = [weight for weight in self.trace.saved_weights if weight.size in sizes]
        starts, ends, held = np.array([(w.unpacked, w.released, w.size) for w in used], np.int64).reshape(-1, 3).T
        live = self._live(np.minimum(starts, self._ticks), ends, held[:, None].astype(float), self._ticks)
        return np.minimum(live[:, 0], sum(sizes))

    def live(self, blocks: tuple[Block, ...], share: float, quota: float) -> Floats:
        """The bytes at each tick of such a pass, without the gradients that have arrived."""
        live = self._timeline(blocks)
        if quota:
            moved = self.offloading(blocks, share, quota)
            live = live - self._live(moved.leave, moved.back, self._sizes[moved.allocations], self._ticks)
        return live @ (1, self.scale * share)

    def gradients(self, gradients: Gradients) -> Floats:
        """The bytes of those that have arrived, at each tick."""
        if gradients == "arriving":
            return self._arrived
        return np.full(self._ticks, float(self.gradient_bytes * (gradients == "present")))

    def sizes(self, share: float) -> Floats:
        return self._sizes @ (1, self.scale * share)

    def lives(self, blocks: tuple[Block, ...]) -> Lives:
        redone = self._redone(blocks)
        in_force = self._in_force(redone)
        ends, late = self._ends(in_force & ~self._remade), np.flatnonzero(in_force & self._remade)
        late = late[np.unique(self._saved[late], return_index=True)[1]]
        for again in redone:
            ends[again.inputs] = np.maximum(ends[again.inputs], again.released.max(initial=0))
        return Lives(
            np.concatenate([np.arange(len(ends)), self._saved[late], *(r.allocations for r in redone)]),
            np.concatenate(
                [self._born, self._unpacked[late], *(np.full(len(r.allocations), r.begins) for r in redone)]
            ),
            np.concatenate([ends, self._released[late], *(r.released for r in redone)]),
        )

    @memoized
    def offloading(self, blocks: tuple[Block, ...], share: float, quota: float) -> Offloading:
        """Each leaves when the next one is saved, and is back when the next one is needed.

        Those of a compiled call go together.
        """
        redone = [(span, self._recomputation(span)) for block in blocks for span in self.spans.get(block, ())]
        in_force = self._in_force([again for _, again in redone]) & ~self._remade
        held, needed = np.full((2, len(self._born)), self._ticks)
        np.minimum.at(held, self._saved[in_force], self._packed[in_force])
        np.minimum.at(needed, self._saved[in_force], self._unpacked[in_force])
        spaced = np.zeros(len(self._born), dtype=bool)
        for span, again in redone:
            spaced[again.inputs] = True
            held[again.inputs] = np.minimum(held[again.inputs], span.end)
            needed[again.inputs] = np.minimum(needed[again.inputs], again.begins)
        sizes = self.sizes(share)
        found = np.flatnonzero((held < self._ticks) & (sizes >= SMALLEST_OFFLOADED))
        found = found[np.argsort(held[found], kind="stable")]
        count = int((sizes[found].cumsum() - sizes[found] < quota).sum())
        saved = self._call_ends(held[found])
        bursts = self._bursts(saved)
        chosen, own = found[:count], bursts[:count]
        saved_at, needed_at = np.full((2, len(found) + 1), self._ticks)
        np.minimum.at(saved_at, bursts, saved)
        np.minimum.at(needed_at, own, needed[chosen])
        leave, back = np.maximum(self._freed[chosen], saved_at[own + 1]), np.minimum(needed[chosen], needed_at[own + 1])
        return Offloading(chosen, leave, back, float(sizes[chosen].sum()), float(sizes[chosen] @ ~spaced[chosen]))

    def _bursts(self, ends: Ints) -> Ints:
        """Numbers what `_call_ends` has given, with one number for all in a compiled call."""
        is_compiled = np.isin(ends, [end for _, end in self.trace.compiled])
        return np.cumsum((np.diff(ends, prepend=-1) > 0) | ~is_compiled) - 1

    def _call_ends(self, ticks: Ints) -> Ints:
        """These ascending ticks, with those inside a compiled call moved to its end."""
        ends = ticks.copy()
        for start, end in self.trace.compiled:
            ends[slice(*np.searchsorted(ticks, (start + 1, end + 1)))] = end
        return ends

    def attention_in(self, span: Span) -> tuple[Ints, Ints]:
        """Its ticks there, and the allocations that it makes."""
        ticks = self._attention[slice(*np.searchsorted(self._attention, (span.start, span.end)))]
        made = (np.arange(*np.searchsorted(self._born, (tick, tick + 1))) for tick in ticks)
        return ticks, np.concatenate([np.zeros(0, dtype=np.int64), *made])

    def reruns(self, blocks: tuple[Block, ...]) -> Iterator[Rerun]:
        for span in (span for block in blocks for span in self.spans.get(block, ())):
            again = self._recomputation(span)
            if again.begins < self._ticks:
                end = int(self._packed[again.saves].max(initial=span.start))
                skipped = self.attention_in(span)[0][: None if span.keeps_attention else 0]
                yield Rerun(span.start, end, again.begins, skipped[skipped < end])

    def _redone(self, blocks: tuple[Block, ...]) -> list[_Recomputation]:
        return [self._recomputation(span) for block in blocks for span in self.spans.get(block, ())]

    def _in_force(self, redone: list[_Recomputation]) -> NDArray[np.bool_]:
        in_force = np.ones(len(self._saved), dtype=bool)
        for again in redone:
            in_force[again.saves] = False
        return in_force

    def _ends(self, in_force: NDArray[np.bool_]) -> Ints:
        ends = self._freed.copy()
        np.maximum.at(ends, self._saved[in_force], self._released[in_force])
        return ends

    def _live(self, starts: Ints, ends: Ints, sizes: Floats, ticks: int) -> Floats:
        ends = np.clip(ends, starts, ticks)
        changes = [np.bincount(starts, s, ticks + 1) - np.bincount(ends, s, ticks + 1) for s in sizes.T]
        return np.stack(changes, axis=1).astype(float).cumsum(axis=0)[:ticks]

    @memoized
    def _recomputation(self, span: Span) -> _Recomputation:
        inside = np.arange(*np.searchsorted(self._packed, (span.start + 1, span.end + 1)))
        kept = self.attention_in(span)[1][: None if span.keeps_attention else 0]
        saves = inside[(self._born[self._saved[inside]] > span.start) & ~np.isin(self._saved[inside], kept)]
        allocations, owner = np.unique(self._saved[saves], return_inverse=True)
        released = np.zeros(len(allocations), dtype=np.int64)
        np.maximum.at(released, owner, self._released[saves])
        made = slice(*np.searchsorted(self._born, (span.start, span.end)))
        starts, ends = self._born[made] - span.start, self._plain_ends[made] - span.start
        live = self._live(starts, ends, self._sizes[made], span.end - span.start)
        overshoot = live[(live @ (1, self.scale)).argmax()] - self._sizes[np.r_[allocations, kept]].sum(axis=0)
        begins = int(self._unpacked[inside].min(initial=self._ticks))
        inputs = np.r_[np.array(span.inputs, dtype=np.int64), kept]
        return _Recomputation(saves, allocations, released, begins, inputs, overshoot)

    @memoized
    def _timeline(self, blocks: tuple[Block, ...]) -> Floats:
        """The fixed and the scaled bytes that are live at each tick."""
        lives = self.lives(blocks)
        live = self._live(lives.starts, lives.ends, self._sizes[lives.allocations], self._ticks)
        for again in self._redone(blocks):
            if again.begins < self._ticks:
                live[again.begins] += again.overshoot
        return live
