"""The strategies that the planner may choose from, by name."""

from typing import TypeVar

from lean_trainer._errors import unknown
from lean_trainer.strategies.base import Strategy

S = TypeVar("S", bound=type[Strategy])

registered: dict[str, type[Strategy]] = {}


def register(strategy: S) -> S:
    """A class decorator that offers a strategy to every later `Trainer`, and makes its name known."""
    if not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
        raise TypeError(f"register takes a subclass of Strategy, not {strategy!r}.")
    taken = registered.get(strategy.name)
    if taken is not None and taken.__qualname__ != strategy.__qualname__:  # A notebook's cell may run twice.
        raise ValueError(f"The name {strategy.name!r} belongs to {taken.__qualname__}. Choose another.")
    registered[strategy.name] = strategy
    return strategy


def named(name: str) -> Strategy:
    if name not in registered:
        raise unknown("strategy", name, registered)
    return registered[name]()
