"""Which values are black and white in images of more than 8 bits.

Files seldom say: 12 bits are stored as 16, and floats have any unit. One range serves all the images of a type, since
scaling each by itself would erase their differences in brightness.
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lean_trainer._recipes.errors import BadArgument

#: Black, and white.
Range = tuple[float, float]
#: Pillow's modes, and the type of their values.
DEEP_MODES = {"F": "float", "I": "32-bit"} | dict.fromkeys(("I;16", "I;16L", "I;16B", "I;16N"), "16-bit")
_STANDARD = ((0, 1), (0, 255), (0, 65535))
#: Of the 256 grey levels, a typical image must keep this many.
_FEWEST_LEVELS = 16
_CONVERT = "Convert the images to 8 bits, with the values of your choice for black and white."


class Extent(NamedTuple):
    path: Path
    kind: str
    low: float
    high: float


def find_ranges(extents: Sequence[Extent]) -> dict[str, Range]:
    kinds: dict[str, list[Extent]] = {}
    for extent in extents:
        if not math.isfinite(extent.high - extent.low):
            raise BadArgument(f"{extent.path} has pixels that are NaN or infinite. Fill them, or remove the file.")
        kinds.setdefault(extent.kind, []).append(extent)
    # Of 16 bits in colour, Pillow gives only the upper 8.
    if (colour := kinds.pop("colour", None)) and max(each.high for each in colour) < 4 * _FEWEST_LEVELS:
        raise BadArgument(f"{colour[0].path} uses few of its 16 bits a colour, and would be nearly black. {_CONVERT}")
    return {kind: _range_of(each) for kind, each in kinds.items()}


def to_8_bits(values: np.ndarray, range_: Range) -> np.ndarray:
    black, white = range_
    return np.clip((values.astype(np.float64) - black) * (256 / (white - black)), 0, 255).astype(np.uint8)


def _range_of(extents: list[Extent]) -> Range:
    """The bits that are in use, or 0 to 1. If that leaves the images too little contrast, just their own values."""
    lowest, highest = min(extents, key=lambda each: each.low), max(extents, key=lambda each: each.high)
    low, high, varied = lowest.low, highest.high, [each for each in extents if each.high > each.low]
    typical = statistics.median_low(each.high - each.low for each in varied) if varied else math.inf
    black, white = 0.0, 1.0 if lowest.kind == "float" and high <= 1 else 2.0 ** max(8, int(high).bit_length()) - 1
    if low < high and (low < 0 or 256 * typical < 2 * _FEWEST_LEVELS * white):
        black, white = low, high
    faintest = min(varied, key=lambda each: each.high - each.low, default=None)
    level = (white - black) / 256
    if faintest and (typical < _FEWEST_LEVELS * level or faintest.high - faintest.low < level):
        raise BadArgument(
            f"{faintest.path} has values from {faintest.low:g} to {faintest.high:g}, and would be nearly one grey "
            f"on a scale that holds {lowest.path}'s {low:g} and {highest.path}'s {high:g}. {_CONVERT}"
        )
    if (black, white) not in _STANDARD:
        warnings.warn(
            f"{lowest.kind} images such as {highest.path} are read with {black:.10g} as black and {white:.10g} as "
            "white. Scale images in the same way for the trained model.",
            stacklevel=4,
        )
    return black, white
