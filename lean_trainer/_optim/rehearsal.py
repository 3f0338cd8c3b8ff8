"""The update of a trial, which takes the memory that a real one would and changes nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lean_trainer._memory.storages import bytes_on
from lean_trainer._optim.groups import state_tensors
from lean_trainer._optim.layout import Part
from lean_trainer._optim.streaming import Cargo
from lean_trainer._optim.updater import Factor, Updater


class Rehearsal(Updater):
    def _reserve(self) -> None:
        layout = self.layout
        self.gated = layout.fused
        self._observer: Callable[[Tensor, Tensor, float], None] | None = None
        held = [*state_tensors(self._optimizer), *(self._weights.masters[p] for p in layout.narrow)]
        missing = max(0, layout.resident_bytes - bytes_on(self._device, held))
        self._ballast = [
            self._take(missing + self._lag_bytes),
            *(self._take(layout.slot_bytes) for _ in range(layout.slots)),
        ]

    def only_observe(self, observer: Callable[[Tensor, Tensor, float], None]) -> None:
        """Takes no memory, and shows each gradient with its factor to `observer`."""
        self._ballast.clear()
        self._observer = observer
        self.gated = False

    def close(self) -> None:
        super().close()
        self._ballast.clear()

    def step_with_closure(self, closure: Callable[[], Any]) -> None:
        spare = self._take(self.layout.temporary_bytes[0])
        closure()
        del spare
        self.step(0, 1.0)

    def _update(self, index: int, parts: list[Part], staged: Cargo, factor: Factor) -> None:
        if self._observer is not None:
            for part in parts:
                if part.last:
                    self._observer(part.parameter, self.grads[part.parameter], float(factor))
            return
        if self.layout.facts.needs_graph:  # Such an optimizer differentiates the gradients.
            live = {p: grad for p, grad in self.grads.items() if grad.requires_grad}
            directions = [grad.detach().clone() for grad in live.values()]
            torch.autograd.grad(list(live.values()), list(live), directions, retain_graph=True, allow_unused=True)
            del directions
        self._take(self.layout.temporary_bytes[index])

    def _take(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
