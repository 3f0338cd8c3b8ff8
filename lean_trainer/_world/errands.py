"""Work of rank 0 that the others may wait for. No collective serves, since they need not come."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lean_trainer import _torch
from lean_trainer._errors import summary
from lean_trainer._world.launch import timeout

_DONE = "done"
_PATIENCE_SECONDS = 5


class Errands:
    """They are numbered anew at each `moment`, so that one which a rank has missed does not mislead it for good."""

    def __init__(self) -> None:
        self._seen = Counter[int]()

    def _next_key(self, moment: int) -> str:
        return f"lean_trainer/errand/{moment}/{self._seen[moment]}"

    def run(self, moment: int, what: str, work: Callable[[], None]) -> None:
        store, key, outcome = _torch.rendezvous_store(), self._next_key(moment), _DONE
        self._seen[moment] += 1
        store.set(f"{key}/begun", ascii(what))
        try:
            work()
        except BaseException as error:
            outcome = summary(error)
            raise
        finally:
            store.set(key, outcome)
            deadline = time.monotonic() + _PATIENCE_SECONDS  # The store may end with this process.
            while store.add(f"{key}/waiting", 0) and time.monotonic() < deadline:
                time.sleep(0.01)

    def wait_for(self, moment: int, what: str) -> None:
        """Another errand may be one that rank 0 has run alone, or this one under another name."""
        with suppress(dist.DistNetworkError):  # Rank 0's process has ended before this one came.
            while (other := self._wait_for_next(moment, what)) != ascii(what):
                if not self._has_begun(moment):
                    warnings.warn(f"Rank 0 was to {other}, so this rank does not wait for it to {what}.", stacklevel=4)
                    return

    def _has_begun(self, moment: int) -> bool:
        store, deadline = _torch.rendezvous_store(), time.monotonic() + _PATIENCE_SECONDS
        while not (begun := store.check([f"{self._next_key(moment)}/begun"])) and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(begun)

    def _wait_for_next(self, moment: int, what: str) -> str:
        store, key = _torch.rendezvous_store(), self._next_key(moment)
        store.add(f"{key}/waiting", 1)
        try:
            store.wait([key], timeout())
        except dist.DistError as error:
            raise RuntimeError(
                f"Rank 0 has not come to {what}. Do that on every rank, or on rank 0 alone ({summary(error)})."
            ) from None
        self._seen[moment] += 1
        name, outcome = (store.get(each).decode() for each in (f"{key}/begun", key))
        store.add(f"{key}/waiting", -1)
        if outcome != _DONE and name == ascii(what):
            raise RuntimeError(f"Rank 0 has failed to {what} ({outcome}).")
        return str(name)
