"""A second set of values for the tensors that train: a moving average, or the best so far."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lean_trainer._core import _torch
from lean_trainer._core.memory import link
from lean_trainer._core.memory.host import host_memory, is_locked, pinned_like
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.tensors import HOST, full_dtype, slices
from lean_trainer._optim import values
from lean_trainer._step.job import Job
from lean_trainer.engine.checkpointing import changes
from lean_trainer.engine.session import Session

Named = Mapping[str, Tensor]
#: A copy that is used in every step stays on the GPU if it takes at most this share of the budget.
_GPU_SHARE = 0.1


@dataclass(eq=False)
class WeightCopy:
    """Its tensors are at least fp32, and go by the names of the model's. `owner` is for errors."""

    owner: str
    used_in_every_step: bool
    tensors: dict[str, Tensor] = field(default_factory=dict)


def _full_bytes(tensors: Named) -> int:
    return sum(tensor.numel() * full_dtype(tensor.dtype).itemsize for tensor in tensors.values())


class WeightAccess:
    """The model's tensors by name, and their true values, wherever and in whatever format a plan keeps them."""

    def __init__(self, job: Job, session: Session, changed: changes.Changes) -> None:
        self._job, self._session, self._changes = job, session, changed
        self._copies: list[WeightCopy] = []
        job.runtime.follow_sharding.append(self._follow_sharding)

    def _follow_sharding(self) -> None:
        """In a run, each copy is sharded as the weights are."""
        shards, live = self._job.weights.shards, self.parameters()
        for copy in self._copies if self._session.is_open_to_train and shards.is_open else ():
            for name, own in ((name, own) for name, own in list(copy.tensors.items()) if name in live):
                if own.shape == shards.shapes.get(live[name]) != live[name].shape:
                    copy.tensors[name] = shards.shard_of(own)
                elif live[name] not in shards.shapes and shards.is_shard(own, live[name].shape):
                    copy.tensors[name] = shards.fetch(live[name], own.dtype, HOST, self._table_of(copy))

    def _table_of(self, copy: WeightCopy) -> str:
        return f"copy {self._copies.index(copy)}"

    def whole(self, copy: WeightCopy) -> dict[str, Tensor]:
        """Its tensors. Those of which this rank has only some rows are gathered on the host."""
        shards, live = self._job.weights.shards, self.parameters()
        self._check_whole(copy)
        sharded = {name for name in copy.tensors if live.get(name) in shards.shapes and copy in self._copies}
        return {
            name: shards.fetch(live[name], own.dtype, HOST, self._table_of(copy)) if name in sharded else own
            for name, own in copy.tensors.items()
        }

    def _check_whole(self, copy: WeightCopy) -> None:
        shards, live = self._job.weights.shards, self.parameters()
        if not shards.is_open and any(n in live and shards.is_shard(t, live[n].shape) for n, t in copy.tensors.items()):
            raise RuntimeError(
                f"This rank has only its rows of {copy.owner}'s weights, as of the model's. Use rank 0's."
            )

    def is_sharded(self, name: str) -> bool:
        return self.parameters().get(name) in self._job.weights.shards.shapes

    def parameters(self) -> dict[str, Tensor]:
        return changes.parameters_by_name(self._job)

    def trainable(self) -> dict[str, Tensor]:
        """The same object for as long as the same parameters train."""
        return self._changes.trainable()

    def track_changes(self) -> None:
        self._changes.begin()

    def changed(self) -> dict[str, Tensor]:
        """All that may differ from when `track_changes` was called."""
        return self._changes.moved() | changes.small_buffers(self._job)

    def value(self, tensor: Tensor) -> Tensor:
        if tensor in self._job.weights.shards.set_aside:  # A hook may have gathered it, and written to it.
            return tensor.detach().to(HOST, full_dtype(tensor.dtype), copy=True)
        if tensor in self._job.weights.shards.shapes:
            return self._job.weights.shards.fetch(tensor, full_dtype(tensor.dtype), HOST)
        return values.read(self._job.weights, tensor, None, HOST)[0].clone()

    def _is_on_device(self, copy: WeightCopy, live: Named) -> bool:
        is_small = _full_bytes(live) <= _GPU_SHARE * self._job.meter.budget
        return not link.is_accelerator(self._job.device) or (copy.used_in_every_step and is_small)

    def bytes_to_come(self, copies: Iterable[WeightCopy]) -> int:
        """What `allocate` would add on the device for the parameters that train."""
        total = 0
        for copy in (copy for copy in copies if self._is_on_device(copy, self.trainable())):
            there = {name for name, tensor in copy.tensors.items() if tensor.device == self._job.device}
            total += _full_bytes({name: tensor for name, tensor in self.trainable().items() if name not in there})
        return total

    def _register(self, copy: WeightCopy) -> None:
        """From now on it is sharded as the weights are, and other ranks may ask for its rows."""
        self._copies += [] if copy in self._copies else [copy]
        names = {parameter: name for name, parameter in self.parameters().items()}
        self._job.weights.shards.tables[self._table_of(copy)] = lambda p, rows: copy.tensors[names[p]][rows]
        self._follow_sharding()

    def replace(self, copy: WeightCopy, tensors: Named) -> None:
        """Gives the copy these whole tensors."""
        shards, live = self._job.weights.shards, self.parameters()
        for name in tensors.keys() & copy.tensors.keys() if copy in self._copies else ():
            if name in live and tensors[name].shape == shards.shapes.get(live[name]):
                shards.note_write(live[name], tensors[name], self._table_of(copy))
        copy.tensors = dict(tensors)
        if shards.shapes:
            self._register(copy)

    def allocate(self, copy: WeightCopy, live: Named) -> None:
        """Puts the copies in their place, and starts those that are missing from the present values."""
        device, own, on_device = self._job.device, copy.tensors, self._is_on_device(copy, live)
        self._job.runtime.copies[copy] = lambda: copy.tensors.values()
        self._register(copy)
        self._check_whole(copy)
        new = {name: t for name, t in live.items() if name not in own or own[name].shape != t.shape}
        if not on_device and _full_bytes(new) > (free := host_memory()[0]):
            raise MemoryError(
                f"{copy.owner} needs {format_bytes(_full_bytes(new))} of host memory for its copy of the weights, "
                f"and {format_bytes(free)} is available. Free some, or do without it."
            )
        for name, tensor in live.items():
            old = None if name in new else own[name]
            if old is None or not (old.device == device if on_device else is_locked(old)):
                like = torch.empty(tensor.shape, dtype=full_dtype(tensor.dtype), device="meta")
                own[name] = torch.empty_like(like, device=device) if on_device else pinned_like(like)
                if old is not None:
                    own[name].copy_(old)
        self.save(copy, new)

    def save(self, copy: WeightCopy, live: Named) -> None:
        for name, tensor in live.items():
            for rows in slices(tensor, self._job.device):
                copy.tensors[name][rows] = values.read(self._job.weights, tensor, rows)

    def load(self, copy: WeightCopy, *, swap: bool = False) -> None:
        """Gives the model the copy's values. With `swap`, the copy gets the model's."""
        job, session, shards = self._job, self._session, self._job.weights.shards
        session.release()
        live = {name: t for name, t in (self.parameters() | changes.buffers_by_name(job)).items() if not t.is_meta}
        with (
            job.state.true_weights.hidden() if session.is_training else session.open(training=False),
            job.meter.watch(enforce=False),
        ):
            if shards.shapes:
                self._register(copy)
            if not swap:
                shards.wait_for_readers()
            matching = {
                name: own for name, own in copy.tensors.items() if name in live and live[name].shape == own.shape
            }
            for name, own in matching.items():
                for rows in slices(own, job.device):
                    before = values.read(job.weights, live[name], rows).clone() if swap else None
                    values.write(job.weights, live[name], rows, own[rows])
                    if before is not None:
                        own[rows] = before
                if swap and live[name] in shards.shapes:
                    shards.note_swap(live[name], self._table_of(copy))

    def lerp(self, copy: WeightCopy, live: Named, share: float) -> None:
        """Moves each copy that share of the way to the present value. It does not wait for a GPU."""
        weights, device, own = self._job.weights, self._job.device, copy.tensors
        plain = {n: t.data for n, t in live.items() if t.dtype is own[n].dtype and t.device == own[n].device == device}
        plain = {} if weights.concealed else plain
        if plain:
            _torch.lerp_all([own[name] for name in plain], list(plain.values()), share)
        for name, tensor in ((name, tensor) for name, tensor in live.items() if name not in plain):
            for rows in slices(tensor, device):
                home = own[name][rows]
                moved = home.to(device, non_blocking=True).lerp_(values.read(weights, tensor, rows, device), share)
                if moved is not home:
                    home.copy_(moved, non_blocking=True)
