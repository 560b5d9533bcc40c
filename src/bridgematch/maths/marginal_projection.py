"""Marginal projections (the setting `anchor`): maps of generated endpoints onto the true marginal.

Each generated sample moves as little as possible and keeps its partner. The learned coupling
therefore survives, while the error in the marginal does not propagate to the next iteration.
"""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from bridgematch.maths.exact_maps import fit_gaussian_map
from bridgematch.runtime.randomness import sample_balanced_indices

MarginalProjection = Callable[[Tensor, Tensor, Generator], Tensor]

MIN_SAMPLES_PER_DIM = 10  # With fewer, a full sample covariance is mostly sampling error.
MIN_SLICE_COUNT = 48
MAX_SLICES_PER_ROTATION = 256


def project_moments(generated: Tensor, true: Tensor, generator: Generator | None = None) -> Tensor:
    """Apply the optimal affine map onto the true mean and covariance.

    With too few samples to estimate a covariance, only each coordinate's variance is matched.

    Args:
        generated: the samples to correct, (n, ...).
        true: samples of the true marginal, (m, ...).
        generator: unused, since this projection is deterministic.

    Returns:
        The corrected samples, (n, ...), in the same order.
    """
    x, y = generated.flatten(1).double(), true.flatten(1).double()
    if min(len(x), len(y)) < MIN_SAMPLES_PER_DIM * x.shape[1]:
        ratio = y.std(0, correction=0) / x.std(0, correction=0).clamp_min(1e-12)
        corrected = (x - x.mean(0)) * ratio + y.mean(0)
    else:
        # A tiny ε makes the map exist when a covariance is singular.
        corrected = fit_gaussian_map(x, y, eps=1e-10)(x)
    return corrected.to(generated.dtype).view(generated.shape)


def project_sliced(generated: Tensor, true: Tensor, generator: Generator | None = None) -> Tensor:
    """Apply `project_moments`, then exact 1-D transport along the axes of random rotations.

    In one dimension this matches ranks, which is optimal. In more, an assignment to true samples
    would move each sample by the distance between neighbours, which in 50 dimensions destroys the
    coupling.

    Args:
        generated: the samples to correct, (n, ...).
        true: samples of the true marginal, (m, ...).
        generator: the source of the rotations.

    Returns:
        The corrected samples, (n, ...), in the same order.
    """
    x = project_moments(generated, true).flatten(1)
    y = true[sample_balanced_indices(true, len(x), generator)].flatten(1)
    dim = x.shape[1]
    shape = dim, min(dim, MAX_SLICES_PER_ROTATION)
    for _ in range(1 if dim == 1 else max(2, MIN_SLICE_COUNT // dim)):
        draws = torch.randn(shape, generator=generator, dtype=x.dtype, device=x.device)
        axes = torch.linalg.qr(draws)[0].T
        projections, order = (axes @ x.T).sort()
        sorted_shifts = (axes @ y.T).sort().values - projections
        x = x + torch.empty_like(projections).scatter_(1, order, sorted_shifts).T @ axes
    return x.view(generated.shape)


MARGINAL_PROJECTIONS: dict[str, MarginalProjection | None] = {
    "none": None,
    "bures": project_moments,
    "ot": project_sliced,
}
