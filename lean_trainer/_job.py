"""What is being trained, where, and what has been learnt about it so far."""

import math
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer._cutter import Cutter
from lean_trainer._guests import Guests
from lean_trainer._losses.weighting import Weighting
from lean_trainer._memory.cpu import CpuMeter
from lean_trainer._memory.cuda import CudaMeter
from lean_trainer._memory.host import host_memory
from lean_trainer._memory.meter import Meter
from lean_trainer._optim import probe
from lean_trainer._optim.groups import departs_from_adam, layers, parameters_of, state_tensors, step_additions
from lean_trainer._optim.masters import SIXTEEN_BITS
from lean_trainer._optim.scale import LossScale
from lean_trainer._optim.team import Team, members_of
from lean_trainer._optim.true_weights import TrueWeights
from lean_trainer._optim.weights import HOST, Weights
from lean_trainer._reach.places import Writes
from lean_trainer._reach.stocktaker import Stocktaker
from lean_trainer._state import State
from lean_trainer._world.courier import Courier
from lean_trainer._world.owners import Owners
from lean_trainer._world.world import World

Replacement = Callable[[Optimizer], Optimizer]
#: The weights that a hook has done with go back to 16 bits once those in fp32 take this part of the budget.
_UPCAST_SHARE = 32


@dataclass
class Timings:
    """Each figure is a measured time over the time that counted work and the machine's rates give."""

    #: For each kind of operator.
    operators: dict[Hashable, float] = field(default_factory=dict)
    #: The host's and the device's, for each way of running blocks.
    paces: dict[str, tuple[float, float]] = field(default_factory=dict)
    revision: int = 0
    #: The seconds spent on compiling so far.
    compiling: float = 0.0


@dataclass
class Findings:
    """Facts about the user's code that only running it shows."""

    double_backward: bool = False
    #: The step uses a kernel that is compiled for each shape, and the batches come in many.
    compiles_by_shape: bool = False
    uneven: bool = False
    #: The sizes of those axes of the batch being planned for that differ between such batches.
    lengths: frozenset[int] = frozenset()
    written: Writes = field(default_factory=Writes)
    #: Why two passes from the same restored state may differ. It is empty if they do not, and None until that is known.
    hidden_state: str | None = None
    #: Whether the model's layers give the same loss without the generation cache that its forward pass makes.
    spares_cache: bool = False
    #: The forms of batch that have been shown to split, and the places that each piece may write the same value to.
    split_forms: frozenset[Hashable] = frozenset()
    split_writes: frozenset[str] = frozenset()
    #: Each pass gets its own copy of the batch, since it may write to it.
    copies_batch: bool = False
    #: Frozen 16-bit weights cannot meet trainable ones in fp32 unless they are widened too.
    widen_frozen: bool = False
    #: For each parameter, the rank of its gradient in the backward pass.
    arrival: dict[Tensor, int] = field(default_factory=dict)
    weighting: Weighting | None = None
    smallest_piece: int = 1
    #: A gradient has been non-finite under a finite loss, so it must be measured before it is used.
    wild_gradients: bool = False
    #: The passes of a step can be weighted only by a host that waits for their counts.
    reads_counts: bool = False
    #: The terms of the loss have had counts that are out of proportion, so each needs a weight of its own.
    uneven_terms: bool = False
    #: Whether the first batch's pass draws random numbers, and whether its loss is finite.
    random: bool = False
    finite: bool = False
    #: What trials have measured of this job's speed on this machine.
    timings: Timings = field(default_factory=Timings)
    #: The modules that are worth compiling, each with its kind, and the code that has been compiled for them.
    regions: Mapping[str, Hashable] = field(default_factory=dict)
    compiled: dict[Hashable, Any] = field(default_factory=dict)
    #: A gradient arrives more than once in a backward pass, so it cannot leave for another rank before the end.
    gradients_in_parts: bool = False
    #: A real step has had to compile.
    recompiled: bool = False


