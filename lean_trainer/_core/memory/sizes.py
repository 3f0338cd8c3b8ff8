"""Reading and writing amounts of memory."""

import math
import numbers
import re
from decimal import Decimal

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:(%)|([kmgt])(i?)b?|(b|bytes)?)")
_FORMS = 'Write it as "12GB", "12GiB", "800MB", "80%" or an int of bytes.'


def parse_budget(budget: object, total: int) -> int:
    """The budget in bytes. A percentage is taken of `total`."""
    if isinstance(budget, str):
        amount = _parse_text(budget, total)
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        if not math.isfinite(budget):
            raise ValueError(f"budget={budget!r} is not an amount of memory. {_FORMS}")
        amount = int(float(budget))
        if 0 < float(budget) < 1024:
            meant = f"{float(budget):.0%}" if budget < 1 else f"{budget}GB"
            raise ValueError(f'budget={budget!r} means that many bytes. Did you mean budget="{meant}"?')
    else:
        raise TypeError(f"budget must be a string, an int or None, not {type(budget).__name__}. {_FORMS}")
    if amount < 1024:
        raise ValueError(f"budget={budget!r} is less than 1,024 bytes. {_FORMS}")
    return amount


def _parse_text(text: str, total: int) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError(f"Cannot read budget={text!r}. {_FORMS}")
    number, percent, prefix, binary, _ = match.groups()
    value = Decimal(number)
    if percent:
        if value > 100:
            raise ValueError(f"budget={text!r} is more than the device has. Give at most 100%.")
        return int(value * total / 100)
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(value * (1024 if binary else 1000) ** power)


def format_bytes(amount: float, *, round_up: bool = False) -> str:
    """Three digits in decimal units. `round_up` gives a text that is safe to use as a budget."""
    if amount < 0:
        return f"-{format_bytes(-amount)}"
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if amount >= size:
            decimals = max(0, 2 - int(math.log10(amount / size)))
            step = size / 10**decimals
            steps = math.ceil(amount / step) if round_up else round(amount / step)
            return f"{steps / 10**decimals:.{decimals}f} {unit}"
    return f"{int(amount)} B"
