"""Runs batches forward inside the budget: in pieces where that is shown to be sound, and in leaner ways after that."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from lean_trainer._batches import Size, map_leaves
from lean_trainer._errors import BudgetError, DoubleBackward, StartOver, Uninvited, summary
from lean_trainer._evaluation.setups import Way, in_force, ways
from lean_trainer._forward import Forward
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.terms import terms_of
from lean_trainer._losses.weighting import Weighting
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.repeatability import Repeater
from lean_trainer._planning.row_flow import WithoutChance
from lean_trainer._planning.rules import Rules
from lean_trainer._planning.sandbox import released, sandbox
from lean_trainer._planning.split_proof import Lab
from lean_trainer._reach.rewinding import Rewinder
from lean_trainer._reach.snapshot import Snapshot
from lean_trainer.strategies.base import Setup

#: Added to the budget that a card cannot try.
_GUESS = 1.25


class Task(ABC):
    """What is made of the passes. `has_loss` says that only the loss must be whole, and not the logits."""

    name: str
    has_loss: bool

    @abstractmethod
    def compute(self, batch: Any) -> Loss:
        """Runs inside a forward pass, perhaps more than once."""

    def adapts_to(self, error: RuntimeError) -> bool:
        """Whether the next pass may do better."""
        return False

    def must_repeat(self, loss: Loss) -> Callable[[], None] | None:
        """What to do between undoing this pass and running it again, if it does not count."""
        return None

    @abstractmethod
    def take(self, loss: Loss, rows: int, weighting: Weighting | None, *, piece: bool) -> None:
        """Is given each pass that counts, in the order of the rows."""

    @abstractmethod
    def difference(self, whole: Any, pieces: Sequence[Any], run: Callable[[Any, "Task", bool], None]) -> float:
        """How far the result for the pieces is from that for their whole. `run` gives a batch to a task."""


@dataclass
class _Study:
    """What is known of one kind of batch."""

    weighting: Weighting | None = None
    #: Why it cannot be cut, or else the fewest rows of a piece. Both are unset until a batch does not fit.
    obstacle: str = ""
    smallest: int = 0


class Inference:
    def __init__(self, job: Job, rules: Rules, plan: Plan | None, phase: str | None, task: Task) -> None:
        self.task = task
        self._job, self._rules, self._plan, self._phase = job, rules, plan, phase
        # cuDNN's attention would compile a kernel for each shape.
        self._findings = replace(job.findings_of(phase), uneven=True, weighting=None, spares_cache=False)
        self._forgetful = not self._findings.double_backward
        self._ways: list[Way] = []
        self._stack = ExitStack()
        self._setup: Setup | None = None
        self._studies: dict[object, _Study] = {}
        self._too_large = math.inf
        #: Whether the loss has had several terms, whose values are then recorded.
        self._records = False
        self._rewinder: Rewinder | None = None

    def close(self) -> None:
        self._setup = None
        self._stack.close()

    def run(self, batch: Any) -> None:
        job = self._job
        with job.phase(self._phase):
            job.findings = self._findings
            batch = map_leaves(_outside_inference_mode, batch)
            pending, self._rewinder = [batch], None
            while pending:
                try:
                    pending[:1] = self._attempt(pending[0], batch)
                    continue
                except DoubleBackward:
                    if self._findings.double_backward and not self._forgetful:
                        raise RuntimeError("The loss differentiates itself outside its forward pass.") from None
                    self._findings.double_backward, self._forgetful, self._ways = True, False, []
                except StartOver:
                    continue
                except Uninvited as call:
                    job.guests.admit(call.module, job.meter.budget)
                except torch.OutOfMemoryError as error:
                    released(error)
                    if len(self._ways) == 1:
                        raise self._refusal(pending[0], batch) from None
                    self._ways, self._too_large = self._ways[1:], math.inf
                    if self._ways[0].warning:
                        warnings.warn(f"{self.task.name} does not fit, and {self._ways[0].warning}.", stacklevel=4)
                    self._studies = {kind: study for kind, study in self._studies.items() if study.smallest}
                except RuntimeError as error:
                    if not self._amend(error):
                        raise
                self.close()
                job.meter.refresh()

    def _attempt(self, part: Any, batch: Any) -> list[Any]:
        """Runs a part of the batch, or returns its halves."""
        job, size = self._job, Size.of(part)
        if self._setup is None:
            self._ways = self._ways or ways(job, self._rules, self._plan, has_loss=self.task.has_loss)
            self._setup = self._stack.enter_context(in_force(job, self._ways[0], forgetful=self._forgetful))
        if size.kind not in self._studies:
            self._check_cache(batch)
            self._studies[size.kind] = _Study(self._weigh(batch)[0] if self.task.has_loss else None)
        study = self._studies[size.kind]
        if size.elements >= self._too_large and (halves := self._halves(part, batch, study)):
            return halves
        try:
            loss = self._pass(part, study, piece=part is not batch)
        except torch.OutOfMemoryError as error:
            released(error)
            job.meter.refresh()
            if not (halves := self._halves(part, batch, study)):
                raise
            self._too_large = size.elements
            return halves
        if loss is None:
            return [part]
        self.task.take(loss, job.cutter.rows(part), study.weighting, piece=part is not batch)
        return []

    def _pass(self, part: Any, study: _Study, *, piece: bool) -> Loss | None:
        """Leaves no trace unless it returns a loss."""
        job = self._job
        with job.meter.watch(), self._concealed() as setup:
            if piece:
                self._rewinder = self._rewinder or Rewinder(job.reachable(), job.device, job.findings.written)
                self._rewinder.rewind()
            past = Snapshot(job.reachable(), job.device, job.findings.written)
            forward = Forward(job, setup, self.task.compute)
            forward.records = self._records or (study.weighting is not None and study.weighting.needs_scalars)
            try:
                loss = forward(part)
            except BaseException:
                past.restore()
                raise
            prepare = self.task.must_repeat(loss)
            unrecorded = loss.scalars is None and loss.weight is None and len(terms_of(loss.value) or ()) > 1
            if prepare is None and not unrecorded:
                if piece and self._rewinder:
                    self._rewinder.note_pass()
                return loss
            self._records |= unrecorded
            past.restore()
            if prepare:
                prepare()
        return None

    def _check_cache(self, batch: Any) -> None:
        job, self._findings.spares_cache = self._job, False
        few = job.cutter.few(batch)
        with job.meter.watch(), self._concealed() as setup:
            try:
                spares = Repeater(job, setup, few, self.task.compute, forgets=False).spares_cache()
            except Exception as error:  # The pass itself raises what is the user's own fault.
                spares = (
                    isinstance(released(error), torch.OutOfMemoryError) and job.findings_of(self._phase).spares_cache
                )
        self._findings.spares_cache = spares

    @contextmanager
    def _concealed(self) -> Iterator[Setup]:
        assert self._setup is not None
        self._job.weights.conceal()
        try:
            yield self._setup
        finally:
            self._job.weights.reveal()

    def _amend(self, error: RuntimeError) -> bool:
        if "saved tensor hooks" in str(error) and self._forgetful:  # torch.func refuses them.
            self._forgetful = False
            return True
        if self.task.adapts_to(error):
            return True
        if self._ways and self._ways[0].as_arrived:  # Training would widen it too, and so take fp32 input.
            self._ways = [replace(way, as_arrived=False) for way in self._ways]
            return True
        for strategy in self._ways[0].strategies if self._ways else ():
            if strategy._arithmetic() and (amended := strategy._amended(error, required=False)):
                swap = {strategy: amended}
                self._ways = [replace(w, strategies=tuple(swap.get(s, s) for s in w.strategies)) for w in self._ways]
                return True
        return self._job.widen_frozen()

    def _weigh(self, batch: Any, *, to_cut: bool = False) -> tuple[Weighting | None, str | None]:
        """How the loss adds up over rows, and what stands against cutting them apart."""
        obstacle = ""
        for rows in (2, 1):
            try:
                with self._job.meter.watch(), self._concealed() as setup:
                    lab = Lab(self._job, setup, self.task.compute)
                    weighting, coupled = lab.weighting(batch, rows)
                    if to_cut and self.task.has_loss and not (coupled or lab.declared):
                        coupled = lab.python_numbers(batch, rows)
            except Exception as error:
                obstacle = _failure(error)
                if not isinstance(error, torch.OutOfMemoryError):
                    break
            else:
                if lab.declared:
                    return weighting, None
                unread = "the loss is not a recognised mean or sum over rows; return its 'weight' if it is one"
                return weighting, coupled or (
                    unread if self.task.has_loss and not (weighting and weighting.adds_up) else None
                )
        return None, obstacle

    def _halves(self, part: Any, batch: Any, study: _Study) -> list[Any]:
        cutter = self._job.cutter
        untried = not (study.obstacle or study.smallest) and cutter.rows(batch) > 1
        if untried and not self._prove(batch, study):
            obstacle = study.obstacle
            if not cutter.guess_again(batch, lambda: self._prove(batch, study)):
                study.obstacle = obstacle
        return cutter.split(part, 2) if study.smallest and cutter.rows(part) >= 2 * study.smallest else []

    def _prove(self, batch: Any, study: _Study) -> bool:
        job = self._job
        weighting, obstacle = self._weigh(batch, to_cut=True)
        rewinders: list[Rewinder] = []
        study.obstacle = obstacle or ""

        def run(part: Any, task: Task, piece: bool) -> None:
            with self._concealed() as setup, sandbox(job, setup, [part]) as effects:
                forward = Forward(job, setup, task.compute)
                forward.records = True
                with job.meter.watch(), WithoutChance():
                    rewinders.append(Rewinder(job.reachable(), job.device, job.findings.written))
                    loss = forward(part)
                rewinders[-1].note_pass()
                rewinders[-1].compare(rewinders[0].writes)
                task.take(loss, job.cutter.rows(part), weighting, piece=piece)
            for place in (place for place in effects.written if not place.adds_up):
                rewinders[-1].refuse_write(place)

        # A model that squeezes its output may be wrong on one row and right on two.
        for smallest, rows in () if obstacle else ((1, 3), (1, 2), (2, 5), (2, 4)):
            if rows <= job.cutter.rows(batch):
                whole = job.cutter.head(batch, rows)
                rewinders.clear()
                try:
                    difference = self.task.difference(whole, job.cutter.split(whole, 2), run)
                except Exception as error:
                    study.obstacle = _failure(error)
                    continue
                assert self._setup is not None
                if fault := next((each.fault for each in rewinders if each.fault), ""):
                    study.obstacle = fault
                    return False
                if difference <= Lab(job, self._setup).tolerance:
                    study.weighting, study.obstacle, study.smallest = weighting, "", smallest
                    return True
                study.obstacle = f"the result for a split batch differs from the whole one's by {difference:.0%}"
        return False

    def _refusal(self, part: Any, batch: Any) -> BudgetError:
        job, study = self._job, self._studies.get(Size.of(part).kind, _Study())
        minimum = int(_GUESS * job.meter.budget)
        if not link.is_remote(job.device) and self._setup is not None:
            with job.meter.measure(None) as reading, sandbox(job, self._setup, [part]):
                Forward(job, self._setup, self.task.compute)(part)
            minimum = max(math.ceil(1.01 * reading.peak), job.meter.budget + 1)
        rows = job.cutter.rows(part)
        cause = f", and it cannot be cut: {study.obstacle}" if study.obstacle else ""
        return BudgetError(
            f"{self.task.name} does not fit the budget of {format_bytes(job.meter.budget)} for {rows} "
            f"row{'s' * (rows > 1)} of a batch{cause}. Use smaller batches, or a budget of at least "
            f"{format_bytes(minimum, round_up=True)}. The weights are unchanged by this.",
            minimum,
        )


def _outside_inference_mode(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) and leaf.is_inference() else leaf


def _failure(error: Exception) -> str:
    if isinstance(released(error), torch.OutOfMemoryError):
        return "there is no room to compare a split batch with a whole one"
    return f"the model fails on a part of it ({summary(error)})"
