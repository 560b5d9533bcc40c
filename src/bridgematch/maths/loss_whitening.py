"""A metric for the regression error of images, which weights fine detail more than brightness.

Most of a photograph's variance is in its low frequencies, so the plain squared error spends a small
network on those. With C the covariance of the images' patches, the error e of each patch counts as

    eᵀ (C + δ I)^(−exponent) e.

The regression's minimiser is the conditional mean under any fixed metric, so it does not change.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

MAX_PATCH_SIDE, MAX_PATCH_DIM = 4, 1024
MAX_FITTED_NUMEL = 2**22  # of each set of images
RIDGE_FRACTION = 0.02  # δ, as a fraction of the mean eigenvalue of C


def fit_loss_whitening(image_sets: Iterable[Tensor], exponent: float) -> Tensor:
    """Fit the square root of the metric, scaled so that it preserves the images' total variance.

    Args:
        image_sets: the source and the target images, each (n, channels, height, width).
        exponent: 0 gives the plain squared error, and 1 whitens the patches completely.

    Returns:
        A symmetric matrix (p, p), where p is the number of values in one patch.
    """
    covariances = []
    for images in image_sets:
        side = math.isqrt(min(max(MAX_PATCH_DIM // images.shape[1], 1), MAX_PATCH_SIDE**2))
        subset = images[:: -(-images.numel() // MAX_FITTED_NUMEL)].cpu().double()
        patches = _split_into_patches(subset - subset.mean(0), side).flatten(0, -2)
        covariances.append(patches.T @ patches / len(patches))
    variances, axes = torch.linalg.eigh(torch.stack(covariances).mean(0))
    variances = variances.clamp_min(torch.finfo(torch.float32).tiny)
    weights = (variances / variances.mean() + RIDGE_FRACTION) ** -exponent
    weights *= variances.sum() / (weights * variances).sum()
    return ((axes * weights.sqrt()) @ axes.T).float()


def whiten_errors(errors: Tensor, whitening: Tensor | None) -> Tensor:
    """Multiply each patch of `errors` (n, channels, height, width) by `whitening` (p, p).

    Returns:
        The whitened patches, (n, rows, columns, p), or `errors` if `whitening` is None.
    """
    if whitening is None:
        return errors
    side = math.isqrt(len(whitening) // errors.shape[1])
    return _split_into_patches(errors, side) @ whitening.to(errors.dtype)


def _split_into_patches(images: Tensor, side: int) -> Tensor:
    """Return the disjoint patches (n, rows, columns, channels × side²), padded with zeros."""
    padded = functional.pad(images, (0, -images.shape[3] % side, 0, -images.shape[2] % side))
    return functional.pixel_unshuffle(padded, side).movedim(1, -1)
