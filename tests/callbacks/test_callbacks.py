"""Early stopping, the moving average, loggers and what a run prints."""

import copy
import json
import math
import posixpath
import re
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from internals import GPU_SHARE
from support import assert_same_bits, classes, flat, peak_of, plain_peak, sgd, tower, values
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import EMA, Callback, EarlyStopping, LogJSONLines, LogToTracker, SaveCheckpoints
from lean_trainer.strategies import Half, Microbatch


class Scripted(Trainer):
    """Each epoch has one step, and its validation gives the next of these figures."""

    script = (3.0, 1.0, 2.0, 2.0, 0.5)

    def compute_loss(self, batch):
        if self.model.training:
            return super().compute_loss(batch)
        value = self.script[self.state.step - 1]
        return {"loss": torch.tensor(value), "accuracy": -value, "score": value}


def with_norm():
    return nn.Sequential(nn.BatchNorm1d(8), tower(1))


@pytest.mark.parametrize("strategies", [(), ["half"]])
@pytest.mark.parametrize("options", [{}, {"monitor": "accuracy"}, {"monitor": "val_score", "mode": "min"}])
def test_losses_3_1_2_2_stop_after_the_fourth_with_the_seconds_weights(each_device, options, strategies):
    model, batches = with_norm(), classes(8, 1)
    second, stopper = copy.deepcopy(model), EarlyStopping(patience=2, **options)
    result = Scripted(model, lr=1e-2, strategies=strategies, callbacks=[stopper]).fit(batches, batches, epochs=5)
    assert (len(result.losses), stopper.best_step) == (4, 2)
    Trainer(second, lr=1e-2, strategies=strategies).fit(batches, epochs=2, plan=result.plan)
    assert_same_bits(model, second)


def test_a_run_that_stopped_early_stays_stopped_when_it_is_resumed(tmp_path):
    models, batches = [with_norm(), with_norm()], classes(8, 1)
    for model, resume, steps in zip(models, [None, tmp_path], [4, 0], strict=True):
        trainer = Scripted(model, callbacks=[SaveCheckpoints(tmp_path), EarlyStopping(patience=2)])
        assert len(trainer.fit(batches, batches, epochs=5, resume=resume).losses) == steps
    assert_same_bits(*models)


def test_a_best_value_of_another_metric_is_not_resumed(tmp_path):
    batches, stopper = classes(8, 1), EarlyStopping("accuracy")
    Scripted(tower(1), callbacks=[SaveCheckpoints(tmp_path), EarlyStopping()]).fit(batches, batches, epochs=2)
    with pytest.warns(UserWarning, match="other settings"):
        Scripted(tower(1), callbacks=[stopper]).fit(batches, batches, epochs=4, resume=tmp_path)
    assert (stopper.best, stopper.best_step) == (-2, 3)


@pytest.mark.parametrize(
    ("monitor", "validates", "message"),
    [
        ("val_acuracy", True, "Did you mean 'val_accuracy'"),
        ("val_score", True, "'min' or 'max'"),
        ("val_loss", False, "nothing is validated"),
    ],
)
def test_a_metric_that_cannot_be_monitored(monitor, validates, message):
    with pytest.raises(ValueError, match=message):
        Scripted(tower(1), callbacks=[EarlyStopping(monitor)]).fit(classes(4, 1), classes(4) if validates else None)


class Climbing(Trainer):
    def compute_loss(self, batch):
        return -(self.model.weight.float().sum() * batch).mean()


def test_ema_makes_one_fp32_update_a_step_of_four_microbatches_of_a_bf16_model(each_device):
    model, average = nn.Linear(1, 1, bias=False).bfloat16(), EMA(0.999)
    nn.init.ones_(model.weight)
    options = {"optimizer": "sgd", "lr": 2.0**-10, "strategies": ["half", Microbatch(1)], "callbacks": [average]}
    Climbing(model, **options).fit([torch.ones(4)] * 20)
    expected = 1.0
    for step in range(1, 21):
        expected += 0.001 * (1 + step * 2.0**-10 - expected)
    assert average.state_dict()["weight"].item() - 1 == pytest.approx(expected - 1, rel=5e-3)


