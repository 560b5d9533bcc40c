"""Random transforms of image batches (n, channels, height, width), on the batch's own device."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

PARAMETER_COUNT = 5  # of `augment_images`, for each image
MAX_SHIFT = 1 / 8  # of the image's side
MAX_BRIGHTNESS, MAX_SATURATION, MAX_CONTRAST = 0.4, 0.5, 0.25


def flip_randomly(batches: Sequence[Tensor], generator: Generator | None) -> list[Tensor]:
    """Mirror each image horizontally with probability 1/2, at the same indices in every batch."""
    draws = torch.rand(len(batches[0]), 1, 1, 1, generator=generator, device=batches[0].device)
    return [x.where(draws < 0.5, x.flip(3)) for x in batches]


def augment_images(x: Tensor, parameters: Tensor) -> Tensor:
    """Apply differentiable colour changes and shifts (Zhao et al. 2020).

    Args:
        x: images of unit scale.
        parameters: (n, PARAMETER_COUNT), in [−1, 1]: brightness, saturation, contrast, and the
            vertical and horizontal shifts. Zeros leave an image unchanged.
    """
    brightness, saturation, contrast, *shifts = parameters[..., None, None, None].unbind(1)
    x = x + MAX_BRIGHTNESS * brightness
    x = x + MAX_SATURATION * saturation * (x - x.mean(1, True))
    x = x + MAX_CONTRAST * contrast * (x - x.mean((1, 2, 3), True))
    for dim, shift in zip((2, 3), shifts, strict=True):
        side = x.shape[dim]
        positions = torch.arange(side, device=x.device).view(-1, *[1] * (3 - dim))
        indices = positions + (MAX_SHIFT * side * shift).round().long()
        x = x.gather(dim, indices.clamp(0, side - 1).expand_as(x))
    return x
