"""Plans for forward passes alone, on the search space and the split checks of training.

A forward pass can always be taken back, so the real pass is its own trial, and no profile is needed. It starts under
the training plan's precision. If it does not fit, the batch is split, and then it gets one leaner plan after another.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from lean_trainer._core.errors import BudgetError, DoubleBackward, Unsuitable, UntrackedModule, summary, warn
from lean_trainer._core.memory import link
from lean_trainer._core.memory.host import HostIsFull
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.stance import eager
from lean_trainer._core.trees import Size
from lean_trainer._optim import placement
from lean_trainer._planner.candidates import Choice
from lean_trainer._planner.checks.repeatability import Repeater
from lean_trainer._planner.checks.splitting import NO_ROOM, SplitChecker, concealed
from lean_trainer._planner.constraints import Constraints
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.sandbox import ActivationDropper, released, sandbox
from lean_trainer._planner.search_space import SearchSpace
from lean_trainer._planner.strategy import FIDELITIES, Strategy
from lean_trainer._step.facts import StepFacts
from lean_trainer._step.forward import Forward, applied, working_dtypes
from lean_trainer._step.job import Job
from lean_trainer._step.losses.terms import Loss
from lean_trainer._step.losses.weighting import Weighting
from lean_trainer._step.setup import StepSetup

#: A GPU cannot try a larger budget, so a refusal there names this multiple of the present one.
_GUESSED_MINIMUM = 1.25
#: The most rows that are compared whole and in microbatches of one.
_COMPARED_ROWS = 3


class ForwardTask(ABC):
    """What is made of the passes."""

    name: str
    has_loss: bool

    @abstractmethod
    def compute(self, batch: Any) -> Loss:
        """Runs inside a forward pass, perhaps more than once."""

    @abstractmethod
    def add(self, loss: Loss, rows: int, weighting: Weighting | None, *, is_split: bool) -> None:
        """Is given each pass that counts, in the order of the rows."""

    @abstractmethod
    def difference(self, whole: Any, microbatches: list[Any], run: Callable[[list[Any], "ForwardTask"], None]) -> float:
        """How far the result for the microbatches is from that for their whole. `run` gives batches to a task."""

    def adapts_to(self, error: RuntimeError) -> bool:
        """Whether the next pass may do better."""
        return False

    def new_metrics(self, loss: Loss) -> list[Any]:
        """The metric objects that show first in this pass. It is then undone, and runs again after their reset."""
        return []


class ForwardPlan(NamedTuple):
    strategies: Choice
    #: The strategy that the plan before lacks.
    added: Strategy | None = None
    #: Whether the optimizer's state and the master bits leave the GPU.
    offloads_state: bool = False


@dataclass
class _BatchFacts:
    """What is known of one kind of batch."""

    weighting: Weighting | None = None
    #: Why it cannot be split, or else the fewest rows of a microbatch. Both are unset until a batch does not fit.
    obstacle: str = ""
    fewest_rows: int = 0


class ForwardPlanner:
    """`trained` is the last training plan, and `facts` are what training has shown of the step."""

    def __init__(
        self, job: Job, constraints: Constraints, trained: Plan | None, facts: StepFacts, task: ForwardTask
    ) -> None:
        self._job, self._constraints, self._trained, self.task = job, constraints, trained, task
        self._training_facts = facts
        # As if the batches were uneven, since cuDNN's attention would compile a kernel for each shape.
        self.facts = replace(facts, uneven=True, weighting=None, spares_cache=False)
        self._drops_activations = not facts.double_backward
        #: A model that arrived in 16 bits is left so until it has trained.
        self._keeps_dtypes = trained is None and not job.weights.masters
        self._batches: dict[object, _BatchFacts] = {}
        self._may_spare_cache = True
        self._start_over()

    def forget_proofs(self) -> None:
        """Before code that may differ from the last, or find the model in another mode. It keeps its cache."""
        self._batches, self._may_spare_cache = {}, False

    def _start_over(self) -> None:
        constraints, trained = self._constraints, self._trained.strategies if self._trained else ()
        # The training plan's options take their strategies' places, with all that its trials have taught them.
        inherited = [s.with_settings(is_fixed=False) if s.is_fixed else s for s in trained if not s.is_noop]
        offered = replace(constraints, optional=(*constraints.optional, *inherited))
        # The other traits are about the update.
        traits = frozenset({"double_backward"} if self.facts.double_backward else ())
        self._space, self._position = SearchSpace(self._job, offered, traits), 0

    def _plans(self) -> Iterator[ForwardPlan]:
        """Each is leaner than the one before. What keeps the numbers comes first, and then what moves least."""
        on_gpu = link.is_accelerator(self._job.device)
        yield (plan := ForwardPlan(self._first_choice()))
        options = filter(None, map(self._leanest_option, self._space.strategies.values()))
        steps = sorted(options, key=lambda option: (FIDELITIES.index(option.fidelity), option.sets_placement))
        for option in steps:
            is_exact, is_precision = option.fidelity == "exact", option.compute_dtype() is not None
            if on_gpu and not plan.offloads_state and (option.sets_placement or not is_exact):
                yield (plan := ForwardPlan(plan.strategies, offloads_state=True))
            if option in plan.strategies or (not is_exact and any(s.name == option.name for s in plan.strategies)):
                continue
            if is_precision and not (on_gpu and option.downcasts_weights):  # It would only add copies of the weights.
                continue
            kept = (s for s in plan.strategies if s.name != option.name and not (is_precision and s.compute_dtype()))
            if self._space.sound(choice := (*kept, option)):
                yield (plan := ForwardPlan(choice, option, plan.offloads_state))
        if on_gpu and not plan.offloads_state:
            yield ForwardPlan(plan.strategies, offloads_state=True)

    def _first_choice(self) -> Choice:
        if self._trained is None:
            options = map(self._leanest_option, self._constraints.required)
            return tuple(option for option in options if option and option.compute_dtype())
        used = (self._space.current(strategy) for strategy in self._trained.strategies if not strategy.is_noop)
        # A loss that differentiates itself keeps its activations, so what runs the passes in another way helps it too.
        useful = (s for s in used if not s.training_only or (self.facts.double_backward and s.needs_recheck))
        return tuple(strategy for strategy in useful if self._space.sound((strategy,)))

    def _leanest_option(self, strategy: Strategy) -> Strategy | None:
        """At the truest fidelity that the strategy offers."""
        options: Sequence[Strategy] = ()
        if not strategy.training_only and self._space.sound((strategy,)):
            with suppress(Unsuitable):
                options = self._space.allowed_options(strategy, self._constraints.levels()[-1], None)
        useful = (option for option in reversed(options) if not option.is_noop)
        option = min(useful, key=lambda option: FIDELITIES.index(option.fidelity), default=None)
        if option and option.compute_dtype():  # It takes the form that it would fall back on.
            return option.amended_for(RuntimeError("no trial has run in this precision"), required=False) or option
        return option

    def _plan(self, ahead: int = 0) -> ForwardPlan | None:
        return next(itertools.islice(self._plans(), self._position + ahead, None), None)

    @contextmanager
    def applied(self) -> Iterator[StepSetup]:
        """Puts the present plan in force. Its passes build their graph, which tells what the loss is a mean over."""
        job, plan = self._job, self._plan()
        assert plan is not None
        with applied(job, plan.strategies, trial=False, evaluating=True) as setup:
            if plan.strategies:
                setup.forward_contexts.append(lambda: eager)
            if self._drops_activations:
                setup.holders.append(dropper := ActivationDropper())
                setup.forward_contexts.append(dropper.set)
            dtypes = working_dtypes(job, setup)
            if self._keeps_dtypes:
                dtypes = {p: setup.downcast.get(p, job.weights.arrived_dtype(p)) for p in dtypes}
            with job.meter.watch(enforce=False):
                for optimizer in job.optim.built() if plan.offloads_state else ():
                    placement.offload(optimizer)
                masters = {} if plan.offloads_state else job.weights.masters
                resident = {parameter for parameter, master in masters.items() if master.device == job.device}
                job.weights.arrange(
                    job.device,
                    dtypes,
                    resident_masters=resident,
                    offloaded=setup.placement.offloaded_weights,
                    updating=False,
                )
                job.weights.reveal()
            yield setup

    def go_leaner(self) -> bool:
        """Moves on to the next plan. False if there is none."""
        if (plan := self._plan(ahead=1)) is None:
            return False
        self._position += 1
        self._batches = {kind: facts for kind, facts in self._batches.items() if facts.fewest_rows}
        if plan.added and plan.added.fidelity != "exact":
            change = plan.added.describe() or plan.added.name
            warn(f"{self.task.name} does not fit, and goes on with {change}.")
        return True

    def amend(self, error: BaseException) -> bool:
        """Changes the plan after an error that is no lack of memory. False if nothing is left to change."""
        job, plan = self._job, self._plan()
        assert plan is not None
        if isinstance(error, UntrackedModule):
            job.state.auxiliary.admit(released(error), job.meter.budget)
        elif isinstance(error, DoubleBackward):
            if self.facts.double_backward and not self._drops_activations:
                raise RuntimeError("The loss differentiates itself outside its forward pass.") from None
            self.facts.double_backward, self._drops_activations = True, False
            self._start_over()
        elif not (isinstance(error, RuntimeError) and self._adapts_to(error, plan)):
            # No pass may fit without a strategy that places the weights, so an error under it may be the user's own.
            if plan.added is None or plan.added.sets_placement or self._space.is_required(plan.added):
                return False
            assert isinstance(error, Exception)
            self._space.reject((plan.added,), released(error))
            self._position -= 1
        return True

    def _adapts_to(self, error: RuntimeError, plan: ForwardPlan) -> bool:
        if "saved tensor hooks" in str(error) and self._drops_activations:  # torch.func refuses them.
            self._drops_activations = False
            return True
        if self.task.adapts_to(error):
            return True
        if self._keeps_dtypes:  # Training would upcast the model too, and so take fp32 input.
            self._keeps_dtypes = False
            return True
        return self._space.amend(plan.strategies, error) or self._job.upcast_frozen()

    def weighting(self, setup: StepSetup, batch: Any) -> Weighting | None:
        """How the loss adds up over rows. The first batch of each kind shows that, and whether it needs a cache."""
        kind = Size.of(batch).kind
        if kind not in self._batches:
            self._check_cache(setup, batch)
            facts = _BatchFacts()
            if self.task.has_loss:
                try:
                    facts.weighting = self._inspected(setup, batch, to_split=False).weighting
                except Exception as error:  # The pass itself raises what is the user's own fault.
                    released(error)
            self._batches[kind] = facts
        return self._batches[kind].weighting

    def _check_cache(self, setup: StepSetup, batch: Any) -> None:
        job, self.facts.spares_cache = self._job, False
        if not self._may_spare_cache:
            return
        few = job.splitter.few(batch)
        try:
            with job.meter.watch(), concealed(job):
                spares = Repeater(job, setup, few, self.task.compute, forgets=False).spares_cache()
        except Exception as error:  # The pass itself raises what is the user's own fault.
            spares = isinstance(released(error), torch.OutOfMemoryError) and self._training_facts.spares_cache
        self.facts.spares_cache = spares

    def _inspected(self, setup: StepSetup, batch: Any, *, to_split: bool, rows: int = 2) -> SplitChecker:
        checker = SplitChecker(self._job, setup, self.task.compute)
        try:
            with self._job.meter.watch(), concealed(self._job):
                checker.inspect(batch, rows, to_split=to_split, has_loss=self.task.has_loss)
            return checker
        except torch.OutOfMemoryError as error:
            if rows == 1:
                raise
            released(error)
        return self._inspected(setup, batch, to_split=to_split, rows=1)

    def halves(self, setup: StepSetup, part: Any, batch: Any) -> list[Any]:
        """Those of a part of the batch, or none if it cannot be split."""
        splitter, facts = self._job.splitter, self._batches[Size.of(batch).kind]
        if not (facts.obstacle or facts.fewest_rows) and splitter.rows(batch) > 1:
            obstacle = self._prove_split(setup, batch, facts)
            if obstacle and not splitter.guess_again(batch, lambda: not self._prove_split(setup, batch, facts)):
                facts.obstacle = obstacle
        return splitter.split(part, 2) if 0 < 2 * facts.fewest_rows <= splitter.rows(part) else []

    def _prove_split(self, setup: StepSetup, batch: Any, facts: _BatchFacts) -> str:
        """Fills in the facts, or returns the obstacle."""
        job = self._job

        def run(batches: list[Any], task: ForwardTask) -> None:
            def one_pass(part: Any) -> None:
                with job.meter.watch():
                    loss = checker.forward(part, task.compute)
                task.add(loss, job.splitter.rows(part), checker.weighting, is_split=len(batches) > 1)

            checker.run(batches, one_pass)

        try:
            checker = self._inspected(setup, batch, to_split=True)
            with concealed(job):
                fewest = checker.fewest_rows(batch, _COMPARED_ROWS, partial(self.task.difference, run=run), "result")
                if self.task.has_loss:
                    checker.check_at_size(batch, fewest, fewest, job.meter.watch)
        except Unsuitable as error:
            return error.reason
        except Exception as error:
            lacks_room = isinstance(released(error), torch.OutOfMemoryError)
            return NO_ROOM if lacks_room else f"the model fails on a part of the batch ({summary(error)})"
        facts.weighting, facts.fewest_rows = checker.weighting, fewest
        return ""

    def refusal(self, setup: StepSetup | None, part: Any, error: Exception) -> BudgetError:
        """For a part of a batch that does not fit under the last plan. On the CPU, the minimum is measured."""
        job, budget = self._job, self._job.meter.budget
        minimum = int(_GUESSED_MINIMUM * budget)
        if isinstance(error, HostIsFull):
            resident = budget + job.weights.bytes_as_arrived()
            problem = f"{self.task.name} fits the budget of {format_bytes(budget)} only by offloading. {error}"
            return BudgetError(f"{problem} Free some host memory, or raise the budget.", resident)
        if not link.is_accelerator(job.device) and setup is not None:
            with (
                job.meter.off_the_record(),
                job.meter.measure(None) as reading,
                concealed(job),
                sandbox(job, setup, [part]),
            ):
                Forward(job, setup, self.task.compute)(part)
            minimum = max(math.ceil(1.01 * reading.peak), budget + 1)
        rows, obstacle = job.splitter.rows(part), self._batches.get(Size.of(part).kind, _BatchFacts()).obstacle
        cause = f", and it cannot be split: {obstacle}" if obstacle else ""
        return BudgetError(
            f"{self.task.name} does not fit the budget of {format_bytes(budget)} for {rows} row{'s' * (rows > 1)} of "
            f"a batch{cause}. Use smaller batches, or a budget of at least {format_bytes(minimum, round_up=True)}. "
            "The weights are unchanged by this."
            + "".join(f"\n  {name} cannot help: {reason}" for name, reason in self._space.reasons.items()),
            minimum,
        )
