"""`Strategy`, which users subclass, its registry, and the bases of the built-in strategies."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
from torch import nn

from lean_trainer._core.errors import Unsuitable, summary, unknown, warn
from lean_trainer._core.world import World
from lean_trainer._planner.costs.cost import PlanCost
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._step.facts import StepFacts
from lean_trainer._step.model_state import ModelState
from lean_trainer._step.setup import StepSetup

#: From the closest to a plain loop to the furthest.
FIDELITIES = ("exact", "standard", "compressed", "any")
#: The estimate of a plan and its real setup have some fields in common, such as `placement`.
CostOrSetup = PlanCost | StepSetup


@dataclass(frozen=True)
class Situation:
    """What a strategy may look at when it offers its options."""

    model: nn.Module
    device: torch.device


@dataclass(frozen=True)
class PlanSituation(Situation):
    """Adds what only the built-in strategies look at."""

    facts: StepFacts
    state: ModelState
    own_optimizer: bool
    measured: ProfiledStep | None = None
    double_backward: bool = False
    #: Whether several optimizers take turns.
    has_phases: bool = False
    world: World = field(default_factory=World)
    #: The bytes that the plan should fit, or 0 if that is not known.
    room: int = 0

    @property
    def profiled(self) -> ProfiledStep:
        assert self.measured is not None, "a profiled strategy is asked for its options before the profile"
        return self.measured


class PlannerDefaults:
    """What the planner asks of every strategy. It is not public: only built-in strategies override any of it."""

    #: What the `conflicts` of others can name, beside this strategy's own name.
    implied_traits: frozenset[str] = frozenset()
    #: The parameters that it copies to the device for each use.
    streamed_names: frozenset[str] = frozenset()
    #: Those that have failed when streamed or gathered by their block, and so stay on the device for a whole pass.
    resident_names: frozenset[str] = frozenset()
    #: Those of its `conflicts` that do not hold in a lone process.
    waived_alone: frozenset[str] = frozenset()
    is_noop = False  #: It has no effect, and is in the plan only because the user asked for it.
    is_side_option = False  #: It is leaner than the other options only together with another strategy.
    is_automatic = True  #: `fidelity="auto"` may choose it.
    is_fixed = False  #: The planner must take this option as it is.
    needs_recheck = False  #: It rests on a check of the step, which lapses when the step's code changes.
    replaces_optimizer = False  #: It can be neither added nor dropped after the first update.
    for_speed = False  #: It is tried on top of a plan that fits, and kept if it measures faster.
    needs_static_graph = False  #: It needs the same backward pass in every step.
    downcasts_weights = False  #: It stores the weights in the dtype that it computes in.
    is_last_resort = False  #: It is searched only when nothing fits without it, or the weights leave little room.
    splits_modules = False  #: It is searched after the last resorts too, and only on top of the leanest profile.
    spares_copies = False  #: What it saves need not be offloaded, so it may save time too.
    fetches_weights = False  #: It streams weights, so even the profile may need it in order to fit.
    sets_placement = False  #: It decides the device or dtype of weights or state, and so is slow to change.
    training_only = False  #: It does nothing for inference.
    is_distributed = False  #: It is a way to train on several ranks. A plan has at most one.
    shards = False  #: As such a way, it needs the weights to be sharded.
    patches_nothing = False  #: It patches no module and moves no tensor.

    def check_model(self, model: nn.Module) -> None:
        """Raises for arguments that do not fit the model."""

    def default_option(self, options: Sequence["Strategy"]) -> "Strategy":
        """The option for a user who names this strategy although the budget does not need it."""
        return options[-1]

    def amended_for(self, error: Exception, *, required: bool) -> "Strategy | None":
        """A form of this strategy that may avoid an error that one of its options met."""
        return None

    def profiled_as(self) -> "Strategy | None":
        """What is profiled in this option's place, so that several options can share one profile."""
        return cast(Strategy, self)

    def coarser(self) -> "Strategy | None":
        """An option that takes fewer launches and more memory, and is profiled only if the GPU waits for the host."""
        return None

    def derive_profile(self, profiled: ProfiledStep) -> ProfiledStep:
        """Makes this option's profile from the one that `profiled_as` led to."""
        return profiled

    def compute_dtype(self) -> torch.dtype | None:
        return None

    def with_settings(self, **changes: Any) -> Self:
        option = copy.copy(self)
        vars(option).update(changes)
        return option


class Strategy(PlannerDefaults):
    """One way to save memory. Every member has a default, so a subclass may need only `apply`."""

    name: str = ""
    fidelity: str = "exact"
    #: Strategy names and traits that this strategy cannot be used with, each with the reason.
    conflicts: Mapping[str, str] = {}
    #: True if the planner should measure the step with this strategy applied, and needs no `estimate`.
    profiled: ClassVar[bool] = True
    #: Strategies are applied in rising order of this number.
    order: ClassVar[int] = 50

    def apply(self, setup: StepSetup) -> AbstractContextManager[Any]:
        """A context manager that puts this option in force, and undoes everything when it ends."""
        return nullcontext()

    def estimate(self, cost: PlanCost) -> None:
        """States this option's effect. Trials correct it."""

    def options(self, situation: PlanSituation) -> Sequence["Strategy"]:
        """The forms that this strategy can take, from the mildest to the leanest."""
        return [self]

    def describe(self) -> str:
        """A few words for the printed plan. They must tell the options apart."""
        return ""

    def __init_subclass__(cls) -> None:
        cls.name = cls.name or cls.__name__.lower()
        if "estimate" in vars(cls) and "profiled" not in vars(cls):
            cls.profiled = False

    def __repr__(self) -> str:
        detail = self.describe()
        return f"<{self.name}: {detail}>" if detail else f"<{self.name}>"


S = TypeVar("S", bound=type[Strategy])

registered: dict[str, type[Strategy]] = {}


def register(strategy: S) -> S:
    """A class decorator that offers a strategy to every later `Trainer`, and makes its name known."""
    if not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
        raise TypeError(f"register takes a subclass of Strategy, not {strategy!r}.")
    taken = registered.get(strategy.name)
    if taken is not None and taken.__qualname__ != strategy.__qualname__:  # A notebook's cell may run twice.
        raise ValueError(f"The name {strategy.name!r} belongs to {taken.__qualname__}. Choose another.")
    registered[strategy.name] = strategy
    return strategy


def named(name: str) -> Strategy:
    if name not in registered:
        raise unknown("strategy", name, registered)
    return registered[name]()


def listed(strategies: Sequence[Strategy]) -> str:
    return ", ".join(s.name for s in sorted(strategies, key=lambda s: s.order)) or "the plain step"


class BuiltInStrategy(Strategy):
    """Subclasses fill in `_configure`, `_install` and `_effect`, which are skipped for an option without effect."""

    #: Why it has no effect, if it has none.
    noop_reason = ""

    def _configure(self, plan: CostOrSetup) -> None:
        """Makes the edits that are the same for the estimate and for the real steps."""

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        """Does what only the real steps need. `stack` undoes it."""

    def _effect(self) -> str:
        return ""

    def estimate(self, cost: PlanCost) -> None:
        if not self.is_noop:
            self._configure(cost)

    @contextmanager
    def apply(self, setup: StepSetup) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.is_noop:
                self._configure(setup)
                self._install(setup, stack)
            yield

    def describe(self) -> str:
        return f"no effect: {self.noop_reason}" if self.is_noop else self._effect()


class SpeedStrategy(BuiltInStrategy):
    """Saves time, not memory. It never stops a run: where it fails, it becomes an option without effect."""

    fidelity = "standard"
    profiled = for_speed = training_only = True
    #: The share of a step that it may save, where no estimate can tell before it has been tried.
    expected_gain = 0.0

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        reason = self.noop_reason or self.obstacle(situation)
        return [self.with_settings(is_noop=True, noop_reason=reason) if reason else self]

    def obstacle(self, situation: PlanSituation) -> str:
        """Why it cannot be used here, if it cannot."""
        return ""

    def could_help(self, cost: PlanCost) -> bool:
        """Whether the best plan so far has anything to gain from it. If not, no search is needed."""
        return True

    def setup_seconds(self, profiled: ProfiledStep) -> float:
        """About how long it takes to try."""
        return 3.0

    def profiled_as(self) -> Strategy | None:
        return None if self.is_noop else self

    def amended_for(self, error: Exception, *, required: bool) -> Strategy | None:
        if self.is_noop:
            return None
        reason = error.reason if isinstance(error, Unsuitable) else f"the step fails under it ({summary(error)})"
        if required:
            warn(f"Training goes on without {self.name}: {reason}.")
        return self.with_settings(is_noop=True, noop_reason=reason)
