"""What each process of test_ranks.py runs: `on_ranks.py FOLDER SCENARIO...`. Every rank checks its own model."""

import copy
import dataclasses
import gc
import json
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    Fault,
    Language,
    Residual,
    adamw,
    assert_untouched,
    classes,
    default_loss,
    drift,
    flat,
    peak_of,
    plain_loop,
    seed,
    sgd,
    tokens,
    tower,
    values,
    with_loss,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lean_trainer import BudgetError, Trainer
from lean_trainer._ranks.dealing import dealt
from lean_trainer._world.world import world_on
from lean_trainer.callbacks import EMA, Callback, LogJSONLines, SaveCheckpoints
from lean_trainer.strategies import Half, Microbatch, shard_weights

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WAYS = ("ddp", "shard_optimizer", "shard_weights")
FOLDER = Path(sys.argv[1])


def everyones(value):
    found = [None] * SIZE
    dist.all_gather_object(found, value)
    return found


def own(batches):
    """This rank's rows of each batch. A last batch with too few leaves some ranks without any."""

    def part(tensor):
        return tensor.tensor_split(SIZE)[RANK]

    parts = [{k: part(t) for k, t in b.items()} if isinstance(b, dict) else [part(t) for t in b] for b in batches]
    return [batch for batch in parts if len(next(iter(batch.values() if isinstance(batch, dict) else batch)))]


def check(model, batches, *, loss=default_loss, optimizer=sgd, clip_norm=None, tolerance=1e-4, budget=None, **options):
    """Against one process on the joined batches."""
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    losses = plain_loop(reference, batches, loss, optimizer, clip_norm)
    options = {"optimizer": optimizer, "clip_norm": clip_norm, "fidelity": "exact", "quiet": True} | options
    trainer = with_loss(loss)(ours, budget, **options)
    result = trainer.fit(own(batches))
    assert drift(ours, reference, model) <= tolerance, (drift(ours, reference, model), result.plan)
    assert result.losses == pytest.approx(losses, rel=tolerance)
    assert_untouched(ours)
    assert len(result.peak_bytes_by_rank) == len(result.memory._figures.ranks) == SIZE
    if SIZE > 1:
        assert len(set(everyones((str(result.plan.strategies), sum(p.sum().item() for p in ours.parameters()))))) == 1
    return trainer, result


def names(result):
    return {strategy.name for strategy in result.plan.strategies}


def uneven_labels():
    batches = [*tokens(8, 12, 64, 2), *tokens(3, 12, 64, 1), *tokens(1, 12, 64, 1)]
    batches[0]["labels"][:4, 2:] = batches[1]["labels"][4:] = -100
    for way in WAYS:
        _, result = check(
            Language(64, depth=1), batches, optimizer=adamw, clip_norm=0.1, strategies=[way], tolerance=2e-3
        )
        assert names(result) >= {way} and len(names(result) & set(WAYS)) == 1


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
    ours, reference = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, [list(map(torch.cat, zip(*batches, strict=True)))], two_heads)
    with_loss(two_heads)(ours, optimizer=sgd, accumulate=3, fidelity="exact", quiet=True).fit(own(batches))
    assert drift(ours, reference, model) < 1e-4


def gradient_hooks_see_the_joined_gradient():
    model, batches = tower(1), classes(8)
    for way in ("ddp", "shard_optimizer"):
        ours, reference = copy.deepcopy(model), copy.deepcopy(model)
        for parameter in (*ours.parameters(), *reference.parameters()):
            parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        plain_loop(reference, batches, clip_norm=0.1)
        Trainer(ours, optimizer=sgd, clip_norm=0.1, strategies=[way], quiet=True).fit(own(batches))
        assert drift(ours, reference, model) < 1e-4


def with_other_strategies():
    lossy = {"fidelity": "auto", "tolerance": 0.12, "optimizer": adamw}
    for way in WAYS:
        check(
            Language(64, depth=1),
            tokens(10, 12, 64),
            clip_norm=0.1,
            strategies=[way, Microbatch(2), "checkpointing", "chunked_loss"],
        )
        check(tower(1, 128), classes(16), strategies=[way, "half", "offload_optimizer"], **lossy)
        check(tower(1, 128), classes(16), strategies=[way, "offload_weights", "state_8bit"], **lossy)


def one_overflow_decision():
    def steep(model, batch):
        return default_loss(model, batch) * (1 if RANK else 40)

    trainer = with_loss(steep)(tower(1), strategies=["shard_weights", Half(torch.float16)], quiet=True)
    trainer.fit(own(classes(8, 8)))
    assert 0 < trainer.state.skipped < 8
    assert len(set(everyones((trainer.state.skipped, trainer.model[0].weight.sum().item())))) == 1


