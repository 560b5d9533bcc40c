"""Patch datasets. A bridge between patches learns a change of style, and not one of content."""

import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError

MAX_PATCH_COUNT = 50_000
MAX_PATCH_NUMEL = 2**26  # of all the patches of one image set
FLAT_RANGE_FRACTION = 0.01  # A patch is flat if it varies by less than this of the images' range.


def sample_style_patches(
    source: Tensor, target: Tensor, side: int, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Draw equally many random square patches from two image sets.

    A flat patch shows no style, so both results get the same small number of flat patches. Flat
    regions then keep their colour, even if one set has far more background than the other.

    Args:
        source: Images `(n, channels, height, width)`.
        target: Images `(m, channels, height, width)`.
        side: The side of a patch, in pixels.
        generator: The source of the patch positions.

    Returns:
        The source's and the target's patches, each `(patch_count, channels, side, side)`.
    """
    if source.ndim != 4 or side > min(source.shape[2:]):
        raise InputError(
            f"patch={side} needs images at least that large, not {tuple(source.shape[1:])}. "
            "Lower patch."
        )
    max_count = min(MAX_PATCH_COUNT, MAX_PATCH_NUMEL // (source.shape[1] * side**2))
    textured, flat = [], []
    for x in (source, target):
        windows = x.unfold(2, side, 1).unfold(3, side, 1)
        image, row, column = (
            torch.randint(windows.shape[dim], (2 * max_count,), generator=generator)
            for dim in (0, 2, 3)
        )
        patches = windows[image, :, row, column]
        patch_ranges = (patches.amax((2, 3)) - patches.amin((2, 3))).amax(1)
        is_flat = patch_ranges <= FLAT_RANGE_FRACTION * (x.max() - x.min())
        textured.append(patches[~is_flat][:max_count])
        flat.append(patches[is_flat])
    count = min(map(len, textured))
    if count == 0:
        raise InputError(
            f"patch={side} needs texture, but one set of images is flat throughout. Remove patch."
        )
    shared = [patches[: count // 10] for patches in flat]
    return torch.cat([textured[0][:count], *shared]), torch.cat([textured[1][:count], *shared])
