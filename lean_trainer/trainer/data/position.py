"""Opens a loader's epochs so that a later run can get back into one, reading as little as gives the same batches.

Where a loader reads by index, and reading changes nothing but generators, the way back skips the indices and
restores those generators. Any other is read again: from the start of the epoch, or with persistent workers from the
last epoch at whose start their states were known.
"""

import itertools
import pickle
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lean_trainer._core import _torch, rng
from lean_trainer._core.errors import warn
from lean_trainer.engine import Session
from lean_trainer.trainer.data.loader_state import AttributeWatcher, generators_of

#: For each worker its generators' states, or None for one that has read nothing yet.
States = list[dict[str, Any] | None]


class _Workers:
    """What one set of workers has reported. It stands in for their sampler, so that it can leave out indices.

    A round is one batch from each worker. `kept` must cover the batches that are fetched but not yet trained on.
    """

    def __init__(self, loader: DataLoader[Any], kept: int, states: States | None) -> None:
        key, first = uuid.uuid4().hex, states or [None] * loader.num_workers
        _workers_by_key[key] = self
        #: Each worker's last states, after so many rounds of the epoch. None if it keeps more state than generators.
        self.reports: list[deque[tuple[int, bytes | None]]] = [
            deque([(0, pickle.dumps(own))], maxlen=(loader.prefetch_factor or 0) + kept + 2) for own in first
        ]
        #: The rounds that the next pass over the sampler leaves out, or None for all.
        self._skips: int | None = 0
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._name)
        self._reporter = _Reporter(key, loader.collate_fn, loader.worker_init_fn, first)

    def open(self, loader: DataLoader[Any], skips: int | None) -> Iterator[Any]:
        """Workers that the loader starts now will report here."""
        self._skips = skips
        parts = {self._name: self, "collate_fn": self._reporter, "worker_init_fn": self._reporter.start}
        own = {key: getattr(loader, key) for key in parts}
        vars(loader).update(parts)
        try:
            return iter(loader)
        finally:
            vars(loader).update(own)

    def after(self, rounds: int | None) -> States | None:
        """Their states after so many rounds of this epoch, or after all that they have read, if that is known."""
        found = [own[-1][1] if rounds is None else dict(own.copy()).get(rounds) for own in self.reports]
        return None if None in found else [pickle.loads(report) for report in found if report]

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._begin_epoch(iter(() if self._skips is None else self._sampler))

    def _begin_epoch(self, indices: Iterator[Any]) -> Iterator[Any]:
        """A loader asks for the first index only when all that is left of the last epoch has arrived."""
        skips, self._skips = self._skips, 0
        if skips is not None:
            self.reports = [deque([(skips, own[-1][1])], own.maxlen) for own in self.reports]
            yield from itertools.islice(indices, skips * len(self.reports), None)


_workers_by_key: weakref.WeakValueDictionary[str, _Workers] = weakref.WeakValueDictionary()


@dataclass
class _Reporter:
    """Runs in a worker, around the loader's own `worker_init_fn` and `collate_fn`. Sends its states with each batch."""

    key: str
    collate: Callable[[Any], Any]
    initialise: Callable[[int], None] | None
    states: States

    def start(self, worker: int) -> None:
        if self.initialise is not None:
            self.initialise(worker)
        info = get_worker_info()
        assert info is not None
        found = rng.of_process() | generators_of((info.dataset, self.collate))
        # A forked process cannot touch CUDA.
        self._generators = {name: g for name, g in found.items() if str(getattr(g, "device", "cpu")) == "cpu"}
        rng.restore(self._generators, self.states[worker] or {})
        self._worker, self._watcher, self._has_changed = worker, AttributeWatcher(info.dataset, self.collate), False

    def __call__(self, samples: Any) -> "_ReportedBatch":
        batch = self.collate(samples)
        self._has_changed = self._has_changed or self._watcher.changed()
        report = None if self._has_changed else pickle.dumps(rng.states(self._generators))
        return _ReportedBatch((self.key, self._worker, report, batch))


