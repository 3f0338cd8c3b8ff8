"""A frozen model beside the one that trains is planned for, wherever the user keeps it, and comes back as it was."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same_bits,
    assert_untouched,
    drift,
    flat,
    plain_loop,
    seed,
    sgd,
    tower,
    values,
    with_loss,
)

from lean_trainer import Engine, Trainer
from lean_trainer.callbacks import SaveCheckpoints

TEACHER = None


def imitation(student, teacher, batch):
    with torch.no_grad():
        target = teacher(batch[0])
    return F.mse_loss(student(batch[0]), target)


def trainer_for(way, student, teacher, monkeypatch, *budget, **options):
    class Holding(Trainer):
        def compute_loss(self, batch):
            return imitation(self.model, self.teachers["first"], batch)

    monkeypatch.setitem(globals(), "TEACHER", teacher if way == "global" else None)
    kinds = {
        "attribute": Holding,
        "closure": with_loss(lambda model, batch: imitation(model, teacher, batch)),
        "global": with_loss(lambda model, batch: imitation(model, TEACHER, batch)),
    }
    trainer = kinds[way](student, *budget, optimizer=sgd, **options)
    trainer.teachers = {"first": teacher} if way == "attribute" else {}
    return trainer


@pytest.mark.parametrize(("way", "frozen"), [("attribute", True), ("closure", True), ("global", False)])
def test_it_gets_16_bits_and_offloading(gpu, way, frozen, monkeypatch):
    student, teacher, batches = flat(256, 1), flat(256, 3).eval().requires_grad_(not frozen), values(8, 256)
    ours, reference, before = copy.deepcopy(student), copy.deepcopy(student), copy.deepcopy(teacher)
    plain_loop(reference, batches, lambda model, batch: imitation(model, before, batch))
    result = trainer_for(way, ours, teacher, monkeypatch, strategies=["half", "offload_weights"]).fit(batches)
    streamed = next(strategy for strategy in result.plan.strategies if strategy.name == "offload_weights")
    assert streamed.describe().startswith("offloads 524 kB")  # Four matrices in 16 bits.
    assert drift(ours, reference, student) < 0.08
    assert_same_bits(teacher, before)
    assert_untouched(teacher)
    assert {(p.device.type, p.requires_grad) for p in teacher.parameters()} == {("cpu", not frozen)}


@pytest.mark.gpu
def test_a_teacher_larger_than_the_budget(monkeypatch):
    student, teacher, batches = flat(4096, 1), flat(4096, 40).requires_grad_(False), values(8, 4096, count=2)
    ours, reference = copy.deepcopy(student), copy.deepcopy(student)
    plain_loop(reference, batches, lambda model, batch: imitation(model, teacher, batch))
    result = trainer_for("closure", ours, teacher, monkeypatch, "2.4GB", fidelity="exact").fit(batches)
    assert result.peak_bytes <= 2.4e9 < sum(p.nbytes for p in teacher.parameters())
    assert drift(ours, reference, student) < 2e-3


def test_its_head_is_chunked(monkeypatch):
    student, teacher = tower(1, outputs=512), tower(1, outputs=512).requires_grad_(False)
    batches = [(torch.randn(4, 256, 8),)]
    result = trainer_for("global", student, teacher, monkeypatch, "1500kB", fidelity="exact").fit(batches)
    assert result.peak_bytes < 4 * 256 * 512 * 4


@pytest.mark.parametrize("through_aliases", [False, True])
def test_an_average_that_a_hook_keeps_in_it_is_exact_and_resumes(through_aliases, tmp_path):
    def run(steps, **fit):
        class Averaging(Trainer):
            def compute_loss(self, batch):
                return imitation(self.model, self.teacher, batch) + F.mse_loss(self.model(batch[0]), batch[1])

            def on_step_end(self):
                with torch.no_grad():
                    for slow in self.slow or self.teacher.parameters():
                        slow.mul_(1.0001)

        trainer = Averaging(copy.deepcopy(start), strategies=["half"], callbacks=[SaveCheckpoints(tmp_path, every=2)])
        trainer.teacher = copy.deepcopy(start).requires_grad_(False)
        trainer.slow = [p.data for p in trainer.teacher.parameters()] if through_aliases else None
        seed(1)
        trainer.fit(batches, steps=steps, **fit)
        return trainer.teacher

    start, batches = flat(depth=1), values(count=4)
    run(3)
    teacher = run(4, resume=tmp_path / "step-00000002")
    torch.testing.assert_close(teacher[0].weight, start[0].weight * 1.0001**4, rtol=1e-6, atol=0)


def test_one_that_begins_to_train_gets_its_gradients():
    def loss(batch):
        with torch.set_grad_enabled(critic.training):
            score = critic(batch[0])
        return F.mse_loss(model(batch[0]), score)

    model, critic, batches = flat(depth=1), flat(depth=1).eval(), values()
    with Engine(model, sgd(model.parameters()), strategies=["half"]) as engine:
        engine.step(loss, batches[0])
        critic.train()
        engine.step(loss, batches[1])
        assert critic[0].weight.dtype is torch.float32
        assert critic[0].weight.grad.abs().sum() > 0


def test_one_with_an_optimizer_of_its_own_stays_as_it_is():
    model, critic, batch = flat(depth=1), flat(depth=1).eval(), values()[0]
    reference = copy.deepcopy(critic)
    steppers = {each: torch.optim.AdamW(each.parameters()) for each in (critic, reference)}
    with Engine(model, sgd(model.parameters()), strategies=["half"]) as engine:
        for _ in range(2):
            engine.step(lambda batch: imitation(model, critic, batch), batch)
            for each, stepper in steppers.items():
                F.mse_loss(each(batch[0]), batch[1]).backward()
                stepper.step()
    assert_same_bits(critic, reference)


def test_one_that_is_replaced_is_let_go():
    model, batch, teachers = flat(depth=1), values()[0], []
    with Engine(model, sgd(model.parameters()), "600kB", fidelity="exact") as engine:
        for _ in range(8):
            teachers[:] = [flat(depth=1).requires_grad_(False)]
            assert not engine.step(lambda batch: imitation(model, teachers[0], batch), batch).skipped


def test_one_that_two_engines_share_stays_as_it_is():
    first, second, teacher = flat(depth=1), flat(depth=1), flat(depth=1).requires_grad_(False)
    reference, batches = copy.deepcopy(second), values()
    plain_loop(reference, batches, lambda model, batch: imitation(model, teacher, batch))
    with Engine(first, sgd, strategies=["half"]) as one, Engine(second, sgd, fidelity="exact") as other:
        for batch in batches:
            one.step(lambda batch: imitation(first, teacher, batch), batch)
            other.step(lambda batch: imitation(second, teacher, batch), batch)
    assert_same_bits(second, reference)
