"""Master bits: what a 16-bit weight lacks of its fp32 value."""

import torch
from torch import Tensor

SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def full_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in SIXTEEN_BITS else dtype


def master_dtype(working: torch.dtype, *, compensated: bool = False) -> torch.dtype:
    """bf16 is the upper half of fp32, so 16 more bits make it exact. fp16 needs a whole copy."""
    if working is not torch.bfloat16:
        return torch.float32
    return torch.int8 if compensated else torch.int16


def carry(turn: int | None) -> int:
    """What is added to the 8 bits that a compensated weight drops.

    It takes each value once in 256 updates, evenly spread, so a step too small for 24 bits arrives on average.
    """
    return 128 if turn is None else turn * 159 % 256


def join(weight: Tensor, master: Tensor) -> Tensor:
    """The fp32 value of a 16-bit weight. If a hook has written to the weight, the hook wins."""
    full = weight.float()
    if master.is_floating_point():
        return torch.where(master.to(weight.dtype) == weight, master, full, out=full)
    full.view(torch.int32).add_(master, alpha=256 if master.dtype is torch.int8 else 1)
    return full.masked_fill_(weight == 0, 0)  # A borrow from zero would give NaN.


def split(full: Tensor, weight: Tensor, master: Tensor, turn: int | None = None) -> None:
    """The reverse of `join`, which uses `full` up."""
    bits = full.view(torch.int32)
    # The lower bits read as a signed number are the error of rounding to the nearest bf16.
    if master.dtype is torch.int16:
        bits.sub_(master.copy_(bits))
    elif master.dtype is torch.int8:
        bits.add_(carry(turn)).bitwise_right_shift_(8)
        bits.sub_(master.copy_(bits)).bitwise_left_shift_(8)
    else:
        master.copy_(full)
    weight.copy_(full)
