"""Turns a loader into the groups of batches that make one update each."""

import itertools
from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch.utils.data import DataLoader


class Feed:
    def __init__(
        self,
        loader: Iterable[Any],
        accumulate: int,
        epochs: int | None,
        steps: int | None,
        watch: Callable[[], AbstractContextManager[Any]],
        a_step_later: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._loader = loader
        self._accumulate = accumulate
        self._watch, self._a_step_later = watch, a_step_later
        self._batches: Any = None
        self._ahead: list[Any] | Exception | None = None
        self._epochs = self._in_epoch = 0
        self._exhausted = False
        self._steps = steps
        each = self._steps_per_epoch()
        #: The updates that the run will have, if that is known, and those that it has begun.
        self.total = min(filter(None, (steps, epochs and each and epochs * each)), default=None)
        self.served = 0
        #: Whether a hook runs between steps, and so could change what the loader gives next.
        self.hooked = True

    def steps_to_come(self) -> int:
        """A run of unknown length is taken to last as long again."""
        return self.served if self.total is None else self.total - self.served + 1

    def finished_epoch(self) -> bool:
        return self._exhausted or self._in_epoch == self._steps_per_epoch()

    def _steps_per_epoch(self) -> int | None:
        with suppress(TypeError, NotImplementedError):  # A DataLoader over a stream has a __len__ that raises.
            if isinstance(self._loader, Sized):
                return -(-len(self._loader) // self._accumulate)
        return None

    def start_epoch(self) -> None:
        """Makes exactly one iterator an epoch, as a plain loop does, since making one may draw a seed."""
        self._batches = iter(self._loader)
        self._epochs += 1
        self._in_epoch, self._exhausted = 0, False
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
        group, self._ahead = self._fetch() if self._ahead is None else self._ahead, None
        if isinstance(group, Exception):
            raise group
        self._in_epoch += 1
        self.served += bool(group)
        self._exhausted = not group
        return group

    def peek(self) -> list[Any]:
        """The next update's batches, if fetching them early cannot change them or lose them."""
        loader = self._loader
        if isinstance(loader, list | tuple):
            return list(loader[self._in_epoch * self._accumulate : (self._in_epoch + 1) * self._accumulate])
        early = isinstance(loader, DataLoader) and (loader.num_workers > 0 or not self.hooked)
        if early and self._ahead is None and self.served != self._steps:
            try:
                with self._a_step_later():
                    self._ahead = self._fetch()
            except Exception as error:  # It belongs to the next step.
                self._ahead = error
        return self._ahead if isinstance(self._ahead, list) else []

    def _fetch(self) -> list[Any]:
        with self._watch():
            return list(itertools.islice(self._batches, self._accumulate))
