"""Turns a loader into the groups of batches that make one update each, and finds its way back to one of them."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch.utils.data import DataLoader

from lean_trainer._core import _torch, rng
from lean_trainer._core.errors import Interrupted, warn
from lean_trainer.engine import Session
from lean_trainer.trainer.arguments import FitArguments
from lean_trainer.trainer.data.loader_state import generators_of
from lean_trainer.trainer.data.position import LoaderPosition
from lean_trainer.trainer.data.sharding import (
    distributed_sampler,
    is_opaque,
    length_of,
    refuse_copies,
    seed_apart,
    sharded_loader,
)
from lean_trainer.trainer.interrupts import Interrupts
from lean_trainer.trainer.state import State


class BatchIterator:
    """The first epoch may go on from a checkpoint's `position`. Only a run that `saves` keeps track of its own."""

    def __init__(
        self, session: Session, state: State, args: FitArguments, interrupts: Interrupts, position: Any, *, saves: bool
    ) -> None:
        self._session, self._world, self._state, self._interrupts = session, session.world, state, interrupts
        self._accumulate, self._saves = args.accumulate, saves
        self._loader: Any = sharded_loader(args.loader, session.world, args.shard_data)
        self._checks_copies = args.shard_data is None and is_opaque(args.loader)
        seed_apart(self._loader, session.world)
        #: What has the workers, if there are any.
        self._source: Any = self._loader if isinstance(self._loader, DataLoader) else args.loader
        self._position = LoaderPosition(session, self._loader, self._source, args.accumulate)
        # accelerate's loaders have both methods even where they cannot serve them.
        methods = hasattr(self._loader, "state_dict") and hasattr(self._loader, "load_state_dict")
        self._is_stateful = methods and getattr(self._loader, "use_stateful_dataloader", True)
        batch_size = args.loader.batch_size if isinstance(args.loader, DataLoader) else None
        #: The samples in one batch of every rank, if that is known.
        self._rows = batch_size and batch_size * session.world.size
        #: The batches of the first epoch that are done. With another batch size, as many samples make another number.
        self._resumed_at = (position and position["batches"]) or 0
        if position and position["rows"] and self._rows:
            self._resumed_at = self._resumed_at * position["rows"] // self._rows
        done = state if position else State()
        self._max_epochs = args.epochs and args.epochs - done.epoch
        self._max_steps = args.steps and args.steps - done.step
        self._epochs_begun = self.steps_begun = 0
        self._longest = self._longest_length()
        self.total_steps, self.total_epochs = self._totals(self._resumed_at)
        self._batches: Any = None
        self._prefetched: list[Any] | BaseException | None = None
        #: The batches of this epoch that have been handed out, or None between epochs.
        self._taken: int | None = None
        self._generators: dict[str, Any] = {}
        #: The states with which this epoch was opened, and the batches that had been taken then.
        self._opening: dict[str, Any] = {}
        self._opened_at = 0
        #: Until the step for the last batches has been made: the batches taken before, and the generators' states.
        self._uncommitted: tuple[int | None, dict[str, Any]] | None = None
        #: The position while an epoch waits for its first batch.
        self._unopened: dict[str, Any] | None = None
        self._exhausted = self._was_put_back = False

    def has_steps(self) -> bool:
        return self._max_steps is None or self.steps_begun < self._max_steps

    def has_epochs(self) -> bool:
        return self._max_epochs is None or self._epochs_begun < self._max_epochs

    def finished_epoch(self) -> bool:
        return self._exhausted or self._taken == self._length()

    def _length(self) -> int | None:
        return length_of(self._loader) if self._world.size == 1 else self._longest

    def _longest_length(self) -> int | None:
        lengths = self._world.gather("the loader's length", length_of(self._loader))
        return None if None in lengths else max(lengths)

    def _totals(self, done: int) -> tuple[int | None, int | None]:
        """The steps and the epochs that the run will have, if that is known, with `done` batches behind it."""
        length, steps, epochs = self._length(), self._max_steps, self._max_epochs
        if not length:
            return None if steps is None else max(0, steps), epochs
        each, first = math.ceil(length / self._accumulate), math.ceil(max(0, length - done) / self._accumulate)
        limits = (steps, None if epochs is None else first + (epochs - 1) * each)
        total = max(0, min(limit for limit in limits if limit is not None))
        return total, 1 + math.ceil((total - first) / each)

    def set_epoch(self) -> None:
        """Without this, a `DistributedSampler` would shuffle every epoch alike."""
        if self._world.size > 1 and hasattr(sampler := distributed_sampler(self._loader), "set_epoch"):
            sampler.set_epoch(self._state.epoch)

    def open_epoch(self) -> None:
        self._generators = self._position.generators() if self._saves else {}
        if self._saves and self._epochs_begun:  # Before the first, there is nothing to save.
            self._unopened = copy.deepcopy(self.position()) | {"unopened": True}
        self._uncommitted = self._taken, rng.states(self._generators)
        self._longest = self._longest_length()
        opening = self._uncommitted[1] | self._position.counters()
        self._opening = {"generators": opening, "warm": _torch.has_waiting_workers(self._source)}
        with self._interrupts.allowed():  # One iterator an epoch, as in a plain loop, since making one may draw a seed.
            self._enter(self._position.open(opening) if self._saves and not self._is_stateful else iter(self._loader))
        self._prefetched, self._unopened = self._fetch(), None
        if self._world.size > 1 and (longest := self._longest_length()) != self._longest:
            self._longest = longest  # A stream has turned out to be each rank's own.
            if self._epochs_begun == 1:
                self.total_steps, self.total_epochs = self._totals(0)
        if not any(self._world.gather("an epoch's first batch", len(self._prefetched))):
            raise ValueError(
                "The loader is empty. Check the data set, and drop_last= with a batch size above its length."
                if self._epochs_begun == 1
                else f"The loader is empty in epoch {self._epochs_begun}: a generator is exhausted after one pass. "
                "Pass a list, a DataLoader or another iterable that starts anew. The updates so far are kept."
            )
        if self._epochs_begun == 1 and self._checks_copies:
            refuse_copies(self._prefetched[:1], self._world)
        self.commit()

    def _enter(self, batches: Iterator[Any], taken: int = 0) -> None:
        self._batches = batches
        if self._saves:
            self._opening["loader"] = copy.deepcopy(self._loader_state())
        self._epochs_begun += 1
        self._taken, self._opened_at, self._exhausted, self._prefetched = taken, taken, False, None

    def close_epoch(self) -> None:
        if self._saves and not self._exhausted and self._prefetched is None:
            self._fetch(interruptible=False)  # A sampler may draw at its end, as it would in a longer run.
        self._taken, self._batches = None, None

    def fetch(self) -> list[Any]:
        """The next update's batches. `advance` or `put_back` must follow."""
        if self._saves:
            self._uncommitted = self._taken, rng.states(self._generators)
        group, self._prefetched = self._fetch() if self._prefetched is None else self._prefetched, None
        if isinstance(group, BaseException):
            raise group
        return group

    def advance(self, most: int) -> bool:
        """With the most batches that any rank has fetched. False at the end of the epoch."""
        if not most:
            self._exhausted, self._uncommitted = True, None
            return False
        self._taken = (self._taken or 0) + most
        self.steps_begun += 1
        return True

    def peek(self, *, from_list: bool, without_workers: bool) -> list[Any]:
        """The next update's batches, if they can be had early. The keywords say where no hook could change them."""
        loader, taken = self._loader, self._taken or 0
        if isinstance(loader, list | tuple):
            return list(loader[taken : taken + self._accumulate]) if from_list else []
        early = isinstance(loader, DataLoader) and (loader.num_workers > 0 or without_workers)
        if early and self._prefetched is None and self.has_steps() and not (self._saves and self._is_stateful):
            self._state.step += 1  # The loader may follow a curriculum by the step.
            try:
                self._prefetched = self._fetch()
            except (Exception, Interrupted) as error:  # It belongs to the next step.
                self._prefetched = error
            finally:
                self._state.step -= 1
        return self._prefetched if isinstance(self._prefetched, list) else []

    def _fetch(self, *, interruptible: bool = True) -> list[Any]:
        self._position.note_asked(self._accumulate)
        with self._session.loading(), self._interrupts.allowed() if interruptible else nullcontext():
            return list(itertools.islice(self._batches, self._accumulate))

    def commit(self) -> None:
        self._uncommitted = None

    def put_back(self) -> None:
        """Takes back the batches of a step that was not made, as far as a last checkpoint can tell."""
        if self._uncommitted:
            (self._taken, states), self._was_put_back = self._uncommitted, True
            rng.restore(self._generators, states)

    def stop_workers(self) -> None:
        """An iterator that was interrupted cannot go on."""
        _torch.stop_workers(self._source, self._batches)

    def close(self) -> None:
        """Lets go of the workers. Left to the cycle collector, each would take five seconds to end."""
        del self._loader, self._source, self._batches, self._prefetched, self._position

    def position(self) -> dict[str, Any]:
        """The "data" section of a checkpoint."""
        if self._unopened is not None:
            return self._unopened
        position: dict[str, Any] = {"batches": self._taken, "length": self._length(), "rows": self._rows}
        if not self._is_stateful:
            position["bookmark"] = self._position.record(self._taken)
        if self._taken is None:
            generators = rng.states(generators_of(self._loader)) | self._position.counters()
            warm = _torch.has_waiting_workers(self._source)
            return position | {"generators": generators, "warm": warm, "loader": self._loader_state()}
        if self._taken == 0 or self._was_put_back:  # The loader's own state is past a batch that has not been used.
            return position | self._opening | {"behind": self._taken - self._opened_at}
        return position | self._opening | {"loader": self._loader_state()}

    def _loader_state(self) -> Any:
        return self._loader.state_dict() if self._is_stateful else None

    def go_to(self, position: Mapping[str, Any], *, in_epoch: bool) -> None:
        """Opens the epoch with the same draws, and gets past the batches that have been trained on."""
        loader, done, same_rows = self._loader, self._resumed_at, position["rows"] == self._rows
        if position["rows"] and self._rows and not same_rows:
            exact = done * self._rows == (position["batches"] or 0) * position["rows"]
        else:
            exact = position["length"] == self._length()
        if in_epoch and not exact:
            warn(
                f"The loader has {self._length()} batches, and had {position['length']} in the checkpoint's run. The "
                f"epoch goes on after batch {done}, so it may repeat or miss some samples."
            )
        self._generators, self._longest = self._position.generators(), self._longest_length()
        self._opening = {"generators": position["generators"], "warm": position["warm"]}
        with self._interrupts.allowed():
            if self._is_stateful and position["loader"] is not None and same_rows:
                loader.load_state_dict(position["loader"])
                if not in_epoch and isinstance(loader, DataLoader):
                    self._loader_state()  # torchdata takes up the state only now, and draws for it.
                rng.restore(self._generators, position["generators"])
                batches, passed = iter(loader if in_epoch else ()), done - position.get("behind", 0)
            else:
                batches, passed = self._position.reopen(position, done if in_epoch else None, alike=exact and same_rows)
            if not in_epoch:
                return
            self._enter(batches, passed)
            self._position.note_asked(done - passed)
            passed += sum(1 for _ in itertools.islice(batches, done - passed))
        if passed < done and self._length() is None and self._world.size == 1:
            raise ValueError(
                f"The checkpoint is at batch {position['batches']} of its epoch, but the loader ends after "
                f"{passed}. Pass the loader of that run, from its start."
            )
        self._taken, self._prefetched = done, None if done else self._fetch()
