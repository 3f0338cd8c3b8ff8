"""The trainer: its arguments, its methods, and what a subclass overrides. The loop itself is `_run.Run`."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer import _arguments, _batches, _checks, _torch
from lean_trainer._cutter import Cutter
from lean_trainer._evaluation.evaluator import Evaluator
from lean_trainer._feed import Feed, Unfetched
from lean_trainer._hooks import Hooks, overrides
from lean_trainer._interrupts import Interrupts
from lean_trainer._job import Job
from lean_trainer._losses.objective import Objective
from lean_trainer._optim.choice import OptimizerChoice
from lean_trainer._optim.pacing import Schedules
from lean_trainer._optim.team import Team
from lean_trainer._optim.weights import HOST
from lean_trainer._phases import Planners, Stepper
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.planner import Wishes
from lean_trainer._planning.prices import usual_budgets
from lean_trainer._planning.profiling import initialise_lazy_layers
from lean_trainer._planning.rules import Rules, traits_of
from lean_trainer._progress import Progress
from lean_trainer._reach.holders import Reachable, names_in
from lean_trainer._report.figures import Rank
from lean_trainer._report.ranks import of_fit, of_trials
from lean_trainer._report.report import MemoryReport
from lean_trainer._run import Run, Validation
from lean_trainer._saving.changes import Changes
from lean_trainer._saving.checkpoint import resuming
from lean_trainer._saving.export import export
from lean_trainer._saving.step_state import StepState
from lean_trainer._session import session
from lean_trainer._state import State
from lean_trainer._verify import Verification, verify
from lean_trainer._world.world import world_on
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Strategy
from lean_trainer.strategies.ladder import replacement_by


@dataclass(frozen=True)
class Result:
    losses: list[float] = field(repr=False)
    peak_bytes: int
    plan: Plan
    peak_bytes_by_rank: tuple[int, ...] = ()
    _ranks: tuple[Rank, ...] = field(default=(), repr=False, compare=False)

    @property
    def memory(self) -> MemoryReport:
        """Each rank's measured peak, and where the last plan's bytes are. Print it, or call `to_html(path)`."""
        return self.plan._report(self.peak_bytes, self._ranks, trained=True)


class Trainer(Reachable):
    """Runs the same training as a plain loop, inside a memory budget, as fast as it can run there.

    Args:
        budget: "12GB", "12GiB", "80%" of the device, or an int of bytes. None is what is free.
        loss: `loss(output, target)`. By default the model's own, or a guess from the first batch's targets.
        optimizer: A name, a mapping with "name" and options, a function of the parameters, or an optimizer.
            Several are a mapping from their names to optimizers.
        lr: The rate for a named optimizer, or for the default, which is AdamW at 1e-4.
        scheduler: A name, a mapping, a function of the optimizer, or a scheduler. It steps once an update.
        clip_norm: The limit for the global norm of the gradient.
        accumulate: How many of the loader's batches make one update.
        fidelity: How far the numbers may depart from the plain loop's: "exact", "standard", "compressed",
            "any", or "auto", which is "standard" while anything fits there.
        strategies: Names or instances that the plan must use.
        exclude: Names that it may not use.
        metrics: For evaluation: torchmetrics objects, or functions of (output, target), by name.
        quiet: Prints nothing but warnings.
    """

    def __init__(
        self,
        model: nn.Module,
        budget: str | int | None = None,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        optimizer: Any = None,
        lr: float | None = None,
        scheduler: Any = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        fidelity: str = "auto",
        strategies: Iterable[str | Strategy] = (),
        exclude: Iterable[str] = (),
        callbacks: Iterable[Callback] = (),
        device: str | int | torch.device | None = None,
        metrics: Mapping[str, Any] | None = None,
        quiet: bool = False,
    ) -> None:
        _arguments.check_model(model)
        _checks.check_count("accumulate", accumulate)
        _checks.check_amount("lr", lr, zero=True)
        _checks.check_amount("clip_norm", clip_norm, zero=False)
        _arguments.check_loss(loss)
        _arguments.check_foreign_hooks(self, model, loss, optimizer)
        self.model = model
        self.callbacks = _arguments.resolve_callbacks(callbacks)
        # Two underscores keep these apart from whatever a subclass calls its own attributes.
        self.__objective = Objective(loss)
        self.__choice = OptimizerChoice(optimizer, lr, model)
        named = self.__choice.named and not overrides(self, Trainer, "configure_optimizer")
        self.__schedules = Schedules(scheduler, optimizer, one_optimizer=named)
        self.__rules = Rules.parse(model, fidelity, strategies, exclude)
        self.__hooks = Hooks(self, Trainer)
        self.__quiet = quiet
        self.__run: Run | None = None
        self.__plans: dict[str | None, Plan] = {}
        place = _arguments.resolve_device(device)
        self.__job = job = Job(
            [model, loss] if isinstance(loss, nn.Module) else [model],
            place,
            _arguments.resolve_budget(budget, place),
            compute_loss=self.__loss_of_phase,
            move_batch=lambda batch: self.move_batch(batch),
            make_optimizer=lambda: self.configure_optimizer(),
            cutter=Cutter(self.split_batch if overrides(self, Trainer, "split_batch") else None),
            clip_norm=clip_norm,
            accumulate=accumulate,
            world=world_on(place, even_alone=any(strategy._spreads for strategy in self.__rules.required)),
        )
        self.state: State = job.state
        metrics = _arguments.resolve_metrics(metrics)
        job.guests.attributes, job.guests.invited = vars(self), list(metrics.values())
        hooks = {"global hooks": _torch.global_module_hooks()}
        job.entry_points = {"trainer": self, "loss": loss, "metrics": metrics, **hooks}
        if "callbacks" not in names_in(self.compute_loss):  # They run between steps.
            job.findings.written.skipped[id(self.callbacks)] = self.callbacks
        job.own_loss = loss is not None or overrides(self, Trainer, "compute_loss")
        job.takes_turns = "phase" in inspect.signature(self.compute_loss).parameters
        job.own_move = overrides(self, Trainer, "move_batch")
        job.own_optimizer = self.__choice.given or overrides(self, Trainer, "configure_optimizer")
        job.named_optimizer, job.own_rate = named, self.__choice.rate_given
        self.__hooks.connect(job)
        self.__rules.check(traits_of(job, with_optimizer=False), own_optimizer=job.own_optimizer)
        self.__planners = Planners(job, self.__rules)
        self.__changes = Changes(job), StepState(job)
        self.__evaluator = Evaluator(job, self.__rules, self.__objective, metrics, self.__borrowed, self.__last_plans)

    @property
    def budget(self) -> int:
        """In bytes."""
        return self.__job.meter.budget

    @property
    def device(self) -> torch.device:
        return self.__job.device

    @property
    def rank(self) -> int:
        """This process's number among `ranks`, from 0."""
        return self.__job.world.rank

    @property
    def ranks(self) -> int:
        return self.__job.world.size

    @property
    def optimizer(self) -> Any:
        """The optimizer that runs, or a mapping from names to several."""
        in_use = (s for plan in self.__last_plans().values() for s in plan.strategies if s._permanent)
        rung = self.__planners[None].permanent or next(in_use, None)
        optimizer = self.__job.optimizer(replacement_by(rung))
        return dict(optimizer.members) if isinstance(optimizer, Team) else optimizer

    @property
    def scheduler(self) -> Any:
        return self.__schedules.schedulers

    def plan(self, batch: Any, *, steps: int | None = None, prices: bool | Iterable[str | int] = False) -> Plan:
        """The plan for batches like this one. Trains nothing and changes nothing.

        Args:
            steps: The length of the run, which decides whether compiling would repay its time.
            prices: Budgets at which to predict the speed for each fidelity, or True for some around this one.
        """
        if steps is not None:
            _checks.check_count("steps", steps)
        budgets = usual_budgets(self.budget) if prices is True else _arguments.resolve_prices(prices, self.device)
        with self.__planned(batch, Wishes(steps=steps or 0, prices=budgets, thorough=True)) as plans:
            ranks = of_trials(self.__job, [plan._account for plan in plans.values()])
            return dataclasses.replace(self.__with_loss_note(Plan._of_phases(plans)), _ranks=ranks)

    def fit(
        self,
        loader: Iterable[Any],
        val_loader: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        resume: str | os.PathLike[str] | None = None,
        plan: Plan | None = None,
        val_every: int | None = None,
    ) -> Result:
        """Trains for `epochs` or `steps`, whichever ends first, or for one epoch.

        Args:
            val_loader: Is evaluated after each epoch, or every `val_every` steps, and when the run ends.
            resume: A folder of checkpoints. The run goes on from the newest, and `epochs` and `steps` are totals.
            plan: Is used while it fits.
        """
        _arguments.check_fit(loader, val_loader, epochs=epochs, steps=steps, val_every=val_every)
        self.__rules.check_plan(plan)
        epochs = 1 if epochs is None and steps is None else epochs
        job, interrupts = self.__job, Interrupts()
        job.state = self.state
        validation = None if val_loader is None else Validation(val_loader, val_every, self.__evaluator.evaluate)
        with interrupts.held_back(), job.world.together(job.courier.serve):
            with resuming(job, resume) as checkpoint, session(job, training=True):
                done, position = (self.state, checkpoint["data"]) if checkpoint else (State(), None)
                feed = Feed(job, loader, epochs and epochs - done.epoch, steps and steps - done.step, position)
                progress = Progress(done.step, feed.total, quiet=self.__quiet or not job.world.leads)
                announce = functools.partial(self.__announce, progress)
                stepper = Stepper(job, self.__planners, feed, plan, announce, lambda names: self.choose_phases(names))
                parts = self.__hooks, feed, stepper, self.__schedules, validation, *self.__changes, progress, interrupts
                run = Run(job, *parts, self.__meet)
                with closing(progress), closing(stepper), self.__running(run):
                    run.go(checkpoint)
            ranks = of_fit(job)
        self.__hooks.fire("on_fit_end")
        last = Plan._of_phases(stepper.plans) if stepper.plans else Plan((), 0)
        peaks = tuple(rank.usage.peak for rank in ranks)
        return Result(run.losses, peaks[job.world.rank], self.__with_loss_note(last), peaks, ranks)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, Any]:
        """The loss and the metrics in eval mode, as if over one large batch."""
        _arguments.check_loader("loader", loader)
        return self.__evaluator.evaluate(loader)

    def predict(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yields each batch's output in eval mode, on the host."""
        _arguments.check_loader("loader", loader)
        return self.__evaluator.predict(loader, lambda batch: self.compute_output(batch))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model with its `save_pretrained` if it has one, and as `model.safetensors` otherwise."""
        path, job = _checks.as_path("The folder", folder), self.__job
        job.release()
        with ExitStack() as stack:
            if self.__run is not None:
                stack.enter_context(self.__borrowed())
                if job.world.leads and not job.weights.is_as_arrived():
                    with job.meter.watch(enforce=False):
                        job.weights.hand_back(HOST)
            job.world.leave_to_leader(f"save to {path}", lambda: export(self.model, path))

    def verify(self, batch: Any) -> Verification:
        """Compares the plan's loss, gradients and buffers with the plain step's, and prints the differences.

        Changes nothing. The result is true if rounding explains them.
        """
        found = []
        with self.__planned(batch, Wishes()) as plans:
            for phase, plan in plans.items():
                with self.__job.phase(phase):
                    found.append(verify(self.__job, plan, batch))
                print(self.__with_loss_note(Plan._of_phases({phase: plan})), found[-1], sep="\n")
        return max(found, key=lambda each: (not each.ok, each.gradients))

    def stop(self) -> None:
        """Ends the run after the current step. Call it from a hook."""
        if self.__run is not None:
            self.__run.stopping = True

    def grad(self, outputs: Tensor | Sequence[Tensor], inputs: Any, *args: Any, **keywords: Any) -> tuple[Tensor, ...]:
        """`torch.autograd.grad` with `create_graph=True`, right under autocast and a loss scale."""
        differentiate: Any = self.__job.differentiate or torch.autograd.grad
        keywords = dict(zip(("grad_outputs", "retain_graph", "create_graph"), args, strict=False)) | keywords
        return differentiate(
            [outputs] if isinstance(outputs, Tensor) else list(outputs),
            inputs,
            **{"create_graph": True} | keywords,
        )

    def compute_loss(self, batch: Any) -> Any:
        """A scalar, or a mapping with "loss", any metrics, and optionally "weight": the count that it is a mean over.

        It may be called more than once for a batch, and on parts of it. As `compute_loss(self, batch, phase)`, it
        makes several optimizers take turns, and gives the loss of the one with that name.
        """
        return self.__objective(self.model, batch)

    def configure_optimizer(self) -> Optimizer | Mapping[str, Optimizer]:
        """Called once. Several optimizers share one loss, unless `compute_loss` takes a `phase`.

        The default includes frozen parameters, so that they train if they are unfrozen later.
        """
        parameters = dict.fromkeys(p for root in self.__job.roots for p in root.parameters())
        return self.__choice.build([p for p in parameters if p.is_floating_point() or p.is_complex()], self.device)

    def choose_phases(self, names: list[str]) -> Sequence[str]:
        """With several optimizers, those that take a turn on this step's batch, in their order."""
        return names

    def compute_output(self, batch: Any) -> Any:
        """What `predict` yields. It may be called more than once for a batch, and on parts of it."""
        return self.__objective.output(self.model, batch)

    def move_batch(self, batch: Any) -> Any:
        """Moves a batch, or a piece of one, to `self.device`."""
        return _batches.move(batch, self.device)

    def split_batch(self, batch: Any, pieces: int) -> Sequence[Any]:
        """Cuts a batch, as the loader gave it, into at most `pieces` parts with about equal rows."""
        return Cutter(None).split(batch, pieces)

    def on_fit_start(self) -> None:
        pass

    def on_epoch_start(self) -> None:
        pass

    def on_before_optimizer_step(self) -> None:
        """Sees every gradient whole, unscaled and not yet clipped, and may change them."""

    def on_step_end(self) -> None:
        pass

    def on_validation_end(self) -> None:
        """The figures are in `self.state.metrics`, as "val_loss" and so on."""

    def on_epoch_end(self) -> None:
        pass

    def on_fit_end(self) -> None:
        pass

    @contextmanager
    def __planned(self, batch: Any, wishes: Wishes) -> Iterator[dict[str | None, Plan]]:
        job = self.__job
        self.__hooks.connect(job)
        with job.world.together(), session(job, training=False):
            if isinstance(batch, Unfetched):
                with job.meter.watch(enforce=False):
                    batch = batch.fetch()
            with self.__objective.for_now(batch):
                initialise_lazy_layers(job, batch)
                with job.reserving(sum(callback._bytes_to_come(job) for callback in self.__hooks.callbacks)):
                    yield self.__planners.plan([batch], wishes)

    @contextmanager
    def __running(self, run: Run) -> Iterator[None]:
        self.__run = run
        try:
            yield
        finally:
            self.__job.release()
            self.__run, self.__plans = None, self.__last_plans()

    @contextmanager
    def __borrowed(self) -> Iterator[None]:
        """The model without a plan in force."""
        job = self.__job
        job.release()
        if self.__run is None:
            with session(job, training=False, in_train_mode=False):
                yield
        else:
            with job.true_weights.hidden(), self.__run.paused():
                yield

    def __last_plans(self) -> dict[str | None, Plan]:
        return (self.__run and self.__run.stepper.plans) or self.__plans

    def __loss_of_phase(self, batch: Any) -> Any:
        compute: Callable[..., Any] = self.compute_loss
        phase = self.__job.state.phase
        return compute(batch) if phase is None else compute(batch, phase=phase)

    def __meet(self, batch: Any) -> None:
        self.__objective.decide(batch)
        initialise_lazy_layers(self.__job, batch)

    def __announce(self, progress: Progress, plan: Plan, reason: str) -> None:
        preface = f"New plan at step {self.state.step + 1}: {reason}.\n" if reason else ""
        progress.say(f"{preface}{self.__with_loss_note(plan)}")

    def __with_loss_note(self, plan: Plan) -> Plan:
        note = self.__objective.note and f"loss: {self.__objective.note}"
        return dataclasses.replace(plan, _notes=(*plan._notes, note)) if note and note not in plan._notes else plan
