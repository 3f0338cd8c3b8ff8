"""Builds what a recipe names, and hands it to a `Trainer`."""

import functools
import inspect
import math
import os
import random
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lean_trainer._feed import Unfetched
from lean_trainer._hooks import overrides
from lean_trainer._memory.sizes import format_bytes, parse_budget
from lean_trainer._recipes.blame import blaming
from lean_trainer._recipes.classifiers import has_mean_head, pad_like
from lean_trainer._recipes.errors import shown
from lean_trainer._recipes.kinds import is_built
from lean_trainer._recipes.loaders import checked, loaders_of
from lean_trainer._recipes.output import keeping_earlier
from lean_trainer._recipes.parts import Parts
from lean_trainer._recipes.recipe import Recipe
from lean_trainer._recipes.record import Record, SavedPlan
from lean_trainer._recipes.schema import Schema, TrainerKeys
from lean_trainer._recipes.targets import Maker, Targets
from lean_trainer._saving.folder import next_earlier, staging
from lean_trainer.callbacks import SaveCheckpoints
from lean_trainer.trainer import Result, Trainer

_ANY_DEVICE_BYTES = 10**12
_TEXT_CLASSIFIER = "lean_trainer.builders.text_classifier"


def _seed(seed: int | None) -> None:
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


class Launch:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._keys = recipe, Schema(**recipe.tree)
        self._targets = targets = Targets(recipe, self._built)
        self._data_key = "data" if self._keys.data else "loader"
        self._values: dict[str, Any] = {}
        self._begun: set[str] = set()
        _seed(self._keys.seed)  # A module may draw as it is imported.
        self._follow_checkpoint()
        # The user's modules come first, since they may register strategies.
        self._sources = {"model": targets.value(("model",)), "data": targets.value((self._data_key,))}
        calls = [name for name in ("val_loader", "plan") if is_built(recipe.tree.get(name))]
        self._calls = {name: targets.value((name,)) for name in calls}
        subclass = self._subclass()
        parts = Parts(targets).makers()
        with blaming(recipe, ("budget",)):
            if self._keys.budget is not None:
                parse_budget(self._keys.budget, _ANY_DEVICE_BYTES)
        with blaming(recipe, ("plan",)):
            path = self._keys.plan
            self._saved_plans = [SavedPlan(Path(path).expanduser())] if isinstance(path, str) else []
        # The data come first, as their faults are the likelier and the model may take long to load.
        self._loader, self._val_loader = self._loaders()
        self.trainer = self._trainer(subclass, self._built("model"), parts)
        if self.trainer.rank and self._keys.seed is not None:  # Or every rank would draw the same dropout masks.
            _seed(self._keys.seed + self.trainer.rank)

    def _built(self, name: str) -> Any:
        """Each starts from the seed, so that the model's weights do not depend on what the data have drawn."""
        if name not in self._values:
            if name in self._begun:
                raise self._recipe.error((name,), "Its _from_ leads back to itself. Write a value in the place of one.")
            self._begun.add(name)
            _seed(self._keys.seed)
            self._values[name] = self._sources[name]()
        return self._values[name]

    def _processor(self) -> Any:
        data = self._values["data"]
        return data.get("processor") if isinstance(data, Mapping) else None

    def _follow_checkpoint(self) -> None:
        """A text classifier goes on with the head that it was trained with."""
        keys = self._keys
        if keys.resume and keys.model and keys.model.get("_target_") == _TEXT_CLASSIFIER and "head" not in keys.model:
            own = [part.get("folder") for part in keys.callbacks if isinstance(part, dict)]
            folders = own if keys.resume is True else [keys.resume]
            if any(has_mean_head(Path(folder).expanduser()) for folder in folders if isinstance(folder, str)):
                keys.model["head"] = "mean"

    def _loaders(self) -> tuple[Any, Any]:
        with blaming(self._recipe, (self._data_key,)):
            loader, val_loader = loaders_of(self._built("data"))
        if "val_loader" in self._calls:
            with blaming(self._recipe, ("val_loader",)):
                val_loader = checked(self._calls["val_loader"]())
        return loader, val_loader

    def _subclass(self) -> Maker:
        """Makes the trainer's class, with the arguments of its own filled in."""
        node, key = self._keys.trainer, ("trainer",)
        if node is None:
            return lambda: Trainer
        if "_target_" not in node:
            raise self._recipe.error(key, "Expected a _target_ that names a subclass of lean_trainer.Trainer.")
        kind = self._targets.locate((*key, "_target_"))
        if isinstance(kind, type) and not issubclass(kind, Trainer):
            raise self._recipe.error(
                key, f"{kind.__name__} is no subclass of lean_trainer.Trainer. Derive it from that."
            )
        for name in node.keys() & {each.name for each in fields(TrainerKeys)}:
            raise self._recipe.error((*key, name), f"This is one of Trainer's arguments. Move {name} to the top level.")
        return self._targets.call(key, kind, partial=True)

    def _trainer(self, subclass: Maker, model: Any, parts: dict[str, Maker]) -> Trainer:
        recipe = self._recipe
        if not isinstance(model, torch.nn.Module):
            raise recipe.error(("model",), f"It gave {shown(model)}. Return a torch.nn.Module.")
        if self._keys.model and self._keys.model.get("_target_") == _TEXT_CLASSIFIER:
            pad_like(model, self._processor())  # The data may have another tokenizer than the model's folder.
        given = [each.name for each in fields(TrainerKeys) if recipe.tree.get(each.name) is not None]
        arguments = {name: parts[name]() if name in parts else recipe.tree[name] for name in given if name != "model"}
        if "lr" in arguments and _lacks_rate(arguments.get("optimizer")):
            arguments["optimizer"] = functools.partial(arguments["optimizer"], lr=arguments.pop("lr"))
        with blaming(recipe):
            trainer = subclass()(model, **arguments)
        if not isinstance(trainer, Trainer):
            raise recipe.error(("trainer",), f"It gave {shown(trainer)}. Return a lean_trainer.Trainer.")
        return trainer

    def run(self, html: Path | None = None) -> Result:
        recipe, keys, trainer = self._recipe, self._keys, self.trainer
        output = Path(keys.output).expanduser() if keys.output else None
        folders = [callback.folder for callback in trainer.callbacks if isinstance(callback, SaveCheckpoints)]
        if keys.resume is True and not folders:
            raise recipe.error(("resume",), "The recipe saves no checkpoints. Add save_checkpoints, or name a folder.")
        arguments = {
            "val_loader": self._val_loader,
            "epochs": keys.epochs,
            "steps": keys.steps,
            "resume": folders[0] if keys.resume is True else keys.resume or None,
            "plan": self._calls["plan"]() if "plan" in self._calls else None,
            "val_every": keys.val_every,
        }
        self._prepare(html)
        folders += [output] if output else []
        aside = next_earlier(output) if output else None  # Where an earlier run's checkpoints will go too.
        trainer.callbacks += [*self._saved_plans, *([Record(recipe, folders)] if folders else [])]
        with blaming(recipe):
            result = trainer.fit(
                self._loader, **{name: value for name, value in arguments.items() if value is not None}
            )
            self._say(_summary(result, trainer.budget))
            if output and aside:
                self._save(output / "model", aside / "model")
            for page in (output / "memory.html" if output else None, html):
                if page and result.losses:
                    self._write_page(result.memory, page)
        return result

    def plan(self, html: Path | None = None, *, prices: bool = False) -> None:
        self._prepare(html)
        with blaming(self._recipe):
            # Only the CPU's budget counts what the loader makes.
            metered = self.trainer.device.type == "cpu" and not overrides(self.trainer, Trainer, "plan")
            batch = Unfetched(self._first_batch) if metered else self._first_batch()
            plan = self.trainer.plan(batch, steps=self._length(), prices=prices)
            if self.trainer.rank == 0:
                print(plan, plan.memory, sep="\n\n")
            if html:
                self._write_page(plan.memory, html)

    def _first_batch(self) -> Any:
        batch = next(iter(self._loader), None)
        if batch is None:
            raise self._recipe.error((self._data_key,), "The loader is empty. Check the data set.")
        return batch

    def _length(self) -> int | None:
        """The run's updates, which decide whether compiling would repay its time."""
        keys, limits = self._keys, [self._keys.steps]
        if keys.epochs is not None or keys.steps is None:
            with suppress(TypeError, NotImplementedError):
                ranks = self.trainer.ranks if isinstance(self._loader, torch.utils.data.DataLoader) else 1
                limits.append((keys.epochs or 1) * math.ceil(len(self._loader) / ranks / keys.accumulate))
        return min((limit for limit in limits if limit is not None), default=None)

    def _prepare(self, page: Path | None) -> None:
        """Better now than after the training."""
        if page is not None and self.trainer.rank == 0:
            if page.is_dir():
                raise self._recipe.error((), f"--html {page} is a folder. Name a file, such as {page / 'memory.html'}.")
            with blaming(self._recipe), staging(page.parent, "the page", "Nothing has been trained yet."):
                pass

    def _save(self, folder: Path, aside: Path) -> None:
        trainer, processor = self.trainer, self._processor()
        with keeping_earlier(folder, aside, trainer.model) if trainer.rank == 0 else nullcontext():
            trainer.save(folder)
            if processor is not None and trainer.rank == 0:
                processor.save_pretrained(os.fspath(folder))
        self._say(f"The model is in {folder}.")

    def _write_page(self, report: Any, path: Path) -> None:
        if self.trainer.rank == 0:
            report.to_html(path)
        self._say(f"The memory report is in {path}.")

    def _say(self, text: str) -> None:
        if self.trainer.rank == 0 and not self._keys.quiet:
            print(text, flush=True)


def _lacks_rate(optimizer: Any) -> bool:
    """Whether it is a function of the parameters that could still take the recipe's `lr`."""
    if not callable(optimizer) or "lr" in getattr(optimizer, "keywords", ()):
        return False
    return "lr" in inspect.signature(optimizer).parameters


def _summary(result: Result, budget: int) -> str:
    losses = result.losses
    if not losses:
        return "The run had already ended. Raise epochs or steps to train on."
    change = "fell" if losses[-1] < losses[0] else "went"
    return (
        f"The loss {change} from {losses[0]:.4g} to {losses[-1]:.4g} in {len(losses)} step{'s' * (len(losses) > 1)}, "
        f"with a peak of {format_bytes(result.peak_bytes)} in a budget of {format_bytes(budget)}."
    )
