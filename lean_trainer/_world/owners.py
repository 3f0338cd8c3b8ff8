"""Which rank keeps each parameter's optimizer state, and its weight too where those are sharded."""

from collections.abc import Mapping, Sequence

from torch import Tensor


class Owners:
    """Whole parameters, so that any optimizer can be sharded and a checkpoint's shards suit any number of ranks."""

    def __init__(self, ranks: int) -> None:
        self._of: dict[Tensor, int] = {}
        #: The elements that each rank has been given, of those that trained at the time and of the others.
        self._loads = [0] * ranks, [0] * ranks

    def of(self, trained: Sequence[Tensor], others: Sequence[Tensor]) -> dict[Tensor, int]:
        """Every rank must ask for the same ones in the same order. A parameter keeps its owner."""
        for parameters, loads in zip((trained, others), self._loads, strict=True):
            for parameter in sorted((p for p in parameters if p not in self._of), key=Tensor.numel, reverse=True):
                rank = self._of[parameter] = loads.index(min(loads))
                loads[rank] += parameter.numel()
        return self._of

    def adopt(self, owners: Mapping[Tensor, int]) -> None:
        """For state that was divided before this trainer met the optimizer."""
        self._of.update(owners)
