"""Reduce the sampling noise of a low-dimensional sample before a potential is fitted to it.

A potential needs many components to bend the source onto the target, and those components also fit
the noise of both samples. Often a Gaussian mixture with far fewer components describes one sample
by itself. That sample is then replaced by many draws of

    x′ = m_k + √(1 − s) (x − m_k) + √s Σ_k^½ z,     k ~ p(k | x),  z ~ N(0, I).

This Ornstein–Uhlenbeck step leaves the Gaussian mixture invariant. It removes deviations from the
mixture at small scales, and keeps part of those at large scales.
"""

import torch
from torch import Generator, Tensor

from bridgematch.maths.clustering import assign_to_centres, fit_k_means
from bridgematch.maths.gaussian_mixture import GaussianMixture

COMPONENT_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32)
EM_ITERATIONS = 12
CLUSTERED_SAMPLE_COUNT = 2000
MIN_SAMPLES_PER_COMPONENT = 50
PARAMETER_PENALTY = 2.0  # nats; between Akaike's 1 and the Bayesian criterion's ½ log n
MIN_VARIANCE = 1e-5  # A thinner component means that the sample has no density.


def denoise_sample(
    x: Tensor, strength: float, max_components: int, copy_count: int, generator: Generator
) -> Tensor | None:
    """Draw a larger, smoother sample like `x`, if a small Gaussian mixture describes `x`.

    Args:
        x: shuffled samples (n, d), centred, with a standard deviation near 1.
        strength: s, the fraction of the variance within a component that is drawn afresh.
        max_components: the largest number of components that counts as small.
        copy_count: the number of draws for each sample.
        generator: the source of randomness.

    Returns:
        The draws (`copy_count` × n, d), or None if a larger mixture describes `x` better.
    """
    dtype, x = x.dtype, x.double()
    mixture = _select_gaussian_mixture(x, max_components, generator)
    if mixture is None or torch.linalg.eigvalsh(mixture.covariances).min() < MIN_VARIANCE:
        return None
    posteriors = mixture.compute_logits(x).T.softmax(1)
    indices = torch.multinomial(posteriors, copy_count, True, generator=generator).T
    noise = torch.randn(*indices.shape, 1, x.shape[1], generator=generator, dtype=x.dtype)
    noise = (torch.linalg.cholesky(mixture.covariances)[indices] * noise).sum(-1)
    means = mixture.means[indices]
    draws = means + (1 - strength) ** 0.5 * (x - means) + strength**0.5 * noise
    return draws.flatten(0, 1).to(dtype)


def _select_gaussian_mixture(
    x: Tensor, max_components: int, generator: Generator
) -> GaussianMixture | None:
    """Return the mixture with the best penalised likelihood, if a larger one has scored worse."""
    dim, best, best_score, worse_count = x.shape[1], None, -torch.inf, 0
    for count in COMPONENT_COUNTS:
        if count * MIN_SAMPLES_PER_COMPONENT > len(x):
            break
        centres = fit_k_means(x[:CLUSTERED_SAMPLE_COUNT], count, generator)
        mixture = GaussianMixture.fit(x, assign_to_centres(x, centres), EM_ITERATIONS)
        parameter_count = len(mixture.means) * (dim + 1) * (dim + 2) / 2
        log_likelihood = float(mixture.compute_logits(x).logsumexp(0).sum())
        score = log_likelihood - PARAMETER_PENALTY * parameter_count
        worse_count += 1
        if score > best_score:
            best, best_score, worse_count = mixture, score, 0
        if worse_count == 2 or count > max_components:
            break
    return best if worse_count else None
