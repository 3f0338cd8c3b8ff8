"""Dynamic loss scaling for fp16."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_SMALLEST = 2.0**-8


@dataclass
class LossScale:
    """`torch.amp.GradScaler`'s rule. That class refuses fp16 gradients and an update made in parts."""

    value: float
    good_steps: int = 0

    def succeed(self) -> None:
        self.good_steps += 1
        if self.good_steps == _GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0

    def fall(self) -> bool:
        """Halves the scale after an overflow. False if it can fall no further."""
        self.good_steps = 0
        if self.value <= _SMALLEST:
            return False
        self.value /= 2
        return True
