"""Closed forms for the marginals that exact Gaussian maps generate under each perturbation.

The source is N(0, 1) and the target N(μ, 1) in each coordinate. Below, f and b are the sizes of the
forward and backward perturbations, and k is the number of iterations.
"""

from collections.abc import Callable
from typing import NamedTuple

from bridgematch.config import build_perturbation
from bridgematch.research.batch import Case


class Moments(NamedTuple):
    """The mean and variance, per coordinate, of the generated source and target."""

    source_mean: float
    source_variance: float
    target_mean: float
    target_variance: float

    def get_marginal(self, time_index: int) -> tuple[float, float]:
        """Return the mean and variance of the source (`time_index` 0) or the target (1)."""
        return self[2 * time_index], self[2 * time_index + 1]


def predict_moments(case: Case, iteration: int) -> Moments | None:
    """Return the moments of `case` after `iteration` iterations, or None if no formula applies."""
    perturbation = build_perturbation(case["perturbation"])
    formula = _FORMULAS.get(case["perturbation"]["name"])
    if not (formula and perturbation) or perturbation.iterations or case["remedy"] != "none":
        return None
    f, b = perturbation.get_size(False, iteration), perturbation.get_size(True, iteration)
    if f is None or b is None:
        return None
    return formula(f, b, case["mu"], iteration, case["algorithm"] == "resampling")


def _predict_shift(f: float, b: float, mu: float, k: int, resampling: bool) -> Moments:
    if resampling:  # Each map also transfers the other direction's error.
        return Moments(k * (b - f), 1, mu + k * f - (k - 1) * b, 1)
    return Moments(k * b, 1, mu + k * f, 1)


def _predict_scale(f: float, b: float, mu: float, k: int, resampling: bool) -> Moments:
    target_mean = mu * f ** (k / 2)
    if resampling:
        source_mean = (b / f) ** (k / 2) * (mu - target_mean)
        return Moments(source_mean, (b / f) ** k, target_mean, f * (f / b) ** (k - 1))
    return Moments(0, b**k, target_mean, f**k)


def _predict_noise(f: float, b: float, mu: float, k: int, resampling: bool) -> Moments:
    if not resampling:
        return Moments(0, 1 + k * b, mu, 1 + k * f)
    source_variance = target_variance = 1.0
    for _ in range(k):
        target_variance = 1 / source_variance + f
        source_variance = 1 / target_variance + b
    return Moments(0, source_variance, mu, target_variance)


_FORMULAS: dict[str, Callable[[float, float, float, int, bool], Moments]] = {
    "shift": _predict_shift,
    "scale": _predict_scale,
    "noise": _predict_noise,
}
