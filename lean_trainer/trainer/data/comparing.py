"""Tells whether the ranks have the same data or a share each, from samples that all read under one seed."""

import copy
import hashlib
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler, Subset

from lean_trainer._core import rng, trees
from lean_trainer._core.world import World
from lean_trainer.trainer.data.loader_state import generators_of

REMEDY = (
    "If each rank has its own share, pass shard_data=False. Otherwise give all ranks the same data in the same order, "
    "as by one seed for random_split, and pass shard_data=True."
)
#: So many samples are compared in order, of which so many are read twice.
_COMPARED, _REPEATED = 32, 4
#: Two draws of this many times the root of a data set's length have 16 samples in common, on average.
_DRAWS, _CHANCE_MATCHES, _ALL_READ = 4, 2, 256
_HASHED_BYTES, _DEEPEST = 1 << 20, 6


def undecided(why: str) -> ValueError:
    return ValueError(f"It is not clear whether the data are already divided among the ranks: {why}. {REMEDY}")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def digests(value: Any, path: trees.Path = ()) -> Iterator[tuple[trees.Path, bytes]]:
    """One for each tensor, array, image, text and list of numbers in a sample or a batch."""
    if isinstance(value, Tensor):
        if value.layout is torch.strided and not value.is_nested:
            flat = value.detach().reshape(-1)
            sampled = flat[:: 1 + flat.nbytes // _HASHED_BYTES].cpu().clone(memory_format=torch.contiguous_format)
            yield path, _digest(sampled.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, str | bytes | numbers.Number | os.PathLike):
        yield path, _digest(ascii(value).encode())
    elif hasattr(value, "__array_interface__"):
        flat_array = np.asarray(value).reshape(-1)
        array = flat_array[:: 1 + flat_array.nbytes // _HASHED_BYTES]
        yield from digests(array.tolist(), path) if array.dtype.hasobject else [(path, _digest(array.tobytes()))]
    elif isinstance(value, list | tuple) and value and isinstance(value[0], str | numbers.Number) and len(value) > 16:
        yield path, _digest(b"".join(own for item in value for _, own in digests(item, path)))
    elif len(path) < _DEEPEST and not callable(value):
        for key, child in (trees.children_of(value) or getattr(value, "__dict__", {})).items():
            yield from digests(child, (*path, key))


def row_digests(batches: Iterable[Any]) -> list[bytes]:
    found = []
    for batch in batches:
        parts = [tensor for _, tensor in trees.tensors(batch) if tensor.ndim]
        rows = zip(*(part[:_ALL_READ] for part in parts if len(part) == len(parts[0])), strict=True)
        found += [b"".join(own for _, own in digests(row)) for row in rows]
    return found


def most_shared(own: Sequence[Any], world: World) -> int:
    """The samples that two ranks have in common. One that a rank has twice is just a common one."""
    each = world.gather("some samples", {sample for sample, count in Counter(own).items() if count == 1})
    return max(len(each[rank - 1] & each[rank]) for rank in range(world.size))


class _Reader(Dataset[Any]):
    """A sample that tells nothing of itself is collated, since that may be what loads it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._data: Any = loader.dataset
        self._collate, self._in_batches = loader.collate_fn, loader.batch_sampler is not None

    @cached_property
    def _generators(self) -> list[Any]:
        own = () if isinstance(self._data, list | tuple) else generators_of(self._data).values()
        return [*rng.of_process().values(), *(each for each in own if str(getattr(each, "device", "cpu")) == "cpu")]

    def __getitem__(self, index: tuple[Any, int]) -> dict[trees.Path, bytes]:
        with rng.forked(self._generators, index[1]):
            at_once = self._in_batches and getattr(self._data, "__getitems__", None)
            samples = at_once([index[0]]) if at_once else [self._data[index[0]]]
            return dict(digests(samples)) or dict(digests(self._collate(samples if self._in_batches else samples[0])))


def _read(loader: Any, keys_and_seeds: list[tuple[Any, int]]) -> list[dict[trees.Path, bytes]]:
    """In a worker if the loader has any, since those must not inherit a file that the data set opens on first use."""
    if not isinstance(loader, DataLoader):
        return [dict(digests(loader[key])) for key, _ in keys_and_seeds]
    options = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    reader = DataLoader(
        _Reader(loader), None, sampler=keys_and_seeds, collate_fn=dict, generator=torch.Generator(), **options
    )
    return list(reader)


def _keys(loader: Any) -> Sequence[Any]:
    """Those of the samples that an epoch reads, in order. A list's samples are its batches."""
    if not isinstance(loader, DataLoader):
        return range(len(loader))
    order: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if (loader.batch_size or loader.batch_sampler is None) and type(loader.sampler) in (
        SequentialSampler,
        RandomSampler,
    ):
        return range(len(loader.sampler.data_source))  # type: ignore[attr-defined]
    with suppress(TypeError):  # A sampler may count its epochs.
        order = copy.deepcopy(order, {id(loader.dataset): loader.dataset})
    with rng.forked([*rng.of_process().values(), *generators_of(order).values()], 0):
        keys = list(order) if loader.batch_sampler is None else [key for batch in order for key in batch]
    with suppress(TypeError, ValueError):
        return sorted(set(map(int, keys)))
    return sorted(keys, key=ascii)


def _have_disjoint_indices(loader: Any, keys: Sequence[Any], world: World) -> bool:
    """Whether samplers or subsets divide one data set. That needs no sample."""
    data: Any = getattr(loader, "dataset", None)
    indices = None
    if not isinstance(keys, range) or isinstance(data, Subset):
        indices = np.asarray(keys if all(type(key) is int for key in keys) else [], dtype=np.int64)
        while isinstance(data, Subset):
            data, indices = data.dataset, np.asarray(data.indices, dtype=np.int64)[indices]
    each = world.gather("the indices", None if indices is None else np.unique(indices))
    if any(own is None for own in each):
        return False
    return 0 < len(np.unique(np.concatenate(each))) == sum(map(len, each))


def are_copies(loader: Any, world: World) -> bool:
    """For a list of batches, or a `DataLoader` that reads by index. False if each rank has samples of its own."""
    keys = _keys(loader)
    if _have_disjoint_indices(loader, keys, world):
        return False
    places = range(0, len(keys), max(1, len(keys) // _COMPARED))
    found = _read(loader, [(keys[at], at) for at in (*places, *places[:_REPEATED])])
    found, again = found[: len(places)], found[len(places) :]
    own = {
        path for a, b in zip(found, again, strict=False) for path in a.keys() | b.keys() if a.get(path) != b.get(path)
    }
    unsteady = set().union(*world.gather("what no seed repeats", own))

    def steady(samples: list[dict[trees.Path, bytes]]) -> list[frozenset[Any]]:
        return [frozenset(pair for pair in sample.items() if pair[0] not in unsteady) for sample in samples]

    marks = world.gather("the data", (len(keys), _digest(ascii(keys).encode()), tuple(steady(found))))
    kinds = max(len(set(samples)) for _, _, samples in marks)
    if any(samples and not any(samples) for _, _, samples in marks) and not unsteady:
        raise undecided("their samples hold no tensor, number or text")
    if len(set(marks)) == 1 and (kinds > 1 or not unsteady):
        return True
    if unsteady and 2 * kinds <= max(2, len(marks[0][2])):
        raise undecided("a sample is not the same when it is read twice under one seed")
    count = min(len(keys), max(_ALL_READ, math.ceil(_DRAWS * math.sqrt(len(keys)))))
    drawn = np.random.default_rng(world.rank).choice(len(keys), count, replace=False)
    shared = most_shared(steady(_read(loader, [(keys[at], 0) for at in drawn.tolist()])), world)
    if shared > _CHANCE_MATCHES * (max(length for length, _, _ in marks) > _ALL_READ):
        raise undecided("they differ between the ranks, and yet have samples in common")
    if not isinstance(loader, DataLoader):  # The same rows may have been put into other batches.
        rows = row_digests(loader[at] for at in drawn[:_ALL_READ].tolist())
        if_copies = max(world.gather("the rows", len(rows) * min(1, _ALL_READ / max(1, len(keys)))))
        if most_shared(rows, world) > _CHANCE_MATCHES + if_copies / 2:
            raise undecided("their batches differ, and yet have rows in common")
    return False
