"""500 steps of widely varying lengths at a tight budget: is every batch trained on, and does the budget hold?"""

import argparse
import os
import random
import sys
import time
from pathlib import Path

import torch
import transformers
from driver import watching

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from lean_trainer import Trainer

ROWS, SHORTEST, LONGEST = 8, 16, 4096


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--budget", default="3GB")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 6, "num_attention_heads": 12}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, use_cache=False, **sizes))
    draw = random.Random(0)
    lengths = [int(SHORTEST * (LONGEST / SHORTEST) ** draw.random()) for _ in range(arguments.steps)]
    batches = (
        {"input_ids": ids, "labels": ids} for ids in (torch.randint(32000, (ROWS, n)) for n in [32, *lengths[1:]])
    )

    trainer = Trainer(model, arguments.budget, fidelity="standard")
    start = time.perf_counter()
    with watching(os.getpid()) as readings:
        trainer.fit(batches)
    updates = {int(state["step"]) for state in trainer.optimizer.state.values()}
    print(
        f"{sum(p.numel() for p in model.parameters()) / 1e6:.0f}M parameters, lengths {min(lengths)} to "
        f"{max(lengths)}: updates of each weight {updates}, driver's peak {max(readings) / 1e9:.2f} GB of "
        f"{trainer.budget / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s"
    )
    return int(updates != {arguments.steps} or max(readings) > trainer.budget)


if __name__ == "__main__":
    sys.exit(main())
