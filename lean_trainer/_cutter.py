"""Cuts batches by rows, with the library's guess or the user's `split_batch`."""

from collections.abc import Callable, Sequence
from typing import Any

from lean_trainer import _batches
from lean_trainer._batches import Size
from lean_trainer._rows import Rows

SplitFunction = Callable[[Any, int], Sequence[Any]]


def _kind(batch: Any) -> frozenset[Any]:
    return Size.of(batch).kind | {(path, kind) for path, kind, _ in _batches.form_of(batch)}


class Cutter:
    def __init__(self, own: SplitFunction | None) -> None:
        self._own = own
        self._layouts: dict[frozenset[Any], Rows] = {}
        self._reconsidered: set[frozenset[Any]] = set()

    def _layout(self, batch: Any) -> Rows | None:
        """Keeps the first guess for a kind of batch, which is the one that was tested."""
        kind = _kind(batch)
        if kind in self._layouts:
            return self._layouts[kind].recount(batch)
        rows = Rows.of(batch)
        if rows is not None and rows.count > 1:
            self._layouts[kind] = rows
        return rows

    def guess_again(self, batch: Any, passes: Callable[[], bool]) -> bool:
        """Puts each other guess in force in turn, and keeps the first that passes."""
        layout, kind = None if self._own else self._layout(batch), _kind(batch)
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
        """The number of rows, or 1 for a batch that cannot be cut."""
        if self._own is None:
            layout = self._layout(batch)
            return layout.count if layout else 1
        if not (halves := self.split(batch, 2)):
            return 0
        whole, half = Size.of(batch).shapes, Size.of(halves[0]).shapes
        for path, shape in whole.items():
            for length, shorter in zip(shape, half.get(path, shape), strict=False):
                if length != shorter:
                    return length
        guess = Rows.of(batch) if whole.keys() != half.keys() else None
        return guess.count if guess else 1

    def is_doubtful(self, batch: Any) -> bool:
        layout = None if self._own else self._layout(batch)
        return layout is not None and layout.has_shared

    def split(self, batch: Any, pieces: int) -> list[Any]:
        if pieces > 1 and self._own is not None:
            parts = self._own(_batches.map_leaves(lambda leaf: leaf, batch), pieces)
            parts = [part for part in parts if Size.of(part).elements or not Size.of(part).shapes]
            if not parts and Size.of(batch).elements:
                raise ValueError("split_batch gave no piece with data. Return a list of pieces that hold every row.")
            return parts
        layout = self._layout(batch) if pieces > 1 else None
        return layout.split(batch, pieces) if layout else [batch]

    def few(self, batch: Any) -> Any:
        """Two of its rows, or all of it where a cut may be wrong."""
        return batch if self.is_doubtful(batch) or self.rows(batch) < 3 else self.head(batch, 2)

    def head(self, batch: Any, rows: int) -> Any:
        """The first `rows` rows, or a few more with the user's own split."""
        taken = self.take(batch, slice(rows))
        return self.split(batch, self.rows(batch) // rows)[0] if taken is None else taken

    def take(self, batch: Any, rows: slice | Sequence[int]) -> Any:
        """Chosen rows, or None where only the user's own split knows the way."""
        layout = None if self._own else self._layout(batch)
        return layout.take(batch, rows) if layout else None
