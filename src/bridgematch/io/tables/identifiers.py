"""Detect integer columns that identify or date their rows, and so are not measurements."""

import math

import numpy as np
from numpy.typing import NDArray

MIN_ROW_COUNT = 5
MIN_CHI_SQUARE_COUNT = 8  # The uniformity test needs this many rows, and possible values.
TABLES_PER_FALSE_POSITIVE = 200  # The uniformity test's level, for all columns of a table together


def detect_identifier_type(values: NDArray[np.float64], column_count: int) -> str | None:
    """Test whether a numeric column resembles row numbers, codes or dates.

    Args:
        values: The column's values, of shape (n,), without NaN.
        column_count: The number of columns of the table, to correct for multiple testing.

    Returns:
        A description for the error message, or None for a measurement.
    """
    if len(values) < MIN_ROW_COUNT or not (values >= 0).all() or (values % 1).any():
        return None
    if values.max() >= 2**53:  # No measurement has that many significant digits.
        return "codes"
    distinct_values, counts = np.unique(values.astype(np.int64), return_counts=True)
    step = int(np.gcd.reduce(distinct_values - distinct_values[0])) or 1
    grid_size = int(np.ptp(distinct_values)) // step + 1  # The possible values within the range
    differences = np.diff(values)
    is_monotonic = (differences >= 0).all() or (differences <= 0).all()
    # Repeated numbers count only from 1, and past 12, which rules out ratings and months.
    is_counter = counts.max() == 1 or (distinct_values[0] == 1 and grid_size > 12)
    is_consecutive = is_monotonic and is_counter and grid_size == len(distinct_values)
    if is_consecutive or _is_underdispersed(counts, grid_size, column_count):
        return "a running number"
    return "codes or dates" if _is_fixed_length_code(values, distinct_values, grid_size) else None


def _is_underdispersed(counts: NDArray[np.intp], grid_size: int, column_count: int) -> bool:
    """Return whether the values fill their grid more evenly than independent draws would.

    This tests the lower tail of Pearson's χ², by the Wilson–Hilferty approximation.
    """
    row_count = int(counts.sum())
    if min(grid_size, row_count) < MIN_CHI_SQUARE_COUNT:
        return False
    chi_square = max(grid_size * int(counts @ counts) / row_count - row_count, 0)
    variance = 2 / 9 / (grid_size - 1)
    z_score = (math.cbrt(chi_square / (grid_size - 1)) - 1 + variance) / math.sqrt(variance)
    return z_score < -math.sqrt(2 * math.log(TABLES_PER_FALSE_POSITIVE * column_count))


def _is_fixed_length_code(
    values: NDArray[np.float64], distinct_values: NDArray[np.int64], grid_size: int
) -> bool:
    """Return whether the values are like postcodes: of equal length, unrounded and not Gaussian."""
    digit_count = len(str(distinct_values[0]))
    has_fixed_length = digit_count >= 4 and digit_count == len(str(distinct_values[-1]))
    if not has_fixed_length or not (distinct_values % 10).any():
        return False
    if 2 * len(distinct_values) <= len(values) and grid_size > 20 * len(distinct_values):
        return True  # A few scattered values recur.
    # The kurtosis of a uniform distribution is 1.8, and that of a Gaussian is 3.
    has_tails = ((values - values.mean()) ** 4).mean() > 2.2 * values.var() ** 2
    is_bell_shaped = has_tails and values.std() > values.mean() / 10
    return digit_count > 4 and not is_bell_shaped
