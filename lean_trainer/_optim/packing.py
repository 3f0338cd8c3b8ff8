"""Optimizer state in 8 bits.

A code counts equal steps on a logarithmic scale down from its block's largest magnitude, so a value far below
its neighbours keeps its relative precision. Each block takes the finest step that reaches its smallest value.
Rounding is dithered, or an average that moves by a thousandth an update would never move at all.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: The elements that share their scales, and the fewest that are worth packing.
BLOCK, SMALLEST = 256, 1024
#: The running averages that tolerate 8 bits, and whether each can be negative. A copy of the weights does not.
SIGNED = dict.fromkeys(("exp_avg", "momentum_buffer"), True)
SIGNED |= dict.fromkeys(("exp_avg_sq", "exp_avg_var", "exp_inf", "square_avg", "sum"), False)
#: A step is between 2 ** FINEST and 2 ** COARSEST octaves.
FINEST, COARSEST = -7, -2
TINY = 1e-37
#: Irrational strides, from one element's dither to the next and from one update's.
ACROSS, _ONWARD = 0.7548777, (math.sqrt(5) - 1) / 2


def scales_key(key: str) -> str:
    return f"{key}_scales"


def packed_keys(state: Mapping[str, Any]) -> list[str]:
    return [key for key in SIGNED if scales_key(key) in state]


def scales_shape(elements: int) -> tuple[int, int]:
    """Each block has its largest magnitude and its step."""
    return -(-elements // BLOCK), 2


def phase(updates: int) -> float:
    return updates * _ONWARD % 1


def _in_blocks(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (F.pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK)


def pack(values: Tensor, codes: Tensor, scales: Tensor, *, signed: bool, updates: int) -> None:
    """Writes `codes` and `scales`."""
    levels = 127 if signed else 255
    blocks = _in_blocks(values)
    depth = blocks.abs()
    top, zero = depth.amax(1, keepdim=True), depth < TINY
    depth.log2_().neg_().add_(top.log2()).masked_fill_(zero, 0)
    step = (depth.amax(1, keepdim=True) / (levels - 1)).log2_().ceil_().clamp_(FINEST, COARSEST).exp2_()
    dither = torch.arange(BLOCK, dtype=torch.float32, device=values.device).mul_(ACROSS).add_(phase(updates)).frac_()
    # What is out of range becomes zero in a numerator, and the smallest code in a denominator.
    found = depth.div_(step).neg_().add_(dither).floor_().add_(levels).clamp_(0 if signed else 1, levels)
    found = found.masked_fill_(zero, 0).to(torch.uint8)
    if signed:
        found.add_(blocks < 0, alpha=128)
    codes.view(-1).copy_(found.view(-1)[: codes.numel()])
    scales.copy_(torch.cat([top, step], dim=1))


def unpack(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    levels = 127 if signed else 255
    blocks = _in_blocks(codes)
    values = (blocks & levels).float()
    zero = values == 0
    values.sub_(levels).mul_(scales[:, 1:]).exp2_().mul_(scales[:, :1]).masked_fill_(zero, 0)
    if signed:
        values.copysign_(blocks.view(torch.int8))
    return values.view(-1)[: codes.numel()].view(codes.shape)


def unpacked(state: dict[str, Any], device: torch.device, blocks: Callable = lambda s: s) -> dict[str, Any]:
    """A copy of a parameter's state with fp32 in place of codes. `blocks` picks the scales that go with the codes."""
    plain = dict(state)
    for key in packed_keys(state):
        scales = blocks(plain.pop(scales_key(key)))
        plain[key] = unpack(state[key].to(device), scales.to(device), signed=SIGNED[key])
    return plain
