"""Scenarios in which several ranks must train as one process does on the joined batch."""

import copy
import gc
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.ranks import RANK, SIZE, WAYS, check, everyones, names, own
from support import (
    Language,
    adamw,
    classes,
    default_loss,
    drift,
    flat,
    plain_loop,
    seed,
    sgd,
    tokens,
    tower,
    values,
    with_loss,
)
from torch import nn

from lean_trainer import Engine, Trainer
from lean_trainer.callbacks import Callback
from lean_trainer.strategies import Half, Microbatch


def uneven_labels():
    batches = [*tokens(8, 12, 64, 2), *tokens(3, 12, 64, 1), *tokens(1, 12, 64, 1)]
    batches[0]["labels"][:4, 2:] = batches[1]["labels"][4:] = -100
    for way in WAYS:
        _, result = check(
            Language(64, depth=1), batches, optimizer=adamw, clip_norm=0.1, strategies=[way], tolerance=2e-3
        )
        assert names(result) >= {way} and len(names(result) & set(WAYS)) == 1


def accumulated_with_an_uneven_tail():
    model, batches = tower(2, 18), [*classes(9, 4), *classes(1, 1)]
    joined = [list(map(torch.cat, zip(*batches[at : at + 2], strict=True))) for at in (0, 2, 4)]
    reference = copy.deepcopy(model)
    plain_loop(reference, joined, clip_norm=0.1)
    for way in WAYS:
        options = {"optimizer": sgd, "clip_norm": 0.1, "accumulate": 2, "fidelity": "exact", "quiet": True}
        Trainer(ours := copy.deepcopy(model), strategies=[way], **options).fit(own(batches))
        assert drift(ours, reference, model) < 1e-4


class Branching(nn.Module):
    """One branch serves only some ranks' rows, and one none."""

    def __init__(self):
        super().__init__()
        self.body, self.rare, self.unused = tower(1), tower(1), tower(1)

    def forward(self, inputs):
        output, rare = self.body(inputs), inputs[:, :1] > 5
        return output + rare * self.rare(inputs) if rare.any() else output


