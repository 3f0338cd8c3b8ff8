"""The seams between the engine and the training loop above it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    clip_norm: float | None = None
    #: The most batches that make one update.
    accumulate: int = 1
    #: Whether the loss and the optimizer are the user's own, and not a default.
    own_loss: bool = True
    own_optimizer: bool = True
    #: Whether the user has chosen the default optimizer's rate, and so that optimizer too.
    own_rate: bool = False
    #: Whether the optimizer was built from a name, so that new parameters may join it.
    named_optimizer: bool = False
    #: Whether the optimizer may be built anew before its first update. A user's scheduler would keep the old one.
    rebuilds_optimizer: bool = False
    #: Whether each of several optimizers has a loss of its own.
    takes_turns: bool = False
    #: Whether another library's trainer owns the loop. It has scaled each batch's loss, so an update is for their
    #: plain sum over all ranks. It seeds the ranks too, and its loss may wait for them in a collective.
    hosted: bool = False


class Loop:
    """What the engine asks of a loop. Every member has a default."""

    options = StepOptions()
    #: A loss that has parameters or buffers of its own.
    loss_module: nn.Module | None = None
    #: Where modules beside the model may be kept, such as a teacher, and the metrics of an evaluation.
    attributes: Mapping[str, Any] = {}
    metrics: Mapping[str, Any] = {}
    #: Replace the engine's own ways to move a batch to the device, and to split it.
    move_batch: Callable[[Any], Any] | None = None
    split_batch: Callable[[Any, int], Sequence[Any]] | None = None
    #: Sees the gradients before each update. Without it the planner has more to choose from.
    gradient_hook: Callable[[], None] | None = None
    #: Whether that hook keeps this step's gradients for a later update.
    accumulating = False
    #: Learns after each step which weights it gave a gradient.
    note_reached: Callable[[set[Tensor]], None] | None = None
    #: Whether a long wait, as for a plan, goes unreported.
    quiet = True

    def entry_points(self) -> dict[str, Any]:
        """Where the walk over the state of a step starts, beside the model."""
        return {}

    def unreachable(self) -> Iterable[object]:
        """What that walk may leave out, since no step uses it."""
        return ()

    def weight_copies(self) -> Iterable[Any]:
        """The copies of the weights that a run will keep, for a plan that is made ahead of it."""
        return ()

    def around_trial(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def around_sample(self, batch: Any) -> AbstractContextManager[Any]:
        """Around planning or an evaluation that starts from this batch."""
        return nullcontext()

    def observing(self, observer: Callable[[Any, Any], None] | None) -> AbstractContextManager[Any]:
        """Inside, the loss shows each output and its target to `observer`."""
        return nullcontext()

    def progress(self) -> tuple[int, int | None]:
        """How many steps have begun, and how many there will be, if that is known."""
        return 0, None

    def next_batches(self) -> Sequence[Any]:
        """The next step's batches, if they can be had early. The engine asks while the device is busy."""
        return ()

    def choose_phases(self, names: list[str]) -> Sequence[str]:
        return names

    def enter_phase(self, name: str | None) -> None:
        pass

    def after_update(self, phase: str | None) -> None:
        pass

    def notes(self) -> tuple[str, ...]:
        """Lines for the printed plan."""
        return ()

    def announce(self, plan: str, reason: str) -> None:
        """`reason` says why a new plan was needed, and is empty for the first."""
