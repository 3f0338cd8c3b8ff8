"""Joins the results of many passes as if they were one: a loss with its metrics, or a batch's output."""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lean_trainer._core.state.reachable import is_metric
from lean_trainer._core.tensors import full_dtype, upcast
from lean_trainer._core.trees import Path, children_of, map_leaves, rebuild, tensors
from lean_trainer._core.world import World
from lean_trainer._planner.forward_only import ForwardTask
from lean_trainer._step.job import Job
from lean_trainer._step.losses.accumulator import read_pass
from lean_trainer._step.losses.shares import Pass, Shares, portable
from lean_trainer._step.losses.terms import Loss, terms_of, weighted_labels
from lean_trainer._step.losses.weighting import Weighting


def _read(loss: Loss, rows: int, weighting: Weighting | None) -> Pass:
    one = read_pass(loss, terms_of(loss.value) if loss.weight is None else None, weighting, lambda: rows)
    one.labels = weighted_labels(loss.value) if loss.metrics and loss.weight is None else None
    return one


def _means(passes: Iterable[Pass]) -> dict[str, float]:
    """The loss is NaN if nothing counted."""
    shares = Shares(list(passes))
    means = {name: float(value) for name, value in shares.means().items() if name is None or shares.counted}
    return {"loss" if name is None else name: value for name, value in means.items()}


class Evaluation(ForwardTask):
    """`metrics` are objects that are updated with each output and target, or functions of the two."""

    name, has_loss = "Evaluation", True

    def __init__(self, job: Job, metrics: Mapping[str, Any]) -> None:
        self._job, self._metrics = job, metrics
        self.passes: list[Pass] = []
        self._metric_objects: dict[str, Any] = {}
        self._seen: list[Any] = []
        self._postponed: list[Callable[[], None]] = []

    def compute(self, batch: Any) -> Loss:
        found: dict[str, Any] = {}
        self._postponed = []

        @torch.no_grad()
        def observe(output: Any, target: Any) -> None:
            output = upcast(map_leaves(lambda t: t.detach() if isinstance(t, Tensor) else t, output))
            for name, metric in self._metrics.items():
                found[name] = metric if is_metric(metric) else metric(output, target)
                if is_metric(metric) and isinstance(metric, nn.Module):
                    metric.update(output, target)  # type: ignore[operator]
                elif is_metric(metric):  # No snapshot could take the update back, so it waits until the pass counts.
                    self._postponed.append(functools.partial(metric.update, output, target))

        with self._job.loop.observing(observe if self._metrics else None):
            result = self._job.loss_fn(batch)
        if self._metrics and not found:
            raise ValueError(
                "metrics= needs an output and a target from the default compute_loss. Name the target 'labels', or "
                "return the metrics from your own compute_loss."
            )
        loss = Loss.read({**found, **(result if isinstance(result, Mapping) else {"loss": result})}, training=False)
        for name in found.keys() & loss.objects.keys():
            if not is_metric(loss.objects[name]):
                raise ValueError(f"The metric {name!r} must return one number. Take its mean over the batch.")
        return loss

    def new_metrics(self, loss: Loss) -> list[Any]:
        self._metric_objects |= {name: value for name, value in loss.objects.items() if is_metric(value)}
        new = [metric for metric in self._metric_objects.values() if not any(metric is seen for seen in self._seen)]
        self._seen += new
        check_metrics(new, self._job.world)
        return new

    def add(self, loss: Loss, rows: int, weighting: Weighting | None, *, is_split: bool) -> None:
        self.passes.append(_read(loss, rows, weighting))
        while self._postponed:
            self._postponed.pop()()

    def difference(self, whole: Any, microbatches: list[Any], run: Callable[[list[Any], ForwardTask], None]) -> float:
        run([whole], together := Evaluation(self._job, {}))
        run(microbatches, apart := Evaluation(self._job, {}))
        expected, found = _means(together.passes)["loss"], _means(apart.passes)["loss"]
        return 0.0 if math.isnan(expected) and math.isnan(found) else _distance(expected, found)

    def result(self, *, has_batches: bool) -> dict[str, Any]:
        """Over all ranks. One that has had no batch of its own adds nothing."""
        world, own = self._job.world, portable(self.passes, self._job.weights.parameters())
        metrics: dict[str, Any] = _means(itertools.chain(*world.gather("an evaluation", own if has_batches else [])))
        for name, metric in self._metric_objects.items():
            if not has_batches:
                metric.reset()
            computed = _computed(metric, world)
            members = computed if isinstance(computed, Mapping) else {"": computed}
            metrics |= {"_".join(filter(None, (name, member))): value for member, value in members.items()}
        return world.gather("the metrics", {name: map_leaves(_plain, value) for name, value in metrics.items()})[0]


