"""Trains a byte-level language model on the CPU in about a third of the memory that a plain loop takes."""

import argparse

import torch
from byte_model import ByteModel, library_text, windows

from lean_trainer import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", default="20MB")
parser.add_argument("--steps", type=int, default=150)
arguments = parser.parse_args()

torch.manual_seed(0)
model = ByteModel(width=64, depth=4, length=96)
loader = windows(library_text(), rows=32, length=96)

result = Trainer(model, budget=arguments.budget, lr=3e-3, device="cpu").fit(loader, steps=arguments.steps)

print(f"The loss fell from {result.losses[0]:.2f} to {result.losses[-1]:.2f} in {result.peak_bytes / 1e6:.1f} MB.")
