"""Does the byte-level model learn its text on a GPU as it does in a plain loop, in bf16 and in fp16?"""

import argparse
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

from byte_model import ByteModel, library_text, windows

from lean_trainer import Trainer
from lean_trainer.strategies import Autocast, Half

WIDTH, DEPTH, LENGTH, ROWS = 512, 8, 256, 64
RATE, WARM_UP = 1e-3, 30


def loss_of(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0].cuda()).flatten(0, 1), batch[1].cuda().flatten())


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps))


def plain(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype, steps: int) -> str:
    torch.cuda.reset_peak_memory_stats()
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=RATE, fused=True)
    scheduler = schedule(optimizer, steps)
    scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
    for batch in itertools.islice(batches, steps):
        with torch.autocast("cuda", dtype):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    return f"plain loop | {torch.cuda.max_memory_reserved() / 1e9:.2f} GB without the context"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--budget", default="2.4GB")
    arguments = parser.parse_args()
    text = library_text()
    cut = len(text) * 9 // 10
    held_out = list(itertools.islice(windows(text[cut:], ROWS, LENGTH), 10))
    rows = []
    for dtype, precision in itertools.product((torch.bfloat16, torch.float16), (None, Autocast, Half)):
        torch.manual_seed(0)
        model, batches = ByteModel(WIDTH, DEPTH, LENGTH), windows(text[:cut], ROWS, LENGTH)
        if precision is None:
            row = plain(model, batches, dtype, arguments.steps)
        else:
            options = {
                "lr": RATE,
                "clip_norm": 1.0,
                "scheduler": lambda built: schedule(built, arguments.steps),
            }
            trainer = Trainer(model, arguments.budget, strategies=[precision(dtype)], fidelity="standard", **options)
            result = trainer.fit(batches, steps=arguments.steps)
            row = f"{', '.join(s.name for s in result.plan.strategies)} | {result.peak_bytes / 1e9:.2f} GB"
        with torch.no_grad():
            loss = torch.stack([loss_of(model.cuda(), batch) for batch in held_out]).mean()
        model.cpu()
        rows.append(f"| {str(dtype).removeprefix('torch.')} | {row} | {loss:.3f} |")
    print("\n| Format | Run | Peak | Held-out loss |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
