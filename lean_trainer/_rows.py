"""Guesses where a batch's rows are, and cuts it there."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lean_trainer._batches import Path, children_of, rebuild, tensors


@dataclass(frozen=True)
class Rows:
    """A guess at which parts of a batch have one entry for each row. It is tested before it is trusted."""

    count: int
    paths: frozenset[Path]
    #: Whether some tensor has no rows, as a shared mask or a graph's edges do.
    has_shared: bool
    #: The tensors among `paths` whose rows are on their second axis.
    time_major: frozenset[Path] = frozenset()

    @classmethod
    def of(cls, batch: Any) -> "Rows | None":
        lengths = dict(_lengths(batch, (), lists=False))
        listed = dict(_lengths(batch, (), lists=True))
        # A list is an axis of rows, such as one of images, where its length agrees with the rest.
        if listed and len(set(listed.values())) == 1:
            lengths = listed
        if not lengths:
            return None
        counts = list(lengths.values())
        count = max(counts, key=lambda n: (counts.count(n), n > 1))
        paths = {path for path, n in (lengths | listed).items() if n == count}
        return cls(count, frozenset(paths), len(set(counts)) > 1)

    def alternatives(self, batch: Any) -> Iterator["Rows"]:
        """Second guesses: square tensors are masks that all rows share, or sequences have time first."""
        found = dict(tensors(batch))
        squares = {path for path in self.paths if path in found and found[path].shape == (self.count, self.count)}
        if squares and self.paths - squares:
            yield Rows(self.count, self.paths - squares, True)
        sequences = [t for t in found.values() if t.ndim == 3 or (t.ndim == 2 and not t.is_floating_point())]
        if sequences and (rows := sequences[0].shape[1]) > 1:
            second = frozenset(p for p, t in found.items() if t.shape[:2] == sequences[0].shape[:2])
            first = {path for path, tensor in found.items() if tensor.shape[:1] == (rows,)}
            yield Rows(rows, second | first, bool(found.keys() - second - first), second)

    def take(self, batch: Any, rows: slice | Sequence[int], path: Path = ()) -> Any:
        if path in self.time_major:
            return batch[:, rows if isinstance(rows, slice) else list(rows)]
        if path in self.paths:
            if isinstance(batch, list | tuple) and not isinstance(rows, slice):
                return type(batch)(batch[row] for row in rows)
            return batch[rows if isinstance(rows, slice) else list(rows)]
        children = children_of(batch)
        if children is None:
            return batch
        return rebuild(batch, {key: self.take(child, rows, (*path, key)) for key, child in children.items()})

    def recount(self, batch: Any) -> "Rows | None":
        """The same cut for another batch, or None where it does not apply."""
        lengths = dict(_lengths(batch, (), lists=False)) | dict(_lengths(batch, (), lists=True))
        lengths |= {path: tensor.shape[1] for path, tensor in tensors(batch) if path in self.time_major}
        counts = {lengths.get(path) for path in self.paths}
        count = counts.pop()
        return None if counts or count is None else dataclasses.replace(self, count=count)

    def split(self, batch: Any, pieces: int) -> list[Any]:
        size, longer = divmod(self.count, pieces)
        edges = [index * size + min(index, longer) for index in range(pieces + 1)]
        return [self.take(batch, slice(a, b)) for a, b in itertools.pairwise(edges) if b > a]


def _lengths(value: Any, path: Path, *, lists: bool) -> Iterator[tuple[Path, int]]:
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield path, len(value)
    elif lists and path and type(value) in (list, tuple):
        yield path, len(value)
    else:
        for key, child in (children_of(value) or {}).items():
            yield from _lengths(child, (*path, key), lists=lists)
