"""The moments of a generated sample, and its distances from the true marginal N(μ, I)."""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from bridgematch.maths.gaussian import compute_moments

BIN_EDGES = torch.linspace(-12, 12, 97, dtype=torch.float64)
SOBOL_POINT_COUNT = 4096


def measure_marginal(x: Tensor, true_mean: float, assume_gaussian: bool) -> dict[str, float]:
    """Compare generated samples with N(`true_mean`, I).

    Args:
        x: the samples, (n, d), in float64.
        true_mean: the true mean of every coordinate.
        assume_gaussian: measure the Gaussian that has the sample's moments. Otherwise d is 1, W2
            compares quantiles, and KL and TV compare bins of width 0.25.

    Returns:
        "mean", "std" and "variance", averaged over coordinates; "least_std", along the axis of
        smallest variance; "skew", the largest of any coordinate; and "w2", "kl" and "tv". The KL
        divergence is that of the generated distribution from the true one.
    """
    mean, covariance = compute_moments(x)
    variance = float(covariance.diagonal().mean())
    skew = (((x - mean) / x.std(0, correction=0)) ** 3).mean(0).abs().max()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    eigenvalues = eigenvalues.clamp_min(1e-300)
    moments = {"mean": float(mean.mean()), "std": math.sqrt(variance), "variance": variance}
    moments |= {"least_std": math.sqrt(eigenvalues[0]), "skew": float(skew)}
    if assume_gaussian:
        return moments | _compute_gaussian_distances((mean - true_mean) @ eigenvectors, eigenvalues)
    return moments | _compute_empirical_distances(x[:, 0] - true_mean)


def _compute_gaussian_distances(mean: Tensor, variances: Tensor) -> dict[str, float]:
    """Return the distances from q = N(mean, diag(variances)) to p = N(0, I)."""
    std = variances.sqrt()
    w2 = (mean.square() + (std - 1).square()).sum().sqrt()
    kl = (mean.square() + variances - 1 - variances.log()).sum() / 2
    if len(mean) == 1:
        tv = _compute_univariate_tv(float(mean), float(std))
    else:  # E max(0, 1 − p/q) under q, by quasi-Monte Carlo
        sobol = torch.quasirandom.SobolEngine(len(mean), scramble=True, seed=0)
        z = ndtri(sobol.draw(SOBOL_POINT_COUNT, dtype=mean.dtype).clamp(1e-12, 1 - 1e-12))
        log_ratio = ((z.square() - (mean + std * z).square()) / 2 + std.log()).sum(1)
        tv = float((1 - log_ratio.exp()).clamp_min(0).mean())
    return {"w2": float(w2), "kl": float(kl), "tv": tv}


def _compute_univariate_tv(mean: float, std: float) -> float:
    """Return the difference in mass between the points where N(mean, std²) and N(0, 1) cross."""
    if abs(std - 1) < 1e-8:
        return math.erf(abs(mean) / 8**0.5)
    root = std * math.sqrt(mean**2 + 2 * (std**2 - 1) * math.log(std))
    crossings = torch.tensor([mean - root, mean + root], dtype=torch.float64) / (1 - std**2)
    return abs(float((ndtr((crossings - mean) / std) - ndtr(crossings)).diff()))


def _compute_empirical_distances(x: Tensor) -> dict[str, float]:
    """Return the distances from the samples `x`, (n,), to N(0, 1)."""
    quantiles = ndtri((torch.arange(len(x), dtype=x.dtype) + 0.5) / len(x))
    sample_mass = torch.histogram(x.clamp(-11.99, 11.99), BIN_EDGES).hist / len(x)
    true_mass = (torch.erfc(BIN_EDGES.abs() / 2**0.5) / 2).diff().abs()  # precise in the tails
    return {
        "w2": float((x.sort().values - quantiles).square().mean().sqrt()),
        "kl": float(torch.xlogy(sample_mass, sample_mass / true_mass).sum()),
        "tv": float((sample_mass - true_mass).abs().sum() / 2),
    }
