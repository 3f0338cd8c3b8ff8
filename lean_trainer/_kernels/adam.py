"""One pass over memory for Adam's whole update, in every format of weights and state.

FlashOptim and torchao have such kernels, but each owns its optimizer and its state's format and place.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lean_trainer._optim import masters, packing

_ROWS = 4
_BLOCK = tl.constexpr(packing.BLOCK)
_FINEST, _COARSEST = tl.constexpr(packing.FINEST), tl.constexpr(packing.COARSEST)
_TINY, _ACROSS = tl.constexpr(packing.TINY), tl.constexpr(packing.ACROSS)


@triton.jit
def _unpack(codes, scales, at, inside, block, has_block, LEVELS: tl.constexpr):
    code = tl.load(codes + at, inside, 0).to(tl.int32)
    top, step = tl.load(scales + 2 * block, has_block, 0.0), tl.load(scales + 2 * block + 1, has_block, 0.0)
    level = code & LEVELS
    value = tl.where(level == 0, 0.0, tl.exp2((level - LEVELS).to(tl.float32) * step) * top)
    return tl.where(code > LEVELS, -value, value)


@triton.jit
def _pack(value, codes, scales, at, inside, block, has_block, dither, LEVELS: tl.constexpr):
    size = tl.abs(value)
    top = tl.max(size, 1, keep_dims=True)
    zero = size < _TINY
    depth = tl.where(zero, 0.0, tl.log2(top) - tl.log2(size))
    fineness = tl.ceil(tl.log2(tl.max(depth, 1, keep_dims=True) / (LEVELS - 1)))
    fineness = tl.minimum(tl.maximum(fineness, _FINEST), _COARSEST)
    level = tl.floor(dither - depth * tl.exp2(-fineness)) + LEVELS
    level = tl.minimum(tl.maximum(level, 0.0 if LEVELS == 127 else 1.0), LEVELS)
    code = tl.where(zero, 0, level.to(tl.int32)) + tl.where(value < 0, 128, 0)
    tl.store(codes + at, code.to(tl.uint8), inside)
    tl.store(scales + 2 * block, top, has_block)
    tl.store(scales + 2 * block + 1, tl.exp2(fineness), has_block)


@triton.jit(do_not_specialize=["carry"])
def _adam(
    weights, master, grads, first, second, first_scales, second_scales, gate, wild, count,
    shrink, decay, rest1, rest2, eps, rate, correction, carry, phase,
    MASTER: tl.constexpr, PACKED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    factor = tl.load(gate)
    if factor == factor:
        block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        place = tl.arange(0, _BLOCK)[None, :]
        at = block * _BLOCK + place
        inside, has_block = at < count, block * _BLOCK < count

        stored = tl.load(weights + at, inside, 0.0)
        weight = stored.to(tl.float32)
        if MASTER == 32:
            full = tl.load(master + at, inside, 0.0)
            weight = tl.where(full.to(stored.dtype) == stored, full, weight)
        elif MASTER > 0:
            low = tl.load(master + at, inside, 0).to(tl.int32) << (16 - MASTER)
            weight = tl.where(weight == 0, 0.0, (weight.to(tl.int32, bitcast=True) + low).to(tl.float32, bitcast=True))

        grad = tl.load(grads + at, inside, 0.0).to(tl.float32)
        finite = tl.abs(grad) < float("inf")
        tl.store(wild, 1.0, tl.min(finite.to(tl.int32)) == 0)
        grad = tl.where(finite, grad, 0.0) * factor + decay * weight

        if PACKED:
            mean = _unpack(first, first_scales, at, inside, block, has_block, 127)
            square = _unpack(second, second_scales, at, inside, block, has_block, 255)
        else:
            mean, square = tl.load(first + at, inside, 0.0), tl.load(second + at, inside, 0.0)
        mean += (grad - mean) * rest1
        square += (grad * grad - square) * rest2
        weight = weight * shrink - rate * mean / (tl.sqrt(square) * correction + eps)

        if PACKED:
            dither = place.to(tl.float32) * _ACROSS + phase
            dither -= tl.floor(dither)
            _pack(mean, first, first_scales, at, inside, block, has_block, dither, 127)
            _pack(square, second, second_scales, at, inside, block, has_block, dither, 255)
        else:
            tl.store(first + at, mean, inside)
            tl.store(second + at, square, inside)
        if MASTER == 32:
            tl.store(master + at, weight, inside)
        elif MASTER > 0:
            bits = weight.to(tl.int32, bitcast=True)
            if MASTER == 8:
                bits = (bits + carry) >> 8 << 8
            low = bits << 16 >> 16
            tl.store(master + at, (low >> (16 - MASTER)).to(master.dtype.element_ty), inside)
            weight = (bits - low).to(tl.float32, bitcast=True)
        tl.store(weights + at, weight.to(stored.dtype), inside)


def adam(
    weight: Tensor,
    master: Tensor | None,
    grad: Tensor,
    moments: tuple[Tensor, Tensor],
    scales: tuple[Tensor, Tensor] | None,
    *,
    gate: Tensor,
    wild: Tensor,
    group: dict[str, Any],
    step: int,
) -> None:
    """Multiplies the gradient by `gate`, and changes nothing if that is NaN.

    A gradient's entry that is not finite counts as zero and sets `wild`. All tensors have one dense layout.
    """
    rate, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
    decoupled = group["decoupled_weight_decay"]
    count = weight.numel()
    _adam[(-(-count // (_ROWS * packing.BLOCK)),)](
        weight, weight if master is None else master, grad, *moments, *(scales or moments), gate, wild, count,
        1 - rate * decay if decoupled else 1.0, 0.0 if decoupled else decay, 1 - beta1, 1 - beta2, float(group["eps"]),
        rate / (1 - beta1**step), (1 - beta2**step) ** -0.5, masters.carry(step), packing.phase(step),
        MASTER=0 if master is None else 8 * master.element_size(), PACKED=scales is not None, ROWS=_ROWS,
    )  # fmt: skip
