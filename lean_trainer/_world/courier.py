"""Brings weights from the ranks that own them to the ranks that ask for them.

FSDP2 gathers a block's weights in a collective that every rank must reach in the same order. It would hang on a rank
that has no rows, takes another branch, cuts its batch into fewer pieces or runs out of memory. Here the ranks first
say what they need, and one that needs nothing takes part while it waits for the others. `fully_shard` would also
replace the `Parameter` objects that the user's optimizer and hooks hold.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._memory import link
from lean_trainer._optim import values
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.weights import Weights
from lean_trainer._world.world import Group, RankFailure, World

#: A parameter's number, and the format in which it is wanted. None is its true value, with the master bits.
_Wish = tuple[int, torch.dtype | None]
#: A message has this share of a weight, within these limits.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 16, {"cpu": 1 << 12, "cuda": 1 << 23}, 1 << 23
_WIDEST = 4


def spare_bytes(parameters: Collection[Tensor], device: torch.device) -> int:
    """What a rank needs to take part in the sending of any of them, which it may not have asked for."""
    sizes = (p.data[_messages(p, device)[0]].numel() * max(_WIDEST, p.element_size()) for p in parameters)
    return max(sizes, default=0)


def _messages(parameter: Tensor, device: torch.device) -> list[slice | None]:
    elements = min(max(int(_SHARE * parameter.numel()), _FEWEST_ELEMENTS[device.type]), _MOST_ELEMENTS)
    return values.runs_of(parameter, elements)


class Courier:
    def __init__(
        self, world: World, weights: Weights, device: torch.device, owners: Callable[[], Mapping[Tensor, int]]
    ) -> None:
        self.world = world
        self._weights, self._device, self._find_owners = weights, device, owners
        self._parameters: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}
        self._owners: Mapping[Tensor, int] = {}
        self._spare: Tensor | None = None
        #: For the request that is being served: where each weight is to go, and the broadcasts that fill it.
        self._targets: Mapping[Tensor, Tensor] = {}
        self._works: dict[Tensor, list[Any]] = {}
        #: Or the weights that this rank wants back for good.
        self._recalled: Collection[Tensor] = ()

    @property
    def is_scattered(self) -> bool:
        return not self._weights.is_whole

    def of_others(self, parameters: Collection[Tensor]) -> frozenset[Tensor]:
        owners = self._find_owners()
        return frozenset(parameter for parameter in parameters if owners[parameter] != self.world.rank)

    @contextmanager
    def carrying(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Takes its memory now, since a rank that has run out must still serve. The model is whole afterwards."""
        self._take_stock()
        self._spare = torch.empty(spare_bytes(parameters, self._device), dtype=torch.uint8, device=self._device)
        try:
            yield
        finally:
            try:
                self._weights.make_whole()
            except RankFailure:
                self._weights.give_up_stale()
                warnings.warn(
                    "A rank has gone with its share of the weights, which are now NaN in this model. Resume from the "
                    "last checkpoint.",
                    stacklevel=2,
                )
            finally:
                self._spare = None

    def _take_stock(self) -> None:
        self._parameters, self._owners = self._weights.parameters(), self._find_owners()
        self._numbers = {parameter: number for number, parameter in enumerate(self._parameters)}

    def scatter(self, others: Collection[Tensor]) -> None:
        """Call it before a step. On the CPU it frees those weights, while a card's stay on the host and grow old."""
        frees = not link.is_remote(self._device)
        self._weights.let_go([p for p in others if frees or p.requires_grad], self._recall, frees=frees)

    def fetch(self, targets: Mapping[Tensor, Tensor]) -> dict[Tensor, list[Any]]:
        """Starts to fill a tensor for each weight. `wait` takes what it returns for one."""
        assert isinstance(self.world, Group)
        self._targets, self._works = targets, {parameter: [] for parameter in targets}
        try:
            self.world.request([(self._numbers[parameter], near.dtype) for parameter, near in targets.items()])
            return self._works
        finally:
            self._targets, self._works = {}, {}

    def wait(self, works: list[Any]) -> None:
        assert isinstance(self.world, Group)
        while works:
            self.world.wait(works.pop())

    def _recall(self, stale: Collection[Tensor]) -> None:
        assert isinstance(self.world, Group)
        self._recalled = stale
        try:
            self.world.request([(self._numbers[parameter], None) for parameter in stale])
        finally:
            self._recalled = ()

    def serve(self, requests: list[list[_Wish]]) -> None:
        """Every rank runs this at once, with the same requests."""
        if self._spare is None:
            self._take_stock()
        with _torch.without_function_modes(), torch.no_grad():
            for number, dtype in dict.fromkeys(wish for wishes in requests for wish in wishes):
                parameter = self._parameters[number]
                for rows in _messages(parameter, self._device):
                    self._carry(parameter, rows, dtype)

    def _carry(self, parameter: Tensor, rows: slice | None, dtype: torch.dtype | None) -> None:
        world, owner = self.world, self._owners[parameter]
        assert isinstance(world, Group)
        fetched = parameter in self._works and self._targets[parameter].dtype is dtype
        # On the CPU gloo's thread would be the last to hold the copy, and would free it late.
        direct = fetched and link.is_remote(self._device)
        place = self._targets[parameter][rows] if direct else self._spare_for(parameter, rows, dtype)
        if owner == world.rank:
            stored = self._weights.away.get(parameter, parameter.data)[rows]
            place.copy_(stored if stored.dtype is dtype else values.read(self._weights, parameter, rows, self._device))
        work = world.spread(place.view(-1).view(torch.uint8), owner)
        if direct:
            self._works[parameter].append(work)
            return
        world.wait(work)
        if fetched:
            self._targets[parameter][rows] = place
        elif dtype is None and parameter in self._recalled:
            values.write(self._weights, parameter, rows, place)

    def _spare_for(self, parameter: Tensor, rows: slice | None, dtype: torch.dtype | None) -> Tensor:
        shape, dtype = parameter.data[rows].shape, dtype or full_dtype(parameter.dtype)
        if self._spare is None:
            return torch.empty(shape, dtype=dtype, device=self._device)
        return self._spare[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
