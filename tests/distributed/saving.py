"""Scenarios that save, resume and fail."""

import copy
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.ranks import FOLDER, RANK, SIZE, WAYS, check, everyones, names, own
from safetensors.torch import load_file, save_file
from support import (
    Fault,
    Residual,
    adamw,
    classes,
    drift,
    seed,
    sgd,
    tower,
)
from torch import nn
from torch.utils.data import (
    DataLoader,
    TensorDataset,
)

from lean_trainer import Trainer
from lean_trainer.callbacks import EMA, Callback, EarlyStopping, LogJSONLines, SaveCheckpoints


def a_second_trainer_saves_where_rank_0_has_saved_alone():
    for everyone in (False, True):
        trainer = Trainer(tower(1), quiet=True)
        trainer.fit(own(classes(8)))
        time.sleep(0.5 * (everyone and RANK == 0))
        if everyone or RANK == 0:
            trainer.save(FOLDER / "twice")
    assert torch.equal(load_file(FOLDER / "twice" / "model.safetensors")["0.weight"], trainer.model[0].weight.cpu())


def sharded_weights_and_their_copies_are_saved_from_a_hook():
    class Saves(Callback):
        def on_step_end(self, trainer):
            trainer.save(FOLDER / "in a hook")
            saved.append((load_file(FOLDER / "in a hook" / "model.safetensors"), average.state_dict()))
            saved[-1] = copy.deepcopy(saved[-1])
            dist.barrier()

    model, batches, found = tower(1, 18), classes(8, 2), []
    for way in ("ddp", "shard_weights"):
        saved, average = [], EMA(0.5, validate=True)
        callbacks = [Saves(), average, EarlyStopping()]
        options = {"optimizer": sgd, "fidelity": "exact", "callbacks": callbacks, "quiet": True}
        trainer = Trainer(copy.deepcopy(model), strategies=[way], **options)
        trainer.fit(own(batches), own(batches), val_every=1)
        found.append((saved, average.state_dict(), trainer.model.state_dict()))
    torch.testing.assert_close(*found, check_device=False)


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
        save_file(trainer.callbacks[1].state_dict(), FOLDER / f"average-on-{SIZE}")
        trainer.save(FOLDER / "by rank 0 alone")
    trainer.save(FOLDER / f"on-{SIZE}")
    assert (FOLDER / f"on-{SIZE}" / "model.safetensors").is_file()


def never_stop():
    trainer = run_to(8, "alone")
    trainer.save(FOLDER / "whole")
    save_file(trainer.callbacks[1].state_dict(), FOLDER / "average-whole")


def a_checkpoint_of_version_1_goes_on():
    """It is of two ranks under `shard_weights`, with whole parameters' state in each rank's file."""

    def fit(**options):
        seed(0)
        model, average = nn.Sequential(nn.Linear(8, 17), nn.Tanh(), nn.Linear(17, 8)), EMA(0.5)
        trainer = Trainer(model, optimizer="adamw", lr=1e-2, fidelity="exact", callbacks=[average], quiet=True)
        result = trainer.fit(DataLoader(TensorDataset(inputs, inputs.cos()), 4 // SIZE), **options)
        return names(result), (model.state_dict(), average.state_dict())

    inputs = torch.arange(24 * 8.0).view(24, 8).sin()
    used, found = fit(resume=Path(__file__).parents[1] / "stored" / "checkpoints" / "two-ranks")
    torch.testing.assert_close(found, fit()[1])
    assert ("shard_weights" in used) == (SIZE == 2)


def a_rank_dies():
    class Dies(Callback):
        def on_step_end(self, trainer):
            if RANK and trainer.state.step == 3:
                os._exit(9) if os.environ["DEATH"] == "exit" else time.sleep(600)

    way, callbacks = WAYS[2 * (os.environ["DEATH"] == "exit")], [SaveCheckpoints(FOLDER / "dying", 2), Dies()]
    Trainer(tower(1), strategies=[way], callbacks=callbacks, quiet=True).fit(own(classes(8, 9)))