def check_metrics(metrics: Iterable[Any], world: World) -> None:
    for metric in filter(is_metric, metrics) if world.size > 1 else ():
        if not (isinstance(metric, nn.Module) and any(hasattr(part, "dist_sync_fn") for part in metric.modules())):
            raise ValueError(
                f"{type(metric).__name__} would see only one rank's share of the data. Derive it from "
                "torchmetrics.Metric, or use a function of the output and the target."
            )


def _computed(metric: Any, world: World) -> Any:
    """On the host, since one that has kept every row needs much memory. torchmetrics joins the ranks' states itself."""
    modules: Iterable[Any] = metric.cpu().modules() if isinstance(metric, nn.Module) else ()
    own_gathers = [(module, module.dist_sync_fn) for module in modules if hasattr(module, "dist_sync_fn")]

    def gather(state: Tensor, group: Any = None) -> list[Tensor]:
        """A rank without a batch has an empty state, whose dtype may differ."""
        states = world.gather("a metric's state", state)
        return [each for each in states if each.numel()] or states[:1]

    try:
        for module, own in own_gathers:
            module.dist_sync_fn = gather if world.joined else own
        return metric.compute()
    finally:
        for module, own in own_gathers:
            module.dist_sync_fn = own


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 else value.detach().to("cpu", copy=True)
    return value


class Unjoinable(ValueError):
    def __init__(self, path: Path) -> None:
        keys = "".join(f"[{key!r}]" for key in path)
        super().__init__(f"the output{keys} differs between microbatches in more than its rows")


