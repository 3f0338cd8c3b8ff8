"""Code that runs at fixed points of a `fit`."""

from lean_trainer.callbacks.loggers import LogJSONLines, LogToTracker
from lean_trainer.callbacks.weight_copies import EMA, EarlyStopping
from lean_trainer.trainer.callback import Callback
from lean_trainer.trainer.checkpoint import SaveCheckpoints

__all__ = ["EMA", "Callback", "EarlyStopping", "LogJSONLines", "LogToTracker", "SaveCheckpoints"]
