"""Calls a trainer's own hooks, and then its callbacks'."""

import functools
from collections import Counter
from contextlib import nullcontext
from typing import Any

from torch import nn

from lean_trainer._job import Job
from lean_trainer._memory.storages import storage_ids
from lean_trainer._reach.inventory import Inventory
from lean_trainer._reach.origin import is_ours
from lean_trainer.callbacks.base import Callback

#: What is no larger is a hook's own bookkeeping. A batch that is sent ahead has a megabyte.
_SMALL_BYTES = 1 << 12


def overrides(instance: object, base: type, name: str) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)


class Hooks:
    """`base` is the class whose hooks do nothing."""

    def __init__(self, trainer: Any, base: type) -> None:
        self._trainer, self._base = trainer, base
        self._job: Job | None = None

    @property
    def callbacks(self) -> list[Callback]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, Callback)]

    def fire(self, hook: str) -> None:
        if self._job and self._job.true_weights.is_hidden:
            self._job.release()  # An earlier hook has left a `predict` unfinished.
        with self._job.true_weights.shown() if self._job else nullcontext():
            getattr(self._trainer, hook)()
            for callback in self._trainer.callbacks:
                getattr(callback, hook)(self._trainer)

    def connect(self, job: Job) -> None:
        """Nobody listening for the gradients leaves the planner more to choose from."""
        self._job, hook = job, "on_before_optimizer_step"
        job.before_update = functools.partial(self.fire, hook) if self.listeners(hook) else None

    def listeners(self, hook: str) -> list[Any]:
        own = [self._trainer] if overrides(self._trainer, self._base, hook) else []
        return own + [callback for callback in self._trainer.callbacks if overrides(callback, Callback, hook)]

    def look_at_state(self, job: Job) -> bool:
        """Finds the weights of which the user keeps aliases. Returns whether no hook can reach a batch.

        A write through NumPy or `.data` leaves no mark, so a batch within a hook's reach must not be sent ahead.
        """
        names = (name for name in vars(Callback) if name.startswith("on_"))
        hooks = (getattr(owner, name) for name in names for owner in self.listeners(name))
        found = Inventory({"hooks": [hook for hook in hooks if not is_ours(hook)]}, job.findings.written)
        loose = [
            t
            for each in (found, *job.reachable())
            for t in each.loose
            if not (isinstance(t, nn.Parameter) or t.grad_fn)
        ]
        shared, weights = storage_ids(loose), job.weights.parameters()
        job.findings.written.aliased = {id(p) for p in weights if not shared.isdisjoint(storage_ids(p))}
        values: list[Any] = [
            *(t for t in found.loose if t.is_cpu and not t.is_nested),
            *found.small_arrays,
            *found.large_arrays,
        ]
        own = set(map(id, weights))
        return not (found.long or any(value.nbytes > _SMALL_BYTES and id(value) not in own for value in values))

    def stateful(self) -> dict[str, Any]:
        """Those with a state for checkpoints, by a name that does not depend on which other kinds there are."""
        found, seen = {}, Counter[str]()
        for owner in (self._trainer, *self._trainer.callbacks):
            if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
                name = "Trainer" if owner is self._trainer else type(owner).__name__
                found[f"{name} {seen[name] + 1}" if seen[name] else name] = owner
                seen[name] += 1
        return found
