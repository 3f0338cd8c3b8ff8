"""Gradient accumulation within one batch."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import ceil

from lean_trainer._core import _torch
from lean_trainer._core.errors import Unsuitable
from lean_trainer._planner.strategy import BuiltInStrategy, CostOrSetup, PlanSituation, Strategy
from lean_trainer._step.setup import StepSetup

_DEFAULT_MICROBATCHES = 4


class Microbatch(BuiltInStrategy):
    """Splits a batch into microbatches of at most `rows` rows, where that is shown to give the same gradient.

    Without `rows`, the planner takes the largest microbatches that fit.
    """

    name = "microbatch"
    training_only = patches_nothing = needs_recheck = True
    conflicts = {"hidden_state": "the loss would run once for each microbatch"}

    def __init__(self, rows: int | None = None) -> None:
        if rows is not None and (not isinstance(rows, int) or rows < 1):
            raise ValueError(f"Microbatch(rows={rows!r}) needs a whole number of rows, at least 1.")
        self.rows = rows
        self.microbatches = 0
        self._min_rows = 1
        self._caveat = ""

    def options(self, situation: PlanSituation) -> Sequence[Strategy]:
        profiled, form, min_rows = situation.profiled, self, situation.facts.min_microbatch_rows
        if stateful := list(map(situation.model.get_submodule, profiled.stateful)):
            if not all(isinstance(module, _torch.NormWithStatistics) for module in stateful):
                culprit = profiled.stateful[0] or "the model"
                raise Unsuitable(self.name, f"{culprit} changes its state in each forward pass")
            caveat = f"{type(stateful[0]).__name__} would take its statistics from each microbatch"
            form, min_rows = self.with_settings(fidelity="any", is_automatic=False, _caveat=caveat), 2
        elif profiled.random:
            caveat = "random draws, such as dropout's, differ from the whole batch's"
            form = self.with_settings(fidelity="standard", _caveat=caveat)
        if profiled.rows < 2 * min_rows and self.rows is None:
            raise Unsuitable(self.name, "the batch has too few rows to split, or no batch dimension; see split_batch")
        sizes, count = set(), 2
        while count < profiled.rows * 2:
            sizes.add(max(min_rows, ceil(profiled.rows / count)))
            count += max(1, count // 4)
        chosen = [self.rows] if self.rows else sorted(sizes, reverse=True)
        return [form.with_settings(rows=n, _min_rows=min_rows, microbatches=ceil(profiled.rows / n)) for n in chosen]

    def default_option(self, options: Sequence[Strategy]) -> Strategy:
        return next((o for o in options if getattr(o, "microbatches", 0) >= _DEFAULT_MICROBATCHES), options[-1])

    def _configure(self, plan: CostOrSetup) -> None:
        plan.microbatch_rows = self.rows

    def _install(self, setup: StepSetup, stack: ExitStack) -> None:
        setup.min_microbatch_rows = max(self._min_rows, setup.facts.min_microbatch_rows)

    def _effect(self) -> str:
        count, rows = self.microbatches, self.rows
        text = f"{count} microbatch{'es' * (count != 1)} of up to {rows} row{'s' * (rows != 1)}" if count else ""
        return f"{text}; {self._caveat}" if self._caveat else text
