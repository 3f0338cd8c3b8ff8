"""How do the times of a plan and of a refusal grow with a model's depth? Runs on the GPU if there is one."""

import argparse
import math
import sys
import time
from pathlib import Path

import torch
from table import markdown
from transformers import LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from lean_trainer import BudgetError, Trainer

#: The share of the plain step's peak that each plan gets. A GPU's context comes on top.
SHARE, CONTEXT = 0.3, 10**9
#: A budget that no plan fits.
HOPELESS = 10**5 + CONTEXT * torch.cuda.is_available()


def plan(blocks: int, width: int, length: int) -> list[str]:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "vocab_size": 512}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=blocks, use_cache=False))
    ids = torch.randint(512, (16, length))
    batch = {"input_ids": ids, "labels": ids}
    plain = Trainer(model, fidelity="exact", quiet=True).plan(batch).predicted_bytes
    trainer = Trainer(model, int(SHARE * plain) + CONTEXT * torch.cuda.is_available(), fidelity="standard", quiet=True)
    start = time.perf_counter()
    found = trainer.plan(batch)
    seconds = time.perf_counter() - start
    times = [f"{each:.1f} s" for each in (seconds, *refusal_seconds(model, batch))]
    return [str(blocks), *times, ", ".join(s.name for s in found.strategies)]


def refusal_seconds(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> tuple[float, float]:
    """Of a refusal, and of a plan for the budget that it names."""
    start = time.perf_counter()
    try:
        Trainer(model, HOPELESS, fidelity="standard", quiet=True).plan(batch)
    except BudgetError as error:
        refused = time.perf_counter()
        Trainer(model, error.minimum_bytes, fidelity="standard", quiet=True).plan(batch)
        return refused - start, time.perf_counter() - refused
    return math.nan, math.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()
    width, length = (512, 1024) if torch.cuda.is_available() else (64, 64)
    plan(2, width, length)  # Imports and the machine's rates are paid for once a process.
    lines = [plan(blocks, width, length) for blocks in arguments.blocks]
    print(markdown(["Blocks", "Planning", "A refusal", "Planning for the smallest budget", "Plan"], lines))


if __name__ == "__main__":
    main()
