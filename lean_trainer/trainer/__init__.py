"""A training loop on top of the engine."""

from lean_trainer.trainer.trainer import Result, Trainer

__all__ = ["Result", "Trainer"]
