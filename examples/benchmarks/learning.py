"""Does the byte-level model learn its text on a GPU at each fidelity as it does in a plain fp32 loop?"""

import argparse
import contextlib
import functools
import io
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

from processes import Child, Report, find_machine, stay_forkable

stay_forkable()

import torch
import torch._dynamo  # Otherwise every child imports it, with its first optimizer.
import torch.nn.functional as F
from byte_model import ByteModel, library_text, windows
from table import failure, markdown
from torch import Tensor, nn

from lean_trainer import Trainer
from lean_trainer.strategies import Half

WIDTH, DEPTH, LENGTH, ROWS = 256, 4, 128, 32
RATE, WARM_UP, CLIP_NORM, HELD_OUT_BATCHES = 1e-3, 30, 1.0, 40
PLAIN = "plain fp32 loop"
RUNS: dict[str, Callable[[], dict[str, Any]]] = {
    "exact": lambda: {"fidelity": "exact"},
    "standard, bf16": lambda: {"fidelity": "standard", "strategies": ["half"]},
    "standard, fp16": lambda: {"fidelity": "standard", "strategies": [Half(torch.float16)]},
    "compressed": lambda: {"fidelity": "compressed", "strategies": [Half(compensated=True), "state_8bit"]},
    "any, factored": lambda: {"fidelity": "any", "strategies": ["factored_optimizer"]},
    "any, stateless": lambda: {"fidelity": "any", "strategies": ["stateless_optimizer"]},
}
#: They change the speed alone, and take longer to set up than these runs last.
EXCLUDE = ["compile", "cuda_graph"]


def loss_of(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0].cuda()).flatten(0, 1), batch[1].cuda().flatten())


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps))


def plain(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=RATE, fused=True)
    scheduler = schedule(optimizer, steps)
    for batch in itertools.islice(batches, steps):
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def learn(run: str, seed: int, steps: int, budget: str) -> Report:
    text = library_text()
    cut = len(text) * 9 // 10
    torch.manual_seed(seed)
    model, batches, names = ByteModel(WIDTH, DEPTH, LENGTH), windows(text[:cut], ROWS, LENGTH, seed), []
    if run == PLAIN:
        plain(model, batches, steps)
    else:
        options = {"lr": RATE, "clip_norm": CLIP_NORM, "scheduler": lambda built: schedule(built, steps)}
        trainer = Trainer(model, budget, exclude=EXCLUDE, **options, **RUNS[run]())
        with contextlib.redirect_stdout(io.StringIO()):  # Many runs print at once.
            names = [strategy.name for strategy in trainer.fit(batches, steps=steps).plan.strategies]
    model.cuda()
    with torch.no_grad():
        held_out = itertools.islice(windows(text[cut:], ROWS, LENGTH), HELD_OUT_BATCHES)
        loss = torch.stack([loss_of(model, batch) for batch in held_out]).mean().item()
    print(f"{run}, seed {seed}: {loss:.4f}")
    return {"loss": loss, "plan": ", ".join(names)}


def cells(reports: list[Report], references: list[Report]) -> list[str]:
    """The difference is taken seed by seed, since a seed fixes the weights and the data for every run."""
    errors = [failure(report["error"]) for report in reports if "error" in report]
    losses = [report["loss"] for report in reports if "loss" in report]
    pairs = [(a["loss"], b["loss"]) for a, b in zip(reports, references, strict=True) if "loss" in a and "loss" in b]
    plans = [report["plan"] for report in reports if "plan" in report]
    return [
        f"{statistics.fmean(losses):.4f}" if losses else "",
        f"{min(losses):.4f} to {max(losses):.4f}" if losses else "",
        f"{statistics.fmean(loss / reference - 1 for loss, reference in pairs):+.2%}" if pairs else "",
        str(len(losses)),
        "; ".join(dict.fromkeys(plans + errors)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", default="3GB", help="for each run; they all share the GPU")
    parser.add_argument("--timeout", type=float, default=150, help="seconds, after which the table has gaps")
    arguments = parser.parse_args()
    print(find_machine())

    def start(run: str, seed: int) -> Child:
        work = functools.partial(learn, run, seed, arguments.steps, arguments.budget)
        return Child(work, arguments.timeout, threads=1)

    children = {run: [start(run, seed) for seed in range(arguments.seeds)] for run in [PLAIN, *RUNS]}
    reports = {run: [child.finish(watch=False) for child in seeds] for run, seeds in children.items()}
    lines = [[run, *cells(found, reports[PLAIN])] for run, found in reports.items()]
    print("", markdown(["Run", "Held-out loss", "Range", "Against fp32", "Seeds", "Plan"], lines), sep="\n")
    return int(any("error" in report for found in reports.values() for report in found))


if __name__ == "__main__":
    sys.exit(main())
