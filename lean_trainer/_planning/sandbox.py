"""Runs the user's code so that it leaves no trace."""

import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer import _batches, _torch
from lean_trainer._errors import StartOver
from lean_trainer._guards import IndexGuard, WriteGuard
from lean_trainer._job import Job
from lean_trainer._losses.terms import FEW_TERMS
from lean_trainer._memory.storages import by_storage
from lean_trainer._optim import gradients
from lean_trainer._reach.holders import GradientHooks, refill
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.iterators import replaying
from lean_trainer._reach.places import Place, Writes
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer._reach.standard_library import kept_empty
from lean_trainer.strategies.base import Setup

#: So many bytes of arrays are copied for each trial, the smallest first.
_COPIED_BYTES = 32 << 20


@dataclass
class Effects:
    """What the code did before it was undone."""

    random: bool = False
    stateful: tuple[str, ...] = ()
    #: An iterator that it drew from, if any.
    iterator: str = ""
    #: Where it wrote to a tensor or an array of which no step keeps a copy.
    written: tuple[Place, ...] = ()


@contextmanager
def sandbox(job: Job, setup: Setup, batches: Sequence[Any], *, guarded: bool = True) -> Iterator[Effects]:
    """Without guards it is as fast as a real step, and undoes only what a guarded run has shown."""
    effects = Effects()
    with warnings.catch_warnings(), job.others_frozen():
        warnings.simplefilter("ignore")  # They may be about a cut that is then dropped. A real step gives its own.
        with (
            replaying(inventories := job.reachable()) as drawn,
            kept_empty(cache for each in inventories for cache in each.caches),
            _undone(job, setup, batches, effects, guarded=guarded),
            job.interruptible(),
        ):
            yield effects
    effects.iterator = str(drawn[0]) if drawn else ""


@contextmanager
def _undone(job: Job, setup: Setup, batches: Sequence[Any], effects: Effects, *, guarded: bool) -> Iterator[None]:
    written, inventories = job.findings.written, job.reachable()
    insides = job.reachable.insides(inventories) if guarded else {}
    everything = [*inventories, *insides.values()]
    managed = [*job.weights.parameters(), *job.weights.others()]
    registered = [tensor for each in everything for tensor in each.registered]
    given = [tensor for _, tensor in _batches.tensors(list(batches))]
    # Guards cannot see into compiled code, but the profile has shown what that writes to.
    blind = bool(setup._compiler) or not guarded
    past = Snapshot(inventories, job.device, written, values=blind)
    inner = [Snapshot([], job.device, generators=[g for each in insides.values() for g in each.generators])]
    forward_guard = WriteGuard([by_storage(dict.fromkeys([*managed, *registered, *given]))])
    # A hook or a custom function may write in the backward pass too.
    hooked = bool(GradientHooks(job.weights.parameters()).read())
    kept = [each.loose_by_storage for each in everything] + [by_storage(managed if hooked else ())]
    step_guard = WriteGuard(kept)
    guards: list[Any] = [lambda: forward_guard, *([IndexGuard] if job.device.type == "cuda" else [])]
    before, owners = len(setup.forward_contexts), _owners(job)
    setup.forward_contexts.extend(guards * guarded)
    others = {p for each in everything for p in (*each.parameters, *each.loose) if p.requires_grad and p.is_leaf}
    others.difference_update(managed)
    grads = gradients.detach(others)
    changed: dict[int, Any] = {}
    try:
        with ExitStack() as stack:
            if guarded:
                stack.enter_context(_arrays_kept(everything, written, changed))
            if any(kept) and not blind:
                stack.enter_context(step_guard)
            yield
    finally:
        del setup.forward_contexts[before:]
        gradients.clear([*job.weights.parameters(), *others])
        for tensor, grad in grads.items():
            tensor.grad = grad
        changed |= {id(t): t for t in (*forward_guard.written, *step_guard.written, *past.rebound())}
        replaced = owners.keys() - _owners(job).keys()
        generators = forward_guard.generators | step_guard.generators
        effects.random = bool(generators) or any(each.generators_moved() for each in (past, *inner))
        effects.stateful = tuple(dict.fromkeys(n for key, (n, _) in owners.items() if key in changed.keys() | replaced))
        job.findings.copies_batch |= any(id(tensor) in changed for tensor in given)
        written.add(tensor for tensor in changed.values() if not any(tensor is own for own in given))
        written.generators |= generators
        past.vet(changed)
        effects.written = tuple(each.found[key][1] for each in everything for key in changed if key in each.found)
        _restore_insides(insides, written, changed)
        for snapshot in (*inner, past):
            snapshot.restore()
        # Where both have a copy, it is the outer one's that was made first.
        forward_guard.restore()
        step_guard.restore()


