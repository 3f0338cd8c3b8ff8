"""The hooks of a callback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lean_trainer.trainer import Trainer


class Callback:
    """Override any of these. They run after the trainer's own hook, and never for a trial or a piece."""

    def on_fit_start(self, trainer: "Trainer") -> None:
        pass

    def on_epoch_start(self, trainer: "Trainer") -> None:
        pass

    def on_before_optimizer_step(self, trainer: "Trainer") -> None:
        """Sees every gradient whole, unscaled and not yet clipped, and may change them."""

    def on_step_end(self, trainer: "Trainer") -> None:
        pass

    def on_epoch_end(self, trainer: "Trainer") -> None:
        pass

    def on_fit_end(self, trainer: "Trainer") -> None:
        pass
