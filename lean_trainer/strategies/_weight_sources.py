"""Where a stream of weights gets its copies."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lean_trainer._memory.link import link_of
from lean_trainer._world.courier import Courier


class Source:
    """The host's pinned memory, read on a side stream."""

    #: The share of the window that must be free before more is sent ahead.
    least_refill = 0.0

    def __init__(self, strategy: str, device: torch.device) -> None:
        self.strategy = strategy
        self._device = device
        self._link = link_of(device, "weights")

    def like(self, home: Tensor, device: torch.device | str) -> Tensor:
        return torch.empty_like(home, device=device)

    def send(self, homes: Mapping[Tensor, Tensor]) -> dict[Tensor, tuple[Tensor, Any]]:
        """For each parameter, the copy that is on its way, and what to `wait` for."""
        link, copies = self._link, self._blanks(homes)  # Running out of memory must not free one that is being filled.
        free = link.mark(link.main)
        return {p: (near, link.copy(link.inbound, [(near, homes[p])], after=free)) for p, near in copies.items()}

    def _blanks(self, homes: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        return {parameter: self.like(home, self._device) for parameter, home in homes.items()}

    def wait(self, arrival: Any) -> None:
        self._link.main.wait_event(arrival)

    def settle(self) -> None:
        """Waits until no copy reads the host's weights any more."""
        self._link.mark(self._link.inbound).synchronize()


class OwnersSource(Source):
    """Each weight's owner. In planning or in a hook this rank has every value itself, and asks nobody."""

    least_refill = 0.5  # Each request is a message between the hosts.

    def __init__(self, strategy: str, device: torch.device, courier: Courier) -> None:
        super().__init__(strategy, device)
        self._courier = courier

    def like(self, home: Tensor, device: torch.device | str) -> Tensor:
        return torch.empty(home.shape, dtype=home.dtype, device=device)

    def send(self, homes: Mapping[Tensor, Tensor]) -> dict[Tensor, tuple[Tensor, Any]]:
        if not self._courier.is_scattered:
            return super().send(homes)
        copies = self._blanks(homes)
        return {parameter: (copies[parameter], works) for parameter, works in self._courier.fetch(copies).items()}

    def wait(self, arrival: Any) -> None:
        if isinstance(arrival, list):
            self._courier.wait(arrival)
        else:
            super().wait(arrival)
