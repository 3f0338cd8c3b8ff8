"""No batch is lost and no weight is stepped twice, whatever runs out and when."""

import copy
import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    TOLERANCE,
    Fault,
    Language,
    Residual,
    adamw,
    assert_same_bits,
    classes,
    compare,
    default_loss,
    drift,
    plain_loop,
    seed,
    sgd,
    tokens,
    tower,
    with_loss,
)
from torch import nn

from lean_trainer import BudgetError, Trainer
from lean_trainer.callbacks import Callback


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


@pytest.mark.parametrize(
    ("strategies", "where", "call"),
    [
        ([], "forward", 1),
        ([], "backward", 1),
        (["microbatch"], "forward", 2),
        (["microbatch"], "backward", 3),
        (["checkpointing"], "forward", 2),
    ],
)
def test_running_out_of_memory_before_the_update_costs_nothing(strategies, where, call):
    fault = Fault(step=1, call=call)

    class Fails(nn.Module):
        def forward(self, x):
            if where == "forward":
                fault.strike()
            else:
                x.register_hook(lambda _: fault.strike())
            return x

    stateful = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.2)) if strategies != ["microbatch"] else nn.Identity()
    start, batches = tower(), classes(count=4)
    start[1].middle, start[2].middle = stateful, Fails()
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    losses = plain_loop(reference, batches, scheduler=schedule)
    trainer = Trainer(model, optimizer=sgd, scheduler=schedule, strategies=strategies, callbacks=[fault])
    first = trainer.plan(batches[0])
    seed(1)
    result = trainer.fit(batches)
    assert fault.struck
    assert result.losses == pytest.approx(losses)
    assert drift(model, reference, start) < 1e-4
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert result.plan.predicted_bytes < first.predicted_bytes or strategies == ["checkpointing"]  # The leanest.


def test_a_failed_step_leaks_nothing():
    def live_bytes():
        return sum(t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor and t.device.type == "cpu")

    def loss(model, batch):
        value = default_loss(model, batch)
        fault.strike()
        return value

    fault, seen = Fault(step=2, call=1), []

    class Counts(with_loss(loss)):
        def on_step_end(self):
            gc.collect()
            seen.append(live_bytes())

    Counts(tower(), callbacks=[fault]).fit(classes(count=4))
    assert fault.struck
    assert seen[1] == seen[3]


@pytest.mark.parametrize(
    ("strategies", "call", "recovers"), [([], 1, True), (["half"], 1, True), (["step_in_backward"], 3, False)]
)
@pytest.mark.usefixtures("each_device")
def test_running_out_of_memory_in_the_update_steps_no_weight_twice(strategies, call, recovers):
    fault = Fault(step=1, call=call)

    class Fails(torch.optim.SGD):
        def step(self):
            fault.strike()
            super().step()

    model = nn.ParameterList(torch.zeros(1 << 19) for _ in range(8))
    trainer = with_loss(lambda m, _: sum(p.float().sum() for p in m))(
        model, optimizer=lambda p: Fails(p, lr=1), strategies=strategies, callbacks=[fault]
    )
    if recovers:
        trainer.fit([(torch.ones(1),)] * 3)
    else:
        with pytest.raises(RuntimeError, match="Resume"):
            trainer.fit([(torch.ones(1),)] * 3)
    assert fault.struck
    assert set(torch.cat(list(model)).unique().tolist()) == ({-3} if recovers else {-1, -2})


def test_memory_that_something_else_has_taken_leads_to_a_plan_that_does_without_it():
    class Shrinks(Trainer):
        def compute_loss(self, batch):
            if self.state.step >= 1 and len(batch[0]) > 100:
                raise torch.OutOfMemoryError
            return super().compute_loss(batch)

    assert "microbatch" in compare(tower(), classes(), trainer_class=Shrinks).names


@pytest.mark.parametrize("strategies", [[], ["step_in_backward"]])
def test_one_long_batch_among_short_ones(strategies):
    batches = [*classes(32, count=50), *classes(960, count=1), *classes(32, count=3)]
    run = compare(tower(), batches, share=5.5, strategies=strategies, optimizer=adamw)
    assert run.names == set(strategies)


def test_short_batches_after_a_long_first_one_get_a_faster_plan():
    assert compare(tower(), [*classes(512, count=1), *classes(32, count=6)], share=0.3).names == set()


def test_a_later_batch_that_fits_no_plan_leaves_the_last_update_whole():
    model, batches = tower(block=lambda w: Residual(w, nn.BatchNorm1d(4 * w))), classes(32)
    reference = copy.deepcopy(model)
    plain_loop(reference, batches)
    with pytest.raises(BudgetError):
        Trainer(model, "600kB", optimizer=sgd).fit([*batches, *classes(4096)])
    assert_same_bits(model, reference)


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("strategies", [[], ["step_in_backward"]])
def test_a_batch_that_is_changed_in_place_is_changed_once(strategies, always):
    fault = Fault(step=1, call=1)

    def mixup(model, batch):
        x, y, active = batch
        if active:
            x.mul_(0.7).add_(x.flip(0), alpha=0.3)
        value = F.cross_entropy(model(x), y)
        fault.strike()
        return value

    start, batches = tower(), [(*batch, always or step > 0) for step, batch in enumerate(classes())]
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, copy.deepcopy(batches), mixup, clip_norm=0.1)
    with_loss(mixup)(model, optimizer=sgd, clip_norm=0.1, strategies=strategies, callbacks=[fault]).fit(batches)
    assert fault.struck
    assert drift(model, reference, start) < 1e-5


