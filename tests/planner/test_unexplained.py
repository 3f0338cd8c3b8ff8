"""A lucky first batch cannot get a step split that later batches would split wrongly."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from support import Residual, classes, compare, drift, plain_loop, sgd, tower, with_loss
from torch import nn
from torch.nn.utils import prune

from lean_trainer import Trainer
from lean_trainer.strategies import Microbatch


def with_objects(rows=128):
    """In the first batch each row has one object. Later, only the last few have."""
    batches = []
    for step, (x, y) in enumerate(classes(rows)):
        counts = (torch.arange(rows) >= (rows - 5) * bool(step)).long()
        boxes = [torch.ones(count, 4) for count in counts]
        batches.append(
            {"x": x, "y": y, "counts": counts, "boxes": boxes, "array": counts.numpy(), "names": ["a"] * rows}
        )
    return batches


def total(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="sum") / 20


COUNTS = {
    "the lengths in a list": lambda batch: max(1, sum(map(len, batch["boxes"]))),
    "an array": lambda batch: max(1, int(batch["array"].sum())),
    "tolist": lambda batch: max(1, sum(batch["counts"].tolist())),
    "numpy": lambda batch: max(1, int(batch["counts"].bool().numpy().sum())),
    "item": lambda batch: max(1, batch["counts"].sum().item()),
    "the length of a selection": lambda batch: max(1, len(batch["y"][batch["counts"] > 0])),
    "the shape of nonzero": lambda batch: max(1, batch["counts"].nonzero().shape[0]),
    "a higher floor": lambda batch: batch["counts"].sum().clamp(min=2),
    "a ceiling": lambda batch: batch["counts"].sum().clamp(min=1, max=100),
    "Python's max": lambda batch: max(batch["counts"].sum(), 2),
}


@pytest.mark.parametrize("kind", COUNTS)
def test_a_count_that_microbatches_would_raise(kind):
    def loss(model, batch):
        return total(model, batch) / COUNTS[kind](batch)

    assert compare(tower(), with_objects(), loss=loss, share=0.6).names == {"checkpointing"}


def test_a_python_number_that_scales_each_row():
    def loss(model, batch):
        rows = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        return (rows / (1 + (sum(map(len, batch["boxes"])) < len(rows)))).mean()

    with pytest.raises(ValueError, match=r"reads batch\['boxes'\].*'weight'"):
        with_loss(loss)(tower(1), strategies=["microbatch"]).fit(with_objects(16))


def test_numbers_that_only_reach_the_metrics_and_lists_that_are_not_read_leave_the_batch_splittable():
    def loss(model, batch):
        logits = model(batch["x"])
        kept = logits[batch["y"] >= 0]
        right = (logits.argmax(-1) == batch["y"]).float().mean().item()
        return {"loss": F.cross_entropy(kept.view(-1, kept.size(-1)), batch["y"]), "accuracy": right}

    compare(tower(1), with_objects(16), loss=loss, strategies=[Microbatch(rows=4)])


def test_a_later_batch_with_another_structure_is_checked_again():
    def loss(model, batch):
        return total(model, batch) / (1 if batch["boxes"] is None else max(1, sum(map(len, batch["boxes"]))))

    batches = with_objects(256)
    batches[0]["boxes"] = None
    assert "microbatch" in compare(tower(), batches[:1], loss=loss, share=0.7).names
    assert "microbatch" not in compare(tower(), batches, loss=loss, share=0.7).names


def test_pictures_that_are_dealt_out_to_the_rows():
    def loss(model, batch):
        x, y, slots, pictures = batch
        return F.cross_entropy(model(x.masked_scatter(slots[:, None], pictures)), y)

    batches = [(x, y, torch.ones(128, dtype=torch.bool), torch.randn(128, 8)) for x, y in classes(128)]
    batches[2][2][:40] = False
    assert "microbatch" not in compare(tower(), batches, loss=loss, share=0.7).names


def test_a_microbatch_of_a_later_batch_that_the_model_rejects():
    def loss(model, batch):
        if not (batch[1] == 0).any():
            raise ValueError("Each batch needs a row of class 0.")
        return F.cross_entropy(model(batch[0]), batch[1])

    batches = [
        (x, y * (step == 2) * (torch.arange(256) > 0).long().clamp(max=1)) for step, (x, y) in enumerate(classes())
    ]
    batches[2][1][1:] = 1
    assert "microbatch" in compare(tower(), batches[:2], loss=loss, share=0.7).names
    assert "microbatch" not in compare(tower(), batches, loss=loss, share=0.7).names


def test_an_error_of_the_users_own_still_comes_through_microbatches():
    def loss(model, batch):
        if batch[2]:
            raise KeyError("mine")
        return F.cross_entropy(model(batch[0]), batch[1])

    with pytest.raises(KeyError, match="mine"):
        with_loss(loss)(tower(1), strategies=["microbatch"]).fit(
            [(*b, step == 1) for step, b in enumerate(classes(16))]
        )


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def forward(self, x):
        self.rows += len(x) * bool(x.isfinite().all() & (x > 50).any())
        return x.clamp(max=3)


def test_a_write_that_begins_later_ends_the_splitting():
    batches = classes()
    batches[2][0][:, 0] = 99
    found = compare(nn.Sequential(Totals(), tower()), batches, share=0.7)
    assert "microbatch" not in found.names
    assert found.trainer.model[0].rows == 256


def test_a_weight_that_is_computed_anew_in_each_pass_leaves_the_batch_splittable():
    model = tower(2)
    prune.l1_unstructured(model[1].up, "weight", 0.3)
    model[1].up.weight = model[1].up.weight.detach()
    compare(model, classes(16), strategies=[Microbatch(rows=4)])


def test_evaluation_in_microbatches_counts_a_call_once():
    class Counts(Trainer):
        def compute_loss(self, batch):
            self.calls += 1
            return super().compute_loss(batch)

    model, batches = tower(1, width=64, block=Residual), classes(2048, count=2)
    trainer = Counts(copy.deepcopy(model), "1MB")
    trainer.calls = 0
    assert trainer.evaluate(batches) == pytest.approx(Trainer(model).evaluate(batches))
    assert trainer.calls == 2


def test_one_seed_and_one_budget_give_one_plan():
    program = (
        "from support import *; seed(0)\n"
        "model, batches = tower(block=lambda w: Residual(w, nn.Dropout(0.1))), classes()\n"
        "for budget in ('500kB', '900kB'): print(Trainer(model, budget).plan(batches[0]))"
    )
    started = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            cwd=Path(__file__).parents[1],
            env={
                "PYTHONHASHSEED": str(number),
                "PYTHONPATH": str(Path(__file__).parents[2]),
                "CUDA_VISIBLE_DEVICES": "",
                "OMP_NUM_THREADS": "1",
            },
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in (1, 2)
    ]
    first, second = (each.communicate()[0] for each in started)
    assert first == second
    assert first.count("Plan for") == 2


THRESHOLDS = {
    "the first rows": lambda z, y: F.cross_entropy(z[:8], y[:8]),
    "a capped count": lambda z, y: F.cross_entropy(z, y, reduction="sum") / min(len(y), 12),
    "a term for large batches": lambda z, y: F.cross_entropy(z, y) + (z.square().mean() if len(y) >= 12 else 0),
}


@pytest.mark.parametrize("kind", THRESHOLDS)
def test_a_threshold_on_the_number_of_rows(kind):
    trainer = with_loss(lambda model, batch: THRESHOLDS[kind](model(batch[0]), batch[1]))
    with pytest.raises(ValueError, match="rows is not that of their parts"):
        trainer(tower(), strategies=[Microbatch(rows=8)]).fit(classes(32))


def test_a_metric_that_is_given_the_loss_rules_out_microbatches_and_one_that_is_given_rows_does_not():
    def loss_with(metric, measure):
        def loss(model, batch):
            rows = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            metric.update(measure(rows.detach()))
            return rows.mean()

        return with_loss(loss)(tower(1), strategies=["microbatch"], quiet=True)

    loss_with(by_rows := torchmetrics.MeanMetric(), lambda rows: rows).fit(classes(16))
    assert by_rows.weight == 48
    with pytest.raises(ValueError, match="would add up to something else"):
        loss_with(torchmetrics.MeanMetric(), torch.mean).fit(classes(16))


@pytest.mark.parametrize(("first", "later"), [("mean", "sum"), ("sum", "mean")])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_that_changes_its_reduction_is_weighted_anew(first, later, accumulate):
    def loss(model, batch):
        reduction = first if batch[0][0, 0] > 0 else later
        return 0.05 * F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)

    model, batches = tower(1), classes(32, 4)
    for step, (x, _) in enumerate(batches):
        x[:, 0] = 1 if step < 2 else -1
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, batches, loss)
    parts = [part for x, y in batches for part in zip(x.chunk(accumulate), y.chunk(accumulate), strict=True)]
    options = {"accumulate": 2} if accumulate > 1 else {"strategies": [Microbatch(8)]}
    with_loss(loss)(ours, optimizer=sgd, fidelity="exact", quiet=True, **options).fit(parts)
    assert drift(ours, reference, model) < 1e-4
