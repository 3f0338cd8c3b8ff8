"""Takes a candidate's predicted peak apart: by the kind of tensor, by block, and over the step."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profile import Floats, Ints
from lean_trainer._planner.costs.trace import Call, Source
from lean_trainer._report.data import Block, Breakdown, Copies, Part, Timeline
from lean_trainer._step.setup import FP32_SUM_PASSES

#: All weights count as one thing that copies are of.
THE_WEIGHTS = "the weights"
_PARTS = list(Part)
_ROW = {part: row for row, part in enumerate(_PARTS)}
_COPIES = {"weight": Part.WEIGHT_COPIES, "input": Part.INPUT_COPIES, "activation": Part.ACTIVATION_COPIES}
_COLUMNS = 240
#: A module that takes this share of the forward pass is a wrapper around the blocks.
_WRAPPER = 0.6
_OUTSIDE = ("(outside the blocks)", "")


class PeakBreakdown:
    """Reads the same trace and the same update as `PlanCost.peak_bytes`, and keeps apart what that adds up."""

    def __init__(self, cost: PlanCost) -> None:
        self._cost, self._basis, self._profile = cost, cost.profiled, cost.profiled.profile
        self._trace, self._update = self._profile.trace, cost.update()
        self._ticks, self._share = len(self._trace.ops), cost.microbatches()[1]
        self._gradients = cost.gradients()
        self._sizes = self._profile.sizes(self._share) * cost.activation_factor
        self._allocations, self._starts, self._ends = self._profile.lives(cost.recomputed)
        self._signs = np.ones(len(self._starts))
        if cost.activation_quota:  # The time on the host is a second lifetime, of negative size.
            offloaded = cost.offloaded_activations()
            self._allocations = np.r_[self._allocations, offloaded.allocations]
            self._starts, self._ends = np.r_[self._starts, offloaded.leave], np.r_[self._ends, offloaded.back]
            self._signs = np.r_[self._signs, -np.ones(len(offloaded.leave))]
        self._ends = np.clip(self._ends, self._starts, self._ticks)

    def breakdown(self) -> Breakdown:
        cost, update, table = self._cost, self._update, self._over_the_step()
        peak, turn = int(table.sum(axis=0).argmax()), self._trace.backward_start
        moment = "the forward pass" if peak <= turn else "the backward pass" if peak < self._ticks else "the update"
        offloaded = int(cost.offloaded_activation_bytes())
        on_host = {Part.WEIGHTS: update.offloaded_weights, Part.STATE: update.streamed, Part.ACTIVATIONS: offloaded}
        blocks = self._blocks(peak)
        parts = dict(zip(_PARTS, table[:, peak].tolist(), strict=True))
        parts[Part.ACTIVATIONS] = sum(block.peak_bytes for block in blocks)  # The same, but for rounding.
        parts, on_host = ({part: size for part, size in sizes.items() if size} for sizes in (parts, on_host))
        return Breakdown(moment, parts, blocks, self.copies(), on_host, self._timeline(table, peak))

    def held_at_peak(self) -> dict[int, float]:
        """The bytes of each of the pass's allocations, by its index."""
        peak = int(self._over_the_step().sum(axis=0).argmax())
        held = self._held_at(peak) if peak < self._ticks else np.zeros(0)
        return {int(index): float(held[index]) for index in np.flatnonzero(held > 0)}

    def copies(self) -> tuple[Copies, ...]:
        """At the moment when there are the most."""
        rows = [_ROW[part] for part in _COPIES.values()]
        if not np.isin(self._kinds, rows).any():
            return ()
        held = self._held_at(int(self._pass_bytes[rows].sum(axis=0).argmax()))
        found: dict[Source, list[float]] = defaultdict(list)
        for index in np.flatnonzero(np.isin(self._kinds, rows) & (held > 0)):
            if source := self._trace.allocations[index].source:
                found[source].append(held[index])
        copies = (Copies(_named(source), len(sizes), round(sum(sizes))) for source, sizes in found.items())
        return tuple(sorted(copies, key=lambda each: -each.bytes))

    @cached_property
    def _kinds(self) -> Ints:
        """Each allocation's row. A lone 16-bit copy of an activation stands in for it, and so is one."""
        trace, spans = self._trace, self._profile.spans
        kinds = np.full(len(trace.allocations), _ROW[Part.TEMPORARIES])
        kinds[[save.allocation for save in trace.saves]] = _ROW[Part.ACTIVATIONS]
        inputs = [at for block in self._cost.recomputed for span in spans.get(block, ()) for at in span.inputs]
        kinds[inputs] = _ROW[Part.ACTIVATIONS]
        copies: dict[Source, list[int]] = defaultdict(list)
        for index, allocation in enumerate(trace.allocations):
            if allocation.gradient and self._gradients != "present":
                kinds[index] = _ROW[Part.GRADIENTS]
            elif allocation.source and allocation.downcast:
                copies[allocation.source].append(index)
            elif allocation.source and allocation.source.kind == "input":
                kinds[index] = _ROW[Part.BATCH]
        for source, indices in copies.items():
            if source.kind != "activation" or len(indices) > 1:
                kinds[indices] = _ROW[_COPIES[source.kind]]
        return kinds

    @cached_property
    def _pass_bytes(self) -> Floats:
        """What the pass allocates, for each part and tick."""
        cost, width = self._cost, self._ticks + 1
        offsets, sizes = self._kinds[self._allocations] * width, self._sizes[self._allocations] * self._signs
        born, freed = (np.bincount(offsets + at, sizes, len(_PARTS) * width) for at in (self._starts, self._ends))
        table = (born - freed).astype(float).reshape(-1, width).cumsum(axis=1)[:, :-1]
        # A second forward pass has temporaries of its own.
        live = self._profile.live(cost.recomputed, self._share, cost.activation_quota) * cost.activation_factor
        table[_ROW[Part.TEMPORARIES]] += np.maximum(live - table.sum(axis=0), 0)
        return table

    def _held_at(self, tick: int) -> Floats:
        live = (self._starts <= tick) & (tick < self._ends)
        return np.bincount(self._allocations, live * self._signs, len(self._sizes)) * self._sizes

    def _over_the_step(self) -> Ints:
        """The bytes of each part at each tick, with one more column for an update that follows the pass."""
        cost, profiled, update, turn = self._cost, self._basis, self._update, self._trace.backward_start
        passes, everything = cost.passes(), self._profile.gradient_bytes
        kept, gathered = cost.kept_gradients(), cost.gathered_bytes()
        table = np.zeros((len(_PARTS), self._ticks + (not cost.in_backward)))
        table[:, : self._ticks] = self._pass_bytes
        row = dict(zip(_PARTS, table, strict=True))
        forward, backward = slice(turn + 1), slice(turn + 1, self._ticks)
        row[Part.GRADIENTS][: self._ticks] += kept * cost.activation_factor * self._profile.gradients(self._gradients)
        row[Part.GRADIENTS][backward] += profiled.region_gradient_bytes * (cost.gradients() != "arriving")
        row[Part.BUFFERS][forward] += cost.fetched_bytes()[0] + gathered[0]
        row[Part.BUFFERS][backward] += gathered[1]
        row[Part.BUFFERS][backward] += cost.fetched_bytes()[1] + 2 * profiled.region_gradient_bytes * (
            "replayed" in profiled.mode
        )
        if cost.in_backward:
            row[Part.TEMPORARIES][backward] += update.in_backward
        else:
            after = cost.after_backward_bytes()
            row[Part.GRADIENTS][-1] = min(kept * everything, after)
            row[Part.TEMPORARIES][-1] = after - row[Part.GRADIENTS][-1]
            row[Part.GRADIENTS] += kept * profiled.half_gradient_bytes * (passes >= FP32_SUM_PASSES)
        for part, size in self._standing().items():
            row[part] += size
        return table.round().astype(np.int64)

    def _standing(self) -> dict[Part, float]:
        cost, profiled, update, meter = self._cost, self._basis, self._update, self._basis.job.meter
        weights = profiled.weight_bytes - update.offloaded_weights
        rest = cost.standing_bytes() - profiled.foreign_bytes - weights - update.resident - cost.summed_bytes()
        in_transit = profiled.static_buffer_bytes * self._share + profiled.prefetch_bytes * (
            cost.microbatch_rows is None
        )
        return {
            # The context has grown since the profile, which knows only the sum of the two.
            Part.OTHERS: max(0, meter.foreign_bytes() - meter.context) if meter.context else profiled.foreign_bytes,
            Part.WEIGHTS: weights,
            Part.GRADIENTS: cost.summed_bytes(),
            Part.STATE: update.resident,
            Part.BUFFERS: rest + in_transit,
            Part.STATED: cost.extra_bytes,
        }

    def _blocks(self, peak: int) -> tuple[Block, ...]:
        """An activation belongs to the block that made it."""
        names, owners = {_OUTSIDE: 0}, np.zeros(self._ticks + 1, dtype=np.int64)
        for call in _block_calls(self._trace.root, self._trace.backward_start):
            owners[call.start : call.end] = names.setdefault((call.name, type(call.module).__name__), len(names))
        again = np.zeros(self._ticks + 1, dtype=bool)
        for span in (span for block in self._cost.recomputed for span in self._profile.spans.get(block, ())):
            again[span.start : span.end] = True
        born, counted = self._starts[: len(self._sizes)], self._kinds == _ROW[Part.ACTIVATIONS]
        at_peak, saved, recomputed = (
            np.bincount(owners[born], sizes * counted, len(names)).round().astype(np.int64).tolist()
            for sizes in (self._held_at(peak), self._sizes, self._sizes * again[born])
        )
        blocks = [Block(*name, at_peak[at], saved[at], 2 * recomputed[at] > saved[at]) for name, at in names.items()]
        return tuple(block for block in (*blocks[1:], blocks[0]) if block.saved_bytes)

    def _timeline(self, table: Ints, peak: int) -> Timeline:
        """Each column is the highest of its ticks, so that the picture has the true peak."""
        totals, step = table.sum(axis=0), -(-self._ticks // _COLUMNS)
        padded = np.r_[totals[: self._ticks], np.full(-self._ticks % step, totals.min() - 1)].reshape(-1, step)
        ticks = np.r_[padded.argmax(axis=1) + step * np.arange(len(padded)), np.arange(self._ticks, len(totals))]
        series = {part: row.tolist() for part, row in zip(_PARTS, table[:, ticks], strict=True) if row.any()}
        backward, at = (int(np.searchsorted(ticks, tick)) for tick in (self._trace.backward_start + 1, peak))
        return Timeline(series, backward, len(padded), at, self._cost.passes())


def _named(source: Source) -> str:
    if source.kind == "activation":
        return f"an activation in {source.name}" if source.name else "an activation outside the modules"
    return source.name or THE_WEIGHTS


def _block_calls(parent: Call, forward_ticks: int) -> Iterator[Call]:
    """The numbered modules, such as `layers.3`, and those beside them. A wrapper comes before what it holds."""
    kinds = [type(call.module) for call in parent.children]
    for call in parent.children:
        yield call
        wraps = call.end - call.start > _WRAPPER * forward_ticks and kinds.count(type(call.module)) == 1
        if wraps or (not _is_numbered(call) and _holds_numbered(call)):
            yield from _block_calls(call, forward_ticks)


def _is_numbered(call: Call) -> bool:
    return call.name.rpartition(".")[2].isdecimal()


def _holds_numbered(call: Call) -> bool:
    return any(_is_numbered(child) or _holds_numbered(child) for child in call.children)
