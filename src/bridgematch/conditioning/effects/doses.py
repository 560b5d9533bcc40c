"""Merge clusters of nearly equal doses.

The slope within such a cluster is mostly noise, and a regression would extrapolate it far into the
gaps between clusters.
"""

import torch
from torch import Tensor

MIN_CLUSTER_SIZE = 20
MIN_RELATIVE_GAP = 0.05  # of the range of the doses that a gap separates
ANOVA_GROUP_COUNT, ANOVA_SIGNIFICANCE = 4, 1e-5


def merge_dose_clusters(dose: Tensor, x: Tensor) -> Tensor:
    """Replace each cluster of doses by its mean, unless the samples clearly change within it.

    Args:
        dose: one dose per sample, (n,).
        x: the samples, (n, d).

    Returns:
        Doses, (n,).
    """
    clusters, merged = _split_at_gaps(dose, dose.argsort(stable=True)), dose.clone()
    for members in clusters if len(clusters) > 1 else ():
        if dose[members[0]] < dose[members[-1]] and not _has_trend(x[members]):
            merged[members] = dose[members].mean()
    return merged


def _split_at_gaps(dose: Tensor, order: Tensor) -> list[Tensor]:
    """Split sorted indices recursively at the widest gap, while it is too wide to be random."""
    if len(order) < 2 * MIN_CLUSTER_SIZE:
        return [order]
    ordered = dose[order]
    gap, index = ordered[MIN_CLUSTER_SIZE - 1 : 1 - MIN_CLUSTER_SIZE].diff().max(0)
    if gap <= (ordered[-1] - ordered[0]) * max(MIN_RELATIVE_GAP, MIN_CLUSTER_SIZE / len(order)):
        return [order]
    parts = order.tensor_split([int(index) + MIN_CLUSTER_SIZE])
    return [cluster for part in parts for cluster in _split_at_gaps(dose, part)]


def _has_trend(x: Tensor) -> bool:
    """Test each column of x (n, d) by an analysis of variance between consecutive runs of rows."""
    from scipy.stats import chi2  # It is slow to import.

    runs = ((x - x.mean(0)) / x.std(0)).nan_to_num().tensor_split(ANOVA_GROUP_COUNT)
    statistics = torch.stack([len(run) * run.mean(0).square() for run in runs]).sum(0)
    threshold = chi2.isf(ANOVA_SIGNIFICANCE / len(statistics), ANOVA_GROUP_COUNT - 1)
    return bool(statistics.max() > threshold)
