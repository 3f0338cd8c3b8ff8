"""The weights of which each rank holds only some rows.

At rest, such a parameter's data is this rank's shard, so the optimizer and the update need not know. The user's code
sees a placeholder of the whole shape, in a pass and between steps, and a weight is gathered when it is used.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.patching import Switch
from lean_trainer._core.tensors import HOST
from lean_trainer._core.world import World

#: Gives some rows of a parameter's value, or of another tensor of its shape.
Reader = Callable[[Tensor, slice], Tensor]
#: A table's name, and a parameter.
_Entry = tuple[str, Tensor]
#: The table of the weights themselves.
WEIGHTS = "weights"
#: The buffer that a whole tensor is gathered through.
_BUFFER_BYTES = {"cpu": 1 << 14, "cuda": 1 << 25}
_LARGEST_SHARE = 16


def shard_shape(whole: Sequence[int], ranks: int) -> torch.Size:
    """The last shards are padded with zeros, so that all have this shape."""
    return torch.Size([-(-whole[0] // ranks), *whole[1:]])


class Shards:
    def __init__(self, world: World, device: torch.device, ids: set[int]) -> None:
        """`ids` is kept up to date with those of the sharded parameters."""
        self.world, self._device, self._ids = world, device, ids
        #: Whether the ranks have turned to sharding, even if no weight is large enough for it.
        self.is_open = False
        #: The whole shape of each sharded parameter.
        self.shapes: dict[Tensor, torch.Size] = {}
        #: The shards, while their parameters have placeholders.
        self.set_aside: dict[Tensor, Tensor] = {}
        #: What other ranks may ask for, by name. Each gives this rank's shard.
        self.tables: dict[str, Reader] = {}
        #: On in the passes of a step, a trial or an evaluation.
        self.in_pass = Switch()
        self._placeholders: dict[Tensor, Tensor] = {}
        self._owners: dict[int, Tensor] = {}
        self._numbers: dict[Tensor, int] = {}
        self._written: set[int] = set()
        #: For each value that the user's code has changed since the ranks last met: this rank's rows as they were, for
        #: a rank that is behind, and the whole new value, since such a rank has yet to write its rows.
        self._rows_before: dict[_Entry, Tensor] = {}
        self._new_values: dict[_Entry, Tensor] = {}
        #: Where this rank has swapped two tables' rows, the table that those now in each belong to. Requests name that.
        self._homes: dict[_Entry, str] = {}
        self._wanted: tuple[list[Any], Tensor] | None = None
        self._service, self.buffer = ExitStack(), torch.empty(0, dtype=torch.uint8, device=HOST)
        self._parameters: list[tuple[Tensor, torch.Size]] = []

    def shape_of(self, tensor: Tensor) -> torch.Size:
        return self.shapes.get(tensor, tensor.shape)

    def padded_shape(self, parameter: Tensor) -> torch.Size:
        rows, *rest = shard_shape(self.shapes[parameter], self.world.size)
        return torch.Size([rows * self.world.size, *rest])

    def own_rows(self, whole: Sequence[int]) -> slice:
        rows = shard_shape(whole, self.world.size)[0]
        return slice(min(whole[0], rows * self.world.rank), min(whole[0], rows * (self.world.rank + 1)))

    def is_shard(self, value: object, whole: torch.Size) -> bool:
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided and len(whole) > 0
        return is_dense and value.shape == shard_shape(whole, self.world.size) != whole  # type: ignore[attr-defined]

    def shard_of(self, whole: Tensor) -> Tensor:
        shard, own = whole.new_zeros(shard_shape(whole.shape, self.world.size)), whole[self.own_rows(whole.shape)]
        shard[: len(own)] = own
        return shard

    def open(self, shapes: dict[Tensor, torch.Size]) -> None:
        """All ranks call it, with the same parameters. From here on they serve each other's requests."""
        self.shapes, self._parameters, self.is_open = dict(shapes), list(shapes.items()), True
        self._numbers = {parameter: number for number, parameter in enumerate(shapes)}
        self._ids.update(map(id, shapes))
        # A rank that has run out of memory must still serve, so the buffer is taken now.
        wanted = max(4 * shape.numel() // _LARGEST_SHARE for shape in shapes.values()) if shapes else 0
        size = max(min(wanted, _BUFFER_BYTES["cuda"]), _BUFFER_BYTES[self._device.type], 64 * self.world.size)
        self.buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._request = self._service.enter_context(self.world.serving(self._serve))

    def drop(self, parameter: Tensor) -> None:
        """It is whole again. Until `close`, the other ranks can still ask for it."""
        del self.shapes[parameter]
        self._ids.discard(id(parameter))

    def close(self) -> None:
        self._service.close()
        self.buffer, self._parameters, self.is_open = self.buffer.new_empty(0, device=HOST), [], False
        for each in (self._placeholders, self._owners, self._numbers, self._homes):
            each.clear()
        self.caught_up()

    def placeholder(self, parameter: Tensor) -> Tensor:
        """A use of it gives NaN, which a trial notices."""
        shard, known = self.set_aside.get(parameter, parameter), self._placeholders.get(parameter)
        if known is None or (known.dtype, known.device) != (shard.dtype, shard.device):
            with _torch.unobserved():
                known = torch.full((), torch.nan, dtype=shard.dtype, device=shard.device).expand(self.shapes[parameter])
            self._owners = {key: owner for key, owner in self._owners.items() if owner is not parameter}
            self._placeholders[parameter], self._owners[_torch.storage_id(known.untyped_storage())] = known, parameter
        return known

    def owner_of_placeholder(self, storage_id: int) -> Tensor | None:
        return self._owners.get(storage_id)

    def show(self, *, whole: bool) -> None:
        """Gives the parameters their whole shapes, or their shards."""
        if not self.is_open:
            return
        self.world.serve_in_background(False)
        with _torch.without_function_modes(), _torch.unobserved():
            if whole and not self.set_aside:
                self.set_aside = {parameter: parameter.data for parameter in self.shapes}
                for parameter in self.shapes:
                    parameter.data = self.placeholder(parameter)
            elif not whole:
                for parameter, shard in self.set_aside.items():
                    parameter.data = shard
                self.set_aside = {}
        self.world.serve_in_background(whole and not self.in_pass.on)

    @contextmanager
    def in_passes(self) -> Iterator[None]:
        was_whole = bool(self.set_aside)
        try:
            with self.in_pass.set():
                self.show(whole=True)
                yield
        finally:
            self.show(whole=was_whole)

    def _home_of(self, table: str, parameter: Tensor) -> _Entry:
        return self._homes.get((table, parameter), table), parameter

    def note_swap(self, parameter: Tensor, table: str) -> None:
        """The weight's rows have changed places with those in that table. Other ranks need not have done the same."""
        (ours, _), (theirs, _) = self._home_of(WEIGHTS, parameter), self._home_of(table, parameter)
        self._homes[WEIGHTS, parameter], self._homes[table, parameter] = theirs, ours

    def note_write(self, parameter: Tensor, whole: Tensor, table: str = WEIGHTS) -> None:
        """The user's code has given a whole new value. Call it before the shard changes."""
        self._written.add(self._numbers[parameter])
        if self.world.size > 1:
            self.world.serve_in_background(False)
            if (entry := self._home_of(table, parameter)) not in self._rows_before:
                self._rows_before[entry] = self.tables[table](parameter, slice(None)).to(HOST, copy=True)
            self._new_values[entry] = whole.to(HOST, copy=True)
            self.world.serve_in_background(bool(self.set_aside) and not self.in_pass.on)

    def caught_up(self) -> None:
        """Every rank has made the same writes, so the shards alone have the weights' values."""
        self._rows_before, self._new_values = {}, {}

    def wait_for_readers(self) -> None:
        """Before all ranks replace their shards, which one that is behind may still want as they are."""
        if self.shapes:
            self.world.gather("loading sharded weights")
            self.caught_up()

    def take_writes(self) -> int:
        """A hash of the weights that have been changed since the last call, for `check_writes`."""
        written, self._written = self._written, set()
        return hash(frozenset(written)) if written else 0

    def check_writes(self, of_each_rank: Iterable[int]) -> None:
        self.caught_up()
        if len(set(of_each_rank)) > 1:
            raise RuntimeError(
                "Only some ranks have written to a sharded weight, and each keeps only its own rows of what it writes. "
                "Write on all ranks, or before the run."
            )

    def fetch(self, parameter: Tensor, dtype: torch.dtype, device: torch.device, table: str = WEIGHTS) -> Tensor:
        """The whole tensor. One rank alone may ask, and the others serve it."""
        whole = self._parameters[self._numbers[parameter]][1]
        rows, *rest = shard_shape(whole, self.world.size)
        with _torch.without_function_modes(), torch.inference_mode(False):
            if (entry := self._home_of(table, parameter)) in self._new_values:
                return self._new_values[entry].to(device, dtype, copy=True)
            target = torch.empty([rows * self.world.size, *rest], dtype=dtype, device=device)
            self._wanted = [entry[0], self._numbers[parameter], str(dtype).removeprefix("torch.")], target
            try:
                self._request(self._wanted[0])
            finally:
                self._wanted = None
            return target if len(target) == whole[0] else target[: whole[0]].clone()

    def _serve(self, requests: Iterable[list[Any]]) -> None:
        ranks = self.world.size
        with _torch.without_function_modes(), _torch.unobserved(), torch.no_grad():
            for request in requests:
                (parameter, whole), dtype = self._parameters[request[1]], getattr(torch, request[2])
                target = self._wanted[1].view(ranks, -1) if self._wanted and self._wanted[0] == request else None
                width, length = whole[1:].numel(), shard_shape(whole, ranks).numel()
                step = len(self.buffer) // (ranks * dtype.itemsize)
                for start in range(0, length, step):
                    count, first = min(step, length - start), start // width
                    parts = self.buffer[: ranks * count * dtype.itemsize].view(dtype).view(ranks, count)
                    rows = self._rows(request[0], parameter, whole, slice(first, -(-(start + count) // width)))
                    own = rows.reshape(-1)[start - first * width :][:count]
                    parts[self.world.rank].zero_()[: len(own)] = own
                    self.world.all_gather(parts.view(-1), parts[self.world.rank])
                    if target is not None:
                        target[:, start : start + count] = parts

    def _rows(self, home: str, parameter: Tensor, whole: torch.Size, rows: slice) -> Tensor:
        """Those of this rank's shard, from a tensor that may be whole."""
        if (entry := (home, parameter)) in self._rows_before:
            return self._rows_before[entry][rows]
        read = next(read for table, read in list(self.tables.items()) if self._home_of(table, parameter) == entry)
        if len(read(parameter, slice(whole[0] - 1, None))) and self.world.size > 1:
            own = self.own_rows(whole)
            rows = slice(own.start + rows.start, min(own.stop, own.start + rows.stop))
        return read(parameter, rows)
