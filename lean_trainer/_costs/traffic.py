"""What training on several ranks adds to a step, in bytes and in time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lean_trainer._job import Job
from lean_trainer._optim.masters import SIXTEEN_BITS, master_dtype
from lean_trainer._ranks.buckets import BUFFERS, buckets_of, buffer_bytes


@dataclass(frozen=True)
class Traffic:
    buffer_bytes: int
    #: The time to sum every gradient on all ranks.
    seconds: float
    #: This rank's share of the gradients, and the master bits that it keeps for other ranks' weights.
    share: float
    other_masters: int

    @classmethod
    def of(cls, job: Job, parameters: Sequence[Tensor], dtypes: Mapping[Tensor, torch.dtype]) -> "Traffic":
        buckets, own = buckets_of(parameters, None, job.device), set(job.owned(parameters))
        total = sum(bucket.elements * bucket.dtype.itemsize for bucket in buckets)
        others = (p for p in parameters if p not in own and dtypes[p] in SIXTEEN_BITS)
        return cls(
            BUFFERS * buffer_bytes(buckets),
            len(buckets) * job.world.latency + total / job.world.bandwidth,
            sum(p.numel() for p in own) / max(1, sum(p.numel() for p in parameters)),
            sum(p.numel() * master_dtype(dtypes[p]).itemsize for p in others),
        )
