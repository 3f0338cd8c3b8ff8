"""What all candidates that share one profile have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._costs import fusion
from lean_trainer._costs.clock import Clock
from lean_trainer._costs.machine import Machine
from lean_trainer._costs.profile import Profile
from lean_trainer._costs.trace import Call, Trace
from lean_trainer._costs.traffic import Shards, Traffic
from lean_trainer._costs.update import Update
from lean_trainer._job import Job, Replacement
from lean_trainer._memory import host, link
from lean_trainer._optim.layout import Keeping, Layout
from lean_trainer._optim.masters import SIXTEEN_BITS, master_dtype
from lean_trainer._optim.probe import OptimizerFacts
from lean_trainer._optim.weights import CONVERSION_SLICES

#: The temporaries of a conversion, for each element of a slice.
_CONVERSION_BYTES = 12
_HOST_SHARE = 0.9


@dataclass(eq=False)
class Basis:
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
    #: Where the next batch arrives.
    landing_bytes: int = 0
    #: What trials have shown that the estimate lacks.
    correction: int = 0
    #: The calls that can be compiled, and how they run: "" for eagerly, or "fused", "replayed" or both.
    regions: tuple[Call, ...] = ()
    mode: str = ""
    unreplayed: "Basis | None" = None

    def __post_init__(self) -> None:
        job, on_host = self.job, not link.is_remote(self.job.device)
        self._updates: dict[object, Update] = {}
        self._facts: dict[Replacement | None, OptimizerFacts] = {}
        self._named: dict[frozenset[str], frozenset[Tensor]] = {}
        self._shards: dict[object, Shards] = {}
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
        self.arrived_bytes = job.weights.bytes_as_arrived()

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.profile, self.machine, self.job.findings.timings, self.mode)

    @cached_property
    def region_gradient_bytes(self) -> int:
        sizes, regions = self.profile.gradient_sizes, self.regions if self.mode else ()
        return max((sum(sizes.get(p, 0) for p in call.module.parameters()) for call in regions), default=0)

    @cached_property
    def dock_bytes(self) -> float:
        """Beside the graphs' own pool: a region's input and output."""
        regions = self.regions if "replayed" in self.mode else ()
        return 2 * self.profile.scale * max(map(self.profile.trace.scaled_input_bytes, regions), default=0)

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic.of(self.job, self._order, self.dtypes)

    @cached_property
    def host_room(self) -> int:
        """This rank's share of what the host has free, and what it already holds for this job."""
        loose = (t for t in self.job.held() if t.is_cpu and t.layout is torch.strided and not host.is_locked(t))
        free = host.host_memory()[0] / self.job.world.neighbours
        return int(_HOST_SHARE * free) + host.locked_bytes() + sum(t.nbytes for t in loose)

    def update(self, replacement: Replacement | None, grain: int, keeping: Keeping) -> Update:
        key = (replacement, grain, keeping)
        if key not in self._updates:
            facts = self.facts(replacement)
            order = self.job.owned(self._order) if keeping.sharded else self._order
            layout = Layout(order, facts, self.dtypes, self.job.device, grain=grain, keeping=keeping)
            self._updates[key] = Update.of(layout, self.machine)
        return self._updates[key]

    def shards(self, keeping: Keeping) -> Shards:
        key = keeping.fetched, keeping.away
        if key not in self._shards:
            self._shards[key] = Shards.of(self.job, keeping.fetched - keeping.away, self.dtypes)
        return self._shards[key]

    def facts(self, replacement: Replacement | None) -> OptimizerFacts:
        if replacement not in self._facts:
            self._facts[replacement] = self.job.optimizer_facts(replacement)
        return self._facts[replacement]

    def parameters_named(self, names: frozenset[str]) -> frozenset[Tensor]:
        if names not in self._named:
            self._named[names] = frozenset(p for name, p in self.job.model.named_parameters() if name in names)
        return self._named[names]

    def marked(self, regions: Sequence[Call]) -> "Basis":
        return self._with(self.profile.trace, regions=tuple(regions))

    def fused(self) -> "Basis":
        """The CPU's meter cannot see into compiled code, so there the plan stays that of the plain code."""
        remote = link.is_remote(self.job.device)
        return self._with(fusion.fused(self.profile.trace, self.regions), mode="fused") if remote else self

    def replayed(self) -> "Basis":
        trace = fusion.replayed(self.profile.trace, self.regions)
        derived = self._with(trace, mode=f"{self.mode} replayed".strip(), unreplayed=self)
        derived.profile.spans = self.profile.spans
        return derived

    @cached_property
    def replays_recomputed(self) -> bool:
        """A backward graph can go back neither to earlier random draws nor to an earlier state."""
        modules = map(self.job.model.get_submodule, self.stateful)
        return not self.random and all(map(_torch.only_records_statistics, modules))

    def _with(self, trace: Trace, **changes: object) -> "Basis":
        profile = Profile(trace, self.profile.scale, self.profile.gradient_sizes)
        derived = replace(self, profile=profile, correction=0, **changes)  # type: ignore[arg-type]
        derived._updates = self._updates
        return derived
