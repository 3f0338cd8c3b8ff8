"""8-bit state and compensated updates."""

import copy

import pytest
import torch
from internals import packing
from support import (
    TOLERANCE,
    adamw,
    assert_same_bits,
    compare,
    compare_on,
    drift,
    flat,
    plain_loop,
    sgd,
    values,
)
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Half


class Weighted(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, slope):
        return (self.weight.float() * slope).sum()


@pytest.mark.parametrize("width", [8, 4096])
def test_rows_with_very_different_gradients_move_alike_in_8_bits(each_device, width):
    model, slope = Weighted(8192 // width, width), torch.tensor([[1.0], [1e-4]]).repeat(4096 // width, 1)
    trainer = Trainer(model, optimizer="adam", lr=1e-3, strategies=["state_8bit"], exclude=["autocast", "half"])
    trainer.fit([{"slope": slope}] * 100)
    assert trainer.optimizer.state[model.weight]["exp_avg_sq"].dtype is torch.uint8
    torch.testing.assert_close(model.weight.cpu(), torch.full(model.weight.shape, 0.9), rtol=0, atol=0.004)


@pytest.mark.parametrize("rate", [1e-3, 2e-6])
def test_compensated_updates_lose_no_small_step(each_device, rate):
    model = Weighted(64, 64)
    Trainer(model, optimizer="adam", lr=rate, strategies=[Half(compensated=True)]).fit([{"slope": torch.ones(1)}] * 100)
    assert (1 - model.weight).mean().item() == pytest.approx(100 * rate, rel=0.1 if rate < 1e-5 else 1e-3)


@pytest.mark.parametrize("signed", [False, True])
def test_packing_keeps_relative_precision_over_a_wide_range(signed):
    exact = torch.randn(1000) * torch.logspace(0, -12, 1000)
    exact = exact if signed else exact.square()
    exact[::7] = 0
    codes, scales = torch.empty(1000, dtype=torch.uint8), torch.empty(packing.scales_shape(1000))
    packing.pack(exact, codes, scales, signed=signed, updates=3)
    torch.testing.assert_close(packing.unpack(codes, scales, signed=signed), exact, rtol=0.2, atol=0)


def test_a_slow_average_still_moves_beside_a_constant_one():
    codes, scales = torch.empty(256, dtype=torch.uint8), torch.empty(1, 2)
    average = torch.cat([torch.ones(1), torch.full((254,), 0.5), torch.full((1,), 1e-6)])
    for updates in range(500):
        average[1:-1] *= 0.999
        packing.pack(average, codes, scales, signed=False, updates=updates)
        average = packing.unpack(codes, scales, signed=False)
    assert average[1:-1].mean().item() == pytest.approx(0.5 * 0.999**500, rel=0.03)


@pytest.mark.parametrize("optimizer", [adamw, sgd, lambda parameters: torch.optim.RMSprop(parameters, 1e-3, eps=1e-3)])
@pytest.mark.parametrize(
    "others", [[], ["offload_optimizer", "step_in_backward", Half(compensated=True)]], ids=["alone", "all"]
)
def test_any_optimizers_averages_are_packed(gpu, optimizer, others):
    result = compare_on(gpu, flat(300, 3), values(8, 300, count=4), ["state_8bit", *others], optimizer=optimizer)
    assert result.plan.fidelity == "compressed"


def test_auto_goes_down_to_compressed_with_a_warning_and_keeps_the_users_optimizer():
    with pytest.warns(UserWarning, match="state_8bit.*would avoid this"):
        found = compare(flat(128, 12), values(), share=0.5, optimizer=adamw, fidelity="auto")
    assert found.result.plan.fidelity == "compressed"


def test_planning_at_compressed_loses_no_bit_of_weights_or_state(each_device):
    model, batches = flat(), values()
    optimizer = adamw(model.parameters())
    Trainer(model, optimizer=optimizer, fidelity="exact").fit(batches)
    before, state = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict()["state"])
    Trainer(model, optimizer=optimizer, strategies=["state_8bit", Half(compensated=True)]).plan(batches[0])
    assert_same_bits(model, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0, check_device=False)


def test_state_is_packed_unpacked_and_reloaded_between_fits(each_device):
    start, batches = flat(), values(count=8)
    reference, model = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, batches, optimizer=adamw)
    optimizer = adamw(model.parameters())
    for at, packed in enumerate((False, True, True, False)):
        options = {"strategies": ["state_8bit"], "exclude": ["half", "autocast"]} if packed else {"fidelity": "exact"}
        Trainer(model, optimizer=optimizer, **options).fit(batches[2 * at : 2 * at + 2])
        assert (optimizer.state[model[0].weight]["exp_avg"].dtype is torch.uint8) == packed
        optimizer.load_state_dict(optimizer.state_dict())
    assert drift(model, reference, start) < TOLERANCE["compressed"]


@pytest.mark.parametrize("handoff", ["state_dict", "same optimizer"])
def test_a_plain_loop_goes_on_from_packed_state(handoff):
    def go_on(model, optimizer):
        if handoff == "state_dict":
            saved, optimizer = optimizer.state_dict(), adamw(model.parameters())
            optimizer.load_state_dict(saved)
        plain_loop(model, batches, optimizer=lambda parameters: optimizer)
        return model

    start, batches = flat(), values()
    trainers = [Trainer(copy.deepcopy(start), optimizer=adamw, strategies=names) for names in (["state_8bit"], [])]
    for trainer in trainers:
        trainer.fit(batches)
    assert drift(*(go_on(trainer.model, trainer.optimizer) for trainer in trainers), start) < 0.05


@pytest.mark.parametrize("strategy", ["state_8bit", "half"])
def test_a_hook_saves_and_loads_the_optimizer(gpu, strategy):
    class Reloads(Callback):
        def on_step_end(self, trainer):
            trainer.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))

    compare_on(gpu, flat(), values(count=4), [strategy], callbacks=[Reloads()])


@pytest.mark.parametrize("default", ["dtype", pytest.param("device", marks=pytest.mark.gpu)])
def test_torchs_defaults_do_not_reach_packed_state(default):
    def train(model):
        optimizer = adamw(model.parameters())
        for strategies in (["step_in_backward"], ["state_8bit"]):  # The second fit packs the first one's state.
            exclude = ["half", "autocast", "compile", "cuda_graph"]
            Trainer(model, optimizer=optimizer, strategies=strategies, exclude=exclude).fit(batches)
        return {value.dtype for state in optimizer.state.values() for value in state.values()}

    start, batches = flat(depth=2), values()
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    train(reference)
    try:
        torch.set_default_dtype(torch.bfloat16) if default == "dtype" else torch.set_default_device("cuda")
        assert train(model) == {torch.float32, torch.uint8}
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
    assert drift(model, reference, start) < 1e-4
