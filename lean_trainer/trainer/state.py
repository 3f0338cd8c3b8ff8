"""Where a trainer stands, and how a validation metric is picked from that."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lean_trainer._core.errors import unknown

VAL_PREFIX = "val_"
_WORDS_BY_MODE = {
    "min": {"loss", "error", "err", "perplexity", "ppl", "mse", "mae", "rmse", "nll", "wer", "cer", "fid"},
    "max": {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "dice", "bleu", "r2", "psnr"},
}


@dataclass
class State:
    """`step` and `epoch` count what has been finished, over all fits. `skipped` counts steps without an update."""

    step: int = 0
    epoch: int = 0
    loss: float | None = None
    #: The last step's, and the last validation's with "val_" before their names.
    metrics: dict[str, Any] = field(default_factory=dict)
    skipped: int = 0
    #: With several optimizers, the name of the one whose loss is being computed.
    phase: str | None = None


def prefixed(val_metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {VAL_PREFIX + name.removeprefix(VAL_PREFIX): value for name, value in val_metrics.items()}


@dataclass(frozen=True)
class Monitor:
    """The validation metric that a scheduler or early stopping follows. `owner` names which of them, for errors."""

    owner: str
    name: str
    mode: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"{self.owner} takes a metric's name as monitor, such as 'val_loss', not {self.name!r}.")
        if self.mode not in (None, *_WORDS_BY_MODE):
            raise unknown(f"mode of {self.owner}", str(self.mode), _WORDS_BY_MODE)

    def check_run(self, *, validates: bool) -> None:
        if not validates:
            remedy = "Call fit(loader, val_loader)."
            raise ValueError(f"{self.owner} monitors {self.name!r}, but nothing is validated. {remedy}")

    def read(self, metrics: Mapping[str, Any]) -> float:
        """`metrics` are as `evaluate` gives them, so the name's prefix is optional."""
        value = metrics.get(self.name, metrics.get(self.name.removeprefix(VAL_PREFIX)))
        if not isinstance(value, float):
            known = [VAL_PREFIX + name for name, other in metrics.items() if isinstance(other, float)]
            raise unknown(f"metric for {self.owner} to monitor:", self.name, known)
        return value

    def direction(self) -> str:
        words = set(re.split(r"[^a-z0-9]+", self.name.lower()))
        if mode := self.mode or next((mode for mode, known in _WORDS_BY_MODE.items() if words & known), None):
            return mode
        raise ValueError(
            f"{self.owner} cannot tell whether {self.name!r} should fall or rise. Give it the mode 'min' or 'max'."
        )
