"""16-bit arithmetic on fp32 weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from lean_trainer.strategies._precision import Precision
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup


@register
class Autocast(Precision):
    """`torch.autocast` in bf16, or in fp16 with a dynamic loss scale on a card without native bf16."""

    name = "autocast"
    _leaves_model = True

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        self._install(setup)
        yield
