"""What a report is made of. All is numbers and text, so an old report keeps no memory alive."""

from dataclasses import dataclass
from enum import StrEnum

from lean_trainer._memory.meter import Reading

#: All weights count as one thing that copies are of.
THE_WEIGHTS = "the weights"


class Part(StrEnum):
    """What the tensors of a step are, from those that stay to those that pass."""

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


class Why(StrEnum):
    """Why a strategy was taken, or passed over."""

    REQUIRED = "required"
    GIVEN = "given"
    NEEDED = "needed"
    FASTER = "faster"
    EXCLUDED = "excluded"
    FIDELITY = "fidelity"
    CONFLICT = "conflict"
    NOT_NEEDED = "not needed"
    SLOWER = "slower"
    COSTS_MEMORY = "costs memory"
    FAILED = "failed its check"
    UNSUITABLE = "unsuitable"
    NO_EFFECT = "no effect"
    NOT_TRIED = "not tried"


@dataclass(frozen=True)
class Rank:
    rank: int
    device: str
    budget: int
    usage: Reading
    #: A sentence on each process that holds memory on this rank's card and belongs on another.
    strays: tuple[str, ...] = ()


@dataclass(frozen=True)
class Block:
    name: str
    #: The name of its class.
    kind: str
    #: Its activations at the step's peak, and all that it saves in one pass.
    peak_bytes: int
    saved_bytes: int
    recomputed: bool


@dataclass(frozen=True)
class Copies:
    """The 16-bit copies of one thing that are held at once."""

    of: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Verdict:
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
    """What planning knew about one plan. This rank's figures are those of a trial step."""

    trial: Rank
    breakdown: Breakdown
    verdicts: tuple[Verdict, ...]
    curve: tuple[Point, ...]
    notes: tuple[str, ...]

    @property
    def unexplained(self) -> int:
        """By how much the trial's tensors exceeded the predicted ones."""
        return self.trial.usage.tensors - sum(self.breakdown.parts.values())


@dataclass(frozen=True)
class Section:
    """One optimizer's plan. It has no account on a rank that had no rows to profile."""

    phase: str | None
    fidelity: str
    verdicts: tuple[Verdict, ...]
    account: Account | None


@dataclass(frozen=True)
class Figures:
    """The ranks' figures are those of a whole fit if `trained`, and of a trial step otherwise."""

    peak: int
    ranks: tuple[Rank, ...]
    sections: tuple[Section, ...]
    trained: bool
