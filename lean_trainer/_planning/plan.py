"""The planner's answer, as plain data."""

from dataclasses import dataclass

from lean_trainer._memory.sizes import format_bytes
from lean_trainer.strategies.base import FIDELITIES, Strategy


def fidelity_of(strategies: tuple[Strategy, ...]) -> str:
    return max((strategy.fidelity for strategy in strategies), key=FIDELITIES.index, default="exact")


@dataclass(frozen=True, eq=False)
class Plan:
    """The strategies that a step runs under, and the peak that a trial of them reached."""

    strategies: tuple[Strategy, ...]
    predicted_bytes: int
    _budget: int = 0
    _device: str = ""
    _grain: int = 1
    _notes: tuple[str, ...] = ()
    _layout: object = None
    #: Whether a step can be taken back until its backward pass ends, and whether the budget cost it speed.
    _retryable: bool = True
    _strained: bool = False

    @property
    def fidelity(self) -> str:
        return fidelity_of(self.strategies)

    def _identity(self) -> object:
        return tuple(map(repr, self.strategies)), self._grain

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        head = (
            f"Plan for {format_bytes(self._budget)} on {self._device}: "
            f"predicted peak {format_bytes(self.predicted_bytes)}, {self.fidelity} fidelity"
        )
        width = max((len(strategy.name) for strategy in self.strategies), default=0)
        chosen = [f"  + {s.name:<{width}}  {s.describe()}".rstrip() for s in self.strategies]
        return "\n".join([head, *chosen, *(f"  {note}" for note in self._notes)])

    def __repr__(self) -> str:
        return str(self)
