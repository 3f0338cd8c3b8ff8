"""From a batch to a loss, when `compute_loss` is not overridden."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lean_trainer._core.guards import known_row_wise

_IGNORED = -100
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Objective:
    """The user's `loss=`, the model's own loss, or one that is guessed from the targets."""

    def __init__(self, loss: Callable[[Any, Any], Any] | None) -> None:
        self._loss = loss
        self._guess: Callable[[nn.Module, Tensor, Tensor], Tensor] | None = None
        self._why_no_guess = "the batch has no tensor as its target"
        self._num_inputs: int | None = None
        self._shifts_labels: bool | None = None
        self._observer: Callable[[Any, Any], None] | None = None
        #: Says which loss was guessed, once one has been used.
        self.note: str | None = None

    @contextmanager
    def observed_by(self, observer: Callable[[Any, Any], None] | None) -> Iterator[None]:
        """Inside, `observer` is shown each output and its target."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def decide(self, batch: Any) -> None:
        """Looks at the first whole batch, since a microbatch could mislead."""
        self._num_inputs = len(batch) - 1 if isinstance(batch, list | tuple) else None
        if self._guess or (self._num_inputs or 0) < 1 or not isinstance(target := batch[-1], Tensor):
            return
        if target.dtype is torch.bool:
            self._why_no_guess = "the targets are booleans"
        elif not (target.is_floating_point() or target.is_complex()):
            self._guess = _cross_entropy
        elif bool(((target == 0) | (target == 1)).all()):
            self._why_no_guess = "the targets are floats of only 0 and 1, which could be classes or values"
        else:
            self._guess = _squared_error

    @contextmanager
    def trying(self, batch: Any) -> Iterator[None]:
        """Decides, and leaves a later batch free to decide otherwise."""
        before = dict(vars(self))
        self.decide(batch)
        try:
            yield
        finally:
            vars(self).update(before)

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        batch = _as_keywords(batch)
        if isinstance(batch, Mapping):
            return self._from_keywords(model, dict(batch))
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise ValueError(
                "The batch has no target. Yield (inputs, target), or a mapping for a model that returns "
                "its own loss, or override compute_loss(self, batch)."
            )
        *inputs, target = batch
        if self._loss is not None:
            return self._loss(self._observed(model(*inputs), target), target)
        if self._guess is None:
            raise ValueError(
                f"Cannot tell which loss to use: {self._why_no_guess}. Pass loss=, for example "
                "loss=torch.nn.BCEWithLogitsLoss() or loss=torch.nn.MSELoss()."
            )
        self.note = _GUESSES[self._guess]
        output = self._observed(model(*inputs), target)
        output = getattr(output, "logits", output)
        if not isinstance(output, Tensor):
            raise TypeError(f"The model returned a {type(output).__name__}, not a tensor. Pass loss= to read it.")
        return self._guess(model, output, target)

    def output(self, model: nn.Module, batch: Any) -> Any:
        """The model's output for a batch that may or may not have a target."""
        batch = _as_keywords(batch)
        if isinstance(batch, Mapping):
            unwanted = _target_key(batch) if self._loss is not None else None
            return model(**{key: value for key, value in batch.items() if key != unwanted})
        if not isinstance(batch, list | tuple) or isinstance(batch, PackedSequence):
            return model(batch)
        has_target = len(batch) not in (1, self._num_inputs) and _takes(model, len(batch) - 1)
        return model(*(batch[:-1] if has_target else batch))

    def _observed(self, output: Any, target: Any) -> Any:
        if self._observer is not None and target is not None:
            self._observer(output.get("logits", output) if isinstance(output, Mapping) else output, target)
        return output

    def _from_keywords(self, model: nn.Module, keywords: dict[str, Any]) -> Any:
        key = _target_key(keywords)
        if self._loss is not None:
            if key is None:
                raise ValueError(
                    f"The batch has no target for loss=: its keys are {list(keywords)}. "
                    "Name the target 'labels', or override compute_loss(self, batch)."
                )
            target = keywords.pop(key)
            return self._loss(self._observed(model(**keywords), target), target)
        output, target = model(**keywords), keywords.get(key or "")
        if isinstance(output, Tensor) and output.numel() == 1:
            return self._observed(output, target)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is None:
            raise ValueError(
                f"The model returned no loss for a batch with the keys {list(keywords)}. Add the target "
                "(often 'labels') to the batch, pass loss=, or override compute_loss(self, batch)."
            )
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        if self._observer is not None and self._is_causal(logits, target, loss):
            self._observed(logits[:, :-1], target[:, 1:])  # type: ignore[index]
        else:
            self._observed(output, target)
        return loss

    def _is_causal(self, logits: Any, target: Any, loss: Tensor) -> bool:
        """Whether the model's own loss pairs each position with the label after it, as a causal model's does."""
        tokens = isinstance(logits, Tensor) and isinstance(target, Tensor) and target.dtype is torch.int64
        if not (tokens and target.ndim == 2 and logits.shape[:-1] == target.shape and target.shape[1] > 1):
            return False
        if self._shifts_labels is None:
            with torch.no_grad(), known_row_wise.set():
                labels = target.masked_fill((target < 0) | (target >= logits.shape[-1]), _IGNORED)
                later = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
                flat = logits.flatten(0, 1).float()
                aligned, shifted = ((F.cross_entropy(flat, each.flatten()) - loss).abs() for each in (labels, later))
                if shifted < aligned or aligned < shifted:
                    self._shifts_labels = bool(shifted < aligned)
        return bool(self._shifts_labels)


