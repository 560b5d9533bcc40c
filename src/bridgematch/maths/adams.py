"""Adams' predictor–corrector for an ODE, which has order 3 with one evaluation in each step.

    predict    x_{n+1} = x_n + ∫ of the line through the slopes f_{n−1} and f_n
    correct    replace that integral by one of the parabola through f_{n−1}, f_n and f_{n+1}

The corrector's slope f_{n+1} is the one that the next step evaluates, so each step first corrects
the previous one. The first step has no earlier slope, and is a midpoint step.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from bridgematch.maths.adaptive_solvers import Drift

# Extrapolating from two slopes that are closer in time than this fraction of the step would amplify
# their errors. An output time can be arbitrarily close to a grid point.
MIN_SPACING_FRACTION = 0.2


class AdamsStep:
    """The `Step` of one solve. It keeps the last slopes, so its calls must be consecutive."""

    def __init__(self, drift: Drift) -> None:
        self._drift = drift
        self._slopes: dict[float, Tensor] = {}  # by time, in the order of evaluation
        self._prediction: tuple[float, Tensor] | None = None  # the last step's time and increment

    def __call__(self, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
        slope = self._drift(x, t)
        if self._prediction is not None:
            start, increment = self._prediction
            x = x - increment + _integrate_slopes(self._slopes | {t: slope}, start, t)
        spacing = MIN_SPACING_FRACTION * abs(dt)
        if earlier_times := [s for s in self._slopes if abs(t - s) >= spacing]:
            self._slopes = {earlier_times[-1]: self._slopes[earlier_times[-1]], t: slope}
        else:
            midpoint_slope = self._drift(x.add(slope, alpha=dt / 2), t + dt / 2)
            self._slopes = {t: slope, t + dt / 2: midpoint_slope}
        self._prediction = t, _integrate_slopes(self._slopes, t, t + dt)
        return x + self._prediction[1]


def _integrate_slopes(slopes: dict[float, Tensor], start: float, end: float) -> Tensor:
    """Integrate the polynomial through at most three `slopes` from `start` to `end`."""
    times = list(slopes)
    weights = [_integrate_lagrange_basis(time, times, start, end) for time in times]
    total = weights[0] * slopes[times[0]]
    for weight, time in zip(weights[1:], times[1:], strict=True):
        total = total.add(slopes[time], alpha=weight)
    return total


def _integrate_lagrange_basis(
    time: float, times: Sequence[float], start: float, end: float
) -> float:
    """Integrate the polynomial that is 1 at `time` and 0 at the other `times` (Simpson's rule)."""
    first, middle, last = (
        math.prod((s - other) / (time - other) for other in times if other != time)
        for s in (start, (start + end) / 2, end)
    )
    return (end - start) * (first + 4 * middle + last) / 6
