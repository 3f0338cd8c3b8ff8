"""The plain PyTorch loop, and the parts of it that the configurations set by hand share."""

import gc
from collections.abc import Callable, Sequence

import torch
from clock import Clock
from torch import Tensor, nn
from workloads import Batch

RATE = 1e-5

#: Makes one update from its batches, and returns the loss.
Step = Callable[[list[Batch]], Tensor]


def run(step: Step, loader: list[Batch], accumulate: int, clock: Clock) -> float:
    for start in range(0, clock.steps * accumulate, accumulate):
        loss = step(loader[start : start + accumulate])
        clock.tick()
    return loss.item()


def with_largest_that_fits(sizes: Sequence[int], train: Callable[[int], None]) -> int:
    for size in sizes[:-1]:
        try:
            train(size)
            return size
        except torch.OutOfMemoryError:
            pass
        gc.collect()
        torch.cuda.empty_cache()
    train(sizes[-1])
    return sizes[-1]


def plain(model: nn.Module, clip_norm: float | None = None) -> Step:
    optimizer = torch.optim.AdamW([p for p in model.cuda().parameters() if p.requires_grad], lr=RATE, fused=True)

    def step(batches: list[Batch]) -> Tensor:
        loss = backward(model, batches)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def backward(model: nn.Module, batches: list[Batch]) -> Tensor:
    """Accumulated batches are text, and each is weighted by the tokens that it predicts."""
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches] if len(batches) > 1 else [1]
    total = 0
    for batch, count in zip(batches, counts, strict=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**{name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()})["loss"]
        loss = loss * (count / sum(counts))
        loss.backward()
        total = total + loss.detach()
    return total
