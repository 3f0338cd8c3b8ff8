"""Gradient hooks, hooks that write to weights and a model's own settings mean what they mean in a plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from stateful import regression
from support import (
    classes,
    compare,
    compare_on,
    default_loss,
    drift,
    flat,
    in_force,
    plain_loop,
    reference_on,
    seed,
    sgd,
    tower,
    values,
)
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Autocast, Microbatch


def hooked(model, seen):
    """Clamps, changes a gradient after it has been accumulated, and logs."""
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.3, 0.3))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: p.grad.copy_(p.grad.sign() / 10) is None or None)
    model[-1].weight.register_hook(lambda grad: seen.append(grad.float().norm().item()))
    return model


PLANS = {
    "pieces": {"strategies": [Microbatch(rows=16)]},
    "accumulation": {"accumulate": 2},
    "two passes": {"strategies": ["step_in_backward"]},
    "pieces on the host": {"strategies": [Microbatch(rows=16), "offload_weights"]},
    "a loss scale": {"strategies": [Autocast(torch.float16, initial_scale=64)], "fidelity": "standard"},
}


@pytest.mark.parametrize("plan", PLANS)
def test_gradient_hooks_see_the_whole_gradient_once(gpu, plan):
    model, batches, expected, seen = tower(2, width=160 if "host" in plan else 16), regression(), [], []
    batches[2][1].add_(20)  # Only this batch reaches every clamp.
    reference = hooked(copy.deepcopy(model).to(gpu), expected)
    plain_loop(reference, [[t.to(gpu) for t in batch] for batch in batches], clip_norm=5.0)
    if "accumulate" in PLANS[plan]:
        batches = [half for x, y in batches for half in zip(x.split([24, 40]), y.split([24, 40]), strict=True)]
    ours = hooked(copy.deepcopy(model), seen)
    Trainer(ours, optimizer=sgd, clip_norm=5.0, quiet=True, **{"fidelity": "exact"} | PLANS[plan]).fit(batches)
    tolerance = 0.03 if "scale" in plan else 1e-4
    assert drift(ours, reference, model) < tolerance
    assert seen == pytest.approx(expected, rel=tolerance)


def test_a_hook_that_adds_up_squared_gradients_does_so_once_a_step():
    def build():
        seed(0)
        model, squares = tower(1, width=64), torch.zeros(256, 64)
        model[1].up.weight.register_hook(lambda grad: squares.add_(grad.square()) is None or None)
        return model, squares

    (reference, expected), (ours, found), batches = build(), build(), regression()
    plain_loop(reference, batches)
    Trainer(ours, optimizer=sgd, strategies=["microbatch"], quiet=True).fit(batches)
    torch.testing.assert_close(found, expected)


class ClipsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-5, 5)


def clamped_by_a_hook(x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad.clamp(-5, 5))
    return x


@pytest.mark.parametrize("clip", [ClipsItsGradient.apply, clamped_by_a_hook])
def test_a_clamp_inside_the_backward_pass_rules_out_microbatches(clip):
    def loss(model, batch):
        return F.mse_loss(clip(model(batch[0])), batch[1])

    assert "microbatch" not in compare(tower(), regression(128), loss=loss, share=0.6).names


def test_gradients_that_are_scaled_by_frequency_are_not_split():
    model = nn.Sequential(nn.Embedding(500, 8, scale_grad_by_freq=True), tower())
    batches = [(torch.randperm(500)[:128] % limit, torch.randn(128, 4)) for limit in (500, 3, 3)]
    assert "microbatch" not in compare(model, batches, share=0.6).names


@torch.no_grad()
def by_parameters(model):
    for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        slow.mul_(0.999).add_(fast, alpha=0.001)


def by_assigning_data(model):
    for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        slow.data = (0.999 * slow.data + 0.001 * fast.data).to(slow.dtype)


def by_state_dicts(model):
    slow, fast = model.teacher.state_dict(), model.student.state_dict()
    model.teacher.load_state_dict({name: value.lerp(fast[name], 0.001) for name, value in slow.items()})


@torch.no_grad()
def by_lists(model):
    torch._foreach_lerp_(list(model.teacher.parameters()), list(model.student.parameters()), 0.001)


@pytest.mark.parametrize("strategies", [["half"], ["half", "step_in_backward", "offload_weights"]])
@pytest.mark.parametrize("average", [by_parameters, by_assigning_data, by_state_dicts, by_lists])
def test_a_hook_averages_a_teacher_under_any_plan(gpu, average, strategies):
    class Distils(Trainer):
        def compute_loss(self, batch):
            return F.mse_loss(self.model.student(batch[0]), self.model.teacher(batch[1]))

        def on_step_end(self):
            average(self.model)

    model = nn.ModuleDict({"student": flat(256, 2), "teacher": flat(256, 2).requires_grad_(False)})
    reference, ours, batches = copy.deepcopy(model), copy.deepcopy(model), values(8, 256, count=5)
    optimizer = sgd(reference.student.parameters())
    for x, y in batches:
        F.mse_loss(reference.student(x), reference.teacher(y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        average(reference)
    assert in_force(Distils(ours, optimizer=sgd, strategies=strategies, quiet=True).fit(batches)) >= set(strategies)
    assert drift(ours.teacher, reference.teacher, model.teacher) < 1e-3
    assert drift(ours.student, reference.student, model.student) < 0.05


def test_a_hook_reads_true_weights_and_may_call_the_model_and_the_trainer():
    class Looks(Callback):
        def on_before_optimizer_step(self, trainer):
            for parameter in trainer.model.parameters():
                parameter.grad = parameter.grad + 0.1 * parameter.detach()

        def on_step_end(self, trainer):
            self.weights = {name: value.numpy().copy() for name, value in trainer.model.state_dict().items()}
            self.output, self.figures = trainer.model(batches[0][0]), trainer.evaluate(batches)

    model, batches, looks = flat(), values(), Looks()
    reference = reference_on("cpu", model, batches, optimizer=lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.1))
    ours = copy.deepcopy(model)
    Trainer(ours, optimizer=sgd, strategies=["half"], callbacks=[looks], quiet=True).fit(batches)
    assert drift(ours, reference, model) < 0.01
    assert all((looks.weights[name] == value.numpy()).all() for name, value in ours.state_dict().items())
    assert F.mse_loss(looks.output.float(), batches[0][1]).item() == pytest.approx(
        default_loss(ours, batches[0]).item(), rel=0.02
    )


def test_a_hook_that_only_logs_converts_no_weight():
    class Logs(Trainer):
        def on_step_end(self):
            sizes.append({(p.element_size(), p.grad, len(p.shape) > 0) for p in self.model.parameters()})

    sizes = []
    result = Logs(flat(), strategies=["half", "step_in_backward"], quiet=True).fit(values())
    assert sizes == [{(2, None, True)}] * 3
    assert in_force(result) == {"half", "step_in_backward"}


def test_an_adapter_that_eval_folds_into_a_frozen_weight_comes_out_whole():
    class Folds(nn.Linear):
        def __init__(self):
            super().__init__(128, 128)
            self.requires_grad_(False)
            self.extra, self.folded = nn.Parameter(torch.randn(128, 128) / 50), False

        def train(self, mode=True):
            if self.folded == mode:
                self.weight.data += (-1 if mode else 1) * self.extra.data
                self.folded = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.folded else x @ self.extra.T)

    model = Folds()
    frozen = model.weight.detach().clone()
    Trainer(model, strategies=["half"], quiet=True).fit(values(), values(), val_every=1)
    torch.testing.assert_close(model.weight.detach(), frozen, rtol=0, atol=1e-7)


def llama():
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=60, num_hidden_layers=2, initializer_range=0.2, **shape)
    return transformers.LlamaForCausalLM(config)


def packed():
    positions = torch.arange(8).repeat(2, 4)
    return [{"input_ids": ids, "position_ids": positions, "labels": ids} for ids in torch.randint(60, (2, 2, 32))]


@pytest.mark.parametrize("use_cache", [True, False])
def test_packed_documents_train_and_evaluate_as_the_models_own_setting_says(use_cache):
    model, batches, caches = llama(), packed(), []
    model.config.use_cache = use_cache
    trainer = compare(model, batches, strategies=["checkpointing"], tolerance=1e-4).trainer
    trainer.model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: caches.append(any(isinstance(v, transformers.Cache) for v in kwargs.values())),
        with_kwargs=True,
    )
    loss, (output,) = trainer.evaluate(batches[:1])["loss"], trainer.predict(batches[:1])
    assert caches == [False, False]
    expected = trainer.model.eval()(**batches[0])
    assert (loss, output.past_key_values) == (pytest.approx(expected.loss.item(), rel=1e-5), None)
    torch.testing.assert_close(output.logits, expected.logits)


def test_a_loss_that_goes_on_from_the_cache_keeps_it():
    def loss(model, batch):
        prefix, rest = batch["input_ids"].chunk(2, dim=1)
        return model(rest, labels=rest, past_key_values=model(prefix).past_key_values).loss

    assert "checkpointing" in compare(llama(), packed(), loss=loss, strategies=["checkpointing"], tolerance=1e-4).names


@pytest.mark.parametrize("causal", [True, False])
def test_metrics_get_the_labels_that_the_models_own_loss_pairs_its_outputs_with(causal):
    def accuracy(output, target):
        return (output.argmax(-1) == target)[target != -100].float().mean()

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=60, **shape)
    model, ids = llama() if causal else transformers.BertForMaskedLM(config), torch.arange(3, 19).view(2, 8)
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 12, -100)}
    trainer = Trainer(model, lr=2e-2, metrics={"accuracy": accuracy}, quiet=True)
    trainer.fit([batch] * 25)
    assert trainer.evaluate([batch])["accuracy"] == 1


def test_a_write_to_a_weight_on_the_host_that_begins_between_two_checks_is_not_lost(gpu):
    class Shrinks(nn.Linear):
        def forward(self, x):
            if x[0, 0] == 9:
                self.weight.data[0] *= 0.5
            return super().forward(x)

    model, batches = nn.Sequential(Shrinks(256, 256), *flat(256, 2)), values(4, 256, count=7)
    batches[6][0][0, 0] = 9
    compare_on(gpu, model, batches, ["offload_weights"], optimizer=sgd)


def test_a_hook_that_writes_one_entry_of_the_next_batch_through_numpy_is_obeyed(gpu):
    class Edits(Trainer):
        def on_step_end(self):
            batches[-1][0].numpy()[12_345, 3] = 1e4

    model, batches = tower(1), regression(1 << 15, count=2)
    ours = copy.deepcopy(model)
    losses = Edits(ours, optimizer=lambda p: torch.optim.Adam(p, fused=True), fidelity="exact").fit(batches).losses
    assert losses[1] > 10 * losses[0]


def test_weights_of_which_a_hook_keeps_aliases_stay_as_they_are():
    class Halves(Trainer):
        def on_step_end(self):
            alias.mul_(0.5)

    model = flat()
    alias, expected = model[0].requires_grad_(False).weight.data, model[0].weight / 8
    Halves(model, strategies=["half"], quiet=True).fit(values())
    assert torch.equal(model[0].weight, expected)


def test_a_hook_on_several_gradients_runs_under_accumulation():
    model, calls = tower(1), []
    torch.autograd.graph.register_multi_grad_hook(list(model[0].parameters()), lambda grads: calls.append(len(grads)))
    Trainer(model, accumulate=2, quiet=True).fit(regression())
    assert calls == [2] * 4


def test_trials_undo_what_a_modules_backward_hook_writes_to_a_weight():
    def shrink(module, grad_inputs, grad_outputs):
        module.weight.data.mul_(0.9)

    model = flat(16, 3)
    model[2].register_full_backward_hook(shrink)
    assert compare(model, values(4, 16)).result.plan.fidelity == "exact"


def test_trials_undo_what_an_activations_hook_writes_to_a_weight():
    class Shrinking(nn.Linear):
        def shrink(self, grad):
            self.weight.data.mul_(0.9)

        def forward(self, x):
            if (output := super().forward(x)).requires_grad:
                output.register_hook(self.shrink)
            return output

    model = nn.Sequential(nn.Linear(16, 16), Shrinking(16, 16), nn.Linear(16, 16))
    assert compare(model, values(4, 16)).result.plan.fidelity == "exact"


@pytest.mark.parametrize("strategies", [[], ["checkpointing"], ["step_in_backward"]])
def test_a_loss_may_read_the_gradient_of_its_own_backward_pass(gpu, strategies):
    def adversarial(model, batch):
        first = model[0]
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        shift = 0.5 * first.weight.grad / first.weight.grad.norm()
        model.zero_grad()
        return F.cross_entropy(model[1:](F.linear(batch[0], first.weight + shift, first.bias)), batch[1])

    compare_on(gpu, tower(3), classes(32, 3), strategies, loss=adversarial, optimizer=sgd, fidelity="exact")
