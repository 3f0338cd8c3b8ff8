"""A refusal names what takes the memory, and its smallest budget is true."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from support import compare, flat, tower, values, with_loss
from torch import nn

from lean_trainer import BudgetError, Trainer


def refusal_of(trainer, batches):
    with pytest.raises(BudgetError) as refusal:
        trainer.fit(batches)
    return refusal.value


def test_it_names_the_tensor_and_the_users_line():
    def loss(model, batch):
        running = model(batch[0]).cumsum(1)
        return F.cross_entropy(running.flatten(0, 1), batch[1].flatten())

    batches = [(torch.randn(1, 256, 8), torch.randint(512, (1, 256)))]
    text = str(refusal_of(with_loss(loss)(tower(1, outputs=512), "500kB", fidelity="exact"), batches))
    assert "float32 [1, 256, 512]" in text
    assert f"test_refusals.py:{inspect.getsourcelines(loss)[1] + 1} (`running = model(batch[0]).cumsum(1)`)" in text
    assert "Shorter or smaller samples would help" in text


def test_where_the_weights_are_too_large_it_does_not_blame_the_batch():
    text = str(refusal_of(Trainer(flat(), "100kB", optimizer="adamw", fidelity="exact"), values()))
    assert "An optimizer with less state would help" in text


def test_the_smallest_budget_trains_and_a_tenth_less_does_not():
    def trainer(budget):
        return Trainer(tower(2, outputs=256), budget, fidelity="exact", exclude=["microbatch"])

    batches = [(torch.randn(512, 8), torch.randint(256, (512,)))]
    minimum = refusal_of(trainer("20kB"), batches).minimum_bytes
    assert trainer(minimum).fit(batches).peak_bytes <= minimum
    refusal_of(trainer(int(0.9 * minimum)), batches)


@pytest.mark.parametrize("rows", [2, 4, 24])
def test_a_loss_on_pairs_of_rows_is_not_profiled_along_its_tokens(rows):
    def loss(model, batch):
        chosen, rejected = model(batch[0]).logsumexp(-1).sum(-1).view(2, -1)
        return F.softplus(chosen - rejected).mean()

    run = compare(tower(0, outputs=512), [(torch.randn(rows, 64, 8),)], share=0.3, loss=loss)
    assert "chunked_loss" in run.names


def test_a_batch_of_two_samples_is_split():
    class Deep(nn.Module):
        """It has no layers to recompute or to tile."""

        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(12, 16, 16) / 4)

        def forward(self, x):
            for weight in self.weights:
                x = torch.tanh(x @ weight)
            return x

    batches = [(torch.randn(2, 2048, 16), torch.randn(2, 2048, 16)) for _ in range(2)]
    assert compare(Deep(), batches, share=0.65).names == {"microbatch"}
