"""The optimizers' share of a checkpoint. State goes by its parameter's name, and keeps its format."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lean_trainer._encoding.tree import storable
from lean_trainer._job import Job, Replacement
from lean_trainer._optim import packing
from lean_trainer._optim.groups import layers
from lean_trainer._optim.probe import is_movable
from lean_trainer._optim.team import members_of
from lean_trainer._saving.changes import parameters_by_name

#: These choose a kernel, and so belong to the device that the run is on now.
_KERNEL_OPTIONS = ("params", "fused", "foreach", "capturable")


def _layers(job: Job, replacement: Replacement | None) -> list[Optimizer]:
    return layers(job.optimizer()) + ([job.optimizer(replacement)] if replacement else [])


def kinds(job: Job) -> dict[str | None, list[str]]:
    members = members_of(job.optimizer())
    return {phase: [type(layer).__name__ for layer in layers(member)] for phase, member in members.items()}


def capture(job: Job, replacement: Replacement | None, later: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """This rank's share of the state. `later` marks a value that can be read by itself."""
    names = {parameter: name for name, parameter in parameters_by_name(job).items()}
    own = set(job.owned(list(names)))
    return [
        {
            "groups": [
                storable({key: value for key, value in group.items() if key not in _KERNEL_OPTIONS})
                | {"params": [names[parameter] for parameter in group["params"]]}
                for group in layer.param_groups
            ],
            "state": {
                names[p]: later(state)
                for p, state in layer.state.items()
                if isinstance(p, Tensor) and p in own and state
            },
            "shared": {key: value for key, value in layer.state.items() if not isinstance(key, Tensor)},
            "rate": getattr(layer, "defaults", {}).get("lr"),
            "numbers": {key: value for key, value in vars(layer).items() if type(value) in (int, float)},
        }
        for layer in _layers(job, replacement)
    ]


def mismatch(job: Job, saved_kinds: dict[str | None, list[str]], records: list[dict[str, Any]]) -> str:
    def text(found: dict[str | None, list[str]]) -> str:
        return ", ".join(f"{names[0]}{f' for {phase}' if phase else ''}" for phase, names in found.items())

    if list(saved_kinds.items()) != list(kinds(job).items()):
        return f"it was trained with {text(saved_kinds)}, and this trainer has {text(kinds(job))}"
    names = {parameter: name for name, parameter in parameters_by_name(job).items()}
    for layer, record in zip(layers(job.optimizer()), records, strict=False):
        ours = [{names[parameter] for parameter in group["params"]} for group in layer.param_groups]
        if ours != [set(group["params"]) for group in record["groups"][: len(ours)]]:
            return "its optimizer has other parameter groups than this trainer's"
    return ""


def add_groups(job: Job, records: list[dict[str, Any]]) -> None:
    """Those that a hook had added on the way."""
    parameters = parameters_by_name(job)
    for layer, record in reversed(list(zip(layers(job.optimizer()), records, strict=False))):
        for group in record["groups"][len(layer.param_groups) :]:
            layer.add_param_group(group | {"params": [parameters[name] for name in group["params"]]})


def restore(
    job: Job, replacement: Replacement | None, records: list[dict[str, Any]], read: Callable[[Any], Any]
) -> None:
    """Leaves the state `unread`. `load_state_dict` would round it to the weights' format."""
    parameters, wrapped = parameters_by_name(job), any(len(names) > 1 for names in kinds(job).values())
    for layer, record in zip(_layers(job, replacement), records, strict=True):
        rate = getattr(layer, "defaults", {}).get("lr")
        if record["rate"] not in (None, rate) and isinstance(rate, float):
            warnings.warn(
                f"The run goes on with its checkpoint's learning rate, not {rate:g}. Set another from a hook.",
                stacklevel=2,
            )
        for group, saved in zip(layer.param_groups, record["groups"], strict=True):
            for key, value in saved.items():
                if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
                    group[key].copy_(value)
                elif key != "params":
                    group[key] = value
        vars(layer).update(record["numbers"])
        layer.state.clear()
        layer.state.update(record["shared"])
        for name, node in record["state"].items():
            parameter = parameters[name]
            load = functools.partial(_state_for, parameter, read, node)
            if wrapped:  # A parameter then has state in more than one layer.
                layer.state[parameter] = load()
            else:
                job.unread[parameter] = layer, load


def _state_for(parameter: Tensor, read: Callable[[Any], Any], node: Any) -> dict[str, Any]:
    """Fused kernels need state in its weight's order of memory."""
    state: dict[str, Any] = read(node)
    for key, value in state.items():
        if is_movable(value, parameter) and not parameter.is_contiguous() and not packing.packed_keys(state):
            state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return state