@dataclass(eq=False)
class Prediction(ForwardTask):
    """A batch's output on the host."""

    name, has_loss = "Prediction", False

    function: Callable[[Any], Any]
    #: Whether 16-bit outputs are given back in fp32, as for a model that came in fp32.
    upcasts: bool
    #: Only an output that is differentiated, or has a mean to be weighted over microbatches, needs a graph.
    needs_graph: bool = False
    outputs: list[Any] = field(default_factory=list)
    #: For each tensor or list that has rows, their axis.
    row_axes: dict[Path, int] = field(default_factory=dict)
    _scalars: dict[Path, list[Pass]] = field(default_factory=lambda: defaultdict(list))

    def start(self, function: Callable[[Any], Any]) -> None:
        """Before each batch. The last one may have failed halfway."""
        self.function, self.outputs, self._scalars = function, [], defaultdict(list)

    def compute(self, batch: Any) -> Loss:
        """The output travels as a loss's extra, since that is what a forward pass returns."""
        with torch.set_grad_enabled(self.needs_graph):
            return Loss(torch.zeros(()), {}, None, objects={"output": self.function(batch)})

    def adapts_to(self, error: RuntimeError) -> bool:
        adapts = not self.needs_graph and "require grad" in str(error)
        self.needs_graph |= adapts
        return adapts

    def add(self, loss: Loss, rows: int, weighting: Weighting | None, *, is_split: bool) -> None:
        output = loss.objects["output"]
        for path, scalar in _scalars_in(output).items() if is_split else ():
            self._scalars[path].append(_read(Loss(scalar, {}, None), rows, None))
        self.outputs.append(map_leaves(self._on_host, output))

    def _on_host(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            host = leaf.detach().to("cpu", copy=True)
            return host.to(full_dtype(leaf.dtype)) if self.upcasts else host
        if next(tensors(leaf), None) is None:
            return leaf
        if callable(getattr(leaf, "to", None)):
            return leaf.to("cpu")
        other = copy.copy(leaf)
        vars(other).update(map_leaves(self._on_host, vars(leaf)))
        return other

    def pop(self) -> Any:
        parts, self.outputs = self.outputs, []
        return parts[0] if len(parts) == 1 else self._joined(parts, ())

    def _joined(self, parts: list[Any], path: Path) -> Any:
        first, children = parts[0], [children_of(part) or {} for part in parts]
        if path in self._scalars:
            return first.new_tensor(_means(self._scalars[path])["loss"])
        if isinstance(first, Tensor | np.ndarray):
            if path not in self.row_axes and not any(_distance(first, part) for part in parts):
                return first
            axis = self.row_axes.get(path, 0)  # The few rows that were compared may have had no entry in it.
            if not first.ndim or len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
                raise Unjoinable(path)
            return torch.cat(parts, axis) if isinstance(first, Tensor) else np.concatenate(parts, axis)
        if type(first) in (list, tuple) and (path in self.row_axes or len(set(map(len, parts))) > 1):
            return type(first)(row for part in parts for row in part)
        if any(each.keys() != children[0].keys() for each in children):
            raise Unjoinable(path)
        if children[0]:
            return rebuild(first, {key: self._joined([c[key] for c in children], (*path, key)) for key in children[0]})
        if any(_distance(first, part) for part in parts):
            raise Unjoinable(path)
        return first

    def difference(self, whole: Any, microbatches: list[Any], run: Callable[[list[Any], ForwardTask], None]) -> float:
        run([whole], trial := Prediction(self.function, upcasts=True, needs_graph=self.needs_graph))
        expected = trial.pop()
        trial.needs_graph |= bool(_scalars_in(expected))
        run(microbatches, trial)
        trial.row_axes = _row_axes(expected, trial.outputs[0], ())
        difference = _distance(expected, trial.pop())
        self.row_axes, self.needs_graph = trial.row_axes, trial.needs_graph
        return difference


def _scalars_in(output: Any) -> dict[Path, Tensor]:
    """Such as a model's own loss."""
    return {path: tensor for path, tensor in tensors(output) if not tensor.ndim and tensor.is_floating_point()}


def _row_axes(whole: Any, part: Any, path: Path) -> dict[Path, int]:
    if isinstance(whole, Tensor | np.ndarray):
        shorter = [axis for axis, (a, b) in enumerate(zip(whole.shape, part.shape, strict=True)) if a != b]
        return {path: shorter[0]} if shorter else {}
    if isinstance(whole, list | tuple) and len(whole) != len(part):
        return {path: 0}
    ours, theirs = children_of(whole) or {}, children_of(part) or {}
    return {p: axis for key in ours for p, axis in _row_axes(ours[key], theirs[key], (*path, key)).items()}


def _distance(expected: Any, found: Any) -> float:
    """The largest relative difference between two outputs."""
    if isinstance(expected, Tensor | np.ndarray):
        if expected.shape != found.shape:
            return math.inf
        if isinstance(expected, np.ndarray) and expected.dtype.kind not in "biufc":
            return 0.0 if np.array_equal(expected, found) else math.inf
        a, b = (torch.as_tensor(value).nan_to_num(0, 0, 0) * 1.0 for value in (expected, found))
        return float((a - b).norm() / a.norm().clamp(min=1e-12))
    ours, theirs = children_of(expected), children_of(found) or {}
    if ours is not None:
        distances = (_distance(ours[key], theirs[key]) for key in ours)
        return max(distances, default=0.0) if ours.keys() == theirs.keys() else math.inf
    if next(tensors(expected), None) is not None:
        return _distance(vars(expected), vars(found))
    if isinstance(expected, float):
        return abs(expected - found) / max(abs(expected), 1e-12)
    return 0.0 if expected is found or expected == found else math.inf
