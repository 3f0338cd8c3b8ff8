"""How the steps of a plan run. Strategies edit it, and the step reads it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from lean_trainer._optim.layout import StatePlacement
from lean_trainer._step.facts import StepFacts
from lean_trainer._step.model_state import ModelState
from lean_trainer._step.optimizer_state import Replacement
from lean_trainer._step.saved_tensors import Holder

#: From this many passes on, 16-bit gradients are summed in fp32, or the later ones would round away.
FP32_SUM_PASSES = 5
#: The name of the strategy that the checks of a split blame.
MICROBATCH = "microbatch"


class CompiledBlocks(Protocol):
    """What the step and other strategies need to know of compiled code."""

    compilations: int
    #: Stands for the call of a region that is under way, if one is.
    running: object
    #: The nodes that the compiler's own work has added to autograd's count.
    own_nodes: int
    graph_runner: Any

    def takes_over(self, name: str, *, keeps_attention: bool) -> bool: ...

    def run_tile(self, key: Hashable, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any: ...


class StreamedWeights(Protocol):
    """What compiled code needs of the weights that are fetched for each use."""

    def prepare_block(self, block: nn.Module) -> None: ...

    def in_block(self, block: nn.Module, strategy: str) -> AbstractContextManager[None]: ...

    def as_fetched(self, value: Any) -> Any: ...

    def streams(self, value: object) -> bool: ...


@dataclass(frozen=True)
class Sharding:
    strategy: str
    #: Whether a block's weights are freed between its forward and its backward pass.
    reshard: bool
    #: The names of the weights that are gathered for a whole pass. None is all.
    in_root: frozenset[str] | None


@dataclass
class Setup:
    """How the steps of a plan run. `Strategy.apply` edits it."""

    model: nn.Module
    device: torch.device
    #: True in the planner's trials, where a strategy can afford to check itself.
    trial: bool
    #: Each is called before every forward pass, which then runs inside the context that it returns.
    forward_contexts: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)


@dataclass(kw_only=True)
class StepSetup(Setup):
    """With what only the built-in strategies edit."""

    facts: StepFacts
    state: ModelState
    before_backward: list[Callable[[Sequence[Tensor]], None]] = field(default_factory=list)
    #: True in trials, in a plan's first step and in updates 2, 3, 5, 9 and so on, when strategies repeat their checks.
    checking: bool = False
    downcast: dict[Tensor, torch.dtype] = field(default_factory=dict)
    compute_dtype: torch.dtype | None = None
    initial_scale: float | None = None
    microbatch_rows: int | None = None
    min_microbatch_rows: int = 1
    in_backward: bool = False
    #: Whether gradients are summed over ranks.
    spread: bool = False
    sharding: Sharding | None = None
    placement: StatePlacement = field(default_factory=StatePlacement)
    #: True in a trial that is run for its time, and so checks nothing.
    timed: bool = False
    #: True where no backward pass follows.
    evaluating: bool = False
    #: Whether the layers go without a decoder's generation cache, where that has been shown to change nothing.
    spares_cache: bool = False
    #: Like `forward_contexts`, but around all the passes of a step.
    step_contexts: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    #: Each may take over a tensor that is saved for backward.
    holders: list[Holder] = field(default_factory=list)
    #: What one tile's tensors may take. It is 0 without `tiling`.
    tile_bytes: int = 0
    #: The modules that run in tiles from their inputs to their outputs. No other strategy can work inside one.
    tiled_blocks: set[nn.Module] = field(default_factory=set)
    compiler: CompiledBlocks | None = None
    stream: StreamedWeights | None = None
    replacement: Replacement | None = None

    @property
    def samples_tiles(self) -> bool:
        """Whether a few tiles may stand for all, since only the memory is measured."""
        return bool(self.tile_bytes) and self.trial and not self.timed

    def watch_trials(self, watcher: Callable[[], AbstractContextManager[Any]]) -> None:
        """Runs a trial's forward passes inside `watcher`. Compiled code cannot be watched, but its profile was."""
        if self.trial:
            self.forward_contexts.append(lambda: nullcontext() if self.compiler or self.timed else watcher())


class AppliedStrategy(Protocol):
    """What a step needs of a strategy."""

    order: ClassVar[int]

    def apply(self, setup: StepSetup) -> AbstractContextManager[Any]: ...
