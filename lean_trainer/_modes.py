"""Puts a model in train or eval mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lean_trainer._job import Job


@contextmanager
def train_mode(model: nn.Module) -> Iterator[None]:
    """A model that arrives in eval mode, as a pretrained one does, trains in train mode all the same."""
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    if model.training and base.training:
        yield
        return
    modes = {module: module.training for module in model.modules()}
    model.train()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def eval_mode(job: Job) -> Iterator[None]:
    roots = [*job.roots, *job.guests.candidates().values()]
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, training in modes.items():  # Through `train`, since some layers undo there what `eval` did.
            if module.training != training:
                module.train(training)
                module.training = training
