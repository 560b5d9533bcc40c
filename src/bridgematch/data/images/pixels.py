"""Operations on the pixels of one image or one batch, which read no file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bridgematch.data.images.intensity import Pixels


def crop_image(x: Tensor, size: Sequence[int], position: Sequence[float] = (0.5, 0.5)) -> Tensor:
    """Crop an image, or pad it by repeating its border if it is smaller than `size`.

    Args:
        x: Images `(..., height, width)`.
        size: The height and the width of the crop.
        position: The vertical and horizontal offsets, as fractions in [0, 1) of their ranges.

    Returns:
        A tensor `(..., *size)`.
    """
    for dim, side, fraction in zip((-2, -1), size, position, strict=True):
        length = x.shape[dim]
        offset = int(fraction * (length - side + 1))
        if side <= length:
            x = x.narrow(dim, offset, side)
        else:
            indices = torch.arange(offset, offset + side, device=x.device)
            x = x.index_select(dim, indices.clamp(0, length - 1))
    return x


def compute_edge_energy(x: Tensor) -> Tensor:
    """Return the mean squared difference between adjacent pixels of `(n, c, height, width)`."""
    return x.diff(dim=2).square().mean() + x.diff(dim=3).square().mean()


def compute_extremes(pixels: NDArray[Any]) -> list[float]:
    """Return the minimum, the 0.01% and 99.99% quantiles, and the maximum of `pixels`.

    The quantiles exclude at least one pixel at each end, so they ignore hot and dead pixels.
    """
    outlier_count = min(1 + pixels.size // 10_000, (pixels.size - 1) // 2)
    ranks = [0, outlier_count, -1 - outlier_count, -1]
    return list(np.partition(pixels, ranks, None)[ranks].tolist())


def convert_to_opaque(pixels: Pixels, channels: int) -> Image.Image:
    """Composite 8-bit `pixels` over white, and convert them to grey (1 channel) or RGB (3)."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
