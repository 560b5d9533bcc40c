"""k-means, and groups of samples as one-hot weights (K, n).

This k-means replaces scikit-learn's for three reasons. It runs on the samples' device. It repeats
exactly, which a resumed run needs, whereas scikit-learn's threads add their sums in any order. And
importing `sklearn.cluster` takes longer than a small fit. The iterations are equally fast.
"""

import torch
from torch import Generator, Tensor

from bridgematch.maths.anonymity import merge_small_groups

CANDIDATE_COUNT = 4  # for each centre in greedy k-means++
LLOYD_ITERATIONS = 7
DISTANCE_BLOCK_NUMEL = 2**22


def fit_k_means(x: Tensor, count: int, generator: Generator | None) -> Tensor:
    """Cluster samples by greedy k-means++ and a few Lloyd iterations.

    Args:
        x: samples (n, d).
        count: the number of clusters.
        generator: the source of randomness.

    Returns:
        The centres (K, d). Empty clusters are dropped, so K can be below `count`.
    """
    norms = x.square().sum(1)
    seeds, min_distances = [x[0]], (x - x[0]).square().sum(1)
    shape = count - 1, CANDIDATE_COUNT
    for uniform in torch.rand(shape, generator=generator, dtype=x.dtype, device=x.device):
        cumulative = min_distances.cumsum(0)
        candidates = torch.searchsorted(cumulative, uniform * cumulative[-1])
        distances = torch.addmm(norms + norms[candidates, None], x[candidates], x.T, alpha=-2)
        best = distances.clamp_(min=0).clamp_(max=min_distances).sum(1).argmin()
        seeds.append(x[candidates[best]])
        min_distances = distances[best]
    centres = torch.stack(seeds)
    for _ in range(LLOYD_ITERATIONS):
        centres = compute_group_means(x, assign_to_centres(x, centres))
    return centres


def find_nearest_centres(x: Tensor, centres: Tensor) -> Tensor:
    """Return the index (n,) of the nearest of `centres` (K, d) to each sample of `x` (n, d)."""
    norms, blocks = centres.square().sum(1), x.split(max(1, DISTANCE_BLOCK_NUMEL // len(centres)))
    distances = (torch.addmm(norms, block, centres.T, alpha=-2) for block in blocks)
    return torch.cat([block.min(1).indices for block in distances])


def assign_to_centres(x: Tensor, centres: Tensor) -> Tensor:
    """Return the one-hot weights (K′, n) of the non-empty groups of `find_nearest_centres`."""
    labels = find_nearest_centres(x, centres)
    return _encode_one_hot((labels.bincount() > 0).cumsum(0)[labels] - 1, x)


def assign_anonymous_groups(x: Tensor, centres: Tensor) -> Tensor:
    """Return the weights of `assign_to_centres`, after merging groups too small to store."""
    return _encode_one_hot(merge_small_groups(x, find_nearest_centres(x, centres)), x)


def compute_group_means(x: Tensor, weights: Tensor) -> Tensor:
    """Return the means (K, d) of the samples `x` (n, d) under `weights` (K, n)."""
    return weights @ x / weights.sum(1, keepdim=True)


def _encode_one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """Return weights (K, n) with the dtype of `like`, for `labels` (n,) from 0 to K − 1."""
    return like.new_zeros(int(labels.max()) + 1, len(labels)).scatter_(0, labels[None], 1.0)
