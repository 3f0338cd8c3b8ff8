"""Splits batches into microbatches by rows, with the library's guess or the user's `split_batch`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lean_trainer._core import trees
from lean_trainer._core.trees import Path, Size, children_of, rebuild, tensors

SplitFunction = Callable[[Any, int], Sequence[Any]]


def _kind(batch: Any) -> frozenset[Any]:
    return Size.of(batch).kind | {(path, kind) for path, kind, _ in trees.form_of(batch)}


class BatchSplitter:
    def __init__(self, own: SplitFunction | None) -> None:
        self._own = own
        self._layouts: dict[frozenset[Any], RowLayout] = {}
        self._reconsidered: set[frozenset[Any]] = set()

    def _layout(self, batch: Any) -> "RowLayout | None":
        """None with the user's own split. A kind of batch keeps its first guess, which is the one that was tested."""
        if self._own is not None:
            return None
        if (kind := _kind(batch)) in self._layouts:
            return self._layouts[kind].recount(batch)
        rows = RowLayout.of(batch)
        if rows is not None and rows.count > 1:
            self._layouts[kind] = rows
        return rows

    def guess_again(self, batch: Any, passes: Callable[[], bool]) -> bool:
        """Puts each other guess in force in turn, and keeps the first that passes."""
        layout, kind = self._layout(batch), _kind(batch)
        if layout is None or kind in self._reconsidered:
            return False
        kept = False
        try:
            for other in layout.alternatives(batch):
                self._layouts[kind] = other
                if kept := passes():
                    break
        finally:
            if kept:
                self._reconsidered.add(kind)
            else:
                self._layouts[kind] = layout
        return kept

    def rows(self, batch: Any) -> int:
        """The number of rows, or 1 for a batch that cannot be split."""
        if self._own is None:
            return layout.count if (layout := self._layout(batch)) else 1
        if not (halves := self.split(batch, 2)):
            return 0
        whole, half = Size.of(batch).shapes, Size.of(halves[0]).shapes
        for path, shape in whole.items():
            for length, shorter in zip(shape, half.get(path, shape), strict=False):
                if length != shorter:
                    return length
        guess = RowLayout.of(batch) if whole.keys() != half.keys() else None
        return guess.count if guess else 1

    def is_doubtful(self, batch: Any) -> bool:
        """Whether the guess at its rows may be wrong."""
        return (layout := self._layout(batch)) is not None and layout.has_shared

    def split(self, batch: Any, microbatches: int) -> list[Any]:
        if microbatches > 1 and self._own is not None:
            parts = self._own(trees.map_leaves(lambda leaf: leaf, batch), microbatches)
            parts = [part for part in parts if Size.of(part).elements or not Size.of(part).shapes]
            if not parts and Size.of(batch).elements:
                raise ValueError("split_batch gave no microbatch with data. Return a list that holds every row.")
            return parts
        layout = self._layout(batch) if microbatches > 1 else None
        return layout.split(batch, microbatches) if layout else [batch]

    def few(self, batch: Any) -> Any:
        """Two of its rows, or all of it where a split may be wrong."""
        return batch if self.is_doubtful(batch) or self.rows(batch) < 3 else self.head(batch, 2)

    def head(self, batch: Any, rows: int) -> Any:
        """The first `rows` rows, or a few more with the user's own split."""
        taken = self.take(batch, slice(rows))
        return self.split(batch, self.rows(batch) // rows)[0] if taken is None else taken

    def take(self, batch: Any, rows: slice | Sequence[int]) -> Any:
        """Chosen rows, or None where only the user's own split knows the way."""
        return layout.take(batch, rows) if (layout := self._layout(batch)) else None


@dataclass(frozen=True)
class RowLayout:
    """A guess at which parts of a batch have one entry for each row. It is tested before it is trusted."""

    count: int
    paths: frozenset[Path]
    #: Whether some tensor has no rows, as a shared mask or a graph's edges do.
    has_shared: bool
    #: The tensors among `paths` whose rows are on their second axis.
    time_major: frozenset[Path] = frozenset()

    @classmethod
    def of(cls, batch: Any) -> "RowLayout | None":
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

    def alternatives(self, batch: Any) -> Iterator["RowLayout"]:
        """Second guesses: square tensors are masks that all rows share, or sequences have time first."""
        found = dict(tensors(batch))
        squares = {path for path in self.paths if path in found and found[path].shape == (self.count, self.count)}
        if squares and self.paths - squares:
            yield RowLayout(self.count, self.paths - squares, True)
        sequences = [t for t in found.values() if t.ndim == 3 or (t.ndim == 2 and not t.is_floating_point())]
        if sequences and (rows := sequences[0].shape[1]) > 1:
            second = frozenset(p for p, t in found.items() if t.shape[:2] == sequences[0].shape[:2])
            first = {path for path, tensor in found.items() if tensor.shape[:1] == (rows,)}
            yield RowLayout(rows, second | first, bool(found.keys() - second - first), second)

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

    def recount(self, batch: Any) -> "RowLayout | None":
        """The same split for another batch, or None where it does not apply."""
        lengths = dict(_lengths(batch, (), lists=False)) | dict(_lengths(batch, (), lists=True))
        lengths |= {path: tensor.shape[1] for path, tensor in tensors(batch) if path in self.time_major}
        counts = {lengths.get(path) for path in self.paths}
        count = counts.pop()
        return None if counts or count is None else dataclasses.replace(self, count=count)

    def split(self, batch: Any, microbatches: int) -> list[Any]:
        size, longer = divmod(self.count, microbatches)
        edges = [index * size + min(index, longer) for index in range(microbatches + 1)]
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
