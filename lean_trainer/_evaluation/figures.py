"""The loss and the metrics of many batches, as if they were one."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer._batches import map_leaves
from lean_trainer._evaluation.inference import Task
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss, Objective
from lean_trainer._losses.shares import Pass, Shares, portable
from lean_trainer._losses.tally import read_pass
from lean_trainer._losses.terms import terms_of, weighted_labels
from lean_trainer._losses.weighting import Weighting
from lean_trainer._reach.inventory import is_metric
from lean_trainer._world.world import World
from lean_trainer.strategies._precision import widened


class Means:
    """A few numbers for each pass."""

    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self.passes = list(passes)

    def add(self, loss: Loss, rows: int, weighting: Weighting | None) -> None:
        one = read_pass(loss, terms_of(loss.value) if loss.weight is None else None, weighting, lambda: rows)
        one.labels = weighted_labels(loss.value) if loss.metrics and loss.weight is None else None
        self.passes.append(one)

    def result(self) -> dict[Any, float]:
        """The loss is under None, and is NaN if nothing counted."""
        shares = Shares(self.passes)
        return {name: float(value) for name, value in shares.figures().items() if name is None or shares.counted}


class Figures(Task):
    """`metrics` are objects that are updated with each output and target, or functions of the two."""

    name, has_loss = "Evaluation", True

    def __init__(self, job: Job, objective: Objective, metrics: Mapping[str, Any]) -> None:
        self._job, self._objective, self._metrics = job, objective, metrics
        self._means = Means()
        self._gatherers: dict[str, Any] = {}
        self._was_reset: list[Any] = []
        self._postponed: list[Callable[[], None]] = []

    def compute(self, batch: Any) -> Loss:
        found: dict[str, Any] = {}
        self._postponed = []

        def observe(output: Any, target: Any) -> None:
            with torch.no_grad():
                output = widened(map_leaves(lambda t: t.detach() if isinstance(t, Tensor) else t, output))
                for name, metric in self._metrics.items():
                    if is_metric(metric):
                        self._update(metric, functools.partial(metric.update, output, target))
                    found[name] = metric if is_metric(metric) else metric(output, target)

        self._objective.observer = observe if self._metrics else None
        try:
            result = self._job.compute_loss(batch)
        finally:
            self._objective.observer = None
        if self._metrics and not found:
            raise ValueError(
                "metrics= needs an output and a target from the default compute_loss. Name the target 'labels', or "
                "return the metrics from your own compute_loss."
            )
        loss = Loss.read(
            {**found, **result} if isinstance(result, Mapping) else {**found, "loss": result}, training=False
        )
        for name in found.keys() & loss.objects.keys():
            if not is_metric(loss.objects[name]):
                raise ValueError(f"The metric {name!r} must return one number. Take its mean over the batch.")
        return loss

    def _update(self, metric: object, update: Callable[[], None]) -> None:
        if isinstance(metric, nn.Module):
            update()
        else:  # No snapshot could take it back, so it waits until the pass counts.
            self._postponed.append(update)

    def must_repeat(self, loss: Loss) -> Callable[[], None] | None:
        """A metric object is known only once it has been updated, and must start from nothing."""
        self._gatherers |= {name: value for name, value in loss.objects.items() if is_metric(value)}
        new = [metric for metric in self._gatherers.values() if not any(metric is known for known in self._was_reset)]
        self._was_reset += new

        def reset() -> None:
            for metric in new:
                metric.reset()

        return reset if new else None

    def take(self, loss: Loss, rows: int, weighting: Weighting | None, *, piece: bool) -> None:
        self._means.add(loss, rows, weighting)
        while self._postponed:
            self._postponed.pop()()

    def difference(self, whole: Any, pieces: Sequence[Any], run: Callable[[Any, Task, bool], None]) -> float:
        together, apart = (Figures(self._job, self._objective, {}) for _ in range(2))
        run(whole, together, False)
        for piece in pieces:
            run(piece, apart, True)
        expected, found = (task._means.result()[None] for task in (together, apart))
        return 0.0 if math.isnan(expected) and math.isnan(found) else abs(found - expected) / max(abs(expected), 1e-12)

    def result(self, *, counts: bool) -> dict[str, Any]:
        """Over all ranks. `counts` is false on one that has had no batch of its own."""
        world = self._job.world
        own = portable(self._means.passes, self._job.weights.parameters())
        means = Means(chain(*world.gather("an evaluation", own if counts else [])))
        figures = {"loss" if name is None else name: value for name, value in means.result().items()}
        for name, metric in self._gatherers.items():
            if not counts:
                metric.reset()
            value = _computed(metric, world)
            each = value if isinstance(value, Mapping) else {"": value}
            figures |= {"_".join(filter(None, (name, member))): figure for member, figure in each.items()}
        return world.gather("the figures", {name: map_leaves(_plain, value) for name, value in figures.items()})[0]


def _computed(metric: Any, world: World) -> Any:
    """On the host, since one that has kept every row needs much memory. torchmetrics joins the ranks' states itself."""
    modules = metric.cpu().modules() if isinstance(metric, nn.Module) else ()
    members: list[Any] = [module for module in modules if hasattr(module, "dist_sync_fn")]
    if world.size > 1 and not members:
        warnings.warn(
            f"{type(metric).__name__} has seen only rank 0's share of the data. Use a torchmetrics object, or a "
            "function of the output and the target.",
            stacklevel=2,
        )

    def everyones(state: Tensor, group: Any = None) -> list[Tensor]:
        """A rank without a batch has an empty state, whose dtype may differ."""
        states = world.gather("a metric's state", state)
        return [each for each in states if each.numel()] or states[:1]

    own = [member.dist_sync_fn for member in members]
    try:
        for member, function in zip(members, own, strict=True):
            member.dist_sync_fn = everyones if world.joined else function
        return metric.compute()
    finally:
        for member, function in zip(members, own, strict=True):
            member.dist_sync_fn = function


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 else value.detach().to("cpu", copy=True)
    return value
