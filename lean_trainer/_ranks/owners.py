"""Which rank keeps each parameter's optimizer state."""

from collections.abc import Sequence

from torch import Tensor


class Owners:
    """Whole parameters, so that any optimizer can be sharded and a checkpoint's shards suit any number of ranks."""

    def __init__(self, ranks: int) -> None:
        self._of: dict[Tensor, int] = {}
        self._loads = [0] * ranks

    def of(self, parameters: Sequence[Tensor]) -> dict[Tensor, int]:
        """Every rank must ask for the same ones in the same order. A parameter keeps its owner."""
        for parameter in sorted((p for p in parameters if p not in self._of), key=Tensor.numel, reverse=True):
            rank = self._of[parameter] = self._loads.index(min(self._loads))
            self._loads[rank] += parameter.numel()
        return self._of
