"""The planner's answer, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._planner.strategy import FIDELITIES, Strategy
from lean_trainer._report.data import Account, Rank, Section, StrategyNote
from lean_trainer._report.report import MemoryReport


def fidelity_of(strategies: tuple[Strategy, ...]) -> str:
    return max((strategy.fidelity for strategy in strategies), key=FIDELITIES.index, default="exact")


@dataclass(frozen=True)
class Price:
    """The fastest plan at another budget and fidelity. `speed` is a multiple of this plan's. None does not fit."""

    budget: int
    fidelity: str
    seconds: float | None
    speed: float | None
    strategies: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The strategies that a step runs under, the peak that a trial of them reached, and a step's time."""

    strategies: tuple[Strategy, ...]
    predicted_bytes: int
    budget: int = 0
    device: str = ""
    bucketing: int = 1
    notes: tuple[str, ...] = ()
    layout: tuple[float, ...] = ()
    #: Whether a step can be retried until its backward pass ends, and whether the budget cost it speed.
    retryable: bool = True
    strained: bool = False
    predicted_seconds: float = 0.0
    #: The part of planning that went into compiling, and into trying what is there for speed.
    compile_seconds: float = 0.0
    prices: tuple[Price, ...] = ()
    #: The length of a run that would repay a strategy for speed which this plan has not tried.
    repaid_from: int | None = None
    #: How much of `predicted_bytes` only planning has needed.
    planning_excess: int = 0
    #: With several optimizers, each one's own plan.
    phases: tuple[tuple[str, "Plan"], ...] = ()
    #: For the report. A checkpoint stores neither.
    account: Account | None = None
    ranks: tuple[Rank, ...] = ()

    @classmethod
    def of_phases(cls, plans: Mapping[str | None, "Plan"]) -> "Plan":
        if None in plans:
            return plans[None]
        by_fidelity = sorted(plans.values(), key=lambda plan: FIDELITIES.index(plan.fidelity))
        return cls(
            tuple({s.name: s for plan in by_fidelity for s in plan.strategies}.values()),
            max(plan.predicted_bytes for plan in plans.values()),
            predicted_seconds=sum(plan.predicted_seconds for plan in plans.values()),
            compile_seconds=sum(plan.compile_seconds for plan in plans.values()),
            phases=tuple((str(phase), plan) for phase, plan in plans.items()),
        )

    def for_phase(self, phase: str | None) -> "Plan | None":
        return dict(self.phases).get(phase or "") if self.phases else self

    @property
    def fidelity(self) -> str:
        return fidelity_of(self.strategies)

    @property
    def memory(self) -> MemoryReport:
        """Where a step's bytes are, and what each strategy saves. Print it, or call `to_html(path)`."""
        return self.report(self.predicted_bytes, self.ranks, trained=False)

    def report(self, peak: int, ranks: tuple[Rank, ...], *, trained: bool) -> MemoryReport:
        plans: Sequence[tuple[str | None, Plan]] = self.phases or [(None, self)]
        sections = tuple(plan.section(phase) for phase, plan in plans if plan.predicted_bytes)
        trials = sorted((s.account.trial for s in sections if s.account), key=lambda trial: trial.usage.peak)
        return MemoryReport(peak, ranks or tuple(() if trained else trials[-1:]), sections, trained)

    def section(self, phase: str | None) -> Section:
        given = tuple(StrategyNote(strategy.name, True, "given", strategy.describe()) for strategy in self.strategies)
        return Section(phase, self.fidelity, self.account.strategies if self.account else given, self.account)

    def identity(self) -> object:
        return tuple(map(repr, self.strategies)), self.bucketing, self.phases

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.identity() == other.identity()

    def __hash__(self) -> int:
        return hash(self.identity())

    def __repr__(self) -> str:
        if self.phases:
            return "\n".join(f"{phase}: {plan}" for phase, plan in self.phases)
        head = f"Plan for {format_bytes(self.budget)} on {self.device}: "
        head += f"predicted peak {format_bytes(self.predicted_bytes)}, {self.fidelity} fidelity"
        head += f", about {_duration(self.predicted_seconds)} a step" * (self.device != "cpu" or bool(self.prices))
        width = max((len(strategy.name) for strategy in self.strategies), default=0)
        chosen = [f"  + {s.name:<{width}}  {s.describe()}".rstrip() for s in self.strategies]
        return "\n".join([head, *chosen, *(f"  {note}" for note in self.notes), *self._price_table()])

    def _price_table(self) -> list[str]:
        rows: dict[int, list[str]] = {}
        for price in self.prices:
            cell = f"{_duration(price.seconds)}, {price.speed:.2f}x" if price.seconds else "does not fit"
            rows.setdefault(price.budget, [format_bytes(price.budget)]).append(cell)
        table = [["budget", *dict.fromkeys(price.fidelity for price in self.prices)], *rows.values()]
        return ["  " + "".join(f"{cell:>18}" for cell in row)[8:] for row in table] if rows else []


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
