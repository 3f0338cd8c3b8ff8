"""Sums the gradients of replicated parameters with `DistributedDataParallel`.

DDP wraps a private module of stand-ins, whose gradients are the same memory as the parameters'. It cannot wrap the
parameters themselves: it hooks their gradient accumulators, and autograd replaces those whenever a plan gives a
parameter another dtype or device. With stand-ins, a rank that has no rows, or has failed, can also finish a reduction.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lean_trainer._core import _torch
from lean_trainer._core.errors import GraphChanged
from lean_trainer._distributed.group import Group, packed, unpacked
from lean_trainer._optim import gradients

#: Gradients are announced to DDP once they fill one of its buckets.
BUCKET_BYTES = 25 << 20
#: A rank's note has so many numbers. Each holds so many bytes, which fp64 keeps exactly.
_NOTE_NUMBERS, _NUMBER_BYTES = 256, 6
#: What the notes take on the device, for each rank.
NOTE_BYTES = 8 * _NOTE_NUMBERS


class _Reach(torch.autograd.Function):
    """Its backward pass reaches the gradient accumulators of its inputs, and adds nothing."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.count = len(inputs)
        return inputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


class _StandIns(nn.Module):
    def __init__(self, stand_ins: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.stand_ins = nn.ParameterList(stand_ins)

    def forward(self) -> Tensor:
        return _Reach.apply(*list(self.stand_ins)[:-1])  # DDP warns unless some parameter is unused.


def _stand_in(elements: int, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """It has no memory, and DDP replaces its gradient by a view of a bucket."""
    parameter = nn.Parameter(torch.zeros((), dtype=dtype, device=device).expand(elements))
    parameter.grad = parameter.detach()
    return parameter


def _sum(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """The passes have their weights already, and a division would read and write every gradient once more."""
    return group.allreduce([bucket.buffer()]).get_future().then(lambda done: done.value()[0])


class Replicas:
    """`gradients_like` has a tensor on the meta device for each parameter, in the order in which they get theirs."""

    def __init__(self, world: Group, gradients_like: Mapping[Tensor, Tensor]) -> None:
        self._world, device = world, world.device
        self._stand_ins = {p: _stand_in(like.numel(), like.dtype, device) for p, like in gradients_like.items()}
        self._notes = _stand_in(world.size * _NOTE_NUMBERS, torch.float64, device)
        # DDP reduces in reverse order, so the notes go last.
        module = _StandIns([self._notes, *reversed(self._stand_ins.values()), _stand_in(1, torch.float32, device)])
        # With unused parameters expected, it keeps its first buckets. Rebuilding them would need their memory twice.
        self._ddp = DistributedDataParallel(
            module,
            process_group=world.tensors,
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(world.tensors, _sum)
        self.sums = {
            p: _grad(self._stand_ins[p]).as_strided(like.shape, like.stride()) for p, like in gradients_like.items()
        }
        #: The parameters that have had a gradient on this rank.
        self.used: set[Tensor] = set()
        #: Whether one has arrived twice in a backward pass, as under reentrant checkpointing.
        self.has_come_in_parts = False
        self._anchor: Tensor | None = None
        self._unannounced = dict.fromkeys(self.sums)
        self._ready: list[Tensor] = []
        self._ready_bytes, self._overlaps = 0, False

    def collect(self) -> None:
        """Call it before the passes of a step."""
        self.used = set()
        self._start_over()

    def _start_over(self) -> None:
        self._anchor, self._overlaps, self._unannounced = None, False, dict.fromkeys(self.sums)
        self._ready, self._ready_bytes = [], 0

    def overlap_with_backward(self) -> None:
        """Call it before the last backward pass."""
        self._overlaps = True

    def note_gradient(self, parameter: Tensor, *, communicate: bool) -> None:
        """Call it when autograd has added to the parameter's gradient."""
        self.used.add(parameter)
        if (grad := _grad(parameter)).is_sparse or grad.data_ptr() != self.sums[parameter].data_ptr():
            self.sums[parameter].copy_(grad.to_dense())  # Later passes add to the bucket directly.
            gradients.attach({parameter: self.sums[parameter]})
        if not self._overlaps:
            return
        if parameter not in self._unannounced:
            self.has_come_in_parts = True
            if communicate:
                raise GraphChanged("a gradient arrives in several parts")
            return
        del self._unannounced[parameter]
        self._ready.append(self._stand_ins[parameter])
        self._ready_bytes += self.sums[parameter].nbytes
        if communicate and self._ready_bytes >= BUCKET_BYTES:
            self._announce()

    def _announce(self) -> None:
        ready, self._ready, self._ready_bytes = self._ready, [], 0
        with self._world.answered(), _torch.unobserved(), _torch.without_function_modes(), torch.enable_grad():
            if self._anchor is None:
                self._anchor = self._ddp()
            reached = _Reach.apply(*ready)
            reached.backward(reached.detach())

    def fill_unused(self) -> None:
        """After the passes, gives zeros to the parameters that have had no gradient here."""
        gradients.attach({p: total.zero_() for p, total in self.sums.items() if p not in self.used})

    def finish(self, note: Any) -> list[Any]:
        """Reduces what is left. Each rank's note travels in the last bucket, which spares a collective of its own."""
        world, data = self._world, packed(note, as_json=True)
        room = (_NOTE_NUMBERS - 1) * _NUMBER_BYTES
        own = np.zeros((_NOTE_NUMBERS, 8), np.uint8)
        own[1:, :_NUMBER_BYTES] = np.frombuffer(data[:room].ljust(room), np.uint8).reshape(-1, _NUMBER_BYTES)
        numbers = own.view("<i8")[:, 0].astype(np.float64)
        numbers[0] = len(data)
        with _torch.unobserved():
            notes = _grad(self._notes).zero_().view(world.size, -1)
            notes[world.rank].copy_(torch.from_numpy(numbers), non_blocking=True)
            self._ready += [*(self._stand_ins[parameter] for parameter in self._unannounced), self._notes]
            self._announce()
            self._start_over()
            found = notes.cpu().numpy().astype("<i8")  # Waits for the device.
        if found[:, 0].max() > room:
            return world.gather("the notes of a step", note, as_json=True)
        rows = found[:, 1:, None].view(np.uint8)[..., :_NUMBER_BYTES]
        return [unpacked(row.tobytes()[:length]) for row, length in zip(rows, found[:, 0], strict=True)]


def _grad(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad
