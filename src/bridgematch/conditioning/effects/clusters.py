"""Find well-separated clusters that most conditions contain, such as cell types.

Each such cluster gets its own regression, since it may respond to a condition on its own.
"""

import torch
from torch import Tensor

from bridgematch.conditioning.effects.bins import compute_group_means
from bridgematch.maths.clustering import find_nearest_centres
from bridgematch.maths.separated_clusters import find_separated_clusters

MAX_CLUSTER_COUNT, MIN_MEDIAN_BIN_SIZE, REFINEMENT_ROUND_COUNT = 8, 5, 3
MIN_CLUSTER_FRACTION = 0.02
MIN_PRESENCE = 0.6  # the bins that contain a cluster, as a fraction of the expected number
BOUNDARY_WIDTH = 0.2  # as a fraction of the squared distance between two centres
MAX_BOUNDARY_FRACTION = 0.03  # of all samples


def find_common_clusters(x: Tensor, bins: Tensor, previous_centres: Tensor | None) -> Tensor:
    """Assign samples to the largest set of clusters that is well separated and common to the bins.

    Args:
        x: samples, (n, d).
        bins: the bin of each sample's condition, (n,).
        previous_centres: the cluster centres of the previous snapshot, (K, d), if there is one.

    Returns:
        Cluster indices, (n,). All are 0 if there are no such clusters.
    """
    bin_sizes, best = bins.bincount(), torch.zeros_like(bins)
    if bin_sizes[bins].median() < MIN_MEDIAN_BIN_SIZE:
        return best
    centred = x - compute_group_means(x, bins, len(bin_sizes))[bins]
    candidates = [find_separated_clusters(x), find_separated_clusters(centred)]
    if previous_centres is not None and len(previous_centres) > 1:
        shifted = centred + previous_centres.mean(0)
        candidates.append(find_nearest_centres(shifted, previous_centres))
    for candidate in candidates:
        clusters = candidate.unique(return_inverse=True)[1]
        if best.max() < clusters.max() < MAX_CLUSTER_COUNT and _are_common(clusters, bins):
            clusters, is_separated = _refine_clusters(x, bins, clusters)
            best = clusters if is_separated and _are_common(clusters, bins) else best
    return best


def _are_common(clusters: Tensor, bins: Tensor) -> bool:
    """Return False for clusters that the conditions themselves create."""
    count, bin_sizes = int(clusters.max()) + 1, bins.bincount()[:, None]
    table = (bins * count + clusters).bincount(minlength=len(bin_sizes) * count).view(-1, count)
    fractions = table.sum(0) / len(clusters)
    expected_bin_counts = (1 - (1 - fractions) ** bin_sizes).sum(0)
    bin_counts = (table > MIN_CLUSTER_FRACTION * fractions * bin_sizes).sum(0)
    is_present = bin_counts >= MIN_PRESENCE * expected_bin_counts
    return bool(is_present.all() and fractions.min() >= MIN_CLUSTER_FRACTION)


def _refine_clusters(x: Tensor, bins: Tensor, clusters: Tensor) -> tuple[Tensor, bool]:
    """Run k-means within each bin. Also return whether few samples then lie between clusters."""
    count, bin_count = int(clusters.max()) + 1, int(bins.max()) + 1
    for _ in range(REFINEMENT_ROUND_COUNT):
        centroids, cells = compute_group_means(x, clusters, count), bins * count + clusters
        bin_shifts = compute_group_means(x - centroids[clusters], bins, bin_count)
        prior_centres = centroids + bin_shifts[:, None]
        sizes = cells.bincount(minlength=bin_count * count).view(-1, count, 1).to(x)
        cell_means = compute_group_means(x, cells, bin_count * count).view_as(prior_centres)
        centres = prior_centres.lerp(cell_means, sizes / (sizes + 2))
        distances = torch.stack([(x - c[bins]).square().sum(1) for c in centres.unbind(1)], 1)
        (first, second), (clusters, runners_up) = (p.T for p in distances.topk(2, largest=False))
    gaps = (centres[bins, clusters] - centres[bins, runners_up]).square().sum(1)
    is_separated = (second - first < BOUNDARY_WIDTH * gaps).double().mean() < MAX_BOUNDARY_FRACTION
    return clusters, bool(is_separated) and len(clusters.unique()) == count
