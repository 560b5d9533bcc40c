"""The quantile transform, which gives both endpoints normal columns whatever their units are.

    x_t = Q_t(z_t / w),     Q_t = (1 − t) Q_0 + t Q_1,     Q_i(u) = F_i⁻¹(Φ(u))

F_i is a column's distribution function at endpoint i, so a sample whose z stays constant follows
each column's optimal map. The weight w raises the transport cost of a column. Each Q is piecewise
linear between equally spaced knots, and is extrapolated linearly beyond them.

If dZ = α dt + σ dW, then Itô's formula gives, for each column,

    dX = (∂_t Q + Q′ α + ½ Q″ diag(σσᵀ)) dt + Q′ σ dW
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bridgematch.maths.pairs import Pairs
from bridgematch.transforms.base import Time, Transform, broadcast_time
from bridgematch.transforms.moments import iterate_float64_blocks

type PerSampleKnots = Callable[[Tensor], Tensor]  # maps knot indices (n, d) to their values (n, d)

BISECTION_STEPS = 8
KNOT_COUNT = 2**BISECTION_STEPS + 1
MAX_SCORE = 4.0  # The knots lie at normal scores from −4 to 4.
KNOT_SPACING = 2 * MAX_SCORE / (KNOT_COUNT - 1)
KNOT_SCORES = torch.arange(KNOT_COUNT, dtype=torch.float64, device="cpu") * KNOT_SPACING - MAX_SCORE
TRAINING_RESOLUTION = 2**-9


@dataclass(frozen=True)
class QuantileTransform(Transform):
    """Maps each column of samples (n, d) to weighted normal scores.

    Attributes:
        knots: The values of Q_0 and Q_1 at `KNOT_SCORES`, increasing, (2, KNOT_COUNT, d).
        weights: The weight w of each column, (d,).
    """

    knots: Tensor
    weights: Tensor

    def with_identity_source(self) -> Self:
        """Return the transform that leaves a source of standard normal noise unchanged."""
        source_knots = KNOT_SCORES[:, None] * self.weights
        return type(self)(torch.stack([source_knots, self.knots[1]]), self.weights)

    def forward(self, x: Tensor, t: Time) -> Tensor:
        scores = invert_curve(self._interpolate_knots(t, x), x.double())
        return (scores * self.weights.to(x.device)).to(x.dtype)

    def inverse(self, z: Tensor, t: Time) -> Tensor:
        return evaluate_curve(self._interpolate_knots(t, z), z.double() / self.weights.to(z.device))

    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        return -self.compute_slope(z, t).log().sum(1)

    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        return vector / self.compute_slope(z, t)

    def transform_pairs(self, pairs: Pairs) -> Pairs:
        """Apply `forward` to training data, and round the result to `TRAINING_RESOLUTION`.

        A change of units perturbs the last digits of the scores, which training would amplify.

        Args:
            pairs: Samples (n, d) of both endpoints.

        Returns:
            The same samples as normal scores.
        """
        resolution = TRAINING_RESOLUTION * min(1.0, float(self.weights.min()))

        def transform(x: Tensor, t: float) -> Tensor:
            blocks = (self.forward(block, t) for block in iterate_float64_blocks(x))
            rounded = [(block / resolution).round().to(x.dtype) for block in blocks]
            return torch.cat(rounded) * resolution

        return pairs.with_samples(transform(pairs.x_0, 0.0), transform(pairs.x_1, 1.0))

    def compute_slope(self, z: Tensor, t: Time) -> Tensor:
        """Return ∂x/∂z (n, d) at `z` (n, d), by a central difference over one knot interval."""
        step = KNOT_SPACING * self.weights.to(z.device)
        return (self.inverse(z + step / 2, t) - self.inverse(z - step / 2, t)) / step

    def denormalise_drift(
        self, z: Tensor, t: Time, drift: Tensor, variance: Tensor | float, reverse: bool
    ) -> Tensor:
        """Compute the drift of x from that of z, by Itô's formula.

        Args:
            z: Normal scores at time `t`, (n, d).
            t: The time, as a float or a tensor (n,).
            drift: The drift of z along the direction of travel, (n, d).
            variance: The variance of z per unit time, diag(σσᵀ), as a float or (n, d).
            reverse: Whether time runs from 1 to 0.

        Returns:
            The drift of x, (n, d).
        """
        step = KNOT_SPACING * self.weights.to(z.device)
        slopes = self.compute_slope(z + step / 2, t), self.compute_slope(z - step / 2, t)
        curvature = (slopes[0] - slopes[1]) / step
        time_derivative = self.inverse(z, float(not reverse)) - self.inverse(z, float(reverse))
        return time_derivative + self.compute_slope(z, t) * drift + curvature * variance / 2

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        return {"knots": self.knots, "weights": self.weights}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], shape: Sequence[int]) -> Self:
        """Rebuild a stored transform from its `tensors`, for samples of `shape`."""
        if tensors["knots"].shape != (2, KNOT_COUNT, *shape):
            raise ValueError("its quantiles do not match its columns")
        return cls(tensors["knots"], tensors["weights"])

    def _interpolate_knots(self, t: Time, x: Tensor) -> Tensor | PerSampleKnots:
        """Return the knots of Q_t, on the device of `x`."""
        source, target = self.knots.to(x.device)
        if not isinstance(t, Tensor):
            return source.lerp(target, t)
        weight = broadcast_time(t, x)
        return lambda index: source.gather(0, index).lerp(target.gather(0, index), weight)


def evaluate_curve(knots: Tensor | PerSampleKnots, scores: Tensor) -> Tensor:
    """Evaluate each column's piecewise linear curve Q.

    Args:
        knots: The knots (KNOT_COUNT, d) of the curves, or a lookup of each sample's own knots.
        scores: Normal scores (n, d).

    Returns:
        Q(`scores`), (n, d).
    """
    position = (scores + MAX_SCORE) / KNOT_SPACING
    index = position.detach().nan_to_num().clamp_(0, KNOT_COUNT - 2).long()
    left, right = _get_interval_ends(knots, index)
    return left.lerp(right, position - index)


def invert_curve(knots: Tensor | PerSampleKnots, x: Tensor) -> Tensor:
    """Invert each column's increasing, piecewise linear curve Q.

    Args:
        knots: The knots (KNOT_COUNT, d) of the curves, or a lookup of each sample's own knots.
        x: Values (n, d).

    Returns:
        The normal scores Q⁻¹(`x`), (n, d).
    """
    if isinstance(knots, Tensor):
        interior_knots, columns = knots[1:-1].T.contiguous(), x.detach().T.contiguous()
        index = torch.searchsorted(interior_knots, columns, right=True).T.contiguous()
    else:
        index = torch.zeros_like(x, dtype=torch.long)
        for power in reversed(range(BISECTION_STEPS)):
            index = index + 2**power * (knots(index + 2**power) <= x)
    left, right = _get_interval_ends(knots, index)
    position = index + (x - left) / (right - left).where(right > left, 1)
    return position * KNOT_SPACING - MAX_SCORE


def _get_interval_ends(knots: Tensor | PerSampleKnots, index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the knots at `index` (n, d) and at `index` + 1."""
    if isinstance(knots, Tensor):
        return knots.gather(0, index), knots[1:].gather(0, index)
    return knots(index), knots(index + 1)
