"""The parts of one training, for the code that needs several of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import trees
from lean_trainer._core.memory.meter import Meter
from lean_trainer._core.optimizers import MultiOptimizer, members_of
from lean_trainer._core.splitting import BatchSplitter
from lean_trainer._core.state.snapshot import Rewinder, Snapshot
from lean_trainer._core.tensors import SIXTEEN_BITS
from lean_trainer._distributed.headers import Headers
from lean_trainer._step.facts import StepFacts
from lean_trainer._step.loop import Loop, StepOptions
from lean_trainer._step.model_state import ModelState
from lean_trainer._step.optimizer_state import OptimizerState
from lean_trainer._step.runtime import Runtime


@dataclass(eq=False)
class Job:
    state: ModelState
    optim: OptimizerState
    runtime: Runtime
    options: StepOptions
    loop: Loop
    splitter: BatchSplitter
    #: The current loss function, its number among those that the engine has been given, and its optimizer's name.
    loss_fn: Callable[[Any], Any] = field(init=False)
    loss_number: int = 0
    phase: str | None = None
    #: Serves `Engine.grad` during a forward pass.
    differentiate: Callable[..., tuple[Tensor, ...]] | None = None

    def __post_init__(self) -> None:
        self.model, self.weights, self.world = self.state.model, self.state.weights, self.runtime.world
        self.headers = Headers(self.world, self.splitter.rows, self.weights.shards)
        self._facts = defaultdict[tuple[int, str | None], StepFacts](StepFacts)
        self.facts = self.facts_of(None)

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def meter(self) -> Meter:
        return self.runtime.meter

    def snapshot(self) -> Snapshot:
        return Snapshot(self.state.reachable(), self.device, self.state.written)

    def rewinder(self) -> Rewinder:
        return Rewinder(self.state.reachable(), self.device, self.state.written)

    def move_batch(self, batch: Any) -> Any:
        return self.loop.move_batch(batch) if self.loop.move_batch else trees.move(batch, self.device)

    def phases(self) -> list[str | None]:
        """The names of the optimizers that take turns, or None for a step with one loss."""
        return list(members_of(self.optim.get())) if self.options.takes_turns else [None]

    def facts_of(self, phase: str | None) -> StepFacts:
        return self._facts[self.loss_number, phase]

    @contextmanager
    def in_phase(self, name: str | None) -> Iterator[None]:
        """Inside, `loss_fn` gives that optimizer's loss."""
        self.phase, self.facts = name, self.facts_of(name)
        self.loop.enter_phase(name)
        if name is not None and isinstance(optimizers := self.optim.get(), MultiOptimizer):
            optimizers.active = name
        try:
            yield
        finally:
            self.phase, self.facts = None, self.facts_of(None)
            self.loop.enter_phase(None)

    def resting(self) -> list[Tensor]:
        """The parameters that train in other phases."""
        optimizers = self.optim.get() if self.phase else None
        return [p for p in optimizers.resting() if p.requires_grad] if isinstance(optimizers, MultiOptimizer) else []

    @contextmanager
    def others_frozen(self) -> Iterator[None]:
        """Only around passes, since a plan must place the weights and the state of every phase for training."""
        resting = self.resting()
        try:
            for parameter in resting:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_(True)

    def upcast_frozen(self) -> bool:
        """The remedy for frozen 16-bit weights that fail beside fp32 ones. Returns whether it changes anything."""
        frozen = any(not p.requires_grad and p.dtype in SIXTEEN_BITS for p in self.weights.parameters())
        helps = frozen and not self.facts.upcast_frozen
        self.facts.upcast_frozen |= frozen
        return helps

    def update_order(self) -> list[Tensor]:
        arrival = self.facts.arrival
        return sorted(self.optim.trainable(), key=lambda parameter: arrival.get(parameter, math.inf))
