"""Compiled blocks whose weights or activations are offloaded."""

import copy

import pytest
import torch
from internals import (
    OFFLOADED_SHARE,
    OFFLOADER_GET,
    ActivationOffloader,
    _compilations,
)
from stand_ins import quick_compiler_fixture  # noqa: F401
from support import (
    Residual,
    classes,
    compare_on,
    default_loss,
    drift,
    in_force,
    sgd,
    tower,
)
from torch import nn

from lean_trainer import Trainer


@pytest.mark.parametrize("more", [[], ["checkpointing"], ["half", "step_in_backward"]], ids=str)
def test_compiled_blocks_take_offloaded_weights_and_share_their_code(gpu, quick_compiler, more):
    model, before = tower(4, width=128), len(_compilations)
    for block in model[1:-1]:
        block.up.requires_grad_(False)
    result = compare_on(gpu, model, classes(64), ["compile", "offload_weights", *more], optimizer=sgd)
    assert {"compile", "offload_weights"} <= in_force(result)
    assert len(_compilations) - before <= 1 + ("checkpointing" in more)


class ReadsGradient(Residual):
    def forward(self, x):
        grad = self.up.weight.grad
        return super().forward(x) / (1 if grad is None else 2 + grad.norm())


def test_a_weight_whose_accumulated_gradient_is_read_stays_on_the_device(gpu, quick_compiler):
    start, batches = tower(2, width=128, block=ReadsGradient), classes(16, count=4)
    reference, model = copy.deepcopy(start).to(gpu), copy.deepcopy(start)
    optimizer = sgd(reference.parameters())
    for pair in batches[:2], batches[2:]:
        for batch in pair:
            (default_loss(reference, [tensor.to(gpu) for tensor in batch]) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    options = {"strategies": ["compile", "offload_weights"], "exclude": ["half", "autocast"]}
    assert "offload_weights" in in_force(Trainer(model, optimizer=sgd, accumulate=2, **options).fit(batches))
    assert drift(model, reference, start) < 1e-3


def test_a_compiled_block_replays_its_random_draws_beside_offloaded_weights(gpu, quick_compiler):
    model = tower(4, width=128, block=lambda width: Residual(width, nn.Dropout(1e-9)))
    strategies = ["compile", "offload_weights", "checkpointing"]
    assert in_force(compare_on(gpu, model, classes(64), strategies, optimizer=sgd)) >= set(strategies)


class Marked(Residual):
    def forward(self, x):
        is_parameter = isinstance(self.up.weight, nn.Parameter)
        return super().forward(x) * getattr(self.up.weight, "multiplier", 1.0) * (0.9 if is_parameter else 1.0)

    def __setstate__(self, state):  # A copy of a parameter has no attributes.
        super().__setstate__(state)
        self.up.weight.multiplier = 0.5


def test_a_compiled_block_sees_an_offloaded_parameter_as_it_is(gpu, quick_compiler):
    result = compare_on(gpu, tower(3, 128, block=Marked), classes(16), ["compile", "offload_weights"], optimizer=sgd)
    assert "compile" in in_force(result)


class Pruned(Residual):
    def __init__(self, width):
        super().__init__(width)
        self.masks = {layer.weight: torch.rand_like(layer.weight) > 0.5 for layer in (self.up, self.down)}

    def linear(self, layer, x):
        weight = layer.weight * self.masks[layer.weight].to(x.device) if layer.weight in self.masks else layer.weight
        return nn.functional.linear(x, weight, layer.bias) * (1.0 if layer.weight.is_leaf else 0.5)

    def forward(self, x):
        return x + 0.5 * self.linear(self.down, self.linear(self.up, x).tanh())


@pytest.mark.parametrize("more", [[], ["checkpointing"]], ids=str)
def test_a_compiled_block_looks_an_offloaded_weight_up_by_its_identity(gpu, quick_compiler, more):
    strategies = ["compile", "offload_weights", *more]
    result = compare_on(gpu, tower(3, 128, block=Pruned), classes(16), strategies, optimizer=sgd)
    assert in_force(result) >= set(strategies)


class MaxNorm(Residual):
    def forward(self, x):
        self.up.weight.data = torch.renorm(self.up.weight.data, 2, 0, 0.3)
        return super().forward(x)


class Masked(Residual):
    def forward(self, x, weight):
        return super().forward(x) * (nn.functional.linear(x, weight) > 0)


class SharesAMask(nn.Sequential):
    def __init__(self):
        super().__init__(*tower(3, 128, block=Masked))
        self.mask = nn.Parameter(torch.randn(128, 128), requires_grad=False)

    def forward(self, x):
        for layer in self:
            x = layer(x, self.mask) if isinstance(layer, Masked) else layer(x)
        return x


def test_a_block_that_assigns_to_its_weight_trains_the_same(gpu, quick_compiler):
    compare_on(gpu, tower(3, 128, block=MaxNorm), classes(16), ["compile", "offload_weights"], optimizer=sgd)


def test_a_block_that_cannot_fetch_its_weights_is_not_compiled(gpu, quick_compiler):
    with pytest.warns(UserWarning, match="goes on without compile"):
        compare_on(gpu, SharesAMask(), classes(16), ["compile", "offload_weights"], optimizer=sgd)


def test_a_hook_calls_a_compiled_block_whose_weights_are_offloaded(gpu, quick_compiler):
    class Probing(Trainer):
        def on_step_end(self):
            block, x = self.model[2], torch.ones(2, 128)
            expected = nn.functional.linear(x, block.up.weight.cpu(), block.up.bias.cpu())
            torch.testing.assert_close(block.up(x.to(gpu)).cpu(), expected, rtol=1e-3, atol=1e-3)
            assert block(x.to(gpu)).isfinite().all()

    options = {"strategies": ["compile", "offload_weights"], "exclude": ["half", "autocast"]}
    assert "compile" in in_force(Probing(tower(3, 128), optimizer=sgd, **options).fit(classes(16)))


def test_what_a_compiled_block_has_saved_comes_back_a_block_ahead(gpu, quick_compiler, monkeypatch):
    late, get = [], ActivationOffloader._get
    monkeypatch.setattr(
        OFFLOADER_GET, lambda self, entry, *layout: late.append(entry.on_device is None) or get(self, entry, *layout)
    )
    strategies = ["compile", "offload_activations"]
    monkeypatch.setattr(OFFLOADED_SHARE, 10)
    result = compare_on(gpu, tower(4, width=128), classes(256), strategies, optimizer=sgd)
    assert in_force(result) >= set(strategies)
    assert len(late) > 20 and not any(late[-10:])
