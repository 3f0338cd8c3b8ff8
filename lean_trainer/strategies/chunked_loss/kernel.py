"""Cross-entropy that turns a chunk of logits into their gradient in place.

Liger's kernel does the same, but reads its counts on the host and cannot take a padded vocabulary.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _cross_entropy(logits, targets, weights, losses, classes, smoothing, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * WIDTH
    target, weight = tl.load(targets + token), tl.load(weights + token)
    top, total, plain_sum, picked = -1e30, 0.0, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.where(at < classes, tl.load(row + at, at < WIDTH, 0.0).to(tl.float32), -float("inf"))
        higher = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
        picked += tl.sum(tl.where(at == target, values, 0.0))
        if smoothing > 0:
            plain_sum += tl.sum(tl.where(at < classes, values, 0.0))
    norm = top + tl.log(total)
    loss = norm - (1 - smoothing) * picked - smoothing * plain_sum / classes
    tl.store(losses + token, tl.where(weight == 0, 0.0, weight * loss))
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        chance = tl.exp(tl.load(row + at, at < WIDTH, 0.0).to(tl.float32) - norm)
        grad = chance - smoothing / classes - tl.where(at == target, 1 - smoothing, 0.0)
        tl.store(row + at, tl.where(at < classes, weight * grad, 0.0).to(logits.dtype.element_ty), at < WIDTH)


@triton.jit
def _multiply(values, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(values + at, at < count).to(tl.float32) * tl.load(factor)
    tl.store(values + at, product.to(values.dtype.element_ty), at < count)


def multiply(tensor: Tensor, factor: Tensor) -> Tensor:
    """In place and in fp32. torch would round the factor to 16 bits, or take four times as long."""
    if not tensor.is_contiguous():
        return tensor.mul_(factor)
    _multiply[(triton.cdiv(tensor.numel(), 4096),)](tensor, factor, tensor.numel(), BLOCK=4096, num_warps=8)
    return tensor


def cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor, losses: Tensor, classes: int, smoothing: float
) -> None:
    """Writes each token's weighted loss. Columns of `logits` past `classes` are padding, and get no gradient."""
    tokens, width = logits.shape
    block = 8192 if width > 8192 else 1024
    _cross_entropy[(tokens,)](
        logits, targets, weights, losses, classes, float(smoothing), WIDTH=width, BLOCK=block, num_warps=block // 512
    )
