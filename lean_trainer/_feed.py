"""Turns a loader into the groups of batches that make one update each."""

import itertools
from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager, suppress
from typing import Any


class Feed:
    def __init__(
        self, loader: Iterable[Any], accumulate: int, watch: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._loader = loader
        self._accumulate = accumulate
        self._watch = watch
        self._batches: Any = None
        self._ahead: list[Any] = []
        self._epochs = self._served = 0
        self._exhausted = False

    def total_steps(self, epochs: int | None, steps: int | None) -> int | None:
        each = self._steps_per_epoch()
        return min(filter(None, (steps, epochs and each and epochs * each)), default=None)

    def finished_epoch(self) -> bool:
        return self._exhausted or self._served == self._steps_per_epoch()

    def _steps_per_epoch(self) -> int | None:
        with suppress(TypeError, NotImplementedError):  # A DataLoader over a stream has a __len__ that raises.
            if isinstance(self._loader, Sized):
                return -(-len(self._loader) // self._accumulate)
        return None

    def start_epoch(self) -> None:
        """Makes exactly one iterator an epoch, as a plain loop does, since making one may draw a seed."""
        self._batches = iter(self._loader)
        self._epochs += 1
        self._served, self._exhausted = 0, False
        self._ahead = self._fetch()
        if not self._ahead and self._epochs == 1:
            raise ValueError(
                "The loader is empty. Check the data set, and drop_last= with a batch size above its length."
            )
        if not self._ahead:
            raise ValueError(
                f"The loader is empty in epoch {self._epochs}: a generator is exhausted after one pass. Pass a list, "
                "a DataLoader or another iterable that starts anew. The updates so far are kept."
            )

    def next(self) -> list[Any]:
        """The next update's batches, or none at the end of the epoch."""
        group, self._ahead = self._ahead or self._fetch(), []
        self._served += 1
        self._exhausted = not group
        return group

    def _fetch(self) -> list[Any]:
        with self._watch():
            return list(itertools.islice(self._batches, self._accumulate))
