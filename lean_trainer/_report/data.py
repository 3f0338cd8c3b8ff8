"""What a report is made of. All is numbers and text, so an old report keeps no memory alive."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, TypeVar

from lean_trainer._core.memory.meter import Reading
from lean_trainer._distributed.strays import find_strays
from lean_trainer._step.runtime import Runtime

T = TypeVar("T")
#: Why a strategy is in the plan, why it could not be, and why the planner preferred another plan.
_Taken = Literal["required", "given", "needed", "faster"]
_RuledOut = Literal["excluded", "fidelity", "conflict", "failed its check", "unsuitable", "no effect"]
Why = _Taken | _RuledOut | Literal["not needed", "slower", "costs memory", "not tried"]


class Part(StrEnum):
    """The kinds of tensor in a step, from the longest-lived to the shortest-lived."""

    OTHERS = "other tensors"
    WEIGHTS = "weights"
    STATE = "optimizer state"
    BUFFERS = "transfer buffers"
    STATED = "stated by strategies"
    GRADIENTS = "gradients"
    BATCH = "batch"
    WEIGHT_COPIES = "16-bit copies of weights"
    INPUT_COPIES = "16-bit copies of inputs"
    ACTIVATION_COPIES = "16-bit copies of activations"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"


@dataclass(frozen=True)
class Rank:
    rank: int
    device: str
    budget: int
    usage: Reading
    #: A sentence on each process that holds memory on this rank's GPU and belongs on another.
    strays: tuple[str, ...] = ()


@dataclass(frozen=True)
class Block:
    name: str
    class_name: str
    #: Its activations at the step's peak, and all that it saves in one pass.
    peak_bytes: int
    saved_bytes: int
    recomputed: bool


@dataclass(frozen=True)
class Copies:
    """The 16-bit copies of one tensor, or of all the weights, that are held at once."""

    of: str
    count: int
    bytes: int


@dataclass(frozen=True)
class StrategyNote:
    name: str
    taken: bool
    why: Why
    reason: str
    #: What it adds to the predicted peak, and the factor on a step's time. None where no profile shows that.
    bytes: int | None = None
    time: float | None = None


@dataclass(frozen=True)
class Point:
    """The least budget for some strategies, and their speed as a multiple of this plan's."""

    budget: int
    speed: float
    #: Each one's name, and its form where that differs between the points.
    strategies: dict[str, str]
    chosen: bool = False


@dataclass(frozen=True)
class Timeline:
    """The bytes of each part in each column of a pass, and in the update, where one follows it."""

    series: dict[Part, list[int]]
    #: The first column of the backward pass and of the update, and that of the peak.
    backward: int
    update: int
    peak: int
    passes: int


@dataclass(frozen=True)
class Breakdown:
    """The predicted tensors of a step."""

    moment: str
    parts: dict[Part, int]
    blocks: tuple[Block, ...]
    copies: tuple[Copies, ...]
    on_host: dict[Part, int]
    timeline: Timeline


@dataclass(frozen=True)
class Account:
    """What planning knew about one plan. `trial` is what this rank measured in a trial step."""

    trial: Rank
    breakdown: Breakdown
    strategies: tuple[StrategyNote, ...]
    curve: tuple[Point, ...]
    notes: tuple[str, ...] = ()

    @property
    def unexplained(self) -> int:
        """By how much the trial's tensors exceeded the predicted ones."""
        return self.trial.usage.tensors - sum(self.breakdown.parts.values())


@dataclass(frozen=True)
class Section:
    """One optimizer's plan. It has no account on a rank that had no rows to profile."""

    phase: str | None
    fidelity: str
    strategies: tuple[StrategyNote, ...]
    account: Account | None


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    """With the first and the last."""
    return [items[at] for at in sorted({round(step * (len(items) - 1) / (most - 1)) for step in range(most)}) if items]


def this_rank(runtime: Runtime, usage: Reading) -> Rank:
    return Rank(runtime.world.rank, str(runtime.device), runtime.meter.budget, replace(usage))


def of_fit(runtime: Runtime) -> tuple[Rank, ...]:
    return _gathered(runtime, "the end of a fit", runtime.meter.highest)


def of_trials(runtime: Runtime, accounts: Iterable[Account | None]) -> tuple[Rank, ...]:
    trials = (account.trial.usage for account in accounts if account)
    highest = max(trials, key=lambda usage: usage.peak, default=runtime.meter.highest)
    return _gathered(runtime, "the end of planning", highest)


def _gathered(runtime: Runtime, topic: str, usage: Reading) -> tuple[Rank, ...]:
    own = replace(this_rank(runtime, usage), strays=tuple(find_strays(runtime.world, runtime.device)))
    return tuple(runtime.world.gather(topic, own))
