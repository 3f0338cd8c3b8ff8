"""Reading a recipe: its forms, its layers, its limits and its faults."""

import dataclasses
import inspect
import re

import pytest
from commands import RECIPE, ROOT, command_fixture  # noqa: F401
from internals import FIDELITIES, load, schema

from lean_trainer import Trainer


def test_the_schema_has_every_argument_of_the_trainer_and_of_fit_with_its_default():
    for keys, function in ((schema.TrainerKeys, Trainer.__init__), (schema.FitKeys, Trainer.fit)):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        defaults = {p.name: None if p.default is p.empty else [] if p.default == () else p.default for p in parameters}
        assert dataclasses.asdict(keys()) == defaults
    assert set(schema.TrainerKeys.__annotations__["fidelity"].__args__) == {"auto", *FIDELITIES}


def test_the_manual_lists_every_key():
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert [each.name for each in dataclasses.fields(schema.Schema) if f"`{each.name}`" not in page] == []


def test_a_recipe_reads_the_same_however_it_was_saved(command):
    text = f"# Zoë's\n{RECIPE}lr: 0.0001\nsteps: 1000\nquiet: true\nexclude: [half]\n"
    clean = load(str(command.write("r.yaml", text))).tree
    assert (clean["lr"], clean["steps"], clean["quiet"]) == (1e-4, 1000, True)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        assert load(str(command.write("my runs/a b.yaml", text.replace("\n", "\r\n\r\n"), encoding))).tree == clean
    forms = {
        "0.0001": ["1e-4", '"1e-4"', "1E-4", ".0001"],
        "1000": ["1e3", "1_000", "01000"],
        "true": ["yes", "On", "1"],
    }
    for old, news in (forms | {"[half]": ["half", "\n  - half"], "# Zoë's": ["---"]}).items():
        for new in news:
            assert load(str(command.write("r.yaml", text.replace(old, new)))).tree == clean, new


def test_recipes_extend_each_other_from_their_own_folders(command):
    command.write(
        "base/a.yaml", f"{RECIPE}optimizer: {{name: adamw, betas: [0.8, 0.9]}}\nscheduler: cosine\nsteps: 1\n"
    )
    command.write("base/b.yaml", "extends: a\nmodel: {classes: 4}\nscheduler: {warmup: 2}\nsteps: 2\n")
    command.write("base/fast.yml", "lr: 0.5\nsteps: 3\n")
    command.write("runs/c.yaml", "extends: [../base/b.yaml, ../base/fast]\noptimizer: {name: sgd}\n")
    tree = load("runs/c.yaml").tree
    assert tree["model"] == {"_target_": "mine.net", "width": 8, "classes": 4}
    assert (tree["optimizer"], tree["scheduler"]) == ({"name": "sgd"}, {"name": "cosine", "warmup": 2})
    assert (tree["steps"], tree["lr"], "extends" in tree) == (3, 0.5, False)


def test_another_target_does_not_inherit_arguments_and_a_copy_may_extend_its_namesake(command):
    tree = load(str(command.write("quickstart.yaml", "extends: quickstart.yaml\nmodel: {_target_: mine.net}\n"))).tree
    assert (tree["model"], tree["budget"]) == ({"_target_": "mine.net"}, "20MB")


def test_a_layer_replaces_all_but_a_mapping_and_leaves_references_for_the_end(command):
    base = "model: {_target_: a.b, x: '${', y: '${data}', z: [1], w: {a: 1}, v: '\\???'}\ndata: {_target_: a.d}\n"
    command.write("base.yaml", base)
    command.write("r.yaml", "extends: base\nmodel: {x: 1, y: {a: 2}, z: {a: 3}, w: [4]}\n")
    expected = {"_target_": "a.b", "x": 1, "y": {"a": 2}, "z": {"a": 3}, "w": [4], "v": "\\???"}
    assert load("r.yaml").tree["model"] == expected
    assert "command line: model.x: This needs a value" in command.error("run", "r.yaml", "model.x=???")


