"""Train a PyTorch model inside a memory budget, as fast as it can run there."""

from lean_trainer._errors import BudgetError
from lean_trainer._planning.plan import Plan
from lean_trainer.trainer import Trainer

__all__ = ["BudgetError", "Plan", "Trainer"]
