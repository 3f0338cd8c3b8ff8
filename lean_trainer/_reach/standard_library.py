"""The standard library's holders of state that need more care than a container: queues and caches."""

import functools
import queue
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lean_trainer._reach.origin import origin_of

_CachedFunction = type(functools.cache(len))


def is_users_cache(value: Any) -> bool:
    return type(value) is _CachedFunction and origin_of(getattr(value, "__module__", None)) == "user"


@contextmanager
def kept_empty(caches: Iterable[Any]) -> Iterator[None]:
    """Empties those again that are empty now. What fills one may draw random numbers, which the real step must draw."""
    empty = [cache for cache in caches if not cache.cache_info().currsize]
    try:
        yield
    finally:
        for cache in empty:
            cache.cache_clear()


def is_private_queue(value: Any) -> bool:
    """Whether it is a queue that no other thread may be using. Winding a shared one back would lose items."""
    if not issubclass(type(value), queue.Queue):
        return False
    others = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    for frame, _ in (entry for top in others for entry in traceback.walk_stack(top)):
        module = frame.f_globals.get("__name__")
        if origin_of(module) == "user" or (module == "queue" and frame.f_locals.get("self") is value):
            return False
    return True
