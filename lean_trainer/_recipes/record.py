"""Keeps a run's resolved recipe and its plan beside its checkpoints, and reads such a plan back."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from lean_trainer._encoding import tree
from lean_trainer._encoding.tensor_file import write_file
from lean_trainer._planning import records
from lean_trainer._planning.plan import Plan
from lean_trainer._recipes.document import scalar
from lean_trainer._recipes.errors import BadArgument
from lean_trainer._recipes.files import read_text
from lean_trainer._recipes.recipe import Recipe
from lean_trainer._recipes.references import escaped
from lean_trainer._saving.folder import staging
from lean_trainer.callbacks import Callback

if TYPE_CHECKING:
    from lean_trainer._run import Run

FORMAT, VERSION = "lean_trainer plan", 1
_HEADER = "# The resolved recipe of a run. Its paths and modules are found from the folder that it was started in.\n"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        """PyYAML would leave "1e-4" without quotes."""
        plain = scalar(text) == text and text != "None"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(recipe: Recipe) -> str:
    saved = Recipe(recipe.source, escaped(recipe.tree))
    for name in (
        recipe.enlisted if recipe.unresolved else ()
    ):  # The references lead through the recipe as it was written.
        saved.tree[name] = saved.tree[name][0]
    for key, reference in recipe.unresolved.items():
        saved[key] = reference
    return _HEADER + yaml.dump(saved.tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _as_json(plans: dict[str | None, Plan]) -> str:
    whole = Plan._of_phases(plans)
    summary = {"strategies": [s.name for s in whole.strategies], "fidelity": whole.fidelity}
    phases = tree.encode({phase: records.of_plan(plan) for phase, plan in plans.items()}, {})
    stored = {"format": FORMAT, "version": VERSION, **summary, "predicted_bytes": whole.predicted_bytes}
    return json.dumps(stored | {"phases": phases}) + "\n"


class Record(Callback):
    """The files are there before the first checkpoint. Those of an earlier run stay until this one has made a step."""

    def __init__(self, recipe: Recipe, folders: Iterable[Path]) -> None:
        self._text = as_yaml(recipe)
        self._folders = list({folder.resolve(): folder for folder in folders}.values())
        self._last: list[Plan] = []
        self._seen: set[tuple[Plan, ...]] = set()

    @contextlib.contextmanager
    def _serving(self, run: "Run") -> Iterator[None]:
        for folder in self._folders if run.job.world.leads else ():
            path = _recipe_in(folder)
            _write(folder, {} if path.exists() else {path.name: self._text})
        yield

    def _after_step(self, run: "Run", *, updated: bool) -> None:
        """Plans may alternate with the size of the batches, so each is written once."""
        plans = list(run.stepper.plans.values())
        if list(map(id, plans)) != list(map(id, self._last)):
            self._last = plans
            if tuple(plans) not in self._seen:
                self._seen.add(tuple(plans))
                self._save(run)

    def _at_rest(self, run: "Run", *, last: bool) -> None:
        if last and len(self._seen) > 1:
            self._save(run)

    def _save(self, run: "Run") -> None:
        plans = run.stepper.plans
        for folder in self._folders if run.job.world.leads and plans else ():
            path = _recipe_in(folder)
            files = {path.name: self._text, "plan.txt": f"{Plan._of_phases(plans)}\n", "plan.json": _as_json(plans)}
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


class SavedPlan(Callback):
    """Offers the plan in a `plan.json` to the run, as `fit(plan=)` would. Only a run can rebuild its strategies."""

    def __init__(self, path: Path) -> None:
        self._path = path = path / "plan.json" if path.is_dir() else path
        text = read_text(path)
        with self._understood():
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise KeyError("format")
            if stored["version"] > VERSION:
                raise BadArgument(f"{path} has the newer version {stored['version']}. Upgrade lean_trainer.")
            no_tensors: Any = None
            self._records = dict(tree.decode(stored["phases"], no_tensors))

    def _before_step(self, run: "Run") -> None:
        stepper, plans = run.stepper, {}
        if stepper.runners:  # A resumed run has its checkpoint's plans.
            return
        for phase, record in self._records.items():
            with self._understood(), run.job.phase(phase):
                plan = records.plan_of(record, run.job, stepper.planners.rules)
            if plan is None:
                raise ValueError(f"The recipe's other keys rule out the plan in {self._path}. Leave plan= out.")
            plans[phase] = plan
        stepper.given = Plan._of_phases(plans)

    @contextlib.contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except BadArgument:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise BadArgument(f"{self._path} is not a whole plan. Name the plan.json that a run has written.") from None
