"""Gives each rank its share of a `DataLoader`, so that each sample counts once an epoch.

accelerate's prepared loader does not serve: it repeats samples to even out the last batch, shards a
`DistributedSampler` again, and overlaps the shares if the ranks' seeds differ.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lean_trainer._core import _torch, rng
from lean_trainer._core.errors import warn
from lean_trainer._core.world import World
from lean_trainer.trainer.data.comparing import REMEDY, are_copies, digests, most_shared, row_digests, undecided
from lean_trainer.trainer.data.loader_state import generators_of

#: The order of more samples than this is too long to list.
_MOST_LISTED = 50_000_000
#: So many batches are compared of streams that begin differently.
_READ_AHEAD = 16


def _own_positions(world: World, batches: int, *, drop_last: bool) -> range:
    """The positions of this rank's batches among all."""
    return range(world.rank, batches - batches % world.size * drop_last, world.size)


class _ShardedSampler:
    """Every nth batch of indices. Rank 0 draws the order, as a single process would."""

    def __init__(self, sampler: Any, world: World, *, drop_last: bool) -> None:
        self.sampler, self._world, self._drop_last = sampler, world, drop_last

    def __len__(self) -> int:
        return len(_own_positions(self._world, len(self.sampler), drop_last=self._drop_last))

    def __iter__(self) -> Iterator[Any]:
        world = self._world
        order = world.gather("the order of an epoch", list(self.sampler) if world.leads else None)[0]
        yield from (order[at] for at in _own_positions(world, len(order), drop_last=self._drop_last))


class _ShardedList:
    def __init__(self, batches: Sequence[Any], world: World) -> None:
        self.batches, self._world = batches, world

    def __len__(self) -> int:
        return len(_own_positions(self._world, len(self.batches), drop_last=False))

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.batches, self._world.rank, None, self._world.size)


class _ShardedStream:
    """A stream has no indices, so each rank reads all of it with rank 0's random draws, and keeps every nth batch.

    It can be read only once, so `are_copies` may be left for its first batches to show.
    """

    def __init__(self, loader: Any, world: World, *, are_copies: bool | None) -> None:
        self.loader, self._world, self._are_copies = loader, world, are_copies
        self._drop_last = getattr(loader, "drop_last", False)

    def __len__(self) -> int:
        length = len(self.loader)
        return (
            length if self._are_copies is False else len(_own_positions(self._world, length, drop_last=self._drop_last))
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader) if self._are_copies is False else self._own(self._read_alike())

    def _read_alike(self) -> Iterator[Any]:
        private, shared = generators_of(self.loader) if isinstance(self.loader, DataLoader) else {}, rng.of_process()
        states = self._world.gather("a stream's draws", rng.states(private | shared))[0]
        rng.restore(private, states)
        torch.rand((), device="cpu")  # A stream that is left unfinished must not begin in the same way again.

        @contextmanager
        def drawing() -> Iterator[None]:
            with rng.forked(shared.values()):
                rng.restore(shared, states)
                yield
                states.update(rng.states(shared))

        with drawing():
            batches = iter(self.loader)
        while self._are_copies is not False:
            with drawing():
                found = list(itertools.islice(batches, 1))
            if not found:
                return rng.restore(shared, states) if self._world.leads else None
            yield found.pop()
        yield from batches

    def _own(self, batches: Iterator[Any]) -> Iterator[Any]:
        world, first = self._world, list[Any]()
        if self._are_copies is None:
            self._are_copies = self._compare(batches, first)
        batches, first = itertools.chain(first, batches), []
        if not self._are_copies:
            yield from batches
        while turn := list(itertools.islice(batches, world.size)):
            if len(turn) == world.size or not self._drop_last:
                yield from turn[world.rank : world.rank + 1]

    def _compare(self, batches: Iterator[Any], read: list[Any]) -> bool:
        read += itertools.islice(batches, 1)
        if (equal := _are_equal(read, self._world)) or not isinstance(self.loader, DataLoader):
            return equal  # Any other iterable may follow the model, and so is not read ahead.
        read += itertools.islice(batches, _READ_AHEAD)
        if most_shared(row_digests(read), self._world):
            raise undecided("their streams differ, and yet have samples in common")
        if len(read) > _READ_AHEAD:
            warn(f"The ranks' streams begin with different samples, so each is taken to be a share. {REMEDY}")
        return False


