"""A resumed run is the run that was never stopped."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import Residual, assert_same_bits, classes, drift, flat, plain_peak, seed, tower, values
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lean_trainer import BudgetError, Trainer
from lean_trainer.callbacks import EMA, Callback, EarlyStopping, SaveCheckpoints
from lean_trainer.strategies import Half


class Noisy(Dataset):
    """Draws from all three global generators."""

    def __init__(self, rows=32):
        self.inputs = torch.linspace(-2, 2, rows * 8).sin().view(rows, 8)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * (torch.rand(()) + random.random() + np.random.rand()), index % 4


class Diary(Callback):
    def __init__(self):
        self.lines = []

    def on_epoch_start(self, trainer):
        self.lines.append(("epoch", trainer.state.epoch))

    def on_step_end(self, trainer):
        self.lines.append((trainer.state.step, trainer.state.loss, trainer.optimizer.param_groups[0]["lr"]))

    def on_validation_end(self, trainer):
        self.lines.append(("validation", trainer.state.metrics["val_loss"]))

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if trainer.state.step == self.step:
            trainer.stop()


def chancy(norm=True):
    return tower(
        2, block=lambda w: Residual(w, nn.Sequential(nn.BatchNorm1d(4 * w) if norm else nn.Tanh(), nn.Dropout(0.2)))
    )


def shuffled(**options):
    return lambda: DataLoader(Noisy(), **{"batch_size": 8, "shuffle": True} | options)


def check_resumed(folder, model, make_loader=None, *, stop=5, fit=(), kind=Trainer, callbacks=tuple, **options):
    held_out = classes(6, 2)

    def run(*extra, first_seed=1, **more):
        seed(first_seed)
        own = [Diary(), EMA(0.9), EarlyStopping(patience=9), *callbacks()]
        trainer = kind(copy.deepcopy(model), callbacks=[*extra, *own], **{"lr": 1e-2, "quiet": True} | options)
        result = trainer.fit((make_loader or shuffled())(), held_out, **{"steps": 12} | dict(fit) | more)
        return trainer, result, own

    whole, expected, theirs = run()
    _, first, _ = run(SaveCheckpoints(folder), StopAt(stop))
    resumed, second, ours = run(first_seed=2, resume=folder)
    assert first.losses + second.losses == expected.losses
    assert_same_bits(resumed.model, whole.model)
    assert resumed.state == whole.state
    assert ours[0].lines == theirs[0].lines
    torch.testing.assert_close(ours[1].state_dict(), theirs[1].state_dict(), rtol=0, atol=0)
    assert (ours[2].best, ours[2].waited) == (theirs[2].best, theirs[2].waited)
    assert second.plan == expected.plan
    assert second.peak_bytes <= resumed.budget
    return second


OPTIONS = {
    "plain": {"scheduler": {"name": "cosine", "warmup": 2}},
    "half": {"strategies": ["half"], "clip_norm": 0.5},
    "fp16": {"strategies": [Half(torch.float16, initial_scale=2.0**20)], "scheduler": "linear"},
    "compressed": {"strategies": [Half(compensated=True), "state_8bit", "step_in_backward"]},
    "another optimizer": {"strategies": ["factored_optimizer"]},
    "accumulate": {"accumulate": 3, "strategies": ["checkpointing"]},
    "a wrapper": {"optimizer": {"name": "lookahead", "k": 3}},
    "shared state": {"optimizer": "madgrad"},
    "plateau": {"scheduler": {"name": "plateau", "patience": 0, "threshold": 0.5}, "fit": {"val_every": 2}},
    "milestones": {
        "scheduler": {"scheduler": lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [1, 2]), "interval": "epoch"}
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_twelve_steps_are_five_and_seven(tmp_path, name):
    check_resumed(tmp_path, chancy(), **OPTIONS[name])


LOADERS = {
    "its own generator": lambda: DataLoader(Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "workers": shuffled(num_workers=1),
    "persistent workers": lambda: DataLoader(
        list(zip(Noisy().inputs, [0, 1, 2, 3] * 8, strict=True)), 8, True, num_workers=1, persistent_workers=True
    ),
    "a stream": lambda: ((torch.randn(4, 8), torch.randint(4, (4,))) for _ in range(20)),
}


@pytest.mark.parametrize(("name", "stop"), [*((name, 5) for name in LOADERS), ("its own generator", 8)])
def test_the_data_goes_on_where_it_stopped(tmp_path, name, stop):
    check_resumed(tmp_path, chancy(), LOADERS[name], stop=stop)


def test_a_loader_with_a_state_is_not_read_again(tmp_path):
    read = []

    class Counting:
        at = 0

        def __iter__(self):
            while True:
                self.at += 1
                read.append(self.at)
                yield torch.full((4, 8), 1 / self.at), torch.arange(4)

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    check_resumed(tmp_path, chancy(), Counting)
    assert read == [*range(1, 13)] * 2


def test_a_curriculum_and_a_random_buffer_go_on(tmp_path):
    class Curriculum(Diary):
        def on_epoch_start(self, trainer):
            super().on_epoch_start(trainer)
            trainer.model[0].scale = sum(line[0] == "epoch" for line in self.lines)

    class Scaled(nn.Module):
        def forward(self, inputs):
            return inputs * self.scale + self.shift

    class Drawing(Trainer):
        def on_fit_start(self):
            self.model[0].register_buffer("shift", torch.randn(8), persistent=False)

    check_resumed(tmp_path, nn.Sequential(Scaled(), chancy()), kind=Drawing, callbacks=lambda: [Curriculum()])


def test_a_model_that_arrives_in_16_bits(tmp_path):
    check_resumed(tmp_path, chancy().bfloat16(), lr=1e-4)


def test_uneven_batches_under_a_tight_budget_keep_their_plans(tmp_path):
    model, batches = chancy(norm=False), [classes(rows, 1)[0] for rows in (24, 400, 24, 30, 400, 1, 380)]
    check_resumed(tmp_path, model, lambda: batches, budget=330_000, exclude=["half", "autocast", "checkpointing"])


def test_what_hooks_have_done_in_earlier_epochs_is_kept(tmp_path):
    class Thawing(Trainer):
        def configure_optimizer(self):
            return torch.optim.AdamW(self.model[1:].parameters())

        def on_epoch_start(self):
            self.optimizer.param_groups[0]["lr"] *= 0.5
            if self.state.epoch == 1 and len(self.optimizer.param_groups) == 1:
                self.model[0].requires_grad_()
                self.model[1].eval()
                self.optimizer.add_param_group({"params": list(self.model[0].parameters()), "lr": 0.05})

    model = chancy()
    model[0].requires_grad_(False)
    check_resumed(tmp_path, model, kind=Thawing, stop=9, lr=None)


def test_a_lazy_layer_gets_its_shape_from_the_checkpoint(tmp_path):
    first, second, batches = nn.LazyLinear(4), nn.LazyLinear(4), classes(4)
    Trainer(first, callbacks=[SaveCheckpoints(tmp_path)]).fit(batches)
    assert not Trainer(second).fit(batches, resume=tmp_path).losses
    assert_same_bits(first, second)


def test_lengths_are_totals_and_no_epoch_ends_twice(tmp_path):
    ends = []

    class Ends(Trainer):
        def on_epoch_end(self):
            ends.append(self.state.epoch)

    def fit(**length):
        trainer = Ends(tower(1), callbacks=[SaveCheckpoints(tmp_path / "run", every=1)])
        return len(trainer.fit(classes(4), resume=tmp_path / "run", **length).losses)

    with pytest.warns(UserWarning, match="starts afresh"):
        assert fit(epochs=2) == 6
    assert [fit(epochs=2), fit(epochs=3), fit(steps=12), fit(steps=5)] == [0, 3, 3, 0]
    assert ends == [1, 2, 3, 4]


def test_a_master_of_1_001_is_saved_and_loaded(tmp_path):
    class Rising(Trainer):
        def compute_loss(self, batch):
            return -self.model.weight.sum()

    def fit(steps, **options):
        model = nn.Linear(1, 1, bias=False).bfloat16()
        nn.init.ones_(model.weight)
        callbacks = [SaveCheckpoints(tmp_path)]
        Rising(model, optimizer="sgd", lr=1e-3, strategies=["half"], callbacks=callbacks).fit(
            [0], steps=steps, **options
        )
        assert (model.weight.item(), model.weight.dtype) == (1, torch.bfloat16)
        return load_file(max(tmp_path.iterdir()) / "model.safetensors")["weight"].item()

    assert fit(1) == pytest.approx(1.001)
    assert fit(2, resume=tmp_path) == pytest.approx(1.002)


@pytest.mark.parametrize("order", [1, -1])
def test_it_resumes_under_another_budget_and_plan(tmp_path, order):
    model, batches = flat(64, 8), values(4, 64, 12)
    tight = int(0.5 * plain_peak(model, batches, optimizer=torch.optim.AdamW))
    whole, ours = copy.deepcopy(model), copy.deepcopy(model)
    Trainer(whole, optimizer="adamw").fit(batches)
    first, second = [{"budget": tight, "fidelity": "compressed"}, {"fidelity": "exact"}][::order]
    Trainer(copy.deepcopy(model), optimizer="adamw", callbacks=[SaveCheckpoints(tmp_path)], **first).fit(
        batches, steps=5
    )
    trainer = Trainer(ours, optimizer="adamw", **second)
    result = trainer.fit(batches, resume=tmp_path)
    assert (len(result.losses), result.plan.fidelity) == (7, second["fidelity"])
    assert result.peak_bytes <= trainer.budget
    assert drift(ours, whole, model) < 0.12


def test_the_smallest_budget_saves_and_resumes(tmp_path):
    model, batches = flat(48, 4), values(4, 48, 4)
    options = {"optimizer": "adamw", "fidelity": "exact"}
    with pytest.raises(BudgetError) as refusal:
        Trainer(model, 2000, **options).plan(batches[0])
    budget = refusal.value.minimum_bytes
    for steps, resume in ((2, None), (4, tmp_path)):
        trainer = Trainer(copy.deepcopy(model), budget, callbacks=[SaveCheckpoints(tmp_path)], **options)
        result = trainer.fit(batches, batches, steps=steps, resume=resume)
        assert len(result.losses) == 2
        assert result.peak_bytes <= budget


@pytest.mark.parametrize(
    "strategies", [["half", "offload_optimizer"], ["offload_weights", "state_8bit"], ["cuda_graph", "checkpointing"]]
)
def test_a_run_on_a_gpu_resumes_there_and_on_the_cpu(tmp_path, gpu, strategies, monkeypatch):
    model, batches = tower(2, width=128), classes(16, 8)
    whole, again, on_cpu = (copy.deepcopy(model) for _ in range(3))
    options, averages = {"strategies": strategies, "exclude": ["compile"]}, [EMA(0.5) for _ in range(3)]
    expected = Trainer(whole, callbacks=averages[:1], **options).fit(batches)
    Trainer(copy.deepcopy(model), callbacks=[SaveCheckpoints(tmp_path), averages[1]], **options).fit(batches, steps=3)
    result = Trainer(again, callbacks=averages[2:], **options).fit(batches, resume=tmp_path)
    assert [s.name for s in result.plan.strategies] == [s.name for s in expected.plan.strategies]
    assert drift(again, whole, model) < 0.02
    torch.testing.assert_close(averages[2].state_dict(), averages[0].state_dict(), rtol=0, atol=2e-4)
    monkeypatch.undo()
    Trainer(on_cpu, device="cpu", fidelity="exact").fit(batches, resume=tmp_path)
    assert drift(on_cpu, whole, model) < 0.12


def stored_run(folder, **fit):
    """What wrote tests/stored/checkpoints/version-1, with steps=5."""
    model = nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 4)
    )
    for index, parameter in enumerate(model.parameters()):
        parameter.data = ((torch.arange(parameter.numel()) * 7 + index) % 17 - 8).view(parameter.shape) / 32
    model[0].requires_grad_(False)
    callbacks = [EMA(0.5), EarlyStopping(restore_best=False), *([SaveCheckpoints(folder)] if folder else [])]
    options = {"strategies": ["half", "state_8bit", "checkpointing"], "scheduler": {"name": "constant", "warmup": 8}}
    trainer = Trainer(model, "1GB", lr=1e-2, callbacks=callbacks, device="cpu", **options)
    seed(1)
    return trainer, trainer.fit(shuffled()(), [(Noisy().inputs, torch.arange(32) % 4)], **fit)


def test_a_checkpoint_of_format_version_1_opens_whole():
    folder = Path(__file__).parents[1] / "stored" / "checkpoints" / "version-1"
    assert json.loads((folder / "step-00000005" / "checkpoint.json").read_text())["version"] == 1
    whole, expected = stored_run(None, steps=9)
    resumed, result = stored_run(None, steps=9, resume=folder)
    assert result.plan == expected.plan
    assert result.losses == pytest.approx(expected.losses[5:], rel=2e-2)
    assert resumed.optimizer.param_groups[0]["lr"] == whole.optimizer.param_groups[0]["lr"]
    for ours, theirs in ((resumed.model, whole.model), (resumed.callbacks[0], whole.callbacks[0])):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-2)