def unused_parameters_and_sums():
    def total(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 20

    batches = classes(8)
    batches[1][0][-1, 0] = 6
    for way in WAYS:
        check(Branching(), batches, optimizer=lambda p: torch.optim.SGD(p, 0.05, weight_decay=0.5), strategies=[way])
    check(tower(1), batches, loss=total)


def terms_with_counts_of_their_own():
    def two_heads(model, batch):
        first, second = model(batch[0]).chunk(2, -1)
        return F.cross_entropy(first, batch[1] % 2) + 3 * F.cross_entropy(second, batch[2])

    def penalised(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") + model[0].weight.square().sum()

    batches = [[*batch, torch.tensor([0, -100, -100, -100, 1, 0, 1, 1])] for batch in classes(8)]
    for loss in (two_heads, penalised):
        check(tower(1), batches, loss=loss)
        ours = with_loss(loss)(model := tower(1), quiet=True)
        assert ours.evaluate(own(batches[:1]))["loss"] == pytest.approx(loss(model, batches[0]).item(), rel=1e-5)
    check(tower(1), batches, loss=two_heads, strategies=["shard_weights"])
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, [list(map(torch.cat, zip(*batches, strict=True)))], two_heads)
    with_loss(two_heads)(ours, optimizer=sgd, accumulate=3, fidelity="exact", quiet=True).fit(own(batches))
    assert drift(ours, reference, model) < 1e-4


def gradient_hooks_see_the_joined_gradient():
    model, batches = tower(1), classes(8)
    for way in ("ddp", "shard_optimizer"):
        ours, reference = copy.deepcopy(model), copy.deepcopy(model)
        for parameter in (*ours[1].up.parameters(), *reference[1].up.parameters()):
            parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        plain_loop(reference, batches, clip_norm=0.1)
        Trainer(ours, optimizer=sgd, clip_norm=0.1, strategies=[way], quiet=True).fit(own(batches))
        assert drift(ours, reference, model) < 1e-4


def with_other_strategies():
    lossy = {"fidelity": "auto", "tolerance": 0.12, "optimizer": adamw}
    for way in ("ddp", "shard_weights"):
        savers = [Microbatch(2), "checkpointing", "chunked_loss"]
        check(Language(64, depth=1), tokens(10, 12, 64, 2), clip_norm=0.1, strategies=[way, *savers])
    for way in ("ddp", "shard_optimizer"):
        check(tower(1, 128), classes(16), strategies=[way, "half", "offload_optimizer", "offload_activations"], **lossy)
    for way in ("ddp", "shard_weights"):
        check(tower(1, 128), classes(16), strategies=[way, "offload_weights", "state_8bit"], **lossy)


def a_new_layer_starts_from_rank_0s_weights():
    class Grows(Trainer):
        def on_step_end(self):
            if self.state.step == 1:
                seed(RANK)
                self.model[-1] = nn.Linear(16, 4)
                self.optimizer.add_param_group({"params": self.model[-1].parameters()})

    Grows(model := tower(1), quiet=True).fit(own(classes(8)))
    assert len(set(everyones(model[-1].weight.sum().item()))) == 1


def one_overflow_decision():
    def steep(model, batch):
        return default_loss(model, batch) * (1 if RANK else 40)

    trainer = with_loss(steep)(tower(1), strategies=["shard_weights", Half(torch.float16)], quiet=True)
    trainer.fit(own(classes(8, 8)))
    assert 0 < trainer.state.skipped < 8
    assert len(set(everyones((trainer.state.skipped, trainer.model[0].weight.sum().item())))) == 1


def one_plan_for_different_budgets():
    _, result = check(tower(4), classes(400), budget=400_000 if RANK else None)
    assert len(names(result)) > 1


def two_optimizers_take_turns():
    from engine.test_several_models import gan, gan_by_hand, players, reals

    model, batches = players(), reals(8, 4)
    trainer = gan(model, strategies=["shard_optimizer"], fidelity="exact", quiet=True)
    trainer.fit(own(batches))
    assert drift(trainer.model, gan_by_hand(copy.deepcopy(model), batches), model) < 1e-3


def each_rank_draws_its_own_noise_and_keeps_its_seed():
    model, noise = tower(1), []

    def noisy(batch):
        noise.append(torch.randn(()).item())
        return default_loss(model, batch) * noise[-1]

    with Engine(model, sgd, quiet=True) as engine:
        for batch in own(classes(8, 2)):
            engine.step(noisy, batch)
    assert len({number for each in everyones(noise) for number in each}) == 2 * SIZE
    assert len(set(everyones(torch.rand(()).item()))) == 1


def a_steady_step_has_one_message_of_ours_and_pickles_nothing():
    from torch.distributed.fsdp import FSDPModule

    class Counts(Callback):
        def on_step_end(self, trainer):
            assert trainer.model[1].up.weight.shape == (64, 16)
            counts.append((messages.call_count, pickled.call_count))
            if len(counts) == 1:
                alive.update(map(type, gc.get_objects()))

    for way, wrapper in (("ddp", nn.parallel.DistributedDataParallel), ("shard_weights", FSDPModule)):
        counts, alive = [], set()
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as messages,
            mock.patch.object(pickle, "dumps", wraps=pickle.dumps) as pickled,
        ):
            batches = [*classes(8, 3), *classes(6, 1)]
            check(tower(1), batches, clip_norm=0.1, strategies=[way], callbacks=[Counts()])
        assert counts[3] == (counts[1][0] + 2, counts[1][1])
        assert any(issubclass(kind, wrapper) for kind in alive)


def each_way_takes_less_of_a_gpu():
    model, batches, peaks = flat(2048, 24), values(8, 2048, 2), []
    for way in WAYS:
        peaks.append(check(model, batches, optimizer=adamw, strategies=[way], tolerance=2e-3)[1].peak_bytes)
        print(f"{way}: {peaks[-1] / 1e9:.2f} GB on rank {RANK}")
    assert SIZE == 1 or peaks[0] > peaks[2] < peaks[1]
