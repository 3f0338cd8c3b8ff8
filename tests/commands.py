"""Runs the command line in this process, in a folder with a user's own module."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from internals import main

ROOT = Path(__file__).resolve().parents[1]
MINE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lean_trainer import Trainer
from lean_trainer.callbacks import Callback

seen = {}


def net(width: int = 8, classes=3):
    seen["model"] = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, classes))
    return seen["model"]


def samples(rows=24):
    return TensorDataset(torch.randn(rows, 4), torch.randint(3, (rows,)))


def data(form="loader", batch_size=6):
    loader = DataLoader(samples(), batch_size)
    batches = seen["batches"] = list(loader)
    return {
        "loader": loader,
        "list": batches,
        "two batches": batches[:2],
        "tuple of two batches": tuple(map(tuple, batches[:2])),
        "generator": iter(batches),
        "pair": (loader, loader),
        "three": (loader, loader, loader),
        "pair of lists": (batches, batches[:1]),
        "pair without validation": (loader, None),
        "mapping": {"train": loader, "val": batches, "classes": 5},
        "one batch": tuple(batches[0]),
        "splits": {"training_set": loader},
    }.get(form)


def from_file(path):
    return open(path)


def broken():
    return {}["colour"]


def squared(output, target, scale=1.0):
    return scale * output.square().mean()


class Own(Trainer):
    def __init__(self, model, *, factor=1.0, accumulate=2, **options):
        super().__init__(model, accumulate=accumulate, **options)
        self.factor = factor

    def compute_loss(self, batch):
        return self.factor * super().compute_loss(batch)


class Spy(Callback):
    def __init__(self, word: str = "", flag: bool = True, count: int = 0, fail_at=0, anything=None):
        seen["arguments"] = {"word": word, "flag": flag, "count": count, "anything": anything}
        self.fail_at = fail_at

    def on_step_end(self, trainer):
        seen["trainer"] = trainer
        seen.setdefault("losses", []).append(trainer.state.loss)
        if trainer.state.step == self.fail_at:
            raise KeyboardInterrupt
"""
RECIPE = """\
model:
  _target_: mine.net
  width: 8
data:
  _target_: mine.data
callbacks:
  - _target_: mine.Spy
"""


@dataclass
class Command:
    folder: Path
    capture: pytest.CaptureFixture

    def __call__(self, *words):
        """What it printed."""
        self.seen.clear()
        status = main([str(word) for word in words])
        printed = self.capture.readouterr()
        assert status == 0, printed.err
        return printed.out

    def error(self, *words):
        status = main([str(word) for word in words])
        message = self.capture.readouterr().err
        assert status == 1
        assert "Traceback" not in message
        assert len(message) < 1200
        return message

    def write(self, name, text, encoding="utf-8"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    @property
    def seen(self):
        return getattr(sys.modules.get("mine"), "seen", {})


@pytest.fixture(name="command")
def command_fixture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # As under the console script.
    command = Command(tmp_path, capsys)
    command.write("mine.py", MINE)
    command.write("r.yaml", RECIPE)
    yield command
    sys.modules.pop("mine", None)
