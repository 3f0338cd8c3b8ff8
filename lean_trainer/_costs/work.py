"""What an operator computes, and what kind of kernel does it."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lean_trainer import _torch

_READING = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


def is_heavy(op: Any) -> bool:
    """Matrix products, convolutions and attention, which a compiler leaves to their libraries."""
    return _torch.op_packet(op) in flop_registry


def is_cast(op: Any) -> bool:
    return _torch.op_name(op) == "_to_copy"


def waits_for(device: torch.device, op: Any, inputs: Sequence[Tensor], args: Any, kwargs: Any, result: Any) -> bool:
    """Whether the host stops until the device has caught up: for a value, for a shape, or for a blocking copy."""
    name, places = _torch.op_name(op), {tensor.device for tensor in inputs}
    if name in ("_to_copy", "copy_"):
        places.add(result.device)
        return device in places and len(places) > 1 and not (kwargs.get("non_blocking") or any(args[2:]))
    if device not in places:
        return False
    if name == "index":
        return any(tensor.dtype is torch.bool for tensor in inputs[1:])
    return name == "lift_fresh" or any(tag in _READING for tag in op.tags)


def flops_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    name = _torch.op_name(op)
    if name.startswith("_scaled_dot_product"):  # torch's formula refuses grouped heads.
        backward = name.endswith("backward")
        query, key = args[backward], args[backward + 1]
        return (10 if backward else 4) * query.numel() * key.shape[-2]
    if is_heavy(op):
        with suppress(Exception):
            return float(flop_registry[_torch.op_packet(op)](*args, **kwargs, out_val=result))
    return 0.0


def kind_of(op: Any, inputs: Sequence[Tensor]) -> Hashable:
    """Operators of one kind come about equally close to the machine's rates."""
    if not inputs:
        return op, None, False, False
    largest = max(inputs, key=Tensor.numel)
    plain = not largest.is_nested and not largest.is_sparse and largest.ndim > 1
    channels_last = plain and largest.ndim > 3 and largest.stride(1) == 1 < largest.shape[1]
    unaligned = is_heavy(op) and any(length % 8 for t in inputs if t.ndim == 2 for length in t.shape)
    return op, largest.dtype, channels_last, unaligned
