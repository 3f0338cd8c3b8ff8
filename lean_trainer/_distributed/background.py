"""Serves other ranks' requests while this one's own thread is in the user's code, perhaps waiting at a barrier."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

import torch

#: A request seldom comes alone, so the thread looks more often for a while after one.
_IDLE_SECONDS, _BUSY_SECONDS, _BUSY_FOR = 0.05, 0.001, 1.0


class BackgroundServer:
    """`serve` returns whether there was a request. It is called only under `lock`."""

    def __init__(self, serve: Callable[[], bool], lock: threading.RLock, device: torch.device) -> None:
        self._serve, self._lock, self._device, self._on = serve, lock, device, False
        self._updated = torch.cuda.Event() if device.type == "cuda" else None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lean_trainer shards", daemon=True)
        self._thread.start()

    def switch(self, on: bool) -> None:
        with self._lock:
            self._on = on
            if on and self._updated:
                self._updated.record()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        # The user's collective may be holding up the main stream.
        stream, last = torch.cuda.Stream(self._device) if self._updated else None, -_BUSY_FOR
        if stream:
            torch.cuda.set_device(self._device)
        # The main thread meets a failure of the link again at its next message.
        with suppress(RuntimeError), torch.cuda.stream(stream) if stream else nullcontext():
            while not self._closed.wait(_BUSY_SECONDS if time.monotonic() < last + _BUSY_FOR else _IDLE_SECONDS):
                with self._lock:
                    if self._on and stream and self._updated:
                        stream.wait_event(self._updated)
                    if self._on and self._serve():
                        last = time.monotonic()
                        if stream:
                            stream.synchronize()