def a_data_loader_is_dealt():
    import torchmetrics

    model, data = tower(1), TensorDataset(*classes(4 * SIZE * 2 + 3, 1)[0])
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, DataLoader(data, 4 * SIZE, shuffle=True), epochs=2)
    seed(1 + RANK)
    nn.init.normal_(ours[0].weight) if RANK else None
    f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
    metrics = {"f1": f1, "area": torchmetrics.AUROC("multiclass", num_classes=4)}
    trainer = Trainer(ours, optimizer=sgd, fidelity="exact", metrics=metrics, quiet=True)
    assert (trainer.rank, trainer.ranks) == (RANK, SIZE)
    assert len(trainer.fit(DataLoader(data, 4, shuffle=True), epochs=2).losses) == 6
    assert drift(ours, reference, model) < 1e-4
    inputs, target = data.tensors
    expected = {"loss": default_loss(reference, data.tensors).item()}
    expected["f1"] = torchmetrics.functional.f1_score(
        reference(inputs), target, "multiclass", num_classes=4, average="macro"
    ).item()
    expected["area"] = torchmetrics.functional.auroc(reference(inputs), target, "multiclass", num_classes=4).item()
    for rows in (4, 100):
        assert trainer.evaluate(DataLoader(data, rows)) == pytest.approx(expected, rel=1e-4)
    assert len(trainer.fit(DataLoader(data, 4, sampler=DistributedSampler(data))).losses) == 3


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ([torch.tensor(number)] for number in self.numbers)

    def __len__(self):
        return len(self.numbers)


@dataclasses.dataclass
class Table:
    numbers: torch.Tensor
    seed: int
    handle: object = dataclasses.field(init=False)

    def __post_init__(self):
        self.noise = torch.full((3,), self.seed)

    def __getitem__(self, index):
        return [self.numbers[index]]

    def __len__(self):
        return len(self.numbers)


