"""Closed forms between Gaussian distributions.

A bridge from N(0, C_0) to N(0, C_1) has Y_1 | Y_0 ~ N(S Y_0, ε S). At β = ∞,

    S C_0 S + ε S = C_1,

which at ε = 0 gives the optimal transport map. At finite β, along one axis with variances v_0, v_1,

    k_1² (S² v_0 / k_0² + ε S) = v_1,    k_0 = 1 + (S − 1)/β,    k_1 = 1 + (1 − 1/S)/β.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

LOG_EXCESS_BOUND = 40.0  # The bisection searches log(excess) within ± this.
MAX_NORMALITY_SAMPLE_COUNT = 20_000
# The standard errors that the first four Hermite moments and the lag-one correlation may deviate.
STRICT_Z_SCORES, LENIENT_Z_SCORES = (4, 4, 4, 4, 4), (6, 7, 10, 20, 7)
LENIENT_ABSOLUTE_TOLERANCE = 0.05


def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean (d,) and the population covariance (d, d) of `x` (n, d), in float64."""
    x = x.double()
    mean = x.mean(0)
    centred = x - mean
    return mean, centred.T @ centred / len(x)


def apply_matrix_function(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the positive semi-definite `matrix` (..., d, d) with `function` of its eigenvalues."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    return (eigenvectors * function(eigenvalues.clamp_min(0)).unsqueeze(-2)) @ eigenvectors.mT


def compute_bridge_matrix(cov0: Tensor, cov1: Tensor, eps: float) -> Tensor:
    """Solve S C_0 S + ε S = C_1.

    Args:
        cov0: the source's covariance C_0, (..., d, d). It may be singular if ε > 0.
        cov1: the target's covariance C_1, (..., d, d).
        eps: the variance per unit time, ε.

    Returns:
        S, (..., d, d).
    """
    return _solve_from_factor(cov0, apply_matrix_function(cov1, torch.sqrt), eps)


def compute_bridge_eigenvectors(cov0: Tensor, cov1: Tensor, eps: float) -> Tensor:
    """Return the eigenvectors (..., d, d) of `compute_bridge_matrix(cov0, cov1, eps)`."""
    factor, status = torch.linalg.cholesky_ex(cov1)  # It saves one eigendecomposition.
    if status.any():
        factor = apply_matrix_function(cov1, torch.sqrt)
    return torch.linalg.eigh(_solve_from_factor(cov0, factor, eps))[1]


def _solve_from_factor(cov0: Tensor, factor: Tensor, eps: float) -> Tensor:
    """Return S, given any `factor` L with L Lᵀ = C_1."""
    inner = apply_matrix_function(
        factor.mT @ cov0 @ factor, lambda value: 1 / ((value + eps**2 / 4).sqrt() + eps / 2)
    )
    return factor @ inner @ factor.mT


def solve_bridge_excess(var0: Tensor, var1: Tensor, eps: float, beta: float) -> Tensor:
    """Solve the one-dimensional Schrödinger–Bass bridge, by bisection if β is finite.

    Args:
        var0: the source's variances, of any shape.
        var1: the target's variances, of the same shape.
        eps: the variance per unit time, ε.
        beta: the penalty weight β of the volatility.

    Returns:
        The excess S − 1/(1 + β) of S over its lower bound, shaped like `var1`.
    """
    if math.isinf(beta):
        return 2 * var1 / ((4 * var0 * var1 + eps**2).sqrt() + eps)
    log_excess, width = torch.full_like(var1, -LOG_EXCESS_BOUND), 2 * LOG_EXCESS_BOUND
    while width > math.sqrt(torch.finfo(var1.dtype).eps):
        width /= 2
        excess = (log_excess + width).exp()
        s = 1 / (1 + beta) + excess
        k_0, k_1 = 1 + (s - 1) / beta, (1 + 1 / beta) * excess / s
        terminal_variance = k_1**2 * (s**2 * var0 / k_0**2 + eps * s)
        log_excess = torch.where(terminal_variance < var1, log_excess + width, log_excess)
    return log_excess.exp()


def compute_squared_bures_distance(
    mean0: Tensor, cov0: Tensor, mean1: Tensor, cov1: Tensor
) -> Tensor:
    """Compute the squared 2-Wasserstein distance between Gaussians.

    Args:
        mean0: the first mean, (..., d).
        cov0: the first covariance, (..., d, d).
        mean1: the second mean, (..., d).
        cov1: the second covariance, (..., d, d).

    Returns:
        W2², (...).
    """
    root = apply_matrix_function(cov0, torch.sqrt)
    cross_term = torch.linalg.eigvalsh(root @ cov1 @ root).clamp_min(0).sqrt().sum(-1)
    traces = (cov0 + cov1).diagonal(dim1=-2, dim2=-1).sum(-1)
    return ((mean0 - mean1).square().sum(-1) + traces - 2 * cross_term).clamp_min(0)


def is_standard_normal(x: Tensor, strict: bool = False) -> bool:
    """Test the first four moments of each column, and the correlations of adjacent columns.

    Args:
        x: samples, (n, d).
        strict: whether to allow only for sampling error, and no small systematic deviation.

    Returns:
        Whether all the statistics are consistent with N(0, I).
    """
    x = x[:MAX_NORMALITY_SAMPLE_COUNT].double()
    # Each term has mean 0 and variance 1 under N(0, I).
    terms = [x, (x**2 - 1) / 2**0.5, (x**3 - 3 * x) / 6**0.5, (x**4 - 6 * x**2 + 3) / 24**0.5]
    if x.shape[1] > 1:
        terms.append(x * x.roll(1, 1))
    tolerance = 0 if strict else LENIENT_ABSOLUTE_TOLERANCE
    return all(
        term.mean(0).abs().max() <= tolerance + z_score / math.sqrt(len(x))
        for term, z_score in zip(
            terms, STRICT_Z_SCORES if strict else LENIENT_Z_SCORES, strict=False
        )
    )


def is_gaussian(x: Tensor) -> bool:
    """Return whether `x` (n, d) passes the strict `is_standard_normal` test after whitening."""
    mean, covariance = compute_moments(x)
    whitened = (x - mean) @ apply_matrix_function(covariance, torch.rsqrt)
    return is_standard_normal(whitened, strict=True)
