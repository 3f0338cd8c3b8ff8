"""Code that runs at fixed points of a `fit`."""

from lean_trainer.callbacks.base import Callback
from lean_trainer.callbacks.checkpoints import SaveCheckpoints
from lean_trainer.callbacks.early_stopping import EarlyStopping
from lean_trainer.callbacks.ema import EMA
from lean_trainer.callbacks.loggers import LogJSONLines, LogToTracker

__all__ = ["EMA", "Callback", "EarlyStopping", "LogJSONLines", "LogToTracker", "SaveCheckpoints"]
