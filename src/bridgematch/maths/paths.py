"""Conditional probability paths between paired samples.

For a pair (x_0, x_1) and z ~ N(0, I), every built-in path is affine:

    x_t = α_t x_0 + β_t x_1 + σ_t z,        velocity = dx_t/dt at fixed z

    name                  α_t                       β_t                   σ_t²
    linear                1 − t                     t                     smoothing²
    cosine                cos(πt/2)                 sin(πt/2)             0
    variance_preserving   √(1 − β_t²)               exp(−½ ∫₀¹⁻ᵗ b)       0
    brownian              1 − t                     t                     ε t (1 − t)
    ornstein_uhlenbeck    sinh(θ(1 − t))/sinh θ     sinh(θt)/sinh θ       ε α_t β_t sinh(θ)/θ

`gaussian_source` is the linear path with z in the role of x_0.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError
from bridgematch.maths.parts import create_part, require_in_range
from bridgematch.runtime.randomness import sample_normal_like

TIME_MARGIN = 1e-3  # The distance that times keep from the poles at t = 0 and t = 1.
MAX_THETA = 20.0  # Beyond it, the Ornstein–Uhlenbeck endpoints are independent in float32.


@dataclass(frozen=True)
class PathSample:
    """One point on the conditional path of each pair.

    Attributes:
        t: the times, in a shape that broadcasts against `x_t`.
        x_t: the points, (n, ...).
        velocity: dx_t/dt at fixed noise, which is the target of flow matching, (n, ...).
        displacement: x_1 − x_0, (n, ...).
        noise: the standard normal draw z, (n, ...).
        x_0: the source samples, (n, ...).
        std: σ_t, which broadcasts against `x_t`. None for a Brownian or deterministic path.
        weight: each sample's weight in the loss, (n,). None for equal weights.
        whitening: the matrix of `maths.loss_whitening`. None for the plain squared error.
    """

    t: Tensor
    x_t: Tensor
    velocity: Tensor
    displacement: Tensor
    noise: Tensor
    x_0: Tensor
    std: Tensor | None = None
    weight: Tensor | None = None
    whitening: Tensor | None = None


class Path(Protocol):
    """The interface of a conditional path. Any object with these two members is accepted."""

    @property
    def eps(self) -> float:
        """The variance per unit time of the process whose bridge this is; 0 if deterministic."""

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor, noise: Tensor) -> PathSample:
        """Sample one point on each pair's path.

        Args:
            x_0: source samples, (n, ...).
            x_1: target samples, shaped like `x_0`.
            t: times, (n,) or any shape that broadcasts against `x_0`.
            noise: standard normal draws, shaped like `x_0`.

        Returns:
            The points and their regression targets.
        """


class PathCoefficients(NamedTuple):
    """The weights α_t of x_0 and β_t of x_1, and their time derivatives."""

    alpha: Tensor
    beta: Tensor
    alpha_derivative: Tensor
    beta_derivative: Tensor

    @property
    def wronskian(self) -> Tensor:
        """α β′ − α′ β, the determinant of the map from (x_0, x_1) to (x_t, velocity)."""
        return self.alpha * self.beta_derivative - self.alpha_derivative * self.beta

    def reverse_time(self) -> "PathCoefficients":
        """Return the coefficients at the same point, for the path traversed from x_1 to x_0."""
        return PathCoefficients(
            self.beta, self.alpha, -self.beta_derivative, -self.alpha_derivative
        )


class AffinePath:
    """The base of the built-in paths. By default it is the straight line without noise."""

    eps: float
    has_linear_mean = True  # Whether α_t = 1 − t and β_t = t.

    def compute_coefficients(self, t: Tensor) -> PathCoefficients:
        """Return α_t, β_t and their derivatives, each shaped like `t`."""
        return PathCoefficients(1 - t, t, -torch.ones_like(t), torch.ones_like(t))

    def compute_std(self, t: Tensor) -> Tensor:
        """Return σ_t of the reference process's bridge, shaped like `t`; 0 if `eps` is 0."""
        alpha, beta, _, _ = self.compute_coefficients(t)
        return (get_coupling_eps(self) * alpha * beta).sqrt()

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor, noise: Tensor) -> PathSample:
        """See `Path.sample`."""
        t = broadcast_time(t, x_0)
        alpha, beta, alpha_derivative, beta_derivative = self.compute_coefficients(t)
        x_t = torch.addcmul(alpha * x_0, beta, x_1)
        velocity = torch.addcmul(alpha_derivative * x_0, beta_derivative, x_1)
        if not self.eps:
            return PathSample(t, x_t, velocity, x_1 - x_0, noise, x_0)
        std = self.compute_std(t)
        std_derivative = 0.5 * std * (alpha_derivative / alpha + beta_derivative / beta)
        x_t, velocity = x_t.addcmul(std, noise), velocity.addcmul(std_derivative, noise)
        return PathSample(t, x_t, velocity, x_1 - x_0, noise, x_0, std)


