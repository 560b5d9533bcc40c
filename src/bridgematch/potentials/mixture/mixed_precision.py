"""A float64 mixture potential that evaluates its K quadratics in float32, for faster sampling.

With full matrices in many dimensions, those evaluations are nearly all of a draw's cost. The Bass
map is then inverted only to a small fraction of the noise of a draw. The random numbers and the
Gaussian step remain in float64, so a seed gives the same draws up to that error.
"""

import math
from dataclasses import fields
from functools import cached_property
from typing import Any, Self

import torch
from torch import Generator, Tensor

from bridgematch.potentials.mixture.bass import BassMap, InverseSolution
from bridgematch.potentials.mixture.potential import MixturePotential

NOISE_TOLERANCE = 0.01  # on the distance |ΔY| over all coordinates, as a fraction of √ε
MIN_TOLERANCE, MAX_FLOAT32_ITERATIONS = 1e-4, 100
MIN_POINT_COUNT = 64  # For fewer points, float32 saves no time.
MAX_FLOAT32_LOGIT = 1e5  # Rounding changes a weight by about 1% at this magnitude.


class MixedPrecisionPotential(MixturePotential):
    """Uses float32 where that is faster and accurate enough, and float64 elsewhere."""

    @classmethod
    def from_potential(cls, potential: MixturePotential) -> Self:
        """Return the mixed-precision version of a float64 `potential`, sharing its tensors."""
        return cls(**_get_fields(potential))

    def invert_bass_map(self, t: float, x: Tensor) -> Tensor:
        solution = self._solve_in_float32(t, x)
        return super().invert_bass_map(t, x) if solution is None else solution.y.T.double()

    def sample_endpoints(
        self, x_0: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        if (solution := self._solve_in_float32(0.0, x_0)) is None:
            y_0, weights = super().invert_bass_map(0.0, x_0), None
        else:
            y_0, weights = solution.y.T.double(), solution.weights
        return y_0, self.sample_endpoint(y_0, generator, weights)

    def apply_bass_map(self, t: float, y: Tensor) -> Tensor:
        if math.isfinite(self.beta) and (bass_map := self._get_float32_map(t, y)):
            return y + bass_map.u.compute_gradient(y.T.float()).T.double() / self.beta
        return super().apply_bass_map(t, y)

    def compute_component_weights(self, y_0: Tensor) -> Tensor:
        if bass_map := self._get_float32_map(0.0, y_0):
            return bass_map.u.compute_weights(y_0.T.float()).double()
        return super().compute_component_weights(y_0)

    @cached_property
    def _float32(self) -> MixturePotential:
        return MixturePotential(**_get_fields(self)).to(torch.float32)

    def _solve_in_float32(self, t: float, x: Tensor) -> InverseSolution | None:
        """Invert the Bass map at `x` (n, d), or return None if float32 does not suffice."""
        if math.isinf(self.beta) or (bass_map := self._get_float32_map(t, x)) is None:
            return None
        # The error in Y is at most the residual divided by the Jacobian's smallest eigenvalue.
        min_jacobian = float(bass_map.u.compute_jacobian_eigenvalues(self.beta).min())
        tolerance = max(NOISE_TOLERANCE * math.sqrt(self.eps) * min_jacobian, MIN_TOLERANCE)
        solution = bass_map.solve(x.T.contiguous().float(), tolerance, MAX_FLOAT32_ITERATIONS)
        return None if solution.failure_count else solution

    def _get_float32_map(self, t: float, points: Tensor) -> BassMap | None:
        """Return the float32 Bass map at `t`, or None if `points` (n, d) need float64."""
        if not self.uses_sparse_kernels or points.requires_grad or len(points) < MIN_POINT_COUNT:
            return None
        bass_map = self._float32.get_bass_map(t)
        u = bass_map.u
        radius = points.norm(dim=1).max() + u.centre.norm(dim=1).max()
        bound = u.curvature.abs().max() * radius**2 / 2 + u.slope.norm(dim=1).max() * radius
        return bass_map if bound < MAX_FLOAT32_LOGIT * self.eps else None


def _get_fields(potential: MixturePotential) -> dict[str, Any]:
    """Return the constructor arguments of `potential`."""
    return {field.name: getattr(potential, field.name) for field in fields(potential)}