def test_ema_waits_for_a_skipped_step():
    model, average = nn.Linear(1, 1, bias=False), EMA(0.5)
    nn.init.zeros_(model.weight)
    with pytest.warns(UserWarning, match="no update"):
        batches = [torch.tensor([value]) for value in (1.0, math.nan, 1.0)]
        Climbing(model, optimizer="sgd", lr=1.0, callbacks=[average]).fit(batches)
    assert average.state_dict()["weight"].item() == 0.5 * 0.5 + 0.5 * 2


def test_the_copies_count_toward_the_budget():
    model, batches = flat(), values()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    budget = plain_peak(model, batches, optimizer=sgd) + int(1.5 * weights)
    trainer = Trainer(model, budget, optimizer=sgd, fidelity="exact", callbacks=[EMA(), EarlyStopping()])
    plan = trainer.plan(batches[0])
    peak, result = peak_of(lambda: trainer.fit(batches, batches), model)
    assert [strategy.name for strategy in result.plan.strategies] == ["step_in_backward"]
    assert result.plan == plan
    assert 4 * weights < peak <= budget


@pytest.mark.parametrize("strategies", [(), [Half(torch.float16)], ["half", "offload_weights"]])
def test_the_average_is_validated_and_applied_and_training_goes_on_as_it_was(gpu, strategies, monkeypatch):
    monkeypatch.setattr(GPU_SHARE, 0.1 * (not strategies))
    model, batches, average, seen = tower(1, width=128), classes(8), EMA(0.5, validate=True), []
    reference = copy.deepcopy(model)
    options = {"strategies": strategies, "exclude": ["autocast", "compile"], "lr": 1e-2}
    options["fidelity"] = "standard" if strategies else "exact"  # Or a GPU's clock may pick half for one run only.

    class Follows(Callback):
        def on_step_end(self, trainer):
            seen.append(trainer.model[0].weight.detach().float().cpu().clone())

    expected = model[0].weight.detach().clone()
    Trainer(reference, callbacks=[Follows()], **options).fit(batches, epochs=2)
    for weight in seen:
        expected.lerp_(weight, 0.5)
    trainer = Trainer(model, callbacks=[average], **options)
    trainer.fit(batches, batches, epochs=2)
    torch.testing.assert_close(average.state_dict()["0.weight"], expected, atol=2e-3, rtol=0)
    with average.applied():
        torch.testing.assert_close(model.state_dict()["0.weight"].cpu(), expected, atol=2e-3, rtol=0)
        torch.testing.assert_close(average.state_dict()["0.weight"], expected, atol=2e-3, rtol=0)
        assert trainer.evaluate(batches)["loss"] == pytest.approx(trainer.state.metrics["val_loss"])
    assert_same_bits(model, reference)


def test_json_lines_have_each_step_once_also_after_a_resume(tmp_path):
    class Crash(Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 5:
                raise ZeroDivisionError

    def fit(*callbacks, **options):
        callbacks = [LogJSONLines(tmp_path / "logs" / "run.jsonl"), SaveCheckpoints(tmp_path, 3), *callbacks]
        trainer = Trainer(tower(1), lr=1.0, scheduler={"name": "constant", "warmup": 8}, callbacks=callbacks)
        return trainer.fit(classes(4), classes(4), epochs=2, **options)

    with pytest.raises(ZeroDivisionError):
        fit(Crash())
    result = fit(resume=tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "logs" / "run.jsonl").read_text().splitlines()]
    assert [(line["step"], line["lr"]) for line in lines if "loss" in line] == [(n + 1, n / 8) for n in range(6)]
    assert [line["step"] for line in lines if "val_loss" in line] == [3, 6]
    assert [line["loss"] for line in lines if "loss" in line][3:] == result.losses


