"""`verify` finds what is wrong, passes what is right, and changes nothing."""

import copy
from contextlib import contextmanager

import pytest
import torch
from support import (
    Language,
    Residual,
    assert_same_bits,
    assert_untouched,
    classes,
    peak_of,
    tokens,
    tower,
)
from torch import nn

from lean_trainer import Trainer
from lean_trainer.strategies import Half, Strategy


def stateful():
    return tower(block=lambda w: Residual(w, nn.Sequential(nn.BatchNorm1d(4 * w), nn.Dropout(0.2))))


@pytest.mark.parametrize(
    "strategies",
    [[], ["checkpointing", "step_in_backward"], ["autocast"], [Half(torch.float16, initial_scale=2.0**24)]],
)
@pytest.mark.usefixtures("each_device")
def test_a_right_plan_passes_and_nothing_changes(strategies, capsys):
    model, batch = stateful(), classes()[0]
    before, state = copy.deepcopy(model), torch.get_rng_state()
    trainer = Trainer(model, strategies=strategies, clip_norm=0.01)
    found = trainer.verify(batch)
    assert found
    assert (found.gradients > 1e-5) == (found.tolerance > 0.01)
    assert "matches" in capsys.readouterr().out
    assert_same_bits(model, before)
    assert_untouched(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert trainer.state.step == 0


def test_where_the_plain_step_does_not_fit_it_takes_fewer_rows_and_keeps_the_budget():
    model, batch = Language(), tokens()[0]
    recorded, found = peak_of(lambda: Trainer(model, "600kB").verify(batch), model)
    assert found
    assert "of 16 rows" in str(found)
    assert recorded <= 600_000


def test_a_batch_that_cannot_be_cut_is_compared_outside_the_budget():
    found = Trainer(tower(), "700kB").verify((torch.randn(1, 256, 8), torch.randint(4, (1, 256))))
    assert found
    assert "on the host" in str(found)


def test_a_wrong_strategy_is_found_and_its_place_is_named():
    class Doubles(Strategy):
        @contextmanager
        def apply(self, setup):
            handle = setup.model[3].up.weight.register_hook(lambda grad: 2 * grad)
            yield
            handle.remove()

    found = Trainer(tower(), strategies=[Doubles()]).verify(classes()[0])
    assert not found
    assert "3.up.weight" in str(found)


def test_per_microbatch_batchnorm_shows_in_the_buffers():
    assert Trainer(stateful(), fidelity="any", strategies=["microbatch"]).verify(classes()[0]).buffers > 0.01
