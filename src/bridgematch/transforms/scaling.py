"""The affine normalisation of every model: a moving shift, one scale and an optional rotation.

    z_t = (x_t − shift_t) R / scale,     shift_t = (1 − t) mean_0 + t mean_1

None of the three changes the transport problem, except that ε becomes ε / scale². The arithmetic is
in float64, so a large offset loses no precision.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bridgematch.maths.gaussian import compute_bridge_matrix
from bridgematch.maths.trimming import trim_outliers
from bridgematch.transforms.base import Time, Transform, broadcast_time
from bridgematch.transforms.moments import (
    compute_column_means,
    compute_covariance,
    iterate_float64_blocks,
)

# The trimmed variance replaces the variance if outliers inflate it by more than this factor.
MAX_VARIANCE_INFLATION = 4
TAIL_FRACTION = 0.05  # of the samples, which includes all that `trim_outliers` removes


@dataclass(frozen=True)
class Scaling(Transform):
    """Centres both endpoints, and divides them by one common standard deviation.

    Attributes:
        source_mean: The float64 mean at time 0, with the shape of one sample.
        target_mean: The float64 mean at time 1, with the same shape.
        scale: The common standard deviation.
        rotation: An orthogonal matrix (d, d) that is applied to the flattened samples, or None.
    """

    source_mean: Tensor
    target_mean: Tensor
    scale: float
    rotation: Tensor | None = None

    @classmethod
    def fit(cls, source: Tensor, target: Tensor, per_channel: bool = False) -> Self:
        """Fit the means, and the standard deviation pooled over both endpoints and all columns.

        Args:
            source: Samples at time 0, (n, ...).
            target: Samples at time 1, (m, ...).
            per_channel: Whether the means of images (c, h, w) are constant within each channel.

        Returns:
            The transform, without a rotation.
        """
        means = [compute_column_means(x) for x in (source, target)]
        if per_channel:
            means = [mean.mean((1, 2), keepdim=True).expand_as(mean) for mean in means]
        variances = map(_compute_robust_variance, (source, target), means, [per_channel] * 2)
        squared_shift = float((means[1] - means[0]).square().mean())
        return cls(means[0], means[1], math.sqrt(sum(variances) / 2 or squared_shift or 1.0))

    @classmethod
    def create_identity(cls, shape: Sequence[int]) -> Self:
        """Return the transform that leaves samples of `shape` unchanged."""
        zero = torch.zeros(tuple(shape), dtype=torch.float64, device="cpu")
        return cls(zero, zero, 1.0)

    def fit_rotation(self, source: Tensor, target: Tensor, eps: float) -> Self:
        """Fit the rotation that diagonalises the Gaussian Schrödinger bridge between the samples.

        Args:
            source: Samples at time 0, (n, ...).
            target: Samples at time 1, (m, ...).
            eps: The reference variance ε, in the data's units.

        Returns:
            A copy of this transform with that rotation.
        """
        variance = self.scale**2
        bridge_matrix = compute_bridge_matrix(
            compute_covariance(source, self.source_mean) / variance,
            compute_covariance(target, self.target_mean) / variance,
            eps / variance,
        )
        return replace(self, rotation=fix_signs(torch.linalg.eigh(bridge_matrix)[1]))

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        """Adapt the means to samples of another size, such as longer sequences or larger images.

        Along each axis the means are truncated, or extended with their last entry.

        Args:
            shape: The shape of one sample, with as many axes as the fitted shape.

        Returns:
            The transform for samples of `shape`.
        """
        if self.source_mean.shape == tuple(shape):
            return self
        means = torch.stack([self.source_mean, self.target_mean])
        for axis, size in enumerate(shape, 1):
            indices = torch.arange(size, device=means.device).clamp_max(means.shape[axis] - 1)
            means = means.index_select(axis, indices)
        return type(self)(means[0], means[1], self.scale)

    def compute_shift(self, t: Time) -> Tensor:
        """Return shift_t. A tensor `t` must broadcast against the shape of one sample."""
        device = t.device if isinstance(t, Tensor) else self.source_mean.device
        return (1 - t) * self.source_mean.to(device) + t * self.target_mean.to(device)

    def forward(self, x: Tensor, t: Time) -> Tensor:
        shift = self.compute_shift(broadcast_time(t, x)).to(x.device)
        return self.normalise_vector(x.double() - shift)

    def inverse(self, z: Tensor, t: Time) -> Tensor:
        return self.denormalise_vector(z) + self.compute_shift(broadcast_time(t, z)).to(z.device)

    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        value = -math.prod(z.shape[1:]) * math.log(self.scale)
        return z.new_full(z.shape[:1], value, dtype=torch.float64)

    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        return self.normalise_vector(vector)

    @property
    def is_elementwise(self) -> bool:
        return self.rotation is None

    def normalise(self, x: Tensor, t: float, dtype: torch.dtype = torch.float64) -> Tensor:
        """Apply `forward` to a whole data set, without making a float64 copy of it.

        Args:
            x: Samples at time `t`, (n, ...).
            t: The time in [0, 1].
            dtype: The type of the result.

        Returns:
            The normalised samples, (n, ...).
        """
        z, start = x.new_empty(x.shape, dtype=dtype), 0
        for block in iterate_float64_blocks(x):
            z[start : start + len(block)] = self.forward(block, t)
            start += len(block)
        return z

    def normalise_vector(self, vector: Tensor) -> Tensor:
        """Return displacements (n, ...) in normalised coordinates, as float64."""
        vector = vector.double() / self.scale
        if self.rotation is None:
            return vector
        return (vector.flatten(1) @ self.rotation.to(vector.device)).view(vector.shape)

    def denormalise_vector(self, vector: Tensor) -> Tensor:
        """Return normalised displacements (n, ...) in the data's units, as float64."""
        vector = vector.double() * self.scale
        if self.rotation is None:
            return vector
        rotated = vector.reshape(-1, len(self.rotation)) @ self.rotation.T.to(vector.device)
        return rotated.view(vector.shape)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        tensors = {"source_mean": self.source_mean, "target_mean": self.target_mean}
        return tensors if self.rotation is None else tensors | {"rotation": self.rotation}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scale: float) -> Self:
        """Rebuild a stored transform from its `tensors` and its `scale`."""
        if not 0 < scale < math.inf:
            raise ValueError(f"scale={scale} is not positive and finite")
        return cls(tensors["source_mean"], tensors["target_mean"], scale, tensors.get("rotation"))


