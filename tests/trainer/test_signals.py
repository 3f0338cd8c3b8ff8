"""A signal ends the run at once where no step is half done, and what it saves resumes to the plain loop's result."""

import copy
import os
import signal
import subprocess
import sys

import pytest
import torch
from internals import INDUCTOR
from support import Residual, assert_same_bits, classes, default_loss, plain_loop, seed, sgd, tower
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback, SaveCheckpoints


def stall(number=signal.SIGTERM):
    signal.raise_signal(number)
    pytest.fail("the run went on waiting")


def chancy():
    return tower(1, block=lambda w: Residual(w, nn.Sequential(nn.BatchNorm1d(4 * w), nn.Dropout(0.2))))


def fit(model, loader, folder, held_out=None, *, kind=Trainer, **options):
    trainer = kind(model, optimizer=sgd, quiet=True, callbacks=[SaveCheckpoints(folder)])
    seed(1)
    return trainer.fit(loader, held_out, epochs=2, **options)


def check_saved(folder, step, start, make_loader):
    assert [path.name for path in folder.iterdir()] == [f"step-{step:08}"]
    reference, resumed = copy.deepcopy(start), copy.deepcopy(start)
    plain_loop(reference, make_loader(), epochs=2)
    fit(resumed, make_loader(), folder, resume=folder)
    assert_same_bits(resumed, reference)


def sticking(at):
    class Sticking(Dataset):
        reads = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            Sticking.reads += 1
            noise = torch.rand(8)
            if Sticking.reads == at:
                stall()
            return noise + index / 12, index % 4

    return DataLoader(Sticking(), 4, shuffle=True)


class KeepsItsPlace:
    def __init__(self, at):
        self.at, self.place, self.reads = at, 0, 0

    def __iter__(self):
        while self.place < 3:
            self.place, self.reads = self.place + 1, self.reads + 1
            if self.at and self.reads == (self.at + 3) // 4:
                stall()
            yield torch.rand(4, 8) + self.place, torch.arange(4)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("make_loader", [sticking, KeepsItsPlace])
@pytest.mark.parametrize(("read", "step"), [(10, 2), (14, 3), (19, 4)])
def test_while_the_loader_is_stuck(tmp_path, make_loader, read, step):
    start = chancy()
    with pytest.raises(SystemExit, match="143"):
        fit(copy.deepcopy(start), make_loader(read), tmp_path)
    check_saved(tmp_path, step, start, lambda: make_loader(None))


@pytest.mark.parametrize("step", [2, 3])
def test_while_a_plan_is_sought(tmp_path, step):
    class Replanning(Trainer):
        def on_step_end(self):
            if self.state.step == step:
                self.model[0].eval()

        def compute_loss(self, batch):
            loss = default_loss(self.model, batch)
            if self.state.step == step:
                stall(signal.SIGINT)
            return loss

    start = chancy()
    with pytest.raises(KeyboardInterrupt):
        fit(copy.deepcopy(start), sticking(None), tmp_path, kind=Replanning)
    check_saved(tmp_path, step, start, lambda: sticking(None))


def test_the_model_comes_back_from_the_first_plan_as_it_arrived():
    class Stalling(Trainer):
        def compute_loss(self, batch):
            default_loss(self.model, batch)
            stall()

    start = chancy().eval()
    model = copy.deepcopy(start)
    with pytest.raises(SystemExit):
        Stalling(model, strategies=["half"]).fit(classes())
    assert_same_bits(model, start)
    assert not model.training


def test_while_code_is_compiled(monkeypatch):
    monkeypatch.setattr(INDUCTOR, lambda *arguments, **options: stall())
    start = tower(2)
    model = copy.deepcopy(start)
    with pytest.raises(SystemExit):
        Trainer(model, strategies=["compile"], quiet=True).fit(classes())
    assert_same_bits(model, start)


@pytest.mark.parametrize("where", ["loader", "loss"])
def test_while_validation_runs(tmp_path, where):
    class Stalling(Trainer):
        def compute_loss(self, batch):
            if where == "loss" and not self.model.training:
                stall()
            return default_loss(self.model, batch)

    start = chancy()
    with pytest.raises(SystemExit):
        fit(copy.deepcopy(start), sticking(None), tmp_path, sticking(6), kind=Stalling)
    check_saved(tmp_path, 3, start, lambda: sticking(None))


def test_stuck_workers_are_ended(tmp_path):
    class Stuck(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            os.kill(os.getppid(), signal.SIGTERM)
            signal.pause()

    loader = DataLoader(Stuck(), 4, num_workers=1, persistent_workers=True)
    with pytest.raises(SystemExit):
        fit(chancy(), loader, tmp_path)
    assert loader._iterator is None


@pytest.mark.parametrize(("second", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_the_second_signal_ends_a_stuck_hook(second, error):
    class Stuck(Callback):
        def on_step_end(self, trainer):
            signal.raise_signal(signal.SIGTERM)
            stall(second)

    trainer = Trainer(tower(1), callbacks=[Stuck()], quiet=True)
    with pytest.raises(error):
        trainer.fit(classes())
    assert trainer.state.step == 1


DEAF = """
import os, signal, threading
from lean_trainer.trainer import interrupts

def signal_twice():
    blocked.wait()
    for _ in range(2):
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

interrupts._GRACE_SECONDS, blocked = 0.01, threading.Event()
with interrupts.Interrupts().held_back():
    signal.signal(signal.SIGTERM, lambda *_: None)  # As inside a collective, the run's handler is never called.
    threading.Thread(target=signal_twice).start()
    blocked.set()
    threading.Event().wait()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_the_second_sigterm_ends_a_process_whose_handler_cannot_run():
    assert subprocess.run([sys.executable, "-c", DEAF], timeout=120, check=False).returncode == 143
