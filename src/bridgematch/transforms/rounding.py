"""Decimal grids: the number of decimal places that a column is recorded with."""

import torch
from torch import Tensor

MAX_EXPONENT = 9
SCREENING_SIZE = (
    32  # A subsample of this size rules out most steps before the whole column is read.
)


def find_decimal_step(x: Tensor) -> float:
    """Find the decimal grid of one column.

    Args:
        x: The column's values (n,).

    Returns:
        The largest power of ten of which every value is a multiple, or 0 if there is none.
    """
    screening_values = x[:: len(x) // SCREENING_SIZE + 1]
    is_float32 = x.dtype == torch.float32 or all(
        (values.float() == values).all() for values in (screening_values, x)
    )
    magnitude = float(x.abs().max())
    # On a grid as fine as the floating-point type's own, every value is a multiple.
    resolution = magnitude * (2**-22 if is_float32 else 1e-12)
    powers = (10.0**exponent for exponent in range(MAX_EXPONENT, -MAX_EXPONENT - 1, -1))
    steps = [step for step in powers if (step == 1 or step > resolution) and step <= magnitude]

    def is_on_grid(values: Tensor, step: Tensor) -> Tensor:
        values = values.double()
        rounded = round_to_step(values, step)
        if is_float32:
            return (rounded.float() == values).all(-1)
        return ((rounded - values).abs() <= 1e-15 * magnitude * (step < 1)).all(-1)

    candidates = x.new_tensor(steps, dtype=torch.float64)
    candidates = candidates[is_on_grid(screening_values, candidates[:, None])]
    return next((float(step) for step in candidates if is_on_grid(x, step)), 0.0)


def round_to_step(x: Tensor, step: Tensor) -> Tensor:
    """Round each column to its decimal grid. A fractional step has a straight-through gradient.

    Args:
        x: Rows (..., d).
        step: Each column's power of ten, or 0 to leave it unrounded, (d,).

    Returns:
        The rounded rows (..., d), which equal the parsed decimal literals exactly.
    """
    step, values = step.to(x.device), x.detach().double()
    numerator = step.clamp_min(1)
    denominator = step.where(step > 0, 1).reciprocal().round().clamp_min(1)
    rounded = (values * denominator / numerator).round() * numerator / denominator
    straight_through = (x - x.detach()).nan_to_num() * (step < 1)  # Adding it also turns −0 into 0.
    return torch.where(step > 0, rounded.to(x.dtype) + straight_through, x)
