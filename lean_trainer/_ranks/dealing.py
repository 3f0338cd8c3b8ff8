"""Gives each rank its share of a `DataLoader`, so that each sample counts once an epoch.

accelerate's prepared loader does not serve: it repeats samples to even out the last batch, deals a
`DistributedSampler` out again, and overlaps the shares if the ranks' seeds differ.
"""

import itertools
import numbers
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lean_trainer import _batches, _torch
from lean_trainer._world.world import World

#: The order of more samples than this is too long to list.
_MOST_LISTED = 50_000_000
_SAMPLED_BYTES, _SAMPLED_ITEMS, _DEEPEST = 1 << 20, 16, 4
_REMEDY = (
    "Each rank trains on all that it has. If the data are meant to be the same, give every rank the same seed. If "
    "they are already divided, give the data set or the sampler the attributes `rank` and `num_replicas`."
)


def _places(world: World, batches: int, *, drop_last: bool) -> range:
    """Those of this rank's batches among all."""
    return range(world.rank, batches - batches % world.size * drop_last, world.size)


class _Share:
    """Every so-manyth batch of indices. Rank 0 draws the order, as a single process would."""

    def __init__(self, sampler: Any, world: World, *, drop_last: bool) -> None:
        self.sampler, self._world, self._drop_last = sampler, world, drop_last

    def __len__(self) -> int:
        return len(_places(self._world, len(self.sampler), drop_last=self._drop_last))

    def __iter__(self) -> Iterator[Any]:
        world = self._world
        order = world.gather("the order of an epoch", list(self.sampler) if world.leads else None)[0]
        yield from (order[place] for place in _places(world, len(order), drop_last=self._drop_last))


class _Stream:
    """A stream has no indices, so each rank reads all of it and keeps every so-manyth batch, if all read the same."""

    def __init__(self, loader: DataLoader[Any], world: World) -> None:
        self.loader, self._world = loader, world
        self._same = True

    def __len__(self) -> int:
        length = len(self.loader)
        return len(_places(self._world, length, drop_last=self.loader.drop_last)) if self._same else length

    def __iter__(self) -> Iterator[Any]:
        return self._own(iter(self.loader))

    def _own(self, batches: Iterator[Any]) -> Iterator[Any]:
        world, first = self._world, list(itertools.islice(batches, 1))
        self._same = len(set(world.gather("a stream's first batch", _digest(first)))) == 1
        batches, first = itertools.chain(first, batches), []
        if not self._same:
            warnings.warn(f"The ranks' streams begin with different batches. {_REMEDY}", stacklevel=2)
            yield from batches
        while turn := list(itertools.islice(batches, world.size)):
            if len(turn) == world.size or not self.loader.drop_last:
                yield from turn[world.rank : world.rank + 1]


def _digest(value: Any, depth: int = 0) -> int:
    """Of the beginning of each part. Other objects count for nothing, since their form may differ between ranks."""
    if isinstance(value, np.ndarray):
        head = value[: _sampled(len(value), value.nbytes)] if value.ndim else value
        return _digest(head.tolist(), depth + 1) if value.dtype.hasobject else zlib.crc32(head.tobytes())
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return 0
        rows = value[: _sampled(len(value), value.nbytes)] if value.ndim else value
        flat = rows.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(flat.view(torch.uint8).numpy().tobytes())
    if isinstance(value, str | bytes | numbers.Number):
        return zlib.crc32(ascii(value).encode())
    if depth > _DEEPEST:
        return 0
    if isinstance(value, list | tuple):
        parts = list(value[:_SAMPLED_ITEMS])
    elif (children := _batches.children_of(value)) is not None:
        parts = [children[key] for key in sorted(children, key=str)]
    else:
        parts = [part for part in getattr(value, "__dict__", {}).values() if isinstance(part, Tensor | np.ndarray)]
    return zlib.crc32(str([_digest(part, depth + 1) for part in parts]).encode())


def _sampled(rows: int, size: int) -> int:
    return max(1, _SAMPLED_BYTES * rows // (size or 1))


def _contents(data: Any) -> Any:
    """The samples of a data set whose kind is known."""
    if isinstance(data, TensorDataset):
        return data.tensors
    if hasattr(data, "with_format") and hasattr(data, "shard"):  # Hugging Face's is a table that is safe to read.
        return data.with_format(None)[:1]
    return data if isinstance(data, list | tuple | dict | Tensor | np.ndarray) else None


def _tables(data: Any) -> list[Any]:
    """The attributes that may hold the samples of any other."""
    arrays = (part for part in getattr(data, "__dict__", {}).values() if isinstance(part, Tensor | np.ndarray))
    return [part for part in arrays if part.ndim and len(part) >= (length_of(data) or 0)]


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # A DataLoader over a stream has a __len__ that raises.
        return len(sized)
    return None


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]


def _knows_its_rank(part: Any) -> bool:
    return hasattr(part, "rank") and (hasattr(part, "num_replicas") or hasattr(part, "world_size"))


def own_sampler(loader: Any) -> Any:
    """One that deals the data out itself, as a `DistributedSampler` does."""
    return next(filter(_knows_its_rank, _samplers(loader)), None)


def _indices(loader: DataLoader[Any]) -> Sequence[int] | None:
    if isinstance(loader.sampler, list | range | Tensor):
        return loader.sampler  # type: ignore[return-value]
    return next(
        (part.indices for part in (loader.sampler, loader.dataset) if isinstance(part, Subset | SubsetRandomSampler)),
        None,
    )


def _is_divided(loader: DataLoader[Any], order: Any, world: World) -> bool:
    """Asks for no sample, since that may open files that the loader's workers would then share."""
    data, indices = loader.dataset, _indices(loader)
    chosen = None if indices is None else torch.as_tensor(indices, device="cpu").unique()
    samples = length_of(order if loader.batch_size is None else loader.sampler)
    mark = length_of(data), samples, _digest(_contents(data)), _digest(chosen)
    marks, tables = zip(*world.gather("the data", (mark, _digest(_tables(data)))), strict=True)
    if len(set(marks)) == 1:
        differ = len(set(tables)) > 1
        if differ:  # That may also be a cache, or noise.
            warnings.warn(f"The ranks' data sets hold different tensors or arrays. {_REMEDY}", stacklevel=2)
        return differ
    picks = [each for each in world.gather("the chosen samples", chosen) if each is not None]
    if picks and len(torch.cat(picks).unique()) < sum(map(len, picks)):
        warnings.warn(f"The ranks have chosen different samples, and some of the same. {_REMEDY}", stacklevel=2)
    return True


def dealt(loader: Iterable[Any], world: World) -> Iterable[Any]:
    """Any other iterable is taken to be this rank's own, and so are data that differ between the ranks."""
    if world.size == 1 or not isinstance(loader, DataLoader) or type(loader).__module__.startswith("accelerate."):
        return loader
    if own_sampler(loader) is not None or _knows_its_rank(loader.dataset):
        return loader
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    order = getattr(loader, name)
    batches = None if isinstance(loader.dataset, IterableDataset) else length_of(order)
    if batches is None or batches * (loader.batch_size or 1) > _MOST_LISTED:
        return _Stream(loader, world)
    if _is_divided(loader, order, world):
        return loader
    return _torch.with_sampler(loader, name, _Share(order, world, drop_last=loader.drop_last))
