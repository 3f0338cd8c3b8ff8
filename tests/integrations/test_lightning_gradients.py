"""Code that looks at `.grad` where Lightning has an earlier batch's, or that calls `backward` itself."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

L = pytest.importorskip("lightning")

from lightning_jobs import Module, loader, same_training, trainer_with  # noqa: E402
from support import assert_same_bits, drift, tower  # noqa: E402

from lean_trainer.integrations.lightning import BudgetStrategy  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
IN_FP32 = {"fidelity": "standard", "exclude": ["half", "autocast"]}
HOOKS = ["on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_train_epoch_end"]


def norm_of(module):
    return sum(p.grad.norm() for p in module.parameters() if p.grad is not None)


def clear_in_every_way(module):
    module.net.float()
    module.net[0].zero_grad(set_to_none=False)
    for parameter in module.net[1].parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_() if parameter.ndim > 1 else parameter.grad.fill_(0)
    for parameter in module.net[2:].parameters():
        if parameter.grad is not None:
            parameter.grad = None
    assert norm_of(module.net[2:]) == 0
    module.optimizers().zero_grad(set_to_none=False)


@pytest.mark.parametrize("options", [{"fidelity": "exact"}, IN_FP32])
def test_a_training_step_that_uses_an_accumulated_gradient_is_refused_before_any_update(options):
    class Penalised(Module):
        def training_step(self, batch, index):
            return super().training_step(batch, index)["loss"] * (1 + norm_of(self))

    module = Penalised()
    before = copy.deepcopy(module)
    with pytest.raises(NotImplementedError, match=r"training_step.*on_before_optimizer_step"):
        trainer_with(BudgetStrategy(**options), accumulate_grad_batches=2).fit(module, loader())
    assert_same_bits(module.cpu(), before)


@pytest.mark.parametrize("strategies", [[], ["offload_weights"], ["checkpointing"]])
def test_a_use_that_begins_after_planning_is_refused_before_its_update(gpu, strategies):
    class Late(Module):
        def training_step(self, batch, index):
            return super().training_step(batch, index)["loss"] * (1 + (norm_of(self) if index == 3 else 0))

    lean, data = Late(), loader(shuffle=False)
    before, plain = copy.deepcopy(lean), copy.deepcopy(lean)
    trainer_with("auto", max_steps=3).fit(plain, data)
    with pytest.raises(NotImplementedError, match=r"training_step.*on_before_optimizer_step"):
        trainer_with(BudgetStrategy(strategies=strategies, **IN_FP32)).fit(lean, data)
    assert drift(lean.cpu(), plain, before) < 1e-3
    assert "grad" not in vars(torch.nn.Parameter)


def test_a_block_is_traced_until_it_begins_such_a_use(gpu):
    class Peeking(torch.nn.Linear):
        peeks = False

        def forward(self, x):
            return x + super().forward(x).tanh() * (1 + (norm_of(self) if self.peeks else 0))

    class Late(Module):
        def training_step(self, batch, index):
            Peeking.peeks = index == 3
            return super().training_step(batch, index)

        def on_train_batch_end(self, *args):
            assert "cuda_graph" in [each.name for each in self.trainer.strategy.plan.strategies]

    module, trainer = Late(), trainer_with(BudgetStrategy(strategies=["cuda_graph"], **IN_FP32))
    module.net = tower(2, block=lambda width: Peeking(width, width))
    with pytest.raises(NotImplementedError, match=r"training_step.*on_before_optimizer_step"):
        trainer.fit(module, loader())
    assert trainer.global_step == 3


def test_a_trained_tensor_that_is_no_parameter_is_watched_too():
    class Scaled(Module):
        def configure_optimizers(self):
            self.scale = torch.ones((), requires_grad=True)
            return torch.optim.SGD([*self.parameters(), self.scale], 0.1)

        def training_step(self, batch, index):
            found = index == 3 and self.scale.grad is not None
            return super().training_step(batch, index)["loss"] * (self.scale + (self.scale.grad if found else 0))

    trainer = trainer_with(BudgetStrategy())
    with pytest.raises(NotImplementedError, match=r"training_step.*on_before_optimizer_step"):
        trainer.fit(Scaled(), loader())
    assert trainer.global_step == 3


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("in_callback", [False, True])
def test_so_is_a_hook(hook, in_callback):
    if in_callback:
        reader = type("Reader", (L.Callback,), {hook: lambda self, trainer, module, *args: norm_of(module)})
        module, callbacks = Module(), [reader()]
    else:
        module, callbacks = type("Reader", (Module,), {hook: lambda self, *args: float(norm_of(self))})(), []
    trainer = trainer_with(BudgetStrategy(), callbacks=callbacks)
    with pytest.raises(NotImplementedError, match=rf"{hook}.*on_before_optimizer_step"):
        trainer.fit(module, loader())
    assert "profile" not in vars(trainer.profiler)


def test_so_is_a_use_after_the_update_in_optimizer_step():
    class Reader(Module):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            norm_of(self)

    with pytest.raises(NotImplementedError, match=r"^optimizer_step uses"):
        trainer_with(BudgetStrategy()).fit(Reader(), loader())


@pytest.mark.parametrize(
    ("strategies", "accumulate"), [([], 1), ([], 2), (["offload_weights"], 1), (["step_in_backward"], 1)]
)
def test_the_same_weights_have_a_gradient_as_in_lightning(gpu, strategies, accumulate):
    class Counting(Module):
        def training_step(self, batch, index):
            self.count()
            return super().training_step(batch, index)["loss"] + (self.rare.square().sum() if index == 2 else 0)

        def count(self, *args):
            self.seen.append(sum(parameter.grad is None for parameter in self.parameters()))

        on_train_batch_end = on_validation_end = on_train_end = count

    module = Counting()
    module.unused, module.rare = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(2))
    same_training(module, options={"strategies": strategies}, accumulate_grad_batches=accumulate)


def clearing_in(hook):
    return type("Clearing", (Module,), {hook: lambda self, *args: self.net[0].zero_grad()})()


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_clears_gradients_drops_what_it_would_in_lightning(hook):
    same_training(clearing_in(hook), accumulate_grad_batches=3)


def test_one_that_zeroes_them_leaves_zeros_for_momentum_to_act_on():
    class Zeroing(Module):
        def training_step(self, batch, index):
            return super().training_step(batch, index)["loss"] + (self.rare.square().sum() if index % 2 == 0 else 0)

        def on_train_batch_end(self, outputs, batch, index):
            if index == 2:
                self.zero_grad(set_to_none=False)
                self.seen.append(float(self.rare.grad.norm()))

    module = Zeroing()
    module.rare = torch.nn.Parameter(torch.ones(2))
    same_training(module, accumulate_grad_batches=2)


def test_a_weight_that_pruning_renames_keeps_what_has_accumulated():
    pruning = L.pytorch.callbacks.ModelPruning("l1_unstructured", amount=0.1)
    same_training(Module(), accumulate_grad_batches=2, callbacks=[pruning])


def test_a_validation_step_may_drop_what_has_accumulated():
    same_training(clearing_in("validation_step"), accumulate_grad_batches=3, val_check_interval=2)


def test_a_weight_that_is_frozen_for_a_batch_keeps_what_has_accumulated():
    class Freezing(Module):
        frozen_at = 1

        def on_train_batch_start(self, batch, index):
            self.net[0].requires_grad_(index != self.frozen_at)

    same_training(module := Freezing(), accumulate_grad_batches=3)
    module.frozen_at = 2
    with pytest.raises(NotImplementedError, match=r"net\.0\.weight .* Freeze it between two updates"):
        trainer_with(BudgetStrategy(), accumulate_grad_batches=3).fit(module, loader())


def test_on_before_backward_cannot_drop_what_has_accumulated():
    same_training(clearing_in("on_before_backward"))
    with pytest.raises(NotImplementedError, match="on_before_backward clears"):
        trainer_with(BudgetStrategy(), accumulate_grad_batches=2).fit(clearing_in("on_before_backward"), loader())


def test_they_may_be_put_aside_and_back_and_the_model_traced():
    class Careful(Module):
        def on_train_batch_end(self, *args):
            aside = {parameter: parameter.grad for parameter in self.parameters()}
            for parameter in aside:
                del parameter.grad
            self.seen.append(norm_of(self))
            for parameter, grad in aside.items():
                parameter.grad = grad
            make_fx(self.net, tracing_mode="fake", _allow_non_fake_inputs=True)(torch.ones(2, 8))

    same_training(Careful(), accumulate_grad_batches=2, max_epochs=1)


@pytest.mark.parametrize("strategy", ["offload_weights", "checkpointing", "tiling"])
def test_clearing_them_or_converting_a_module_is_no_use_of_them(gpu, strategy, tmp_path):
    class Tidy(Module):
        def training_step(self, batch, index):
            clear_in_every_way(self)
            return super().training_step(batch, index)

        def on_train_batch_end(self, *args):
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")
            clear_in_every_way(self)

    same_training(Tidy(), options={"strategies": [strategy]})


def test_weights_that_the_optimizer_does_not_train_have_no_earlier_gradient():
    class Perturbing(Module):
        def training_step(self, batch, index):
            shift = torch.nn.ParameterList([torch.zeros_like(batch[0])])
            return super().training_step((batch[0] + shift[0] + norm_of(shift), batch[1]), index)

    same_training(Perturbing())


@pytest.mark.parametrize(("options", "accumulate"), [({}, 1), (IN_FP32, 2)])
def test_the_gradients_of_a_backward_in_training_step_are_zeroed_where_lightning_does(options, accumulate):
    class Adversarial(Module):
        def training_step(self, batch, index):
            inputs = batch[0].clone().requires_grad_()
            F.cross_entropy(self.net(inputs), batch[1]).backward()
            return super().training_step((batch[0] + 0.1 * inputs.grad.tanh(), batch[1]), index)

    same_training(Adversarial(), options=options, accumulate_grad_batches=accumulate)


def test_the_gradient_of_such_a_backward_may_be_read_once_the_earlier_one_is_cleared():
    class Sharp(Module):
        clears = True

        def training_step(self, batch, index):
            if self.clears:
                self.zero_grad(set_to_none=False)
            F.cross_entropy(self.net(batch[0]), batch[1]).backward()
            return super().training_step(batch, index)["loss"] / self.net[0].weight.grad.norm().add(1)

    same_training(module := Sharp())
    module.clears = False
    with pytest.raises(NotImplementedError, match=r"call zero_grad\(\) before"):
        trainer_with(BudgetStrategy()).fit(module, loader())
