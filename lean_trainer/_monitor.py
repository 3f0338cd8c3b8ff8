"""Picks one of a validation's figures, for whatever follows it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lean_trainer._errors import unknown

PREFIX = "val_"
_WORDS = {
    "min": {"loss", "error", "err", "perplexity", "ppl", "mse", "mae", "rmse", "nll", "wer", "cer", "fid"},
    "max": {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "dice", "bleu", "r2", "psnr"},
}


@dataclass(frozen=True)
class Monitor:
    """`owner` names the follower in errors."""

    owner: str
    name: str
    mode: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"{self.owner} takes a metric's name as monitor, such as 'val_loss', not {self.name!r}.")
        if self.mode not in (None, *_WORDS):
            raise unknown(f"mode of {self.owner}", str(self.mode), _WORDS)

    def check_run(self, *, validates: bool) -> None:
        if not validates:
            raise ValueError(
                f"{self.owner} monitors {self.name!r}, but nothing is validated. Call fit(loader, val_loader)."
            )

    def read(self, figures: Mapping[str, Any]) -> float:
        """`figures` are as `evaluate` gives them, so the name's prefix is optional."""
        value = figures.get(self.name, figures.get(self.name.removeprefix(PREFIX)))
        if not isinstance(value, float):
            known = [PREFIX + name for name, figure in figures.items() if isinstance(figure, float)]
            raise unknown(f"metric for {self.owner} to monitor:", self.name, known)
        return value

    def direction(self) -> str:
        words = set(re.split(r"[^a-z0-9]+", self.name.lower()))
        mode = self.mode or next((mode for mode, known in _WORDS.items() if words & known), None)
        if mode is None:
            raise ValueError(
                f"{self.owner} cannot tell whether {self.name!r} should fall or rise. Give it the mode 'min' or 'max'."
            )
        return mode
