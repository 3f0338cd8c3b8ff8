"""Turns a loader into the groups of batches that make one update each, and finds its way back to one of them."""

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lean_trainer import _dice, _torch
from lean_trainer._bookmark import Bookmark
from lean_trainer._errors import Interrupted
from lean_trainer._job import Job
from lean_trainer._loader_state import generators_of
from lean_trainer._ranks.dealing import dealt, length_of, own_sampler


@dataclass(frozen=True)
class Unfetched:
    """A batch for `plan` that is made under the meter, as a run's would be."""

    fetch: Callable[[], Any]


class Feed:
    """`epochs` and `steps` are those still to come. The first epoch may go on from a checkpoint's `position`."""

    def __init__(
        self, job: Job, loader: Iterable[Any], epochs: int | None, steps: int | None, position: Mapping[str, Any] | None
    ) -> None:
        rows = loader.batch_size if isinstance(loader, DataLoader) else None
        #: The samples in one batch of every rank, if that is known.
        self._rows = rows and rows * job.world.size
        given, loader = loader, dealt(loader, job.world)
        #: What has the workers, if there are any.
        self._source: Any = loader if isinstance(loader, DataLoader) else given
        self._bookmark = Bookmark(job, loader, self._source)
        self._job, self._loader, self._accumulate = job, loader, job.accumulate
        self._longest = self._longest_length()
        self._begun = self._batches_for(position) if position else 0
        self._epochs_left, self._steps = epochs, steps
        self._batches: Any = None
        self._ahead: list[Any] | BaseException | None = None
        self._epochs = 0
        #: The batches of this epoch that have been trained on, or None between epochs.
        self._taken: int | None = None
        self._exhausted = False
        self._opening: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        #: What `put_back` returns to: the batches taken, and the generators' states.
        self._before: tuple[int | None, dict[str, Any]] = None, {}
        #: The position while an epoch waits for its first batch.
        self._unopened: dict[str, Any] | None = None
        #: The batches that had been taken when the loader's state was copied, and whether that copy must serve.
        self._opened_at, self._overshot = 0, False
        # accelerate's loaders have both methods even where they cannot serve them.
        methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._keeps_its_place = methods and getattr(loader, "use_stateful_dataloader", True)
        #: The updates and the epochs that the run will have, if that is known, and the updates that it has begun.
        self.total, self.total_epochs = _totals(self._length(), self._accumulate, epochs, steps, self._begun)
        self.served = 0
        #: Whether anything runs between steps that could change what the loader gives next, or read its position.
        self.hooked = True
        #: Whether no hook can write to the batches of a list.
        self.untouched = False
        self.remembers = False
        self.watch: Callable[[], AbstractContextManager[Any]] = nullcontext
        #: Surrounds each wait for the loader that a signal may cut short.
        self.waiting: Callable[[], AbstractContextManager[Any]] = nullcontext

    def steps_to_come(self) -> int:
        """A run of unknown length is taken to last as long again."""
        return self.served if self.total is None else self.total - self.served + 1

    def has_steps(self) -> bool:
        return self._steps is None or self.served < self._steps

    def has_epochs(self) -> bool:
        return self._epochs_left is None or self._epochs < self._epochs_left

    def finished_epoch(self) -> bool:
        return self._exhausted or self._taken == self._length()

    def _batches_for(self, position: Mapping[str, Any]) -> int:
        """With other ranks or another batch size, as many samples make another number of batches."""
        batches = position["batches"] or 0
        return int(batches * position["rows"] // self._rows if position["rows"] and self._rows else batches)

    def _length(self) -> int | None:
        return length_of(self._loader) if self._job.world.size == 1 else self._longest

    def _longest_length(self) -> int | None:
        lengths = self._job.world.gather("the loader's length", length_of(self._loader))
        return None if None in lengths else max(lengths)

    def tell_epoch(self) -> None:
        """Without this, a `DistributedSampler` would shuffle every epoch alike."""
        if self._job.world.size > 1 and hasattr(sampler := own_sampler(self._loader), "set_epoch"):
            sampler.set_epoch(self._job.state.epoch)

    def start_epoch(self) -> None:
        if self.remembers:
            self._generators = self._bookmark.generators()
        if self.remembers and self._epochs:  # Before the first, there is nothing to save.
            self._unopened = copy.deepcopy(self.position()) | {"unopened": True}
        self._mark()
        self._longest = self._longest_length()
        opening = self._before[1] | self._bookmark.counters()
        self._opening = {"generators": opening, "warm": _torch.has_waiting_workers(self._source)}
        with self.waiting():  # Exactly one iterator an epoch, as in a plain loop, since making one may draw a seed.
            self._enter(self._bookmark.open(opening) if self._bookmarked else iter(self._loader), 0)
        self._ahead = self._fetch(self.waiting)
        self._unopened = None
        if self._job.world.size > 1 and (longest := self._longest_length()) != self._longest:
            self._longest = longest  # A stream has turned out to be each rank's own.
            if self._epochs == 1:
                self.total, self.total_epochs = _totals(longest, self._accumulate, self._epochs_left, self._steps, 0)
        empty = not any(self._job.world.gather("an epoch's first batch", len(self._ahead)))
        if empty and self._epochs == 1:
            raise ValueError(
                "The loader is empty. Check the data set, and drop_last= with a batch size above its length."
            )
        if empty:
            raise ValueError(
                f"The loader is empty in epoch {self._epochs}: a generator is exhausted after one pass. Pass a list, "
                "a DataLoader or another iterable that starts anew. The updates so far are kept."
            )

    @property
    def _bookmarked(self) -> bool:
        return self.remembers and not self._keeps_its_place

    def _enter(self, batches: Iterator[Any], taken: int) -> None:
        self._batches = batches
        if self.remembers:
            self._opening["loader"] = copy.deepcopy(self._loader_state())
        self._epochs += 1
        self._taken, self._opened_at, self._exhausted, self._ahead = taken, taken, False, None

    def _mark(self) -> None:
        if self.remembers:
            self._before = self._taken, _dice.states(self._generators)

    def put_back(self) -> None:
        """Takes back the batches of a step that was not made, as far as a last checkpoint can tell."""
        self._taken, states = self._before
        self._overshot = True
        _dice.restore(self._generators, states)

    def close(self) -> None:
        """Lets go of the workers. Left to the cycle collector, each would take five seconds to end."""
        self._loader, self._source, self._batches, self._ahead = (), None, None, None
        del self._bookmark

    def abandon(self) -> None:
        """An iterator that was interrupted cannot go on."""
        _torch.stop_workers(self._source, self._batches)

    def leave_epoch(self) -> None:
        if self.remembers and not self._exhausted and self._ahead is None:
            self._fetch(nullcontext)  # A sampler may draw when it comes to its end, as it would in a longer run.
        self._taken, self._batches = None, None

    def next(self) -> list[Any] | None:
        """The next update's batches, or None at the end of the epoch. There are none if only other ranks have any."""
        self._mark()
        group, self._ahead = self._fetch(self.waiting) if self._ahead is None else self._ahead, None
        if isinstance(group, BaseException):
            raise group
        most = max(self._job.world.gather("the next batch", len(group)))
        self._taken = (self._taken or 0) + most
        self.served += bool(most)
        self._exhausted = not most
        return group if most else None

    def peek(self) -> list[Any]:
        """The next update's batches, if fetching them early cannot change them or lose them."""
        loader, taken = self._loader, self._taken or 0
        if isinstance(loader, list | tuple):
            return list(loader[taken : taken + self._accumulate]) if self.untouched else []
        early = isinstance(loader, DataLoader) and (loader.num_workers > 0 or not self.hooked)
        if early and self._ahead is None and self.has_steps() and not (self.remembers and self._keeps_its_place):
            try:
                with self._a_step_later():
                    self._ahead = self._fetch(self.waiting)
            except (Exception, Interrupted) as error:  # It belongs to the next step.
                self._ahead = error
        return self._ahead if isinstance(self._ahead, list) else []

    @contextmanager
    def _a_step_later(self) -> Iterator[None]:
        """A batch that is fetched early may follow a curriculum by the step."""
        self._job.state.step += 1
        try:
            yield
        finally:
            self._job.state.step -= 1

    def _fetch(self, waiting: Callable[[], AbstractContextManager[Any]]) -> list[Any]:
        self._bookmark.note_asked(self._accumulate)
        with self.watch(), waiting():
            return list(itertools.islice(self._batches, self._accumulate))

    def position(self) -> dict[str, Any]:
        if self._unopened is not None:
            return self._unopened
        taken = self._taken
        position: dict[str, Any] = {"batches": taken, "length": self._length(), "rows": self._rows}
        if self._bookmarked:
            position |= {"bookmark": self._bookmark.record(taken)}
        if taken is None:
            generators = _dice.states(generators_of(self._loader)) | self._bookmark.counters()
            warm = _torch.has_waiting_workers(self._source)
            return position | {"generators": generators, "warm": warm, "loader": self._loader_state()}
        if taken == 0 or self._overshot:  # The loader's own state is past a batch that has not been trained on.
            return position | self._opening | {"behind": taken - self._opened_at}
        return position | self._opening | {"loader": self._loader_state()}

    def _loader_state(self) -> Any:
        loader: Any = self._loader
        return loader.state_dict() if self._keeps_its_place else None

    def go_to(self, position: Mapping[str, Any], *, inside: bool) -> None:
        """Opens the epoch with the same draws, and gets past the batches that have been trained on."""
        loader: Any = self._loader
        if position["rows"] and self._rows and position["rows"] != self._rows:
            exact = self._begun * self._rows == (position["batches"] or 0) * position["rows"]
        else:
            exact = position["length"] == self._length()
        if inside and not exact:
            warnings.warn(
                f"The loader has {self._length()} batches, and had {position['length']} in the checkpoint's run. The "
                f"epoch goes on after batch {self._begun}, so it may repeat or miss some samples.",
                stacklevel=5,
            )
        own = self._keeps_its_place and position["loader"] is not None and position["rows"] == self._rows
        self._generators, self._longest = self._bookmark.generators(), self._longest_length()
        self._opening = {"generators": position["generators"], "warm": position["warm"]}
        with self.waiting():
            if own:
                loader.load_state_dict(position["loader"])
                if not inside and isinstance(loader, DataLoader):
                    loader.state_dict()  # type: ignore[attr-defined]  # torchdata takes up the state only now, and draws for it.
                _dice.restore(self._generators, position["generators"])
                batches, passed = iter(loader if inside else ()), self._begun - position.get("behind", 0)
            else:
                alike = exact and position["rows"] == self._rows
                batches, passed = self._bookmark.reopen(position, self._begun if inside else None, alike=alike)
            if not inside:
                return
            self._enter(batches, passed)
            self._bookmark.note_asked(self._begun - passed)
            passed += sum(1 for _ in itertools.islice(batches, self._begun - passed))
        if passed < self._begun and self._length() is None and self._job.world.size == 1:
            raise ValueError(
                f"The checkpoint is at batch {position['batches']} of its epoch, but the loader ends after "
                f"{passed}. Pass the loader of that run, from its start."
            )
        self._taken = self._begun
        self._ahead = None if self._taken else self._fetch(self.waiting)


def _totals(
    length: int | None, accumulate: int, epochs: int | None, steps: int | None, begun: int
) -> tuple[int | None, int | None]:
    if not length:
        return None if steps is None else max(0, steps), epochs
    each, first = math.ceil(length / accumulate), math.ceil(max(0, length - begun) / accumulate)
    limits = (steps, None if epochs is None else first + (epochs - 1) * each)
    total = max(0, min(limit for limit in limits if limit is not None))
    return total, 1 + math.ceil((total - first) / each)
