"""A second set of values for the tensors that train: a moving average, or the best so far."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._memory.host import host_memory, is_locked, pinned_like
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._optim import values
from lean_trainer._optim.masters import full_dtype
from lean_trainer._optim.weights import HOST

#: A copy that is used in every step stays on the card if it takes at most this share of the budget.
_CARD_SHARE = 0.1


def _full_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() * full_dtype(tensor.dtype).itemsize for tensor in tensors.values())


class Shadow:
    """Its tensors are at least fp32, and go by the names of the model's. `hot` ones are used in every step."""

    def __init__(self, owner: str, *, hot: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._owner, self._hot = owner, hot

    def _is_near(self, job: Job, live: Mapping[str, Tensor]) -> bool:
        return not link.is_remote(job.device) or (self._hot and _full_bytes(live) <= _CARD_SHARE * job.meter.budget)

    def bytes_to_come(self, job: Job, live: Mapping[str, Tensor]) -> int:
        """What `cover` would add on the device."""
        absent = {n: t for n, t in live.items() if n not in self.tensors or self.tensors[n].device != job.device}
        return _full_bytes(absent) * self._is_near(job, live)

    def cover(self, job: Job, live: Mapping[str, Tensor]) -> None:
        """Puts the copies in their place, and starts those that are missing from the present values."""
        job.copies[self] = lambda: self.tensors.values()
        near = self._is_near(job, live)
        new = {name: t for name, t in live.items() if name not in self.tensors or self.tensors[name].shape != t.shape}
        if not near and _full_bytes(new) > (free := host_memory()[0]):
            raise MemoryError(
                f"{self._owner} needs {format_bytes(_full_bytes(new))} of host memory for its copy of the weights, "
                f"and {format_bytes(free)} is available. Free some, or do without it."
            )
        for name, tensor in live.items():
            old = None if name in new else self.tensors[name]
            if old is not None and (old.device == job.device if near else is_locked(old)):
                continue
            like = torch.empty(tensor.shape, dtype=full_dtype(tensor.dtype), device="meta")
            self.tensors[name] = torch.empty_like(like, device=job.device) if near else pinned_like(like)
            if old is not None:
                self.tensors[name].copy_(old)
        self.take(job, new)

    def park(self) -> None:
        self.tensors = {name: tensor.to(HOST) for name, tensor in self.tensors.items()}

    def take(self, job: Job, live: Mapping[str, Tensor]) -> None:
        for name, tensor in live.items():
            for rows in values.slices(tensor, job.device):
                self.tensors[name][rows] = values.read(job.weights, tensor, rows)

    def give(self, job: Job, live: Mapping[str, Tensor], *, swap: bool = False) -> None:
        matching = {name: own for name, own in self.tensors.items() if name in live and live[name].shape == own.shape}
        for name, own in matching.items():
            for rows in values.slices(own, job.device):
                before = values.read(job.weights, live[name], rows).clone() if swap else None
                values.write(job.weights, live[name], rows, own[rows])
                if before is not None:
                    own[rows] = before

    def blend(self, job: Job, live: Mapping[str, Tensor], share: float) -> None:
        """Moves each copy that share of the way to the present value. It does not wait for a card."""
        plain = {n: t.data for n, t in live.items() if (t.dtype, t.device) == (self.tensors[n].dtype, job.device)}
        plain = {n: t for n, t in plain.items() if self.tensors[n].device == job.device and not job.weights.concealed}
        if plain:
            _torch.lerp_all([self.tensors[name] for name in plain], list(plain.values()), share)
        for name, tensor in ((name, tensor) for name, tensor in live.items() if name not in plain):
            for rows in values.slices(tensor, job.device):
                home = self.tensors[name][rows]
                near = home.to(job.device, non_blocking=True).lerp_(
                    values.read(job.weights, tensor, rows, job.device), share
                )
                if near is not home:
                    home.copy_(near, non_blocking=True)