def test_overrides(command):
    words = [
        "budget=80%",
        "+lr=3e-4",
        "optimizer=sgd",
        "optimizer.momentum=0.9",
        "~model.width",
        "exclude=half,compile",
    ]
    words += ["data.path=C:\\my files\\a #1: b.csv", "callbacks[0].count=${steps}", "callbacks.1=ema", "steps=7"]
    tree = load("r.yaml", [*words, "strategies=[{name: half, keep: [head]}]", "output=2024_01", "epochs=None"]).tree
    assert tree == {
        "version": 1,
        "seed": 0,
        "model": {"_target_": "mine.net"},
        "data": {"_target_": "mine.data", "path": "C:\\my files\\a #1: b.csv"},
        "callbacks": [{"_target_": "mine.Spy", "count": 7}, "ema"],
        "budget": "80%",
        "lr": 3e-4,
        "optimizer": {"name": "sgd", "momentum": 0.9},
        "exclude": ["half", "compile"],
        "steps": 7,
        "strategies": [{"name": "half", "keep": ["head"]}],
        "output": "2024_01",
        "epochs": None,
    }


def test_none_turns_any_key_off(command):
    tree = load("r.yaml", ["scheduler=none", "callbacks=None", "trainer=None", "seed=none", "output='none'"]).tree
    assert [tree.get(key) for key in ("scheduler", "callbacks", "trainer", "seed", "output")] == [None] * 4 + ["none"]


def test_references_aliases_and_the_environment(command, monkeypatch):
    monkeypatch.setenv("MY_STEPS", "12")
    text = "model: &m {_target_: a.b, x: 1, y: '${.x}'}\ndata: {<<: *m, x: 2, z: '\\${x} ${model.x}'}\n"
    tree = load(str(command.write("r.yaml", text + "steps: ${oc.env:MY_STEPS}\n"))).tree
    assert (tree["data"], tree["steps"]) == ({"_target_": "a.b", "x": 2, "y": 2, "z": "${x} 1"}, 12)


def doubling(first, step):
    return "loss:\n  a0: " + first + "".join(f"\n  a{n}: {step.format(n=n, m=n - 1)}" for n in range(1, 16))


