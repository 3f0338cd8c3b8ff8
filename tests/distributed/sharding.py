"""Scenarios for what only sharded weights need."""

import copy
import functools
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import FOLDER, RANK, SIZE, WAYS, check, everyones, names, on_meta_beyond_rank_0, own
from safetensors.torch import load_file
from support import (
    Residual,
    adamw,
    assert_untouched,
    classes,
    default_loss,
    drift,
    flat,
    plain_loop,
    sgd,
    tower,
    values,
    with_loss,
)
from torch import nn

from lean_trainer import BudgetError, Engine, Trainer
from lean_trainer.callbacks import EMA, Callback, SaveCheckpoints


def sharded_weights_need_less_and_are_gathered_for_a_hook():
    model, batches, seen = flat(128, 10), values(4), []
    budget = 11 * sum(parameter.numel() for parameter in model.parameters())

    class Looks(Callback):
        def on_step_end(self, trainer):
            seen.append(
                (sum(p.sum().item() for p in trainer.model.parameters()), trainer.model(batches[0][0]).detach())
            )

    # One rank alone looks, so the others must serve it from wherever they are.
    callbacks = [Looks()] * (RANK == 0)
    trainer, result = check(model, batches, optimizer=adamw, budget=budget, tolerance=2e-3, callbacks=callbacks)
    assert "shard_weights" in names(result)
    assert max(result.peak_bytes_by_rank) <= budget
    if RANK == 0:
        assert seen[-1][0] == sum(parameter.sum().item() for parameter in trainer.model.parameters())
        torch.testing.assert_close(seen[-1][1], trainer.model(batches[0][0]))
    with pytest.raises(BudgetError, match="On rank") as refusal:
        Trainer(model, budget, fidelity="exact", strategies=["ddp"], exclude=["microbatch"]).fit(own(batches))
    assert refusal.value.minimum_bytes > 16 / 11 * budget


def one_rank_may_read_weights_beside_a_barrier_and_may_not_write_them():
    class Alone(Trainer):
        def on_step_end(self):
            if RANK == 0:
                self.work(self)
            dist.barrier()

    trainer = Alone(tower(1), strategies=["shard_weights"], quiet=True)
    trainer.work = lambda trainer: trainer.save(FOLDER / "alone in a hook")
    trainer.fit(own(classes(8, 2)))
    saved = load_file(FOLDER / "alone in a hook" / "model.safetensors")
    torch.testing.assert_close(saved, trainer.model.state_dict(), check_device=False)
    trainer.work = lambda trainer: trainer.model[1].up.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="Only some ranks have written"):
        trainer.fit(own(classes(8, 2)))
    trainer.optimizer.load_state_dict(everyones(trainer.optimizer.state_dict())[0])
    with pytest.raises(ValueError, match="another rank"):
        trainer.fit(own(classes(8, 2)))


def a_loop_of_your_own_writes_to_sharded_weights_and_resumes():
    def train(model, batches, state=None):
        with Engine(model, adamw, strategies=["shard_weights"], fidelity="exact", quiet=True) as engine:
            if state:
                engine.load_state_dict(state)
            for batch in own(batches):
                engine.step(functools.partial(default_loss, model), batch)
                normalise(model)
            with pytest.raises(RuntimeError, match="divided among the ranks"):
                engine.optimizer.state_dict()
            if RANK == 0:
                torch.testing.assert_close(engine.run(model, batches[0][0]), model(batches[0][0]))
                with engine.unwrapped():
                    assert_untouched(model)
            return engine.state_dict()

    @torch.no_grad()
    def normalise(model):
        model[1].up.weight.div_(model[1].up.weight.norm())

    start, batches = tower(1, 18), classes(8, 4)
    reference, ours = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = adamw(reference.parameters())
    for batch in batches:
        optimizer.zero_grad()
        default_loss(reference, batch).backward()
        optimizer.step()
        normalise(reference)
    train(ours, batches[2:], train(copy.deepcopy(start), batches[:2]))
    assert drift(ours, reference, start) < 2e-3


