"""The update that bypasses `optimizer.step`, under all that a user may do to an optimizer or a weight."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCE, adamw, compare_on, drift, flat, moved, values

from lean_trainer import Trainer, _kernels
from lean_trainer._optim import masters
from lean_trainer._optim.fused import FusedAdam


def adam_over_flat_memory(weight, master, grad, moments, scales, *, gate, wild, group, step):
    """Like the kernel, it knows nothing of strides."""
    if gate.isnan().any():
        return
    weight, grad, mean, square = (t.as_strided((t.numel(),), (1,)) for t in (weight, grad, *moments))
    full = weight if master is None else masters.join(weight, master.reshape(-1))
    (first, second), grad = group["betas"], grad.float() * gate
    mean.lerp_(grad, 1 - first)
    square.lerp_(grad.square(), 1 - second)
    direction = mean / (1 - first**step) / ((square / (1 - second**step)).sqrt() + group["eps"])
    full.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * direction)
    if master is not None:
        masters.split(full, weight, master.view(-1))


@pytest.fixture
def launches(card, monkeypatch):
    """The buckets that have been updated by a kernel."""
    if card.type == "cpu":
        kernel = types.SimpleNamespace(adam=adam_over_flat_memory)
        monkeypatch.setitem(sys.modules, "lean_trainer._optim.adam_kernel", kernel)
        monkeypatch.setattr(_kernels, "usable", lambda device: True)
    seen, original = [], FusedAdam._launches
    monkeypatch.setattr(FusedAdam, "_launches", lambda self, *args: seen.append(1) or original(self, *args))
    return seen


def drift_with_hook(card, hook, strategies):
    """From a plain loop that calls `hook(model, optimizer, step)` after each step too."""

    class Hooked(Trainer):
        def on_step_end(self):
            hook(self.model, self.optimizer, self.state.step)

    start, batches = flat(256, 3), values(4, 256, count=6)
    model, reference = copy.deepcopy(start), copy.deepcopy(start).to(card)
    optimizer = adamw(reference.parameters())
    for step, (x, y) in enumerate((moved(batch, card) for batch in batches), 1):
        F.mse_loss(reference(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        hook(reference, optimizer, step)
    Hooked(model, optimizer=adamw, strategies=strategies, fidelity="exact").fit(batches)
    return drift(model, reference, start)


PLACES = [["step_in_backward"], ["offload_optimizer"], ["offload_optimizer", "step_in_backward"], ["offload_weights"]]


@pytest.mark.parametrize("strategies", [*PLACES, ["half", "offload_optimizer", "step_in_backward"]], ids="+".join)
def test_the_same_training(card, launches, strategies):
    compare_on(card, flat(256, 3), values(4, 256), strategies, clip_norm=0.1)
    assert launches


@pytest.mark.parametrize("card", ["pretend"], indirect=True)
@pytest.mark.parametrize("strategies", [["autocast"], []], ids=["autocast", "exact"])
def test_with_room_to_spare_large_weights_get_the_kernel_only_in_16_bit_arithmetic(card, launches, strategies):
    compare_on(card, flat(768, 3), values(4, 768), strategies, fidelity="standard" if strategies else "exact")
    assert bool(launches) == bool(strategies)


@pytest.mark.parametrize("strategies", PLACES, ids="+".join)
def test_a_hook_that_assigns_a_weight_in_another_order(card, launches, strategies):
    def transposing(model, optimizer, step):
        model[0].weight.data = model[0].weight.data.T.contiguous().T

    assert drift_with_hook(card, transposing, strategies) < TOLERANCE["exact"]
    assert launches


@pytest.mark.parametrize("strategies", PLACES, ids="+".join)
def test_a_hook_that_turns_on_a_setting_which_the_kernel_lacks(card, launches, strategies):
    def turning(model, optimizer, step):
        optimizer.param_groups[0]["maximize"] = step >= 2

    assert drift_with_hook(card, turning, strategies) < TOLERANCE["exact"]
    assert launches


@pytest.mark.parametrize("strategies", PLACES, ids="+".join)
def test_a_hook_that_loads_an_earlier_state(card, launches, strategies):
    def rewinding(model, optimizer, step):
        if step == 2:
            saved[optimizer] = copy.deepcopy(optimizer.state_dict())
        if step == 4:
            optimizer.load_state_dict(saved[optimizer])

    saved = {}
    assert drift_with_hook(card, rewinding, strategies) < TOLERANCE["exact"]


def test_a_step_hook_that_is_added_later_is_called_once_a_step(card, launches):
    calls = []
    trainer = Trainer(flat(256, 3), optimizer=adamw, strategies=["half"])
    trainer.fit(values(4, 256))
    assert launches
    trainer.optimizer.register_step_post_hook(lambda *args: calls.append(1))
    trainer.fit(values(4, 256, count=4))
    assert len(calls) == 4


def test_a_wrapper_of_step_is_not_bypassed(card, launches):
    model, calls = flat(256, 3), []
    optimizer = adamw(model.parameters())
    inner = optimizer.step
    optimizer.step = lambda: calls.append(1) or inner()
    Trainer(model, optimizer=optimizer, strategies=["half"]).fit(values(4, 256))
    assert calls
    assert not launches


def test_a_loss_that_is_computed_on_the_host(card, launches):
    def loss(model, batch):
        return F.mse_loss(model(batch[0]).cpu(), batch[1].cpu())

    compare_on(card, flat(256, 3), values(4, 256), ["step_in_backward"], loss=loss)
    assert launches


def test_fused_sgd_has_no_momentum_from_a_first_step_that_was_skipped(card, monkeypatch):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True)

    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).fill_(1))
    start, batches = flat(), values()
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    Trainer(reference, optimizer=sgd, fidelity="exact").fit(batches)
    with pytest.warns(UserWarning, match="made no update"):
        Trainer(model, optimizer=sgd, fidelity="exact").fit([(batches[0][0] * torch.nan, batches[0][1]), *batches])
    assert drift(model, reference, start) < TOLERANCE["exact"]
