"""Opens a loader's epochs so that a later run can get back into one, reading as little as gives the same batches.

Where a loader reads by index, and reading changes nothing but generators, the way back passes over the indices and
restores those generators. Any other is read again: from the start of the epoch, or with persistent workers from the
last epoch at whose start their states were known.
"""

import itertools
import pickle
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from lean_trainer import _dice, _torch
from lean_trainer._job import Job
from lean_trainer._loader_state import Attributes, generators_of
from lean_trainer._workers import States, Workers, is_indexed


@dataclass
class _History:
    """What a loader's workers have been through."""

    workers: Workers | None = None
    #: The states from which their seed was drawn, unless they were started before the run.
    seeding: dict[str, Any] | None = None
    #: Their last known states at the start of an epoch, and how each epoch from there was opened and how far read.
    states: States | None = None
    epochs: list[dict[str, Any]] = field(default_factory=list)


#: By the iterator that owns the workers, since persistent ones outlive a `fit`.
_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


class Bookmark:
    """`loader` gives this rank's batches, which it takes from `source`."""

    def __init__(self, job: Job, loader: Iterable[Any], source: Any) -> None:
        self._job, self._loader, self._source = job, loader, source
        self._indexed = source is loader and is_indexed(source)
        self._count = source.num_workers if isinstance(source, DataLoader) else 0
        self._persistent = bool(self._count) and source.persistent_workers
        waiting = _torch.waiting_workers(source)
        self._history = _History() if waiting is None else _histories.setdefault(waiting, _History())
        self._attributes: Attributes | None = None
        self._samplers = _samplers_of(source) if isinstance(source, DataLoader) else []
        self._first = [dict(vars(sampler)) for sampler in self._samplers]

    def generators(self) -> dict[str, Any]:
        return _dice.of_training(self._job) | generators_of(self._loader)

    def counters(self) -> dict[str, Any]:
        """The samplers' numbers that have changed in this run, such as a count of epochs. Kept with the generators."""
        changed = [
            {
                key: value
                for key, value in vars(sampler).items()
                if type(value) in (int, float) and value != first.get(key)
            }
            for sampler, first in zip(self._samplers, self._first, strict=True)
        ]
        return {"samplers": changed}

    def _restore(self, states: Mapping[str, Any]) -> None:
        _dice.restore(self.generators(), states)
        for sampler, numbers in zip(self._samplers, states.get("samplers", ()), strict=False):
            vars(sampler).update(numbers)

    def open(self, opening: dict[str, Any], *, states: States | None = None, skips: int | None = 0) -> Iterator[Any]:
        """`opening` has the generators' present states. New workers start from `states`."""
        source = self._source
        if not self._count:
            self._attributes = Attributes(source.dataset, source.collate_fn) if self._indexed else None
            return iter(self._loader)
        new = _torch.waiting_workers(source) is None
        if new:
            workers = Workers(source, 2 * self._job.accumulate, states) if self._indexed else None
            self._history = _History(workers, opening)
        history = self._history
        if history.workers:
            history.workers.skips = skips
        with history.workers.starting(source) if new and history.workers else nullcontext():
            batches = iter(self._loader)
        if (waiting := _torch.waiting_workers(source)) is not None:
            _histories[waiting] = history
            known = history.workers.after(skips or 0) if history.workers else None
            if self._on_every_rank(known):
                history.states, history.epochs = known, []
            if skips is not None:
                history.epochs.append({"generators": opening, "warm": not new, "skips": skips, "asked": 0})
        return batches

    def note_asked(self, batches: int) -> None:
        if self._history.epochs:
            self._history.epochs[-1]["asked"] += batches

    def record(self, taken: int | None) -> dict[str, Any] | None:
        """For a checkpoint after so many batches of the open epoch, or between two epochs."""
        history = self._history
        if not self._count:
            skippable = self._attributes and not self._attributes.changed()
            return {"workers": 0, "now": _dice.states(generators_of(self._loader))} if skippable else None
        now = history.workers and history.workers.after(None if taken is None else taken // self._count)
        epochs = [dict(epoch) for epoch in history.epochs]
        return {
            "workers": self._count,
            "now": now,
            "seeding": history.seeding,
            "states": history.states,
            "epochs": epochs,
        }

    def reopen(self, position: Mapping[str, Any], taken: int | None, *, alike: bool) -> tuple[Iterator[Any], int]:
        """The epoch's batches, and how many of the `taken` are already left out. Between epochs there are none.

        Unless the batches are `alike` those of the checkpoint's run, what its workers had drawn is of no use.
        """
        record, opening = position.get("bookmark"), position["generators"]
        usable = record and record["workers"] == self._count and (alike or not self._count)
        record = record if self._on_every_rank(usable) else None
        states, skips = None, 0
        if self._count and record and self._on_every_rank(self._indexed and record["now"]):
            states, skips = record["now"], (taken or 0) // self._count
            self._start_workers(record["seeding"], states, warm=position["warm"])
        elif self._persistent and record and (epochs := record["epochs"]):
            states = record["states"]
            self._start_workers(record["seeding"], states, warm=epochs[0]["warm"])
            if position["batches"] is not None:
                *epochs, last = epochs
                skips = last["skips"] * self._indexed
            for epoch in epochs:
                self._read_again(epoch, states)
        elif self._persistent and position["warm"]:
            iter(self._loader)  # Only the first epoch of such a loader draws a seed for its workers.
            warnings.warn(
                "The checkpoint has no random states for these workers and batches, so their draws start anew.",
                stacklevel=6,
            )
        elif self._indexed and not self._count and _of_loader(opening) - generators_of(self._loader).keys():
            next(iter(self._loader), None)  # A generator that is made on first use must be there to be restored.
        self._restore(opening)
        if taken is None:
            return iter(()), 0
        if record and not self._count and self._indexed and taken:
            return self._pass_over(opening, taken, record["now"])
        return self.open(opening, states=states, skips=skips), skips * self._count

    def _start_workers(self, seeding: Any, states: States | None, *, warm: bool) -> None:
        """A `warm` epoch found its workers waiting, and so drew no seed for them."""
        if seeding is not None:
            _torch.stop_workers(self._source)
        if warm and self._persistent and _torch.waiting_workers(self._source) is None:
            self._restore(seeding or {})
            self.open(seeding or {}, states=states, skips=None)

    def _read_again(self, epoch: Mapping[str, Any], states: States | None) -> None:
        self._restore(epoch["generators"])
        batches = self.open(epoch["generators"], states=states, skips=epoch["skips"])
        deque(itertools.islice(batches, epoch["asked"]), maxlen=0)
        self.note_asked(epoch["asked"])

    def _pass_over(self, opening: dict[str, Any], taken: int, now: dict[str, Any]) -> tuple[Iterator[Any], int]:
        """Without workers, a sampler that draws as it goes may take turns at a generator with the data set."""
        generators = self.generators()
        own = [
            (vars(each), dict(vars(each))) for each in self._samplers if not type(each).__module__.startswith("torch.")
        ]
        batches = self.open(opening)
        indices = _torch.indices_of(batches)
        passed = len(list(itertools.islice(indices, 1)))
        before = pickle.dumps(_dice.states(generators))
        passed += sum(1 for _ in itertools.islice(indices, taken - 1))
        if not own or pickle.dumps(_dice.states(generators)) == before:
            _dice.restore(generators, now)
            return batches, passed
        for attributes, values in own:
            attributes.update(values)
        _dice.restore(generators, opening)
        return self.open(opening), 0

    def _on_every_rank(self, value: object) -> bool:
        """The ranks must open equally many epochs, since each takes its order from rank 0."""
        return all(self._job.world.gather("the way back into the data", bool(value)))


def _of_loader(states: Mapping[str, Any]) -> set[str]:
    return {name for name in states if name.startswith("loader")}


def _samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Also those inside one that makes batches, or deals them out to the ranks."""
    found: dict[int, Any] = {}
    for sampler in (loader.sampler, loader.batch_sampler):
        while hasattr(sampler, "__dict__") and id(sampler) not in found:
            found[id(sampler)] = sampler
            sampler = getattr(sampler, "sampler", None)
    return list(found.values())
