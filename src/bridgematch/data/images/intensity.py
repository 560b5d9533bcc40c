"""Conversion between stored pixel values and a model's: x = (value − black) / (white − black)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridgematch.io.images.raster import PIXEL_TYPES

Pixels = NDArray[Any]  # (height, width, channels), in the image's stored dtype and units


class IntensityRange(NamedTuple):
    """The pixel dtype of an image set, and the stored values that map to 0 and to 1."""

    dtype: str
    black: float
    white: float

    @classmethod
    def from_dtype(cls, dtype: np.dtype[Any]) -> "IntensityRange":
        """Return [0, 1] for a floating-point `dtype`, and [0, its maximum] for an integer one."""
        return cls(dtype.name, 0, 1 if dtype.kind == "f" else np.iinfo(dtype).max)

    def normalise(self, pixels: Pixels) -> Pixels:
        """Return `pixels` as float64, with `black` at 0 and `white` at 1."""
        x = np.subtract(pixels, self.black, dtype=np.float64)
        x /= self.white - self.black  # In place, since a photograph is large.
        return x

    def restore(self, x: Pixels) -> Pixels:
        """Invert `normalise`. Values are clipped to the dtype's limits, so may exceed `white`."""
        values = np.multiply(x, self.white - self.black, dtype=np.float64)
        values += self.black
        if np.issubdtype(self.dtype, np.integer):
            limits = np.iinfo(self.dtype)
            values.round(out=values).clip(limits.min, limits.max, out=values)
        return values.astype(self.dtype)


UINT8_RANGE = IntensityRange("uint8", 0, 255)


def interpolate_intensity_range(
    ranges: Sequence[IntensityRange], t: float | None, reverse: bool
) -> IntensityRange:
    """Return the range in which to write the outputs at time `t`.

    Args:
        ranges: The source's and the target's ranges. Empty means 8-bit images.
        t: A time in [0, 1], or None for the end of the transport.
        reverse: Whether the transport runs from the target to the source.

    Returns:
        The linear interpolation of the two ranges if they share a dtype, and otherwise the range
        of the destination.
    """
    source, target = ranges or (UINT8_RANGE, UINT8_RANGE)
    if t is None or source.dtype != target.dtype:
        return source if reverse else target
    black, white = (a + t * (b - a) for a, b in zip(source[1:], target[1:], strict=True))
    return IntensityRange(source.dtype, black, white)


def parse_intensity_ranges(stored: Sequence[Sequence[Any]]) -> tuple[IntensityRange, ...]:
    """Validate the `[dtype, black, white]` lists of a model file, of which there are 0 or 2."""
    ranges = tuple(IntensityRange(*values) for values in stored)
    are_valid = (r.dtype in PIXEL_TYPES and 0 < r.white - r.black < math.inf for r in ranges)
    if len(ranges) not in (0, 2) or not all(are_valid):
        raise ValueError("its image depths are out of range")
    return ranges