def a_rank_that_lags_reads_the_weights_of_its_own_place_in_the_program():
    def train(lagging, **options):
        def look(model):
            time.sleep(0.15 * (lagging == RANK))  # Long enough for another rank's thread to serve this one.
            seen.append(model[1].up.weight.detach().clone())

        class Writes(Callback):
            def __init__(self, write):
                self.write = write

            def on_step_end(self, trainer):
                look(trainer.model)
                self.write(trainer.model[1].up.weight.data)
                list(trainer.predict([batches[0][0]]))  # The write reaches the shard, and is read again.

        class Averages(Callback):
            def on_step_end(self, trainer):
                look(trainer.model)
                with suppress(KeyError), ema.applied():
                    look(trainer.model)
                    trainer.model[1].up.weight.data.mul_(2)
                    seen.append(copy.deepcopy(ema.state_dict()))
                    if RANK == 0:
                        raise KeyError
                look(trainer.model)
                ema.load_state_dict({name: value / 2 for name, value in ema.state_dict().items()})
                dist.barrier()
                if RANK == 0:
                    with ema.applied():
                        look(trainer.model)
                dist.barrier()

        model, seen, ema = copy.deepcopy(start), [], EMA(0.5)
        writes = map(Writes, (lambda w: w.div_(w.norm()), lambda w: w.copy_(w.flip(0))))
        Trainer(model, optimizer=sgd, callbacks=[ema, *writes, Averages()], quiet=True, **options).fit(own(batches))
        return seen, model.state_dict()

    start, batches = tower(1, 18), classes(8, 2)
    expected = train(None, strategies=["ddp"], fidelity="exact")
    torch.testing.assert_close(train(1, strategies=["shard_weights"], fidelity="exact"), expected)


def a_failure_beside_the_average_leaves_the_trained_weights():
    class Fails(Callback):
        def on_step_end(self, trainer):
            with ema.applied():
                if RANK == 0:
                    raise RuntimeError("a hook fails")

    start, batches, ema = tower(1, 18), classes(8, 1), EMA(0.5)
    ours, reference = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, batches, default_loss, sgd)
    trainer = Trainer(ours, optimizer=sgd, callbacks=[ema, Fails()], strategies=["shard_weights"], fidelity="exact")
    with pytest.raises(RuntimeError, match="a hook fails"):
        trainer.fit(own(batches))
    assert drift(ours, reference, start) < 1e-4


