"""Fit a low-dimensional Gaussian mixture by expectation-maximisation (EM).

Both steps are one matrix product with the features φ(x) = (x xᵀ, x, 1), since

    log w_k N(x; μ_k, Σ_k) = θ_k · φ(x),      Σ_i r_ki φ(x_i) = the moments of component k.

Every default fit runs this several times. scikit-learn's `GaussianMixture` loops over the
components instead, which is several times slower, and its import takes longer than these fits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MIN_VARIANCE = 1e-6  # Added to each covariance's diagonal, for data of about unit variance


class GaussianMixture(NamedTuple):
    """A mixture with `weights` (K,), `means` (K, d) and `covariances` (K, d, d)."""

    weights: Tensor
    means: Tensor
    covariances: Tensor

    @classmethod
    def fit(cls, x: Tensor, responsibilities: Tensor, iteration_count: int) -> "GaussianMixture":
        """Run EM from given responsibilities.

        Args:
            x: The float64 samples, of shape (n, d), centred and with about unit variance.
            responsibilities: The initial weight of each component for each sample, (K, n).
            iteration_count: The number of M-steps.

        Returns:
            The mixture.
        """
        features = _compute_features(x)
        mixture = cls._from_moments(responsibilities @ features, x.shape[1])
        for _ in range(iteration_count - 1):
            logits = mixture._compute_coefficients() @ features.T
            # The clamp avoids subnormal numbers, which are slow.
            responsibilities = logits.sub_(logits.amax(0)).clamp_min_(-40).exp_()
            responsibilities /= responsibilities.sum(0)
            mixture = cls._from_moments(responsibilities @ features, x.shape[1])
        return mixture

    def compute_logits(self, x: Tensor) -> Tensor:
        """Return log w_k N(x; μ_k, Σ_k), of shape (K, n), for `x` of shape (n, d)."""
        return self._compute_coefficients() @ _compute_features(x).T

    def compute_bic(self, x: Tensor) -> float:
        """Return the Bayesian information criterion on `x` (n, d). Lower is better."""
        component_count, dim = self.means.shape
        parameter_count = component_count * (dim + 1) * (dim + 2) / 2 - 1
        log_likelihood = float(self.compute_logits(x).logsumexp(0).sum())
        return parameter_count * math.log(len(x)) - 2 * log_likelihood

    @classmethod
    def _from_moments(cls, moments: Tensor, dim: int) -> "GaussianMixture":
        """Return the M-step's mixture, given the weighted feature sums (K, d² + d + 1)."""
        second_moments, sums, counts = moments.split([dim**2, dim, 1], 1)
        means = sums / (counts + 1e-30)
        scatters = second_moments.view(-1, dim, dim) - sums[:, :, None] * means[:, None]
        # One sample's worth of the pooled covariance keeps a tiny component from collapsing.
        covariances = (scatters + scatters.sum(0) / counts.sum()) / (counts[..., None] + 1)
        covariances.diagonal(dim1=1, dim2=2).add_(MIN_VARIANCE)
        return cls(counts[:, 0] / counts.sum() + 1e-30, means, covariances)

    def _compute_coefficients(self) -> Tensor:
        """Return θ, of shape (K, d² + d + 1)."""
        factors = torch.linalg.cholesky(self.covariances)
        precisions = torch.cholesky_inverse(factors)
        linear_terms = (precisions @ self.means[..., None])[..., 0]
        log_normalisers = (math.sqrt(2 * math.pi) * factors.diagonal(dim1=1, dim2=2)).log().sum(1)
        constants = self.weights.log() - log_normalisers - (linear_terms * self.means).sum(1) / 2
        return torch.cat([-precisions.flatten(1) / 2, linear_terms, constants[:, None]], 1)


def _compute_features(x: Tensor) -> Tensor:
    """Return φ(x), of shape (n, d² + d + 1)."""
    return torch.cat([(x[:, :, None] * x[:, None]).flatten(1), x, x.new_ones(len(x), 1)], 1)
