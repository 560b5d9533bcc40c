"""The times at which a fixed-step solver steps.

With s = i/steps for i = 0, ..., steps:

    uniform       t = s
    sinusoidal    t = s − 0.7 sin(2πs)/(2π)

The sinusoidal grid is the default. Its steps are shorter near t = 0 and t = 1, where the marginals
sharpen and the drift is stiffest.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral

from bridgematch.errors import InputError, lookup_option
from bridgematch.limits import MAX_SOLVER_STEPS

TIME_GRIDS: dict[str, Callable[[float], float]] = {
    "sinusoidal": lambda s: s - 0.7 * math.sin(2 * math.pi * s) / (2 * math.pi),
    "uniform": lambda s: s,
}


def validate_step_count(steps: object, name: str = "solver_steps") -> None:
    """Raise an `InputError` unless `steps`, the value of the setting `name`, is a valid count."""
    if not isinstance(steps, Integral) or not 1 <= int(steps) <= MAX_SOLVER_STEPS:
        raise InputError(
            f"{name} must be an integer from 1 to {MAX_SOLVER_STEPS:,}, not {steps!r}."
        )


def create_time_grid(
    steps: int,
    times: Sequence[float] = (),
    reverse: bool = False,
    *,
    spacing: str | Sequence[float] | None = None,
    start: float | None = None,
) -> list[float]:
    """Create the grid of a solve. It contains all of `times`, so no state is interpolated.

    >>> create_time_grid(4, [0.6, 0.75], spacing="uniform", start=0.25)
    [0.25, 0.5, 0.6, 0.75]

    Args:
        steps: the number of steps over the whole of [0, 1].
        times: the output times, in the order of integration. The grid ends at the last one.
        reverse: whether time decreases.
        spacing: a name in `TIME_GRIDS`, or the grid's times, in which case `steps` is unused.
        start: the first time; by default 0, or 1 in reverse.

    Returns:
        Distinct times in the order of integration.
    """
    validate_step_count(steps)
    if spacing is None or isinstance(spacing, str):
        warp = lookup_option("time_grid", spacing or "sinusoidal", TIME_GRIDS)
        spacing = [round(warp(index / steps), 12) for index in range(steps + 1)]
    start = float(reverse) if start is None else start
    grid = sorted({0.0, 1.0, start, *spacing, *times}, reverse=reverse)
    grid = grid[grid.index(start) :]
    for t in set(times).difference(grid):
        raise InputError(
            f"t={t:g} precedes start={start:g} in the direction of integration. "
            f"Set reverse={not reverse}, or change t."
        )
    return grid[: grid.index(times[-1]) + 1] if times else grid
