"""Keeps watch over the steps: picks a plan for each batch, and finds a leaner one when it fails."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from lean_trainer._audit import Audit
from lean_trainer._batches import Size
from lean_trainer._errors import BudgetError, DoubleBackward, OtherCode, Uninvited, Unsuitable, summary
from lean_trainer._feed import Feed
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._optim.groups import step_additions
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.planner import Leaner, Planner, Wishes
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.split_proof import fails_whole
from lean_trainer._preparation import prepared
from lean_trainer._reach.inventory import Inventory
from lean_trainer._repertoire import Entry, Repertoire
from lean_trainer._step import Outcome, Step
from lean_trainer._world.world import RankFailure, Setback
from lean_trainer.strategies.microbatch import Microbatch

_log = logging.getLogger("lean_trainer")
_MOST_RETRIES = 8
#: A new plan aims this far below the old, so that slowly growing batches do not need one each.
_LEANER = 0.9
_FEW_SHAPES = 3


@dataclass(frozen=True)
class _Need:
    """Why a new plan is needed, and what it should be like."""

    reason: str
    leaner: Leaner | None = None
    preferred: Plan | None = None


class Runner:
    def __init__(
        self, job: Job, planner: Planner, feed: Feed, given: Plan | None, announce: Callable[[Plan, str], None]
    ) -> None:
        self.plan: Plan | None = None
        #: Whether the last step's shapes had all been measured before.
        self.familiar = False
        self.repertoires: dict[object, Repertoire] = {}
        self._job = job
        self._planner = planner
        self._feed = feed
        self._given = given
        self._announce = announce
        self._in_force: tuple[Entry, Step] | None = None
        self._stack = ExitStack()
        self._shapes: set[frozenset[tuple[int, ...]]] = set()
        self._audits: dict[Plan, Audit] = {}
        #: The inventories that the next step starts from, and the model's parts when the first of them was made.
        self._inventories: list[Inventory] = []
        self._parts: tuple[object, list[nn.Module], list[nn.Parameter]] | None = None

    def close(self) -> None:
        self._in_force, self._inventories = None, []
        self._stack.close()

    def suspend(self) -> Callable[[], None]:
        """Takes the plan out of force, and returns what puts it back."""
        entry = self._in_force and self._in_force[0]
        self.close()

        def resume() -> None:
            if entry:  # Where there is no room for it, the next step finds a leaner one.
                with suppress(torch.OutOfMemoryError), self._job.meter.watch(enforce=False):
                    self._put_in_force(entry)
                self._job.weights.reveal()

        return resume

    def begin_with(self, batches: Sequence[Any], plan: Plan) -> None:
        size = self._size_of(batches)
        self._repertoire(size).entries.append(Entry(plan, size, [size]))
        self._take_up(plan, "")

    def settle(self) -> None:
        """Call it before a hook that may read what lives on the host."""
        if self._in_force:
            self._in_force[1].updater.settle()
        if not self._job.weights.is_whole:
            with self._job.meter.watch(enforce=False, familiar=self.familiar):
                self._job.weights.make_whole()

    def step(self, batches: Sequence[Any]) -> Outcome:
        size = self._size_of(batches)
        need = _Need("the model or the kind of batch has changed", preferred=self._given)
        if self._turns_uneven(size):
            self.repertoires.clear()
            need = _Need("the batches vary in shape", preferred=self._given)
        for retries in range(_MOST_RETRIES):
            entry = self._entry_for(batches, size, need)
            step = None
            try:
                self.familiar = entry.steps >= 2 and entry.has_fitted(size)
                with self._job.meter.watch(familiar=self.familiar):
                    known, self._inventories = self._inventories if self._is_in_force(entry) else [], []
                    step = self._put_in_force(entry)
                    if step.passes.audit:
                        step.passes.audit.learning = not entry.steps
                    outcome = step.run(batches, known)
            except (Exception, DoubleBackward, Uninvited, Setback) as error:
                cause = _cause(error, entry.plan, functools.partial(self._is_the_cuts_fault, error, step, batches))
                if cause is None:
                    raise
                if step is not None:
                    _refuse_retry(step, error)
                if isinstance(cause, Uninvited):
                    self._job.guests.admit(cause.module, self._job.meter.budget)
                    cause = OtherCode(str(cause))
                need = self._learn(self._job.world.agree_on(cause), entry, size, retries)
                del cause
            else:
                entry.note_fit(size)
                self._confess_overrun()
                if outcome.skipped is None:
                    self._job.updates += 1
                    self._planner.commit(entry.plan)
                return outcome
            step, known = None, []
            self.close()
            self._job.meter.refresh()
        raise BudgetError(
            f"The step failed under {_MOST_RETRIES} plans in a row, although their trials fitted ({need.reason}). "
            "The weights are those of the last whole update. Raise the budget or free some memory.",
            int(self._job.meter.budget / _LEANER),
        )

    def _is_the_cuts_fault(self, error: BaseException, step: Step | None, batches: Sequence[Any]) -> bool:
        """A whole batch that fails in the same way has a fault of its own. One rank cannot try that alone."""
        if step is None or not step.passes.in_a_piece or step.spoilt or self._job.world.size > 1:
            return False
        return not any(fails_whole(self._job, step.setup, batch, type(error)) for batch in batches)

    def _size_of(self, batches: Sequence[Any]) -> Size:
        """All ranks see the same size, and so make the same choices."""
        return Size.covering(self._job.world.gather("the size of a step", Size.of(list(batches))))

    def _turns_uneven(self, size: Size) -> bool:
        findings = self._job.findings
        if findings.uneven or not link.is_remote(self._job.device):
            return False
        compiled = bool(self._in_force and self._in_force[1].setup._compiler)
        self._shapes |= {
            frozenset(shape for path, shape in size.shapes.items() if path[0] == at)
            for at in range(self._job.accumulate)
        }
        self._shapes.discard(frozenset())
        # A last batch with fewer rows comes once an epoch, and is no reason for kernels that take any shape.
        lengths = {frozenset(shape[1:] for shape in shapes) for shapes in self._shapes}
        findings.uneven = len(self._shapes) > _FEW_SHAPES or (compiled and len(lengths) > 1)
        return findings.uneven and (compiled or (findings.compiles_by_shape and self.plan is not None))

    def _learn(self, error: BaseException, entry: Entry, size: Size, retries: int) -> _Need:
        plan = entry.plan
        if isinstance(error, torch.OutOfMemoryError):
            entry.failed.append(size)
            if not entry.has_fitted(size):
                return self._larger_batch()
            # One failure may be chance, which is no reason to change the numbers.
            steady = plan.predicted_bytes - plan._planning_excess
            leaner = Leaner(int(_LEANER ** (1 + retries) * steady), None if retries else plan.fidelity)
            return _Need("the step ran out of memory", leaner)
        self.repertoires.clear()
        # Such a strategy would notice the next change only in the backward pass, which is too late for a retry.
        rigid = [strategy.name for strategy in plan.strategies if strategy._rigid and not strategy._idle]
        if isinstance(error, OtherCode) and rigid and not plan._retryable:
            error = Unsuitable(rigid[0], "the step's code changes, and its update begins inside backward")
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

    def _repertoire(self, size: Size) -> Repertoire:
        """There is one for all that a plan depends on, beside the batch's size."""
        self._inventories = self._job.reachable()
        if self._parts is None or self._parts[0] is not self._inventories[0].structure:
            modules = list(self._job.weights.modules())
            own = [parameter for module in modules for parameter in module.parameters(recurse=False)]
            self._parts = self._inventories[0].structure, modules, own
        _, modules, own = self._parts
        groups = [group["params"] for optimizer in self._job.optimizers()[:1] for group in optimizer.param_groups]
        trainable = tuple(p.requires_grad for parameters in (own, *groups) for p in parameters)
        modes = tuple(module.training for module in modules)
        additions = step_additions(self._job.optimizer(), *self._job.optimizers()[1:])
        kind = size.kind, trainable, tuple(map(len, groups)), modes, additions
        return self.repertoires.setdefault(kind, Repertoire())

    def _entry_for(self, batches: Sequence[Any], size: Size, need: _Need) -> Entry:
        repertoire = self._repertoire(size)
        if self._job.sharded:
            repertoire.drop_conflicts_with("sharded_state")
        entry = repertoire.choose(size, self.plan._layout if self.plan and link.is_remote(self._job.device) else None)
        if entry is None:
            return self._add(batches, size, need)
        if not entry.confirmed:
            self.close()
            if plan := self._planner.confirm(batches, entry.plan):
                entry.plan, entry.confirmed = plan, True
                self._take_up(plan, "" if self.plan is None else "it is the checkpoint's for such batches")
            elif entry.has_fitted(size):
                repertoire.entries.remove(entry)
                return self._entry_for(batches, size, need)
            else:
                entry.failed.append(size)
                return self._entry_for(batches, size, self._larger_batch())
        if not entry.has_fitted(size) and not entry.plan._retryable:
            # A step that updates inside backward cannot be taken back, so a new size gets a trial first.
            self.close()
            if self._planner.fits(batches, entry.plan):
                entry.fitted.append(size)
                return entry
            entry.failed.append(size)
            return self._entry_for(batches, size, self._larger_batch())
        return entry if self._given else self._faster_than(entry, repertoire, batches, size)

    def _faster_than(self, entry: Entry, repertoire: Repertoire, batches: Sequence[Any], size: Size) -> Entry:
        """A new plan, once the batches or the run's length speak for one."""
        if self._feed.total is None and entry.is_repaid(size, self._feed.served):
            faster = self._add(batches, size, _Need("the run is long enough to try for more speed"))
            faster.failed += entry.failed
            entry.plan = replace(entry.plan, _repaid_from=None)
        elif entry.is_outgrown_by_small(size, repertoire.eagerness):
            faster = self._add(batches, size, _Need("smaller batches"))
            faster.failed.append(entry.planned_for)
        else:
            return entry
        repertoire.put_ahead(faster, entry)
        return faster

    def _add(self, batches: Sequence[Any], size: Size, need: _Need) -> Entry:
        self.close()
        _log.debug("planning: %s", need.reason)
        if self._job.findings.uneven and self._shapes and not self._job.findings.compiled:
            fixed = frozenset.intersection(*(frozenset(chain(*shapes)) for shapes in self._shapes))
            self._job.findings.lengths = frozenset(chain(*size.shapes.values())) - fixed
        plan = self._planner.plan(batches, Wishes(need.preferred, need.leaner, self._feed.steps_to_come()))
        entry = Entry(plan, size, [size])
        self._repertoire(size).entries.append(entry)
        first = "" if need.preferred in (None, plan) else "the given plan does not suit this batch"
        self._take_up(plan, need.reason if self.plan else first)
        return entry

    def _take_up(self, plan: Plan, reason: str) -> None:
        self._job.trained.update(self._job.trainable())
        if plan != self.plan:
            self._announce(plan, reason)
        self.plan = plan

    def _is_in_force(self, entry: Entry) -> bool:
        return self._in_force is not None and self._in_force[0] is entry and not self._in_force[1].updater.reloaded

    def _put_in_force(self, entry: Entry) -> Step:
        if self._in_force is None or not self._is_in_force(entry):
            self.close()
            plan = self.plan = entry.plan
            step = self._stack.enter_context(prepared(self._job, plan.strategies, grain=plan._grain, trial=False))
            if self._job.state.phase is None:  # Otherwise this batch has other passes to come, with their own draws.
                step.look_ahead = self._feed.peek
            if any(strategy._checked for strategy in plan.strategies):
                step.passes.audit = self._audits.setdefault(plan, Audit())
            self._in_force = entry, step
        return self._in_force[1]


def _cause(error: BaseException, plan: Plan, is_the_cuts_fault: Callable[[], bool]) -> BaseException | None:
    """What another plan could avoid. An error of the user's own comes back when the next plan is made."""
    if isinstance(error, RankFailure):
        return None
    if isinstance(error, torch.OutOfMemoryError | Unsuitable | DoubleBackward | Uninvited | OtherCode | Setback):
        return error
    suspects = [strategy for strategy in plan.strategies if strategy._accelerates and not strategy._idle]
    if suspects and isinstance(error, RuntimeError):
        return Unsuitable(suspects[-1].name, f"a step fails under it ({summary(error)})")
    return (
        Unsuitable(Microbatch.name, f"the model fails on a piece ({summary(error)})") if is_the_cuts_fault() else None
    )


def _refuse_retry(step: Step, error: BaseException) -> None:
    if step.committed:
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
