"""Each kind of scheduler steps when it would in a plain loop, and parameter groups keep their settings."""

import copy

import pytest
import torch
import transformers
from support import classes, drift, plain_loop, tower
from torch.optim import lr_scheduler

from lean_trainer import Trainer
from lean_trainer.strategies import Half


class Timm:
    """The interface of timm's schedulers, whose package needs torchvision."""

    def __init__(self, optimizer, t_in_epochs):
        self.optimizer, self.t_in_epochs = optimizer, t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.5**epoch

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.5**num_updates


def rates(scheduler, validates=True):
    seen = []

    class Records(Trainer):
        def compute_loss(self, batch):
            return self.model(batch[0]).sum() * 0 + 1

        def on_before_optimizer_step(self):
            seen.append(self.optimizer.param_groups[0]["lr"])

    Records(tower(1), lr=1.0, scheduler=scheduler).fit(classes(4, 2), classes(4) if validates else None, epochs=3)
    return seen


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


EACH_STEP, EACH_EPOCH, STUCK = [0.5**n for n in range(6)], [1, 1, 0.5, 0.5, 0.25, 0.25], [1, 1, 1, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({"name": "linear", "warmup": 2}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"name": "cosine", "interval": "epoch"}, [1, 1, 0.75, 0.75, 0.25, 0.25]),
        ({"name": "constant", "warmup": 1, "interval": "epoch"}, [0.5, 0.5, 1, 1, 1, 1]),
        ({"name": "plateau", "patience": 0, "factor": 0.5}, STUCK),
        (halving, EACH_STEP),
        ({"scheduler": halving, "interval": "epoch"}, EACH_EPOCH),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, factor=0.5), STUCK),
        (lambda o: transformers.get_scheduler("linear", o, 2, 6), [0, 0.5, 1, 0.75, 0.5, 0.25]),
        (lambda o: Timm(o, t_in_epochs=False), EACH_STEP),
        (lambda o: Timm(o, t_in_epochs=True), EACH_EPOCH),
    ],
)
def test_the_rates(scheduler, expected):
    assert rates(scheduler) == pytest.approx(expected)


def test_timms_own_schedulers():
    timm = pytest.importorskip("timm.scheduler")
    assert rates(lambda o: timm.StepLRScheduler(o, 1, 0.5, t_in_epochs=False)) == EACH_STEP
    assert rates(lambda o: timm.StepLRScheduler(o, 1, 0.5)) == EACH_EPOCH
    assert rates(lambda o: timm.PlateauLRScheduler(o, 0.5, patience_t=0, mode="min")) == STUCK


@pytest.mark.parametrize(
    ("scheduler", "validates", "message"),
    [
        ("plateau", False, "nothing is validated"),
        ({"name": "plateau", "monitor": "val_los", "mode": "min"}, True, "Did you mean 'val_loss'"),
        ({"name": "plateau", "patiense": 1}, True, "Did you mean 'patience'"),
        ({"name": "cosine", "interval": "epochs"}, True, "Did you mean 'epoch'"),
    ],
)
def test_bad_schedules(scheduler, validates, message):
    with pytest.raises(ValueError, match=message):
        rates(scheduler, validates)


@pytest.mark.parametrize(
    "strategies",
    [
        ["microbatch", "checkpointing"],
        ["step_in_backward", "offload_optimizer"],
        ["half", "offload_weights"],
        [Half(compensated=True), "state_8bit"],
        ["factored_optimizer"],
    ],
    ids=str,
)
def test_parameter_groups_survive(gpu, strategies):
    def grouped(model):
        groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[1].parameters(), "weight_decay": 9}]
        return torch.optim.AdamW([*groups, {"params": model[2].parameters(), "lr": 3e-3}], lr=1e-3, eps=1e-4)

    model, batches = tower(1, width=128), classes(16)
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, batches, optimizer=lambda _: grouped(reference), scheduler=halving)
    replaced = "factored_optimizer" in strategies
    options = {"strategies": strategies, "fidelity": "any" if replaced else "auto", "exclude": ["compile"]}
    trainer = Trainer(ours, optimizer=grouped(ours), scheduler=halving, **options)
    trainer.fit(batches)
    assert [group["lr"] for group in trainer.optimizer.param_groups] == [0, 1e-3 / 8, 3e-3 / 8]
    torch.testing.assert_close(ours[0].weight.cpu(), model[0].weight, rtol=2**-15, atol=0)
    assert replaced or drift(ours, reference, model) < 0.12
