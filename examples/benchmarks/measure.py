"""One configuration in a process of its own. `speed.py` starts it and reads its last line."""

import json
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from workloads import WORKLOADS

from lean_trainer import Trainer

STEPS, WARM_UP, RATE = 16, 8, 1e-5


def plain(model: nn.Module, loader: list[Any], ends: list[float]) -> dict[str, Any]:
    model.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    for batch in loader[:STEPS]:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**{name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()})["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return {"loss": loss.item()}


def lean(model: nn.Module, loader: list[Any], ends: list[float], budget: str, fidelity: str) -> dict[str, Any]:
    class Timed(Trainer):
        def on_step_end(self) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
            if self.state.step == STEPS:
                self.stop()

    trainer = Timed(model, budget, lr=RATE, fidelity=fidelity)
    result = trainer.fit(loader)
    names = [strategy.name for strategy in result.plan.strategies]
    return {
        "loss": result.losses[-1],
        "predicted": result.plan.predicted_bytes,
        "budget": trainer.budget,
        "plan": names,
    }


def main(name: str, budget: str = "plain", fidelity: str = "standard") -> None:
    torch.manual_seed(0)
    model, batch = WORKLOADS[name].model(), WORKLOADS[name].batch()
    print("ready", flush=True)
    sys.stdin.readline()  # Models are built side by side, and then measured one at a time.
    loader = [{key: tensor.pin_memory() for key, tensor in batch.items()}] * 10_000
    ends = [time.perf_counter()]
    report = plain(model, loader, ends) if budget == "plain" else lean(model, loader, ends, budget, fidelity)
    durations = [end - start for start, end in pairwise(ends)]
    print(json.dumps({**report, "first": durations[0], "step": statistics.median(durations[WARM_UP:])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
