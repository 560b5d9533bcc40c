"""The range of each column in each training snapshot, with a margin for unseen samples."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from bridgematch.errors import RangeWarning
from bridgematch.maths.anonymity import MIN_GROUP_SIZE, compute_lower_bound
from bridgematch.transforms.moments import sort_columns

TAIL_FRACTION, MIN_TAIL_SIZE = 0.01, 20
TAIL_MARGIN = 3  # times the distance from a bound to the mean of its tail
WIDTH_MARGIN = 0.05  # as a fraction of the range


def fit_input_ranges(samples: Sequence[Tensor]) -> Tensor:
    """Fit limits that a new row from the training distribution seldom exceeds.

    Args:
        samples: The rows (n, d) of each snapshot.

    Returns:
        The lower and upper limits, (snapshots, 2, d).
    """
    ranges = torch.stack([_fit_range(x) for x in samples])
    pooled = torch.stack([ranges[:, 0].amin(0), ranges[:, 1].amax(0)])
    # A constant column, or a single starting point, says nothing about plausible inputs.
    return ranges.where(ranges[:, :1] < ranges[:, 1:], pooled)


def _fit_range(x: Tensor) -> Tensor:
    """Return the limits (2, d) of one snapshot `x` (n, d)."""
    columns = sort_columns(x)
    if len(x) < MIN_GROUP_SIZE:
        return columns.mean(1).expand(2, -1)
    tail_size, limits = max(MIN_TAIL_SIZE, int(TAIL_FRACTION * len(x))), []
    for signed in (columns, -columns.flip(1)):  # The upper limit is a negated lower limit.
        bound = signed.new_tensor([compute_lower_bound(column) for column in signed])
        limits.append(bound - TAIL_MARGIN * (signed[:, :tail_size] - bound[:, None]).mean(1))
    margin = -WIDTH_MARGIN * (limits[0] + limits[1])
    return torch.stack([limits[0] - margin, margin - limits[1]])


def find_out_of_range(x: Tensor, limits: Tensor) -> Tensor:
    """Find the values outside the training range.

    Args:
        x: Rows (n, d).
        limits: The lower and upper limits, (2, d) or (n, 2, d).

    Returns:
        A boolean mask (n, d).
    """
    low, high = limits.to(x).unbind(-2)
    return (x < low) | (x > high)


def warn_out_of_range(x: Tensor, limits: Tensor, names: Sequence[str] | None) -> None:
    """Issue a `RangeWarning` that names the first value outside the training range, if any.

    Args:
        x: Rows (n, d).
        limits: The lower and upper limits, (2, d) or (n, 2, d).
        names: The names of the columns, or None to number them from 1.
    """
    if not (is_outside := find_out_of_range(x, limits)).any():
        return
    row, column = is_outside.nonzero()[0].tolist()
    other_count = int(is_outside.any(1).sum()) - 1
    others = f", as are values in {other_count:,} more rows" if other_count else ""
    warnings.warn(
        f"The input's row {row + 1}, column {names[column] if names else column + 1!r} is "
        f"{x[row, column].item():g}, which is outside the training range{others}. The output of "
        "such a row is an extrapolation in every column. Set check_range=False to accept that.",
        RangeWarning,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )
