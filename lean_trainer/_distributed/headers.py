"""The one message before a step: the size of each rank's batches, and whatever the loop adds."""

import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lean_trainer._core.trees import Size
from lean_trainer._core.world import World
from lean_trainer._optim.shards import Shards


@dataclass(frozen=True)
class Header:
    """It is the same on all ranks, which therefore make the same choices."""

    #: Covers every rank's batches.
    size: Size
    #: For each rank, the rows of each of its batches, and its loop's note. A lone process counts no rows.
    rows: list[list[int]]
    notes: list[Any]
    #: Whether some rank has left its plan since the last step.
    interrupted: bool = False


class Headers:
    def __init__(self, world: World, count_rows: Callable[[Any], int], shards: Shards) -> None:
        self._world, self._count_rows, self._shards = world, count_rows, shards
        self.interrupted = False
        #: The paths and dtypes of batches, by a hash. They are sent once, and after that only the sizes of the axes.
        self._structures: dict[int, Size] = {}
        self._last: tuple[Sequence[Any], Header] | None = None

    @property
    def current(self) -> Header | None:
        return self._last and self._last[1]

    def of(self, batches: Sequence[Any]) -> Header:
        """That of the step that is running, unless the loop has yet to exchange one."""
        if self._last and len(self._last[0]) == len(batches) and all(map(operator.is_, self._last[0], batches)):
            return self._last[1]
        return self.exchange(batches)

    def forget(self) -> None:
        self._last = None

    def exchange(self, batches: Sequence[Any], note: Any = None) -> Header:
        own = Size.of(list(batches))
        header = (
            self._among_ranks(own, batches, note) if self._world.joined else Header(own, [[0] * len(batches)], [note])
        )
        self._last, self.interrupted = (batches, header), False
        return header

    def _among_ranks(self, own: Size, batches: Sequence[Any], note: Any) -> Header:
        key = zlib.crc32(ascii((list(own.shapes), sorted(map(ascii, own.kind)))).encode())
        rows = list(map(self._count_rows, batches))
        message = key, list(own.shapes.values()), own.elements, rows, note, self.interrupted, self._shards.take_writes()
        each = self._world.gather("a step", message, as_json=True)
        keys, shapes, elements, all_rows, notes, interrupted, writes = zip(*each, strict=True)
        self._shards.check_writes(writes)
        if not self._structures.keys() >= set(keys):
            self._structures.update(zip(keys, self._world.gather("a new kind of batch", own), strict=True))
        sizes = [
            replace(like, shapes=dict(zip(like.shapes, map(tuple, axes), strict=True)), elements=count)
            for like, axes, count in zip(map(self._structures.__getitem__, keys), shapes, elements, strict=True)
        ]
        return Header(Size.covering(sizes), list(all_rows), list(notes), any(interrupted))
