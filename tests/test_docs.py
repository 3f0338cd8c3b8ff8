"""The README's example and the manual's samples run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import classes, tower

from lean_trainer import Trainer
from lean_trainer.strategies import _registry

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = [
    pytest.param(code, id=page.stem)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_trains(code, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_registry, "registered", dict(_registry.registered))
    model, loader = tower(2), classes(16)
    before = model[0].weight.detach().clone()
    scope = {"Trainer": Trainer, "model": model, "loader": loader, "batch": loader[0], "trainer": Trainer(model)}
    scope |= {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "val_loader": classes(8)}
    scope |= {"teacher": tower(1), "generator": tower(1, outputs=8), "critic": tower(1, outputs=1)}
    exec(code, scope)
    strategies = [scope["SaveOnHost"]()] if "SaveOnHost" in scope else []
    scope.get("Critic", Trainer)(model, strategies=strategies).fit(loader)
    assert not torch.equal(model[0].weight, before)


@pytest.mark.slow
def test_the_quickstart_learns_under_a_budget_that_the_plain_step_would_break():
    command = [
        sys.executable,
        "-c",
        "import runpy, sys; sys.path[:0] = ['.', 'examples']; runpy.run_path('examples/quickstart.py')",
        "--steps",
        "15",
    ]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    plain = float(re.search(r"plain step would take about ([\d.]+) MB", printed)[1])
    first, last, peak = map(float, re.search(r"from ([\d.]+) to ([\d.]+) in ([\d.]+) MB", printed).groups())
    assert last < first - 1
    assert peak <= 20 < plain