def test_tensorboard_reads_the_events(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trainer = Trainer(tower(1), callbacks=[LogToTracker("tensorboard", tmp_path, project="toy")])
    result = trainer.fit(classes(4), classes(4))
    events = accumulator.EventAccumulator(str(tmp_path / "toy")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(result.losses)
    assert events.Scalars("val_loss")[0].value == pytest.approx(trainer.state.metrics["val_loss"])


class WandB:
    """The module and its one run. As W&B does, it drops a row below its step, and resumes after its last row."""

    __spec__, id = ModuleSpec("wandb", None), "abc"

    def __init__(self):
        self.run, self.step, self.rows, self.axes, self.ids = None, 0, {}, {}, []

    def init(self, **options):
        self.ids.append(options.get("id"))
        self.run, self.step = self, max(self.rows, default=-1) + 1
        return self

    def log(self, values, step=None):
        if step is None or step >= self.step:
            self.rows.setdefault(self.step if step is None else step, {}).update(values)
            self.step = self.step + 1 if step is None else step

    def define_metric(self, name, step_metric):
        self.axes[name] = step_metric

    def finish(self, exit_code=0):
        self.run = None

    def chart(self, name):
        return [
            (row[self.axes[name]] if name in self.axes else at, row[name])
            for at, row in self.rows.items()
            if name in row
        ]


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", module := WandB())
    return module


def test_steps_that_a_resumed_run_does_again_reach_its_wandb_run(tmp_path, wandb):
    class Crash(Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 5:
                raise ZeroDivisionError

    def fit(*callbacks, **options):
        trainer = Trainer(tower(1), callbacks=[LogToTracker("wandb"), SaveCheckpoints(tmp_path, 3), *callbacks])
        return trainer.fit(classes(4), classes(4), epochs=2, **options)

    with pytest.raises(ZeroDivisionError):
        fit(Crash())
    assert (list(wandb.rows), wandb.axes) == ([1, 2, 3, 4, 5], {})
    result = fit(resume=tmp_path)
    assert (wandb.ids, wandb.run) == ([None, "abc"], None)
    assert wandb.chart("loss")[5:] == list(zip([4, 5, 6], result.losses, strict=True))
    assert [step for step, _ in wandb.chart("val_loss")] == [3, 6]


def test_nothing_is_dropped_from_a_wandb_run_that_others_log_to(wandb):
    class Own(Callback):
        def on_step_end(self, trainer):
            for name in ("one", "two"):
                wandb.log({name: 1})

    wandb.init()
    results = [
        Trainer(tower(1), callbacks=[LogToTracker("wandb"), *more]).fit(classes(4), classes(4))
        for more in ([], [Own()])
    ]
    assert wandb.chart("loss") == [pair for result in results for pair in enumerate(result.losses, 1)]
    assert [step for step, _ in wandb.chart("val_loss")] == [3, 3]
    assert wandb.run is wandb and "one" not in wandb.axes


def test_every_metric_gets_a_name_of_its_own_that_mlflow_takes(monkeypatch):
    names = ["acc@1", "acc_at_1", "f1 (macro)", "f1 [macro]", "top/5", "/a//b/", "../up", "", "x" * 300, "précision"]
    names += ["loss/aux"]
    logged = {}

    def log_metrics(metrics, step):
        for name in metrics:
            assert re.fullmatch(r"[/\w.\- :]{1,250}", name) and not name.startswith(("..", "/"))
            assert posixpath.normpath(name) == name != "."
        logged.update(metrics)
        assert not logged.keys() & map(posixpath.dirname, logged)

    class Named(Trainer):
        def compute_loss(self, batch):
            late = {name: 100.0 + index for index, name in enumerate(names)} if self.state.step else {}
            return {"loss": super().compute_loss(batch), **late}

    run = SimpleNamespace(info=SimpleNamespace(run_id="abc"))
    module = SimpleNamespace(active_run=lambda: run, log_metrics=log_metrics, __spec__=ModuleSpec("mlflow", None))
    monkeypatch.setitem(sys.modules, "mlflow", module)
    Named(tower(1), callbacks=[LogToTracker("mlflow")]).fit(classes(4), classes(4))
    assert [list(logged.values()).count(100.0 + index) for index in range(len(names))] == [2] * len(names)
    assert [logged[name] for name in ("acc_at_1", "top/5", "val_précision")] == [101, 104, 109]


def test_a_tracker_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ValueError, match="pip install mlflow"):
        LogToTracker("mlflow")


def test_a_pipe_gets_plain_lines_and_quiet_gets_nothing(capsys):
    Trainer(tower(1)).fit(classes(4), classes(4))
    printed = capsys.readouterr()
    assert "step 3/3: loss" in printed.out
    assert "val_loss" in printed.out
    assert "\r" not in printed.out + printed.err
    Trainer(tower(1), quiet=True).fit(classes(4), classes(4))
    assert capsys.readouterr() == ("", "")
