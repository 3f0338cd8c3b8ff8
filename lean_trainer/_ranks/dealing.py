"""Gives each rank its share of a `DataLoader`, so that each sample counts once an epoch.

accelerate's prepared loader does not serve: it repeats samples to even out the last batch, deals a
`DistributedSampler` out again, and overlaps the shares if the ranks' seeds differ.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lean_trainer._ranks.world import World


class _Share:
    """Every so-manyth batch of indices. Rank 0 draws the order, as a single process would."""

    def __init__(self, sampler: Any, world: World) -> None:
        self.sampler, self._world = sampler, world

    def __len__(self) -> int:
        return len(range(self._world.rank, len(self.sampler), self._world.size))

    def __iter__(self) -> Iterator[Any]:
        world = self._world
        order = world.gather("the order of an epoch", list(self.sampler) if world.leads else None)[0]
        yield from order[world.rank :: world.size]


class _Stream:
    """A stream has no indices, so each rank reads all of it and keeps every so-manyth batch."""

    def __init__(self, loader: DataLoader[Any], world: World) -> None:
        self.loader, self._world = loader, world

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.loader, self._world.rank, None, self._world.size)


def own_sampler(loader: Any) -> DistributedSampler[Any] | None:
    found = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    return next((sampler for sampler in found if isinstance(sampler, DistributedSampler)), None)


def dealt(loader: Iterable[Any], world: World) -> Iterable[Any]:
    """Any other iterable is taken to be this rank's own."""
    prepared = type(loader).__module__.startswith("accelerate.")
    if world.size == 1 or not isinstance(loader, DataLoader) or own_sampler(loader) is not None or prepared:
        return loader
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    if isinstance(loader.dataset, IterableDataset) or not hasattr(getattr(loader, name), "__len__"):
        return _Stream(loader, world)
    share = copy.copy(loader)
    vars(share).update({name: _Share(getattr(loader, name), world), "_iterator": None})
    return share
