"""Robust summaries of a sample: its trimmed bulk, and the remote clusters that trimming removes."""

import torch
from torch import Tensor

from bridgematch.maths.anonymity import MIN_GROUP_SIZE

TRIMMED_FRACTION = 0.01
REMOTE_DISTANCE_RATIO = 2  # A remote sample is this many times as far from the centre as any other.
MAX_SAMPLE_COUNT = 20_000
MAX_ELEMENT_COUNT = 2**21


def trim_outliers(x: Tensor) -> Tensor:
    """Subsample evenly, and drop the 1% of the samples that are farthest from their median.

    Args:
        x: The samples, of shape (n, ...).

    Returns:
        A float64 tensor of shape (m, d), with m ≤ `MAX_SAMPLE_COUNT`.
    """
    max_count = min(MAX_SAMPLE_COUNT, max(100, MAX_ELEMENT_COUNT // x[0].numel()))
    x = x[:: len(x) // max_count + 1].flatten(1).double()
    if len(x) < 20:
        return x
    squared_distances = (x - x.median(0).values).square().sum(1)
    return x[squared_distances.argsort()[: len(x) - max(1, int(TRIMMED_FRACTION * len(x)))]]


def count_remote_samples(x: Tensor) -> int:
    """Measure the smallest remote cluster that `trim_outliers` would remove.

    Args:
        x: The samples, of shape (n, ...).

    Returns:
        The number of samples in that cluster, or 0 if there is none.
    """
    if (max_count := int(TRIMMED_FRACTION * len(x))) < MIN_GROUP_SIZE:
        return 0
    centre = trim_outliers(x).mean(0)
    blocks = x.flatten(1).split(max(1, MAX_ELEMENT_COUNT // len(centre)))
    distances = torch.cat([(block - centre).norm(dim=1) for block in blocks])
    largest = distances.topk(max_count + 1).values[MIN_GROUP_SIZE - 1 :]
    gap_indices = (largest[:-1] > REMOTE_DISTANCE_RATIO * largest[1:]).nonzero()
    return int(gap_indices.min()) + MIN_GROUP_SIZE if len(gap_indices) else 0
