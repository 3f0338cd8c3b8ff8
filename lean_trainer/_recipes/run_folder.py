"""A run's folder: its resolved recipe and its plan, which can be read back, and the model of an earlier run."""

import contextlib
import filecmp
import itertools
import json
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from lean_trainer._core.encoding import tree
from lean_trainer._core.encoding.tensor_file import write_file
from lean_trainer._planner import records
from lean_trainer._planner.plan import Plan
from lean_trainer._recipes.errors import BadArgument
from lean_trainer._recipes.files import read_text
from lean_trainer._recipes.recipe import Recipe, map_leaves, scalar
from lean_trainer.trainer.callback import FitPlugin
from lean_trainer.trainer.export import WEIGHT_FILE, is_base_of, staging
from lean_trainer.trainer.fit_loop import FitLoop

FORMAT, VERSION = "lean_trainer plan", 1
_HEADER = "# The resolved recipe of a run. Its paths and modules are found from the folder that it was started in.\n"
#: What transformers and PEFT would load together with the new weights.
_COMPANION = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|merges|spiece|sentencepiece|special_tokens_map|added_tokens|chat_template)"
    r"(\.bpe)?\.(json|txt|model|jinja)"
)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> Any:
        """PyYAML would leave "1e-4" without quotes."""
        plain = scalar(text) == text and text != "None"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def _escaped(value: Any) -> Any:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def as_yaml(recipe: Recipe) -> str:
    saved = Recipe(recipe.source, map_leaves(_escaped, recipe.tree))
    for name in recipe.wrapped if recipe.unresolved else ():  # References follow the recipe as it was written.
        saved.tree[name] = saved.tree[name][0]
    for key, reference in recipe.unresolved.items():
        saved[key] = reference
    return _HEADER + yaml.dump(saved.tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _as_json(plans: dict[str | None, Plan]) -> str:
    whole = Plan.of_phases(plans)
    summary = {"strategies": [s.name for s in whole.strategies], "fidelity": whole.fidelity}
    phases = tree.encode({phase: records.of_plan(plan) for phase, plan in plans.items()}, {})
    stored = {"format": FORMAT, "version": VERSION, **summary, "predicted_bytes": whole.predicted_bytes}
    return json.dumps(stored | {"phases": phases}) + "\n"


class Record(FitPlugin):
    """Writes the recipe and the plan before the first checkpoint. An earlier run's stay until this one makes a step."""

    def __init__(self, recipe: Recipe, folders: Iterable[Path]) -> None:
        self._text = as_yaml(recipe)
        self._folders = list({folder.resolve(): folder for folder in folders}.values())
        self._last: list[Plan] = []
        self._seen: set[tuple[Plan, ...]] = set()

    @contextlib.contextmanager
    def around_fit(self, fit: FitLoop) -> Iterator[None]:
        for folder in self._folders if fit.world.leads else ():
            path = _recipe_in(folder)  # Even with nothing to write, a folder that cannot be written fails now.
            _write(folder, {} if path.exists() else {path.name: self._text})
        yield

    def after_step(self, fit: FitLoop, *, updated: bool) -> None:
        """Plans may alternate with the size of the batches, so each is written once."""
        plans = list(fit.session.executors.plans.values())
        if list(map(id, plans)) != list(map(id, self._last)):
            self._last = plans
            if tuple(plans) not in self._seen:
                self._seen.add(tuple(plans))
                self._save(fit)

    def at_safe_point(self, fit: FitLoop, *, last: bool) -> None:
        if last and len(self._seen) > 1:
            self._save(fit)

    def _save(self, fit: FitLoop) -> None:
        plans = fit.session.executors.plans
        for folder in self._folders if fit.world.leads and plans else ():
            path = _recipe_in(folder)
            files = {path.name: self._text, "plan.txt": f"{Plan.of_phases(plans)}\n", "plan.json": _as_json(plans)}
            if path.exists() and (earlier := path.read_text("utf-8", "replace")) != self._text:
                names = (f"recipe-earlier-{number}.yaml" for number in itertools.count(1))
                files = {next(name for name in names if not (folder / name).exists()): earlier} | files
            _write(folder, files)


def _recipe_in(folder: Path) -> Path:
    """The user's own recipe may be there under the same name."""
    path = folder / "recipe.yaml"
    own = path.is_file() and not path.read_bytes().startswith(_HEADER.strip().encode())
    return folder / "recipe-resolved.yaml" if own else path


def _write(folder: Path, files: dict[str, str]) -> None:
    with staging(folder, "the recipe and the plan", "What the folder had is unchanged.") as place:
        for name, text in files.items():
            write_file(place / name, [text.encode("utf-8", "backslashreplace")])
            (place / name).replace(folder / name)


class SavedPlan(FitPlugin):
    """Offers the plan in a `plan.json` to the run, as `fit(plan=)` would. Only a run can rebuild its strategies."""

    def __init__(self, path: Path) -> None:
        self._path = path = path / "plan.json" if path.is_dir() else path
        text = read_text(path)
        with self._refusing_damage():
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise KeyError("format")
            if stored["version"] > VERSION:
                raise BadArgument(f"{path} has the newer version {stored['version']}. Upgrade lean_trainer.")
            no_tensors: Any = None
            self._records = dict(tree.decode(stored["phases"], no_tensors))

    def before_step(self, fit: FitLoop) -> None:
        plans = {}
        if fit.session.executors.by_phase:  # A resumed run has its checkpoint's plans.
            return
        for phase, record in self._records.items():
            with self._refusing_damage():
                plan = fit.engine.checkpoint.plan_from(record, phase)
            if plan is None:
                raise ValueError(f"The recipe's other keys rule out the plan in {self._path}. Leave plan= out.")
            plans[phase] = plan
        fit.session.prefer(Plan.of_phases(plans))

    @contextlib.contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except BadArgument:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise BadArgument(f"{self._path} is not a whole plan. Name the plan.json that a run has written.") from None


@contextlib.contextmanager
def keeping_earlier(folder: Path, aside: Path, model: nn.Module) -> Iterator[None]:
    """Makes room in `folder` for `model`. `aside` gets all that was there, and files of no model also stay in place."""
    if not folder.is_dir() or not any(folder.iterdir()):
        yield
        return
    is_replaced = _has_weights(folder) and not is_base_of(model, folder)
    names = [path.name for path in folder.iterdir() if is_replaced and path.is_file()]
    moving = [name for name in names if WEIGHT_FILE.fullmatch(name) or _COMPANION.fullmatch(name)]
    shutil.copytree(folder, aside, symlinks=True, ignore=lambda at, _: moving if Path(at) == folder else ())
    try:
        for name in moving:
            shutil.move(folder / name, aside / name)
        yield
    except BaseException:
        if not _has_weights(folder):  # The new model has not been written.
            for name in (name for name in moving if (aside / name).exists()):
                shutil.move(aside / name, folder / name)
        raise
    finally:
        copies = {path: folder / path.relative_to(aside) for path in aside.rglob("*") if path.is_file()}
        if all(kept.is_file() and filecmp.cmp(copy, kept, shallow=False) for copy, kept in copies.items()):
            shutil.rmtree(aside)
            with contextlib.suppress(OSError):  # It may have checkpoints too.
                aside.parent.rmdir()
        else:
            warnings.warn(f"{folder} had an earlier model. It is now in {aside}.", stacklevel=3)


def _has_weights(folder: Path) -> bool:
    return any(WEIGHT_FILE.fullmatch(path.name) for path in folder.iterdir())
