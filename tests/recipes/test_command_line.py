"""A recipe trains as the same call from Python does, and says what is wrong with one that cannot."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from commands import RECIPE, ROOT, command_fixture  # noqa: F401
from internals import main, targets
from launching import torchrun
from safetensors.torch import load_file

import lean_trainer
from lean_trainer.callbacks import EMA, EarlyStopping, LogJSONLines

SAVING = "callbacks.1={name: save_checkpoints, folder: my run, every: 2}"


def plain_losses(command, optimizer, loss=F.cross_entropy, seed=0):
    torch.manual_seed(seed)
    batches, model, losses = command.seen["batches"], sys.modules["mine"].net(), []
    optimizer = optimizer(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        (value := loss(model(x), y)).backward()
        optimizer.step()
        losses.append(value.item())
    return losses


@pytest.mark.parametrize(
    "optimizer",
    [
        ["optimizer={name: sgd, momentum: 0.9}", "lr=0.1"],
        ["optimizer={_target_: torch.optim.SGD, _partial_: true, momentum: 0.9, lr: 0.1}"],
        ["optimizer=adamw", "optimizer._target_=torch.optim.SGD", "optimizer.momentum=0.9", "lr=0.1"],
    ],
)
def test_a_recipe_trains_as_the_plain_loop_does(command, optimizer):
    command("run", "r.yaml", "seed=3", "fidelity=exact", "loss={name: cross_entropy, weight: [1, 2, 3]}", *optimizer)
    loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    assert command.seen["losses"] == plain_losses(command, lambda p: torch.optim.SGD(p, 0.1, 0.9), loss, seed=3)
    assert {path.name for path in command.folder.iterdir()} <= {"mine.py", "r.yaml", "__pycache__"}


def test_a_loss_of_the_users_own(command):
    for loss, scale in {"mine.squared": 1, "{_target_: mine.squared, scale: 3}": 3}.items():
        command("run", "r.yaml", f"loss={loss}", "steps=1")
        expected = plain_losses(command, torch.optim.AdamW, lambda out, _, scale=scale: scale * out.square().mean())
        assert command.seen["losses"] == pytest.approx(expected[:1])


def test_every_loss_of_torch_has_a_name():
    names = targets._losses()
    assert (names["mse"], names["l1"]) == (torch.nn.MSELoss, torch.nn.L1Loss)
    assert set(names.values()) == {kind for name, kind in vars(torch.nn).items() if name.endswith("Loss")}


def test_a_subclass_takes_its_own_arguments_and_keeps_its_defaults(command):
    command("run", "r.yaml", "trainer=mine.Own")
    once = list(command.seen["losses"])
    command("run", "r.yaml", "trainer=mine.Own", "trainer.factor=2")
    assert len(once) == 2
    assert command.seen["losses"][0] == pytest.approx(2 * once[0])


def test_every_part_by_name_or_by_target(command):
    more = """\
  - ema
  - {name: EarlyStopping, patience: 5}
  - {name: log_json_lines, path: log.jsonl}
strategies: [{name: microbatch, rows: 2}, {name: autocast, dtype: bf16}]
scheduler:
  scheduler: {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 1, gamma: 0.5}
  interval: epoch
metrics: {right: accuracy, size: mine.squared}
val_loader:
  _target_: torch.utils.data.DataLoader
  _args_: [{_target_: mine.samples, _args_: [10]}, 5]
