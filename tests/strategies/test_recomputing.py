"""A recomputed block sees the past, and changes nothing twice."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    Residual,
    classes,
    compare,
    default_loss,
    sgd,
    tokens,
    tower,
    values,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from lean_trainer import Trainer


class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        return x * torch.rand(x.shape, generator=self.generator)


class HostRandom(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng(3)

    def forward(self, x):
        return x * (random.random() + np.random.rand() + self.own.random())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        return x * (1 + 1 / len(self.history) + 1 / self.calls)


class Average(nn.Module):
    """Replaces one buffer and writes to a large one."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("table", torch.ones(20, width))

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        self.table.mul_(0.9)
        return (x - self.mean) * self.table[0].clone()


class StartsInPlace(Residual):
    def forward(self, x):
        return super().forward(F.leaky_relu(x, 0.3, inplace=True))


BLOCKS = {
    "batchnorm": lambda w: Residual(w, nn.BatchNorm1d(4 * w)),
    "cumulative batchnorm": lambda w: Residual(w, nn.BatchNorm1d(4 * w, momentum=None)),
    "dropout": lambda w: Residual(w, nn.Dropout(0.3)),
    "spectral norm": lambda w: Residual(w, nn.utils.parametrizations.spectral_norm(nn.Linear(4 * w, 4 * w))),
    "spectral norm by hook": lambda w: Residual(w, nn.utils.spectral_norm(nn.Linear(4 * w, 4 * w))),
    "own generator": lambda w: Residual(w, OwnGenerator()),
    "host generators": lambda w: Residual(w, HostRandom()),
    "python state": lambda w: Residual(w, Counting()),
    "buffers": lambda w: Residual(w, Average(4 * w)),
    "in place": StartsInPlace,
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_stateful_blocks_fit_in_half_with_the_plain_result(kind):
    run = compare(tower(block=BLOCKS[kind]), classes(512), share=0.5, exclude=["microbatch"], tolerance=1e-6)
    assert "checkpointing" in run.names


def test_batchnorm_counts_a_batch_once():
    model = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(1), nn.Tanh(), nn.Linear(1, 1)) for _ in range(3)))
    Trainer(model, strategies=["checkpointing"]).fit([(torch.tensor([[0.0], [2.0]] * 32), torch.randn(64, 1))])
    assert model[0][0].running_mean.item() == pytest.approx(0.1)


def test_a_generator_outside_the_model_is_replayed():
    generator = torch.Generator()

    class Noisy(nn.Module):
        def forward(self, x):
            return x * torch.rand(x.shape, generator=generator)

    def reseeding(parameters):
        generator.manual_seed(2)
        return sgd(parameters)

    compare(tower(block=lambda w: Residual(w, Noisy())), classes(), share=0.5, optimizer=reseeding, tolerance=1e-6)


@pytest.mark.parametrize("reachable", [True, False])
def test_a_block_that_reads_a_setting_gets_it_back_or_is_left_alone(reachable):
    context = SimpleNamespace() if reachable else threading.Event()  # The walk stays out of that.

    class ReadsSetting(nn.Module):
        def forward(self, x):
            return x * context.sign

    def loss(model, batch):
        context.sign = -1
        first = default_loss(model, batch)
        context.sign = 1
        return first

    model = tower(10)
    model[2].middle = ReadsSetting()
    run = compare(model, classes(), loss=loss, share=0.5, exclude=["microbatch"], tolerance=1e-6)
    assert ("differs from its first" in str(run.result.plan)) is not reachable


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = Residual(width).requires_grad_(False)
        self.adapters = nn.ModuleDict({name: nn.Sequential(nn.Linear(width, 2), nn.Linear(2, width)) for name in "ab"})
        self.active = ["a"]

    def forward(self, x):
        return self.base(x + self.adapters[self.active[0]](x))


