"""Carries the random states of a `DataLoader`'s worker processes into a checkpoint, and back into new workers.

Each worker sends its states along with each batch. Unpickling takes them off again, so the batches are the loader's
own, also for whoever reads from persistent workers after the run.
"""

import itertools
import pickle
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lean_trainer import _dice, _torch
from lean_trainer._loader_state import Attributes, generators_of

#: For each worker its generators' states, or None for one that has read nothing yet.
States = list[dict[str, Any] | None]


def is_indexed(loader: Any) -> bool:
    """Whether its batches are those of its sampler's indices, and its workers take turns at them."""
    usual = isinstance(loader, DataLoader) and _torch.iterates_as_usual(loader)
    return usual and not isinstance(loader.dataset, IterableDataset) and loader.in_order


class Workers:
    """What one set of workers has reported. `kept` must cover the batches that are fetched but not yet trained on."""

    def __init__(self, loader: DataLoader[Any], kept: int, states: States | None = None) -> None:
        self._key = uuid.uuid4().hex
        self._first = states or [None] * loader.num_workers
        #: Each worker's last reports, with the rounds of the epoch that they come after. None says that it has a
        #: state that is not a generator's.
        self._reports: list[deque[tuple[int, bytes | None]]] = [
            deque([(0, pickle.dumps(own))], maxlen=(loader.prefetch_factor or 0) + kept + 2) for own in self._first
        ]
        #: The rounds that the next pass over the sampler leaves out, or None for all. A round is a batch a worker.
        self.skips: int | None = 0
        _listening[self._key] = self

    @contextmanager
    def starting(self, loader: DataLoader[Any]) -> Iterator[None]:
        """The workers that the loader starts inside are these."""
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        reporter = _Reporter(self._key, loader.collate_fn, loader.worker_init_fn, self._first)
        parts = {name: _Indices(getattr(loader, name), self), "collate_fn": reporter, "worker_init_fn": reporter.start}
        own = {key: getattr(loader, key) for key in parts}
        vars(loader).update(parts)
        try:
            yield
        finally:
            vars(loader).update(own)

    def after(self, rounds: int | None) -> States | None:
        """Their states after so many rounds of this epoch, or after all that they have read, if that is known."""
        found = [own[-1][1] if rounds is None else dict(own.copy()).get(rounds) for own in self._reports]
        return None if None in found else [pickle.loads(report) for report in found if report]

    def note(self, worker: int, report: bytes | None) -> None:
        own = self._reports[worker]
        own.append((own[-1][0] + 1, report))

    def begin_epoch(self, indices: Iterator[Any]) -> Iterator[Any]:
        """A loader asks for the first index only when all that is left of the last epoch has arrived."""
        skips, self.skips = self.skips, 0
        if skips is None:
            return
        for own in self._reports:
            last = own[-1][1]
            own.clear()
            own.append((skips, last))
        yield from itertools.islice(indices, skips * len(self._reports), None)


_listening: weakref.WeakValueDictionary[str, Workers] = weakref.WeakValueDictionary()


class _Indices:
    def __init__(self, sampler: Any, workers: Workers) -> None:
        self._sampler, self._workers = sampler, workers

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        nothing: Iterable[Any] = ()
        return self._workers.begin_epoch(iter(nothing if self._workers.skips is None else self._sampler))


class _Reporter:
    """Runs in a worker, around the loader's own `worker_init_fn` and `collate_fn`."""

    def __init__(
        self, key: str, collate: Callable[[Any], Any], initialise: Callable[[int], None] | None, states: States
    ) -> None:
        self._key, self._collate, self._initialise, self._states = key, collate, initialise, states

    def start(self, worker: int) -> None:
        if self._initialise is not None:
            self._initialise(worker)
        info = get_worker_info()
        assert info is not None
        self._worker = worker
        found = _dice.of_process() | generators_of((info.dataset, self._collate))
        # A forked process cannot touch CUDA.
        self._generators = {name: g for name, g in found.items() if str(getattr(g, "device", "cpu")) == "cpu"}
        _dice.restore(self._generators, self._states[worker] or {})
        self._attributes: Attributes | None = Attributes(info.dataset, self._collate)

    def __call__(self, samples: Any) -> "_Parcel":
        batch = self._collate(samples)
        if self._attributes and self._attributes.changed():
            self._attributes = None
        report = pickle.dumps(_dice.states(self._generators)) if self._attributes else None
        return _Parcel(self._key, self._worker, report, batch)


class _Parcel:
    def __init__(self, *content: Any) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._content


def _unpack(key: str, worker: int, report: bytes | None, batch: Any) -> Any:
    if (workers := _listening.get(key)) is not None:
        workers.note(worker, report)
    return batch