def broadcast_time(t: float | Tensor, x: Tensor) -> Tensor:
    """Reshape times so that they broadcast over the samples, and never over a feature axis.

    Args:
        t: one time for all samples, or one for each, (n,).
        x: the samples, (n, ...).

    Returns:
        The times in the type of `x`, as a scalar or (n, 1, ...).
    """
    if not isinstance(t, Tensor):
        return x.new_full((), t)
    if t.ndim > x.ndim or (t.ndim and t.shape[0] not in (1, x.shape[0])):
        raise InputError(
            f"t has shape {tuple(t.shape)}, but the samples have shape {tuple(x.shape)}. "
            f"Give one time for each sample, with shape ({x.shape[0]},)."
        )
    if t.ndim == 0 or (t.ndim == x.ndim and t.dtype == x.dtype):
        return t
    return t.to(x.dtype).reshape(t.shape + (1,) * (x.ndim - t.ndim))


@dataclass(frozen=True)
class LinearPath(AffinePath):
    """The straight line, plus noise of constant standard deviation `smoothing`."""

    smoothing: float = 0.0
    eps = 0.0

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor, noise: Tensor) -> PathSample:
        """See `Path.sample`."""
        t, displacement = broadcast_time(t, x_0), x_1 - x_0
        x_t = torch.addcmul(x_0, t, displacement)
        if self.smoothing:
            x_t.add_(noise, alpha=self.smoothing)
        return PathSample(t, x_t, displacement, displacement, noise, x_0)


@dataclass(frozen=True)
class GaussianSourcePath(AffinePath):
    """Lipman et al.'s path from N(0, `std`²) to N(x_1, `smoothing`²). It ignores x_0."""

    smoothing: float = 0.0
    std: float = 1.0
    eps = 0.0

    def compute_coefficients(self, t: Tensor) -> PathCoefficients:
        """Return the coefficients of the source sample `std` × z and of x_1."""
        slope = torch.full_like(t, self.smoothing / self.std - 1)
        return PathCoefficients(1 + slope * t, t, slope, torch.ones_like(t))

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor, noise: Tensor) -> PathSample:
        """See `Path.sample`."""
        t = broadcast_time(t, x_1)
        velocity = x_1 - (self.std - self.smoothing) * noise
        return PathSample(t, self.std * noise + t * velocity, velocity, velocity, noise, x_0)


@dataclass(frozen=True)
class CosinePath(AffinePath):
    """The trigonometric interpolant of Albergo and Vanden-Eijnden, with α_t² + β_t² = 1."""

    eps = 0.0
    has_linear_mean = False

    def compute_coefficients(self, t: Tensor) -> PathCoefficients:
        """See `AffinePath.compute_coefficients`."""
        cos, sin = (math.pi / 2 * t).cos(), (math.pi / 2 * t).sin()
        return PathCoefficients(cos, sin, -math.pi / 2 * sin, math.pi / 2 * cos)


@dataclass(frozen=True)
class VariancePreservingPath(AffinePath):
    """The path of Song et al.'s variance-preserving diffusion, with the data at t = 1.

    Its noise rate b grows linearly from `beta_min` at t = 1 to `beta_max` at t = 0. The weight of
    x_1 at t = 0 is exp(−(`beta_min` + `beta_max`)/4), which is 0.007 by default.
    """

    beta_min: float = 0.1
    beta_max: float = 20.0
    eps = 0.0
    has_linear_mean = False

    def __post_init__(self) -> None:
        require_in_range("path.beta_min", self.beta_min)
        require_in_range("path.beta_max", self.beta_max, self.beta_min)

    def compute_coefficients(self, t: Tensor) -> PathCoefficients:
        """See `AffinePath.compute_coefficients`. α′ is infinite at t = 1."""
        rate = self.beta_min + (self.beta_max - self.beta_min) * (1 - t)
        integrated_rate = 0.5 * (self.beta_min + rate) * (1 - t)
        alpha, beta = (-(-integrated_rate).expm1()).sqrt(), (-0.5 * integrated_rate).exp()
        beta_derivative = 0.5 * rate * beta
        return PathCoefficients(alpha, beta, -beta * beta_derivative / alpha, beta_derivative)


@dataclass(frozen=True)
class BrownianBridgePath(AffinePath):
    """The bridge of dX = √ε dW. Its velocity is defined for 0 < t < 1."""

    eps: float

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor, noise: Tensor) -> PathSample:
        """See `Path.sample`."""
        t = broadcast_time(t, x_0)
        displacement, std = x_1 - x_0, (self.eps * t * (1 - t)).sqrt()
        x_t = torch.addcmul(x_0, t, displacement).addcmul_(std, noise)
        velocity = torch.addcmul(displacement, self.eps * (0.5 - t) / std, noise)
        return PathSample(t, x_t, velocity, displacement, noise, x_0)


@dataclass(frozen=True)
class OrnsteinUhlenbeckBridgePath(AffinePath):
    """The bridge of dX = −θ X dt + √ε dW. Its velocity is defined for 0 < t < 1."""

    eps: float
    theta: float = 1.0
    has_linear_mean = False

    def __post_init__(self) -> None:
        require_in_range("path.theta", self.theta, 0.0, MAX_THETA)

    def compute_coefficients(self, t: Tensor) -> PathCoefficients:
        """See `AffinePath.compute_coefficients`."""
        elapsed, remaining = self.theta * t, self.theta * (1 - t)
        scale = 1 / math.sinh(self.theta)
        return PathCoefficients(
            scale * remaining.sinh(),
            scale * elapsed.sinh(),
            -self.theta * scale * remaining.cosh(),
            self.theta * scale * elapsed.cosh(),
        )