"""
    printed = command("run", command.write("r.yaml", RECIPE + more))
    trainer = command.seen["trainer"]
    assert list(map(type, trainer.callbacks[1:])) == [EMA, EarlyStopping, LogJSONLines]
    assert re.search(r"autocast.*bf16", printed) and "up to 2 rows" in printed
    assert trainer.optimizer.param_groups[0]["lr"] == 5e-5
    assert {"val_right", "val_size"} <= trainer.state.metrics.keys()


@pytest.mark.parametrize(
    ("form", "steps", "validates"),
    [
        ("two batches", 2, False),
        ("tuple of two batches", 2, False),
        ("generator", 4, False),
        ("pair", 4, True),
        ("pair of lists", 4, True),
        ("pair without validation", 4, False),
    ],
)
def test_the_forms_of_data(command, form, steps, validates):
    printed = command("run", "r.yaml", f"data.form={form}")
    assert (len(command.seen["losses"]), "val_loss" in printed) == (steps, validates)


def test_the_model_takes_a_value_from_the_data_and_accuracy_is_right(command):
    command("run", "r.yaml", "data.form=mapping", "model.classes={_from_: data.classes}", "metrics=accuracy")
    x, y = map(torch.cat, zip(*command.seen["batches"], strict=True))
    output = command.seen["model"](x)
    assert output.shape[1] == 5
    assert command.seen["trainer"].state.metrics["val_accuracy"] == pytest.approx((output.argmax(1) == y).sum() / 24)


def test_no_is_a_word_or_a_truth_as_its_argument_wants(command):
    command.write("r.yaml", RECIPE + "    word: no\n    flag: no\n    count: '3'\n    anything: no\nsteps: 1\n")
    with pytest.warns(UserWarning, match="line 11: callbacks.0.anything: no is read as false"):
        command("run", "r.yaml")
    assert command.seen["arguments"] == {"word": "no", "flag": False, "count": 3, "anything": False}


def test_a_stopped_run_has_its_recipe_and_its_plan(command, capsys):
    assert main(["run", "r.yaml", SAVING, "callbacks.0.fail_at=1", "strategies=[{name: microbatch, rows: 3}]"]) == 130
    assert {path.name for path in Path("my run").iterdir()} == {"recipe.yaml", "plan.json", "plan.txt"}
    assert Path("my run/plan.txt").read_text() in capsys.readouterr().out
    assert json.loads(Path("my run/plan.json").read_text())["strategies"] == ["microbatch"]
    assert "up to 3 rows" in command("run", "r.yaml", "plan=my run/plan.json")
    assert "rule out the plan" in command.error("run", "r.yaml", "plan=my run", "exclude=microbatch")
    Path("my run/plan.json").write_text('{"format": "lean_trainer plan", "version": 2}')
    assert "newer version 2" in command.error("run", "r.yaml", "plan=my run")


def test_the_saved_recipe_runs_again_as_it_is_and_resumes(command, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "swordfish")
    words = ["callbacks.0.word=no", "callbacks.0.anything={a: '1e-4', b: '\\${x}', token: '${oc.env:MY_TOKEN}'}"]
    command("run", "r.yaml", SAVING, "lr=0.1", "epochs=2", "model.width=${epochs}", *words)
    first, text = dict(command.seen), Path("my run/recipe.yaml").read_text()
    assert first["arguments"]["anything"] == {"a": "1e-4", "b": "${x}", "token": "swordfish"}
    assert (yaml.safe_load(text)["version"], yaml.safe_load(text)["model"]["width"]) == (1, 2)
    assert "swordfish" not in text
    with pytest.warns(UserWarning, match="does not go on from"):
        command("run", "my run/recipe.yaml")
    assert (command.seen["losses"], command.seen["arguments"]) == (first["losses"], first["arguments"])
    assert "smallest budget" in command.error("run", "my run", "budget=1100", "model.width=99")
    assert Path("my run/recipe.yaml").read_text() == text
    assert "at step 8" in command("run", "my run", "resume=true", "epochs=3")
    assert Path("my run/recipe-earlier-1.yaml").read_text() == text
    assert sorted(path.name for path in Path("my run").glob("step-*")) == ["step-00000010", "step-00000012"]


def test_the_output_has_the_model_and_the_report_and_spares_the_users_recipe(command):
    command("run", command.write("recipe.yaml", RECIPE), "output=.", "--html", "pages/a.html", "steps=2")
    torch.testing.assert_close(load_file("model/model.safetensors"), dict(command.seen["model"].state_dict()))
    assert Path("recipe.yaml").read_text() == RECIPE
    assert yaml.safe_load(Path("recipe-resolved.yaml").read_text())["steps"] == 2
    assert "<html" in Path("memory.html").read_text(encoding="utf-8")
    assert Path("pages/a.html").read_bytes() == Path("memory.html").read_bytes()


def test_plan_prints_the_plan_and_the_report_and_trains_nothing(command):
    printed = command("plan", "r.yaml", SAVING, "output=out", "budget=1MB", "--html", "plan.html")
    assert printed.count("Plan for 1.00 MB") == 1
    assert "optimizer state" in printed.lower()
    assert "<html" in Path("plan.html").read_text(encoding="utf-8")
    assert "losses" not in command.seen
    assert not Path("my run").exists() and not Path("out").exists()


@pytest.mark.parametrize("verb", ["run", "plan"])
def test_a_budget_that_is_too_small_names_one_that_works(command, verb):
    message = command.error(verb, "r.yaml", "data.batch_size=24", "budget=2kB", "model.width=64", "fidelity=exact")
    assert "r.yaml, on the command line: budget: No plan fits" in message
    command(
        "run",
        "r.yaml",
        re.search(r"add (budget=\S+)", message)[1],
        "data.batch_size=24",
        "model.width=64",
        "fidelity=exact",
    )


FAULTS = {
    "model.widht=4": "model.widht: net takes no argument 'widht'. Did you mean 'width'",
    "model.width=wide": "model.width: Expected a whole number, not 'wide'",
    "model._target_=mine.nett": "mine has no 'nett'. Did you mean 'net'",
    "model._target_=mien.net": "'mien' is not installed.*Did you mean 'mine'",
    "model._target_=mine.seen": "is a dict. Name a function",
    "model._target_=mine.py:net": "has no .py in it",
    "loss=kl": "Did you mean 'kl_div'",
    "model._target_=net": "no dotted path",
    "model._parital_=true": "Did you mean '_partial_'",
    "model={_target_: torch.nn.Linear, in_features: 4}": "Linear needs 'out_features'",
    "model={_target_: mine.samples}": "Return a torch.nn.Module",
    "model.classes={_from_: data.classes}": "The data has no 'classes'",
    "model.classes={_from_: model.classes}": "leads back to itself",
    "data={_target_: mine.samples}": "data: It gave a TensorDataset.*DataLoader",
    "data.form=none at all": "line 4: data: It gave None. Return a loader",
    "data.form=one batch": "two tensors, which is one batch",
    "data.form=three": "tuple of loaders, 3 in all. Return",
    "data={_target_: mine.from_file, path: ./mien.py}": "data.path: There is no file 'mien.py'.*Did you mean 'mine.py'",
    "val_every=1": "val_every: .*Add val_loader to the recipe",
    "trainer=mine:Spy": "no subclass",
    "data.form=splits": "without 'train'",
    "trainer={_target_: mine.Own, factr: 2}": "trainer.factr: .*Did you mean 'factor'",
    "optimizer={nmae: sgd}": "Did you mean 'name'",
    "trainer=mine.Spy": "no subclass",
    "loss=cross_entrpy": "loss: Unknown loss.*Did you mean 'cross_entropy'",
    "optimizer=adamww": "Did you mean 'adamw'",
    "optimizer.weight_decy=1": "optimizer.weight_decy: .*Did you mean 'weight_decay'",
    "optimizer.weight_decay=much": "optimizer.weight_decay: Expected a number",
    "scheduler=cosin": "scheduler: .*Did you mean 'cosine'",
    "scheduler.warmup=3": "scheduler: Expected a name",
    "callbacks=[{name: ema, decy: 0.9}]": "callbacks.0.decy: .*Did you mean 'decay'",
    "callbacks=[{name: ema, decay: 2}]": "callbacks.0: decay=2 must be below 1",
    "callbacks=save_checkpoints": "SaveCheckpoints needs 'folder'",
    "strategies=halve": "Did you mean 'half'",
    "exclude=halve": "exclude.0: .*Did you mean 'half'",
    "budget=12": 'budget: .*"12GB"',
    "steps=0": "command line: steps: steps=0 must be at least 1",
    "device=tpu": "device: .*not supported",
    "resume=true": "saves no checkpoints",
    "plan=mine.py": "plan: mine.py is not a whole plan",
    "output=mine.py": "Cannot write.*mine.py",
}


def test_a_fault_in_what_a_recipe_names(command):
    for override, expected in FAULTS.items():
        message = command.error("run", "r.yaml", override)
        assert re.search(expected, message) and "r.yaml" in message, override


def test_nothing_is_built_until_every_call_has_been_checked(command):
    command.error("run", "r.yaml", "callbacks.0.wrod=a")
    assert command.seen == {}


def test_an_exception_in_the_users_code_shows_its_line(command, capsys):
    message = command.error("run", "r.yaml", "data=mine.broken")
    assert re.search(r"data: KeyError: 'colour'\n.*mine.py\", line \d+, in broken\n.*return \{\}", message)
    assert main(["run", "r.yaml", "data=mine.broken", "--traceback"]) == 1
    assert "Traceback" in capsys.readouterr().err


def test_ls_and_cp(command):
    names = sorted(path.stem for path in ROOT.glob("recipes/*.yaml"))
    assert [line.split()[0] for line in command("ls").splitlines()] == names
    for words, path in {
        (): "quickstart.yaml",
        ("my runs/",): "my runs/quickstart.yaml",
        ("r.yaml", "-f"): "r.yaml",
    }.items():
        command("cp", "quickstart", *words)
        assert Path(path).read_bytes() == (ROOT / "recipes/quickstart.yaml").read_bytes()
    with pytest.warns(UserWarning, match="For your own copy, name quickstart.yaml"):
        command.error("run", "quickstart", "stpes=1")
    assert "--force" in command.error("cp", "quickstart")
    assert "Did you mean 'causal_lm'" in command.error("cp", "casual_lm")


def test_a_wrong_command_or_option_gets_a_hint(capsys):
    for words, hint in {
        "rnu": "'run'",
        "quickstart": "run quickstart",
        "run quickstart --steps 5": "steps=VALUE",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            main(words.split())
        assert hint in capsys.readouterr().err


def test_help_ls_cp_and_a_faulty_recipe_import_no_torch(tmp_path):
    code = f"""
