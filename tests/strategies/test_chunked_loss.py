"""Whatever is done to the logits, the chunked loss is the plain one."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    classes,
    compare,
    tower,
)
from torch import nn

from lean_trainer import Trainer


@pytest.mark.parametrize(
    ("logits", "target", "loss", "expected"),
    [
        ((60.0, 0.0), 1, lambda z, y: F.cross_entropy(30 * torch.tanh(z / 30), y), 28.92),
        ((math.log(9), 0.0), 0, nn.CrossEntropyLoss(label_smoothing=0.1), 0.2152),
    ],
)
def test_known_values(logits, target, loss, expected):
    model = nn.Sequential(nn.Linear(1, 2, bias=False))
    model[0].weight.data = torch.tensor(logits)[:, None]
    result = Trainer(model, loss=loss, strategies=["chunked_loss"]).fit([(torch.ones(1, 1), torch.tensor([target]))])
    assert result.losses[0] == pytest.approx(expected, rel=1e-3)
    assert "a chunk at a time" in str(result.plan)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def flat_loss(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def changed_in_place(z, y):
    view = z.view(-1, 512)
    z[..., 0] -= 5
    return F.cross_entropy(view, y.flatten())


def copied_and_then_changed(z, y):
    halved = z / 2
    z[..., :256] = 0
    return flat_loss(halved, y)


CHUNKED = {
    "sum": lambda z, y: flat_loss(z, y, reduction="sum") / 100,
    "none": lambda z, y: (flat_loss(z, y, reduction="none").view(y.shape) * torch.arange(24)).mean(),
    "class weights": lambda z, y: flat_loss(z, y, weight=torch.arange(1.0, 513), label_smoothing=0.1),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "shifted": lambda z, y: flat_loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "selected": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "capped and biased": lambda z, y: flat_loss(3 * (z / 3).tanh() + torch.linspace(0, 1, 512), y),
    "log_softmax and nll": lambda z, y: F.nll_loss(F.log_softmax(z, dim=-1).flatten(0, 1), y.flatten()),
    "with accuracy": lambda z, y: {"loss": flat_loss(z, y), "accuracy": (z.argmax(-1) == y).float().mean()},
    "z-loss": lambda z, y: flat_loss(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "soft targets": lambda z, y: F.cross_entropy(z.flatten(0, 1), torch.full((y.numel(), 512), 1 / 512)),
    "part of the classes": lambda z, y: flat_loss(z[..., :100], y % 100),
    "a metric first": lambda z, y: {"top": z.detach().max(), "loss": flat_loss(z, y)},
}
WHOLE = {
    "copied and then changed": copied_and_then_changed,
    "in place": changed_in_place,
    "custom function": lambda z, y: flat_loss(Doubled.apply(z), y),
}


@pytest.mark.parametrize("kind", CHUNKED | WHOLE)
def test_uses_of_the_logits(kind):
    def loss(model, batch):
        return (CHUNKED | WHOLE)[kind](model(batch[0]), batch[1])

    batches = [(torch.randn(16, 24, 8), torch.randint(512, (16, 24))) for _ in range(2)]
    batches[1][1][:, 10:] = -100
    run = compare(tower(1, outputs=512), batches, loss=loss, strategies=["chunked_loss"], tolerance=1e-4)
    assert (run.share < 0.5) == (kind in CHUNKED)


def test_logits_that_are_kept_for_a_hook_are_those_of_the_forward_pass():
    class Keeps(Trainer):
        def compute_loss(self, batch):
            logits = self.model(batch[0])
            self.logits = logits.detach()
            return F.cross_entropy(logits, batch[1])

    model, batches = tower(1), classes(count=1)
    expected = model(batches[0][0])
    trainer = Keeps(model, lr=0.1, strategies=["chunked_loss"])
    trainer.fit(batches)
    assert torch.equal(trainer.logits, expected)
