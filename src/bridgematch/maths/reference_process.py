"""The reference process of a Schrödinger bridge: dX = −θ X dt + √ε dW.

θ = 0 is Brownian motion. The process is reversible, so its drift is the same in both directions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Self

from torch import Generator, Tensor, nn

from bridgematch.maths.solvers import integrate
from bridgematch.maths.time_grids import create_time_grid


class ReferenceProcess(nn.Module):
    """A sampler with exact transitions, which draws the same noise as `Fields` on the same grid.

    Args:
        eps: the variance per unit time, ε.
        solver_steps: the number of steps over [0, 1].
        theta: the rate of mean reversion, θ.
    """

    networks = ()

    def __init__(self, eps: float, solver_steps: int, theta: float = 0.0) -> None:
        super().__init__()
        self.eps, self.solver_steps, self.theta = eps, solver_steps, theta

    def wrap_networks(self, wrapper: Callable[[nn.Module], nn.Module]) -> Self:
        """Return this process, which has no network to wrap."""
        return self

    def drift(self, t: float | Tensor, x: Tensor, reverse: bool = False) -> Tensor:
        """Return −θ x, the drift along the direction of integration."""
        return -self.theta * x

    def step(self, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
        """Return the states after one exact transition. See `solvers.Step`."""
        if not (decay := self.theta * abs(dt)):
            return x + noise
        return math.exp(-decay) * x + math.sqrt(-math.expm1(-2 * decay) / (2 * decay)) * noise

    def sample(
        self, x: Tensor, times: Sequence[float], reverse: bool, generator: Generator | None
    ) -> Tensor:
        """Return the states (len(times), n, ...) at `times`. See `Fields.sample`."""
        grid = create_time_grid(self.solver_steps, times, reverse)
        return integrate(self.step, x, grid, times, self.eps, generator)
