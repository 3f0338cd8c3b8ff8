"""The predicted peak and time of one candidate plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lean_trainer._costs.machine import Machine
from lean_trainer._costs.profile import Block, Gradients, Profile
from lean_trainer._job import Job, Replacement
from lean_trainer._optim.layout import STAGING_SLOTS, Layout
from lean_trainer._optim.weights import CONVERSION_SLICES, SIXTEEN_BITS, master_dtype

#: From this many passes on, 16-bit gradients are summed in fp32, or the later ones would round away.
WIDE_SUM_PASSES = 5
# Widening a 16-bit weight and its gradient and narrowing the result, for each element and each tensor.
_WIDENING_TRAFFIC = 60
_WIDENING_LAUNCHES = 16
#: The temporaries of a conversion, for each element of a slice.
_CONVERSION_BYTES = 12
_STREAMING_LAUNCHES = 10
_OPTIMIZER_CALL_LAUNCHES = 25


@dataclass
class Update:
    """The figures of a `Layout` that a search reads many times."""

    resident: int
    streamed: int
    #: The most that the update holds in gradients and temporaries, after backward and inside it.
    after_backward: int
    in_backward: int
    seconds: float


@dataclass(eq=False)
class Basis:
    """What all candidates that share one profile have in common."""

    job: Job
    profile: Profile
    machine: Machine
    dtypes: Mapping[Tensor, torch.dtype]
    compute_dtype: torch.dtype | None
    rows: int
    #: Whether the forward pass draws random numbers, and the modules whose tensors it changes.
    random: bool
    stateful: tuple[str, ...]
    finite: bool
    #: The context, and tensors that are not the trainer's.
    foreign_bytes: int = 0
    #: What trials have shown that the estimate lacks.
    correction: int = 0
    _updates: dict[object, Update] = field(default_factory=dict)

    def __post_init__(self) -> None:
        job, on_host = self.job, self.job.device.type == "cpu"
        self._order = job.update_order()
        trainable = set(self._order)
        changed = [p for p, dtype in self.dtypes.items() if dtype is not job.weights.arrived_dtype(p)]
        self.weight_bytes = sum(p.numel() * dtype.itemsize for p, dtype in self.dtypes.items())
        self.weight_bytes += sum(t.numel() * t.element_size() for t in job.weights.others())
        # The CPU has nowhere else to keep a frozen weight's master bits, or to convert a weight back.
        frozen = [p for p in changed if p not in trainable and self.dtypes[p] in SIXTEEN_BITS]
        self.weight_bytes += on_host * sum(p.numel() * master_dtype(self.dtypes[p]).itemsize for p in frozen)
        widened = sum(2 * p.numel() for p in changed if self.dtypes[p] not in SIXTEEN_BITS)
        narrowed = max((p.numel() for p in changed if self.dtypes[p] in SIXTEEN_BITS), default=0)
        a_slice = max((p.numel() for p in changed), default=0) // CONVERSION_SLICES
        self.hand_back_bytes = on_host * (widened + 4 * narrowed + _CONVERSION_BYTES * a_slice)
        self.narrow_gradient_bytes = sum(2 * p.numel() for p in trainable if self.dtypes[p] in SIXTEEN_BITS)

    def update(self, replacement: Replacement | None, grain: int, offloaded: float) -> Update:
        key = (replacement, grain, offloaded)
        if key not in self._updates:
            facts = self.job.optimizer_facts(replacement)
            layout = Layout(self._order, facts, self.dtypes, self.job.device, grain=grain, offloaded=offloaded)
            self._updates[key] = self._summarise(layout)
        return self._updates[key]

    def _summarise(self, layout: Layout) -> Update:
        remaining = self.profile.gradient_bytes
        after = inside = traffic = launches = 0.0
        for bucket, temporary in zip(layout.buckets, layout.temporary_bytes, strict=True):
            after = max(after, remaining + temporary)
            inside = max(inside, temporary + sum(p.elements * self.dtypes[p.parameter].itemsize for p in bucket[:-1]))
            launches += _OPTIMIZER_CALL_LAUNCHES
            for part in bucket:
                narrow = part.parameter in layout.narrow
                remaining -= part.last * part.parameter.numel() * self.dtypes[part.parameter].itemsize
                traffic += part.elements * (layout.facts.traffic + narrow * _WIDENING_TRAFFIC)
                launches += (1 if layout.facts.batched else layout.facts.launches) + narrow * _WIDENING_LAUNCHES
                launches += _STREAMING_LAUNCHES * (part.parameter in layout.offloaded)
        seconds = self.machine.overlap(traffic / self.machine.bandwidth, launches)
        resident = layout.resident_bytes + STAGING_SLOTS * layout.slot_bytes
        return Update(resident, layout.streamed_bytes, int(after), int(inside), seconds)


@dataclass
class Cost:
    """What a plan would take. `Strategy.estimate` edits it.

    A strategy of your own states its effect through the first three fields.
    """

    _basis: Basis
    #: Bytes added to the peak, or taken off it if negative.
    extra_bytes: int = 0
    #: The share of the forward and backward pass's memory that remains.
    activation_factor: float = 1.0
    #: By how much the step is longer.
    time_factor: float = 1.0

    _piece_rows: int | None = None
    _recomputed: tuple[Block, ...] = ()
    _in_backward: bool = False
    _offloaded: float = 0.0
    _replacement: Replacement | None = None
    _grain: int = 0

    def _pieces(self) -> tuple[int, float]:
        rows = self._basis.rows
        pieces = -(-rows // (self._piece_rows or rows))
        return pieces, -(-rows // pieces) / rows

    def _update(self) -> Update:
        return self._basis.update(self._replacement, self._grain, self._offloaded)

    def _standing_bytes(self) -> int:
        return self._basis.foreign_bytes + self._basis.weight_bytes + self._update().resident

    def _floor_bytes(self) -> int:
        """The least that the plan takes even between steps."""
        return self._standing_bytes() + self._basis.hand_back_bytes

    def _bytes(self) -> int:
        basis, update = self._basis, self._update()
        pieces, share = self._pieces()
        passes = pieces * basis.job.accumulate
        gradients: Gradients = "freed" if self._in_backward else "present" if passes > 1 else "arriving"
        forward, backward = (
            self.activation_factor * b for b in basis.profile.peaks(self._recomputed, share, gradients)
        )
        if self._in_backward:
            passing = max(forward, backward + update.in_backward)
        else:
            passing = max(forward, backward, update.after_backward)
            passing += basis.narrow_gradient_bytes * (passes >= WIDE_SUM_PASSES)
        passing += passing * basis.job.meter.waste + basis.job.meter.waste_bytes
        return max(self._floor_bytes(), int(self._standing_bytes() + passing + self.extra_bytes + basis.correction))

    def _seconds(self) -> float:
        basis, update = self._basis, self._update()
        pieces, _ = self._pieces()
        passes = pieces * basis.job.accumulate
        forward, backward = basis.profile.seconds(self._recomputed, 1 / pieces)
        transfer = update.streamed / basis.machine.link
        if self._in_backward:
            total = forward + max(backward + update.seconds, transfer) + 0.1 * transfer
            total += (forward + backward) * (basis.job.clip_norm is not None)
        else:
            summing = 3 * (passes - 1) * basis.profile.gradient_bytes / basis.machine.bandwidth
            total = passes * (forward + backward) + summing + max(update.seconds, transfer) + 0.1 * transfer
        return total * self.time_factor * basis.machine.slowdown(basis.compute_dtype)
