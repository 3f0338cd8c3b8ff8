"""Compares the loss of a whole batch with that of its parts, by forward passes that keep nothing.

Gradients are compared on a few rows only, which cannot show a threshold on their number, as in `output[:8]`.
"""

import functools
import math
from contextlib import nullcontext
from typing import Any

import torch

from lean_trainer._errors import Unsuitable
from lean_trainer._forward import Forward
from lean_trainer._job import Job
from lean_trainer._losses.objective import Loss
from lean_trainer._losses.shares import Pass, Shares
from lean_trainer._losses.tally import read_pass
from lean_trainer._losses.terms import terms_of
from lean_trainer._losses.weighting import MEAN, SUM
from lean_trainer._planning.row_flow import WithoutChance
from lean_trainer._planning.sandbox import forgetting, released, sandbox
from lean_trainer.strategies.base import Setup
from lean_trainer.strategies.microbatch import Microbatch

_FEW_ROWS, _MOST_PARTS = 4, 16


def check_at_size(job: Job, setup: Setup, batch: Any, parts: tuple[int, int], limit: int, tolerance: float) -> None:
    """On as many rows as fit in `limit`. `parts` has the fewest rows of a part, and the most that a step takes."""
    rows, (first, most) = job.cutter.rows(batch), parts
    while rows > _FEW_ROWS:
        # Without a graph a pass takes less memory, and tells nothing of its terms.
        for graph in (True, False) if rows <= _MOST_PARTS * most else (True,):
            sample = job.cutter.head(batch, rows)
            rest = job.cutter.take(sample, slice(first, None))
            count = 1 if graph else max(1, min(-(-rows // most), (rows - first) // first))
            pieces = (
                job.cutter.split(sample, count + 1)
                if rest is None
                else [job.cutter.head(sample, first), *job.cutter.split(rest, count)]
            )
            try:
                with job.meter.measure(limit):
                    agree = _agree(
                        _read(job, setup, sample, graph=graph), [_read(job, setup, p) for p in pieces], tolerance
                    )
            except RuntimeError as error:
                if graph and not isinstance(error, torch.OutOfMemoryError):
                    raise
                released(error)
                continue
            if not agree:
                raise Unsuitable(Microbatch.name, f"the loss of {rows} rows is not that of their parts")
            return
        rows //= 2


def _read(job: Job, setup: Setup, batch: Any, *, graph: bool = True) -> tuple[Pass, list[int] | None]:
    """With the sizes of its terms, if they can be told."""

    def compute(piece: Any) -> Loss:
        with torch.set_grad_enabled(graph):
            return Loss.read(job.compute_loss(piece), training=graph)

    forward = Forward(job, setup, compute)
    forward.records = True
    with sandbox(job, setup, [batch]), WithoutChance():
        with nullcontext() if job.findings.double_backward else forgetting():
            loss = forward(batch)
        terms = terms_of(loss.value) if loss.weight is None else None
        one = read_pass(loss, terms, job.findings.weighting, functools.partial(job.cutter.rows, batch))
        return one, [term.size for term in terms] if terms else None


def _agree(whole: tuple[Pass, list[int] | None], parts: list[tuple[Pass, list[int] | None]], tolerance: float) -> bool:
    (joined, sizes), counted = whole, [(one, own or []) for one, own in parts if one.weight]
    if sizes and any(len(own) != len(sizes) for _, own in counted):
        return False
    for at, term in enumerate(joined.terms if sizes and counted else ()):
        count = sum(one.terms[at].counted for one, _ in counted)
        if term.kind == MEAN and not math.isclose(term.counted, count, rel_tol=0.01):
            return False
        if term.kind == SUM and sizes and sizes[at] != sum(own[at] for _, own in counted):
            return False
    scale = abs(joined.loss) + sum(abs(term.value or 0) for one, _ in counted[-1:] for term in one.terms)
    return not abs(Shares([one for one, _ in parts]).figures()[None] - joined.loss) > tolerance / 6 * scale
