"""A batch's output on the host, put together from those of its pieces."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer._batches import Path, children_of, map_leaves, rebuild, tensors
from lean_trainer._evaluation.figures import Means
from lean_trainer._evaluation.inference import Task
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.weighting import Weighting
from lean_trainer._optim.masters import full_dtype


class Unjoinable(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{'the output' + ''.join(f'[{key!r}]' for key in path)} differs between pieces in more than its rows"
        )


class Outputs(Task):
    """`widens` gives 16-bit outputs back in fp32, for a model that came in fp32."""

    name, has_loss = "Prediction", False

    def __init__(self, compute: Callable[[Any], Any], *, widens: bool, graph: bool = False) -> None:
        self._compute, self._widens = compute, widens
        #: Only an output that is differentiated, or has a mean to be weighted over pieces, needs a graph.
        self._graph = graph
        self._parts: list[Any] = []
        self._means: dict[Path, Means] = {}
        #: For each tensor or list that has rows, their axis.
        self._axes: dict[Path, int] = {}

    def compute(self, batch: Any) -> Loss:
        """The output travels as a loss's extra, since that is what a forward pass returns."""
        with torch.set_grad_enabled(self._graph):
            return Loss(torch.zeros(()), {}, None, objects={"output": self._compute(batch)})

    def adapts_to(self, error: RuntimeError) -> bool:
        adapts = not self._graph and "require grad" in str(error)
        self._graph |= adapts
        return adapts

    def take(self, loss: Loss, rows: int, weighting: Weighting | None, *, piece: bool) -> None:
        output = loss.objects["output"]
        for path, scalar in _scalars(output).items() if piece else ():
            self._means.setdefault(path, Means()).add(Loss(scalar, {}, None), rows, None)
        self._parts.append(map_leaves(self._on_host, output))

    def _on_host(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            host = leaf.detach().to("cpu", copy=True)
            return host.to(full_dtype(leaf.dtype)) if self._widens else host
        if next(tensors(leaf), None) is None:
            return leaf
        if callable(getattr(leaf, "to", None)):
            return leaf.to("cpu")
        other = copy.copy(leaf)
        vars(other).update(map_leaves(self._on_host, vars(leaf)))
        return other

    def pop(self) -> Any:
        parts, self._parts = self._parts, []
        output = parts[0] if len(parts) == 1 else self._joined(parts, ())
        self._means = {}
        return output

    def _joined(self, parts: list[Any], path: Path) -> Any:
        first, children = parts[0], [children_of(part) or {} for part in parts]
        if path in self._means:
            return first.new_tensor(self._means[path].result()[None])
        if isinstance(first, Tensor | np.ndarray):
            if path not in self._axes and not any(_distance(first, part) for part in parts):
                return first
            axis = self._axes.get(path, 0)  # The few rows that were compared may have had no entry in it.
            if not first.ndim or len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
                raise Unjoinable(path)
            return torch.cat(parts, axis) if isinstance(first, Tensor) else np.concatenate(parts, axis)
        if type(first) in (list, tuple) and (path in self._axes or len(set(map(len, parts))) > 1):
            return type(first)(row for part in parts for row in part)
        if any(each.keys() != children[0].keys() for each in children):
            raise Unjoinable(path)
        if children[0]:
            return rebuild(first, {key: self._joined([c[key] for c in children], (*path, key)) for key in children[0]})
        if any(_distance(first, part) for part in parts):
            raise Unjoinable(path)
        return first

    def difference(self, whole: Any, pieces: Sequence[Any], run: Callable[[Any, Task, bool], None]) -> float:
        trial = Outputs(self._compute, widens=True, graph=self._graph)
        run(whole, trial, False)
        expected = trial.pop()
        trial._graph |= bool(_scalars(expected))
        for piece in pieces:
            run(piece, trial, True)
        trial._axes = _row_axes(expected, trial._parts[0], ())
        difference = _distance(expected, trial.pop())
        self._axes, self._graph = trial._axes, trial._graph
        return difference


def _scalars(output: Any) -> dict[Path, Tensor]:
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
    if isinstance(expected, Tensor | np.ndarray):
        if expected.shape != found.shape:
            return math.inf
        if isinstance(expected, np.ndarray) and expected.dtype.kind not in "biufc":
            return 0.0 if np.array_equal(expected, found) else math.inf
        a, b = (torch.as_tensor(value).nan_to_num(0, 0, 0) * 1.0 for value in (expected, found))
        return float((a - b).norm() / a.norm().clamp(min=1e-12))
    ours, theirs = children_of(expected), children_of(found) or {}
    if ours is not None:
        return (
            max((_distance(ours[key], theirs[key]) for key in ours), default=0.0)
            if ours.keys() == theirs.keys()
            else math.inf
        )
    if next(tensors(expected), None) is not None:
        return _distance(vars(expected), vars(found))
    if isinstance(expected, float):
        return abs(expected - found) / max(abs(expected), 1e-12)
    return 0.0 if expected is found or expected == found else math.inf
