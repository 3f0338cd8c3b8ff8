"""The share of an offloaded update that the CPU takes."""

import copy
import signal
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from internals import (
    CPU_UPDATE_BUFFERED,
    CPU_UPDATE_NOTABLE,
    CPU_UPDATE_RATE,
    cpu_adam,
)
from stand_ins import launches_fixture  # noqa: F401
from support import adamw, drift, flat, values
from torch import nn

from lean_trainer import Engine, Trainer
from lean_trainer.callbacks import SaveCheckpoints


@pytest.fixture
def cpu_updates(gpu, launches, monkeypatch):
    monkeypatch.setattr(CPU_UPDATE_NOTABLE, 0)
    monkeypatch.setattr(CPU_UPDATE_RATE, lambda: 2e8 if gpu.type == "cpu" else 3e9)


@pytest.mark.parametrize(
    ("others", "accumulate", "clip_norm"),
    [
        (["offload_optimizer"], 1, 0.01),
        (["offload_optimizer"], 5, 0.01),
        (["offload_weights"], 2, 0.01),
        (["offload_optimizer", "step_in_backward"], 1, None),
        (["offload_weights", "step_in_backward"], 1, 0.01),
    ],
    ids=str,
)
def test_the_cpus_share_of_an_update_is_the_gpus(cpu_updates, monkeypatch, others, accumulate, clip_norm):
    """Five batches sum their gradients in fp32. One step is not finite, and a hook writes to a weight after each."""
    monkeypatch.setattr(CPU_UPDATE_BUFFERED, 0)  # The parts take turns in two buffers.
    start, batches = flat(512, 3), values(4, 512, count=4 * accumulate)
    batches[accumulate][0][0, 0] = torch.nan

    class Hooked(Trainer):
        def on_step_end(self):
            self.model[4].weight.data[:3] *= 0.5

    def fit(*more):
        options = {
            "strategies": ["half", *others, *more],
            "exclude": ["compile", *["cpu_update"] * (not more)],
            "accumulate": accumulate,
        }
        trainer = Hooked(copy.deepcopy(start), optimizer=adamw, clip_norm=clip_norm, **options)
        return trainer, trainer.fit(batches).plan

    (alone, _), (shared, plan) = fit(), fit("cpu_update")
    assert "the CPU updates" in str(plan)
    assert drift(shared.model, alone.model, start) < 2e-3
    for ours, theirs in zip(shared.optimizer.state.values(), alone.optimizer.state.values(), strict=True):
        assert ours["step"] == theirs["step"] == 3
        assert (ours["exp_avg"] - theirs["exp_avg"]).norm() < 2e-2 * theirs["exp_avg"].norm()


ON_THE_CPU = {"strategies": ["half", "offload_optimizer", "cpu_update"], "exclude": ["compile"]}


class Shrinking(nn.Linear):
    on = False

    def forward(self, x):
        if self.on:
            self.weight.data.mul_(0.9)
        return super().forward(x)


def shrink_from_now(trainer):
    for layer in trainer.model:
        layer.on = True


def replace_moments(trainer):
    for parameter, state in trainer.optimizer.state.items():
        state["exp_avg"] = torch.zeros_like(parameter, dtype=torch.bfloat16)
        state["exp_avg_sq"] = state["exp_avg_sq"].t().contiguous().t()


@pytest.mark.parametrize("change", [shrink_from_now, replace_moments])
def test_the_cpu_sees_what_changes_after_planning(cpu_updates, change):
    class Hooked(Trainer):
        def on_step_end(self):
            if self.state.step == 3:
                change(self)

    start, batches = nn.Sequential(*(Shrinking(256, 256) for _ in range(3))), values(4, 256, count=4)
    shared = Hooked(copy.deepcopy(start), optimizer=adamw, **ON_THE_CPU)
    alone = Hooked(copy.deepcopy(start), optimizer=adamw, strategies=["half"], exclude=["compile", "cpu_update"])
    assert "the CPU updates" in str(shared.fit(batches).plan)
    alone.fit(batches)
    assert drift(shared.model, alone.model, start) < 5e-3


def test_a_run_resumes_where_the_cpu_has_no_kernel(cpu_updates, monkeypatch, tmp_path):
    batches, saving = values(4, 256, count=4), SaveCheckpoints(tmp_path, every=2)
    Trainer(flat(256, 3), optimizer=adamw, callbacks=[saving], **ON_THE_CPU).fit(batches, steps=2)
    monkeypatch.setattr(CPU_UPDATE_RATE, lambda: 0.0)
    result = Trainer(flat(256, 3), optimizer=adamw, exclude=["compile"]).fit(batches, steps=4, resume=tmp_path)
    assert "the CPU updates" not in str(result.plan)


def test_ctrl_c_waits_for_the_cpus_update(cpu_updates, monkeypatch):
    model, (batch,), kernel, calls = flat(256, 3), values(4, 256, count=1), cpu_adam.adam, []
    optimizer = adamw(model.parameters())

    def interrupted(*arguments):
        if not calls:
            time.sleep(0.5)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        calls.append(kernel(*arguments))

    with Engine(model, optimizer, **ON_THE_CPU) as engine:
        engine.step(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch)
        monkeypatch.setattr(cpu_adam, "adam", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.step(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch)
        done = len(calls)
    assert done == len(calls) > 0
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}
