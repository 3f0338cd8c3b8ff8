"""Imports run down the table of rooms in docs/internals.md. The source is parsed, and never run."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "lean_trainer"
TABLE = (ROOT / "docs" / "internals.md").read_text(encoding="utf-8").partition("## The rooms")[2]
ROWS = [re.findall(r"`(\w+)/?`", cell) for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)]
DEPTH = {room: depth for depth, row in enumerate(ROWS) for room in row}
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def room_of(file):
    return file.partition("/")[0].removesuffix(".py")


def imports(file, node, *, types):
    """Each dotted name that is imported, also inside a function. `types` includes those only for annotations."""
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = ".".join(["lean_trainer", *file.split("/")[:-1]])
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING") and not types:
        children = node.orelse
    for child in children:
        yield from imports(file, child, types=types)


def upward(file, source):
    """Only the callbacks' row may name a type from above, since it is handed the run and the trainer."""
    depth = DEPTH[room_of(file)]
    names = [name.split(".") for name in imports(file, ast.parse(source), types=depth != DEPTH["callbacks"])]
    rooms = {name[1] if name[1:] and name[1] in DEPTH else "__init__" for name in names if name[0] == "lean_trainer"}
    return {room for room in rooms if DEPTH[room] < depth}


def private_torch(file, source):
    """An operator under `torch.ops` is no private name, whatever it is called."""
    tree = ast.parse(source)
    reached = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    names = [*imports(file, tree, types=True), *reached]
    return {name for name in names if re.match(r"torch(?!\.ops\.)(\.\w+)*\._[^_]", name)}


def test_every_module_has_one_room():
    assert sorted({room_of(file) for file in SOURCES}) == sorted(room for row in ROWS for room in row)


def test_imports_run_down_the_table():
    assert {(file, room) for file, source in SOURCES.items() for room in upward(file, source)} == set()


def test_private_names_of_torch_are_in_one_module():
    assert {file for file, source in SOURCES.items() if private_torch(file, source)} == {"_torch.py"}


@pytest.mark.parametrize(
    ("source", "room"),
    [
        ("import lean_trainer._run", "_run"),
        ("from lean_trainer import _run, _torch", "_run"),
        ("from lean_trainer import Trainer", "__init__"),
        ("from .._planning.plan import Plan", "_planning"),
        ("def late():\n    from lean_trainer.trainer import Trainer", "trainer"),
        ("if TYPE_CHECKING:\n    from lean_trainer._run import Run", "_run"),
    ],
)
def test_an_upward_import_is_found_in_any_form(source, room):
    assert upward("_optim/new.py", source) == {room}


@pytest.mark.parametrize(
    "source", ["import torch._dynamo", "from torch import _C", "from torch.utils._pytree import x", "torch._C.x()"]
)
def test_a_private_name_of_torch_is_found_in_any_form(source):
    assert private_torch("_optim/new.py", source)
