"""Distributions of the training time t.

A time sampler is a quantile function t = Q(u) on [0, 1]. Each batch takes the stratified quantiles
u_i = (i/n + U) mod 1 for one uniform U, which lowers the variance of the gradient.

    uniform         u
    logit_normal    sigmoid(mean + std Φ⁻¹(u))
    arcsine         sin²(πu/2)
    power           u^(1/exponent)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError
from bridgematch.maths.parts import create_part, require_in_range
from bridgematch.maths.paths import TIME_MARGIN

TimeSampler = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class UniformTimeSampler:
    """The uniform distribution on [0, 1]."""

    def __call__(self, quantiles: Tensor) -> Tensor:
        return quantiles


@dataclass(frozen=True)
class LogitNormalTimeSampler:
    """logit(t) ~ N(`mean`, `std`²), which concentrates on intermediate times."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        require_in_range("time_sampler.mean", self.mean, -math.inf)
        require_in_range("time_sampler.std", self.std)

    def __call__(self, quantiles: Tensor) -> Tensor:
        normal = math.sqrt(2) * torch.erfinv(2 * quantiles - 1)
        return torch.sigmoid(self.mean + self.std * normal)


@dataclass(frozen=True)
class ArcsineTimeSampler:
    """The Beta(1/2, 1/2) distribution, which concentrates near both t = 0 and t = 1."""

    def __call__(self, quantiles: Tensor) -> Tensor:
        return (math.pi / 2 * quantiles).sin().square()


@dataclass(frozen=True)
class PowerTimeSampler:
    """The Beta(`exponent`, 1) distribution. An exponent above 1 concentrates near t = 1."""

    exponent: float = 2.0

    def __post_init__(self) -> None:
        require_in_range("time_sampler.exponent", self.exponent)

    def __call__(self, quantiles: Tensor) -> Tensor:
        return quantiles ** (1 / self.exponent)


TIME_SAMPLERS: dict[str, type] = {
    "uniform": UniformTimeSampler,
    "logit_normal": LogitNormalTimeSampler,
    "arcsine": ArcsineTimeSampler,
    "power": PowerTimeSampler,
}


def create_time_sampler(specification: Any) -> TimeSampler:
    """Create a time sampler.

    Args:
        specification: a name in `TIME_SAMPLERS`, a mapping with a "name" and parameters, or a
            quantile function from (n,) to (n,).

    Returns:
        The quantile function.
    """
    time_sampler: TimeSampler = create_part("time_sampler", specification, TIME_SAMPLERS)
    if not callable(time_sampler):
        raise InputError(
            f"time_sampler must be a name or a quantile function u → t, not {specification!r}."
        )
    return time_sampler


def sample_times(time_sampler: TimeSampler, like: Tensor, generator: Generator | None) -> Tensor:
    """Draw one stratified time for each sample.

    Args:
        time_sampler: the quantile function of the times.
        like: the samples, (n, ...), whose type and device the times take.
        generator: the source of the offset U.

    Returns:
        Times (n,) in [`TIME_MARGIN`, 1 − `TIME_MARGIN`].
    """
    # The random offset gives a pair at a fixed index of the batch every time in turn.
    offset = torch.rand(1, generator=generator, dtype=like.dtype, device=like.device)
    strata = torch.arange(len(like), dtype=like.dtype, device=like.device) / len(like)
    return time_sampler((strata + offset).frac_()).clamp(TIME_MARGIN, 1 - TIME_MARGIN)
