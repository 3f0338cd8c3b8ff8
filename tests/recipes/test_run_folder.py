"""What a recipe's run leaves in its folder: every earlier model, and nothing from the environment."""

import errno
import re
import sys
from pathlib import Path

import pytest
from commands import RECIPE, command_fixture  # noqa: F401
from internals import as_yaml, load, main

from lean_trainer import Trainer

SECRET = "hunter2-é"
RUN = ("run", "r.yaml", "output=out", "steps=2", "callbacks.1={name: save_checkpoints, folder: out}")


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.filterwarnings("ignore:.*does not go on from")
def test_each_earlier_model_is_kept_beside_its_checkpoints(command):
    command(*RUN)
    command.write("out/model/notes.txt", "mine")
    command.write("out/model/special_tokens_map.json", "{}")
    first = files_in("out/model")
    with pytest.warns(UserWarning, match="had an earlier model. It is now in .*earlier-1"):
        command(*RUN, "lr=0.1")
    assert files_in("out/earlier-1/model") == first
    assert Path("out/earlier-1/step-00000002").is_dir()
    second = files_in("out/model")
    assert second.keys() == {"model.safetensors", "notes.txt"}
    assert second["model.safetensors"] != first["model.safetensors"]
    assert "already ended" in command(*RUN, "lr=0.1", "resume=true")
    assert not Path("out/earlier-2").exists()
    with pytest.warns(UserWarning, match="had an earlier model"):
        command(*RUN, "lr=0.1", "resume=true", "steps=3")
    assert (files_in("out/earlier-1/model"), files_in("out/earlier-2/model")) == (first, second)


def test_the_first_model_stays_in_place_if_the_second_cannot_be_written(command, monkeypatch):
    def full(self, folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    command("run", "r.yaml", "output=out", "steps=1")
    first = files_in("out/model")
    monkeypatch.setattr(Trainer, "save", full)
    assert "No space left" in command.error("run", "r.yaml", "output=out", "steps=2")
    assert files_in("out/model") == first
    assert not Path("out/earlier-1").exists()


FORMS = {
    "inside a text": ("    anything: db://me:${oc.env:PASS}@host\n", []),
    "under any key": ("    anything:\n      apiKey: ${oc.env:PASS}\n      list:\n        - ${oc.env:PASS}\n", []),
    "by references": ("    word: ${oc.env:PASS}\n    anything:\n      a: ${..word}\n      b: <${.a}>\n", []),
    "in a mapping that is referred to": (
        "    _recursive_: false\n    anything: ${data}\n",
        ["data.form=${oc.env:FORM}"],
    ),
    "as a default": ("    anything: ${oc.env:UNSET_ONE,${oc.env:PASS}}\n", []),
    "by a name from a key": ("    word: PASS\n    anything: ${oc.env:${.word}}\n", []),
    "in a list of one": ("", ["callbacks={_target_: mine.Spy, word: '${oc.env:PASS}', anything: '${callbacks.word}'}"]),
    "in an override": ("", ["callbacks.0.anything=db://me:${oc.env:PASS}@host"]),
    "from the shell": ("", [f"callbacks.0.anything={{url: 'db://me:{SECRET}@host'}}"]),
    "from the shell, after a backslash": ("", [f"callbacks.0.anything=me\\{SECRET}"]),
    "from the shell, under a secret's key": ("", ["callbacks.0.anything.apiKey=pair without validation"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_nothing_from_the_environment_is_written_and_the_recipe_runs_again(command, monkeypatch, form):
    variables = {"PASS": SECRET, "FORM": "pair without validation"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    addition, words = FORMS[form]
    printed = command("run", command.write("r.yaml", RECIPE + addition), "output=out", "steps=1", *words)
    arguments = command.seen["arguments"]
    assert any(value in str(arguments["anything"]) for value in variables.values())
    assert "oc.env" not in str(arguments)
    written = printed.encode() + b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert [value for value in variables.values() if value.encode() in written] == []
    command("run", "out")
    assert command.seen["arguments"] == arguments


@pytest.mark.parametrize(("name", "value"), [("DATABASE_URL", "db://me:sesame@host"), ("MYSQL_PWD", "sesame")])
def test_a_pasted_login_is_saved_as_a_reference(command, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    recipe = load("r.yaml", [f"callbacks.0.anything={value}/rows"])
    assert recipe.tree["callbacks"][0]["anything"] == f"{value}/rows"
    assert "sesame" not in as_yaml(recipe)


def test_typed_values_and_paths_from_the_environment(command, monkeypatch):
    variables = {"RATE": "0.012345", "PARTS": "half,compile", "LOGS": "private-place", "ODD": "a ${b} \\${c}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    words = ["lr=${oc.env:RATE}", "exclude=${oc.env:PARTS}", "callbacks.0.word=${oc.env:ODD}"]
    words += ["callbacks.2={name: log_json_lines, path: '${oc.env:LOGS}/log.jsonl'}", "budget=${oc.env:UNSET_ONE,null}"]
    command(*RUN, *words)
    assert command.seen["arguments"]["word"] == variables["ODD"]
    assert not [path for path in Path("out").rglob("*.*") if b"private-place" in path.read_bytes()]
    recipe = load("r.yaml", [*RUN[2:], *words])
    assert [value for value in variables.values() if value in as_yaml(recipe)] == []
    assert load("out").tree == recipe.tree


def test_messages_show_the_reference_in_place_of_the_value(command, monkeypatch, capsys):
    monkeypatch.setenv("PASS", SECRET)
    monkeypatch.setenv("LONG", "sesame" * 20)
    for words in (
        ["steps=${oc.env:PASS}"],
        ["steps=${oc.env:LONG}"],
        [f"steps={SECRET}"],
        ["data={_target_: builtins.float, _args_: ['db://me:${oc.env:PASS}@host']}", "--traceback"],
    ):
        assert main(["run", "r.yaml", *words]) == 1
        message = capsys.readouterr().err
        assert "${oc.env:" in message and not re.search("hunter|sesame", message)


def test_a_reference_at_the_limit_of_nesting_resolves(command):
    assert load("r.yaml", ["output=" + "${oc.env:UNSET_ONE," * 20 + "x" + "}" * 20]).tree["output"] == "x"


def test_the_trainer_gets_an_optimizer_or_a_rate_only_from_a_recipe_that_states_it(command):
    command.write(
        "noting.py",
        "import mine\ndef make(model, **given):\n    mine.seen['given'] = set(given)\n    return mine.Trainer(model)\n",
    )
    try:
        for words, expected in {"lr=null": set(), "lr=0.1": {"lr"}, "optimizer=adamw": {"optimizer"}}.items():
            command("run", "r.yaml", "trainer=noting.make", "steps=1", "callbacks=null", "output=null", words)
            assert command.seen["given"] == expected
    finally:
        sys.modules.pop("noting", None)
    assert not re.search("^(lr|optimizer):", as_yaml(load("r.yaml")), re.MULTILINE)
