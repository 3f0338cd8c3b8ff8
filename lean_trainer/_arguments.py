"""Checks of `Trainer`'s plain arguments."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lean_trainer._checks import check_count
from lean_trainer._memory.host import host_memory
from lean_trainer._memory.sizes import parse_budget
from lean_trainer._reach.inventory import is_metric
from lean_trainer._world.launch import own_card
from lean_trainer.callbacks import Callback

_FOREIGN_HOOKS = {
    "training_step": "compute_loss",
    "configure_optimizers": "configure_optimizer",
    "create_optimizer": "configure_optimizer",
    "predict_step": "compute_output",
    "transfer_batch_to_device": "move_batch",
    "on_train_start": "on_fit_start",
    "on_train_epoch_start": "on_epoch_start",
    "on_train_batch_end": "on_step_end",
    "on_train_epoch_end": "on_epoch_end",
}


def check_model(model: object) -> None:
    if isinstance(model, Mapping | list | tuple):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. Put several in an nn.ModuleDict."
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            "The model has nothing to train: no parameter has requires_grad=True. Unfreeze some, or register "
            "its layers as attributes or in an nn.ModuleList."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model has weights on the meta device. Load or initialise them on the CPU first.")


def check_foreign_hooks(trainer: object, model: nn.Module, loss: object, optimizer: object) -> None:
    """Code that comes from Lightning or transformers would be passed over, and a default run in its place."""
    given = {"compute_loss": loss, "configure_optimizer": optimizer}

    def is_default(method: str) -> bool:
        return given.get(method) is None and sum(method in vars(kind) for kind in type(trainer).__mro__) == 1

    for name, ours in _FOREIGN_HOOKS.items():
        if hasattr(type(trainer), name) and is_default(ours):
            raise TypeError(
                f"{type(trainer).__name__} defines {name}, as for Lightning or transformers, but this trainer never "
                f"calls it. Override {ours} instead."
            )
    if callable(getattr(model, "training_step", None)) and is_default("compute_loss"):
        raise TypeError(
            f"{type(model).__name__} has a training_step, as a LightningModule does, but this trainer calls none of "
            "Lightning's methods. Move that code to compute_loss(self, batch) in a subclass of Trainer, or pass loss=. "
            'Pass its optimizer as optimizer=. See "From Lightning" in docs/moving-over.md.'
        )


def resolve_device(device: str | int | torch.device | None) -> torch.device:
    if device is None:
        if not torch.cuda.is_available() and torch.backends.mps.is_available():
            warnings.warn("There is no memory meter for MPS, so training runs on the CPU.", stacklevel=3)
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        chosen = torch.device("meta")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"device={device!r} is not supported. Use 'cpu', 'cuda' or 'cuda:N'.")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={device!r}, but torch sees {torch.cuda.device_count()} CUDA devices. Leave device= out."
        )
    if (card := own_card()) is not None:
        picked = torch.cuda.is_initialized() and torch.cuda.current_device()  # Only the user moves it off card 0.
        # Before any other call, each of which would leave a context on card 0.
        torch.cuda.set_device(picked or card if chosen.index is None else chosen.index)
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def resolve_budget(budget: object, device: torch.device) -> int | None:
    if budget is None:
        return None
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory()[1]
    return parse_budget(budget, total)


def resolve_prices(prices: object, device: torch.device) -> list[int] | None:
    if prices is False:
        return None
    wanted = prices if isinstance(prices, Iterable) and not isinstance(prices, str) else [prices]
    if None in (budgets := [resolve_budget(budget, device) for budget in wanted]):
        raise TypeError("prices= takes True, or budgets such as ['16GB', '24GB'], and None is no budget.")
    return list(filter(None, budgets))


def check_loss(loss: object) -> None:
    if isinstance(loss, type):
        raise TypeError(f"loss= takes an instance, not the class. Write loss={loss.__name__}().")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss= takes a function of (output, target), not {loss!r}.")


def resolve_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    found: list[Callback] = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    for callback in found:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks= takes instances of lean_trainer.callbacks.Callback, not {callback!r}.")
    return found


def resolve_metrics(metrics: Any) -> dict[str, Any]:
    found = {} if metrics is None else metrics
    if is_metric(metrics):  # The members of a collection have names of their own.
        found = {"" if hasattr(metrics, "keys") else type(metrics).__name__.lower(): metrics}
    if not isinstance(found, Mapping) or not all(callable(value) or is_metric(value) for value in found.values()):
        raise TypeError(
            f"metrics= takes a mapping from names to torchmetrics objects or functions of (output, target), "
            f"not {metrics!r}."
        )
    for name in {"loss", "weight"}.intersection(found):
        raise ValueError(f"A metric cannot be called {name!r}. Give it another name.")
    return dict(found)


def check_loader(name: str, loader: Any) -> None:
    iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not iterable or isinstance(loader, str | torch.Tensor) or hasattr(loader, "keys"):
        raise TypeError(
            f"The {name} must be an iterable of batches, not a {type(loader).__name__}. For one batch, pass [batch]."
        )


def check_fit(loader: Any, val_loader: Any, **counts: object) -> None:
    for name, value in counts.items():
        if value is not None:
            check_count(name, value)
    check_loader("loader", loader)
    if val_loader is not None:
        check_loader("val_loader", val_loader)
        if isinstance(val_loader, Iterator) and (counts["val_every"] or counts["epochs"] not in (None, 1)):
            raise ValueError(
                "A generator is exhausted after one validation. Pass a list or a DataLoader as val_loader."
            )
    elif counts["val_every"] is not None:
        raise ValueError("val_every= needs something to validate on. Call fit(loader, val_loader).")
