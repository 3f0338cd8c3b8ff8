"""What the user allows and demands, and which strategies go together."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from torch import nn

from lean_trainer._core.errors import unknown
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.strategy import FIDELITIES, Strategy, named, registered
from lean_trainer._step.job import Job

_TRAIT_NAMES = {
    "accumulate": "accumulate= above 1",
    "whole_parameters": "this optimizer",
    "closure_optimizer": "an optimizer that takes a closure",
    "double_backward": "a loss that is differentiated twice",
    "gradient_hook": "on_before_optimizer_step",
    "graph_optimizer": "an optimizer that differentiates the gradient",
    "hidden_state": "state that cannot be put back",
    "hidden_state_and_norm": "state that cannot be put back",
    "sharded_state": "earlier steps with sharded state",
    "loss_scaling": "fp16's loss scaling",
    "phases": "several optimizers",
    "whole_optimizer": "this optimizer",
}


def traits_of(job: Job, *, with_optimizer: bool = True) -> frozenset[str]:
    """The facts about a run that a strategy's `conflicts` can name."""
    facts = job.optim.facts() if with_optimizer else None
    present = {
        "accumulate": job.options.accumulate > 1,
        "gradient_hook": job.loop.gradient_hook is not None,
        "double_backward": job.facts.double_backward or (facts and facts.needs_graph),
        "hidden_state": job.facts.hidden_state,
        "hidden_state_and_norm": job.facts.hidden_state and (job.options.clip_norm or job.facts.nonfinite_gradients),
        "sharded_state": job.optim.sharded,
        "graph_optimizer": facts and facts.needs_graph,
        "phases": job.phase is not None,
        "alone": not job.world.joined,
        "whole_optimizer": facts and not facts.separable,
        "whole_parameters": facts and not facts.elementwise,
        "closure_optimizer": facts and facts.needs_closure,
    }
    return frozenset(trait for trait, holds in present.items() if holds)


def conflict(strategies: Sequence[Strategy], traits: Collection[str]) -> str | None:
    for strategy in strategies:
        for other, reason in strategy.conflicts.items():
            rivals = (s for s in strategies if s is not strategy and (other == s.name or other in s.implied_traits))
            if (other in traits or any(rivals)) and not (other in strategy.waived_alone and "alone" in traits):
                return f"{strategy.name} conflicts with {_TRAIT_NAMES.get(other, other)}: {reason}"
    return None


def is_within(fidelity: str, level: str) -> bool:
    return FIDELITIES.index(fidelity) <= FIDELITIES.index(level)


@dataclass(frozen=True)
class Constraints:
    fidelity: str
    required: tuple[Strategy, ...]
    optional: tuple[Strategy, ...]
    excluded: frozenset[str]

    @classmethod
    def parse(
        cls, model: nn.Module, fidelity: str, strategies: Iterable[str | Strategy], exclude: Iterable[str]
    ) -> "Constraints":
        if fidelity not in ("auto", *FIDELITIES):
            raise unknown("fidelity", str(fidelity), ("auto", *FIDELITIES))
        required = tuple(map(_as_strategy, [strategies] if isinstance(strategies, str | Strategy) else strategies))
        names = [strategy.name for strategy in required]
        excluded = {getattr(e, "name", e) for e in ([exclude] if isinstance(exclude, str) else exclude)}
        for name in excluded - {*registered, *names}:
            raise unknown("strategy", str(name), registered)
        for strategy in required:
            strategy.check_model(model)
            if strategy.fidelity not in FIDELITIES:
                raise unknown(f"fidelity of {strategy.name}", strategy.fidelity, FIDELITIES)
            if strategy.name in excluded:
                raise ValueError(f"{strategy.name!r} is in both strategies= and exclude=. Remove it from one.")
            if names.count(strategy.name) > 1:
                raise ValueError(f"{strategy.name!r} is in strategies= twice. Keep one.")
        optional = tuple(named(name) for name in registered if name not in {*excluded, *names})
        return cls(fidelity, required, optional, frozenset(excluded))

    def check(self, traits: Collection[str], *, own_optimizer: bool) -> None:
        """Raises if the required strategies contradict each other or the rest of the run."""
        if found := conflict(self.required, traits):
            raise ValueError(f"{found}. Remove one of them, or leave the choice to the planner.")
        for strategy in self.required:
            if self.fidelity != "auto" and not is_within(strategy.fidelity, self.fidelity):
                raise ValueError(
                    f"{strategy.name} has {strategy.fidelity!r} fidelity, which fidelity={self.fidelity!r} rules "
                    f"out. Pass fidelity={strategy.fidelity!r}, or remove the strategy."
                )
            if self.fidelity == "auto" and strategy.replaces_optimizer and own_optimizer:
                raise ValueError(
                    f"{strategy.name} would replace the optimizer that you gave. Remove one of the two, or allow "
                    "it with fidelity='any'."
                )

    def check_plan(self, plan: object) -> None:
        if not isinstance(plan, Plan | None):
            raise TypeError(f"plan= takes what trainer.plan(batch) returned, not {plan!r}.")
        if plan and (problem := self.objection(plan)):
            raise ValueError(f"The given plan contradicts this trainer: {problem}. Leave plan= out to get a new one.")

    def objection(self, plan: Plan) -> str:
        used = {strategy.name for strategy in plan.strategies}
        problems = [f"it lacks the required {s.name}" for s in self.required if s.name not in used]
        problems += [f"it uses the excluded {name}" for name in used & self.excluded]
        if self.fidelity != "auto" and not is_within(plan.fidelity, self.fidelity):
            problems.append(f"its fidelity is {plan.fidelity!r}, below {self.fidelity!r}")
        return problems[0] if problems else ""

    def keeping_as(self, plan: Plan) -> "Constraints":
        """Constraints under which every plan keeps the weights and the state as that one does."""
        fixed = (s.with_settings(is_fixed=True) for s in plan.strategies if s.sets_placement)
        required = (*(s for s in self.required if not s.sets_placement), *fixed)
        return replace(self, required=required, optional=tuple(s for s in self.optional if not s.sets_placement))

    def ways_across_ranks(self, traits: Collection[str]) -> list[Strategy]:
        """The strategies for several ranks that the run may use."""
        if named := [strategy for strategy in self.required if strategy.is_distributed]:
            return named
        return [s for s in self.optional if s.is_distributed and not conflict((*self.required, s), traits)]

    def levels(self) -> list[str]:
        """The levels to search, in order."""
        return ["standard", "compressed", "any"] if self.fidelity == "auto" else [self.fidelity]

    def allows(self, option: Strategy, level: str, *, required: bool) -> bool:
        if self.fidelity != "auto":
            return is_within(option.fidelity, level)
        return option.is_automatic and (required or is_within(option.fidelity, level))


def _as_strategy(given: object) -> Strategy:
    if isinstance(given, str):
        return named(given)
    if isinstance(given, type) and issubclass(given, Strategy):
        return given()
    if not isinstance(given, Strategy):
        raise TypeError(f"strategies= takes names and Strategy instances, not {given!r}.")
    return given