def test_adapters_under_a_frozen_input_and_switched_between_forwards():
    def loss(model, batch):
        total = 0
        for name in "ba":
            for block in model[1:-1]:
                block.active[0] = name
            total = total + default_loss(model, batch)
        return total

    model = tower(block=Adapted)
    model[0].requires_grad_(False)
    compare(model, classes(), loss=loss, share=0.5, exclude=["microbatch"], tolerance=1e-6)


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_models_own_checkpointing_is_not_doubled(reentrant):
    calls = []

    class Counted(Residual):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    class Own(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.inner = Counted(width)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    class Counts(Trainer):
        def on_step_end(self):
            self.counted = len(calls)
            calls.clear()

    model = nn.Sequential(tower(3, outputs=8, block=Own), tower(6))
    assert compare(model, classes(), strategies=["checkpointing"], trainer_class=Counts).trainer.counted == 6


@pytest.mark.parametrize("explicit", [True, False])
def test_a_decoder_with_its_cache_on_and_a_padding_mask(explicit):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 6, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=True, **sizes))
    mask = torch.arange(32) < torch.randint(8, 33, (8, 1))
    batches = [
        batch | {"attention_mask": mask.long()} | ({"use_cache": True} if explicit else {})
        for batch in tokens(8, 32, 32)
    ]
    assert "checkpointing" in compare(model, batches, share=0.5, exclude=["microbatch"]).names
    assert model.config.use_cache


def test_a_weight_that_is_read_after_its_gradient_is_not_stepped_inside_backward():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            return self.last(self.first(x) @ self.last.weight.data)

    with pytest.raises(ValueError, match="reads a weight after"):
        Trainer(Reads(), strategies=["step_in_backward"]).fit(values())


class Functional(nn.Module):
    """Its blocks are lines of code, and one layer is shared between them."""

    def __init__(self, line):
        super().__init__()
        self.first, self.last, self.line = nn.Linear(8, 16), nn.Linear(16, 4), line
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(24))
        self.norms = nn.ModuleList(nn.BatchNorm1d(16) for _ in range(24))
        self.shared = nn.Dropout(0.1)

    def forward(self, x):
        x = self.first(x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = self.line(self, x, layer, norm)
        return self.last(x)


def in_place(model, x, layer, norm):
    y = norm(layer(x))
    y[:, 0] = 1
    y += x
    return F.relu(y, inplace=True)


LINES = {
    "dropout": lambda model, x, layer, norm: x + F.dropout(F.gelu(layer(x)), 0.2),
    "batchnorm": lambda model, x, layer, norm: model.shared(F.silu(norm(layer(x)))),
    "in place": in_place,
}


@pytest.mark.parametrize("kind", LINES)
def test_functional_code_between_layers_is_recomputed(kind):
    run = compare(Functional(LINES[kind]), classes(1024), share=0.5, exclude=["microbatch"], tolerance=1e-6)
    assert "checkpointing" in run.names


def test_a_switch_outside_the_model_is_found_although_its_branch_starts_at_zero():
    active = ["a"]

    class Switched(Adapted):
        def __init__(self, width):
            super().__init__(width)
            for adapter in self.adapters.values():
                adapter[1].weight.data.zero_(), adapter[1].bias.data.zero_()

        def forward(self, x):
            return self.base(x + self.adapters[active[0]](x))

    def loss(model, batch):
        return sum(default_loss(model, batch) for active[0] in "ab")

    compare(tower(4, block=Switched), classes(), loss=loss, strategies=["checkpointing"], tolerance=1e-6)


class Ragged(Residual):
    def forward(self, x):
        offsets = torch.tensor([0, 5, len(x)])
        return super().forward(torch.nested.nested_tensor_from_jagged(x, offsets).relu().values())


def test_a_model_with_nested_tensors_trains_in_a_budget():
    assert compare(tower(4, block=Ragged), classes(256), share=0.8, exclude=["microbatch", "tiling"]).share <= 0.8


def test_a_second_forward_pass_does_not_clear_a_later_layers_gradient():
    class Clears(Residual):
        def forward(self, x):
            self.later[0].zero_grad()
            return super().forward(x)

    model = tower(2, block=Clears)
    for block in model[1:-1]:
        block.later = [model[-1]]
    assert "checkpointing" in compare(model, classes(), strategies=["checkpointing"]).names