FAULTS = {
    "budgte: 1GB": "r.yaml, line 8: budgte: Unknown key. Did you mean 'budget'",
    "learning_rate: 1": "line 8.*Did you mean 'lr'",
    "_target_: mine.Own": "Did you mean 'trainer._target_'",
    "3: 1": "line 8: 3: Unknown key",
    "width: 1": "Did you mean 'model.width'",
    "loss:\n\tname: mse": "r.yaml, line 9: .*tab.*Use spaces",
    "loss:\n\u00a0\u00a0name: mse": "line 9: .*special space",
    "lr: 1\nlr: 2": "line 9: Duplicate key 'lr'.*line 8. Keep one",
    "steps: many": "line 8: steps: Expected a whole number, not 'many'",
    "steps: 1.5": "line 8: steps: Expected a whole number",
    "steps: yes": "line 8: steps: Expected a whole number, not 'yes'",
    "lr: 0,001": "line 8: lr: Expected a number, not '0,001'. Write it like 0.001",
    "exclude: [[half]]": "exclude.0: Expected a text",
    "fidelity: exakt": "line 8: fidelity: .*Did you mean 'exact'",
    "budget:12GB\nlr: 1": "line 8: Put a space after the colon",
    "steps = 5\nlr: 1": "line 8: Write `key: value`",
    'output: "C:\\Users\\me"': "line 8: A backslash",
    "output: \u201cruns\u201d": "line 8: .*typographic quotes",
    "exclude: [half\nlr: 1": "line 9: This is not YAML.*from line 8",
    "output: a\x07": "line 8: .*control character",
    "---\nlr: 1": "line 9: A second document",
    "loss: !!python/name:math.sqrt ''": "line 8: A recipe takes no tag",
    "version: 2\nnovelty: 1": "line 8: version: Version 2 is newer.*Upgrade",
    "output: ???": "line 8: output: This needs a value.*output=",
    "output: ${x}": r"line 8: output: .*lacks.*write \\\$\{",
    "output: ${model.widht}": "Did you mean 'width'",
    "output: ${": "line 8: output: .*neither",
    "output: ${oc.env:NO_SUCH_VARIABLE}": "line 8: output: .*NO_SUCH_VARIABLE.*give a default",
    "output: ${resume}\nresume: ${output}": "leads back to itself",
    "extends: r.yaml": "line 8: extends: .*cycle: r.yaml -> r.yaml",
    "extends: gone.yaml": "line 8: extends: There is no recipe 'gone.yaml'",
    "loader: mine.data": "Both data and loader",
    "val_loader: {target: mine.data}": "Did you mean '_target_'",
    "epochs: -1": "line 8: epochs: epochs=-1 must be at least 1",
    "seed: -1": "line 8: seed: A seed is from 0",
    "# " + "x" * 100_000: "r.yaml is larger than the limit of 100 kB",
    "loss: " + "[" * 40_000: "line 8: .*limit of 20 levels",
    "output: " + "${oc.env:A," * 2000 + "}" * 2000: "line 8: output: .*limit of 20 references",
    "output: ${oc.env:A," + "[" * 9000 + "]" * 9000 + "}": "line 8: output: .*limit of 20 levels",
    "output: |\n  ${oc.env:A," + "{a:" * 500 + "1" + "}" * 501: "line 8: output: .*limit of 20 levels",
    "output: |\n  ${oc.env:A," + "[']'," * 900 + "1" + "]" * 900 + "}": "line 8: output: .*limit of 20 levels",
    "loss:\n  a0: x"
    + "".join(f"\n  a{n + 1}: {'${oc.env:A,' * 15}${{.a{n}}}{'}' * 15}" for n in range(15)): "limit of 20 levels",
    "loss: &a [*a]": "limit of 20 levels",
    "loss: &a {<<: *a}": "limit of 20 levels",
    doubling("&a0 x", "&a{n} [*a{m}, *a{m}]"): "limit of 5,000 values",
    doubling("x", "${{.a{m}}}${{.a{m}}}"): "limit of (5,000 values|100 kB)",
}


def test_a_fault_in_a_file_names_its_place_and_its_remedy(command):
    for addition, expected in FAULTS.items():
        command.write("r.yaml", f"{RECIPE}{addition}\n")
        assert re.search(expected, command.error("run", "r.yaml")), addition[:80]


def test_a_file_that_is_no_recipe(command):
    for text, expected in {
        "": "is empty",
        "- a": "key: value",
        "lr: 1": "'model' is missing",
        "data: {train: {_target_: a.b}, val: {_target_: a.b}}": "under val_loader",
        "# éééé": "line 1 is not UTF-8",
    }.items():
        assert expected in command.error("run", command.write("bad.yaml", text, "cp1252"))
    assert "Did you mean 'r.yaml'" in command.error("run", "rr.yaml")
    assert "Did you mean 'quickstart'" in command.error("run", "quikstart")
    assert "folder without a recipe.yaml" in command.error("run", ".")


def test_a_longer_cycle_is_shown_whole(command):
    command.write("a.yaml", "extends: sub/b.yaml")
    command.write("sub/b.yaml", "extends: ../a.yaml")
    assert "a.yaml -> sub/b.yaml -> sub/../a.yaml" in command.error("run", "a.yaml").replace("\\", "/")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("stpes=5", "r.yaml, on the command line: stpes: Unknown key. Did you mean 'steps'"),
        ("steps", "'steps' is not key=value"),
        ("steps=five", "command line: steps: Expected a whole number"),
        ("exclude=[half", "command line: exclude: This is not YAML"),
        ("callbacks.3.count=1", "callbacks is a list of 1"),
        ("model.width.x=1", "model.width is 8, which has no keys"),
        ("data=texts", "data.KEY=VALUE"),
        ("~lr", "no lr to remove"),
    ],
)
def test_a_faulty_override(command, override, expected):
    assert expected in command.error("run", "r.yaml", override)
