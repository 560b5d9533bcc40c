"""Optimal transport maps with a closed form.

between Gaussians    T(x) = m_1 + S (x − m_0), with S C_0 S + ε S = C_1
in one dimension     T(x) = F_1⁻¹(F_0(x)), for the distribution functions F_0 and F_1
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bridgematch.errors import InputError
from bridgematch.maths.gaussian import compute_bridge_matrix, compute_moments


def fit_gaussian_map(x: Tensor, y: Tensor, eps: float = 0.0) -> Callable[[Tensor], Tensor]:
    """Fit the affine map between the Gaussians with two samples' means and covariances.

    Args:
        x: source samples, (n, d).
        y: target samples, (m, d).
        eps: the entropic regularisation. Above 0, the map is the conditional mean.

    Returns:
        The map, from (k, d) to (k, d).
    """
    (mean0, cov0), (mean1, cov1) = compute_moments(x), compute_moments(y)
    matrix = compute_bridge_matrix(cov0, cov1, eps)
    return lambda z: ((z - mean0) @ matrix + mean1).to(z.dtype)


def fit_quantile_map(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit the monotone map that interpolates between two samples' order statistics.

    Args:
        x: source samples, (n, 1).
        y: target samples, (m, 1).

    Returns:
        The map, from (k, 1) to (k, 1). It is constant beyond the range of `x`.
    """
    if x.shape[1] != 1:
        raise InputError(
            f"Quantile maps are for one dimension, not {x.shape[1]}. Use the gaussian model."
        )
    count = min(len(x), len(y))
    knots, values = (np.sort(z[:count, 0].cpu().numpy()) for z in (x, y))
    return lambda z: torch.from_numpy(np.interp(z.cpu().numpy(), knots, values)).to(z)