PATHS: dict[str, type[AffinePath]] = {
    "linear": LinearPath,
    "gaussian_source": GaussianSourcePath,
    "cosine": CosinePath,
    "variance_preserving": VariancePreservingPath,
    "brownian": BrownianBridgePath,
    "ornstein_uhlenbeck": OrnsteinUhlenbeckBridgePath,
}
STOCHASTIC_PATHS = frozenset({"brownian", "ornstein_uhlenbeck"})


def create_path(specification: Any, eps: float = 0.0, smoothing: float = 0.0) -> Path:
    """Create a conditional path.

    Args:
        specification: a name in `PATHS`, a mapping with a "name" and parameters, or a `Path`.
        eps: the variance per unit time of a stochastic path.
        smoothing: the smoothing of the paths "linear" and "gaussian_source".

    Returns:
        The path.
    """
    path: Path = create_part("path", specification, PATHS, eps=eps, smoothing=smoothing)
    if not (hasattr(path, "eps") and hasattr(path, "sample")):
        raise InputError(
            f"path must be a name, or an object with `eps` and `sample`, not {specification!r}."
        )
    return path


def get_path_name(specification: Any) -> str | None:
    """Return the name that a path's specification gives, or None if it is an object."""
    if isinstance(specification, Mapping):
        return str(specification.get("name"))
    return specification if isinstance(specification, str) else None


def get_coupling_eps(path: Path) -> float:
    """Return the ε at which entropic optimal transport gives the Schrödinger bridge of `path`."""
    if isinstance(path, OrnsteinUhlenbeckBridgePath):
        return path.eps * math.sinh(path.theta) / path.theta
    return path.eps


def step_brownian_bridge(
    x: Tensor,
    endpoint: Tensor,
    dt: float,
    remaining_time: float,
    eps: float,
    generator: Generator | None,
) -> Tensor:
    """Sample one exact transition of a Brownian bridge.

    Args:
        x: the current states, (n, ...).
        endpoint: the states at which the bridges end, (n, ...).
        dt: the duration of the transition.
        remaining_time: the time until the bridges end, which is at least `dt`.
        eps: the variance per unit time.
        generator: the source of the noise. The last transition draws none.

    Returns:
        The states after `dt`, (n, ...).
    """
    if dt == remaining_time:
        return endpoint
    std = (eps * dt * (1 - dt / remaining_time)) ** 0.5
    return torch.lerp(x, endpoint, dt / remaining_time) + std * sample_normal_like(x, generator)


def sample_brownian_bridge(
    y_0: Tensor, y_1: Tensor, times: Sequence[float], eps: float, generator: Generator | None
) -> Tensor:
    """Sample one Brownian bridge between each pair of endpoints.

    Args:
        y_0: the states at time 0, (n, ...).
        y_1: the states at time 1, (n, ...).
        times: non-decreasing times in [0, 1].
        eps: the variance per unit time.
        generator: the source of the noise.

    Returns:
        The states at `times`, (len(times), n, ...).
    """
    states, y, previous_time = [], y_0, 0.0
    for t in times:
        if t > previous_time:
            y = step_brownian_bridge(y, y_1, t - previous_time, 1 - previous_time, eps, generator)
        states.append(y)
        previous_time = t
    return torch.stack(states)


def compute_score_target(sample: PathSample, eps: float) -> Tensor:
    """Compute the scaled conditional score (ε/2) ∇log p_t(x_t | x_0, x_1) = −(ε/2) z/σ_t.

    Args:
        sample: points on a stochastic path.
        eps: the path's variance per unit time.

    Returns:
        The regression target, shaped like `sample.x_t`.
    """
    if sample.std is None:
        return -0.5 * (eps / (sample.t * (1 - sample.t))).sqrt() * sample.noise
    return -0.5 * eps * sample.noise / sample.std


def compute_drift_target(sample: PathSample, eps: float, reverse: bool = False) -> Tensor:
    """Compute the drift of the SDE that follows a conditional path: ±velocity + the scaled score.

    On a Brownian bridge it is (x_1 − x_t)/(1 − t), or in reverse (x_0 − x_t)/t, which is computed
    without cancellation.

    Args:
        sample: points on the path.
        eps: the path's variance per unit time.
        reverse: whether the process runs from t = 1 to t = 0.

    Returns:
        The drift along the direction of integration, shaped like `sample.x_t`.
    """
    elapsed, sign = (1 - sample.t, -1) if reverse else (sample.t, 1)
    if not eps:
        return sign * sample.velocity
    if sample.std is not None:
        return sign * sample.velocity + compute_score_target(sample, eps)
    return sign * sample.displacement - (eps * elapsed / (1 - elapsed)).sqrt() * sample.noise
