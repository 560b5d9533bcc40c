"""The means and covariances of K overlapping groups of samples, given as weights (K, n)."""

import torch
from torch import Tensor

from bridgematch.potentials.mixture.quadratics import FEATURE_BLOCK_NUMEL, MIN_BLOCK_SIZE
from bridgematch.potentials.mixture.sparse_quadratics import (
    MIN_SPARSE_DIM,
    compute_circulant_features,
    get_circulant_indices,
)

NEGLIGIBLE_WEIGHT_RATIO = 1e-4  # of a group's largest weight
TINY = 1e-30
# One matrix product is faster than a loop over the groups from this many groups on, if at least
# this fraction of the weights is not negligible.
MIN_DENSE_GROUP_COUNT, MIN_DENSE_FRACTION = 13, 0.15


def compute_group_moments(
    x: Tensor, weights: Tensor, is_full: bool, shrinkage: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Compute each group's mean and regularised covariance.

    Each group also receives one pseudo-sample with the pooled covariance, so that a tiny group does
    not collapse to a point.

    Args:
        x: samples (n, d).
        weights: each sample's weight in each group, (K, n).
        is_full: whether to compute covariance matrices instead of variances.
        shrinkage: the multiple of Ledoit and Wolf's intensity by which the correlations of a full
            matrix are shrunk.

    Returns:
        The means (K, d), and the covariances (K, d, d) or variances (K, d).
    """
    sizes = weights.sum(1, keepdim=True).double() + TINY
    if is_full and x.shape[1] >= MIN_SPARSE_DIM:
        means, scatters = _compute_large_scatters(x, weights, sizes)
    else:
        means, scatters = _compute_small_scatters(x, weights, sizes, is_full)
    covariances = (scatters + scatters.sum(0) / sizes.sum()) / (sizes + 1)
    if is_full:
        covariances = covariances.unflatten(1, (x.shape[1], -1))
    if is_full and shrinkage:
        covariances = _shrink_correlations(covariances, sizes, shrinkage)
    return means.to(x.dtype), covariances.to(x.dtype)


def _compute_small_scatters(
    x: Tensor, weights: Tensor, sizes: Tensor, is_full: bool
) -> tuple[Tensor, Tensor]:
    """Return the means (K, d) and the flattened scatter matrices, or diagonals, in float64."""

    def compute_products(rows: Tensor) -> Tensor:
        return (rows[:, :, None] * rows[:, None, :]).flatten(1) if is_full else rows.square()

    x, weights = x.double(), weights.double()
    means = weights @ x / sizes
    return means, weights @ compute_products(x) - sizes * compute_products(means)


def _compute_large_scatters(x: Tensor, weights: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means (K, d) and the flattened scatter matrices (K, d²), for large d."""
    is_member = weights > NEGLIGIBLE_WEIGHT_RATIO * weights.amax(1, keepdim=True)
    is_dense = is_member.count_nonzero() > MIN_DENSE_FRACTION * weights.numel()
    if is_dense and len(weights) >= MIN_DENSE_GROUP_COUNT:
        return _compute_dense_scatters(x, weights, sizes)
    means, scatters = [], []
    for group_weights, is_group_member in zip(weights, is_member, strict=True):
        indices = is_group_member.nonzero()[:, 0]
        member_weights, members = group_weights[indices], x.index_select(0, indices)
        means.append(member_weights @ members / member_weights.sum().clamp_min(TINY))
        members = members.sub_(means[-1]).mul_(member_weights.sqrt()[:, None])
        scatters.append((members.T @ members).flatten())
    return torch.stack(means), torch.stack(scatters).double()


def _compute_dense_scatters(x: Tensor, weights: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same as `_compute_large_scatters`, by one product with the samples' features."""
    dim = x.shape[1]
    i, j = get_circulant_indices(dim, x.device)
    block_size = max(MIN_BLOCK_SIZE, FEATURE_BLOCK_NUMEL // len(i))
    sums = x.new_zeros(len(weights), len(i) + dim + 1)
    for block, block_weights in zip(x.split(block_size), weights.split(block_size, 1), strict=True):
        sums.addmm_(block_weights, compute_circulant_features(block.T).T)
    products, means = sums[:, : len(i)].double(), sums[:, len(i) : -1] / sizes
    positions = i.new_empty(dim, dim)
    positions[i, j] = positions[j, i] = torch.arange(len(i), device=x.device)
    mean_products = (means[:, :, None] * means[:, None, :]).flatten(1)
    return means, products.index_select(1, positions.flatten()) - sizes * mean_products


def _shrink_correlations(covariances: Tensor, sizes: Tensor, shrinkage: float) -> Tensor:
    """Shrink each group's correlations toward the pooled ones, and those toward zero.

    The intensity is `shrinkage` times the fraction of their squared difference that sampling noise
    explains.
    """
    std = covariances.diagonal(dim1=1, dim2=2).clamp_min(TINY).sqrt()
    scales, sizes = std[:, :, None] * std[:, None, :], sizes[:, :, None]
    correlations = covariances / scales

    def shrink(estimate: Tensor, target: Tensor, sample_count: Tensor) -> Tensor:
        noise = (1 - estimate.square()).square().sum((-2, -1), keepdim=True) / sample_count
        distance = (estimate - target).square().sum((-2, -1), keepdim=True)
        return estimate.lerp(target, shrinkage * (noise / (distance + TINY)).clamp_max(1))

    identity = torch.eye(std.shape[1], dtype=std.dtype, device=std.device)
    pooled = shrink((correlations * sizes).sum(0) / sizes.sum(), identity, sizes.sum())
    return (pooled if len(sizes) == 1 else shrink(correlations, pooled, sizes)) * scales
