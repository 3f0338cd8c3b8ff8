"""Puts a model in train or eval mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lean_trainer._job import Job


@contextmanager
def train_mode(model: nn.Module) -> Iterator[None]:
    """A model that arrives in eval mode trains in train mode all the same, and so does a pretrained part of one."""
    resting = _left_by_loading(model) if model.training else [model]
    if not resting:
        yield
        return
    modes = {module: module.training for module in model.modules()}
    woken = {module for part in resting for module in part.modules()}
    model.train()  # From the top, since an override of `train` may hold some part in eval mode.
    for module, training in modes.items():
        if module.training != training and module not in woken:
            module.train(training)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _left_by_loading(model: nn.Module) -> list[nn.Module]:
    """The parts that are in eval mode because `from_pretrained` returns them so, and not by the user's choice.

    A frozen one is meant to stay as it is. Beside another such part in train mode, the user has set the modes.
    """
    if hasattr(type(model), "get_base_model") and not model.get_base_model().training:  # type: ignore[operator]
        return [model]  # An adapter may have all of its weights outside the base.
    loadable = [m for m in model.modules() if all(hasattr(type(m), n) for n in ("from_pretrained", "save_pretrained"))]
    resting = [m for m in loadable if not m.training and any(p.requires_grad for p in m.parameters())]
    inside = {module for part in resting for module in part.modules()}
    beside = (m for m in loadable if m.training and m not in inside and inside.isdisjoint(m.modules()))
    return resting if next(beside, None) is None else []


@contextmanager
def eval_mode(job: Job) -> Iterator[None]:
    roots = [*job.roots, *job.guests.candidates().values()]
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        with job.true_weights.shown():  # An adapter may fold itself into its weight.
            for root in roots:
                root.eval()
        yield
    finally:
        with job.true_weights.shown():
            for module, training in modes.items():  # Through `train`, since some layers undo there what `eval` did.
                if module.training != training:
                    module.train(training)
                    module.training = training
