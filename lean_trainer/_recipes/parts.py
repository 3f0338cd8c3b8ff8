"""The loss, the optimizer and the other parts of a run: by name, by a mapping of `name` and options, or by target."""

import functools
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer import callbacks
from lean_trainer._optim.catalog import catalog
from lean_trainer._recipes.errors import Key, closest, shown, suggestion
from lean_trainer._recipes.kinds import is_built
from lean_trainer._recipes.targets import Maker, Targets
from lean_trainer.strategies import _registry

_IGNORED = -100


def accuracy(output: Any, target: Tensor) -> Tensor:
    output, target = _classes_second(getattr(output, "logits", output), target)
    counted = target != _IGNORED
    return ((output.argmax(1) == target) & counted).sum() / counted.sum().clamp(min=1)


def _classes_second(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """torch's losses want them there, and a sequence model has them last."""
    if output.ndim < 3 or output.shape[:-1] != target.shape:
        return output, target
    if output.shape[:1] + output.shape[2:] == target.shape:
        raise ValueError(
            f"Cannot tell which axis of an output of shape {tuple(output.shape)} holds the classes. Name a function "
            "of your own in place of this loss or metric."
        )
    return output.flatten(0, -2), target.flatten()


class _OnLogits(nn.Module):
    """Lets a loss that is given by name take the output of a classifier of transformers or of a sequence model."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, target: Tensor) -> Any:
        if hasattr(output, "logits") and (output := output.logits).ndim > 2:
            raise ValueError("This model's own loss may shift or mask its labels, and loss= would not. Leave it out.")
        if isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss):
            output, target = _classes_second(output, target)
        return self.loss(output, target)


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


def _classes(module: Any, base: type) -> dict[str, Any]:
    found = vars(module).items()
    return {
        _snake(n): kind for n, kind in found if isinstance(kind, type) and issubclass(kind, base) and kind is not base
    }


def _losses() -> dict[str, Any]:
    return {
        name.removesuffix("_loss"): kind for name, kind in _classes(nn, nn.Module).items() if name.endswith("_loss")
    }


def _metrics(name: str, options: bool) -> dict[str, Any]:
    if (_plain(name) == "accuracy" and not options) or importlib.util.find_spec("torchmetrics") is None:
        return {"accuracy": accuracy}
    library = importlib.import_module("torchmetrics")
    return _classes(library, library.Metric)


class Parts:
    def __init__(self, targets: Targets) -> None:
        self._targets, self._recipe = targets, targets.recipe

    def makers(self) -> dict[str, Maker]:
        """For those of `Trainer`'s arguments that need building."""
        ways: dict[str, Callable[[Key], Maker]] = {
            "loss": self._loss,
            "optimizer": self._optimizer,
            "scheduler": self._scheduler,
            "metrics": self._all_metrics,
            "callbacks": lambda key: self._each(key, self._callback),
            "strategies": lambda key: self._each(key, self._strategy),
        }
        return {name: way((name,)) for name, way in ways.items() if self._recipe.tree.get(name) is not None}

    def _each(self, key: Key, way: Callable[[Key], Maker]) -> Maker:
        makers = [way((*key, index)) for index in range(len(self._recipe[key]))]
        return lambda: [make() for make in makers]

    def _own(self, key: Key, *, instance: bool = True) -> Maker | None:
        """For a target, or a dotted path alone. That gives a function itself, and with `instance` builds a class."""
        node = self._recipe[key]
        if is_built(node):
            waits = key[0] not in ("callbacks", "strategies") and "_target_" in node
            return self._targets.call(key, may_wait=True) if waits else self._targets.value(key)
        if not isinstance(node, str) or "." not in node or node.strip().lower() in catalog():
            return None
        found = self._targets.locate(key)
        return self._targets.call(key, found) if instance and isinstance(found, type) else lambda: found

    def _name(self, key: Key) -> tuple[str, Key]:
        node = self._recipe[key]
        if isinstance(node, dict) and "name" not in node:
            self._targets.value(key)  # It may have a misspelt _target_.
            if close := closest("name", node) or closest("_target_", node):
                raise self._recipe.error((*key, close), f"Unknown key. {suggestion(close, ('name', '_target_'))}")
            form = "Write it like {name: NAME, option: value}."
            raise self._recipe.error(key, f"Expected a name or a _target_ among the keys {shown(list(node))}. {form}")
        key = (*key, "name") if isinstance(node, dict) else key
        if not isinstance(self._recipe[key], str):
            raise self._recipe.error(key, f"Expected a name, not {shown(self._recipe[key])}.")
        return self._recipe[key], key

    def _look_up(self, key: Key, kind: str, known: Mapping[str, Any]) -> Any:
        name, place = self._name(key)
        by_plain_name = {_plain(each): value for each, value in known.items()}
        for candidate in (_plain(name), _plain(name).removesuffix(kind)):
            if candidate in by_plain_name:
                return by_plain_name[candidate]
        raise self._recipe.error(place, f"Unknown {kind} {shown(name)}. {suggestion(name, known)}")

    def _named(self, key: Key, kind: str, known: Mapping[str, Any]) -> Maker:
        return self._targets.call(key, self._look_up(key, kind, known), skip="name")

    def _callback(self, key: Key) -> Maker:
        return self._own(key) or self._named(key, "callback", _classes(callbacks, callbacks.Callback))

    def _strategy(self, key: Key) -> Maker:
        return self._own(key) or self._named(key, "strategy", _registry.registered)

    def _loss(self, key: Key) -> Maker:
        if own := self._own(key):
            return own
        make = self._named(key, "loss", {name: _with_tensors(kind) for name, kind in _losses().items()})
        return lambda: _OnLogits(make())

    def _optimizer(self, key: Key) -> Maker:
        if own := self._own(key, instance=False):
            return own
        node = self._recipe[key]
        if isinstance(node, dict) and node and all(map(is_built, node.values())):
            return self._targets.value(key)
        if isinstance(node, dict) and not (closest("name", node) or closest("_target_", node)):
            node["name"] = "adamw"
        kind = self._look_up(key, "optimizer", catalog())
        parameters = inspect.signature(kind).parameters
        for option in node.keys() & parameters.keys() if isinstance(node, dict) else ():
            self._targets.check((*key, option), kind, parameters[option])
        return self._targets.value(key)

    def _scheduler(self, key: Key) -> Maker:
        if own := self._own(key, instance=False):
            return own
        node = self._recipe[key]
        if isinstance(node, str):
            return lambda: node
        # A mapping without a name is by the names of several optimizers, or has a scheduler with its timing.
        if not node or not all(isinstance(value, dict | str | None) for value in node.values()):
            self._name(key)
        makers = {
            name: self._scheduler((*key, name)) if isinstance(value, dict) else self._targets.value((*key, name))
            for name, value in node.items()
        }
        return lambda: {name: make() for name, make in makers.items()}

    def _all_metrics(self, key: Key) -> Maker:
        node = self._recipe[key]
        if is_built(node):
            return self._targets.value(key)
        places = {name: (*key, name) for name in node} if isinstance(node, dict) else {}
        for index, item in enumerate(node) if isinstance(node, list) else ():
            path = item.get("_target_") if isinstance(item, dict) else None
            name = _snake(str(path or self._name((*key, index))[0]).rpartition(".")[2])
            if name in places:
                raise self._recipe.error(key, f"Two metrics are called {name!r}. Write a mapping from names to them.")
            places[name] = (*key, index)
        makers = {str(name): self._metric(place) for name, place in places.items()}
        return lambda: {name: make() for name, make in makers.items()}

    def _metric(self, key: Key) -> Maker:
        if own := self._own(key):
            return own
        node = self._recipe[key]
        kind = self._look_up(key, "metric", _metrics(self._name(key)[0], isinstance(node, dict) and len(node) > 1))
        return self._targets.call(key, kind, skip="name", may_wait=kind is accuracy)


def _with_tensors(kind: type) -> Callable[..., Any]:
    """Class weights are a list in a recipe."""

    @functools.wraps(kind, updated=())
    def build(*args: Any, **options: Any) -> Any:
        weights = {n: torch.tensor(v, dtype=torch.float32) for n, v in options.items() if n.endswith("weight") and v}
        return kind(*args, **options | weights)

    return build
