"""When a run that fits gets another plan for the sake of speed, and when it moves between the plans that it has."""

import random

import pytest
import torch
from internals import (
    CUDA_GRAPH_COULD_HELP,
    CUDA_GRAPH_SETUP_SECONDS,
    PLAN_COST_SECONDS,
    TIME_TRIAL,
    CachedPlan,
    Plan,
    PlanCache,
    Size,
)
from support import adamw, classes, tower

from lean_trainer import Trainer

SMALL, LARGE = (Size.of([torch.zeros(rows)]) for rows in (8, 64))


def layouts_for(sizes):
    fast = CachedPlan(Plan((), 0, layout=(0,)), SMALL, [SMALL], failed=[LARGE])
    repertoire, layouts = PlanCache([fast, CachedPlan(Plan((), 0, layout=(1,)), LARGE, [LARGE])]), [(1,)]
    for size in sizes:
        layouts.append(repertoire.choose(size, layouts[-1]).plan.layout)
    return [layout for (layout,) in layouts[1:]]


def test_sizes_that_swing_soon_stop_moving_the_state():
    sizes = random.Random(0).choices([SMALL, LARGE], [4, 1], k=1000)
    layouts = layouts_for(sizes)
    assert all(layout for layout, size in zip(layouts, sizes, strict=True) if size is LARGE)
    assert 0 < sum(map(int.__ne__, layouts, layouts[1:])) <= 6


def test_a_rare_large_batch_leaves_the_faster_plan_to_the_rest():
    assert layouts_for(([LARGE] + [SMALL] * 99) * 10) == ([1] * 4 + [0] * 96) * 10


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize(("rows", "step"), [([16] * 4 + [2] * 2 + [16] * 3, 7), ([32] + [16] * 11, 10)])
def test_a_stream_gets_a_strategy_for_speed_once_it_has_lasted(monkeypatch, capsys, rows, step):
    times = {"": 1.0, "replayed": 0.5}
    monkeypatch.setattr(TIME_TRIAL, lambda job, found, batch: times[found.profiled.mode])
    monkeypatch.setattr(PLAN_COST_SECONDS, lambda cost, **_: times[cost.profiled.mode])
    monkeypatch.setattr(CUDA_GRAPH_COULD_HELP, lambda self, cost: True)
    monkeypatch.setattr(CUDA_GRAPH_SETUP_SECONDS, lambda self, profiled: 1.0)
    batches = [classes(count, 1)[0] for count in rows]
    result = Trainer(tower(3), optimizer=adamw, exclude=["half", "autocast", "compile"]).fit(iter(batches))
    assert [strategy.name for strategy in result.plan.strategies] == ["cuda_graph"]
    news = [line for line in capsys.readouterr().out.splitlines() if line.startswith("New plan")]
    assert news == [f"New plan at step {step}: the run is long enough to try for more speed."]
