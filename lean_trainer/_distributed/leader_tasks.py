"""Work of rank 0 that the others may wait for. It goes through the store, since they need not come."""

import datetime
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lean_trainer._core import _torch
from lean_trainer._core.errors import summary, warn

_DONE, _LEFT = "done", "lean_trainer/left"
_PATIENCE_SECONDS, _POLL_SECONDS = 5, 0.002


class LeaderTasks:
    """Tasks are numbered anew at each `moment`, so that one which a rank has missed does not mislead it for good."""

    def __init__(self, timeout: datetime.timedelta) -> None:
        self._seen, self._seconds, self._store = Counter[int](), timeout.total_seconds(), _torch.rendezvous_store()

    def _next_key(self, moment: int) -> str:
        return f"lean_trainer/task/{moment}/{self._seen[moment]}"

    def run(self, moment: int, what: str, work: Callable[[], None]) -> None:
        store, key, outcome = self._store, self._next_key(moment), _DONE
        self._seen[moment] += 1
        store.set(f"{key}/name", ascii(what))
        try:
            work()
        except BaseException as error:
            outcome = summary(error)
            raise
        finally:
            store.set(key, outcome)
            deadline = time.monotonic() + _PATIENCE_SECONDS  # The store may end with this process.
            while store.add(f"{key}/waiting", 0) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def leave(self) -> None:
        """Rank 0's process is ending."""
        with suppress(dist.DistError):
            self._store.set(_LEFT, _DONE)

    def wait_for(self, moment: int, what: str, meanwhile: Callable[[], bool]) -> None:
        """Passes over the tasks that rank 0 has run alone."""
        with suppress(dist.DistNetworkError):  # Rank 0's process has ended before this one came.
            while (done := self._wait_for_next(moment, what, meanwhile)) != ascii(what):
                if done is None:
                    warn(f"Rank 0 has ended, and did not {what}.")
                    return

    def _wait_for_next(self, moment: int, what: str, meanwhile: Callable[[], bool]) -> str | None:
        store, key, deadline = self._store, self._next_key(moment), time.monotonic() + self._seconds
        store.add(f"{key}/waiting", 1)
        while not store.check([key]):
            if store.check([_LEFT]) and not store.check([key]):
                return None
            if time.monotonic() > deadline:
                raise RuntimeError(f"Rank 0 has not come to {what}. Give every rank the same path, or do it on rank 0.")
            if not meanwhile():
                time.sleep(_POLL_SECONDS)
        self._seen[moment] += 1
        name, outcome = (store.get(each).decode() for each in (f"{key}/name", key))
        store.add(f"{key}/waiting", -1)
        if outcome != _DONE and name == ascii(what):
            raise RuntimeError(f"Rank 0 has failed to {what} ({outcome}).")
        return str(name)
