"""What a model must know about its normalised coordinates, z = (x − (1 − t) m_0 − t m_1)/scale.

Networks train on paths between centred samples. Where the mean of a path is not linear in t, the
path between the samples in the data's units differs from that by the deterministic offset

    c_t = ((α_t − (1 − t)) m_0 + (β_t − t) m_1)/scale,

which a fitted model adds to its states. No network has to learn it, however large the means are.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bridgematch.maths.paths import TIME_MARGIN, AffinePath, broadcast_time


@dataclass(frozen=True, eq=False)
class Normalisation:
    """The means and the scale that were removed from the data.

    Attributes:
        means: m_0/scale and m_1/scale, (2, ...). The sample axes may have length 1.
        scale: the divisor, in the data's units.
    """

    means: Tensor
    scale: float

    @classmethod
    def from_means(cls, source_mean: Tensor, target_mean: Tensor, scale: float) -> Self:
        """Create the record from the means in the data's units.

        Args:
            source_mean: m_0, shaped like one sample.
            target_mean: m_1, shaped like one sample.
            scale: the divisor.

        Returns:
            The record. Constant axes get length 1, so that samples of other sizes broadcast.
        """
        means = torch.stack([source_mean, target_mean]).cpu() / scale
        for axis in range(1, means.ndim):
            if (means == means.narrow(axis, 0, 1)).all():
                means = means.narrow(axis, 0, 1)
        return cls(means.contiguous(), float(scale))

    def compute_offset(self, path: AffinePath, t: float | Tensor, x: Tensor) -> Tensor:
        """Compute c_t, which is zero at t = 0 and at t = 1.

        Args:
            path: the conditional path.
            t: one time, or one for each sample, (n,).
            x: the states, (n, ...).

        Returns:
            The offset in the type of `x`, in a shape that broadcasts against it.
        """
        t = broadcast_time(t, x)
        alpha, beta, _, _ = path.compute_coefficients(t)
        first, last = (path.compute_coefficients(x.new_full((), end)) for end in (0.0, 1.0))
        source_mean, target_mean = self.means.to(x)
        source_weight = alpha - torch.lerp(first.alpha, last.alpha, t)
        target_weight = beta - torch.lerp(first.beta, last.beta, t)
        return source_weight * source_mean + target_weight * target_mean

    def compute_offset_velocity(self, path: AffinePath, t: float | Tensor, x: Tensor) -> Tensor:
        """Compute dc_t/dt, with the arguments of `compute_offset`."""
        t = broadcast_time(t, x).clamp(TIME_MARGIN, 1 - TIME_MARGIN)
        _, _, alpha_derivative, beta_derivative = path.compute_coefficients(t)
        first, last = (path.compute_coefficients(x.new_full((), end)) for end in (0.0, 1.0))
        source_mean, target_mean = self.means.to(x)
        source_rate = alpha_derivative - (last.alpha - first.alpha)
        target_rate = beta_derivative - (last.beta - first.beta)
        return source_rate * source_mean + target_rate * target_mean
