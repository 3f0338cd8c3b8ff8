"""Saves the run as it goes."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lean_trainer import _checks
from lean_trainer._saving import checkpoint, folder
from lean_trainer.callbacks.base import Callback

if TYPE_CHECKING:
    from lean_trainer._run import Run


class SaveCheckpoints(Callback):
    """Writes all that `fit(resume=folder)` needs: every so many steps, at the end, and on Ctrl-C or SIGTERM.

    The newest `keep` stay, or all of them with None.
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 100, keep: int | None = 2) -> None:
        self.folder = _checks.as_path("SaveCheckpoints' folder", folder)
        _checks.check_count("every", every)
        if keep is not None:
            _checks.check_count("keep", keep)
        self.every, self.keep = every, keep

    @contextmanager
    def _serving(self, run: "Run") -> Iterator[None]:
        with folder.staging(self.folder, "a checkpoint", "Nothing has been trained yet.", run.job.world):
            pass
        run.feed.remembers = True
        self._step, self._mark = run.job.state.step, run.mark
        yield

    def _before_step(self, run: "Run") -> None:
        if not run.losses:
            run.changes.begin()

    def _after_step(self, run: "Run", *, updated: bool) -> None:
        if len(run.losses) == 1:  # Better now than at the first checkpoint.
            for name, owner in run.hooks.stateful().items():
                checkpoint.own_state(name, owner.state_dict(), {})

    def _at_rest(self, run: "Run", *, last: bool) -> None:
        step = run.job.state.step
        unsaved = run.mark != self._mark and (run.losses or step != self._step)
        if unsaved and (last or (step != self._step and step % self.every == 0)):
            run.job.release()
            run.stepper.settle()
            with run.job.meter.watch(enforce=False):
                write = functools.partial(checkpoint.write, run)
                folder.add(self.folder, run.job.world, run.job.name, step, write, keep=self.keep, since=self._step)
            self._step, self._mark = step, run.mark