class _ReportedBatch(tuple[str, int, bytes | None, Any]):
    """Unpickles as the bare batch, also for whoever reads from persistent workers after the run."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_report, tuple(self)


def _take_report(key: str, worker: int, report: bytes | None, batch: Any) -> Any:
    if (workers := _workers_by_key.get(key)) is not None:
        own = workers.reports[worker]
        own.append((own[-1][0] + 1, report))
    return batch


@dataclass
class _History:
    """What a loader's workers have been through."""

    workers: _Workers | None = None
    #: The states from which their seed was drawn, unless they were started before the run.
    seeding: dict[str, Any] | None = None
    #: Their last known states at the start of an epoch, and how each epoch from there was opened and how far read.
    states: States | None = None
    epochs: list[dict[str, Any]] = field(default_factory=list)


#: By the iterator that owns the workers, since persistent ones outlive a `fit`.
_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


class LoaderPosition:
    """`loader` gives this rank's batches, which it takes from `source`."""

    def __init__(self, session: Session, loader: Iterable[Any], source: Any, accumulate: int) -> None:
        self._session, self._loader, self._source, self._accumulate = session, loader, source, accumulate
        usual = source is loader and isinstance(source, DataLoader) and _torch.iterates_as_usual(source)
        #: Whether its batches are those of its sampler's indices, and its workers take turns at them.
        self._indexed = usual and not isinstance(source.dataset, IterableDataset) and source.in_order
        self._num_workers = source.num_workers if isinstance(source, DataLoader) else 0
        self._persistent = bool(self._num_workers) and source.persistent_workers
        waiting = _torch.waiting_workers(source)
        self._history = _History() if waiting is None else _histories.setdefault(waiting, _History())
        self._watcher: AttributeWatcher | None = None
        self._samplers = _samplers_of(source) if isinstance(source, DataLoader) else []
        self._initial = [_numbers_of(sampler) for sampler in self._samplers]

    def generators(self) -> dict[str, Any]:
        return self._session.generators() | generators_of(self._loader)

    def counters(self) -> dict[str, Any]:
        """The samplers' numbers that have changed in this run, such as a count of epochs. Kept with the generators."""
        pairs = zip(map(_numbers_of, self._samplers), self._initial, strict=True)
        return {"samplers": [{key: n for key, n in now.items() if n != initial.get(key)} for now, initial in pairs]}

    def _restore(self, states: Mapping[str, Any]) -> None:
        rng.restore(self.generators(), states)
        for sampler, numbers in zip(self._samplers, states.get("samplers", ()), strict=False):
            vars(sampler).update(numbers)

    def open(self, opening: dict[str, Any], *, states: States | None = None, skips: int | None = 0) -> Iterator[Any]:
        """`opening` has the generators' present states. New workers start from `states`, after `skips` rounds."""
        source = self._source
        if not self._num_workers:
            self._watcher = AttributeWatcher(source.dataset, source.collate_fn) if self._indexed else None
            return iter(self._loader)
        new = _torch.waiting_workers(source) is None
        if new:
            workers = _Workers(source, 2 * self._accumulate, states) if self._indexed else None
            self._history = _History(workers, opening)
        history = self._history
        batches = history.workers.open(source, skips) if history.workers else iter(self._loader)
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
        if not self._num_workers:
            skippable = self._watcher and not self._watcher.changed()
            return {"workers": 0, "now": rng.states(generators_of(self._loader))} if skippable else None
        now = history.workers and history.workers.after(None if taken is None else taken // self._num_workers)
        past = {"seeding": history.seeding, "states": history.states, "epochs": list(map(dict, history.epochs))}
        return {"workers": self._num_workers, "now": now, **past}

    def reopen(self, position: Mapping[str, Any], taken: int | None, *, alike: bool) -> tuple[Iterator[Any], int]:
        """The epoch's batches, and how many of the `taken` are already left out. Between epochs there are none.

        Unless the batches are `alike` those of the checkpoint's run, what its workers had drawn is of no use.
        """
        record, opening = position.get("bookmark"), position["generators"]
        usable = record and record["workers"] == self._num_workers and (alike or not self._num_workers)
        record = record if self._on_every_rank(usable) else None
        states, skips = None, 0
        if self._num_workers and record and self._on_every_rank(self._indexed and record["now"]):
            states, skips = record["now"], (taken or 0) // self._num_workers
            self._start_workers(record["seeding"], states, warm=position["warm"])
        elif self._persistent and record and (epochs := record["epochs"]):
            states = record["states"]
            self._start_workers(record["seeding"], states, warm=epochs[0]["warm"])
            if position["batches"] is not None:
                *epochs, last = epochs
                skips = last["skips"] * self._indexed
            for epoch in epochs:  # Read again, to bring the workers to their states.
                self._restore(epoch["generators"])
                batches = self.open(epoch["generators"], states=states, skips=epoch["skips"])
                deque(itertools.islice(batches, epoch["asked"]), maxlen=0)
                self.note_asked(epoch["asked"])
        elif self._persistent and position["warm"]:
            iter(self._loader)  # Only the first epoch of such a loader draws a seed for its workers.
            warn("The checkpoint has no random states for these workers and batches, so their draws start anew.")
        elif self._indexed and not self._num_workers and self._lacks_generators(opening):
            next(iter(self._loader), None)  # A generator that is made on first use must be there to be restored.
        self._restore(opening)
        if taken is None:
            return iter(()), 0
        if record and not self._num_workers and self._indexed and taken:
            return self._skip_indices(opening, taken, record["now"])
        return self.open(opening, states=states, skips=skips), skips * self._num_workers

    def _lacks_generators(self, states: Mapping[str, Any]) -> bool:
        return any(name.startswith("loader") for name in states.keys() - generators_of(self._loader).keys())

    def _start_workers(self, seeding: Any, states: States | None, *, warm: bool) -> None:
        """A `warm` epoch found its workers waiting, and so drew no seed for them."""
        if seeding is not None:
            _torch.stop_workers(self._source)
        if warm and self._persistent and _torch.waiting_workers(self._source) is None:
            self._restore(seeding or {})
            self.open(seeding or {}, states=states, skips=None)

    def _skip_indices(self, opening: dict[str, Any], taken: int, now: dict[str, Any]) -> tuple[Iterator[Any], int]:
        """Without workers, a sampler that draws as it goes may take turns at a generator with the data set."""
        generators = self.generators()
        custom = [each for each in self._samplers if not type(each).__module__.startswith("torch.")]
        saved = [dict(vars(sampler)) for sampler in custom]
        batches = self.open(opening)
        indices = _torch.indices_of(batches)
        passed = len(list(itertools.islice(indices, 1)))
        before = pickle.dumps(rng.states(generators))
        passed += sum(1 for _ in itertools.islice(indices, taken - 1))
        if not custom or pickle.dumps(rng.states(generators)) == before:
            rng.restore(generators, now)
            return batches, passed
        for sampler, attributes in zip(custom, saved, strict=True):
            vars(sampler).update(attributes)
        rng.restore(generators, opening)
        return self.open(opening), 0

    def _on_every_rank(self, value: object) -> bool:
        """The ranks must open equally many epochs, since each takes its order from rank 0."""
        return all(self._session.world.gather("the way back into the data", bool(value)))


def _numbers_of(sampler: Any) -> dict[str, float]:
    return {key: value for key, value in vars(sampler).items() if type(value) in (int, float)}


def _samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Also those inside one that makes batches, or shards them over the ranks."""
    found: dict[int, Any] = {}
    for sampler in (loader.sampler, loader.batch_sampler):
        while hasattr(sampler, "__dict__") and id(sampler) not in found:
            found[id(sampler)] = sampler
            sampler = getattr(sampler, "sampler", None)
    return list(found.values())
