"""The hooks of a callback, and the way to those of a trainer and its callbacks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from lean_trainer._core.state.holders import is_ours
from lean_trainer.engine import WeightCopy

if TYPE_CHECKING:
    from lean_trainer.trainer.fit_loop import FitLoop
    from lean_trainer.trainer.trainer import Trainer


class Callback:
    """Override any of these. They run after the trainer's own hook, and never for a trial or a microbatch.

    A callback with `state_dict()` and `load_state_dict(state)` is part of each checkpoint.
    """

    def on_fit_start(self, trainer: "Trainer") -> None:
        """Before planning."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Also when a run resumes in the middle of an epoch."""

    def on_before_optimizer_step(self, trainer: "Trainer") -> None:
        """Sees every gradient whole, unscaled and not yet clipped, and may change them."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """After each step, skipped or not."""

    def on_validation_end(self, trainer: "Trainer") -> None:
        """The metrics are in `trainer.state.metrics`, as "val_loss" and so on."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """Also after an epoch that is cut short."""

    def on_fit_end(self, trainer: "Trainer") -> None:
        """After the model has been handed back."""


class FitPlugin(Callback):
    """A callback of this library. It has hooks of its own, so that its place in `callbacks=` does not matter."""

    #: Whether the loop must keep track of all that a checkpoint needs.
    saves_checkpoints = False

    def weight_copies(self) -> list[WeightCopy]:
        """Those that it will keep in a run."""
        return []

    def state_to_store(self) -> Any:
        """As `state_dict`. Of a copy of a sharded weight it has this rank's rows, under the weight's name."""
        return self.state_dict()  # type: ignore[attr-defined]

    def adopt_state(self, state: Any) -> None:
        """As `load_state_dict`, for tensors that need no copy."""
        self.load_state_dict(state)  # type: ignore[attr-defined]

    def around_fit(self, fit: "FitLoop") -> AbstractContextManager[Any]:
        return nullcontext()

    def around_validation(self, fit: "FitLoop") -> AbstractContextManager[Any]:
        """`after_validation` and `on_validation_end` run inside too."""
        return nullcontext()

    def after_resume(self, fit: "FitLoop") -> None:
        pass

    def before_step(self, fit: "FitLoop") -> None:
        pass

    def after_step(self, fit: "FitLoop", *, updated: bool) -> None:
        pass

    def after_validation(self, fit: "FitLoop") -> None:
        pass

    def at_safe_point(self, fit: "FitLoop", *, last: bool) -> None:
        """The step's hooks and its validation have run, so a checkpoint would be whole."""

    def after_fit(self, fit: "FitLoop") -> None:
        """After a run that has ended without an error or a signal."""


def overrides(instance: object, base: type, name: str) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)


class Hooks:
    """`base` is the class `Trainer`. The callbacks are looked up each time, since the user may add to them."""

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer, self._base = trainer, base

    @property
    def plugins(self) -> list[FitPlugin]:
        return [callback for callback in self.trainer.callbacks if isinstance(callback, FitPlugin)]

    def overrides(self, method: str) -> bool:
        return overrides(self.trainer, self._base, method)

    def call(self, hook: str) -> None:
        getattr(self.trainer, hook)()
        for callback in self.trainer.callbacks:
            getattr(callback, hook)(self.trainer)

    def listeners(self, hook: str) -> list[Any]:
        own = [self.trainer] if self.overrides(hook) else []
        return own + [callback for callback in self.trainer.callbacks if overrides(callback, Callback, hook)]

    def of_user(self) -> Iterator[Callable[..., Any]]:
        names = (name for name in vars(Callback) if name.startswith("on_"))
        return (hook for name in names for owner in self.listeners(name) if not is_ours(hook := getattr(owner, name)))

    def stateful(self) -> dict[str, Any]:
        """The trainer and the callbacks that have a state, by their names in a checkpoint: "EMA", "EMA 2" and so on."""
        found, seen = {}, Counter[str]()
        for owner in (self.trainer, *self.trainer.callbacks):
            if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
                name = "Trainer" if owner is self.trainer else type(owner).__name__
                found[f"{name} {seen[name] + 1}" if seen[name] else name] = owner
                seen[name] += 1
        return found
