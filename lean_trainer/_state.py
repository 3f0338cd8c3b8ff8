"""Where a trainer stands."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class State:
    """`step` and `epoch` count what has been finished, over all fits. `skipped` counts steps without an update.

    `metrics` has the last step's, and the last validation's with "val_" before their names.
    """

    step: int = 0
    epoch: int = 0
    loss: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    skipped: int = 0
    #: With several optimizers, the name of the one whose loss is being computed.
    phase: str | None = None
