"""The package's exceptions, and the wording that its messages share."""

import difflib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable
from typing import Any


class BudgetError(RuntimeError):
    """No plan fits the budget. `minimum_bytes` is the smallest budget that works."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum_bytes)


class Unsuitable(Exception):
    """A strategy cannot keep its promise on this model or batch, so the planner does without it."""

    def __init__(self, strategy: str, reason: str, *, modules: tuple[str, ...] = ()) -> None:
        super().__init__(f"{strategy}: {reason}")
        self.strategy = strategy
        self.reason = reason
        self.modules = modules


class DoubleBackward(BaseException):
    """The loss differentiates inside its forward pass, and the pass was not set up for that.

    It crosses the user's `compute_loss`, where an `except Exception` must not stop it.
    """


class GraphChanged(Exception):
    """A real step no longer runs the code that the planner's checks saw."""


class UntrackedModule(BaseException):
    """The loss calls a module that is not the model's, and the plan has not counted it."""

    def __init__(self, module: Any, name: str, *, frozen: bool) -> None:
        super().__init__("the loss calls another module")
        self.module, self.name, self.frozen = module, name, frozen


class KeepWhole(BaseException):
    """The loss writes to these named weights, or uses their gradients, so every rank needs all of their rows."""


class NoWayAcrossRanks(ValueError):
    """No strategy for several ranks suits the run, with the weights whole or sharded as they are now."""


class StartOver(BaseException):
    """Something has been learnt about the batch or the user's code, so the profiles so far no longer hold."""


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM has come while the run is fit to be saved. It crosses the user's loader and loss."""


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """The error for a misspelt name."""
    choices = sorted(known)
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def summary(error: BaseException) -> str:
    """One line about an exception, for a plan's notes."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:160] if lines else ''}"


def warn(message: str) -> None:
    """Points at the user's call, however many of our own frames and of `contextlib`'s lie between."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inner = list(itertools.takewhile(lambda name: name.partition(".")[0] in ("lean_trainer", "contextlib"), names))
    warnings.warn(message, stacklevel=len(inner) + 1)
