"""A forward pass that changes what autograd has saved, behind its back."""

import pytest
import torch
from support import Residual, classes, compare, compare_on, in_force, sgd, tower
from torch import nn

from lean_trainer import Trainer

WRITES = {
    "in place": lambda hidden, gate: gate.data.mul_(8).round_().div_(8),
    "through a view": lambda hidden, gate: gate.data[:, :16].clamp_(max=0.5),
    "numpy": lambda hidden, gate: gate.detach().numpy().fill(0.3),
    "assignment": lambda hidden, gate: setattr(hidden, "data", torch.ones_like(hidden)),
    "assignment beside a view": lambda hidden, gate: (hidden[:].detach(), setattr(hidden, "data", hidden.data.sign())),
}


class Gated(nn.Module):
    def __init__(self, width, write):
        super().__init__()
        self.body, self.write = nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width)), write

    def forward(self, x):
        hidden = self.body(x)
        gate = hidden.sin().sigmoid()
        self.kept = self.write(hidden, gate)
        return x + gate


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_checkpointing_goes_around_an_overwritten_activation(write):
    model = tower(3, block=lambda width: Gated(width, write))
    assert "checkpointing" in in_force(compare_on("cpu", model, classes(64, 7), ["checkpointing"], optimizer=sgd))


def test_activations_are_not_offloaded_if_one_is_overwritten(gpu):
    model = tower(3, block=lambda width: Gated(width, WRITES["in place"]))
    with pytest.raises(ValueError, match="writes to a tensor that it has saved"):
        Trainer(model, strategies=["offload_activations"]).fit(classes(512))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, x):
        return self.cell(x, torch.tanh(x))


@pytest.mark.parametrize("block", [Recurrent, lambda width: Residual(width, nn.RReLU())], ids=["gates", "noise"])
def test_a_layer_that_fills_what_it_has_saved_is_checkpointed(block):
    result = compare(tower(6, block=block), classes(256, 5), strategies=["checkpointing"], share=0.6).result
    assert "checkpointing" in in_force(result)