def test_weights_that_a_forward_pass_changes_are_changed_once():
    model = Language()
    model.embedding.max_norm = 1.0
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    before = copy.deepcopy(model)
    Trainer(model, "1MB").plan(tokens()[0])
    assert_same_bits(model, before)
    compare(model, tokens(), share=0.5)


def test_lazy_layers():
    def build():
        seed(0)
        return nn.Sequential(nn.LazyLinear(16), nn.Dropout(0.1), nn.LazyBatchNorm1d(), Residual(16))

    batches, reference, model = classes(), build(), build()
    plain_loop(reference, batches)
    seed(1)
    Trainer(model, "1MB", optimizer=sgd).fit(batches)
    assert_same_bits(model, reference)


@pytest.mark.parametrize("strategies", [[], ["microbatch"], ["step_in_backward"], ["half"]])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adamw"])
@pytest.mark.usefixtures("each_device")
def test_a_sparse_embedding_with_clipping(strategies, optimizer):
    start = nn.Sequential(nn.Embedding(50, 8, sparse=True), tower(1))
    batches = [(torch.randint(50, (64,)), y) for _, y in classes(64)]
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    reference[0].sparse = False
    spec = {"name": optimizer, "lr": 0.01} | ({} if optimizer == "sgd" else {"eps": 1e-3})
    plain_loop(reference, batches, optimizer=lambda _: Trainer(reference, optimizer=spec).optimizer, clip_norm=0.1)
    result = Trainer(model, optimizer=spec, clip_norm=0.1, strategies=strategies).fit(batches)
    assert drift(model, reference, start) < TOLERANCE[result.plan.fidelity]


@pytest.mark.parametrize("strategies", [[], ["half"], ["step_in_backward"]])
def test_a_layer_unfrozen_in_the_second_epoch(strategies):
    class Unfreezes(Callback):
        def on_epoch_start(self, trainer):
            trainer.model.requires_grad_(trainer.state.epoch > 0)
            trainer.model[-1].requires_grad_()

    start, batches = tower(), classes()
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = adamw(reference.parameters())
    for epoch in range(2):
        reference[:-1].requires_grad_(epoch > 0)
        plain_loop(reference, batches, optimizer=lambda _: optimizer)
    result = Trainer(model, "700kB", optimizer=adamw, strategies=strategies, callbacks=[Unfreezes()]).fit(
        batches, epochs=2
    )
    assert drift(model, reference, start) < TOLERANCE[result.plan.fidelity]
    assert result.peak_bytes <= 700_000


@pytest.mark.parametrize("share", [None, 0.6])
def test_a_teacher_whose_storage_is_rebound_in_the_forward_pass(share):
    def loss(model, batch):
        for student, teacher in zip(model[0].parameters(), model[1].parameters(), strict=True):
            teacher.data = 0.9 * teacher.data + 0.1 * student.data
        return F.mse_loss(model[0](batch[0]), model[1](batch[0]))

    compare(
        nn.ModuleList([tower(), tower().requires_grad_(False)]), classes(512), loss=loss, share=share, tolerance=1e-6
    )


def test_trials_leave_a_subclasss_generator_and_a_batchs_arrays_alone():
    class Augments(Trainer):
        def compute_loss(self, batch):
            batch[0][:] += self.generator.random()
            return self.model(torch.from_numpy(batch[0])).mean()

    model, x = nn.Linear(8, 1), np.zeros((4, 8), dtype=np.float32)
    expected = model(torch.full((8,), np.random.default_rng(0).random())).item()
    trainer = Augments(model)
    trainer.generator = np.random.default_rng(0)
    assert trainer.fit([(x,)]).losses == [pytest.approx(expected)]


def test_a_large_buffer_that_is_first_written_late_stops_a_recomputing_run_once():
    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(20_000))
            self.active = False

        def forward(self, x):
            if self.active:
                self.bank.add_(1)
            return x

    class Activates(Trainer):
        def on_step_end(self):
            self.model[1].middle.active = True

    model = tower()
    model[1].middle = Bank()
    trainer = Activates(model, strategies=["checkpointing"])
    with pytest.raises(RuntimeError, match="next plan will keep a copy"):
        trainer.fit(classes())
    model[1].middle.bank.zero_()
    trainer.fit(classes())
    assert model[1].middle.bank[0] == 3


def test_gradients_that_stay_non_finite_stop_a_run_that_updates_inside_backward():
    trainer = Trainer(
        tower(1), loss=lambda z, y: F.cross_entropy(z, y) + (0 * z).abs().sqrt().sum(), strategies=["step_in_backward"]
    )
    with pytest.warns(UserWarning), pytest.raises(FloatingPointError):
        trainer.fit(classes(count=6))
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
