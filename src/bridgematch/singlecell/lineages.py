"""Match the well-separated clusters of two snapshots.

A lineage is a set of clusters that is present at both times. Its fraction of the population can
change only by growth, or by transport between clusters.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bridgematch.maths.clustering import compute_group_means
from bridgematch.maths.separated_clusters import (
    SUBSAMPLE_SIZE,
    label_clusters,
    label_connected_components,
    project_continuous_features,
)
from bridgematch.runtime.randomness import create_generator, subsample

# A cluster that splits or merges may move by this fraction of its distance to another lineage.
MAX_RELATIVE_DISPLACEMENT = 0.75


class Lineages(NamedTuple):
    """The lineage index, from 0, of each source sample (n,) and each target sample (m,)."""

    source_labels: Tensor
    target_labels: Tensor

    def compute_fractions(self) -> tuple[Tensor, Tensor]:
        """Return each lineage's fraction of the source, and of the target."""
        source_fractions, target_fractions = (labels.bincount() / len(labels) for labels in self)
        return source_fractions, target_fractions


def find_lineages(x_0: Tensor, x_1: Tensor) -> Lineages | None:
    """Cluster both snapshots, and link each cluster to its nearest at the other time.

    Args:
        x_0: The source samples, of shape (n, d).
        x_1: The target samples, of shape (m, d).

    Returns:
        The lineages, or None if there is only one or the links are ambiguous.
    """
    if (projections := project_continuous_features(x_0, x_1)) is None:
        return None
    cluster_labels = []
    for z in projections:
        cluster_labels.append(label_clusters(z))
        if cluster_labels[-1].max() == 0:
            return None
    source_centroids, target_centroids = map(_compute_centroids, projections, cluster_labels)
    distances = torch.cdist(source_centroids, target_centroids)
    is_linked = (distances == distances.amin(0)) | (distances == distances.amin(1, keepdim=True))
    source_count, target_count = is_linked.shape
    adjacency = is_linked.new_zeros(source_count + target_count, source_count + target_count)
    adjacency[:source_count, source_count:] = is_linked
    source_lineages, target_lineages = label_connected_components(adjacency).split(
        [source_count, target_count]
    )
    lineage_count = int(source_lineages.max()) + 1
    if lineage_count == 1:
        return None
    if not source_count == target_count == lineage_count:  # Some cluster splits or merges.
        across = distances.where(source_lineages[:, None] != target_lineages, math.inf)
        nearest_other = torch.minimum(across.amin(0), across.amin(1, keepdim=True))
        if (distances > MAX_RELATIVE_DISPLACEMENT * nearest_other)[is_linked].any():
            return None
    return Lineages(source_lineages[cluster_labels[0]], target_lineages[cluster_labels[1]])


def compute_lineage_distance(x_0: Tensor, x_1: Tensor) -> float:
    """Measure how far apart the lineages are.

    Args:
        x_0: The source samples, of shape (n, d).
        x_1: The target samples, of shape (m, d).

    Returns:
        The smallest distance between the centroids of two lineages at one time, or inf if there
        are no lineages.
    """
    subsets = [
        subsample(x, SUBSAMPLE_SIZE, create_generator(0, "lineages")).double() for x in (x_0, x_1)
    ]
    if (lineages := find_lineages(*subsets)) is None:
        return math.inf
    centroids = map(_compute_centroids, subsets, lineages)
    return min(float(torch.pdist(points).min()) for points in centroids)


def _compute_centroids(x: Tensor, labels: Tensor) -> Tensor:
    """Return the mean (K, d) of the samples `x` (n, d) with each of the K `labels`."""
    return compute_group_means(x, one_hot(labels).T.double())