def _as_keywords(batch: Any) -> Any:
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping):
        return {entry.name: getattr(batch, entry.name) for entry in dataclasses.fields(batch)}
    return batch


def _target_key(keywords: Mapping[str, Any]) -> str | None:
    return next((key for key in _TARGET_KEYS if key in keywords), None)


def _takes(model: nn.Module, count: int) -> bool:
    try:
        inspect.signature(model.forward).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # TorchScript has no signature.
        pass
    return True


def _cross_entropy(model: nn.Module, output: Tensor, target: Tensor) -> Tensor:
    if output.ndim == target.ndim and target.shape[-1:] == (1,):
        target = target.squeeze(-1)
    classes_last = output.shape[:-1] == target.shape
    classes_second = output.ndim > 2 and (output.shape[0], *output.shape[2:]) == target.shape
    if classes_last and classes_second:  # As many classes as positions, so the last layer must tell.
        last = [module for module in model.modules() if list(module.parameters(recurse=False))][-1]
        classes_last = isinstance(last, nn.Linear) and output.stride(-1) == 1
        classes_second = isinstance(last, nn.Conv1d | nn.Conv2d | nn.Conv3d) and output.is_contiguous()
    if classes_last == classes_second or output.shape[-1 if classes_last else 1] < 2:
        raise ValueError(
            f"Cannot tell which axis of an output of shape {tuple(output.shape)} holds the classes for "
            f"integer targets of shape {tuple(target.shape)}. Pass loss=."
        )
    if classes_last:
        output, target = output.reshape(-1, output.shape[-1]), target.reshape(-1)
    return F.cross_entropy(output, target.long())


def _squared_error(model: nn.Module, output: Tensor, target: Tensor) -> Tensor:
    if output.squeeze().shape != target.squeeze().shape:
        raise ValueError(
            f"An output of shape {tuple(output.shape)} does not match real-valued targets of shape "
            f"{tuple(target.shape)}. Give classes as integers, or pass loss=."
        )
    dtype = torch.promote_types(output.dtype, torch.float32)
    return F.mse_loss(output.to(dtype), target.reshape(output.shape).to(dtype))


_GUESSES: dict[object, str] = {
    _cross_entropy: "cross-entropy, as the targets are integers",
    _squared_error: "mean squared error, as the targets are real-valued",
}
