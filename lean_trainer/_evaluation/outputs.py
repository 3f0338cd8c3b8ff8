"""A batch's output on the host, put together from those of its pieces."""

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
from lean_trainer._losses.tally import Weighting
from lean_trainer._optim.masters import full_dtype


class Outputs(Task):
    """`widens` gives 16-bit outputs back in fp32, for a model that came in fp32."""

    name, has_loss = "Prediction", False

    def __init__(self, compute: Callable[[Any], Any], *, widens: bool) -> None:
        self._compute, self._widens = compute, widens
        self._parts: list[Any] = []
        self._means: dict[Path, Means] = {}
        #: For each tensor or list that has rows, their axis.
        self._axes: dict[Path, int] = {}

    def compute(self, batch: Any) -> Loss:
        return Loss(torch.zeros(()), {}, None, objects={"output": self._compute(batch)})

    def take(self, loss: Loss, rows: int, weighting: Weighting | None, *, piece: bool) -> None:
        output = loss.objects["output"]
        for path, tensor in tensors(output) if piece else ():
            if not tensor.ndim and tensor.is_floating_point():  # Such as a model's own loss.
                self._means.setdefault(path, Means()).add(Loss(tensor, {}, None), rows, None)
        self._parts.append(map_leaves(self._on_host, output))

    def _on_host(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            host = leaf.detach().to("cpu", copy=True)
            return host.to(full_dtype(leaf.dtype)) if self._widens else host
        return leaf.to("cpu") if callable(getattr(leaf, "to", None)) else leaf

    def pop(self) -> Any:
        parts, self._parts = self._parts, []
        output = parts[0] if len(parts) == 1 else self._joined(parts, ())
        self._means = {}
        return output

    def _joined(self, parts: list[Any], path: Path) -> Any:
        first = parts[0]
        if path in self._axes and isinstance(first, Tensor):
            return torch.cat(parts, self._axes[path])
        if path in self._axes:
            rows = [row for part in parts for row in part]
            return np.concatenate(parts, self._axes[path]) if isinstance(first, np.ndarray) else type(first)(rows)
        if path in self._means:
            return first.new_tensor(self._means[path].result()[None])
        children = [children_of(part) or {} for part in parts]
        if not children[0]:
            return first
        return rebuild(
            first, {key: self._joined([each[key] for each in children], (*path, key)) for key in children[0]}
        )

    def difference(self, whole: Any, pieces: Sequence[Any], run: Callable[[Any, Task, bool], None]) -> float:
        trial = Outputs(self._compute, widens=True)
        run(whole, trial, False)
        expected = trial.pop()
        for piece in pieces:
            run(piece, trial, True)
        trial._axes = _row_axes(expected, trial._parts[0], ())
        difference = _distance(expected, trial.pop())
        self._axes = trial._axes
        return difference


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
        a, b = (torch.as_tensor(value).nan_to_num(0, 0, 0) * 1.0 for value in (expected, found))
        return float((a - b).norm() / a.norm().clamp(min=1e-12))
    ours, theirs = children_of(expected), children_of(found) or {}
    if ours is not None:
        return (
            max((_distance(ours[key], theirs[key]) for key in ours), default=0.0)
            if ours.keys() == theirs.keys()
            else math.inf
        )
    if isinstance(expected, float):
        return abs(expected - found) / max(abs(expected), 1e-12)
    return 0.0 if expected is found or expected == found else math.inf
