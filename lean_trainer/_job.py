"""What is being trained, where, and what has been learnt about it so far."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer import _torch
from lean_trainer._cutter import Cutter
from lean_trainer._inventory import GENERATORS
from lean_trainer._losses.tally import Weighting
from lean_trainer._memory.cpu import CpuMeter
from lean_trainer._memory.cuda import CudaMeter
from lean_trainer._memory.host import host_memory
from lean_trainer._memory.meter import Meter
from lean_trainer._optim import probe
from lean_trainer._optim.groups import parameters_of, state_tensors
from lean_trainer._optim.scale import LossScale
from lean_trainer._optim.weights import HOST, Weights

Replacement = Callable[[Optimizer], Optimizer]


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
    #: The tensors that a forward pass changes in place and the generators that it draws from, by id.
    written: dict[int, Any] = field(default_factory=dict)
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
    #: Whether the first batch's pass draws random numbers, and whether its loss is finite.
    random: bool = False
    finite: bool = False
    #: What trials have measured of this job's speed on this machine.
    timings: Timings = field(default_factory=Timings)
    #: The modules that are worth compiling, each with its kind, and the code that has been compiled for them.
    regions: Mapping[str, Hashable] = field(default_factory=dict)
    compiled: dict[Hashable, Any] = field(default_factory=dict)
    #: A real step has had to compile.
    recompiled: bool = False


class Job:
    def __init__(
        self,
        roots: Sequence[nn.Module],
        device: torch.device,
        budget: int | None,
        *,
        compute_loss: Callable[[Any], Any],
        move_batch: Callable[[Any], Any],
        make_optimizer: Callable[[], Optimizer],
        cutter: Cutter,
        clip_norm: float | None,
        accumulate: int,
    ) -> None:
        self.roots = roots
        self.model = roots[0]
        self.device = device
        self.compute_loss = compute_loss
        self.move_batch = move_batch
        self.cutter = cutter
        self.clip_norm = clip_norm
        self.accumulate = accumulate
        self.weights = Weights(roots)
        self.findings = Findings()
        self.meter = self._meter(device, budget)
        #: `on_before_optimizer_step`, if anyone listens.
        self.before_update: Callable[[], None] | None = None
        #: Whether `compute_loss`, `move_batch` and the optimizer are the user's own.
        self.own_loss = self.own_move = self.own_optimizer = self.named_optimizer = False
        #: The attributes of the trainer, among which a subclass may keep a generator.
        self.attributes: dict[str, Any] = {}
        self.loss_scale: LossScale | None = None
        self.updates = 0
        self.busy = False
        self._offered: set[Tensor] = set()
        #: Serves `Trainer.grad` during a forward pass.
        self.differentiate: Callable[..., tuple[Tensor, ...]] | None = None
        self._make_optimizer = make_optimizer
        self._optimizers: dict[Replacement | None, Optimizer] = {}
        self._facts: dict[Replacement | None, probe.OptimizerFacts] = {}

    def _meter(self, device: torch.device, budget: int | None) -> Meter:
        if device.type == "cuda":
            return CudaMeter(budget, self.held, device)
        return CpuMeter(host_memory()[0] if budget is None else budget, self.held)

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

    def own_generators(self) -> dict[int, Any]:
        return {id(value): value for value in self.attributes.values() if isinstance(value, GENERATORS)}

    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def optimizer(self, replacement: Replacement | None = None) -> Optimizer:
        """Built on first use, when a subclass is ready and lazy layers have their shapes."""
        if replacement not in self._optimizers:
            built = replacement(self.optimizer()) if replacement else self._make_optimizer()
            if not isinstance(built, Optimizer):
                raise TypeError(
                    f"Expected a torch.optim.Optimizer from optimizer= or configure_optimizer, got {built!r}."
                )
            self._optimizers[replacement] = built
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
        outdated = known is not None and known.additions != _torch.step_additions(optimizer)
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

    def trainable(self) -> list[Tensor]:
        """The parameters that are updated, in the optimizer's order."""
        return [parameter for parameter in parameters_of(self.optimizer()) if parameter.requires_grad]

    def update_order(self) -> list[Tensor]:
        arrival = self.findings.arrival
        return sorted(self.trainable(), key=lambda parameter: arrival.get(parameter, math.inf))