def _restore_insides(insides: dict[int, Inventory], written: Writes, tensors: dict[int, Tensor]) -> None:
    """Real steps look only at those long containers, and into those, that have changed here."""
    for key, inside in insides.items():
        if inside.generators or not inside.found.keys().isdisjoint(tensors):
            written.nested.add(key)
        for held in inside.changed():
            (written.containers if id(held.holder) == key else written.nested).add(key)
            refill(held.holder, held.contents)


@contextmanager
def _arrays_kept(inventories: list[Inventory], written: Writes, changed: dict[int, Any]) -> Iterator[None]:
    """No guard sees a write by NumPy, so arrays are copied. A whole data set is made read-only, unless that fails."""
    arrays = [(array, array) for each in inventories for array in each.large_arrays if array.flags.writeable]
    tensors = (
        t for each in inventories if not each.is_thorough for group in each.loose_by_storage.values() for t in group
    )
    views = [(t, view) for t in tensors if (view := _as_array(t)) is not None]
    room, copied, locked = _COPIED_BYTES, [], list[np.ndarray]()
    for owner, array in sorted([*arrays, *views], key=lambda pair: pair[1].nbytes):
        if (room := room - array.nbytes) >= 0 or (owner is array and (owner in written or not written.locks_arrays)):
            copied.append((owner, array, array.copy()))
        elif owner is array:
            locked.append(array)
    for array in locked:
        array.flags.writeable = False
    try:
        yield
    except ValueError as error:
        if not locked or "read-only" not in str(error):
            raise
        written.locks_arrays = False
        raise StartOver from None
    finally:
        for array in sorted(locked, key=lambda array: isinstance(array.base, np.ndarray)):  # A base before its views.
            array.flags.writeable = True
        differing = [(owner, array, copy) for owner, array, copy in copied if array.tobytes() != copy.tobytes()]
        for owner, array, copy in differing:
            written.locks_arrays |= owner not in written
            changed[id(owner)], array[...] = owner, copy


def _as_array(tensor: Tensor) -> np.ndarray | None:
    with suppress(RuntimeError, TypeError), _torch.unobserved(), _torch.without_function_modes():
        return tensor.numpy() if tensor.is_cpu else None
    return None


@contextmanager
def leaving_no_trace(job: Job, *, but: Sequence[nn.Module]) -> Iterator[None]:
    """For a pass that gives these modules their shapes. What it draws for their weights stays drawn."""

    def walk() -> list[Inventory]:
        return [Inventory({"model": job.roots, **job.entry_points}, job.findings.written, set(map(id, but)))]

    with replaying(walk()):
        past = Snapshot(inventories := walk(), job.device, job.findings.written)
        guard = WriteGuard([inventories[0].loose_by_storage, by_storage(inventories[0].registered)])
        try:
            with guard:
                yield
        finally:
            past.restore(generators=False)
            guard.restore()


def forgetting() -> AbstractContextManager[Any]:
    """Around a forward pass that builds its graph, and keeps next to nothing for a backward pass."""

    def forget(tensor: Tensor) -> Tensor:
        if tensor.numel() <= FEW_TERMS or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.detach()
        with _torch.unobserved():
            return tensor.new_zeros(()).expand(tensor.shape)

    return torch.autograd.graph.saved_tensors_hooks(forget, lambda kept: kept)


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
