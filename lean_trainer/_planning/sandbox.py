"""Runs the user's code so that it leaves no trace."""

import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lean_trainer import _batches
from lean_trainer._guards import IndexGuard, WriteGuard
from lean_trainer._inventory import Inventory
from lean_trainer._job import Job
from lean_trainer._optim import gradients
from lean_trainer._snapshot import Snapshot
from lean_trainer.strategies.base import Setup


@dataclass
class Effects:
    """What the code did before it was undone."""

    random: bool = False
    stateful: tuple[str, ...] = ()


@contextmanager
def sandbox(job: Job, setup: Setup, batches: Sequence[Any], *, guarded: bool = True) -> Iterator[Effects]:
    """Without guards it is as fast as a real step, and undoes only what a guarded run has shown."""
    own = [*job.weights.parameters(), *job.weights.others(), *job.guests.tensors()]
    given = [tensor for _, tensor in _batches.tensors(list(batches))]
    guard = WriteGuard([*own, *given])
    # The guard cannot see into compiled code, but the profile has shown what that writes to.
    known = (job.findings.written if setup._compiler or not guarded else {}) | job.own_generators()
    past = Snapshot([Inventory(job.guests.everyone, known)], job.device, known)
    owners = _owners(job)
    guards: list[Any] = [lambda: guard, *([IndexGuard] if job.device.type == "cuda" else [])]
    before = len(setup.forward_contexts)
    setup.forward_contexts.extend(guards * guarded)
    effects = Effects()
    try:
        with warnings.catch_warnings(), job.others_frozen(), job.interruptible():
            warnings.simplefilter("ignore")  # They may be about a cut that is then dropped. A real step gives its own.
            yield effects
    finally:
        del setup.forward_contexts[before:]
        gradients.clear(job.weights.parameters())
        written = {id(tensor) for tensor in (*guard.written, *past.rebound())}
        replaced = owners.keys() - _owners(job).keys()
        effects.random = bool(guard.generators) or past.generators_moved()
        effects.stateful = tuple(dict.fromkeys(name for key, (name, _) in owners.items() if key in written | replaced))
        job.findings.written |= (
            {id(tensor): tensor for tensor in own if id(tensor) in written} | guard.generators | job.own_generators()
        )
        job.findings.copies_batch |= any(id(tensor) in written for tensor in given)
        past.restore()
        guard.restore()


def _owners(job: Job) -> dict[int, tuple[str, Tensor]]:
    modules = job.model.named_modules()
    return {id(t): (name, t) for name, m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))}


def released(error: Exception) -> Exception:
    """The error with its traceback's text, but without the tensors that its frames hold."""
    link: BaseException | None = error
    for _ in range(10):
        if link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
    return error
