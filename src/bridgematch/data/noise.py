"""The source "noise", N(0, I), in a fit's normalised coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

# A column whose standard deviation is further from 1 than this has been weighted by a transform.
MAX_STANDARD_ERRORS = 6


@dataclass(frozen=True)
class NoiseSource:
    """The distribution of `mean` + z `factor`, for standard normal z.

    Attributes:
        mean: The mean, with the shape of one sample.
        factor: A scalar tensor, or a matrix (d, d) for samples of shape (d,).
        seed: The seed of the noise that is drawn outside training batches.
    """

    mean: Tensor
    factor: Tensor
    seed: int

    @classmethod
    def from_samples(
        cls, samples: Tensor, normalise: Callable[[Tensor], Tensor], scale: float, seed: int
    ) -> Self:
        """Derive the distribution of normalised noise.

        Args:
            samples: Draws (n, ...) of N(0, I), whose columns a table's transform may have weighted.
            normalise: An affine map: a shift, a rotation and a division by `scale`.
            scale: The divisor in `normalise`.
            seed: The seed of the noise that is drawn outside training batches.

        Returns:
            The distribution of `normalise(samples)`.
        """
        mean = normalise(torch.zeros_like(samples[:1]))[0]
        if samples.ndim == 2:
            std = samples.std(0)
            is_weighted = (std - 1).abs() > MAX_STANDARD_ERRORS / (2 * len(samples)) ** 0.5
            if is_weighted.any():
                return cls(mean, normalise(std.where(is_weighted, 1).diag()) - mean, seed)
        return cls(mean, mean.new_tensor(1 / scale), seed)

    def to(self, device: torch.device) -> Self:
        """Return the same distribution on `device`."""
        return replace(self, mean=self.mean.to(device), factor=self.factor.to(device))

    def sample(self, count: int, generator: Generator) -> Tensor:
        """Draw new noise.

        Args:
            count: The number of samples.
            generator: A generator on the device of `mean`.

        Returns:
            Samples (count, ...), on the device of `mean`.
        """
        noise = self.mean.new_empty(count, *self.mean.shape).normal_(generator=generator)
        noise = noise @ self.factor if self.factor.ndim else noise.mul_(self.factor)
        return noise.add_(self.mean)
