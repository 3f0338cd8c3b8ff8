"""Takes the model in for one `fit`, `plan` or `evaluate`, and gives it back as it came."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import nn

from lean_trainer._job import Job
from lean_trainer._optim import gradients, placement
from lean_trainer._optim.weights import HOST


@contextmanager
def session(job: Job, *, training: bool, train_mode: bool = True) -> Iterator[None]:
    """After training the model stays on the device if it fits there. Otherwise it goes where it came from."""
    job.release()
    if job.busy:
        raise RuntimeError("fit, plan and verify cannot be called from a hook. Call them before or after fit.")
    job.weights.forget_overwritten()
    job.adopt_new_parameters()
    parameters = job.weights.parameters()
    grads = {} if training else {p: p.grad for p in parameters if p.grad is not None}
    updates = job.updates
    gradients.clear(parameters)
    with job.meter.session(), _train_mode(job.model) if train_mode else nullcontext(), job.guests.visiting():
        try:
            job.busy = True
            yield
        finally:
            job.busy = False
            _hand_back(job, trained=job.updates > updates)
            for parameter, grad in grads.items():
                parameter.grad = grad


def _hand_back(job: Job, *, trained: bool) -> None:
    gradients.clear(job.weights.parameters())
    list(job.arriving_state())
    if job.weights.any_lazy():
        return
    with job.meter.watch(enforce=False):
        for optimizer in job.optimizers():
            placement.park(optimizer)
        largest = max(parameter.numel() for parameter in job.weights.parameters())
        needed = job.weights.bytes_as_arrived() + 4 * largest + job.meter.foreign_bytes()
        stays = job.device if needed <= job.meter.room else HOST
        with suppress(torch.OutOfMemoryError):
            job.weights.hand_back(stays if trained else None)
            return
        job.weights.hand_back(HOST)


@contextmanager
def _train_mode(model: nn.Module) -> Iterator[None]:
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
