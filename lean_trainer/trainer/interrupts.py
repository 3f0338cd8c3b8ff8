"""Holds Ctrl-C and SIGTERM back while a step is half done, and until the run is saved."""

import contextlib
import itertools
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from lean_trainer._core import _torch
from lean_trainer._core.errors import Interrupted

_NOTICE = b"\nStopping. A second signal stops at once, and saves nothing.\n"
#: After a second SIGTERM, the run has this long to hand the model back.
_GRACE_SECONDS = 3.0


class Interrupts:
    """Only a process that is `alone` is cut short. A rank that left its work would leave the others waiting."""

    def __init__(self, *, alone: bool = True) -> None:
        #: The first signal, and the one that all ranks have agreed to stop for.
        self.received: int | None = None
        self._agreed: int | None = None
        self._handlers: dict[int, Any] = {}
        self._alone, self._process, self._signalled = alone, os.getpid(), False
        self._allows: Callable[[FrameType | None], bool] = lambda frame: False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Passes the signal on at the end, to whoever would have had it."""
        is_main = threading.current_thread() is threading.main_thread()
        try:
            for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._handle)
            with _watchdog() if self._handlers.get(signal.SIGTERM) == signal.SIG_DFL else contextlib.nullcontext():
                yield
        finally:
            for held, handler in self._handlers.items():
                if signal.getsignal(held) in (self._handle, signal.SIG_DFL):  # Unless a hook has set its own.
                    signal.signal(held, handler)
        if self.received is not None:
            self._pass_on(self.received, None)

    @contextlib.contextmanager
    def allowed(self, where: Callable[[FrameType | None], bool] | None = None) -> Iterator[None]:
        """A signal raises `Interrupted` inside: anywhere, or in the frames that `where` accepts."""
        outer, self._allows = self._allows, where or (lambda frame: True)
        try:
            if where is None and self._alone and self.received is not None:
                raise Interrupted
            yield
        finally:
            self._allows = outer

    def batches_of(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The loader's batches. A signal cuts the wait for one short."""
        batches = None
        try:
            with self.allowed():
                batches = iter(loader)
            while True:
                with self.allowed():
                    found = list(itertools.islice(batches, 1))
                if not found:
                    return
                yield found.pop()
        except Interrupted:
            _torch.stop_workers(loader, batches)
            raise

    def agree_on(self, number: int | None) -> None:
        """Takes another rank's signal for this process's own."""
        self._agreed = number
        if self.received is None and number in self._handlers:
            self.received = number

    def check(self) -> None:
        if (self.received if self._alone else self._agreed) is not None:
            raise Interrupted

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker.
            self._pass_on(number, frame)
            return
        if self._signalled:  # Another rank's signal does not count, since this one's own may be on its way.
            self._pass_on(number, frame)
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        self._signalled, self.received = True, self.received or number
        with contextlib.suppress(OSError):
            os.write(2, _NOTICE)  # `print` may be what was interrupted.
        # A loader's workers often get the signal too, and torch would then raise in the middle of the step.
        child = getattr(signal, "SIGCHLD", None)
        if child is not None and callable(signal.getsignal(child)):
            self._handlers[child] = signal.signal(child, signal.SIG_DFL)
        if self._alone and self._allows(frame):
            raise Interrupted

    def _pass_on(self, number: int, frame: Any) -> None:
        if not callable(self._handlers[number]):
            raise SystemExit(128 + number)
        self._handlers[number](number, frame)


#: Python writes the number of each signal to this socket as it arrives, before any handler runs.
_wakeup: list[socket.socket] = []


@contextlib.contextmanager
def _watchdog() -> Iterator[None]:
    """Ends the process on a second SIGTERM, also inside a call such as a collective, where no handler gets to run."""
    reader, writer = socket.socketpair()
    left = threading.Event()

    def watch() -> None:
        count = 0
        while count < 2 and (numbers := reader.recv(64)) and not left.is_set():
            count += numbers.count(signal.SIGTERM)
        if not left.wait(_GRACE_SECONDS):
            os._exit(128 + signal.SIGTERM)

    with reader, writer:
        writer.setblocking(False)
        if (taken := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # An event loop depends on it.
            yield
            return
        _wakeup.append(writer)
        thread = threading.Thread(target=watch, name="lean_trainer watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            if _wakeup:  # Not in a forked child.
                _forget_wakeup()
                left.set()
                writer.shutdown(socket.SHUT_WR)
                thread.join()


def _forget_wakeup() -> None:
    if _wakeup:
        _wakeup.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):  # A worker's signals are not the run's.
    os.register_at_fork(after_in_child=_forget_wakeup)
