"""16 bits lose no update, damage no data, and leave clipping and penalties as they were."""

import copy

import pytest
import torch
import torch.nn.functional as F
from internals import join, split
from support import (
    FourBit,
    Residual,
    adamw,
    assert_same_bits,
    classes,
    compare,
    compare_on,
    drift,
    plain_loop,
    sgd,
    tower,
    with_loss,
)
from torch import nn

from lean_trainer import Trainer
from lean_trainer.strategies import Autocast, Half, Microbatch


def dot_product(weight):
    """A model whose gradient is its batch's mean row."""
    model = nn.Linear(len(weight), 1, bias=False)
    model.weight.data = torch.tensor([weight])
    return model


Linear = with_loss(lambda model, batch: model(batch[0]).float().mean())


def test_master_bits_are_exact():
    full = torch.cat(
        [torch.randn(10_000) * 10.0 ** torch.randint(-30, 30, (10_000,)), torch.tensor([0, 1.00390625, -1.01171875])]
    )
    weight, master = torch.empty_like(full, dtype=torch.bfloat16), torch.empty_like(full, dtype=torch.int16)
    split(full.clone(), weight, master)
    assert torch.equal(join(weight, master), full)
    assert ((weight.float() - full).abs() <= (full.bfloat16().float() - full).abs()).all()


@pytest.mark.usefixtures("each_device")
def test_small_updates_add_up_in_bf16():
    model = dot_product([1.0])
    Linear(model, optimizer="adam", lr=1e-3, strategies=["half"]).fit([(torch.ones(1, 1),)] * 100)
    assert model.weight.item() == pytest.approx(0.9, abs=1e-5)


@pytest.mark.usefixtures("each_device")
def test_fp16_keeps_the_users_eps():
    model = dot_product([1.0, 1.0])
    trainer = Linear(model, optimizer="adam", lr=1e-3, strategies=[Half(torch.float16, initial_scale=1024)])
    trainer.fit([(torch.tensor([[0, 1e-4]]),)] * 100)
    assert model.weight[0].tolist() == pytest.approx([1.0, 0.9], abs=1e-4)


