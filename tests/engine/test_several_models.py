"""A GAN, distillation and meta-learning, each against its hand-written loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Residual, assert_same_bits, assert_untouched, classes, drift, peak_of, plain_loop, seed, sgd, tower
from torch import nn
from torch.func import functional_call

from lean_trainer import BudgetError, Trainer
from lean_trainer.callbacks import SaveCheckpoints


def players(width=16):
    return nn.ModuleDict({"generator": tower(4, width, outputs=8), "critic": tower(3, width, outputs=1)})


def reals(rows=64, count=6):
    return [(torch.randn(rows, 8) + 1, torch.randn(rows, 8)) for _ in range(count)]


def critic_loss(model, batch, grad):
    with torch.no_grad():
        fake = model.generator(batch[1])
    share = torch.rand(len(fake), 1) if len(batch) > 2 else 0.3
    mixed = (share * batch[0] + (1 - share) * fake).requires_grad_()
    (slope,) = grad(model.critic(mixed).sum(), mixed)
    return (model.critic(fake) - model.critic(batch[0])).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()


def optimizers(model):
    return {
        "critic": torch.optim.Adam(model.critic.parameters(), 1e-3, betas=(0.5, 0.9), eps=1e-4),
        "generator": torch.optim.SGD(model.generator.parameters(), 0.05, momentum=0.5),
    }


SCHEDULERS = {
    "critic": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    "generator": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
}


class Gan(Trainer):
    def configure_optimizer(self):
        return optimizers(self.model)

    def choose_phases(self, names):
        return names if self.state.step % 2 else ["critic"]

    def compute_loss(self, batch, phase):
        if phase == "critic":
            return critic_loss(self.model, batch, self.grad)
        return -self.model.critic(self.model.generator(batch[1])).mean()


def gan_by_hand(model, batches):
    seed(1)
    steppers = optimizers(model)
    schedulers = {name: SCHEDULERS[name](optimizer) for name, optimizer in steppers.items()}
    for step, batch in enumerate(batches):
        for name in list(steppers)[: 1 + step % 2]:
            if name == "critic":
                loss = critic_loss(model, batch, lambda *pair: torch.autograd.grad(*pair, create_graph=True))
            else:
                loss = -model.critic(model.generator(batch[1])).mean()
            model.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model[name].parameters(), 2.0)
            steppers[name].step()
            schedulers[name].step()
    model.zero_grad()
    return model


def gan(model, budget=None, **options):
    seed(1)
    return Gan(copy.deepcopy(model), budget, scheduler=SCHEDULERS, clip_norm=2.0, **options)


def test_a_gan_is_its_hand_written_loop_to_the_bit_also_when_it_is_resumed(tmp_path):
    model, batches = players(), [(*batch, "random shares") for batch in reals()]
    reference = gan_by_hand(copy.deepcopy(model), batches)
    (trainer := gan(model)).fit(batches, batches[:1])
    assert_same_bits(trainer.model, reference)
    assert_untouched(trainer.model)
    assert all(parameter.requires_grad for parameter in trainer.model.parameters())
    assert {"critic_loss", "generator_loss", "val_critic_loss", "val_generator_loss"} <= trainer.state.metrics.keys()
    gan(model, callbacks=[SaveCheckpoints(tmp_path)]).fit(batches, steps=3)
    (resumed := gan(model)).fit(batches, resume=tmp_path)
    assert_same_bits(resumed.model, reference)


def test_a_gan_trains_in_half_of_its_memory_and_is_refused_before_any_update():
    model, batches = players(), reals(256, 4)
    reference = copy.deepcopy(model)
    budget = peak_of(lambda: gan_by_hand(reference, batches), reference)[0] // 2
    trainer = gan(model, budget, fidelity="exact")
    plan = trainer.plan(batches[0])
    assert all(f"{name}: Plan" in str(plan) for name in SCHEDULERS)
    peak, result = peak_of(lambda: trainer.fit(batches, plan=plan), trainer.model)
    assert result.plan == plan
    assert peak <= budget
    assert drift(trainer.model, reference, model) < 2e-3
    trainer = gan(model, 20_000, fidelity="exact", exclude=["checkpointing", "microbatch"])
    with pytest.raises(BudgetError):
        trainer.fit(batches)
    assert_same_bits(trainer.model, model)


@pytest.mark.parametrize(
    "strategies",
    [["autocast"], ["half", "step_in_backward", "offload_optimizer"], ["state_8bit", "cuda_graph"]],
    ids=str,
)
def test_a_gan_under_the_strategies_of_a_gpu(gpu, strategies):
    model, batches = players(64), reals(count=4)
    trainer = gan(model, strategies=strategies, exclude=["compile"])
    trainer.fit(batches)
    assert drift(trainer.model, gan_by_hand(copy.deepcopy(model), batches), model) < 0.12


@pytest.mark.gpu
def test_two_adams_share_the_fused_update():
    class Adams(Gan):
        def configure_optimizer(self):
            return {name: torch.optim.AdamW(self.model[name].parameters(), 1e-3, eps=1e-3) for name in SCHEDULERS}

    model, batches = players(64), reals()
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    Adams(reference, device="cpu").fit(batches)
    (trainer := Adams(ours, strategies=["half", "step_in_backward"])).fit(batches)
    assert drift(ours, reference, model) < 0.12
    assert [{int(s["step"]) for s in o.state.values()} for o in trainer.optimizer.values()] == [{6}, {3}]


def test_optimizers_without_phases_share_one_backward_pass():
    def both(model):
        return {"first": sgd(model[0].parameters()), "rest": torch.optim.AdamW(model[1:].parameters())}

    model, batches = tower(2), classes(8)
    reference = copy.deepcopy(model)
    Trainer(model, optimizer=both(model), scheduler=SCHEDULERS["generator"], strategies=["step_in_backward"]).fit(
        batches
    )
    schedulers = [SCHEDULERS["generator"](optimizer) for optimizer in both(reference).values()]
    for inputs, target in batches:
        reference.zero_grad()
        F.cross_entropy(reference(inputs), target).backward()
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    assert_same_bits(model, reference)


def test_a_critic_kept_as_an_attribute_is_shielded_from_trials_and_saved(each_device, tmp_path):
    class Attributed(Trainer):
        def configure_optimizer(self):
            return {"critic": sgd(self.critic.parameters()), "generator": sgd(self.model.parameters())}

        def choose_phases(self, names):
            return ["critic", *names]

        def compute_loss(self, batch, phase):
            return self.critic(self.model(batch[1])).square().mean() * (1 if phase == "critic" else -1)

    def fit(**options):
        seed()
        trainer = Attributed(tower(1, outputs=8), scheduler=SCHEDULERS, callbacks=[SaveCheckpoints(tmp_path)])
        trainer.critic = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
        trainer.fit(reals(8), reals(8), **options)
        return trainer

    fit(steps=2)
    trainer = fit(steps=3, resume=tmp_path)
    assert trainer.critic[0].num_batches_tracked == 9
    assert trainer.critic[0].running_mean.device == trainer.critic[1].weight.device
    assert [scheduler.last_epoch for scheduler in trainer.scheduler.values()] == [6, 3]


def test_bad_phases():
    class Typo(Gan):
        def choose_phases(self, names):
            return ["critik"]

    model = players()
    with pytest.raises(ValueError, match="Did you mean 'critic'"):
        Typo(model).fit(reals())
    with pytest.raises(ValueError, match="share a parameter"):
        Trainer(model, optimizer={"a": sgd(model.parameters()), "b": sgd(model.critic.parameters())})


def distillation_loss(student, teacher, batch):
    with torch.no_grad():
        target = teacher(batch[0]).softmax(-1)
    return F.cross_entropy(student(batch[0]), target)


@pytest.mark.parametrize("way", ["attribute", "ModuleDict"])
def test_a_teacher_counts_toward_the_budget_and_stays_as_it_is(each_device, way):
    class Distiller(Trainer):
        def compute_loss(self, batch):
            pair = (self.model, self.teacher) if way == "attribute" else self.model.values()
            return distillation_loss(*pair, batch)

    student, batches = tower(6), classes(128)
    teacher = tower(8, 32, block=lambda width: Residual(width, nn.BatchNorm1d(4 * width))).eval().requires_grad_(False)
    ours, reference, before = copy.deepcopy(student), copy.deepcopy(student), copy.deepcopy(teacher)
    plain_loop(reference, batches, lambda model, batch: distillation_loss(model, teacher, batch))
    budget = None if torch.cuda.is_available() else 750_000
    model = ours if way == "attribute" else nn.ModuleDict({"student": ours, "teacher": teacher})
    trainer = Distiller(model, budget, optimizer=sgd, fidelity="exact")
    if way == "attribute":
        trainer.teacher = teacher
    peak, _ = peak_of(lambda: trainer.fit(batches, batches), nn.ModuleList([ours, teacher]))
    assert budget is None or peak <= budget
    assert drift(ours, reference, student) < 2e-3
    assert_same_bits(teacher, before)
    assert not teacher.training


def meta_loss(model, batch, grad):
    support, labels, query, answers = batch
    weights = dict(model.named_parameters())
    for _ in range(3):
        inner = F.cross_entropy(functional_call(model, weights, support), labels)
        slopes = grad(inner, list(weights.values()))
        weights = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
    return F.cross_entropy(functional_call(model, weights, query), answers)


@pytest.mark.parametrize("strategies", [(), ["checkpointing"], ["autocast"], ["half"]], ids=str)
def test_a_meta_learner_matches_its_hand_written_loop(each_device, strategies):
    class Maml(Trainer):
        def compute_loss(self, batch):
            return meta_loss(self.model, batch, self.grad)

    def by_hand(model, batch):
        return meta_loss(model, batch, lambda *pair: torch.autograd.grad(*pair, create_graph=True))

    model, tasks = tower(2), [(*a, *b) for a, b in zip(classes(16), classes(16), strict=True)]
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, tasks, by_hand)
    exact = not {"autocast", "half"} & set(strategies)
    trainer = Maml(ours, optimizer=sgd, strategies=strategies, fidelity="exact" if exact else "standard")
    trainer.fit(tasks, tasks[:1])
    assert drift(ours, reference, model) < (1e-4 if exact else 0.08)
    assert trainer.state.metrics["val_loss"] == pytest.approx(by_hand(reference, tasks[0]).item(), rel=2e-2)
