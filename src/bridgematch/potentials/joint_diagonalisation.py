"""Approximate joint diagonalisation: one rotation R for several positive definite matrices M_k.

    minimise  Σ_k w_k Σ_i log (Rᵀ M_k R)_ii

By Hadamard's inequality, the objective is smallest when every Rᵀ M_k R is diagonal.
"""

import torch
from torch import Tensor

ITERATION_COUNT = 20


def diagonalise_jointly(
    matrices: Tensor, weights: Tensor, iteration_count: int = ITERATION_COUNT
) -> Tensor:
    """Minimise the objective by simultaneous Newton steps in every coordinate plane.

    Args:
        matrices: positive definite matrices (K, d, d).
        weights: their weights (K,).
        iteration_count: the number of steps from the eigenvectors of the weighted mean.

    Returns:
        The rotation R, (d, d).
    """
    weights = weights[:, None, None]
    axes = torch.linalg.eigh((weights * matrices).sum(0))[1]
    for _ in range(iteration_count):
        rotated = axes.T @ matrices @ axes
        diagonals = rotated.diagonal(dim1=1, dim2=2)[:, None, :]
        gaps, scales = diagonals - diagonals.mT, weights / (diagonals * diagonals.mT)
        gradient = (scales * rotated * gaps).sum(0)
        curvature = (scales * (gaps**2 + rotated**2)).sum(0)
        axes = apply_cayley_rotation(axes, gradient / (curvature + 1e-30))
    return axes


def apply_cayley_rotation(axes: Tensor, angles: Tensor) -> Tensor:
    """Rotate `axes` by the Cayley transform of `angles`, limited to about one radian.

    Args:
        axes: an orthogonal matrix (d, d).
        angles: an antisymmetric matrix (d, d), with the angle in each coordinate plane.

    Returns:
        The rotated axes, (d, d).
    """
    identity = torch.eye(len(axes), dtype=axes.dtype, device=axes.device)
    half_angles = angles / 2 / torch.linalg.matrix_norm(angles, 2).clamp_min(1)
    return axes @ torch.linalg.solve(identity - half_angles, identity + half_angles)
