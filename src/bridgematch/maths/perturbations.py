"""Errors to inject into iterative matching, in order to measure whether they accumulate.

shift            x + size
scale            √size x
noise            x + √size z,  z ~ N(0, I)
contamination    a fraction `size` of the target samples is replaced
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from bridgematch.maths.gaussian import apply_matrix_function, compute_moments
from bridgematch.runtime.randomness import sample_balanced_indices, sample_normal_like

Sizes = float | Sequence[float] | None

MIN_SAMPLES_PER_DIM = 10  # With fewer, noise cannot be made uncorrelated with the samples.


@dataclass(frozen=True)
class Perturbation:
    """The base class, which changes nothing.

    Attributes:
        forward: the size in the forward direction: one number, one for each of `iterations`, or
            None to leave that direction unperturbed.
        backward: the size in the backward direction, likewise.
        iterations: the iterations to perturb; by default, all.
    """

    forward: Sizes = None
    backward: Sizes = None
    iterations: Sequence[int] | None = None

    def get_size(self, reverse: bool, iteration: int) -> float | None:
        """Return the size in one direction and iteration, or None if that is unperturbed."""
        return self._get_scheduled_value(self.backward if reverse else self.forward, iteration)

    def _get_scheduled_value(self, values: Sizes, iteration: int) -> float | None:
        if self.iterations is not None and iteration not in self.iterations:
            return None
        if isinstance(values, Sequence):
            return values[list(self.iterations or ()).index(iteration)]
        return values

    def perturb_output(self, x: Tensor, size: float, generator: Generator) -> Tensor:
        """Perturb the samples that a map has generated.

        Args:
            x: the generated samples, (n, ...).
            size: the result of `get_size`.
            generator: the source of any noise.

        Returns:
            The perturbed samples, (n, ...).
        """
        return x

    def perturb_target(
        self, origin: Tensor, target: Tensor, reverse: bool, iteration: int, generator: Generator
    ) -> Tensor:
        """Perturb the samples that a map is about to be fitted to.

        Args:
            origin: the map's inputs, (n, ...).
            target: the samples that it should produce, (m, ...).
            reverse: the map's direction.
            iteration: the current iteration.
            generator: the source of any random choice.

        Returns:
            The perturbed target samples, (m, ...).
        """
        return target


class Shift(Perturbation):
    """Adds the size to every coordinate."""

    def perturb_output(self, x: Tensor, size: float, generator: Generator) -> Tensor:
        return x + size


class Scale(Perturbation):
    """Multiplies the variance by the size, by scaling about the origin."""

    def perturb_output(self, x: Tensor, size: float, generator: Generator) -> Tensor:
        return x * size**0.5


class Noise(Perturbation):
    """Adds Gaussian noise whose variance is the size."""

    def perturb_output(self, x: Tensor, size: float, generator: Generator) -> Tensor:
        flat_x = x.flatten(1)
        noise = sample_normal_like(flat_x, generator)
        if len(x) > MIN_SAMPLES_PER_DIM * flat_x.shape[1]:
            # Without its sample correlation with x, the noise adds exactly `size` to the variance.
            basis = torch.linalg.qr(torch.cat([torch.ones_like(flat_x[:, :1]), flat_x], 1))[0]
            noise = whiten(noise - basis @ (basis.T @ noise))
        return x + size**0.5 * noise.view(x.shape)


@dataclass(frozen=True)
class Contamination(Perturbation):
    """Replaces a fraction of the target, equal to the size, by samples of the other marginal.

    Attributes:
        forward_centre: if set, the forward direction's replacements come from N(centre, I).
        backward_centre: the same for the backward direction.
    """

    forward_centre: Sizes = None
    backward_centre: Sizes = None

    def perturb_target(
        self, origin: Tensor, target: Tensor, reverse: bool, iteration: int, generator: Generator
    ) -> Tensor:
        count = round((self.get_size(reverse, iteration) or 0) * len(target))
        if count == 0:
            return target
        centres = self.backward_centre if reverse else self.forward_centre
        replacements = origin[sample_balanced_indices(origin, count, generator)]
        if (centre := self._get_scheduled_value(centres, iteration)) is not None:
            replacements = centre + sample_normal_like(replacements, generator)
        return target.index_copy(0, sample_balanced_indices(target, count, generator), replacements)


def whiten(x: Tensor) -> Tensor:
    """Return `x` (n, d), mapped affinely to a sample mean of 0 and a sample covariance of I."""
    mean, covariance = compute_moments(x)
    return ((x - mean) @ apply_matrix_function(covariance, torch.rsqrt)).to(x.dtype)


PERTURBATIONS: dict[str, type[Perturbation]] = {
    "none": Perturbation,
    "shift": Shift,
    "scale": Scale,
    "noise": Noise,
    "contamination": Contamination,
}
