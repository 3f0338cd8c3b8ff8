"""Finds a run's random number generators by name, and turns their states into plain data and back."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lean_trainer._job import Job
from lean_trainer._optim.groups import layers
from lean_trainer._reach.inventory import GENERATORS
from lean_trainer._reach.snapshot import get_state, set_state


def _held_by(name: str, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}:{key}", value) for key, value in attributes.items() if isinstance(value, GENERATORS))


def of_process() -> dict[str, Any]:
    return {"torch": torch.default_generator, "python": random, "numpy": np.random}


def of_training(job: Job) -> dict[str, Any]:
    found = of_process()
    if job.device.type == "cuda":
        torch.cuda.init()
        found["cuda"] = torch.cuda.default_generators[job.device.index]
    found.update(_held_by("trainer", job.guests.attributes))
    for name, module in job.model.named_modules():
        found.update(_held_by(f"model.{name}", vars(module)))
    for index, layer in enumerate(layer for optimizer in job.optimizers()[:1] for layer in layers(optimizer)):
        found.update(_held_by(f"optimizer.{index}", vars(layer)))
    return found


def states(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: g.get_state().numpy().copy() if isinstance(g, torch.Generator) else get_state(g)
        for name, g in generators.items()
    }


def restore(generators: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in generators.keys() & saved.keys():
        if isinstance(generators[name], torch.Generator):
            with contextlib.suppress(RuntimeError):  # A card's state means nothing to a generator on the CPU.
                generators[name].set_state(torch.from_numpy(saved[name]))
        else:
            set_state(generators[name], saved[name])