def each_sample_counts_once():
    def dealt_numbers(loader):
        share = dealt(loader, world_on(torch.device("cpu"), even_alone=True))
        numbers = [number for (batch,) in share for number in batch.tolist()]
        assert len(share) == -(-len(numbers) // 2)
        return sorted(number for each in everyones(numbers) for number in each)

    everything, mine = TensorDataset(torch.arange(14)), [*range(RANK, 14, SIZE)]
    with warnings.catch_warnings(action="error"):
        for data in (everything, Stream(range(14)), Subset(everything, mine), TensorDataset(torch.tensor(mine))):
            assert dealt_numbers(DataLoader(data, 2)) == [*range(14)]
        assert dealt_numbers(DataLoader(everything, 2, sampler=SubsetRandomSampler(mine))) == [*range(14)]
        for data in (everything, Stream(range(14))):
            assert dealt_numbers(DataLoader(data, 2, drop_last=True)) == [*range(14 - 14 % (2 * SIZE))]
        records = [{"text": str(number)} for number in mine]
        own_numbers = DataLoader(records, 2, collate_fn=lambda rows: [torch.tensor([int(row["text"]) for row in rows])])
        assert dealt_numbers(own_numbers) == [*range(14)]
        assert dealt_numbers(DataLoader(Table(torch.arange(14), RANK), 2)) == [*range(14)]
    with pytest.warns(UserWarning, match="hold different tensors"):
        assert dealt_numbers(DataLoader(Table(torch.tensor(mine), RANK), 2)) == [*range(14)]
    with pytest.warns(UserWarning, match="begin with different batches"):
        assert dealt_numbers(DataLoader(Stream(mine), 2)) == [*range(14)]
    with pytest.warns(UserWarning, match="some of the same"):
        dealt_numbers(DataLoader(Subset(everything, range(RANK, RANK + 8)), 2))


def sharded_weights_need_less_and_are_whole_for_hooks():
    model, batches, seen = flat(128, 16), values(4), []
    count = sum(parameter.numel() for parameter in model.parameters())

    class Looks(Callback):
        def on_step_end(self, trainer):
            seen.append((sum(p.sum() for p in trainer.model.parameters()), trainer.model(batches[0][0])))

    # One rank alone looks, so the others must serve it from wherever they are.
    callbacks, budget = [Looks()] * (RANK == 0), int(9.2 * count)
    trainer, result = check(model, batches, optimizer=adamw, budget=budget, tolerance=2e-3, callbacks=callbacks)
    assert "shard_weights" in names(result)
    assert max(result.peak_bytes_by_rank) <= budget
    if RANK == 0:
        assert seen[-1][0] == sum(parameter.sum() for parameter in trainer.model.parameters())
        torch.testing.assert_close(seen[-1][1], trainer.model(batches[0][0]))
    assert peak_of(lambda: trainer.fit(own(batches)), trainer.model)[0] <= budget


def a_sharded_optimizer_serves_another_trainer():
    model, batches = tower(1), classes(8, 4)
    reference, ours = copy.deepcopy(model), copy.deepcopy(model)
    plain_loop(reference, batches, optimizer=adamw)
    options = {"optimizer": adamw(ours.parameters()), "fidelity": "exact", "quiet": True}
    first = Trainer(ours, strategies=["shard_weights", "microbatch"], **options)
    first.fit(own(batches[:2]), plan=first.plan(own(batches)[0]))
    Trainer(ours, **options).fit(own(batches[2:]))
    assert drift(ours, reference, model) < 2e-3


def eleven_bytes_a_parameter():
    model, batches = flat(128, 10), values(8)
    budget = 11 * sum(parameter.numel() for parameter in model.parameters())
    _, result = check(model, batches, optimizer=adamw, budget=budget, tolerance=2e-3)
    assert "shard_optimizer" in names(result)
    assert max(result.peak_bytes_by_rank) <= budget
    assert peak_of(lambda: Trainer(model, budget, fidelity="exact", quiet=True).fit(own(batches)), model)[0] <= budget
    with pytest.raises(BudgetError, match="On rank") as refusal:
        Trainer(model, budget, fidelity="exact", strategies=["ddp"]).fit(own(batches))
    assert refusal.value.minimum_bytes > 16 / 11 * budget


def one_plan_for_different_budgets():
    _, result = check(tower(4), classes(400), budget=400_000 if RANK else None)
    assert len(names(result)) > 1


def sharded_state_stays_sharded_when_the_batches_shrink_again():
    batches = [values(rows, 512, 1)[0] for rows in [8] * 2 + [2400] + [8] * 6]
    options = {"optimizer": adamw, "tolerance": 2e-3, "exclude": ["microbatch"]}
    assert "ddp" in names(check(flat(512, 4), batches[:2], budget=20_000_000, **options)[1])
    assert "ddp" not in names(check(flat(512, 4), batches, budget=20_000_000, **options)[1])


def sharded_weights_that_the_host_cannot_hold_are_refused():
    gc.collect()
    options = {"optimizer": sgd, "accumulate": 16, "strategies": ["shard_weights"], "fidelity": "exact"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BudgetError, match=r"whatever the budget.\s+Offloading"):
        patch.setattr("lean_trainer._memory.host.host_memory", lambda: (10**10 * (RANK == 0), 10**10))
        patch.setattr("lean_trainer._memory.host.locked_bytes", lambda: 0)  # Those of earlier scenarios.
        Trainer(flat(256, 8), "100MB", **options).fit(values(4, 256, 16))


def a_second_trainer_saves_where_rank_0_has_saved_alone():
    for everyone in (False, True):
        trainer = Trainer(tower(1), quiet=True)
        trainer.fit(own(classes(8)))
        time.sleep(0.5 * (everyone and RANK == 0))
        if everyone or RANK == 0:
            trainer.save(FOLDER / "twice")
    assert torch.equal(load_file(FOLDER / "twice" / "model.safetensors")["0.weight"], trainer.model[0].weight.cpu())


def out_of_memory_on_one_rank():
    for way, where in zip((*WAYS, "shard_weights"), ("forward", "backward", "backward", "forward"), strict=True):
        fault = Fault(step=1, call=1)

        def faulty(model, batch, fault=fault, where=where):
            hidden = model[:2](batch[0])
            if RANK == SIZE - 1:
                fault.strike() if where == "forward" else hidden.register_hook(lambda _: fault.strike())
            return F.cross_entropy(model[2:](hidden), batch[1])

        check(tower(4, 32), classes(16), loss=faulty, strategies=[way], callbacks=[fault])
        assert fault.struck == (RANK == SIZE - 1)


def one_rank_stops_all():
    class Stops(Trainer):
        def on_step_end(self):
            if RANK and self.state.step == 2:
                self.ending()

    trainer = Stops(tower(1), quiet=True)
    trainer.ending = trainer.stop
    assert len(trainer.fit(own(classes(8, 5))).losses) == 2
    for ending, error in ((lambda: 1 / 0, Exception), (lambda: signal.raise_signal(signal.SIGTERM), SystemExit)):
        saving = SaveCheckpoints(FOLDER / error.__name__)
        trainer = Stops(tower(1), strategies=["shard_weights"], quiet=True, callbacks=[saving])
        trainer.ending = ending
        with pytest.raises(error, match=r"division by zero|143"):
            trainer.fit(own(classes(8, 5)))
        assert len(set(everyones(sum(parameter.sum().item() for parameter in trainer.model.parameters())))) == 1
    assert (FOLDER / "SystemExit" / "step-00000002").is_dir()


def two_optimizers_take_turns():
    from test_several_models import gan, gan_by_hand, players, reals

    model, batches = players(), reals(8, 4)
    trainer = gan(model, strategies=["shard_optimizer"], fidelity="exact", quiet=True)
    trainer.fit(own(batches))
    assert drift(trainer.model, gan_by_hand(copy.deepcopy(model), batches), model) < 1e-3


def a_gradient_penalty_rules_out_sharded_weights():
    class Penalised(Trainer):
        def compute_loss(self, batch):
            inputs = batch[0].requires_grad_()
            return self.grad(self.model(inputs).sum(), inputs)[0].square().mean()

    with pytest.raises(ValueError, match="shard_weights conflicts with a loss that is differentiated twice"):
        Penalised(tower(1), strategies=["shard_weights"]).fit(own(classes(8)))


def each_way_takes_less_of_a_card():
    model, batches, peaks = flat(2048, 24), values(8, 2048, 2), []
    for way in WAYS:
        peaks.append(check(model, batches, optimizer=adamw, strategies=[way], tolerance=2e-3)[1].peak_bytes)
        print(f"{way}: {peaks[-1] / 1e9:.2f} GB on rank {RANK}")
    assert SIZE == 1 or peaks == sorted(peaks, reverse=True)


def run_to(steps, folder, *, dropout=0.0, **fit):
    seed(0)
    model = tower(2, block=lambda width: Residual(width, nn.Dropout(dropout)))
    loader = DataLoader(TensorDataset(*classes(40, 1)[0]), 8 // SIZE, shuffle=True)
    seed(1 + RANK)
    callbacks = [SaveCheckpoints(FOLDER / folder), EMA(0.5), LogJSONLines(FOLDER / f"{folder}.jsonl")]
    strategies = ["shard_weights", "half"] if dropout else ["shard_optimizer"]
    fidelity = "standard" if dropout else "exact"
    trainer = Trainer(model, optimizer=adamw, fidelity=fidelity, strategies=strategies, callbacks=callbacks, quiet=True)
    trainer.fit(loader, loader, steps=steps, **fit)
    return trainer


def checkpoints_in_shards():
    whole = run_to(8, "whole", dropout=0.2)
    run_to(3, "cut", dropout=0.2)
    resumed = run_to(8, "cut", dropout=0.2, resume=FOLDER / "cut")
    assert drift(resumed.model, whole.model, run_to(1, "first", dropout=0.2).model) <= 1e-2 * torch.cuda.is_available()
    sizes = [path.stat().st_size for path in (FOLDER / "cut" / "step-00000008").glob("state*.safetensors")]
    assert len(sizes) == SIZE
    assert max(sizes) < 1.3 * min(sizes)
    lines = [json.loads(line) for line in (FOLDER / "cut.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "loss" in line] == [*range(1, 9)]


def leave_a_checkpoint():
    run_to(3, "moving")


def go_on_from_it():
    trainer = run_to(8, "elsewhere", resume=FOLDER / "moving")
    if RANK == 0:
        trainer.save(FOLDER / "by rank 0 alone")
    trainer.save(FOLDER / f"on-{SIZE}")
    assert (FOLDER / f"on-{SIZE}" / "model.safetensors").is_file()


def never_stop():
    run_to(8, "alone").save(FOLDER / "whole")


def a_rank_dies():
    class Dies(Callback):
        def on_step_end(self, trainer):
            if RANK and trainer.state.step == 3:
                os._exit(9) if os.environ["DEATH"] == "exit" else time.sleep(600)

    way, callbacks = WAYS[2 * (os.environ["DEATH"] == "exit")], [SaveCheckpoints(FOLDER / "dying", 2), Dies()]
    Trainer(tower(1), strategies=[way], callbacks=callbacks, quiet=True).fit(own(classes(8, 9)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The memory report lacks")
    if os.environ.get("PRETEND_CARD"):
        from conftest import pretend

        pretend(pytest.MonkeyPatch())
    shard_weights._FEWEST_ELEMENTS["cuda"] = shard_weights._FEWEST_ELEMENTS["cpu"]  # These models are tiny.
    failed = False
    for scenario in sys.argv[2:]:
        seed(0)
        try:
            globals()[scenario]()
            sys.stdout.write(f"rank {RANK} of {SIZE} passed {scenario}\n")
        except Exception:
            failed = True
            sys.stdout.write(f"rank {RANK} failed {scenario}\n{traceback.format_exc()}")
        sys.stdout.flush()
    sys.exit(failed)
