"""What is on the disk: checkpoints after faults and signals, and the files of `save`."""

import copy
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model
from support import Language, assert_same_bits, classes, seed, tokens, tower
from torch import nn

from lean_trainer import Trainer
from lean_trainer.callbacks import EMA, Callback, EarlyStopping, SaveCheckpoints


def train(folder, model=None, *callbacks, every=2, keep=2, **fit):
    seed()
    model, batches = model or tower(1), classes(4, 10)
    trainer = Trainer(model, callbacks=[SaveCheckpoints(folder, every, keep), *callbacks])
    return trainer, trainer.fit(batches, **fit)


def steps_in(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step-*"))


def test_the_newest_are_kept_and_another_runs_are_set_aside(tmp_path):
    train(tmp_path, steps=7, keep=3)
    assert steps_in(tmp_path) == [4, 6, 7]
    with pytest.warns(UserWarning, match="earlier-1"):
        train(tmp_path, steps=4)
    assert (steps_in(tmp_path), steps_in(tmp_path / "earlier-1")) == ([2, 4], [4, 6, 7])
    with pytest.warns(UserWarning, match="earlier-2"):
        train(tmp_path, resume=tmp_path / "earlier-1")
    assert (steps_in(tmp_path), steps_in(tmp_path / "earlier-2")) == ([8, 10], [2, 4])


def test_only_what_trains_is_stored_and_the_rest_is_recognised(tmp_path):
    def model():
        seed()
        return nn.Sequential(tower(2, width=64, outputs=8).requires_grad_(False), nn.Linear(8, 4))

    class Nudge(Callback):
        def on_step_end(self, trainer):
            trainer.model[0][0].bias.data += 0.01

    trainer = Trainer(
        model(), strategies=["half"], callbacks=[SaveCheckpoints(tmp_path), EMA(), EarlyStopping(), Nudge()]
    )
    trainer.fit(classes(4), classes(4))
    (checkpoint,) = tmp_path.iterdir()
    assert load_file(checkpoint / "model.safetensors").keys() == {"0.0.bias", "1.weight", "1.bias"}
    assert sum(path.stat().st_size for path in checkpoint.iterdir()) < 40_000
    Trainer(resumed := model()).fit(classes(4), resume=tmp_path)
    assert_same_bits(resumed, trainer.model)
    (other := model())[0][1].up.weight.data[3, 5] += 1e-3
    with pytest.raises(ValueError, match=r"another model: its frozen 0\.1\.up\.weight"):
        Trainer(other).fit(classes(4), resume=tmp_path)


def flip(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "truncated": lambda path: os.truncate(path / "model.safetensors", 100),
    "checksum": lambda path: flip(path / "state.safetensors"),
    "state.json is missing": lambda path: (path / "state.json").unlink(),
    "checkpoint.json is truncated": lambda path: os.truncate(path / "checkpoint.json", 20),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, cause):
    whole, _ = train(tmp_path, steps=6)
    DAMAGES[cause](tmp_path / "step-00000006")
    with pytest.warns(UserWarning, match=f"{cause}.*step-00000004"):
        resumed, result = train(tmp_path, steps=6, resume=tmp_path)
    assert len(result.losses) == 2
    assert_same_bits(resumed.model, whole.model)
    for path in tmp_path.glob("step-*"):
        DAMAGES[cause](path)
    with pytest.raises(ValueError, match=f"{cause}.*no whole one"):
        train(tmp_path, resume=tmp_path)


def test_checkpoints_that_do_not_suit_are_refused_and_change_nothing(tmp_path):
    train(run := tmp_path / "run", steps=2)
    (foreign := tmp_path / "foreign").mkdir()
    torch.save(tower(1).state_dict(), foreign / "model.pt")
    cases = [
        (tower(2), {}, run, "another model: it has 2.weight"),
        (tower(1, width=8), {}, run, r"another model: its 0.weight has the shape \(16, 8\)"),
        (tower(1), {"optimizer": "sgd"}, run, "trained with AdamW, and this run has SGD"),
        (tower(1), {}, foreign, "model.pt, which is not a lean_trainer checkpoint"),
        (tower(1), {}, foreign / "model.pt", "is a file"),
        (tower(1), {}, run / "step-2", "no checkpoint"),
        (tower(1), {}, None, "version 3, which is newer.*Upgrade"),
    ]
    for model, options, resume, message in cases:
        if resume is None:
            manifest = run / "step-00000002" / "checkpoint.json"
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
        before, trainer = copy.deepcopy(model), Trainer(model, **options)
        with pytest.raises(ValueError, match=message):
            trainer.fit(classes(4), resume=resume or run)
        assert_same_bits(model, before)
        assert trainer.state.step == 0


def test_a_state_that_would_need_pickle_is_refused_at_once(tmp_path):
    class Keeps(Callback):
        def state_dict(self):
            return {"function": print}

        def load_state_dict(self, state):
            pass

    with pytest.raises(TypeError, match="state_dict of Keeps holds a builtin_function"):
        train(tmp_path, None, Keeps(), every=100)


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class Fills(Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 3:
                monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match="the disk is full"):
        train(tmp_path, None, Fills(), keep=1)
    monkeypatch.undo()
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000002"]
    assert len(train(tmp_path, resume=tmp_path)[1].losses) == 8


KILLED = """
import os, sys, time, torch
from lean_trainer import Trainer
from lean_trainer.callbacks import Callback, SaveCheckpoints
from support import classes, seed, tower

class Stalls(Callback):
    def on_step_end(self, trainer):
        if trainer.state.step == 3:
            os.fsync = lambda handle: (print("writing", flush=True), time.sleep(60))

seed()
model, batches = tower(1), classes(4, 10)
Trainer(model, callbacks=[SaveCheckpoints(sys.argv[1], 2, keep=1), Stalls()], device="cpu", quiet=True).fit(batches)
"""


def test_a_process_is_killed_while_it_saves(tmp_path):
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent), *sys.path])}
    command = [sys.executable, "-c", KILLED, str(tmp_path / "run")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout.readline() == "writing\n"
        process.kill()
    assert len(list((tmp_path / "run").iterdir())) == 2
    resumed, result = train(tmp_path / "run", resume=tmp_path / "run")
    assert len(result.losses) == 8
    assert_same_bits(resumed.model, train(tmp_path / "whole")[0].model)
    assert len(list((tmp_path / "run").iterdir())) == 2


@pytest.mark.parametrize("moment", ["step", "validation"])
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_on_a_signal_the_step_finishes_and_is_saved(tmp_path, number, error, moment):
    class Signalled(Trainer):
        armed = False

        def compute_loss(self, batch):
            if self.armed and (self.state.step, self.model.training) == ((2, True) if moment == "step" else (3, False)):
                self.armed = False
                signal.raise_signal(number)
            return super().compute_loss(batch)

    def run(armed=False, **fit):
        seed()
        trainer = Signalled(
            tower(1),
            scheduler={"name": "plateau", "patience": 0, "threshold": 0.9},
            callbacks=[SaveCheckpoints(tmp_path)] * armed,
        )
        trainer.armed = armed
        return trainer, trainer.fit(classes(4), classes(4), epochs=3, **fit)

    handler = signal.getsignal(number)
    with pytest.raises(error):
        run(armed=True)
    assert signal.getsignal(number) is handler
    assert steps_in(tmp_path) == [3]
    (resumed, result), (whole, expected) = run(resume=tmp_path), run()
    assert result.losses == expected.losses[3:]
    assert resumed.state == whole.state
    assert_same_bits(resumed.model, whole.model)


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_save_writes_the_weights_as_they_arrived(tmp_path, each_device, in_a_hook):
    class Saving(Trainer):
        def on_step_end(self):
            self.save(tmp_path)

    model, batches = Language(), tokens(4)
    reference = copy.deepcopy(model)
    Trainer(reference, strategies=["half"]).fit(batches)
    trainer = (Saving if in_a_hook else Trainer)(model, strategies=["half"])
    trainer.fit(batches)
    if not in_a_hook:
        trainer.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    load_model(loaded := Language(), tmp_path / "model.safetensors")
    assert_same_bits(loaded, model)
    assert torch.cuda.is_available() or torch.equal(model.head.weight, reference.head.weight)


@pytest.mark.parametrize("adapter", [False, True])
def test_what_save_writes_opens_with_the_models_own_library(tmp_path, adapter):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    fresh, batches = copy.deepcopy(base), tokens(2, 6, vocabulary=64)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])) if adapter else base
    trainer = Trainer(model, lr=1e-2, strategies=["checkpointing"])
    trainer.fit(batches)
    (tmp_path / "README.md").write_text("My own notes.")
    trainer.save(tmp_path)
    assert "My own notes." in (tmp_path / "README.md").read_text()
    loaded = peft.PeftModel.from_pretrained(fresh, tmp_path) if adapter else type(base).from_pretrained(tmp_path)
    assert loaded.config.use_cache
    torch.testing.assert_close(loaded(**batches[0]).logits, next(trainer.predict(batches)).logits)
