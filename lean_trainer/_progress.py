"""What a run prints: its plans, its skipped steps, and a bar or plain lines."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm

from lean_trainer._memory.sizes import format_bytes

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, done: int, to_come: int | None, *, quiet: bool) -> None:
        self._total, self._quiet = None if to_come is None else done + to_come, quiet
        self._interactive = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._bar: Any = None
        self._done = self._steps = self._reported = done
        self._since = time.perf_counter()
        self._figures = ""

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(text)
        if self._steps == self._done:
            self._since = time.perf_counter()  # Planning is not training speed.

    def report(self, step: int, figures: Mapping[str, Any]) -> None:
        numbers = (f"{name} {value:.4g}" for name, value in figures.items() if isinstance(value, float))
        self.say(f"after step {step}: {', '.join(numbers)}")

    def advance(self, loss: float, peak: int, budget: int) -> None:
        if self._quiet:
            return
        self._steps += 1
        self._figures = f"loss {loss:.4g}, memory {format_bytes(peak)} of {format_bytes(budget)}"
        if self._interactive:
            if self._bar is None:
                self._bar = tqdm(total=self._total, initial=self._done, unit="step", dynamic_ncols=True)
            self._bar.set_postfix_str(self._figures, refresh=False)
            self._bar.update()
        elif self._steps == self._done + 1 or time.perf_counter() - self._since >= _SECONDS_BETWEEN_LINES:
            self._line()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._steps > self._reported:
            self._line()

    def _line(self) -> None:
        now = time.perf_counter()
        speed = (self._steps - self._reported) / max(now - self._since, 1e-9)
        total = f"/{self._total}" if self._total else ""
        print(f"step {self._steps}{total}: {self._figures}, {speed:.3g} step/s", flush=True)
        self._reported, self._since = self._steps, now