@pytest.mark.usefixtures("each_device")
def test_many_microbatches_are_summed_in_fp32():
    model, x = dot_product([0.0]), torch.cat([torch.full((1, 1), 512.0), torch.ones(511, 1)])
    Linear(model, optimizer="sgd", lr=1, strategies=["half", Microbatch(rows=1)]).fit([(x,)])
    assert model.weight.item() == pytest.approx(-x.mean().item(), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strategies", [[], ["half"], ["autocast"]])
@pytest.mark.usefixtures("each_device")
def test_a_model_that_arrives_in_16_bits_gets_the_upcast_models_updates(dtype, strategies):
    model, batches = tower(2, block=lambda w: Residual(w, nn.BatchNorm1d(4 * w))).to(dtype), classes(count=1) * 4
    start, reference = copy.deepcopy(model).float(), copy.deepcopy(model).float()
    optimizer = lambda parameters: torch.optim.AdamW(parameters, lr=2e-5, eps=1e-4)  # noqa: E731
    plain_loop(reference, batches, optimizer=optimizer, epochs=6)
    trainer = Trainer(model, optimizer=optimizer, strategies=strategies, fidelity="auto" if strategies else "exact")
    for _ in range(6):  # What the 16 bits cannot show is kept from one fit to the next.
        trainer.fit(batches)
    assert {t.dtype for t in model.state_dict().values()} == {dtype, torch.int64}
    assert drift(model.float(), reference.to(dtype).float(), start) < (0.25 if strategies else 0.01)


@pytest.mark.usefixtures("each_device")
def test_a_frozen_16_bit_base_under_trainable_layers_and_16_bit_inputs():
    model = tower(2).bfloat16()
    model[1].requires_grad_(False)
    frozen = copy.deepcopy(model[1])
    losses = Trainer(model, lr=1e-2, fidelity="exact").fit([(x.bfloat16(), y) for x, y in classes(16, 1)] * 10).losses
    assert losses[-1] < losses[0]
    assert_same_bits(model[1], frozen)


@pytest.mark.usefixtures("each_device")
def test_a_hook_may_write_to_16_bit_weights():
    class Prunes(Trainer):
        def on_step_end(self):
            self.model[0].weight.data[:8] = 0

    for dtype in (torch.bfloat16, torch.float16):
        model = tower(1)
        Prunes(model, strategies=[Half(dtype, initial_scale=64)]).fit(classes())
        assert not model[0].weight[:8].any()
        assert model[0].weight[8:].all()


@pytest.mark.parametrize("strategies", [[], ["half"], ["autocast", "checkpointing"]])
def test_a_four_bit_layer_is_counted_and_never_cast(strategies):
    model = tower(2, block=lambda w: Residual(w, FourBit(4 * w)))
    run = compare(model, classes(), strategies=strategies, fidelity="standard")
    layer = run.trainer.model[1].middle
    assert torch.equal(layer.weight, model[1].middle.weight)
    assert torch.equal(layer.state.scales, model[1].middle.state.scales)
    layer.state.ballast = torch.zeros(10**6, dtype=torch.uint8)
    assert run.trainer.plan(classes()[0]).predicted_bytes > run.result.plan.predicted_bytes + 0.95e6


@pytest.mark.usefixtures("each_device")
def test_half_casts_no_buffer_input_target_or_complex_weight():
    seen = []

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.out = nn.Embedding(3000, 4), nn.Linear(4, 1)
            self.phase = nn.Parameter(torch.ones(4, dtype=torch.complex64))
            self.register_buffer("frequency", torch.tensor(1.0001))

        def forward(self, ids, time, mask, target):
            seen[:] = [t.flatten()[0].item() for t in (self.frequency, ids, time, target)] + [
                mask.dtype,
                self.phase.dtype,
            ]
            hidden = self.embedding(ids) * (time * self.frequency).sin() * self.phase.real * mask
            return {"loss": F.l1_loss(self.out(hidden), target)}

    batch = {
        "ids": torch.tensor([2999]),
        "time": torch.tensor([998.39]),
        "mask": torch.tensor([True]),
        "target": torch.tensor([[7e4]]),
    }
    losses = Trainer(Mixed(), strategies=[Half(torch.float16, initial_scale=8)]).fit([batch]).losses
    assert seen == [pytest.approx(1.0001), 2999, pytest.approx(998.39), 7e4, torch.bool, torch.complex64]
    assert losses[0] == pytest.approx(7e4, rel=1e-3)


@pytest.mark.parametrize("model", [lambda: nn.LSTM(8, 8), lambda: nn.GRU(8, 8)])
def test_layers_that_autocast_does_not_cover_train_in_half(model):
    batches = [(torch.randn(5, 16, 8), torch.randn(5, 16, 8))] * 3
    compare(
        model(),
        batches,
        loss=lambda m, b: F.mse_loss(m(b[0])[0].float(), b[1]),
        strategies=["half"],
        fidelity="standard",
    )


@pytest.mark.parametrize("strategies", [[], [Autocast(torch.float16)], [Half(torch.float16)], ["autocast"]])
@pytest.mark.usefixtures("each_device")
def test_a_gradient_penalty_does_not_depend_on_the_scale(strategies):
    class Critic(Trainer):
        def compute_loss(self, batch):
            x = batch[0].requires_grad_()
            (slope,) = self.grad(self.model(x).sum(), x)
            return (slope.norm(dim=1) - 1).square().mean()

        def on_before_optimizer_step(self):
            self.seen = self.model.weight.grad[0].tolist()
            self.stop()

    trainer = Critic(dot_product([3.0, 4.0]), strategies=strategies)
    assert trainer.fit([(torch.randn(1, 2),)] * 30).losses[-1] == pytest.approx(16)
    assert trainer.seen == pytest.approx([4.8, 6.4], rel=1e-2)


def test_a_penalty_on_some_steps_only_through_attention():
    def loss(model, batch, grad=lambda *args: torch.autograd.grad(*args, create_graph=True)):
        x = batch[0].clone().requires_grad_()
        output = model(x)[..., 0].sum()
        return output + grad(output, x)[0].square().sum() if batch[1] else output

    def plain(model, batch):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return loss(model, batch)

    class Lazy(Trainer):
        def compute_loss(self, batch):
            return loss(self.model, batch, self.grad)

    model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    compare(
        model, [(torch.randn(2, 4, 8), step == 2) for step in range(4)], loss=plain, trainer_class=Lazy, optimizer=adamw
    )


@pytest.mark.parametrize("kind", [Autocast, Half])
@pytest.mark.usefixtures("each_device")
def test_clipping_is_global_unscaled_and_done_once(kind):
    model = dot_product([0.0, 0.0])
    strategies = [kind(torch.float16, initial_scale=1024), Microbatch(rows=1)]
    Linear(model, optimizer="sgd", lr=1, clip_norm=1, strategies=strategies).fit([(torch.tensor([[6.0, 0], [0, 8]]),)])
    assert model.weight[0].tolist() == pytest.approx([-0.6, -0.8], rel=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.usefixtures("each_device")
def test_after_an_overflow_the_schedule_waits_and_the_skip_is_logged(fused, capsys):
    model = dot_product([0.0])
    trainer = Linear(
        model,
        optimizer={"name": "sgd", "lr": 1.0, "fused": fused},
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        strategies=[Autocast(torch.float16, initial_scale=1024)],
    )
    trainer.fit([(torch.tensor([[x]]),) for x in (1.0, 1.0, 100.0, 1.0)])
    assert (model.weight.item(), trainer.state.skipped) == (-1.75, 1)
    assert "Step 3 skipped: fp16 overflow; the loss scale is now 512" in capsys.readouterr().out


class Projected(nn.Module):
    def __init__(self, frequencies):
        super().__init__()
        self.register_buffer("frequencies", frequencies)
        self.tower = tower(1)

    def forward(self, x):
        return self.tower((x @ self.frequencies).sin())


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("name", ["autocast", "half"])
def test_a_timestep_is_not_rounded_on_its_way_through_a_product(name):
    start, batches = Projected(torch.rand(1, 8)), [(1000 * torch.rand(256, 1), y) for _, y in classes()]
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, batches)
    Trainer(model, optimizer=sgd, strategies=[name]).fit(batches)
    assert drift(model, reference, start) < 0.02


def test_buffers_of_a_16_bit_model_are_widened_with_it_and_handed_back():
    model = Projected(torch.rand(8, 8)).bfloat16()
    assert Trainer(model, fidelity="exact").fit([(x.bfloat16(), y) for x, y in classes()]).plan.strategies == ()
    assert model.frequencies.dtype is torch.bfloat16


def test_master_bits_do_not_outlive_a_load():
    model, batches = tower(1).bfloat16(), classes()
    initial, trainer = copy.deepcopy(model.state_dict()), Trainer(model, strategies=["half"], lr=1e-3)
    first = trainer.fit(batches).losses[0]
    model.load_state_dict(initial)
    assert trainer.fit(batches).losses[0] == first


@pytest.mark.gpu
def test_half_keeps_nearest_upsampling_in_16_bits_while_it_trains():
    seen = []

    def loss(model, batch):
        seen.append((larger := F.interpolate(model(batch[0]), scale_factor=2)).dtype)
        return F.mse_loss(larger, batch[1])

    model, batches = nn.Conv2d(4, 4, 1), [(torch.randn(2, 4, 8, 8), torch.randn(2, 4, 16, 16))] * 2
    compare_on(torch.device("cuda"), model, batches, ["half"], loss=loss, optimizer=sgd)
    assert seen[-1] is torch.bfloat16
    with torch.autocast("cuda", torch.bfloat16):
        assert F.interpolate(batches[0][0].cuda().bfloat16(), scale_factor=2).dtype is torch.float32
