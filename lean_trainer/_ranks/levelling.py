"""Copies weights and buffers from the rank that has the right ones to all others."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._job import Job
from lean_trainer._memory.storages import is_ordinary
from lean_trainer._optim import values
from lean_trainer._ranks.buckets import BUFFERS, Bucket, buckets_of, buffer_bytes
from lean_trainer._world.world import Group


def share(job: Job, buckets: Sequence[Bucket], memory: Sequence[Tensor]) -> None:
    """Gives every rank each bucket's owner's values. The next bucket is on its way while one is unpacked."""
    world, last = job.world, None
    assert isinstance(world, Group)
    for index, bucket in enumerate([*buckets, None]):
        started = None
        if bucket is not None:
            own = memory[index % BUFFERS]
            for parameter, rows, place in bucket.places(own) if bucket.owner == world.rank else ():
                place.copy_(values.read(job.weights, parameter, rows, job.device))
            started = bucket, own, world.spread(bucket.flat(own).view(torch.uint8), bucket.owner)
        if last is not None:
            world.wait(last[2])
            for parameter, rows, place in last[0].places(last[1]) if last[0].owner != world.rank else ():
                values.write(job.weights, parameter, rows, place)
        last = started


def _ordinary(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list(filter(is_ordinary, dict.fromkeys(tensors)))


def level_ranks(job: Job, *, weights: bool) -> None:
    """Gives every rank rank 0's buffers, and its `weights` too. Those are always given the first time."""
    if job.world.size == 1:
        return
    if job.weights.any_lazy():
        raise ValueError(
            "This rank has no rows in the first step, so its lazy layers have no shapes. Run a batch through the model "
            "on every rank first."
        )
    modules, trained = list(job.weights.modules()), job.trainable() if weights else []
    weights, job.levelled = weights or not job.levelled, True
    persistent = _torch.persistent_buffers(modules)
    buffers = _ordinary(buffer for module in modules for buffer in module.buffers(recurse=False))
    ordinary = [buffer for buffer in buffers if buffer in persistent]
    ordinary += _ordinary([*job.weights.parameters(), *trained]) if weights else []
    # A buffer outside the state may be a cache that has grown with this rank's batches.
    optional = [buffer for buffer in buffers if weights and buffer not in persistent]
    shapes = job.world.gather("the model", [[(t.shape, t.dtype) for t in tensors] for tensors in (ordinary, optional)])
    if any(needed != shapes[0][0] for needed, _ in shapes):
        raise ValueError("The ranks have models of different shapes or formats. Build the same one on each.")
    ordinary += optional if all(each == shapes[0] for each in shapes) else []
    buckets = buckets_of(ordinary, None, job.device)
    with job.meter.watch(enforce=False):
        size = buffer_bytes(buckets)
        share(job, buckets, [torch.empty(size, dtype=torch.uint8, device=job.device) for _ in range(BUFFERS)])
