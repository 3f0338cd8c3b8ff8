"""What a strategy is, and the two objects through which it meets the planner and the step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lean_trainer._costs.cost import Basis, Cost
from lean_trainer._job import Findings, Replacement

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
    #: Each is called before every forward pass, which then runs inside the context that it returns.
    forward_contexts: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)

    _before_backward: list[Callable[[Sequence[Tensor]], None]] = field(default_factory=list)
    #: True in trials and in updates 2, 3, 5, 9 and so on, where a check that was passed once is made again.
    _audited: bool = False
    _narrowed: dict[Tensor, torch.dtype] = field(default_factory=dict)
    _compute_dtype: torch.dtype | None = None
    _initial_scale: float | None = None
    _piece_rows: int | None = None
    _smallest_piece: int = 1
    _in_backward: bool = False
    _offloaded: float = 0.0
    _replacement: Replacement | None = None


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
    #: False for a change that `fidelity="auto"` never makes.
    _automatic: bool = True
    #: True for what is shown sound by a check of the step, which lapses when the step's code changes.
    _checked: ClassVar[bool] = False
    #: True for what can be neither begun nor dropped after the first update.
    _permanent: ClassVar[bool] = False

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

    def _arithmetic(self) -> torch.dtype | None:
        return None

    def _with(self, **changes: Any) -> Self:
        option = copy.copy(self)
        vars(option).update(changes)
        return option

    def __repr__(self) -> str:
        detail = self.describe()
        return f"<{self.name}: {detail}>" if detail else f"<{self.name}>"
