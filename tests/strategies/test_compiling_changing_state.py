"""A compiled backward pass recomputes from its inputs, so it must not meet one that has changed since."""

import pytest
import torch
import torch.nn.functional as F
from internals import HAS_COMPILER, INDUCTOR
from support import Residual, classes, compare_on, default_loss, in_force, sgd, tower
from torch import nn


@pytest.fixture
def partitioner(gpu, monkeypatch):
    """Without a GPU, Inductor's choice of what to save, and no generation of code."""
    if gpu.type == "cpu":
        backend = torch._dynamo.lookup_backend("aot_eager_decomp_partition")
        monkeypatch.setattr(INDUCTOR, lambda graph, inputs, options: backend(graph, list(inputs)))
        monkeypatch.setattr(HAS_COMPILER, lambda device: True)


class Centred(Residual):
    follows = False

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(4 * width))

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        output = x + self.down(F.gelu(hidden - self.mean))
        if self.follows:
            with torch.no_grad():
                self.mean.lerp_(hidden.mean(0) + 1, 0.5)
        return output


@pytest.mark.parametrize("writer", ["the block", "the block, later", "the loss"])
def test_a_block_whose_buffer_changes_after_its_use(gpu, partitioner, writer):
    def loss(model, batch):
        for block in model[1:-1]:
            block.follows = writer == "the block" or (writer == "the block, later" and bool(batch[2][0]))
        value = default_loss(model, batch[:2])
        for block in model[1:-1] if writer == "the loss" else ():
            block.mean.data.add_(0.5)
        return value

    batches = [(*batch, torch.full((64,), at)) for at, batch in enumerate(classes(64))]
    model = tower(2, 32, block=Centred)
    assert "compile" in in_force(compare_on(gpu, model, batches, ["compile"], loss=loss, optimizer=sgd, tolerance=1e-3))


class Gated(Residual):
    def forward(self, x):
        return self.down(self.up(x.tanh()) * self.up((2 * x).tanh()))


class AddsInPlace(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        for block in list(self)[1:-1]:
            x += block(x)
        return self[-1](x)


def test_a_block_whose_input_gets_its_result_added_is_compiled(gpu, partitioner):
    result = compare_on(gpu, AddsInPlace(*tower(2, 32, block=Gated)), classes(64), ["compile"], optimizer=sgd)
    assert "compile" in in_force(result)
