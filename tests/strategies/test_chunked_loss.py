"""Whatever is done to the logits, the chunked loss is the plain one."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    Doubled,
    classes,
    compare,
    compare_on,
    drift,
    in_force,
    plain_loop,
    sgd,
    tower,
)
from torch import nn
from torch.distributions import Categorical, kl_divergence

from lean_trainer import Trainer
from lean_trainer.strategies import Microbatch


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


def tempered_through_a_view(z, y):
    shifted = z[:, :-1]
    shifted /= 2
    return flat_loss(shifted, y[:, 1:])


CHUNKED = {
    "tempered through a view": tempered_through_a_view,
    "copied and then changed": copied_and_then_changed,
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


def log_probs(z, y):
    return z[:, :-1].float().log_softmax(-1).gather(-1, y[:, 1:, None]).squeeze(-1)


def preference(z, other, y):
    chosen, rejected = (log_probs(z, y) - log_probs(other, y)).sum(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def jensen_shannon(z, other, y):
    p, q = (z / 2).log_softmax(-1), (other / 2).log_softmax(-1)
    middle = torch.logsumexp(torch.stack([p, q]), 0) - math.log(2)
    both = F.kl_div(middle, p, reduction="none", log_target=True) + F.kl_div(
        middle, q, reduction="none", log_target=True
    )
    return both[y % 3 > 0].sum() / (y % 3 > 0).sum()


def top_classes(z, other, y):
    best, indices = other.topk(8)
    return -(best.softmax(-1) * (z.gather(-1, indices) - z.logsumexp(-1, keepdim=True))).sum(-1).mean()


def tempered_in_place(z, other, y):
    z /= 0.7
    z.masked_fill_(other < -1, -30)
    return -z.log_softmax(-1).flatten(0, 1)[torch.arange(y.numel(), device=y.device), y.flatten()].mean()


TWO_HEADS = {
    "preference": preference,
    "kl": lambda z, other, y: F.kl_div(
        z.log_softmax(-1).flatten(0, 1), other.softmax(-1).flatten(0, 1), reduction="batchmean"
    ),
    "jensen-shannon": jensen_shannon,
    "entropy": lambda z, other, y: Categorical(logits=z + other).entropy().mean(),
    "top classes": top_classes,
    "distributions": lambda z, other, y: kl_divergence(Categorical(logits=z), Categorical(logits=other)).mean(),
    "masked": lambda z, other, y: (
        (z - other).square() * (y > 99)[..., None] * torch.linspace(0, 1, 4, device=y.device)[:, None, None]
    ).mean(),
    "squared error": lambda z, other, y: F.mse_loss(z, other),
    "in place": tempered_in_place,
    "one token": lambda z, other, y: F.mse_loss(z[y == y.max()][:1], other[0, -1:]),
    "no token": lambda z, other, y: z[y < 0].sum() + flat_loss(z, y) + other.logsumexp(-1).mean(),
}


def two_models():
    return nn.ModuleDict({"student": tower(1, outputs=512), "teacher": tower(1, outputs=512).requires_grad_(False)})


def with_teacher(function, mode=torch.no_grad):
    def loss(model, batch):
        with mode():
            other = model.teacher(batch[0])
        return function(model.student(batch[0]), other, batch[1])

    return loss


def labelled():
    return [(torch.randn(4, 96, 8), torch.randint(512, (4, 96))) for _ in range(2)]


@pytest.mark.parametrize("kind", TWO_HEADS)
def test_functions_of_two_heads(kind):
    loss = with_teacher(TWO_HEADS[kind])
    run = compare(two_models(), labelled(), loss=loss, strategies=["chunked_loss"], tolerance=1e-4)
    assert run.share < 0.5
    assert run.result.plan.strategies[0].describe() == "computes the logits a chunk at a time"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [[], ["autocast"], ["half"]], ids=str)
@pytest.mark.parametrize("kind", ["preference", "kl", "jensen-shannon", "in place"])
def test_functions_of_two_heads_on_a_gpu(kind, precision):
    loss = with_teacher(TWO_HEADS[kind])
    result = compare_on("cuda", two_models(), labelled(), ["chunked_loss", *precision], loss=loss, optimizer=sgd)
    assert "chunked_loss" in in_force(result)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sum", "classes second", "shifted", "selected"])
def test_the_kernel_follows_views_and_selections(kind):
    def loss(model, batch):
        return CHUNKED[kind](model(batch[0]), batch[1])

    compare_on("cuda", tower(1, outputs=512), labelled(), ["chunked_loss"], loss=loss, optimizer=sgd, fidelity="exact")


@pytest.mark.parametrize("change", ["frozen", "swapped"])
def test_a_weight_that_changes_before_its_logits_are_used(change):
    def loss(model, batch):
        weight = model.student[-1].weight
        before = weight.data
        weight.requires_grad_(change != "frozen")
        weight.data = model.teacher[-1].weight.data if change == "swapped" else before
        with torch.set_grad_enabled(change == "frozen"):
            other = model.student(batch[0].flip(0))
        weight.requires_grad_(True)
        weight.data = before
        return F.mse_loss(model.student(batch[0]), other)

    assert compare(two_models(), labelled(), loss=loss, strategies=["chunked_loss"], tolerance=1e-4).share < 0.5


def test_a_teacher_under_inference_mode():
    loss = with_teacher(TWO_HEADS["kl"], torch.inference_mode)
    assert compare(two_models(), labelled(), loss=loss, strategies=["chunked_loss"], tolerance=1e-4).share < 0.5


def test_a_batch_that_is_chunked_and_one_that_is_not_are_weighted_alike():
    model, inputs, targets = tower(1, outputs=512), torch.randn(17, 8), torch.randn(17, 512)
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, [(inputs, targets)])
    batches = [(inputs[:16], targets[:16]), (inputs[16:], targets[16:])]
    Trainer(ours, optimizer=sgd, accumulate=2, strategies=["chunked_loss"], fidelity="exact").fit(batches)
    assert drift(ours, reference, model) < 1e-4


def test_a_wide_layer_in_every_block_is_no_head():
    class Adapted(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.down, self.up = nn.Linear(width, 2), nn.Linear(2, 3 * width)

        def forward(self, x):
            return x + self.up(self.down(x)).cumsum(0).cumsum(1)[..., ::3] / 400

    run = compare(tower(2, outputs=512, block=Adapted), labelled(), strategies=["chunked_loss"])
    assert run.result.plan.strategies[0].describe() == "computes the logits a chunk at a time"


def test_the_plan_names_a_head_whose_logits_are_needed_whole():
    loss = with_teacher(lambda z, other, y: F.mse_loss(z, other.cumsum(0).cumsum(1) / 100))
    run = compare(two_models(), labelled(), loss=loss, strategies=["chunked_loss"], tolerance=1e-4)
    assert "not those of teacher.2, which the loss needs whole" in str(run.result.plan)


@pytest.mark.parametrize("coupled", [False, True])
def test_a_split_is_checked_through_the_lazy_logits(coupled):
    def function(z, other, y):
        z = z - z.logsumexp(-1, keepdim=True).mean() if coupled else z
        return (z - other).square().mean(-1).mean()

    options = {"loss": with_teacher(function), "strategies": ["chunked_loss", Microbatch(2)]}
    with pytest.raises(ValueError, match="pools the rows") if coupled else contextlib.nullcontext():
        assert "microbatch" in compare(two_models(), labelled(), **options).names
