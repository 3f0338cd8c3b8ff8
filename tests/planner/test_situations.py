"""Harder forms of the situations in test_examples.py: a loss scale that overflows, and other ways to 16 bits."""

import pytest
import torch
import torch.nn.functional as F
from internals import DEVICE_RATES_SLOWDOWN, format_bytes
from support import Residual, classes, compare, flat, tower, values
from torch import nn

from lean_trainer import Trainer
from lean_trainer.strategies import Autocast, Half


def inner_steps(model, batch, grad):
    x, y = batch
    weight = model.weight
    for _ in range(10):
        (slope,) = grad(F.mse_loss(F.linear(x, weight).float(), y), weight)
        weight = weight - 0.02 * slope
    return F.mse_loss(F.linear(x, weight).float(), -y)


class MetaLearner(Trainer):
    def compute_loss(self, batch):
        return inner_steps(self.model, batch, self.grad)


def plain_inner_steps(model, batch):
    return inner_steps(model, batch, lambda *args: torch.autograd.grad(*args, create_graph=True))


def test_on_a_crowded_gpu_the_plan_says_why_a_wide_network_gets_no_autocast(gpu, monkeypatch):
    if gpu.type == "cpu":  # As on a GPU, 16 bits are tried first.
        monkeypatch.setattr(DEVICE_RATES_SLOWDOWN, lambda self, dtype: 0.9 if dtype else 1)
    width, budget = (256, "2.1MB") if gpu.type == "cpu" else (8192, "3.3GB")
    trainer = Trainer(flat(width, 6), budget, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    copies = format_bytes(12 * width * (width + 1))
    assert f"autocast: its copies of the weights would take up to {copies}" in str(trainer.plan(values(2, width)[0]))


def test_inner_steps_under_a_loss_scale_give_the_fp32_outer_gradient():
    model, batch = nn.Linear(64, 1, bias=False), (torch.randn(256, 64), torch.randn(256, 1))
    (expected,) = torch.autograd.grad(plain_inner_steps(model, batch), model.weight)
    seen = []

    class Watching(MetaLearner):
        def on_before_optimizer_step(self):
            seen.append(self.model.weight.grad.clone())
            self.stop()

    trainer = Watching(model, strategies=[Autocast(torch.float16, initial_scale=2.0**22)])
    trainer.fit([batch] * 30)
    assert trainer.state.skipped > 3
    assert (seen[0] - expected).norm() < 0.02 * expected.norm()


class Product(torch.autograd.Function):
    """Written without torch.amp.custom_fwd or custom_bwd."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.mm(weight.t())

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.mm(weight), grad.t().mm(x)


class OwnLinear(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight) + self.bias


@pytest.mark.parametrize("strategies", [[Autocast()], [Half(keep=[nn.LayerNorm, "3"])], ["autocast", "checkpointing"]])
def test_a_custom_function_trains_in_16_bits(strategies):
    model = nn.Sequential(OwnLinear(8, 16), nn.LayerNorm(16), Residual(16, OwnLinear(64, 64)), nn.Linear(16, 4))
    assert compare(model, classes(), strategies=strategies, fidelity="standard").result.plan.fidelity == "standard"


def test_a_target_from_torch_funcs_jvp():
    def loss(model, batch):
        with torch.no_grad():
            _, target = torch.func.jvp(model, (batch[0],), (torch.ones_like(batch[0]),))
        return (model(batch[0]) - target).square().mean()

    assert "checkpointing" in compare(tower(3), classes(64), loss=loss, strategies=["checkpointing"]).names
