"""Under `accumulate=` and `evaluate`, each term of a loss has its own count. The reference is the joined batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import drift, moved, plain_loop, reference_on, sgd, with_loss
from torch import nn

from lean_trainer.strategies import Microbatch


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(16, 4)
        self.log_variance = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.first(hidden), self.second(hidden)


def labelled(counts=(3, 14, 9, 0, 0, 5), rows=(16, 16, 12, 16, 7, 16)):
    """The first head has a label in only so many rows of each batch."""
    batches = [(torch.randn(n, 8), torch.randint(4, (n,)), torch.randint(4, (n,))) for n in rows]
    for batch, count in zip(batches, counts, strict=True):
        batch[1][count:] = -100
    return batches


def joined(batches, size):
    return [tuple(map(torch.cat, zip(*batches[at : at + size], strict=True))) for at in range(0, len(batches), size)]


def total(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def if_labelled(logits, labels):
    return F.cross_entropy(logits, labels) if (labels >= 0).any() else 0


def in_place(m, a, b, y, z):
    loss = F.cross_entropy(a, y)
    loss += 0.5 * F.cross_entropy(b, z)
    return loss


ce = F.cross_entropy
LOSSES = {
    "two means": lambda m, a, b, y, z: ce(a, y) + ce(b, z),
    "the empty one last": lambda m, a, b, y, z: ce(b, z) + 3 * ce(a, y),
    "a difference and a constant": lambda m, a, b, y, z: 2 - (0.1 * ce(b, z) - ce(a, y)),
    "added in place": in_place,
    "stacked": lambda m, a, b, y, z: torch.stack([ce(a, y), b.square().mean()]).mean(),
    "a sum beside a mean": lambda m, a, b, y, z: total(b, z) / 20 + a.square().mean(),
    "a scaled sum beside a masked mean": lambda m, a, b, y, z: ce(a, y) + 0.05 * total(b, z),
    "a sum beside a penalty": lambda m, a, b, y, z: total(b, z) / 20 + m.body.weight.square().sum(),
    "a clamped count": lambda m, a, b, y, z: total(a, y) / (y >= 0).sum().clamp(min=1) + ce(b, z),
    "a clamped count of other rows": lambda m, a, b, y, z: total(b, z) / max(1, int((y >= 0).sum())),
    "the inverse of a count": lambda m, a, b, y, z: total(b, z) * (1 / len(z)) + ce(a, y),
    "a term that some batches lack": lambda m, a, b, y, z: if_labelled(a, y) + ce(b, z),
    "a norm of the weights": lambda m, a, b, y, z: if_labelled(a, y) + ce(b, z) + 0.1 * m.body.weight.norm(),
    "a learnt weight": lambda m, a, b, y, z: if_labelled(a, y) + ce(b, z) * (-m.log_variance).exp(),
    "a weighted vector": lambda m, a, b, y, z: (torch.stack([ce(a, y), ce(b, z)]) * torch.tensor([2.0, 0.5])).sum(),
    "joined terms": lambda m, a, b, y, z: torch.cat([ce(a, y)[None], ce(b, z)[None]]).dot(torch.tensor([1.0, 3])),
    "divided before the sum": lambda m, a, b, y, z: (ce(b, z, reduction="none") * (z > 0) / (z > 0).sum()).sum(),
    "a mean without NaNs": lambda m, a, b, y, z: b[:, 0].where(z > 0, torch.nan).nanmean(),
    "a mean over a share": lambda m, a, b, y, z: (b[:, 0] * (z > 0)).mean() / (z > 0).float().mean(),
    "a share that is read": lambda m, a, b, y, z: (b[:, 0] * (z > 0)).mean() / (z > 0).float().mean().item(),
    "a mean times its count": lambda m, a, b, y, z: ce(b, z) * len(z) / 20,
    "a loop over the rows": lambda m, a, b, y, z: sum(row.square().sum() for row in b) / 20,
}


def loss_of(kind):
    return lambda model, batch: LOSSES[kind](model, *model(batch[0]), *batch[1:])


@pytest.mark.parametrize("kind", LOSSES)
def test_accumulated_batches_train_as_the_joined_one(kind):
    model, batches = TwoHeads(), labelled()
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    losses = plain_loop(reference, joined(batches, 2), loss_of(kind))
    result = with_loss(loss_of(kind))(ours, optimizer=sgd, accumulate=2, quiet=True).fit(batches)
    assert drift(ours, reference, model) < 1e-5
    assert result.losses == pytest.approx(losses, rel=1e-5) or "constant" in kind
    assert result.losses[0] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("kind", LOSSES)
def test_evaluation_gives_the_loss_of_one_large_batch(kind):
    model, batches = TwoHeads(), labelled()
    expected = loss_of(kind)(model, joined(batches, 6)[0]).item()
    assert with_loss(loss_of(kind))(model).evaluate(batches)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_metric_that_reports_a_term_has_that_terms_count():
    def loss(model, batch):
        first, second = (ce(*pair) for pair in zip(model(batch[0]), batch[1:], strict=True))
        return {"loss": first + 0.5 * second, "first": first.item(), "second": second.detach()}

    model, batches = TwoHeads(), labelled()
    expected = {name: float(value) for name, value in loss(model, joined(batches, 6)[0]).items()}
    assert with_loss(loss)(model).evaluate(batches) == pytest.approx(expected, rel=1e-5)


def test_terms_in_proportion_take_no_extra_pass(capsys):
    def loss(model, batch):
        print("pass")
        return loss_of("two means")(model, batch)

    class Marks(with_loss(loss)):
        def on_step_end(self):
            print("step")

    Marks(TwoHeads(), accumulate=2, quiet=True).fit(labelled((16, 16, 12, 16, 7, 16)))
    assert capsys.readouterr().out.split()[-7:] == ["step", "pass", "pass", "step", "pass", "pass", "step"]


@pytest.mark.parametrize("strategies", [[], ["offload_weights"], ["cuda_graph"]])
@pytest.mark.parametrize("kind", ["two means", "a sum beside a mean"])
def test_counts_on_a_device(gpu, kind, strategies):
    model, batches = TwoHeads(), labelled(rows=[16] * 6)
    reference, ours = reference_on(gpu, model, joined(batches, 2), loss_of(kind)), copy.deepcopy(model)
    options = {"optimizer": sgd, "accumulate": 2, "exclude": ["half", "autocast"], "strategies": strategies}
    with_loss(loss_of(kind))(ours, **options, quiet=True).fit([moved(batch, "cpu") for batch in batches])
    assert drift(ours, reference, model) < 1e-4


def test_microbatches_of_batches_whose_terms_are_out_of_proportion():
    """Within a batch every row counts alike, so it can be split. Between batches, the second term has other sizes."""

    def loss(model, batch):
        return ce(model(batch[0])[0], batch[1]) + model(batch[2])[1].square().mean()

    model = TwoHeads()
    batches = [(torch.randn(8, 8), torch.randint(4, (8,)), torch.randn(8, length, 8)) for length in (2, 7)]
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    x, y = (torch.cat([batch[at] for batch in batches]) for at in (0, 1))
    plain_loop(reference, [(x, y, torch.cat([batch[2].flatten(0, 1) for batch in batches]))], loss)
    with_loss(loss)(ours, optimizer=sgd, accumulate=2, strategies=[Microbatch(rows=3)], quiet=True).fit(batches)
    assert drift(ours, reference, model) < 1e-5


def test_terms_that_fall_out_of_proportion_only_inside_a_closure():
    """The first head loses its later labels once the weights have moved, which LBFGS does before the step ends."""

    def loss(model, batch):
        x, y, z, late = batch
        has_moved = (model.body.bias.detach() != start.body.bias).any()
        return loss_of("two means")(model, (x, y.masked_fill(late & has_moved, -100), z))

    def lbfgs(parameters):
        return torch.optim.LBFGS(parameters, lr=0.5, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (value := loss(reference, joined(batches, 2)[0])).backward()
        return value

    start = TwoHeads()
    batches = [(*batch, torch.arange(16) >= n) for batch, n in zip(labelled((16, 16), (16, 16)), (3, 12), strict=True)]
    ours, reference = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = lbfgs(reference.parameters())
    optimizer.step(closure)
    with_loss(loss)(ours, optimizer=lbfgs, accumulate=2, quiet=True).fit(batches)
    assert drift(ours, reference, start) < 1e-4


def test_the_pass_that_counts_ahead_takes_nothing_from_an_iterator():
    numbers, seen = iter(range(99)), []

    def loss(model, batch):
        seen.append(next(numbers))
        return loss_of("two means")(model, batch)

    with pytest.warns(UserWarning, match="cannot be wound back"):
        with_loss(loss)(TwoHeads(), accumulate=2, quiet=True).fit(labelled())
    assert seen == list(range(6))


@pytest.mark.parametrize("divisors", [(1, 10), (0.5, -2.0)])
def test_a_number_that_divides_a_mean_is_no_count(gpu, divisors):
    model, pending = nn.Linear(1, 1, bias=False), list(divisors)
    nn.init.zeros_(model.weight)
    trainer = with_loss(lambda model, batch: model(batch[0]).mean() / pending.pop())
    options = {"optimizer": lambda weights: torch.optim.SGD(weights, 1.0), "accumulate": 2, "fidelity": "exact"}
    trainer(model, device=gpu, quiet=True, **options).fit([(torch.ones(4, 1),)] * 2)
    assert model.weight.item() == pytest.approx(-sum(1 / divisor for divisor in divisors) / 2)
