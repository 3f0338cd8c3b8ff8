"""What training on several ranks adds to a step, in bytes and in time."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lean_trainer._costs.update import fetch_window
from lean_trainer._job import Job
from lean_trainer._optim.masters import SIXTEEN_BITS, master_dtype
from lean_trainer._ranks.buckets import BUFFERS, buckets_of, buffer_bytes
from lean_trainer._world.courier import spare_bytes

#: At most this share of the sharded weights is fetched ahead, or a shallow model would save nothing.
_WINDOW_SHARE = 1 / 16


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


def request_window(sizes: Iterable[int]) -> int:
    """How many bytes of weights may be on their way from other ranks. Half of it is asked for at a time."""
    listed = list(sizes)
    return min(2 * fetch_window(listed), int(_WINDOW_SHARE * sum(listed)))


@dataclass(frozen=True)
class Shards:
    """The weights that come from their owners for each use."""

    #: The bytes that other ranks own, and those among them that train.
    elsewhere: int
    elsewhere_trained: int
    largest: int
    #: What is fetched ahead, and the courier's own memory.
    buffer_bytes: int
    #: The time to fetch each once, and their share of what trains.
    seconds: float
    share: float

    @classmethod
    def of(cls, job: Job, parameters: Collection[Tensor], dtypes: Mapping[Tensor, torch.dtype]) -> "Shards":
        if not parameters:
            return cls(0, 0, 0, 0, 0.0, 0.0)
        sizes = {parameter: parameter.numel() * dtypes[parameter].itemsize for parameter in parameters}
        others, window, total = job.courier.of_others(parameters), request_window(sizes.values()), sum(sizes.values())
        requests = min(len(sizes), 2 * total / window)
        trained = sum(parameter.numel() for parameter in job.trainable())
        return cls(
            sum(sizes[parameter] for parameter in others),
            sum(sizes[parameter] for parameter in others if parameter.requires_grad),
            max(sizes.values()),
            window + spare_bytes(parameters, job.device),
            # A broadcast moves half of what a sum on all ranks does.
            (len(sizes) + 2 * requests) * job.world.latency + total / job.world.bandwidth / 2,
            sum(parameter.numel() for parameter in parameters if parameter.requires_grad) / max(1, trained),
        )
