"""Holds Ctrl-C and SIGTERM back until the step is whole and saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_NOTICE = b"\nStopping after this step. Press Ctrl-C to stop at once.\n"


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self._before: dict[int, Any] = {}
        self._process = os.getpid()

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Passes the signal on at the end, to whoever would have had it."""
        try:
            for number in (
                (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
            ):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._before[number] = signal.signal(number, self._note)
            yield
        finally:
            for held, handler in self._before.items():
                if signal.getsignal(held) in (self._note, signal.SIG_DFL):  # Unless a hook has set its own.
                    signal.signal(held, handler)
        if self.received is not None:
            self._pass_on(self.received, None)

    def share(self, number: int | None) -> None:
        """Takes another rank's signal for this process's own."""
        if self.received is None and number in self._before:
            self.received = number

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process or (self.received is not None and number == signal.SIGINT):
            self._pass_on(number, frame)
        elif self.received is None:
            self.received = number
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)  # `print` may be what was interrupted.
            # A loader's workers often get the signal too, and torch would then raise in the middle of the step.
            child = getattr(signal, "SIGCHLD", None)
            if child is not None and callable(signal.getsignal(child)):
                self._before[child] = signal.signal(child, signal.SIG_DFL)

    def _pass_on(self, number: int, frame: Any) -> None:
        if not callable(self._before[number]):
            raise SystemExit(128 + number)
        self._before[number](number, frame)