def fix_signs(eigenvectors: Tensor) -> Tensor:
    """Make the largest entry of each eigenvector positive, so that rounding cannot flip its sign.

    Args:
        eigenvectors: One eigenvector in each column, (d, k).

    Returns:
        The eigenvectors with fixed signs, (d, k).
    """
    return eigenvectors * eigenvectors.gather(0, eigenvectors.abs().argmax(0, keepdim=True)).sign()


def _compute_robust_variance(x: Tensor, mean: Tensor, is_mean_pooled: bool) -> float:
    """Return the variance per element, or the trimmed variance if outliers dominate it."""
    block_sums, squared_norms = [], []
    for block in iterate_float64_blocks(x):
        squares = (block - mean).square_()
        block_sums.append(float(squares.sum()))
        squared_norms.append(squares.flatten(1).sum(1))
    variance = sum(block_sums) / x.numel()
    # Trimming is slow, and cannot matter unless the farthest samples hold most of the variance.
    farthest = torch.cat(squared_norms).topk(math.ceil(TAIL_FRACTION * len(x)), sorted=False).values
    if not is_mean_pooled and 2 * float(farthest.sum()) < sum(block_sums):
        return variance
    trimmed_variance = float(trim_outliers(x).var(0, correction=0).mean())
    is_inflated = 0 < MAX_VARIANCE_INFLATION * trimmed_variance < variance
    return trimmed_variance if is_inflated else variance
