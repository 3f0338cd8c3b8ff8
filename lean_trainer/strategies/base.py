"""What a strategy is, and the two objects through which it meets the planner and the step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.cost import Cost
from lean_trainer._job import Findings, Replacement
from lean_trainer._optim.layout import Keeping
from lean_trainer._optim.weights import Weights
from lean_trainer._world.courier import Courier
from lean_trainer._world.world import World
from lean_trainer.strategies._holding import Holder

if TYPE_CHECKING:
    from lean_trainer.strategies._compiler import Compiler

#: From the truest to the least true.
FIDELITIES = ("exact", "standard", "compressed", "any")


@dataclass(frozen=True)
class Situation:
    """What a strategy may look at when it offers its options."""

    model: nn.Module
    device: torch.device
    _findings: Findings
    _own_optimizer: bool
    _measured: Basis | None = None
    #: Whether the step is differentiated twice.
    _twice: bool = False
    #: Whether several optimizers take turns.
    _phased: bool = False
    _world: World = field(default_factory=World)

    @property
    def _basis(self) -> Basis:
        assert self._measured is not None, "a profiled strategy is asked for its options before the profile"
        return self._measured


@dataclass
class Setup:
    """How the steps of a plan run. `Strategy.apply` edits it."""

    model: nn.Module
    device: torch.device
    #: True in the planner's trials, where a strategy can afford to check itself.
    trial: bool
    _findings: Findings
    _weights: Weights
    _courier: Courier
    #: Each is called before every forward pass, which then runs inside the context that it returns.
    forward_contexts: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)

    _before_backward: list[Callable[[Sequence[Tensor]], None]] = field(default_factory=list)
    #: True in trials, in a plan's first step and in updates 2, 3, 5, 9 and so on, where a check is made again.
    _audited: bool = False
    _narrowed: dict[Tensor, torch.dtype] = field(default_factory=dict)
    _compute_dtype: torch.dtype | None = None
    _initial_scale: float | None = None
    _piece_rows: int | None = None
    _smallest_piece: int = 1
    _in_backward: bool = False
    #: Whether gradients are summed over ranks.
    _spread: bool = False
    _keeping: Keeping = field(default_factory=Keeping)
    #: True in a trial that is run for its time, and so checks nothing.
    _timed: bool = False
    #: True where no backward pass follows.
    _evaluating: bool = False
    #: Whether the layers go without a decoder's generation cache, where that has been shown to change nothing.
    _spares_cache: bool = False
    #: Like `forward_contexts`, but around all the passes of a step.
    _step_contexts: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    #: Each may take over a tensor that is saved for backward.
    _holders: list[Holder] = field(default_factory=list)
    _compiler: "Compiler | None" = None
    _replacement: Replacement | None = None

    def _watch_trials(self, watcher: Callable[[], AbstractContextManager[Any]]) -> None:
        """For a check of each call. Nothing can watch compiled code, but its profile has been watched."""
        if self.trial:
            self.forward_contexts.append(lambda: nullcontext() if self._compiler or self._timed else watcher())


class Strategy:
    """One way to save memory. Every method has a default, so a subclass may need only `apply`."""

    name: str = ""
    fidelity: str = "exact"
    #: Strategy names and traits that this strategy cannot be used with, each with the reason.
    conflicts: Mapping[str, str] = {}
    #: True if the planner should measure the step with this strategy applied, and needs no `estimate`.
    profiled: ClassVar[bool] = True
    #: Strategies are applied in rising order of this number.
    order: ClassVar[int] = 50

    #: What the `conflicts` of others can name, beside this strategy's own name.
    _traits: frozenset[str] = frozenset()
    #: True for an option without effect, which is there only because the user asked for the strategy.
    _idle: bool = False
    #: True for an option that is leaner than the last of the others only beside another strategy.
    _aside: bool = False
    #: False for a change that `fidelity="auto"` never makes.
    _automatic: bool = True
    #: True for what is shown sound by a check of the step, which lapses when the step's code changes.
    _checked: ClassVar[bool] = False
    #: True for what can be neither begun nor dropped after the first update.
    _permanent: ClassVar[bool] = False
    #: True for what is there for speed: it is tried on top of a plan that fits, and kept if it measures faster.
    _accelerates: ClassVar[bool] = False
    #: True for what needs the same backward pass in every step.
    _rigid: ClassVar[bool] = False
    #: True for what keeps the weights in the format that it computes in.
    _narrows: ClassVar[bool] = False
    #: True for what is searched only when nothing fits without it.
    _last_resort: ClassVar[bool] = False
    #: True for what brings weights to the device for each use, and so may be needed for any pass at all.
    _fetches: ClassVar[bool] = False
    #: True for what decides the place or the format of weights or state, and so is slow to change.
    _keeps: ClassVar[bool] = False
    #: True for what has nothing to offer a forward pass alone.
    _training_only: ClassVar[bool] = False
    #: True for a way to train on several ranks. These are options of one choice.
    _spreads: ClassVar[bool] = False
    #: True for what patches nothing and moves nothing.
    _leaves_model: ClassVar[bool] = False
    #: True for an option that must be taken as it is.
    _fixed: bool = False

    def __init_subclass__(cls) -> None:
        cls.name = cls.name or cls.__name__.lower()
        if "estimate" in vars(cls) and "profiled" not in vars(cls):
            cls.profiled = False

    def options(self, situation: Situation) -> Sequence["Strategy"]:
        """The forms that this strategy can take, from the mildest to the leanest."""
        return [self]

    def estimate(self, cost: Cost) -> None:
        """States this option's effect. Trials correct it."""

    def apply(self, setup: Setup) -> AbstractContextManager[Any]:
        """A context manager that puts this option in force, and undoes everything when it ends."""
        return nullcontext()

    def describe(self) -> str:
        """A few words for the printed plan."""
        return ""

    def _validate(self, model: nn.Module) -> None:
        """Raises for arguments that do not fit the model."""

    def _customary(self, options: Sequence["Strategy"]) -> "Strategy":
        """The option for a user who names this strategy although the budget does not need it."""
        return options[-1]

    def _amended(self, error: Exception, *, required: bool) -> "Strategy | None":
        """A form of this strategy that may avoid an error that one of its options met."""
        return None

    def _traced(self) -> "Strategy | None":
        """What stands in for this option in a profile, which several options can then share."""
        return self

    def _derive(self, basis: Basis) -> Basis:
        """Makes this option's basis from that of its stand-in."""
        return basis

    def _arithmetic(self) -> torch.dtype | None:
        return None

    def _with(self, **changes: Any) -> Self:
        option = copy.copy(self)
        vars(option).update(changes)
        return option

    def __repr__(self) -> str:
        detail = self.describe()
        return f"<{self.name}: {detail}>" if detail else f"<{self.name}>"
