"""Code that runs at fixed points of a `fit`."""

from lean_trainer.callbacks.base import Callback

__all__ = ["Callback"]
