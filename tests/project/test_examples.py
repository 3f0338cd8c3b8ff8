"""The examples, in their small form, show what they say that they show."""

import math
import os
import re
import runpy
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from internals import registered
from launching import torchrun
from support import TOLERANCE, classes, sgd, tower

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Runs a script, and gives its variables."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__"))

    monkeypatch.syspath_prepend(EXAMPLES)
    with mock.patch.dict(registered):
        yield run


def names(result):
    return {strategy.name for strategy in result.plan.strategies}


def assert_same_training(result, plain):
    """The changes of the loss are compared, since a few small steps leave the loss itself almost as it was."""
    ours, theirs = (torch.tensor(run.losses) for run in (result, plain))
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)
    assert (ours.diff() - theirs.diff()).norm() < TOLERANCE[result.plan.fidelity] * theirs.diff().norm()


def test_late_optimizer_state_is_foreseen(example, capsys):
    run = example("late_optimizer_state")
    assert "over the budget in optimizer.step()" in capsys.readouterr().out
    assert run.result.peak_bytes <= run.budget < run.unlimited.peak_bytes
    assert "step_in_backward" in names(run.result)
    assert_same_training(run.result, run.unlimited)


def test_a_wide_network_is_not_given_autocast_which_would_cost_it_memory(example):
    run = example("wide_network")
    assert run.result.peak_bytes < 0.8 * run.fp32.peak_bytes < 0.8 * run.autocast.peak_bytes
    assert names(run.result) == {"step_in_backward"}
    assert "passed over autocast: it would take" in str(run.result.plan)
    assert_same_training(run.result, run.fp32)


def test_inner_steps_are_not_given_a_plan_that_costs_more_and_are_right_in_fp16(example, capsys):
    run = example("inner_steps")
    assert "11 copies of batch[0]" in capsys.readouterr().out
    copies = 10 * 2 * run.rows * run.width
    assert run.fp16.peak_bytes > run.fp32.peak_bytes + copies
    assert run.required.peak_bytes > run.result.peak_bytes + copies
    assert names(run.result) == set()
    assert run.error < 0.01
    assert_same_training(run.result, run.fp32)
    assert_same_training(run.required, run.fp32)


def test_half_saves_memory_and_trains_where_a_plain_half_gives_nan(example):
    run = example("half_precision")
    assert math.isnan(run.halved.losses[-1])
    assert run.result.peak_bytes < 0.7 * run.fp32.peak_bytes
    assert "fp32 in head" in str(run.result.plan)
    assert_same_training(run.result, run.fp32)


@pytest.mark.slow
def test_every_rank_holds_about_the_same_and_less_than_under_plain_ddp():
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "LEAN_TRAINER_TIMEOUT": "90"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, *torchrun(2), str(EXAMPLES / "every_rank.py")]
    printed = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = re.findall(r"^rank \d +([\d.]+) MB +([\d.]+) MB$", printed, re.MULTILINE)
    plain, ours = zip(*(map(float, row) for row in rows), strict=True)
    assert len(ours) == 2
    assert max(ours) < min(1.1 * min(ours), 0.6 * min(plain))
    first, second = map(float, re.search(r"last loss +([\d.]+) +([\d.]+)", printed).groups())
    assert first == pytest.approx(second, abs=2e-5)


def test_the_gan_finds_the_data(example):
    run = example("gan")
    assert run.before > 3
    assert run.after < 0.5
    assert run.trainer.state.metrics["penalty"] < 0.5


def test_the_planner_picks_a_strategy_of_the_users_own(example):
    run = example("own_strategy")
    assert names(run.result) == {"save_in_bf16"}
    assert run.result.peak_bytes < 0.7 * run.plain.peak_bytes
    assert_same_training(run.result, run.plain)


def test_the_plain_loop_frees_its_copy_and_leaves_the_model_alone(example):
    model, seen = tower(1), []
    before = model[0].weight.detach().clone()

    def loss(own, x, y):
        seen.append(weakref.ref(own[0].weight))
        return F.cross_entropy(own(x), y)

    example("baseline").plain_loop(model, classes(8), loss, sgd, torch.device("cpu"))
    assert [reference() for reference in seen] == [None] * 3
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("name", "arguments", "remedy"), [("wide_network", ["--full"], "CUDA"), ("every_rank", [], "torchrun")]
)
def test_an_example_says_what_it_lacks(example, capsys, name, arguments, remedy):
    with pytest.raises(SystemExit) as stop:
        example(name, *arguments)
    assert remedy in f"{stop.value} {capsys.readouterr().err}"