class Job:
    def __init__(
        self,
        roots: list[nn.Module],
        device: torch.device,
        budget: int | None,
        *,
        compute_loss: Callable[[Any], Any],
        move_batch: Callable[[Any], Any],
        make_optimizer: Callable[[], Any],
        cutter: Cutter,
        clip_norm: float | None,
        accumulate: int,
        world: World,
    ) -> None:
        self.roots = roots
        self.model = roots[0]
        self.device = device
        self.compute_loss = compute_loss
        self.move_batch = move_batch
        self.cutter = cutter
        self.clip_norm = clip_norm
        self.accumulate = accumulate
        self.world = world
        self._owners = Owners(world.size)
        #: Whether this rank has dropped the state of the parameters that it does not own.
        self.sharded = False
        self.weights = Weights(roots)
        self.courier = Courier(world, self.weights, device, self.owners)
        #: Whether the ranks have been given the same weights.
        self.levelled = False
        self.true_weights = TrueWeights(self.weights, lambda: self.meter.budget // _UPCAST_SHARE)
        self.guests = Guests(roots, self.weights, device)
        self.state = State()
        #: Tells this run's checkpoints from those of others. A resumed run takes its checkpoint's.
        self.name = uuid.uuid4().hex
        self.findings = Findings()
        self._findings: dict[str | None, Findings] = {None: self.findings}
        #: Where the walk over the state of a step starts, beside the model: the trainer, the loss and the metrics.
        self.entry_points: dict[str, Any] = {}
        model = Stocktaker(lambda: dict(zip(("model", "loss"), roots, strict=False)), self.findings.written)
        self.reachable = Stocktaker(lambda: self.entry_points, self.findings.written, model)
        #: For each owner, what gives the tensors that it keeps beside the model, such as a moving average.
        self.copies: dict[object, Callable[[], Iterable[Tensor]]] = {}
        self.meter = self._meter(device, budget)
        #: `on_before_optimizer_step`, if anyone listens.
        self.before_update: Callable[[], None] | None = None
        #: Whether `compute_loss`, `move_batch` and the optimizer are the user's own.
        self.own_loss = self.own_move = self.own_optimizer = self.named_optimizer = False
        #: Whether `lr=` was given, which makes the default optimizer the user's choice too.
        self.own_rate = False
        #: Whether `compute_loss` asks for the phase.
        self.takes_turns = False
        self.loss_scale: LossScale | None = None
        self.updates = 0
        #: Every parameter that has been planned for an update.
        self.trained: set[Tensor] = set()
        #: Optimizer state that stays in its checkpoint until a plan says where it goes, and in what format.
        self.unread: dict[Tensor, tuple[Optimizer, Callable[[], dict[str, Any]]]] = {}
        self.busy = False
        #: Makes an unfinished `predict` let go of the model.
        self.release: Callable[[], None] = lambda: None
        #: Surrounds a trial, which a signal may cut short.
        self.interruptible: Callable[[], AbstractContextManager[None]] = nullcontext
        self._offered: set[Tensor] = set()
        #: Serves `Trainer.grad` during a forward pass.
        self.differentiate: Callable[..., tuple[Tensor, ...]] | None = None
        self._make_optimizer = make_optimizer
        self._optimizers: dict[Replacement | None, Optimizer] = {}
        self._facts: dict[Replacement | None, probe.OptimizerFacts] = {}

    def _meter(self, device: torch.device, budget: int | None) -> Meter:
        if device.type == "cuda":
            return CudaMeter(budget, self.held, device)
        budget = host_memory()[0] // self.world.neighbours if budget is None else budget
        return CpuMeter(budget, self.held, self._beside)

    @contextmanager
    def on_host(self, wanted: bool) -> Iterator[None]:
        """Runs an experiment on the CPU, outside the card's budget."""
        device, meter = self.device, self.meter
        if wanted and device != HOST:
            self.device, self.meter = HOST, self._meter(HOST, None)
        try:
            yield
        finally:
            self.device, self.meter = device, meter

    def held(self) -> Iterator[Tensor]:
        """Every tensor that outlives a step."""
        yield from (*self.weights.parameters(), *self.weights.others(), *self.weights.masters.values())
        yield from self.weights.away.values()
        for optimizer in self._optimizers.values():
            yield from state_tensors(optimizer)

    def _beside(self) -> Iterator[Tensor]:
        yield from self.guests.tensors()
        for tensors in self.copies.values():
            yield from tensors()

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Stands in for what a run will keep on the device."""
        ballast = [torch.empty(size, dtype=torch.uint8, device=self.device)]
        self.copies[self] = lambda: ballast
        try:
            yield
        finally:
            del self.copies[self]

    def arriving_state(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Reads what is `unread` into the optimizer, a parameter at a time."""
        for parameter, (optimizer, read) in list(self.unread.items()):
            state = optimizer.state[parameter] = read()
            del self.unread[parameter]
            yield parameter, state

    def phases(self) -> list[str | None]:
        """The names of the optimizers that take turns, or None for a step with one loss."""
        return list(members_of(self.optimizer())) if self.takes_turns else [None]

    def findings_of(self, phase: str | None) -> Findings:
        if phase not in self._findings:
            common = self._findings[None]
            self._findings[phase] = Findings(written=common.written, timings=common.timings)
        return self._findings[phase]

    @contextmanager
    def phase(self, name: str | None) -> Iterator[None]:
        """Inside, `compute_loss` gives that optimizer's loss."""
        self.state.phase, self.findings = name, self.findings_of(name)
        if name is not None and isinstance(team := self.optimizer(), Team):
            team.active = name
        try:
            yield
        finally:
            self.state.phase, self.findings = None, self._findings[None]

    def resting(self) -> list[Tensor]:
        """The parameters that train in other phases."""
        team = self._optimizers.get(None) if self.state.phase else None
        return [parameter for parameter in team.resting() if parameter.requires_grad] if isinstance(team, Team) else []

    @contextmanager
    def others_frozen(self) -> Iterator[None]:
        """Only around passes, since a plan must keep the weights and the state of every phase fit to train."""
        resting = self.resting()
        try:
            for parameter in resting:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_(True)

    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def optimizer(self, replacement: Replacement | None = None) -> Optimizer:
        """Built on first use, when a subclass is ready and lazy layers have their shapes."""
        if replacement not in self._optimizers:
            built = replacement(self.optimizer()) if replacement else self._make_optimizer()
            built = Team(built) if Team.is_spec(built) else built  # type: ignore[arg-type]
            if not isinstance(built, Optimizer):
                raise TypeError(
                    "Expected a torch.optim.Optimizer, or a mapping of names to several, from optimizer= or "
                    f"configure_optimizer, got {built!r}."
                )
            self._optimizers[replacement] = built
            self.findings.written.skipped |= {id(layer): layer for layer in (built, *layers(built))}
            self._offered = set(self.model.parameters())
        return self._optimizers[replacement]

    def adopt_new_parameters(self) -> None:
        """Sees to layers that were added to the model after the optimizer was built."""
        new = [p for p in self.model.parameters() if p not in self._offered and p.is_floating_point()]
        if not (new and self._optimizers):
            return
        self._offered.update(new)
        if not self.updates:
            self._optimizers.clear()
            self._facts.clear()
            self.weights.include(())
        elif self.named_optimizer:
            group = self.optimizer().param_groups[0]
            self.optimizer().add_param_group({**group, "params": new})
        elif not set(new) <= set(parameters_of(self.optimizer())):
            warnings.warn("The model has new parameters that your optimizer lacks. They will not train.", stacklevel=5)

    def optimizer_facts(self, replacement: Replacement | None = None) -> probe.OptimizerFacts:
        optimizer = self.optimizer(replacement)
        known = self._facts.get(replacement)
        outdated = known is not None and (
            known.additions != step_additions(optimizer) or (known.plain_adam and departs_from_adam(optimizer))
        )
        if (
            known is None
            or outdated
            or not all(parameter in known.footprints for parameter in parameters_of(optimizer))
        ):
            self.weights.include(parameters_of(optimizer))
            tables = (m for m in self.weights.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
            sparse = {table.weight for table in tables if table.sparse}
            with self.meter.measure(None):
                self._facts[replacement] = probe.measure(optimizer, self.device, sparse)
        return self._facts[replacement]

    def widen_frozen(self) -> bool:
        """The remedy for frozen 16-bit weights that fail beside fp32 ones. False if it is none here."""
        frozen = any(not p.requires_grad and p.dtype in SIXTEEN_BITS for p in self.weights.parameters())
        if self.findings.widen_frozen or not frozen:
            return False
        self.findings.widen_frozen = True
        return True

    def trainable(self) -> list[Tensor]:
        """The parameters that are updated, in the optimizer's order."""
        return [parameter for parameter in parameters_of(self.optimizer()) if parameter.requires_grad]

    def owners(self) -> Mapping[Tensor, int]:
        return self._owners.of(self.trainable(), self.weights.parameters())

    def adopt_owners(self, owners: Mapping[Tensor, int]) -> None:
        self._owners.adopt(owners)
        self.sharded = True

    def owned(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        owners = self.owners()
        return [parameter for parameter in parameters if owners.get(parameter, 0) == self.world.rank]

    def shed_state(self, optimizer: Optimizer) -> None:
        """Drops what other ranks own."""
        self.sharded, everything = self.world.size > 1, parameters_of(optimizer)
        for parameter in set(everything).difference(self.owned(everything)):
            self.unread.pop(parameter, None)
            optimizer.state.pop(parameter, None)

    def update_order(self) -> list[Tensor]:
        arrival = self.findings.arrival
        return sorted(self.trainable(), key=lambda parameter: arrival.get(parameter, math.inf))
