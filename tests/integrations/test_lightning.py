import copy

import pytest
import torch

L = pytest.importorskip("lightning")

from lightning_jobs import Module, loader, same_training, trainer_with  # noqa: E402
from support import adamw, assert_same_bits, drift  # noqa: E402

from lean_trainer.integrations.lightning import BudgetStrategy  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
IN_FP32 = {"fidelity": "standard", "exclude": ["half", "autocast"]}


def test_it_trains_validates_and_logs_as_lightning_does_in_half_the_memory(capsys):
    runs = same_training(Module(8, dropout=0.1), share=0.5, rows=512, gradient_clip_val=0.1)
    assert "checkpointing" in str(runs.lean.strategy.plan) and "checkpointing" in str(runs.lean.strategy.memory)
    assert "Plan for" in capsys.readouterr().out
    data = loader(shuffle=False)
    ours, theirs = (each.predict(each.lightning_module, data) for each in (runs.lean, runs.plain))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("options", [{}, IN_FP32], ids=["one by one", "together"])
@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_accumulation_with_an_uneven_tail_and_either_clipping(gpu, options, clipping):
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05, "gradient_clip_algorithm": clipping}
    same_training(Module(dropout=0.1), options=options | {"strategies": ["offload_weights"]}, **settings)


class Hooked(Module):
    def note(self, value):
        self.seen.append(float(value))

    def on_train_batch_end(self, outputs, batch, index):
        self.note(outputs["loss"] + outputs["rows"] + self.trainer.callback_metrics["loss_step"])
        with torch.no_grad():
            self.net[0].bias.mul_(0.9)

    def on_before_zero_grad(self, optimizer):
        self.note(self.net[0].weight.detach().norm())

    def on_before_backward(self, loss):
        self.note(loss.detach())

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())
        self.net[-1].weight.grad.zero_()

    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.param_groups[0]["lr"] *= 1.1
        optimizer.step(closure=closure)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_hook_sees_what_it_would_have_seen(accumulate):
    options = IN_FP32 | {"strategies": ["checkpointing"]}
    same_training(Hooked(), options=options, accumulate_grad_batches=accumulate, gradient_clip_val=0.1)


class Skipping(Module):
    calls = 0

    def training_step(self, batch, index):
        self.calls += 1
        loss = super().training_step(batch, index)["loss"]
        return None if self.calls % 3 == 1 else loss


@pytest.mark.parametrize(("options", "accumulate"), [({}, 1), ({}, 2), (IN_FP32, 2)])
def test_a_batch_may_be_skipped(options, accumulate):
    same_training(Skipping(), options=options, accumulate_grad_batches=accumulate)


class Restarting(Module):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class SteppingItself(Module):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        if index % 2:
            optimizer.step()

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=True)


@pytest.mark.parametrize("kind", [Restarting, SteppingItself])
def test_a_module_may_replace_its_optimizer_or_decide_when_to_step(kind):
    same_training(kind())


def test_an_epoch_of_forward_passes_for_batch_norm_makes_no_update():
    module = Module()
    module.net.insert(1, torch.nn.BatchNorm1d(16))
    averaging = L.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
    runs = same_training(module, callbacks=[averaging])
    torch.testing.assert_close(*(each.lightning_module.state_dict() for each in (runs.lean, runs.plain)))


def test_lightnings_precision_just_works(each_device):
    same_training(Module(), precision="bf16-mixed", options={"strategies": ["checkpointing"]}, tolerance=2e-2)
    same_training(Module(), precision="16-mixed", options={"fidelity": "standard"}, tolerance=5e-2)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_checkpoint_loses_no_bit_resumes_under_another_plan_and_opens_without_a_budget(gpu, precision, tmp_path):
    start, data = Module(optimizer=adamw), loader(shuffle=False)

    def fit(strategy, **more):
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path / str(len(more)), "{epoch}", save_top_k=-1)
        trainer = trainer_with(strategy, precision=precision, enable_checkpointing=True, callbacks=[saver])
        trainer.fit(module := copy.deepcopy(start), data, data, **more)
        return module

    whole = fit(BudgetStrategy(strategies=["half", "offload_optimizer"]))
    resumed = fit(BudgetStrategy(strategies=["half", "offload_weights"]), ckpt_path=tmp_path / "0" / "epoch=0.ckpt")
    if gpu.type == "cpu":
        assert_same_bits(resumed, whole)
    plain = fit("auto", ckpt_path=tmp_path / "0" / "epoch=0.ckpt", weights_only=True)
    assert max(drift(each, whole, start) for each in (resumed, plain)) < 0.3


def test_what_cannot_work_is_refused_by_name():
    manual = Module()
    manual.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimisation"):
        trainer_with(BudgetStrategy()).fit(manual, loader())

    class Keeping(Module):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            pass

    with pytest.raises(NotImplementedError, match="optimizer_zero_grad that keeps"):
        trainer_with(BudgetStrategy()).fit(Keeping(), loader())

    class Clearing(Module):
        def training_step(self, batch, index):
            self.net.zero_grad()
            return super().training_step(batch, index)

    with pytest.raises(NotImplementedError, match="clears the gradients while batches accumulate"):
        trainer_with(BudgetStrategy(fidelity="exact"), accumulate_grad_batches=2).fit(Clearing(), loader())

    class Reading(Module):
        def on_after_backward(self):
            self.seen.append(self.net[0].weight.grad.norm().item())

    same_training(Reading())
    with pytest.raises(NotImplementedError, match=r"on_after_backward.*on_before_optimizer_step"):
        trainer_with(BudgetStrategy(), accumulate_grad_batches=2).fit(Reading(), loader())


def test_training_goes_on_after_a_tuner_has_put_the_state_back(tmp_path):
    module = Module()
    module.lr = 0.1
    finder = L.pytorch.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    same_training(module, callbacks=[finder], num_sanity_val_steps=0, default_root_dir=tmp_path)


def test_an_optimizer_that_evaluates_again_is_refused_beside_a_hook_for_its_gradients():
    module = Module(optimizer=lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2))
    trainer = trainer_with(BudgetStrategy(), gradient_clip_val=1.0, gradient_clip_algorithm="value")
    with pytest.raises(NotImplementedError, match="LBFGS evaluates the loss again"):
        trainer.fit(module, loader())