import contextlib, sys
sys.path.insert(0, {str(ROOT)!r})
from lean_trainer._recipes.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert [main(words.split()) for words in ("ls", "cp quickstart", "run quickstart stpes=1")] == [0, 0, 1]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)


def test_the_packages_names_are_there_on_first_use(monkeypatch):
    for name in ("Trainer", "strategies", "callbacks"):
        monkeypatch.delitem(vars(lean_trainer), name, raising=False)
        assert name in dir(lean_trainer)
        assert getattr(lean_trainer, name).__name__.endswith(name)
    exec("from lean_trainer import *", scope := {})
    assert scope.keys() > set(lean_trainer.__all__)
    assert not hasattr(lean_trainer, "Trainee")


@pytest.mark.slow
def test_under_torchrun_one_rank_prints_and_writes_and_the_batch_is_joined(command, monkeypatch):
    command("run", "r.yaml", "lr=0.1", "data.batch_size=12")
    for name, value in {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "LEAN_TRAINER_TIMEOUT": "90"}.items():
        monkeypatch.setenv(name, value)
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    words = [sys.executable, *torchrun(2, "-m", "lean_trainer"), "run", "r.yaml", "lr=0.1", SAVING, "output=my run"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(text) for text in ("Plan for", "The loss", "The model is in")] == [1, 1, 1]
    torch.testing.assert_close(load_file("my run/model/model.safetensors"), dict(command.seen["model"].state_dict()))
    files = {"recipe.yaml", "plan.json", "plan.txt", "memory.html", "model", "step-00000002"}
    assert {path.name for path in Path("my run").iterdir()} == files


def test_a_saved_recipe_and_plan_of_version_1_run_again(command):
    stored = ROOT / "tests" / "stored" / "runs" / "version-1"
    command.write("text.txt", "the quick brown fox jumps over the lazy dog. " * 20)
    printed = command("run", str(stored), f"plan={stored / 'plan.json'}")
    assert "does not suit" not in printed
    assert "recomputes 2 of 3 blocks" in printed
    assert "4 microbatches of up to 2 rows" in printed
    losses = re.search(r"from (\S+) to (\S+) in 2 steps", printed).groups()
    assert list(map(float, losses)) == pytest.approx([5.747, 5.473], abs=0.01)
