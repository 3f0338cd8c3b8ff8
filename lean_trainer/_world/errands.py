"""Work of rank 0 that the others may wait for. No collective serves, since they need not come."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lean_trainer import _torch
from lean_trainer._errors import summary
from lean_trainer._world.launch import timeout

_DONE = "done"
_LINGERING_SECONDS = 5


def run_errand(key: str, work: Callable[[], None]) -> None:
    store, outcome = _torch.rendezvous_store(), _DONE
    try:
        work()
    except BaseException as error:
        outcome = summary(error)
        raise
    finally:
        store.set(key, outcome)
        deadline = time.monotonic() + _LINGERING_SECONDS  # The store may end with this process.
        while store.add(f"{key}/waiting", 0) and time.monotonic() < deadline:
            time.sleep(0.01)


def await_errand(key: str, what: str) -> None:
    store = _torch.rendezvous_store()
    with suppress(dist.DistNetworkError):  # Rank 0's process has ended before this one came.
        store.add(f"{key}/waiting", 1)
        try:
            store.wait([key], timeout())
        except dist.DistError as error:
            raise RuntimeError(
                f"Rank 0 has not come to {what}. Do that on every rank, or on rank 0 alone ({summary(error)})."
            ) from None
        outcome = store.get(key).decode()
        store.add(f"{key}/waiting", -1)
        if outcome != _DONE:
            raise RuntimeError(f"Rank 0 has failed to {what} ({outcome}).")
