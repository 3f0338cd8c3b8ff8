"""Validation, evaluate and predict give what one large batch gives, in flat memory."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from internals import registered
from support import (
    Language,
    Outside,
    assert_same_bits,
    assert_untouched,
    classes,
    default_loss,
    peak_of,
    plain_loop,
    plain_peak,
    seed,
    sgd,
    tokens,
    tower,
    with_loss,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lean_trainer import BudgetError, Engine, Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Strategy


def joined(batches):
    if isinstance(batches[0], dict):
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def at_once(model, batches, loss=default_loss):
    return loss(copy.deepcopy(model).cpu().eval(), joined(batches)).item()


def ragged(*rows):
    return [classes(count, 1)[0] for count in rows]


def accuracy(output, target):
    return (output.argmax(-1) == target).float().mean()


class Validations(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer):
        self.seen.append((trainer.state.step, trainer.state.metrics["val_loss"]))


LOSSES = {
    "mean": default_loss,
    "sum": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum"),
    "sum over a constant": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum") / 100,
    "class weights": lambda m, b: F.cross_entropy(m(b[0]), b[1], weight=torch.tensor([1.0, 9, 1, 3])),
    "ignored labels": lambda m, b: F.cross_entropy(m(b[0]), b[1], ignore_index=0),
}


@pytest.mark.parametrize("budget", [None, 120_000])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_the_metrics_are_those_of_one_large_batch(name, budget):
    def loss(model, batch):
        counted = batch[1] != 0 if name == "ignored labels" else slice(None)
        return {"loss": LOSSES[name](model, batch), "accuracy": accuracy(model(batch[0])[counted], batch[1][counted])}

    model, batches = tower(2), [*ragged(7, 600, 1), (torch.randn(3, 8), torch.zeros(3, dtype=torch.long))]
    expected = {key: value.item() for key, value in loss(model, joined(batches)).items()}
    assert with_loss(loss)(model, budget).evaluate(batches) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("strategies", [(), ["chunked_loss"], ["half", "chunked_loss", "checkpointing"]])
def test_a_token_loss_is_weighted_by_its_counted_labels(each_device, strategies):
    model, batches = Language(), tokens(4)
    batches[0]["labels"][:, 2:] = -100
    trainer = Trainer(model, strategies=strategies, exclude=["autocast"] + ["half"] * (len(strategies) < 2))
    trainer.fit(tokens(4, count=1))
    tolerance = 2e-2 if "half" in strategies else 1e-4
    assert trainer.evaluate(batches)["loss"] == pytest.approx(at_once(model, batches), rel=tolerance)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_training_fits_and_validation_has_larger_batches():
    model, train, held_out = tower(3), classes(32), ragged(3000, 50, 3000)
    budget, validations = plain_peak(model, train), Validations()
    trainer = Trainer(model, budget, optimizer=sgd, fidelity="exact", callbacks=[validations])
    peak, result = peak_of(lambda: trainer.fit(train, held_out), model)
    assert result.peak_bytes <= budget
    assert peak <= 1.05 * budget
    assert validations.seen == [(3, pytest.approx(at_once(model, held_out), rel=1e-5))]


def test_memory_does_not_grow_with_the_batches_or_the_depth():
    def peak(depth, count):
        model, batches = tower(depth), classes(512, count)
        own = sum(parameter.nbytes for parameter in model.parameters())
        return peak_of(lambda: Trainer(model).evaluate(batches), model)[0] - own

    assert peak(8, 12) < 1.1 * peak(2, 2)


@pytest.mark.parametrize("strategies", [(), ["checkpointing", "step_in_backward"], ["half", "state_8bit"]])
def test_validating_does_not_change_the_training(strategies):
    model = tower(2, block=lambda width: nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout()))
    data = TensorDataset(*classes(32, 1)[0])
    models = [copy.deepcopy(model) for _ in range(2)]
    for ours, options in zip(models, [{}, {"val_loader": DataLoader(data, 5), "val_every": 3}], strict=True):
        seed()
        Trainer(ours, strategies=strategies).fit(DataLoader(data, 8, shuffle=True), epochs=2, **options)
    assert_same_bits(*models)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"epochs": 2}, [3, 6]), ({"steps": 4}, [3, 4]), ({"steps": 7, "val_every": 2}, [2, 4, 6, 7])],
)
def test_when_it_validates(options, steps):
    validations = Validations()
    Trainer(tower(1), callbacks=[validations]).fit(classes(4), classes(4), **options)
    assert [step for step, _ in validations.seen] == steps


def test_a_backbone_in_eval_mode_keeps_its_mode():
    model, batches = nn.Sequential(nn.BatchNorm1d(8).eval(), nn.BatchNorm1d(8), tower(1)), classes(16)
    reference = copy.deepcopy(model)
    plain_loop(reference, batches, epochs=2)
    Trainer(model, optimizer=sgd).fit(batches, classes(8), epochs=2)
    assert [layer.training for layer in model] == [False, True, True]
    assert_same_bits(model, reference)


@pytest.mark.parametrize("way", ["argument", "returned", "in the model"])
def test_torchmetrics_see_each_row_once_despite_trials_and_microbatches(each_device, way):
    model, batches, f1 = tower(2), ragged(900, 11), torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
    budget = None if torch.cuda.is_available() else 150_000

    class Scoring(Trainer):
        def compute_loss(self, batch):
            metric, output = getattr(self.model[0], "f1", None) or self.f1, self.model(batch[0])
            metric.update(output, batch[1])
            return {"loss": F.cross_entropy(output, batch[1]), "f1": metric}

    options = {"fidelity": "exact", "metrics": {"f1": f1, "accuracy": accuracy} if way == "argument" else None}
    trainer = (Trainer if way == "argument" else Scoring)(model, budget, **options)
    if way != "argument":
        (trainer if way == "returned" else model[0]).f1 = f1
        trainer.fit(classes(16))
        assert f1.tp.sum() + f1.fn.sum() == 48
    metrics = trainer.evaluate(batches)
    inputs, target = joined(batches)
    output = model.cpu()(inputs)
    expected = torchmetrics.functional.f1_score(output, target, "multiclass", num_classes=4, average="macro")
    assert metrics["f1"] == pytest.approx(expected.item())
    assert f1.tp.sum() + f1.fn.sum() == 911
    assert way != "argument" or metrics["accuracy"] == pytest.approx(accuracy(output, target).item())


def test_in_batch_negatives_are_never_split():
    def loss(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output @ output.T, torch.arange(len(output)))

    model, batches = tower(1), ragged(300)
    with pytest.raises(BudgetError, match="cannot be split") as refusal:
        with_loss(loss)(model, 100_000).evaluate(batches)
    found = with_loss(loss)(model, refusal.value.minimum_bytes).evaluate(batches)
    assert found["loss"] == pytest.approx(at_once(model, batches, loss))


def test_a_threshold_on_the_number_of_rows_is_never_split():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0])[:8], batch[1][:8])

    with pytest.raises(BudgetError, match="rows is not that of their parts"):
        with_loss(loss)(tower(1), 100_000).evaluate(ragged(900))


class Tiled(Strategy):
    """Runs the model on a few rows at a time, whatever the loss then does with them."""

    def __init__(self, name="tiled", fidelity="exact", rows=16):
        self.name, self.fidelity, self.rows, self.uses = name, fidelity, rows, Outside()

    @contextlib.contextmanager
    def apply(self, setup):
        self.uses.append(True)
        whole = setup.model.forward
        setup.model.forward = lambda inputs: torch.cat([whole(tile) for tile in inputs.split(self.rows)])
        try:
            yield
        finally:
            del setup.model.forward


def centred(model, batch):
    output = model(batch[0])
    return F.cross_entropy(output - output.mean(0), batch[1])


@pytest.mark.filterwarnings("error")
def test_a_users_strategy_helps_an_evaluation_that_needs_it_and_no_other():
    model, batches, tiled = tower(1, 64), ragged(600), Tiled()
    expected = pytest.approx(at_once(model, batches, centred))
    assert with_loss(centred)(model, strategies=[tiled]).evaluate(batches)["loss"] == expected
    assert not tiled.uses
    with pytest.raises(BudgetError, match="cannot be split"):
        with_loss(centred)(model, 500_000).evaluate(batches)
    assert with_loss(centred)(model, 500_000, strategies=[tiled]).evaluate(batches)["loss"] == expected
    assert_untouched(model)


def test_a_strategy_that_changes_the_numbers_comes_last_and_with_a_warning():
    model, batches, lossy = tower(1, 64), ragged(600), Tiled("lossy", "standard")
    with_loss(centred)(model, 500_000, strategies=[lossy, Tiled()]).evaluate(batches)
    assert not lossy.uses
    with pytest.warns(UserWarning, match="Evaluation does not fit, and goes on with lossy"):
        with_loss(centred)(model, 500_000, strategies=[lossy]).evaluate(batches)


def test_a_registered_strategy_that_fails_is_dropped_and_named(monkeypatch):
    monkeypatch.setitem(registered, "broken", lambda: Tiled("broken", rows=-1))
    model, batches = tower(1, 64), ragged(600)
    with pytest.raises(BudgetError, match="broken cannot help: the step fails under it") as refusal:
        with_loss(centred)(model, 500_000).evaluate(batches)
    with_loss(centred)(model, refusal.value.minimum_bytes).evaluate(batches)


def test_half_is_the_last_resort_on_a_gpu(pretend_gpu):
    model, batches = tower(8, 128), classes(4)
    budget = int(0.8 * sum(parameter.nbytes for parameter in model.parameters()))
    with pytest.warns(UserWarning, match="goes on with weights and activations in bf16"):
        found = Trainer(model, budget, exclude=["offload_weights"]).evaluate(batches)
    assert found["loss"] == pytest.approx(at_once(model, batches), rel=2e-2)
    with pytest.raises(BudgetError):
        Trainer(model, budget, exclude=["offload_weights"], fidelity="exact").evaluate(batches)


def test_a_prediction_under_a_chunked_loss_has_real_logits():
    class WithLogits(Language):
        def forward(self, input_ids, labels):
            logits = self.head(self.embedding(input_ids))
            return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}

    model, batches = WithLogits(depth=0), tokens(32, count=1)
    trainer = Trainer(model, "1MB", strategies=["chunked_loss"], fidelity="exact")
    trainer.fit(tokens(2, count=1))
    (output,) = trainer.predict(batches)
    assert type(output["logits"]) is torch.Tensor
    torch.testing.assert_close(output, model(**batches[0]))


def test_run_does_not_split_a_batch_norm_in_train_mode():
    model, inputs = nn.Sequential(tower(1, 64), nn.BatchNorm1d(4)), torch.randn(600, 8)
    with pytest.raises(BudgetError, match="cannot be split"):
        Engine(model, sgd, 500_000).run(model, inputs)
    assert model[1].num_batches_tracked == 0
    torch.testing.assert_close(Engine(model.eval(), sgd, 500_000).run(model, inputs), model(inputs))


def test_a_run_that_fails_halfway_leaves_nothing_for_the_next():
    def forward(batch):
        if batch.isnan().any():
            raise KeyError("a bad row")
        return model(batch)

    model, inputs = tower(1, 64), torch.randn(600, 8)
    with Engine(model, sgd, 500_000) as engine:
        engine.run(forward, inputs)
        with pytest.raises(KeyError):
            engine.run(forward, torch.cat([inputs, inputs[:1] * torch.nan]))
        assert len(engine.run(forward, inputs)) == 600


@pytest.mark.parametrize("own", [False, True])
def test_a_loss_that_differentiates_itself_is_evaluated(own):
    def penalty(model, batch, grad):
        inputs = batch[0].clone().requires_grad_()
        return grad(model(inputs).sum(), inputs)[0].square().sum(1).mean()

    class Penalised(Trainer):
        def compute_loss(self, batch):
            return penalty(self.model, batch, torch.autograd.grad if own else self.grad)

    model, batches = tower(2), ragged(5, 9)
    expected = penalty(model, joined(batches), torch.autograd.grad).item()
    assert Penalised(model).evaluate(batches)["loss"] == pytest.approx(expected)


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.dropout = tower(2), nn.Dropout()

    def forward(self, inputs, labels):
        output = self.dropout(self.body(inputs))
        loss = F.cross_entropy(output, labels, ignore_index=0)
        return {"loss": loss, "rows": output, "second axis": (output.T,), "shared": self.body[0].bias * 1}


def test_predictions_are_put_together_from_microbatches():
    model, batches = Structured(), [{"inputs": x, "labels": y} for x, y in ragged(700, 2)]
    outputs = list(Trainer(model, 100_000).predict(batches))
    assert model.training
    assert not outputs[0]["rows"].requires_grad
    torch.testing.assert_close(outputs, [model.eval()(**batch) for batch in batches])


def test_an_output_whose_length_depends_on_the_data_loses_no_row():
    class Detector(Trainer):
        def compute_output(self, batch):
            output, width = self.model(batch), 1 + self.ragged * (len(batch) > 5) * (len(batch) % 2)
            return batch[batch[:, 0] > 1.5].numpy(), output.numpy(), output[:, :width]

    trainer, inputs = Detector(tower(2), 100_000), torch.randn(900, 8)
    trainer.ragged = False
    ((found, outputs, _),) = trainer.predict([inputs])
    assert (len(found), len(outputs)) == ((inputs[:, 0] > 1.5).sum(), 900)
    trainer.ragged = True
    with pytest.raises(BudgetError, match=r"output\[2\] differs between microbatches"):
        next(trainer.predict([inputs]))


def test_a_16_bit_model_is_not_upcast_to_predict_and_inference_mode_changes_nothing():
    model, batches = tower(8, 32).bfloat16(), ragged(4, 9)
    budget = int(1.3 * sum(parameter.nbytes for parameter in model.parameters()))
    assert next(Trainer(model, budget).predict([batches[0][0].bfloat16()])).dtype is torch.bfloat16
    trainer = with_loss(LOSSES["ignored labels"])(model)
    with torch.inference_mode():
        found = trainer.evaluate([[tensor.clone() for tensor in batch] for batch in batches])
    assert found["loss"] == pytest.approx(at_once(model.float(), batches, LOSSES["ignored labels"]))


@pytest.mark.gpu
def test_two_predictions_in_turn_leave_no_cap_on_the_gpu():
    trainers = [Trainer(tower(1), budget) for budget in ("2GB", "3GB")]
    for _ in zip(*(trainer.predict(classes(4)) for trainer in trainers), strict=True):
        assert torch.cuda.get_per_process_memory_fraction() == 1
    assert torch.cuda.get_per_process_memory_fraction() == 1


@pytest.mark.parametrize("fidelity", ["exact", "standard"])
def test_a_model_larger_than_the_gpu_is_evaluated_in_its_own_precision(pretend_gpu, fidelity):
    model, batches = tower(8, 128), classes(4)
    budget = sum(parameter.nbytes for parameter in model.parameters()) // 2
    assert Trainer(model, budget, fidelity=fidelity).evaluate(batches)["loss"] == pytest.approx(at_once(model, batches))


def test_predict_takes_batches_with_and_without_targets_and_lets_go_of_the_model(each_device):
    model, (batch,) = tower(1), classes(4, 1)
    trainer, expected = Trainer(model, strategies=["half"]), model(batch[0]).detach()
    outputs = trainer.predict([batch, batch[:1], batch[0]])
    torch.testing.assert_close(next(outputs), expected, atol=0.03, rtol=0)
    trainer.fit([batch])
    for output in outputs:
        torch.testing.assert_close(output, expected, atol=0.03, rtol=0)
    assert_untouched(model)
    assert model[0].weight.dtype is torch.float32


def test_a_hook_may_evaluate_and_predict(each_device):
    class Peeking(Trainer):
        def on_step_end(self):
            self.seen = self.evaluate(batches), next(self.predict(batches))

    model, batches = tower(2), classes(8)
    reference = copy.deepcopy(model)
    trainer = Peeking(model, strategies=["half"])
    trainer.fit(batches)
    Trainer(reference, strategies=["half"]).fit(batches)
    assert_same_bits(model, reference)
    assert trainer.seen[0] == trainer.evaluate(batches)


@pytest.mark.parametrize("strategies", [["offload_weights"], ["half", "offload_optimizer", "cuda_graph"]])
def test_validation_under_the_strategies_of_a_gpu(gpu, strategies):
    model, batches, validations = tower(2, width=128), classes(16, 4), Validations()
    options = {"strategies": strategies, "exclude": ["compile"], "callbacks": [validations]}
    result = Trainer(model, **options).fit(batches, batches, epochs=2)
    assert set(strategies) <= {strategy.name for strategy in result.plan.strategies}
    assert validations.seen[-1] == (8, pytest.approx(at_once(model, batches), rel=2e-2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.evaluate([]), "empty"),
        (lambda t: t.fit(classes(4), iter(classes(4)), epochs=2), "generator is exhausted after one validation"),
        (lambda t: t.fit(classes(4), val_every=2), "val_loader"),
        (lambda t: Trainer(t.model, metrics={"each": lambda o, t: o}).evaluate(classes(4)), "one number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(Trainer(tower(1)))
