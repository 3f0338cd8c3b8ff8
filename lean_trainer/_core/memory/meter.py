"""What the planner and the loop need from a device's memory."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from torch import Tensor

Held = Callable[[], Iterable[Tensor]]


@dataclass
class Reading:
    """The peak of one measured stretch of work, filled in when it ends."""

    peak: int = 0
    #: Two parts of the peak: what the allocator held beyond the tensors, and what the process held outside it.
    cache: int = 0
    context: int = 0
    #: Whether the context is an allowance, because the driver does not tell it.
    assumed: bool = False

    @property
    def tensors(self) -> int:
        return self.peak - self.cache - self.context


class Meter(ABC):
    """Measures memory in the budget's own terms, and raises `torch.OutOfMemoryError` at a limit."""

    budget: int
    peak: int = 0
    #: The part of `foreign_bytes` that is no tensor.
    context: int = 0
    _foreign: int = 0
    #: The allocator's loss to fragmentation that an estimate should allow for, as a share and in bytes.
    waste: float = 0.0
    waste_bytes: int = 0

    @property
    def room(self) -> int:
        return self.room_in(self.budget)

    @property
    def highest(self) -> Reading:
        """The session's peak, in its parts."""
        return Reading(self.peak)

    @abstractmethod
    def room_in(self, budget: int) -> int:
        """The most that a trial may take. The rest of the budget absorbs a real step's variation."""

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """One `fit` or `plan`. The budget is enforced inside it."""

    @abstractmethod
    def measure(self, limit: int | None) -> AbstractContextManager[Reading]:
        """Measures planning work from a clean slate, under a limit."""

    @abstractmethod
    def watch(self, *, enforce: bool = True, familiar: bool = False) -> AbstractContextManager[Reading]:
        """Follows real work. `familiar` work has the shapes of work that was measured before."""

    @abstractmethod
    def foreign_bytes(self) -> int:
        """What counts toward the budget now and is not the engine's to move."""

    @contextmanager
    def off_the_record(self) -> Iterator[None]:
        """For finding out which larger budget would do. That is no part of a run's peak."""
        peak = self.peak
        try:
            yield
        finally:
            self.peak = peak

    def refresh(self) -> None:
        """Frees what a failed step has left, and looks again at what the device really has free."""
        self.collect()

    def collect(self) -> None:
        """A failed step's tensors may hang in a cycle. Collecting is slow, so it waits for a sign of that."""
        if self.foreign_bytes() > self._foreign:
            gc.collect()
        self._foreign = self.foreign_bytes()

    def recount(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Takes note of storages that have been resized outside any operator."""

    def empty_cache(self) -> None:  # noqa: B027
        """Gives back what the allocator has cached."""

    def lift(self) -> None:  # noqa: B027
        """Takes the limit off the process, while the user's own code runs in the middle of a session."""

    def reimpose(self) -> None:  # noqa: B027
        """Puts the limit back, if it has been lifted."""

    def committed(self) -> AbstractContextManager[None]:
        """Work that cannot be retried. It is counted, and not interrupted where that is a choice."""
        return nullcontext()

    def paused(self) -> AbstractContextManager[None]:
        """The user's own work in a hook, where the device lets the meter tell it apart."""
        return nullcontext()
