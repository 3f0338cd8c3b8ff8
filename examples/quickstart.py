"""`lean-trainer run quickstart` in Python: a byte-level language model in a third of a plain loop's memory."""

import argparse

import torch

from lean_trainer import Trainer
from lean_trainer.builders import byte_data, byte_lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", default="20MB")
parser.add_argument("--steps", type=int, default=60)
arguments = parser.parse_args()

torch.manual_seed(0)
model = byte_lm(width=64, depth=4, length=96)
loader = byte_data(batch_size=32, length=96)

result = Trainer(model, budget=arguments.budget, lr=3e-3, device="cpu").fit(loader, steps=arguments.steps)

print(f"The loss fell from {result.losses[0]:.2f} to {result.losses[-1]:.2f} in {result.peak_bytes / 1e6:.1f} MB.")
