"""Optimizers that evaluate the loss themselves, and those with one step size for all weights."""

import copy

import pytest
import torch
from support import assert_same_bits, compare, default_loss, drift, flat, seed, tower, values
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import SaveCheckpoints


def weights_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def gradient_uphill(optimizer, closure):
    weights = weights_of(optimizer)
    length = torch.stack([p.grad.norm() for p in weights]).norm()
    with torch.no_grad():
        homes = [p.clone() for p in weights]
        for p in weights:
            p.add_(p.grad * (0.5 / length))
    closure()
    for p, home in zip(weights, homes, strict=True):
        p.data = home


class Required(torch.optim.SGD):
    def step(self, closure):
        gradient_uphill(self, closure)
        super().step()


class Asserting(torch.optim.SGD):
    def step(self, *, closure=None):
        assert closure is not None
        gradient_uphill(self, closure)
        super().step()


class Silent(torch.optim.SGD):
    start = 0

    def step(self, closure=None):
        self.count = getattr(self, "count", 0) + 1
        if closure is not None and self.count > self.start:
            gradient_uphill(self, closure)
        super().step()


class Late(Silent):
    start = 8


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = torch.optim.AdamW(self.param_groups, lr=lr, eps=1e-2)
        self.param_groups = self.base.param_groups

    def step(self, closure=None):
        gradient_uphill(self, closure)
        self.base.step()


class Averaging(torch.optim.SGD):
    """Takes the gradient, and calls its closure without moving."""

    def step(self, closure=None):
        first = [p.grad for p in weights_of(self)]
        closure()
        for p, grad in zip(weights_of(self), first, strict=True):
            p.grad.lerp_(grad, 0.5)
        super().step()


class Polyak(torch.optim.SGD):
    """Its rate follows the loss, but only where that is below the cap, and only with a closure."""

    def step(self, closure=None):
        if closure is not None:
            self.zero_grad()
            self.param_groups[0]["lr"] = min(0.1, 0.02 * float(closure()))
        super().step()


class Shrinking(torch.optim.SGD):
    """Moves before it asks for its only gradient."""

    def step(self, closure=None):
        with torch.no_grad():
            for p in self.param_groups[0]["params"]:
                p.mul_(0.95)
            closure()
        super().step()


def lbfgs(parameters, lr):
    return torch.optim.LBFGS(parameters, lr, max_iter=3, history_size=3)


def closure_loop(model, groups, make, *, backward_first, clip_norm=None):
    seed(1)
    optimizer = make(model.parameters())
    for group in groups:

        @torch.enable_grad()
        def closure(group=group):
            optimizer.zero_grad()
            loss = sum(default_loss(model, batch) for batch in group) / len(group)
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            return loss.detach()

        if backward_first:
            closure()
        optimizer.step(closure=closure)


TAKE_THE_GRADIENT = [Required, Asserting, Silent, Late, Wrapping, Averaging]


@pytest.mark.parametrize("kind", [*TAKE_THE_GRADIENT, Polyak, Shrinking, lbfgs], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize(("accumulate", "clip_norm"), [(1, None), (2, 0.3)])
def test_the_plain_result_with_dropout_and_running_statistics(kind, accumulate, clip_norm):
    def make(parameters):
        return kind(parameters, lr=0.1)

    start = nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.BatchNorm1d(20), nn.Dropout(0.3), nn.Linear(20, 8))
    groups = [values(16, 8, count=accumulate) for _ in range(10 if kind is Late else 3)]
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    closure_loop(reference, groups, make, backward_first=kind in TAKE_THE_GRADIENT, clip_norm=clip_norm)
    trainer = Trainer(model, optimizer=make, accumulate=accumulate, clip_norm=clip_norm, fidelity="exact")
    seed(1)
    trainer.fit([batch for group in groups for batch in group])
    assert drift(model, reference, start) < 1e-3
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("strategy", ["microbatch", "checkpointing"])
def test_the_second_pass_runs_under_the_plan_and_inside_its_estimate(each_device, strategy):
    def make(parameters):
        return Wrapping(parameters, 0.01)

    start, batches = tower(3, width=32, outputs=8), values(64, 8)
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    closure_loop(reference, [[batch] for batch in batches], make, backward_first=True)
    result = Trainer(model, optimizer=make, strategies=[strategy], fidelity="exact").fit(batches)
    assert drift(model, reference, start) < 2e-3
    assert torch.cuda.is_available() or result.peak_bytes <= 1.02 * result.plan.predicted_bytes


def test_a_closure_that_is_first_called_where_it_cannot_be_served_is_an_error():
    trainer = Trainer(flat(32, 2), optimizer=lambda parameters: Late(parameters, lr=0.1), strategies=["half"])
    with pytest.raises(ValueError, match="begun to call its closure"):
        trainer.fit(values(4, 32, count=10))


class Adapting(torch.optim.Optimizer):
    """Adam's direction, with a length from a sum over every third element of all weights."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0, "length": 1e-3})

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        for p in weights_of(self):
            state = self.state[p]
            if not state:
                state.update(start=p.flatten()[::3].clone(), square=torch.zeros_like(p))
            state["square"].mul_(0.9).addcmul_(p.grad, p.grad, value=0.1)
            group["length"] += 1e-5 * float((state["start"] - p.flatten()[::3]).norm())
        for p in weights_of(self):
            root = self.state[p]["square"].sqrt().add_(1e-4)
            p.addcdiv_(p.grad, root, value=-group["lr"] * group["length"])


class Distant(torch.optim.Optimizer):
    """Keeps its state in its group, and cannot step fewer parameters than it began with."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        if "starts" not in group:
            group["starts"] = [p.clone() for p in group["params"]]
        gone = torch.stack([(p - start).norm() for p, start in zip(group["params"], group["starts"], strict=True)])
        for p in group["params"]:
            p.sub_(p.grad, alpha=group["lr"] * (1 + float(gone.norm())))


@pytest.mark.filterwarnings("error:The optimizer took more")
@pytest.mark.parametrize("kind", [Adapting, Distant])
@pytest.mark.parametrize("bias", [True, False])
def test_what_holds_the_plain_loop_holds_one_step_size_for_all_weights(kind, bias):
    model = nn.Sequential(nn.Linear(128, 512, bias), nn.Tanh(), nn.Linear(512, 128, bias))
    assert compare(model, values(count=4), share=1.03, optimizer=kind).share > 0.9


@pytest.mark.parametrize("kind", [Adapting, Distant])
def test_such_an_optimizer_resumes_and_trains_again(each_device, kind, tmp_path):
    start, batches = flat(32, 2), values(4, 32, count=1) * 6
    reference, model = copy.deepcopy(start), copy.deepcopy(start)
    options = {"optimizer": kind, "fidelity": "exact"}
    Trainer(reference, **options).fit(batches)
    Trainer(copy.deepcopy(start), callbacks=[SaveCheckpoints(tmp_path)], **options).fit(batches, steps=2)
    trainer = Trainer(model, **options)
    trainer.fit(batches, steps=4, resume=tmp_path)
    trainer.fit(batches, steps=2)
    assert_same_bits(model, reference)
