"""The bytes and the time of an update, with its traffic between ranks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lean_trainer._distributed.ddp import BUCKET_BYTES, NOTE_BYTES
from lean_trainer._distributed.fsdp import blocks_of
from lean_trainer._optim.cpu_adam import buffer_shape
from lean_trainer._optim.layout import Layout
from lean_trainer._planner.costs.time_model import DeviceRates
from lean_trainer._step.job import Job
from lean_trainer._step.setup import Sharding

# For each element, and for each tensor: upcasting a 16-bit weight and downcasting it again, and the same for state.
_UPCAST_TRAFFIC, _UPCAST_LAUNCHES = 60, 16
_PACKING_TRAFFIC, _PACKING_LAUNCHES = 150, 40
# The host's time for a part's kernel, a bucket's copies, a call of the optimizer and a gradient's hook, in operators.
_KERNEL_LAUNCHES, _STREAMING_LAUNCHES, _OPTIMIZER_CALL_LAUNCHES, _HOOK_LAUNCHES = 3, 12, 25, 2
#: The kernel's logarithms make packed state cost about as much as this many more bytes.
_KERNEL_PACKING_TRAFFIC = 8


def fetch_window(sizes: Iterable[int]) -> int:
    """How many bytes of weights may be fetched ahead: two of the larger ordinary ones."""
    ordered = sorted(sizes)
    return 2 * ordered[(len(ordered) - 1) * 3 // 4] if ordered else 0


@dataclass
class Update:
    #: The state on the device with its slots, the state on the host, and what is fetched last.
    resident: int
    streamed: int
    streamed_last: int
    #: The elements that the CPU updates, the bytes that the link is spared by that, and the host's 16-bit buffers.
    cpu_elements: int
    cpu_spared: int
    cpu_buffers: int
    #: The weights on the host: all, those that train, the largest, and how much of them is fetched ahead.
    offloaded_weights: int
    offloaded_trained: int
    offloaded_largest: int
    window: int
    #: The sizes of those that exceed the window, such as a vocabulary's.
    oversized: tuple[int, ...]
    #: The most that the update holds in gradients and temporaries, after backward and inside it.
    after_backward: int
    in_backward: int
    #: The most that its temporaries alone take.
    temporaries: int
    host_seconds: float
    device_seconds: float
    #: What the host takes in addition inside backward.
    hook_seconds: float

    @classmethod
    def of(cls, layout: Layout, rates: DeviceRates) -> "Update":
        sizes = {p: p.numel() * dtype.itemsize for p, dtype in layout.dtypes.items()}
        remaining = sum(sizes[p] for p in layout.parameters if p not in layout.offloaded_weights)
        after = inside = traffic = launches = 0.0
        for bucket, temporary, staged in zip(layout.buckets, layout.temporary_bytes, layout.staged_bytes, strict=True):
            after = max(after, remaining + temporary)
            inside = max(inside, temporary + sum(p.elements * layout.dtypes[p.parameter].itemsize for p in bucket[:-1]))
            is_copied = bool(staged) or not layout.on_cpu.isdisjoint(bucket)
            launches += _OPTIMIZER_CALL_LAUNCHES * (not layout.fused) + _STREAMING_LAUNCHES * is_copied
            for part in bucket:
                parameter = part.parameter
                downcast, packed = parameter in layout.downcast, parameter in layout.packed
                remaining -= sizes[parameter] * (part.last and parameter not in layout.offloaded_weights)
                if layout.fused:
                    stored = 2 * layout.movable_bytes[parameter] + 3 * sizes[parameter]
                    traffic += part.elements * (stored / max(1, parameter.numel()) + packed * _KERNEL_PACKING_TRAFFIC)
                    launches += _KERNEL_LAUNCHES
                else:
                    converting = downcast * _UPCAST_TRAFFIC + packed * _PACKING_TRAFFIC
                    traffic += part.elements * (layout.facts.traffic + converting)
                    launches += 1 if layout.facts.batched else layout.facts.launches
                    launches += downcast * _UPCAST_LAUNCHES + packed * _PACKING_LAUNCHES
        offloaded = [sizes[parameter] for parameter in layout.placement.offloaded_weights]
        # An optimizer that calls a closure holds its temporaries all through those passes.
        standing = max(layout.temporary_bytes, default=0) * layout.facts.needs_closure
        spared = sum(part.share(layout.movable_bytes[part.parameter]) for part in layout.on_cpu)
        weights = [(part.share(sizes[part.parameter]), part.parameter) for part in layout.on_cpu]
        resident = sum(size for size, parameter in weights if parameter not in layout.offloaded_weights)
        return cls(
            layout.resident_bytes + layout.slots * layout.slot_bytes + standing,
            layout.streamed_bytes,
            sum(layout.movable_bytes[last] for last in layout.parameters[-1:] if last in layout.offloaded_state),
            sum(part.elements for part in layout.on_cpu),
            spared + sum(size for size, _ in weights) - 5 * resident // 2,
            2 * math.prod(buffer_shape(layout.on_cpu)) * (1 + bool(resident)),
            sum(offloaded),
            sum(sizes[parameter] for parameter in layout.offloaded_weights),
            max(offloaded, default=0),
            window := fetch_window(offloaded),
            tuple(sorted(size for size in offloaded if size > window)),
            int(after) - standing,
            int(inside) + layout.lag_bytes,
            max(layout.temporary_bytes, default=0) - standing,
            launches * rates.launch,
            traffic / rates.bandwidth,
            _HOOK_LAUNCHES * len(layout.parameters) * rates.launch * rates.asynchronous,
        )


@dataclass(frozen=True)
class Traffic:
    """What the ranks send each other, and the memory for it."""

    #: The time to sum every gradient on all ranks.
    seconds: float
    buffer_bytes: int
    #: The time to gather each sharded weight once.
    gather_seconds: float = 0.0
    #: The most that gathered weights, their gradients and FSDP2's copies of both take in each pass.
    forward_bytes: int = 0
    backward_bytes: int = 0

    @classmethod
    def of(cls, job: Job, dtypes: Mapping[Tensor, torch.dtype], sharding: Sharding | None) -> "Traffic":
        world, shards = job.world, job.weights.shards
        sizes = {p: shards.shape_of(p).numel() * dtype.itemsize for p, dtype in dtypes.items()}
        replicated = sum(sizes[p] for p in job.optim.trainable() if p not in shards.shapes)
        seconds = (1 + replicated / BUCKET_BYTES) * world.latency + replicated / world.bandwidth
        buffers = NOTE_BYTES * world.size + shards.buffer.nbytes
        if sharding is None:
            return cls(seconds, buffers)
        blocks = blocks_of(job.model, shards, sharding.in_root)
        weights = {block: sum(sizes[p] for p in members) for block, members in blocks.items()}
        trained = {block: sum(sizes[p] for p in members if p.requires_grad) for block, members in blocks.items()}
        # A gather or a reduce-scatter moves half of what a sum on all ranks does.
        gather, reduce = (
            len(blocks) * world.latency + sum(each.values()) / world.bandwidth / 2 for each in (weights, trained)
        )
        root, root_trained, copies = weights.pop(None, 0), trained.pop(None, 0), world.size > 1
        largest, largest_trained = max(weights.values(), default=0), max(trained.values(), default=0)
        held = root + (largest if sharding.reshard else sum(weights.values()))
        forward = max(held + 2 * largest * copies, root + root * copies)
        backward = max(
            held + root_trained + largest * copies * sharding.reshard + 2 * largest_trained, root + 2 * root_trained
        )
        return cls(seconds + reduce, buffers, gather, forward, backward)
