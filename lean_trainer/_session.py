"""Takes the model in for one `fit`, `plan` or `evaluate`, and gives it back as it came."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from lean_trainer._job import Job
from lean_trainer._modes import train_mode
from lean_trainer._optim import gradients, placement
from lean_trainer._optim.weights import HOST


@contextmanager
def session(job: Job, *, training: bool, in_train_mode: bool = True) -> Iterator[None]:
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
    with job.meter.session(), train_mode(job.model) if in_train_mode else nullcontext(), job.guests.visiting():
        try:
            job.busy = True
            yield
        finally:
            job.busy = False
            job.reachable.forget()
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
