"""The hooks of a callback."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lean_trainer._job import Job
    from lean_trainer._run import Run
    from lean_trainer.trainer import Trainer


class Callback:
    """Override any of these. They run after the trainer's own hook, and never for a trial or a piece.

    A callback with `state_dict()` and `load_state_dict(state)` is part of each checkpoint.
    """

    def on_fit_start(self, trainer: "Trainer") -> None:
        pass

    def on_epoch_start(self, trainer: "Trainer") -> None:
        pass

    def on_before_optimizer_step(self, trainer: "Trainer") -> None:
        """Sees every gradient whole, unscaled and not yet clipped, and may change them."""

    def on_step_end(self, trainer: "Trainer") -> None:
        pass

    def on_validation_end(self, trainer: "Trainer") -> None:
        """The figures are in `trainer.state.metrics`, as "val_loss" and so on."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        pass

    def on_fit_end(self, trainer: "Trainer") -> None:
        pass

    # The library's own callbacks work through the rest, so their order in `callbacks=` does not matter.

    def _serving(self, run: "Run") -> AbstractContextManager[Any]:
        """Around the whole run."""
        return nullcontext()

    def _bytes_to_come(self, job: "Job") -> int:
        """What it will keep on the device in a run."""
        return 0

    def _after_resume(self, run: "Run") -> None:
        pass

    def _before_step(self, run: "Run") -> None:
        pass

    def _after_step(self, run: "Run", *, updated: bool) -> None:
        pass

    def _validating(self, run: "Run") -> AbstractContextManager[Any]:
        """Around a validation and its hooks."""
        return nullcontext()

    def _after_validation(self, run: "Run") -> None:
        pass

    def _at_rest(self, run: "Run", *, last: bool) -> None:
        """Where the run can be saved."""

    def _conclude(self, run: "Run") -> None:
        """After a run that has ended by itself."""
