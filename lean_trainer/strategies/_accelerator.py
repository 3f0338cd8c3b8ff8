"""What the strategies that are there for speed share: none may ever stop a run."""

import warnings
from collections.abc import Sequence

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.cost import Cost
from lean_trainer._errors import Unsuitable, summary
from lean_trainer.strategies.base import Situation, Strategy


class Accelerator(Strategy):
    fidelity = "standard"
    _accelerates = True
    _training_only = True
    #: Why it has no effect, if it has none.
    _excuse = ""
    #: The share of a step that it may save, where no estimate can tell before it has been tried.
    _hope = 0.0

    def options(self, situation: Situation) -> Sequence[Strategy]:
        excuse = self._excuse or self._obstacle(situation)
        return [self._with(_idle=True, _excuse=excuse) if excuse else self]

    def _obstacle(self, situation: Situation) -> str:
        return ""

    def _could_help(self, cost: Cost) -> bool:
        """Whether the plan in the lead has anything to gain, which spares a search if not."""
        return True

    def _setup_seconds(self, basis: Basis) -> float:
        """About how long it takes to try."""
        return 3.0

    def _traced(self) -> Strategy | None:
        return None if self._idle else self

    def _amended(self, error: Exception, *, required: bool) -> Strategy | None:
        if self._idle:
            return None
        excuse = error.reason if isinstance(error, Unsuitable) else f"the step fails under it ({summary(error)})"
        if required:
            warnings.warn(f"Training goes on without {self.name}: {excuse}.", stacklevel=2)
        return self._with(_idle=True, _excuse=excuse)

    def describe(self) -> str:
        return f"no effect: {self._excuse}" if self._idle else self._effect()

    def _effect(self) -> str:
        return ""
