"""Keeps watch over the steps: picks a plan for each batch, and finds a leaner one when it fails."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from lean_trainer._audit import Audit, OtherCode
from lean_trainer._batches import Size
from lean_trainer._errors import BudgetError, DoubleBackward, Unsuitable
from lean_trainer._job import Job
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.planner import Leaner, Planner
from lean_trainer._planning.sandbox import released
from lean_trainer._step import Outcome, Step, prepared

_MOST_RETRIES = 8
#: A new plan aims this far below the old, so that slowly growing batches do not need one each.
_LEANER = 0.9
#: Batches of half the planned size get a plan of their own once this many have come.
_SMALL_BATCHES = 4
_FEW_SHAPES = 3


@dataclass(frozen=True)
class _Need:
    """Why a new plan is needed, and what it should be like."""

    reason: str
    leaner: Leaner | None = None
    preferred: Plan | None = None


@dataclass(eq=False)
class _Entry:
    """A plan, with what has been learnt about the batches that it can take."""

    plan: Plan
    planned_for: Size
    fitted: list[Size]
    failed: list[Size] = field(default_factory=list)
    steps: int = 0
    small_batches: int = 0

    def has_fitted(self, size: Size) -> bool:
        return any(size.within(known) for known in self.fitted)

    def may_fit(self, size: Size) -> bool:
        return not any(known.within(size) for known in self.failed)

    def note_fit(self, size: Size) -> None:
        self.steps += 1
        if not self.has_fitted(size):
            self.fitted = [*(known for known in self.fitted[-63:] if not known.within(size)), size]


class Runner:
    def __init__(self, job: Job, planner: Planner, given: Plan | None, announce: Callable[[Plan, str], None]) -> None:
        self.plan: Plan | None = None
        #: Whether the last step's shapes had all been measured before.
        self.familiar = False
        self._job = job
        self._planner = planner
        self._given = given
        self._announce = announce
        #: For each kind of step, its plans from the fastest to the leanest.
        self._entries: dict[object, list[_Entry]] = {}
        self._in_force: tuple[_Entry, Step] | None = None
        self._stack = ExitStack()
        self._shapes: set[object] = set()
        self._forgone = 0
        self._audits: dict[Plan, Audit] = {}

    def close(self) -> None:
        self._in_force = None
        self._stack.close()

    def step(self, batches: Sequence[Any]) -> Outcome:
        size = Size.of(list(batches))
        need = _Need("the model or the kind of batch has changed", preferred=self._given)
        if self._turns_uneven(size):
            self._entries.clear()
            need = _Need("the batches vary in shape", preferred=self._given)
        for retries in range(_MOST_RETRIES):
            entry = self._entry_for(batches, size, need)
            step = None
            try:
                self.familiar = entry.steps >= 2 and entry.has_fitted(size)
                with self._job.meter.watch(familiar=self.familiar):
                    step = self._put_in_force(entry)
                    if step.audit:
                        step.audit.learning = not entry.steps
                    outcome = step.run(batches)
            except (torch.OutOfMemoryError, Unsuitable, DoubleBackward, OtherCode) as error:
                if step is not None:
                    _refuse_retry(step, error)
                need = self._learn(error, entry, size, retries)
            else:
                entry.note_fit(size)
                self._confess_overrun()
                if outcome.skipped is None:
                    self._job.updates += 1
                    self._planner.commit(entry.plan)
                return outcome
            del step
            self.close()
            self._job.meter.refresh()
        raise BudgetError(
            f"The step failed under {_MOST_RETRIES} plans in a row, although their trials fitted ({need.reason}). "
            "The weights are those of the last whole update. Raise the budget or free some memory.",
            int(self._job.meter.budget / _LEANER),
        )

    def _turns_uneven(self, size: Size) -> bool:
        findings = self._job.findings
        if findings.uneven or not findings.compiles_by_shape:
            return False
        self._shapes.add(frozenset(size.shapes.values()))
        findings.uneven = len(self._shapes) > _FEW_SHAPES
        return findings.uneven

    def _learn(self, error: BaseException, entry: _Entry, size: Size, retries: int) -> _Need:
        plan = entry.plan
        if isinstance(error, torch.OutOfMemoryError):
            entry.failed.append(size)
            if not entry.has_fitted(size):
                return self._larger_batch()
            # One failure may be chance, which is no reason to change the numbers.
            leaner = Leaner(int(_LEANER ** (1 + retries) * plan.predicted_bytes), None if retries else plan.fidelity)
            return _Need("the step ran out of memory", leaner)
        self._entries.clear()
        if isinstance(error, OtherCode):
            return _Need(str(error), preferred=plan)
        if isinstance(error, Unsuitable):
            self._planner.reject(plan, released(error))
            return _Need(str(error))
        self._job.findings.double_backward = True
        return _Need("the loss now differentiates itself")

    def _confess_overrun(self) -> None:
        """On the CPU an update is counted and never interrupted, so an unforeseen one can pass the budget."""
        meter = self._job.meter
        if meter.peak > meter.budget and self._job.device.type == "cpu":
            warnings.warn(
                "The optimizer took more memory than its measurement foretold, and passed the budget.", stacklevel=4
            )

    def _larger_batch(self) -> _Need:
        return _Need("a larger batch", Leaner(int(_LEANER * self._job.meter.room)))

    def _kind(self, size: Size) -> object:
        """What a plan depends on, beside the batch's size."""
        job = self._job
        groups = [len(group["params"]) for optimizer in job.optimizers()[:1] for group in optimizer.param_groups]
        trainable = tuple(parameter.requires_grad for parameter in job.weights.parameters())
        return size.kind, trainable, tuple(groups), tuple(module.training for module in job.weights.modules())

    def _entry_for(self, batches: Sequence[Any], size: Size, need: _Need) -> _Entry:
        entries = self._entries.get(self._kind(size), [])
        entry = next((entry for entry in entries if entry.may_fit(size)), None)
        if entry is None:
            return self._add(batches, size, need)
        entry = self._worth_switching_to(entry, entries, size)
        if not entry.has_fitted(size) and not entry.plan._retryable:
            # A step that updates inside backward cannot be taken back, so a new size gets a trial first.
            self.close()
            if self._planner.fits(batches, entry.plan):
                entry.fitted.append(size)
                return entry
            entry.failed.append(size)
            return self._entry_for(batches, size, self._larger_batch())
        is_small = 2 * size.elements <= entry.planned_for.elements and entry.plan._strained and not self._given
        entry.small_batches += is_small
        if entry.small_batches == _SMALL_BATCHES:
            entry.small_batches += 1
            faster = self._add(batches, size, _Need("smaller batches"))
            entries.insert(entries.index(entry), entries.pop())
            faster.failed.append(entry.planned_for)
            return faster
        return entry

    def _worth_switching_to(self, fastest: _Entry, entries: list[_Entry], size: Size) -> _Entry:
        """Moving a card's weights and state takes longer than a step, so it waits for a run of batches that gain."""
        layout = self.plan._layout if self.plan and self._job.device.type == "cuda" else fastest.plan._layout
        nearest = next((entry for entry in entries if entry.plan._layout == layout and entry.may_fit(size)), fastest)
        self._forgone = 0 if nearest is fastest else self._forgone + 1
        return fastest if self._forgone >= _SMALL_BATCHES else nearest

    def _add(self, batches: Sequence[Any], size: Size, need: _Need) -> _Entry:
        self.close()
        plan = self._planner.plan(batches, preferred=need.preferred, leaner=need.leaner)
        entry = _Entry(plan, size, [size])
        self._entries.setdefault(self._kind(size), []).append(entry)
        if self.plan is None:
            self._announce(plan, "" if need.preferred in (None, plan) else "the given plan does not suit this batch")
        elif plan != self.plan:
            self._announce(plan, need.reason)
        self.plan = plan
        return entry

    def _put_in_force(self, entry: _Entry) -> Step:
        if self._in_force is None or self._in_force[0] is not entry:
            self.close()
            plan = self.plan = entry.plan
            step = self._stack.enter_context(prepared(self._job, plan.strategies, grain=plan._grain, trial=False))
            if any(strategy._checked for strategy in plan.strategies):
                step.audit = self._audits.setdefault(plan, Audit())
            self._in_force = entry, step
        return self._in_force[1]


def _refuse_retry(step: Step, error: BaseException) -> None:
    if step.updater.committed:
        raise RuntimeError(
            f"The step failed after its update had begun ({error}), so some weights may be one step ahead of the "
            "others. None was stepped twice. Resume from your last checkpoint, with a smaller budget if memory ran out."
        ) from error
    if step.spoilt:
        raise RuntimeError(
            f"The step cannot be retried ({error}): its forward pass changed the batch or a large buffer in place, "
            "which no earlier one had. The weights are those of the last whole update. Call fit again, which will "
            "keep a copy."
        ) from error
