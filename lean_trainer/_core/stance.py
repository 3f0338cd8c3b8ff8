"""Switches the user's own `torch.compile` off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class _EagerStance:
    """Inside, `torch.compile` does nothing. Its blocks may nest, and end in any order."""

    def __init__(self) -> None:
        self._depth, self._stance = 0, ExitStack()

    def __enter__(self) -> None:
        if not self._depth:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._stance.close()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For the plan's own compiled code."""
        depth, self._depth = self._depth, 0
        self._stance.close()
        try:
            yield
        finally:
            if depth:
                self.__enter__()
                self._depth = depth


eager = _EagerStance()
