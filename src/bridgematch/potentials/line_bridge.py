"""A reference solver for the Schrödinger–Bass bridge in one dimension, on a grid.

It shares no code with the fitted potentials, so it can test them. From the map X_1(y) it computes
u_1, then u_0 and the distribution of Y_0. It propagates that to Y_1, and moves X_1 a small step
toward the monotone map from Y_1 to the target.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bridgematch.errors import NumericalError

type Array = NDArray[np.float64]

NODE_COUNT, MAX_ITERATIONS, STEP_SIZE, MOMENTUM = 801, 30_000, 0.2, 0.8


@dataclass(frozen=True)
class LineBridge:
    """The solution.

    Attributes:
        initial_points: Increasing values of X_0, (G,).
        means: E[X_1 | X_0] at those values, (G,).
        covariance: Cov(X_0, X_1).
        cost: The transport cost. At β = 0, it is the limit of the cost over β.
    """

    initial_points: Array
    means: Array
    covariance: float
    cost: float

    def compute_mean(self, x_0: Array) -> Array:
        """Return E[X_1 | X_0] (n,) at X_0 = `x_0`, (n,)."""
        return np.asarray(np.interp(x_0, self.initial_points, self.means))

    @classmethod
    def solve(
        cls, source: Array, target: Array, eps: float, beta: float, tolerance: float = 1e-4
    ) -> Self:
        """Solve the bridge between two samples. A heavy tail converges last, and slowly.

        Args:
            source: Samples at time 0, (n,).
            target: Samples at time 1, (m,). At β = 0, their mean is taken to be the source's.
            eps: The reference variance ε.
            beta: The penalty β.
            tolerance: The root mean square error of X_1, over the target's standard deviation.

        Returns:
            The solution.
        """
        centre, shift = source.mean(), (target.mean() - source.mean()) * (beta > 0)
        source, target = np.sort(source - centre), np.sort(target - target.mean())
        variance = target.var()
        # An extreme value is reached by drift and by volatility, in the ratio of β to 1.
        extent = max(abs(source).max(), abs(target).max() * beta / (1 + beta)) + 5 * eps**0.5
        y, spacing = np.linspace(-extent, extent, NODE_COUNT, retstep=True)
        edges = np.append(y - spacing / 2, extent + spacing / 2)
        costs = np.subtract.outer(y, y) ** 2 / (2 * eps)
        probabilities = np.linspace(0, 1, len(target) + 1)
        partial_moments = [np.append(0, (target**p).cumsum()) / len(target) for p in (1, 2)]
        x_1, velocity = np.clip(y, target[0], target[-1]), np.zeros(NODE_COUNT)
        absorbed = np.full(NODE_COUNT, np.inf)
        for _ in range(MAX_ITERATIONS):
            displacement = x_1 - y
            v_1 = spacing * (displacement.cumsum() - displacement / 2)
            v_1 -= v_1[NODE_COUNT // 2]
            log_h_1 = beta / eps * v_1
            if abs(log_h_1 - absorbed).max() > 30:  # The kernel absorbs h_1, to avoid overflow.
                absorbed, maxima = log_h_1, (log_h_1 - costs).max(1)
                kernel = np.exp(np.maximum(log_h_1 - costs - maxima[:, None], -300))
            h_1 = np.exp(log_h_1 - absorbed)
            h_0, x_sums, y_sums = (kernel @ (h_1 * f) for f in (1, x_1, y))
            x_0 = np.maximum.accumulate(y + (x_sums - y_sums) / h_0)
            mass_0 = np.diff(_compute_cdf(source, np.interp(edges, y, x_0)))
            mass_1 = h_1 * ((mass_0 / h_0) @ kernel)
            cdf = np.append(0, mass_1.cumsum())
            # Each node maps to the mean of its quantile range of the target, which may span a gap.
            first, second = (np.diff(np.interp(cdf, probabilities, m)) for m in partial_moments)
            quantiles = np.interp(cdf[1:], probabilities[1:], target)
            change = np.where(mass_1 > 1e-9, first / mass_1.clip(1e-9), quantiles) - x_1
            if mass_1 @ change**2 < tolerance**2 * variance:
                break
            # Far out in a tail, a small change of X_1 is a large change of u_1.
            damping = 1 + beta / eps * (variance + x_1**2)
            velocity = MOMENTUM * velocity + STEP_SIZE * change / damping
            x_1 = x_1 + velocity
        else:
            raise NumericalError(
                f"The grid solver did not reach tolerance={tolerance:g} in {MAX_ITERATIONS:,} "
                "iterations. Increase tolerance."
            )
        y_0 = np.interp(source, x_0, y)
        if beta:
            v_0 = (np.log(h_0 * spacing / (2 * np.pi * eps) ** 0.5) + maxima) * eps / beta
        else:
            v_0 = kernel @ v_1 / h_0
        terminal_envelope = mass_1 @ (v_1 + y**2 / 2) - first @ y + second.sum() / 2
        initial_envelope = np.mean(np.interp(y_0, y, v_0) + (source - y_0) ** 2 / 2)
        cost = (beta or 1) * (terminal_envelope - initial_envelope) + shift**2 / 2
        covariance = np.mean(source * np.interp(y_0, y, x_sums / h_0))
        return cls(x_0 + centre, x_sums / h_0 + centre + shift, float(covariance), float(cost))


def _compute_cdf(ordered: Array, edges: Array) -> Array:
    """Return the sample's CDF at `edges`, with any mass beyond them in the outermost cells."""
    cdf = np.interp(edges, ordered, np.linspace(0, 1, len(ordered)))
    cdf[0], cdf[-1] = 0, 1
    return np.asarray(cdf)
