"""Convert a weighted grid of values, such as strikes, to evenly spaced quantiles.

A weight is the probability of the cell around its value. The quantile function interpolates the
cells' edges linearly in normal scores, which is exact for a Gaussian and smooth in the tails.
"""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from bridgematch.potentials.lattice.convex_order import estimate_irregularity

QUANTILE_COUNT = 2**15
MIN_GRID_SIZE = 12  # Fewer values are a discrete distribution, and not a discretised density.
MAX_IRREGULARITY = 0.2  # Values with less regular spacings are a random sample.


def compute_grid_quantiles(x: Tensor, weight: Tensor) -> Tensor | None:
    """Compute the quantiles of the density that a weighted grid discretises.

    Args:
        x: The values, (n,).
        weight: Their non-negative weights, (n,).

    Returns:
        `QUANTILE_COUNT` sorted float64 values, with the weighted mean of `x`; or None if `x` is
        not a grid.
    """
    grid, indices = x.detach().cpu().double().unique(return_inverse=True)
    mass = indices.bincount(weight.cpu().double())
    support = mass.nonzero()[:, 0]
    if len(support) < MIN_GRID_SIZE or estimate_irregularity(grid) > MAX_IRREGULARITY:
        return None
    values, mass_array = (
        y[support[0] : support[-1] + 1].numpy() for y in (grid, mass / mass.sum())
    )
    edge_scores = ndtri(mass_array.cumsum()[:-1].clip(1e-15, 1 - 1e-15))
    scores = ndtri((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
    edges = (values[1:] + values[:-1]) / 2
    quantiles = np.interp(scores, edge_scores, edges, values[0], values[-1])
    return torch.from_numpy(quantiles + (mass_array @ values - quantiles.mean())).to(x.device)