class Irregular(nn.Module):
    """Each row's first number says which blocks it goes through, and in which order."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)
        self.blocks, self.gain = nn.ModuleList(Residual(16) for _ in range(3)), nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        hidden, routes = self.first(inputs), ([0, 1, 2], [0, 2], [2, 1, 1])
        for number, route in enumerate(routes):
            if (chosen := inputs[:, 0] == number).any():
                routed = functools.reduce(lambda x, at: self.blocks[at](x), route, hidden[chosen])
                hidden = hidden.index_put((chosen,), routed)
        return self.last(hidden) * self.gain


def ranks_take_different_branches():
    batches = classes(4 * SIZE, 6)
    for batch, routes in zip(batches, ([0, 0], [0, 1], [0, 0], [2, 0], [1, 2], [0, 2]), strict=True):
        batch[0][:, 0] = torch.tensor(routes).repeat_interleave(2 * SIZE)
    for way in WAYS[1:]:
        check(Irregular(), batches, strategies=[way])


def weights_are_used_outside_their_blocks():
    def penalised(model, batch):
        with torch.no_grad():
            model[1].up.weight.clamp_(-0.2, 0.2)
        late = model[2].down.weight.square().sum() if batch[0][0, 0] == 6 else 0
        if batch[0][0, 0] == 7:
            model[2].up.weight.data = model[2].up.weight.data / 2
        gate = (model[0].weight > 0).float().mean() if batch[0][0, 0] == 8 else 1
        return gate * default_loss(model, batch) + 0.1 * (model[1].down.weight.square().sum() + late)

    batches = classes(8, 5)
    for at in (1, 2, 3):
        batches[at][0][:, 0] = 5 + at
    check(tower(2), batches, loss=penalised, strategies=["shard_weights"])


def a_weight_whose_gradient_the_loss_clears_stays_whole():
    def clearing(model, batch):
        model[1].zero_grad()
        return default_loss(model, batch)

    def refusing_hooks_on_saved_tensors(model, batch):
        return clearing(model, (torch.func.grad(lambda x: x.sin().sum())(batch[0]), batch[1]))

    start, batches = tower(2), classes(8, 2)
    options = {"optimizer": sgd, "accumulate": 2, "fidelity": "exact", "strategies": ["shard_weights"]}
    for loss in clearing, refusing_hooks_on_saved_tensors:
        reference, model = copy.deepcopy(start), copy.deepcopy(start)
        for batch in batches:
            (loss(reference, batch) / 2).backward()
        sgd(reference.parameters()).step()
        with_loss(loss)(model, **options).fit(own(batches))
        assert drift(model, reference, start) < 1e-4


def what_fsdp_cannot_take_gets_ddp_or_a_reason():
    class Penalised(Trainer):
        def compute_loss(self, batch):
            inputs = batch[0].requires_grad_()
            return self.grad(self.model(inputs).sum(), inputs)[0].square().mean()

    with pytest.raises(ValueError, match="shard_weights conflicts with a loss that is differentiated twice"):
        Penalised(tower(1), strategies=["shard_weights"]).fit(own(classes(8)))
    with pytest.raises(ValueError, match="all rows of a weight"):
        Trainer(tower(1), optimizer=torch.optim.Adafactor, strategies=["shard_optimizer"]).fit(own(classes(8)))
    model, batches = tower(1), classes(8)
    reference, ours = copy.deepcopy(model), on_meta_beyond_rank_0(model)
    plain_loop(reference, batches, optimizer=torch.optim.Adafactor)
    assert "ddp" in names(Trainer(ours, optimizer=torch.optim.Adafactor, quiet=True).fit(own(batches)))
    assert drift(ours, reference, model) < 1e-3


def a_sharded_optimizer_serves_another_trainer():
    model, batches = tower(1), classes(8, 4)
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, batches, optimizer=adamw)
    options = {"optimizer": adamw(ours.parameters()), "fidelity": "exact", "quiet": True}
    first = Trainer(ours, strategies=["shard_weights", "microbatch"], **options)
    first.fit(own(batches[:2]), plan=first.plan(own(batches)[0]))
    Trainer(ours, **options).fit(own(batches[2:]))
    assert drift(ours, reference, model) < 2e-3


def a_long_batch_gets_a_sharded_plan_that_stays():
    batches = [values(rows, 256, 1)[0] for rows in [8] * 2 + [1100] + [8] * 2]
    options = {"optimizer": adamw, "tolerance": 2e-3, "exclude": ["microbatch", "checkpointing"]}
    seen = []

    class Notes(Callback):
        def on_step_end(self, trainer):
            seen.append(trainer.optimizer.state[trainer.model[0].weight]["exp_avg"].shape[0])

    _, result = check(flat(256, 12), batches, budget=17_500_000, callbacks=[Notes()], **options)
    assert seen == [256] * 2 + [256 // SIZE] * 3 and "ddp" not in names(result)


def only_rank_0_has_the_model():
    model, batches = flat(128, 10), values(4 * SIZE, count=4)
    count, held = sum(parameter.numel() for parameter in model.parameters()), []
    reference = copy.deepcopy(model)
    plain_loop(reference, batches, optimizer=adamw)

    def fit(steps):
        ours = on_meta_beyond_rank_0(model)
        callbacks = [SaveCheckpoints(FOLDER / "meta")]
        trainer = Trainer(ours, 11 * count, optimizer=adamw, fidelity="exact", callbacks=callbacks, quiet=True)
        held.append(trainer.fit(own(batches), own(batches), steps=steps, resume=FOLDER / "meta").peak_bytes)
        return trainer

    fit(2)
    trainer = fit(4)
    assert all(parameter.is_meta == bool(RANK) for parameter in trainer.model.parameters())
    assert max(held) <= 11 * count
    assert RANK or drift(trainer.model, reference, model) < 2e-3
    expected = default_loss(reference, batches[0]).item()
    assert trainer.evaluate(own(batches[:1]))["loss"] == pytest.approx(expected, rel=1e-3)
