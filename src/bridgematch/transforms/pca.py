"""Principal components of samples that are pooled over several snapshots."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bridgematch.runtime.randomness import create_generator, fork_global_rng, subsample
from bridgematch.transforms.moments import iterate_float64_blocks
from bridgematch.transforms.scaling import fix_signs

MAX_EXACT_DIM = 2048  # Above this dimension, the decomposition is randomised.
MAX_RANDOMISED_ELEMENT_COUNT = 2**27
OVERSAMPLING_COUNT, POWER_ITERATIONS = 20, 6


def fit_principal_components(
    samples: Sequence[Tensor], mean: Tensor, std: Tensor, component_count: int
) -> Tensor:
    """Fit the leading principal components of (x − `mean`) / `std`.

    Args:
        samples: The rows (n, d) of each snapshot.
        mean: The pooled mean (d,), in float64.
        std: The divisor of each column (d,), in float64.
        component_count: The number k of components.

    Returns:
        The components as columns (d, k), in order of decreasing variance.
    """
    dim = len(mean)
    if dim <= MAX_EXACT_DIM:
        scatter = mean.new_zeros(dim, dim)
        for block in (block for x in samples for block in iterate_float64_blocks(x)):
            z = (block - mean) / std
            scatter.addmm_(z.T, z)
        return fix_signs(torch.linalg.eigh(scatter)[1].flip(1)[:, :component_count])
    row_count = max(2 * component_count, MAX_RANDOMISED_ELEMENT_COUNT // dim // len(samples))
    subsamples = (subsample(x, row_count, create_generator(0)) for x in samples)
    z = torch.cat([((x - mean) / std).float() for x in subsamples])
    rank = min(component_count + OVERSAMPLING_COUNT, *z.shape)
    with fork_global_rng(0):
        components = torch.svd_lowrank(z, rank, POWER_ITERATIONS)[2]
    return fix_signs(components[:, :component_count].double())
