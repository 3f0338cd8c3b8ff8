"""A batch is split only where that gives the whole batch's gradient. The rest fits another way."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import (
    Language,
    Residual,
    adamw,
    classes,
    compare,
    default_loss,
    plain_peak,
    tokens,
    tower,
    with_loss,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lean_trainer import BudgetError, Trainer
from lean_trainer.strategies import Microbatch


def uneven_labels():
    """The first batch has no padding. Later ones have rows and whole pieces with few labels or none."""
    batches = classes(32, count=4)
    batches[1][1][:15] = -100
    batches[2][1][3:] = -100
    batches[3] = (batches[3][0][:10], batches[3][1][:10].sort().values)
    return batches


def per_row(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


SPLITTABLE = {
    "ignored labels": lambda m, z, y: F.cross_entropy(z, y),
    "class weights": lambda m, z, y: F.cross_entropy(z, y, weight=torch.tensor([1.0, 9, 1, 9])),
    "sum": lambda m, z, y: F.cross_entropy(z, y, reduction="sum"),
    "sum over a constant": lambda m, z, y: per_row(z, y).sum() / 50,
    "sum over the rows": lambda m, z, y: per_row(z, y).sum() / len(y),
    "label smoothing": lambda m, z, y: F.cross_entropy(z, y, label_smoothing=0.2),
    "masked mean": lambda m, z, y: per_row(z, y).sum() / (y >= 0).sum(),
    "clamped masked mean": lambda m, z, y: per_row(z, y).sum() / (y >= 0).sum().clamp(min=1),
    "selected rows": lambda m, z, y: per_row(z, y)[y >= 0].mean(),
    "squared error": lambda m, z, y: 3 * F.mse_loss(z, torch.ones_like(z)),
    "weight penalty": lambda m, z, y: F.cross_entropy(z, y) + 0.1 * m[0].weight.square().sum(),
    "stacked means": lambda m, z, y: torch.stack([z.abs().mean(), z.square().mean()]).mean(),
    "declared": lambda m, z, y: {"loss": F.cross_entropy(z, y).exp().log(), "weight": (y >= 0).sum()},
}


@pytest.mark.parametrize("kind", SPLITTABLE)
def test_microbatches_are_weighted_by_what_they_count(kind):
    def loss(model, batch):
        return SPLITTABLE[kind](model, model(batch[0]), batch[1])

    compare(tower(2), uneven_labels(), loss=loss, strategies=[Microbatch(rows=4)], optimizer=adamw)


def test_labels_are_counted_after_the_shift():
    batches = tokens(2, 10)
    batches[1]["labels"][0, 2:] = -100
    compare(Language(), batches, strategies=[Microbatch(rows=1)], tolerance=1e-5)


def preference(z, y):
    chosen, rejected = z[:, 0].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


COUPLED = {
    "wrongly declared": lambda z, y: {"loss": preference(z, y), "weight": len(y)},
    "stacked pairs": preference,
    "interleaved pairs": lambda z, y: -F.logsigmoid(z[0::2, 0] - z[1::2, 0]).mean(),
    "in-batch negatives": lambda z, y: F.cross_entropy(z[:, :2] @ z[:, 2:].T, torch.arange(len(z))),
    "centred": lambda z, y: F.cross_entropy(z - z.mean(0).detach(), y),
    "rolled": lambda z, y: F.cross_entropy(z + 1e-5 * z.roll(1, 0), y),
    "root of a mean": lambda z, y: F.cross_entropy(z, y).sqrt(),
    "hardest rows": lambda z, y: per_row(z, y).topk(min(16, len(y))).values.mean(),
    "dice": lambda z, y: 1 - (z.sigmoid() * y[:, None]).sum() / (z.sigmoid().sum() + y.sum()),
    "balanced by the batch": lambda z, y: (per_row(z, y) / torch.bincount(y, minlength=4)[y]).mean(),
    "a mean and a sum": lambda z, y: F.cross_entropy(z, y) + 1e-6 * z.square().sum(),
    "over a maximum on the host": lambda z, y: (per_row(z, y) / (y + 1).max().item()).mean(),
    "scaled by a maximum": lambda z, y: F.cross_entropy(z, y) * z.detach().abs().max(),
}


@pytest.mark.parametrize("kind", COUPLED)
def test_coupled_rows_are_not_split_and_fit_all_the_same(kind):
    def loss(model, batch):
        return COUPLED[kind](model(batch[0]), batch[1])

    model, batches = tower(16), classes(128)
    assert "microbatch" not in compare(model, batches, loss=loss, share=0.5).names
    with pytest.raises(ValueError, match="microbatch is required but cannot be used"):
        with_loss(loss)(model, strategies=["microbatch"]).fit(batches)


def test_a_loss_that_clears_the_gradients_is_not_split():
    def loss(model, batch):
        model.zero_grad()
        return {"loss": default_loss(model, batch), "weight": len(batch[1])}

    with pytest.raises(ValueError, match="reads or clears a weight's grad"):
        with_loss(loss)(tower(2), strategies=["microbatch"]).fit(classes())


def test_a_loss_that_moves_the_model_to_where_it_is_is_split():
    def loss(model, batch):
        return default_loss(model.to(batch[0].device), batch)  # That reads each weight's grad.

    assert "microbatch" in compare(tower(2), classes(), loss=loss, strategies=["microbatch"]).names


def test_the_plan_says_why_it_did_not_split():
    def loss(model, batch):
        return COUPLED["centred"](model(batch[0]), batch[1])

    assert "passed over microbatch: mean pools the rows" in str(
        compare(tower(), classes(), loss=loss, share=0.7).result.plan
    )


def test_terms_that_come_to_disagree_on_their_counts_end_the_splitting():
    def loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + logits.square().mean()

    batches = classes()
    batches[1][1][:100] = -100
    assert "microbatch" in compare(tower(), batches[:1], loss=loss, share=0.7).names
    assert "microbatch" not in compare(tower(), batches, loss=loss, share=0.7).names


LATER = {
    "in the graph": lambda model, x, y: F.cross_entropy(model(x) - model(x).mean(0), y),
    "mixup": lambda model, x, y: F.cross_entropy(model(0.6 * x + 0.4 * x.flip(0)), y),
}


@pytest.mark.parametrize("kind", LATER)
def test_a_loss_that_starts_to_couple_rows_later_is_noticed(kind):
    def loss(model, batch):
        return LATER[kind](model, *batch[:2]) if batch[2] else default_loss(model, batch[:2])

    batches = [(*batch, step >= 2) for step, batch in enumerate(classes(count=4))]
    assert "microbatch" in compare(tower(), batches[:2], loss=loss, share=0.7).names
    assert "microbatch" not in compare(tower(), batches, loss=loss, share=0.7).names


@pytest.mark.parametrize("floor", [lambda n: max(1, n.item()), lambda n: n.clamp(min=1)])
def test_a_count_of_positives_that_a_microbatch_would_raise_to_one(floor):
    def loss(model, batch):
        return per_row(model(batch[0]), batch[1]).sum() / floor((batch[1] > 0).sum()) / 50

    batches = classes()
    batches[1][1][8:] = 0
    assert "microbatch" not in compare(tower(), batches, loss=loss, share=0.7, optimizer=adamw).names


def test_a_count_of_forward_passes_advances_once_a_batch():
    class WarmsUp(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls / 10

    assert compare(nn.Sequential(tower(2), WarmsUp()), classes(), strategies=["microbatch"]).trainer.model[1].calls == 3


def test_state_that_is_carried_from_batch_to_batch_is_not_split():
    class Carries(nn.Module):
        hidden = None

        def __init__(self):
            super().__init__()
            self.cell, self.tower = nn.GRUCell(8, 8), tower(12)

        def forward(self, x):
            hidden = self.cell(x, self.hidden)
            self.hidden = hidden.detach()
            return self.tower(hidden)

    assert "microbatch" not in compare(Carries(), classes(), share=0.7).names


def normalised(**options):
    return tower(4, block=lambda w: Residual(w, nn.BatchNorm1d(4 * w, **options)))


@pytest.mark.parametrize("tracks", [True, False])
def test_batchnorm_is_not_split_below_any(tracks):
    model = normalised(track_running_stats=tracks)
    assert compare(model, classes(), share=0.5, fidelity="auto").names == {"checkpointing"}
    with pytest.raises(BudgetError):
        Trainer(model, plain_peak(model, classes(4096)) // 30).fit(classes(4096))


def test_batchnorm_at_any_never_gets_a_microbatch_of_one_row():
    result = Trainer(normalised(), fidelity="any", strategies=[Microbatch(rows=2)]).fit([*classes(8), *classes(5)])
    assert (result.plan.fidelity, len(result.losses)) == ("any", 6)


def test_dropout_is_split_at_standard_and_not_at_exact():
    model = tower(block=lambda w: Residual(w, nn.Dropout(0.1)))
    assert "microbatch" not in compare(model, classes(), share=0.7).names
    assert Trainer(model, strategies=["microbatch"]).plan(classes()[0]).fidelity == "standard"


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 64, 0.0, batch_first=batch_first) for _ in range(6)
        )

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize("length", [16, 12])
def test_time_major_input_is_cut_on_its_second_axis(length):
    batches = [(torch.randn(length, 16, 8), torch.randn(length, 16, 8)) for _ in range(2)]
    assert "microbatch" in compare(Encoder(False), batches, share=0.7, exclude=["checkpointing"]).names


@pytest.mark.parametrize("length", [32, 48])
def test_a_time_major_lstm_with_one_label_a_row_fits_in_half(length):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0])[0][-1], batch[1])

    batches = [(torch.randn(length, rows, 8), torch.randint(16, (rows,))) for rows in (32, 32, 20)]
    assert "microbatch" in compare(nn.LSTM(8, 16, 2), batches, loss=loss, share=0.5).names


def test_faint_attention_across_the_first_axis_is_found_from_shapes():
    def loss(model, batch):
        x = model(batch[0])
        return (x + 1e-6 * F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]).square().mean()

    with pytest.raises(ValueError, match="works across the rows"):
        with_loss(loss)(tower(1), strategies=["microbatch"]).fit(classes())


@pytest.mark.parametrize("length", [16, 12])
def test_a_shared_square_mask_is_not_cut(length):
    mask = nn.Transformer.generate_square_subsequent_mask(length)
    batches = [(torch.randn(16, length, 8), mask, torch.randn(16, length, 8)) for _ in range(2)]
    assert "microbatch" in compare(Encoder(True), batches, share=0.7, exclude=["checkpointing"]).names


def test_a_packed_sequence_is_not_cut():
    def loss(model, batch):
        return F.mse_loss(model["tower"](model["gru"](batch[0])[1][0]), batch[1])

    model = nn.ModuleDict({"gru": nn.GRU(2, 8), "tower": tower(16)})
    packed = pack_padded_sequence(torch.randn(3, 128, 2), torch.randint(1, 4, (128,)), enforce_sorted=False)
    assert "microbatch" not in compare(model, [(packed, torch.randn(128, 4))] * 2, loss=loss, share=0.6).names


@dataclass(frozen=True)
class Examples:
    images: list
    captions: list
    labels: torch.Tensor


def test_lists_strings_and_dataclasses_are_cut_by_rows():
    def loss(model, batch):
        features = [image.mean(0) * len(caption) for image, caption in zip(batch.images, batch.captions, strict=True)]
        return {"loss": F.cross_entropy(model(torch.stack(features)), batch.labels), "weight": len(features)}

    images = [torch.randn(3 + row % 4, 8) for row in range(64)]
    batch = Examples(images, ["x" * (1 + row % 3) for row in range(64)], torch.randint(4, (64,)))
    compare(tower(2), [batch] * 2, loss=loss, strategies=["microbatch"], optimizer=adamw)


def test_a_model_that_squeezes_never_gets_one_row():
    def loss(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), (batch[1] > 1).float())

    compare(tower(2, outputs=1), [*classes(8), *classes(5)], loss=loss, strategies=[Microbatch(rows=2)])
