"""Train a PyTorch model inside a memory budget, as fast as it can run there."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["BudgetError", "Engine", "Plan", "Trainer"]

# The names are imported on first use, so that the command line can answer without waiting for torch.
_HOMES = {"BudgetError": "_core.errors", "Engine": "engine", "Plan": "engine", "Trainer": "trainer"}
_MODULES = ("builders", "callbacks", "engine", "strategies", "trainer")

if TYPE_CHECKING:
    from lean_trainer import builders as builders
    from lean_trainer import callbacks as callbacks
    from lean_trainer import strategies as strategies
    from lean_trainer._core.errors import BudgetError
    from lean_trainer.engine import Engine, Plan
    from lean_trainer.trainer.trainer import Trainer
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_MODULES} - {"Any", "TYPE_CHECKING", "importlib"})
