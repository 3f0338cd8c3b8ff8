"""Finds a `training_step` that looks for earlier gradients. Lightning still has them then, and the engine has not."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch


class GradientReads(TorchFunctionMode):
    """It is for the planner's profiles only, since a mode in every pass would rule out `compile`."""

    def __init__(self) -> None:
        super().__init__()
        self._cleared: set[Tensor] = set()
        self._missed = False

    def __enter__(self) -> "GradientReads":
        self._cleared.clear()
        return super().__enter__()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func == Tensor.grad.__set__:  # type: ignore[union-attr]
            self._cleared.add(args[0])
        elif func == Tensor.grad.__get__ and result is None:  # type: ignore[union-attr]
            self._note_read(args[0])
        return result

    def _note_read(self, tensor: Tensor) -> None:
        if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad) or tensor in self._cleared:
            return
        if any(frame.f_code.co_name == "zero_grad" for frame, _ in traceback.walk_stack(inspect.currentframe())):
            self._cleared.add(tensor)
        elif not _torch.is_converting_a_module():
            self._missed = True

    @contextmanager
    def refused(self) -> Iterator[None]:
        """Around a step. An error from inside a profile would be blamed on its few rows."""
        try:
            yield
        finally:
            if self._missed:
                raise NotImplementedError(
                    "training_step reads the gradient of an earlier batch, which is not kept under a budget. Read it "
                    "in on_before_optimizer_step, and store what the next training_step needs."
                )
