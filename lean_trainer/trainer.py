"""The training loop and its hooks."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer import _arguments, _batches
from lean_trainer._cutter import Cutter
from lean_trainer._feed import Feed
from lean_trainer._job import Job
from lean_trainer._losses.objective import Objective
from lean_trainer._optim.choice import OptimizerChoice, Schedule
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.planner import Planner, Wishes
from lean_trainer._planning.prices import usual_budgets
from lean_trainer._planning.profiling import initialise_lazy_layers
from lean_trainer._planning.rules import Rules, traits_of
from lean_trainer._progress import Progress
from lean_trainer._runner import Runner
from lean_trainer._session import session
from lean_trainer._step import Outcome
from lean_trainer._verify import Verification, verify
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Strategy

#: This many steps in a row without a finite loss and gradient stop the run.
_PATIENCE = 3


@dataclass
class State:
    """`step` and `epoch` count what has been finished, over all fits. `skipped` counts steps without an update."""

    step: int = 0
    epoch: int = 0
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: int = 0


@dataclass(frozen=True)
class Result:
    losses: list[float]
    peak_bytes: int
    plan: Plan


class Trainer:
    """Runs the same training as a plain loop, inside a memory budget, as fast as it can run there.

    Args:
        budget: "12GB", "12GiB", "80%" of the device, or an int of bytes. None is what is free.
        loss: `loss(output, target)`. By default the model's own, or a guess from the first batch's targets.
        optimizer: A name, a mapping with "name" and options, a function of the parameters, or an optimizer.
        lr: The rate for a named optimizer, or for the default, which is AdamW at 1e-4.
        scheduler: A name, a mapping, a function of the optimizer, or a scheduler. It steps once an update.
        clip_norm: The limit for the global norm of the gradient.
        accumulate: How many of the loader's batches make one update.
        fidelity: How far the numbers may depart from the plain loop's: "exact", "standard", "compressed",
            "any", or "auto", which is "standard" while anything fits there.
        strategies: Names or instances that the plan must use.
        exclude: Names that it may not use.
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
    ) -> None:
        _arguments.check_model(model)
        _arguments.check_count("accumulate", accumulate)
        _arguments.check_amount("lr", lr, zero=True)
        _arguments.check_amount("clip_norm", clip_norm, zero=False)
        _arguments.check_loss(loss)
        self.model = model
        self.state = State()
        self.callbacks = _arguments.resolve_callbacks(callbacks)
        # Two underscores keep these apart from whatever a subclass calls its own attributes.
        self.__objective = Objective(loss)
        self.__choice = OptimizerChoice(optimizer, lr, model)
        self.__schedule = Schedule(scheduler, optimizer)
        self.__rules = Rules.parse(model, fidelity, strategies, exclude)
        self.__stopping = False
        self.__bad_steps = 0
        place = _arguments.resolve_device(device)
        self.__job = job = Job(
            [model, loss] if isinstance(loss, nn.Module) else [model],
            place,
            _arguments.resolve_budget(budget, place),
            compute_loss=lambda batch: self.compute_loss(batch),
            move_batch=lambda batch: self.move_batch(batch),
            make_optimizer=lambda: self.configure_optimizer(),
            cutter=Cutter(self.split_batch if _overrides(self, Trainer, "split_batch") else None),
            clip_norm=clip_norm,
            accumulate=accumulate,
        )
        job.attributes = vars(self)
        job.own_loss = loss is not None or _overrides(self, Trainer, "compute_loss")
        job.own_move = _overrides(self, Trainer, "move_batch")
        job.own_optimizer = self.__choice.given or _overrides(self, Trainer, "configure_optimizer")
        job.named_optimizer = self.__choice.named and not _overrides(self, Trainer, "configure_optimizer")
        self.__connect_gradient_hook()
        self.__rules.check(traits_of(job, with_optimizer=False), own_optimizer=job.own_optimizer)
        self.__planner = Planner(job, self.__rules)

    @property
    def budget(self) -> int:
        """In bytes."""
        return self.__job.meter.budget

    @property
    def device(self) -> torch.device:
        return self.__job.device

    @property
    def optimizer(self) -> Optimizer:
        return self.__job.optimizer()

    @property
    def scheduler(self) -> Any:
        return self.__schedule.scheduler

    def plan(self, batch: Any, *, steps: int | None = None, prices: bool | Iterable[str | int] = False) -> Plan:
        """The plan for batches like this one. Trains nothing and changes nothing.

        Args:
            steps: The length of the run, which decides whether compiling would repay its time.
            prices: Budgets at which to predict the speed for each fidelity, or True for some around this one.
        """
        if steps is not None:
            _arguments.check_count("steps", steps)
        budgets = usual_budgets(self.budget) if prices is True else _arguments.resolve_prices(prices, self.device)
        with self.__planned(batch, Wishes(steps=steps or 0, prices=budgets)) as plan:
            return plan

    def fit(
        self,
        loader: Iterable[Any],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        plan: Plan | None = None,
    ) -> Result:
        """Trains for `epochs` or `steps`, whichever ends first, or for one epoch. `plan` is used while it fits."""
        _arguments.check_fit(loader, epochs, steps)
        self.__rules.check_plan(plan)
        epochs = 1 if epochs is None and steps is None else epochs
        job, losses = self.__job, list[float]()
        self.__stopping, self.__bad_steps = False, 0

        def fetching() -> AbstractContextManager[Any]:
            return job.meter.watch(enforce=False, familiar=runner.familiar)

        feed = Feed(loader, job.accumulate, epochs, steps, fetching, self.__a_step_later)
        progress = Progress(feed.total)
        runner = Runner(job, self.__planner, feed, plan, functools.partial(self.__announce, progress))

        def going_on() -> bool:
            return not self.__stopping and len(losses) != steps

        with session(job, training=True), closing(runner), closing(progress):
            self.__fire("on_fit_start")
            self.__connect_gradient_hook()
            feed.hooked = self.__listens("on_step_end")
            for _ in itertools.takewhile(lambda _: going_on(), itertools.count() if epochs is None else range(epochs)):
                self.__fire("on_epoch_start")
                feed.start_epoch()
                while going_on() and (batches := feed.next()):
                    if not losses:
                        self.__objective.decide(batches[0])
                        initialise_lazy_layers(job, batches[0])
                        self.__schedule.start(self.optimizer, feed.total)
                    outcome = runner.step(batches)
                    del batches
                    losses.append(outcome.loss)
                    self.__finish_step(outcome, progress)
                    if feed.hooked:
                        runner.settle()
                    self.__fire("on_step_end")
                self.state.epoch += feed.finished_epoch()
                runner.settle()
                self.__fire("on_epoch_end")
            if 0 < len(losses) == self.__bad_steps:
                raise _diverged(outcome, len(losses))
        self.__fire("on_fit_end")
        return Result(losses, job.meter.peak, self.__with_loss_note(runner.plan or Plan((), 0)))

    def verify(self, batch: Any) -> Verification:
        """Compares the plan's loss, gradients and buffers with the plain step's, and prints the differences.

        Changes nothing. The result is true if rounding explains them.
        """
        with self.__planned(batch, Wishes()) as plan:
            found = verify(self.__job, plan, batch)
        print(plan, found, sep="\n")
        return found

    def stop(self) -> None:
        """Ends the run after the current step. Call it from a hook."""
        self.__stopping = True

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

        It may be called more than once for a batch, and on parts of it.
        """
        return self.__objective(self.model, batch)

    def configure_optimizer(self) -> Optimizer:
        """Called once. Frozen parameters are included, so that they train if they are unfrozen later."""
        parameters = dict.fromkeys(p for root in self.__job.roots for p in root.parameters())
        return self.__choice.build([p for p in parameters if p.is_floating_point() or p.is_complex()], self.device)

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

    def on_epoch_end(self) -> None:
        pass

    def on_fit_end(self) -> None:
        pass

    @contextmanager
    def __planned(self, batch: Any, wishes: Wishes) -> Iterator[Plan]:
        self.__connect_gradient_hook()
        with session(self.__job, training=False), self.__objective.for_now(batch):
            yield self.__with_loss_note(self.__planner.plan([batch], wishes))

    @contextmanager
    def __a_step_later(self) -> Iterator[None]:
        """A batch that is fetched early may follow a curriculum by the step."""
        self.state.step += 1
        try:
            yield
        finally:
            self.state.step -= 1

    def __fire(self, hook: str) -> None:
        getattr(self, hook)()
        for callback in self.callbacks:
            getattr(callback, hook)(self)

    def __connect_gradient_hook(self) -> None:
        hook = "on_before_optimizer_step"
        self.__job.before_update = functools.partial(self.__fire, hook) if self.__listens(hook) else None

    def __listens(self, hook: str) -> bool:
        return _overrides(self, Trainer, hook) or any(_overrides(c, Callback, hook) for c in self.callbacks)

    def __finish_step(self, outcome: Outcome, progress: Progress) -> None:
        state = self.state
        state.step += 1
        state.loss, state.metrics = outcome.loss, outcome.metrics
        if outcome.skipped is None:
            self.__schedule.step(self.optimizer)
            self.__bad_steps = 0
        else:
            state.skipped += 1
            progress.say(f"Step {state.step} skipped: {outcome.skipped}.")
            if not outcome.rescaled:
                warnings.warn(f"Step {state.step} made no update: {outcome.skipped}.", stacklevel=3)
                self.__bad_steps += 1
            if self.__bad_steps == _PATIENCE:
                raise _diverged(outcome, _PATIENCE)
        progress.advance(outcome.loss, self.__job.meter.peak, self.budget)

    def __announce(self, progress: Progress, plan: Plan, reason: str) -> None:
        preface = f"New plan at step {self.state.step + 1}: {reason}.\n" if reason else ""
        progress.say(f"{preface}{self.__with_loss_note(plan)}")

    def __with_loss_note(self, plan: Plan) -> Plan:
        note = self.__objective.note and f"loss: {self.__objective.note}"
        return dataclasses.replace(plan, _notes=(*plan._notes, note)) if note and note not in plan._notes else plan


def _overrides(instance: object, base: type, name: str) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)


def _diverged(outcome: Outcome, steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"The loss or its gradient was non-finite for {steps} step{'s' * (steps > 1)} in a row "
        f"({outcome.skipped}). The model has its last good weights. Check the data for NaN, lower the "
        "learning rate, or set clip_norm=."
    )