class _Unpadded:
    """Leaves out the samples that a `DistributedSampler` repeats to give all ranks equally many."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.set_epoch = sampler, sampler.set_epoch
        self.rank, self.num_replicas = sampler.rank, sampler.num_replicas

    def __len__(self) -> int:
        return min(len(self.sampler), len(range(self.rank, len(self.sampler.dataset), self.num_replicas)))

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self.sampler, len(self))


def _unpadded(loader: Any) -> Any:
    sampler: Any = distributed_sampler(loader) if isinstance(loader, DataLoader) else None
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__ or sampler.total_size <= len(
        sampler.dataset
    ):
        return loader
    if loader.batch_sampler is None:
        return _torch.with_sampler(loader, "sampler", _Unpadded(sampler))
    (batches := copy.copy(loader.batch_sampler)).sampler = _Unpadded(sampler)
    return _torch.with_sampler(loader, "batch_sampler", batches)


def _are_equal(batches: Sequence[Any], world: World) -> bool:
    each = world.gather("the first batches", frozenset(digests(list(batches))))
    return len(set(each)) == 1 and bool(each[0])


def is_opaque(loader: Any) -> bool:
    """Such an iterable is each rank's own, since a wrapper would hide the position that it keeps."""
    return not isinstance(loader, DataLoader) and hasattr(loader, "load_state_dict")


def refuse_copies(first: Sequence[Any], world: World) -> None:
    if world.size > 1 and _are_equal(first, world):
        raise undecided("every rank's loader begins with the same batch")


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # A DataLoader over a stream has a __len__ that raises.
        return len(sized)
    return None


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]


def _knows_its_rank(part: Any) -> bool:
    return hasattr(part, "rank") and (hasattr(part, "num_replicas") or hasattr(part, "world_size"))


def distributed_sampler(loader: Any) -> Any:
    """One that shards the data itself, as a `DistributedSampler` does."""
    return next(filter(_knows_its_rank, _samplers(loader)), None)


def sharded_loader(loader: Any, world: World, shard: bool | None) -> Iterable[Any]:
    """`shard` is the user's answer to whether all ranks have the same data."""
    if world.size == 1:
        return loader
    says_so = distributed_sampler(loader) is not None or _knows_its_rank(getattr(loader, "dataset", None))
    if says_so or type(loader).__module__.startswith("accelerate."):
        if shard:
            raise ValueError("shard_data=True would divide data that the loader divides itself. Leave it out.")
        return _unpadded(loader)
    if shard is False or (shard is None and is_opaque(loader)):
        return loader
    if isinstance(loader, list | tuple):
        return _ShardedList(loader, world) if shard or are_copies(loader, world) else loader
    name = "sampler" if getattr(loader, "batch_sampler", None) is None else "batch_sampler"
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    batches = length_of(getattr(loader, name)) if is_indexed else None
    if batches is None or batches * (loader.batch_size or 1) > _MOST_LISTED:
        return _ShardedStream(loader, world, are_copies=shard)
    if not (shard or are_copies(loader, world)):
        return loader
    return _torch.with_sampler(loader, name, _ShardedSampler(getattr(loader, name), world, drop_last=loader.drop_last))


def sharded_lazily(loader: Iterable[Any], world: World, shard: bool | None) -> Iterator[Any]:
    """Looks at the loader only when the first batch is asked for, so that an error stops all ranks."""
    yield from sharded_loader(loader, world, shard)


def seed_apart(loader: Iterable[Any], world: World) -> None:
    """A data set that draws noise must not give the same to every rank. Only rank 0's draws decide the order."""
    if any(isinstance(part, _ShardedSampler) for part in _samplers(loader)) and not world.leads:
        rng.seed(rng.of_process().values(), rng.derived_seed(world.rank))
