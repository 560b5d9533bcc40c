"""The conditional distribution of one step of a time series, and the bridge within that step.

The past sets a drift m, a volatility matrix A and a mixture for the innovation z:

    r = m + A z,     z = μ_k + c_k ξ with probability w_k,     ξ_i ~ Student-t(ν_i).

A Student-t variable is normal given a latent variance. So given its *regime*, which is k and those
variances, a step is N(a, Σ), and the Schrödinger–Bass bridge from 0 to it has a closed form. Along
an eigenvector of Σ with eigenvalue ε σ², let q > 0 solve (1 + β) q² − β σ q = 1. Then

    X_t = t a + κ_t Y_t,     κ_t = 1 + q (σ − q) / (1 + t (q² − 1)),

where Y is a Brownian bridge of variance ε from 0 to Y_1 ~ N(0, ε q²). The volatility of X is
√ε κ_t. It is √ε at β = ∞, where the regime drops out, and √ε σ at β = 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.distributions import Chi2, StudentT

from bridgematch.maths.paths import sample_brownian_bridge


class Regime(NamedTuple):
    """The mean (n, d) and the standard deviation (n, d) of a normal innovation."""

    mean: Tensor
    std: Tensor


@dataclass(frozen=True)
class StepDistribution:
    """The distributions of n steps in d channels.

    The volatility is A = diag(`log_scale`.exp()) · `whitening`⁻¹ · (a stretch along each factor).

    Attributes:
        drift: m, (n, d).
        log_scale: The logarithm of each channel's scale, (n, d).
        whitening: The constant matrix that decorrelates the scaled channels, (d, d).
        factors: Orthonormal directions, (d, p).
        log_stretch: The logarithm of the stretch along each direction, (n, p).
        log_weights: log w, (n, K).
        means: μ, (n, d, K).
        log_stds: log c, (n, d, K).
        degrees_of_freedom: ν, above 2, (d,).
    """

    drift: Tensor
    log_scale: Tensor
    whitening: Tensor
    factors: Tensor
    log_stretch: Tensor
    log_weights: Tensor
    means: Tensor
    log_stds: Tensor
    degrees_of_freedom: Tensor

    def log_prob(self, residuals: Tensor) -> Tensor:
        """Return the log-densities (n,) of the steps `residuals`, (n, d)."""
        scores = (self.compute_innovations(residuals)[..., None] - self.means) / self.log_stds.exp()
        student = StudentT(self.degrees_of_freedom[:, None], validate_args=False)
        components = (student.log_prob(scores) - self.log_stds).sum(1) + self.log_weights
        log_volume = self.log_scale.sum(1) + self.log_stretch.sum(1) - self.whitening.slogdet()[1]
        return components.logsumexp(1) - log_volume

    def compute_innovations(self, residuals: Tensor) -> Tensor:
        """Return z = A⁻¹ (r − m), (n, d), for the steps r = `residuals`, (n, d)."""
        whitened = (residuals - self.drift) / self.log_scale.exp() @ self.whitening
        return self._stretch(whitened, -self.log_stretch)

    def apply_volatility(self, innovations: Tensor) -> Tensor:
        """Return A z for z = `innovations`, of shape (..., n, d)."""
        stretched = self._stretch(innovations, self.log_stretch)
        return stretched @ torch.linalg.inv_ex(self.whitening)[0] * self.log_scale.exp()

    def compute_innovation_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean (n, d) and the standard deviation (n, d) of z."""
        weights = self.log_weights.exp()[:, None]
        mean = (weights * self.means).sum(2)
        variances = self._compute_component_variances() + (self.means - mean[..., None]).square()
        return mean, (weights * variances).sum(2).sqrt()

    def compute_std(self) -> Tensor:
        """Return the standard deviation (n, d) of each channel's step."""
        weights = self.log_weights.exp()[:, None]
        within = self._compute_covariance_factor(
            (weights * self._compute_component_variances()).sum(2).sqrt()
        )
        offsets = (self.means - (weights * self.means).sum(2, keepdim=True)) * weights.sqrt()
        between = self.apply_volatility(offsets.movedim(2, 0))
        return (within.square().sum(2) + between.square().sum(0)).sqrt()

    def sample_regime(self) -> Regime:
        """Draw the regime of each step, with torch's global generator."""
        uniform = torch.rand_like(self.log_weights[:, :1])
        index = (self.log_weights.exp().cumsum(1)[:, :-1] < uniform).sum(1)
        index = index[:, None, None].expand(*self.drift.shape, 1)
        precision = Chi2(self.degrees_of_freedom, validate_args=False).sample(index.shape[:1])
        std = self.log_stds.gather(2, index)[..., 0].exp()
        return Regime(
            self.means.gather(2, index)[..., 0], std * (self.degrees_of_freedom / precision).sqrt()
        )

    def sample_bridge(
        self,
        regime: Regime,
        residuals: Tensor,
        times: Sequence[float],
        eps: float,
        beta: float,
        generator: Generator | None,
    ) -> Tensor:
        """Sample the bridge from 0 to a given step.

        Args:
            regime: The regime that the step was drawn from.
            residuals: The step X_1, (n, d).
            times: Increasing times in (0, 1).
            eps: The variance ε of the reference process.
            beta: The penalty β on changing the volatility, from 0 to ∞.
            generator: The source of the noise.

        Returns:
            X at `times`, (len(times), n, d).
        """
        origin = torch.zeros_like(residuals)
        if math.isinf(beta):
            return sample_brownian_bridge(origin, residuals, times, eps, generator)
        mean = self.drift + self.apply_volatility(regime.mean)
        axes, stds, _ = torch.linalg.svd(self._compute_covariance_factor(regime.std))
        sigma = (stds / math.sqrt(eps)).double()
        q = (beta * sigma + ((beta * sigma) ** 2 + 4 * (1 + beta)).sqrt()) / (2 * (1 + beta))
        t = q.new_tensor(times)[:, None, None]
        stretch = 1 + q * (sigma - q) / (1 + t * (q.square() - 1))
        y_1 = torch.einsum("nij,ni->nj", axes, residuals - mean) * (q / sigma).to(mean)
        y = sample_brownian_bridge(origin, y_1, times, eps, generator)
        return t.to(mean) * mean + torch.einsum("nij,tnj->tni", axes, stretch.to(mean) * y)

    def _stretch(self, z: Tensor, log_stretch: Tensor) -> Tensor:
        return z + (z @ self.factors * log_stretch.expm1()) @ self.factors.T

    def _compute_component_variances(self) -> Tensor:
        student_variance = self.degrees_of_freedom / (self.degrees_of_freedom - 2)
        return (2 * self.log_stds).exp() * student_variance[:, None]

    def _compute_covariance_factor(self, std: Tensor) -> Tensor:
        """Return A diag(`std`), (n, d, d), for `std` (n, d)."""
        return self.apply_volatility(std.diag_embed().movedim(1, 0)).movedim(0, 2)
