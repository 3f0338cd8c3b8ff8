"""Keeps FSDP2's collectives in one order on all ranks, which torch leaves to the user.

In a plan's first step, the ranks say which collective they need before each one. If that shows one pattern, later
steps follow it without messages. A rank that has no use for a collective joins it all the same. So one that has fewer
passes, skips a block or has failed keeps no other waiting.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._distributed.group import Group

#: A unit's all-gather or reduce-scatter.
Collective = tuple[Literal["gather", "reduce"], int]
#: After the pattern has failed this often, the ranks no longer look for one.
_MOST_DEPARTURES = 2


class Lockstep:
    """`join` takes part in a collective that this rank has no use for. A trial communicates with nobody."""

    def __init__(self, world: Group, join: Callable[[Collective], None], *, trial: bool) -> None:
        self.world, self._join, self._trial = world, join, trial
        #: Whether this rank has needed a collective that is not in the pattern. Its gradients are then wrong.
        self.departed = False
        self._pattern: list[Collective] | None = None
        self._departures, self._passes, self._unanimous = 0, 1, True
        self._due: deque[Collective] | None = deque()
        self._seen: list[Collective] = []

    def begin(self, passes: int) -> None:
        """With the most passes of any rank."""
        self._due = None if self._pattern is None else deque(self._pattern * passes)
        self._passes, self._seen, self._unanimous, self.departed = passes, [], True, False

    def forget_pattern(self) -> None:
        """All ranks call it, when any has departed."""
        self._pattern = None
        self._departures += 1

    def admit(self, wanted: Collective) -> bool:
        """Joins the collectives that come first. False if the others will not join this one."""
        if self._trial or self.departed:
            return False
        if self._due is None:
            self._negotiate(wanted)
        elif wanted in self._due:
            while (due := self._due.popleft()) != wanted:
                self._join(due)
        else:
            self.finish()
            self.departed = True
        return not self.departed

    def finish(self) -> None:
        """Joins those that are left."""
        if self._trial or self.world.size == 1:
            return
        if self._due is None:
            self._negotiate(None)
            pattern, self._due = self._seen[: len(self._seen) // self._passes], deque()
            if self._unanimous and self._departures < _MOST_DEPARTURES and pattern * self._passes == self._seen:
                self._pattern = pattern
        while self._due:
            self._join(self._due.popleft())

    def _negotiate(self, wanted: Collective | None) -> None:
        """Returns when it is the turn of that one, or when no rank wants any."""
        while True:
            found = self.world.gather("a collective", wanted, as_json=True)
            wishes: list[Collective] = [(wish[0], wish[1]) for wish in found if wish]
            self._seen += wishes[:1]
            self._unanimous &= len(set(wishes)) <= 1
            if not wishes or wishes[0] == wanted:
                return
            self._join(wishes[0])


class _Channel:
    """One of a unit's collectives, in the form that FSDP2 takes for a custom one."""

    def __init__(self, lockstep: Lockstep, unit: int) -> None:
        self._lockstep, self._world, self._unit = lockstep, lockstep.world, unit

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Channel):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        if self._lockstep.admit(("gather", self._unit)):
            with self._world.answered(), _torch.unobserved():
                return _torch.fsdp_collectives()[0](output_tensor, input_tensor, group, async_op)
        with _torch.unobserved():  # This rank's shard stands in for the others.
            for rank, part in enumerate(output_tensor.view(self._world.size, -1)):
                if rank != self._world.rank:
                    part.copy_(input_tensor)
        return None


class ReduceScatter(_Channel):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        if self._lockstep.admit(("reduce", self._unit)):
            with self._world.answered(), _torch.unobserved():
                return _torch.fsdp_collectives()[1](output_tensor, input_tensor, group, op, async_op)
        output_tensor.copy_(input_tensor.view(self._world.size, -1)[self._world.rank])
        return None
