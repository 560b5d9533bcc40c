"""Find the clusters of a sample that are separated by regions of low density.

A Gaussian mixture, with its size chosen by BIC, is fitted to the leading principal components.
Components j and k belong to one cluster unless their Mahalanobis distance is large:

    (μ_j − μ_k)ᵀ ((Σ_j + Σ_k) / 2)⁻¹ (μ_j − μ_k) > MIN_MAHALANOBIS_DISTANCE².
"""

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from bridgematch.maths.clustering import assign_to_centres, fit_k_means
from bridgematch.maths.gaussian_mixture import GaussianMixture
from bridgematch.runtime.randomness import create_generator, subsample

MIN_MAHALANOBIS_DISTANCE = 3.6  # The two halves of a uniform distribution are √12 ≈ 3.46 apart.
MAX_PROJECTION_DIM = 6
SUBSAMPLE_SIZE = 1000
MIN_SAMPLE_COUNT = 60
MIN_DISTINCT_VALUE_COUNT = 20  # A feature with fewer values is discrete.
COMPONENT_COUNTS = (2, 4, 8, 16)
MIN_SAMPLES_PER_COMPONENT = 25
MIN_COMPONENT_FRACTION = 0.01
EM_ITERATION_COUNT = 8


def count_separated_clusters(x: Tensor) -> int:
    """Return the number of well-separated clusters in `x`, of shape (n, d)."""
    return int(find_separated_clusters(x).max()) + 1


def find_separated_clusters(x: Tensor) -> Tensor:
    """Assign each sample to a well-separated cluster.

    Args:
        x: The samples, of shape (n, d).

    Returns:
        The cluster indices, from 0, of shape (n,).
    """
    projections = project_continuous_features(x)
    return label_clusters(projections[0]) if projections else torch.zeros(len(x), dtype=torch.long)


def project_continuous_features(*samples: Tensor) -> list[Tensor] | None:
    """Project samples on their joint leading principal components.

    Discrete features are omitted, since each of their values would form a cluster.

    Args:
        samples: Tensors of shape (n_i, d).

    Returns:
        A tensor of shape (n_i, k) for each, with k ≤ `MAX_PROJECTION_DIM`; or None if a sample is
        too small to cluster, or no feature is continuous.
    """
    pooled = torch.cat(
        [subsample(x, SUBSAMPLE_SIZE, create_generator(0, "lineages")) for x in samples]
    ).double()
    is_continuous = (pooled.sort(0).values.diff(dim=0) != 0).sum(0) >= MIN_DISTINCT_VALUE_COUNT
    if min(map(len, samples)) < MIN_SAMPLE_COUNT or not is_continuous.any():
        return None
    mean = pooled[:, is_continuous].mean(0)
    centred = pooled[:, is_continuous] - mean
    directions = torch.linalg.svd(centred[:: len(centred) // 500 + 1], full_matrices=False).Vh
    projection = directions[:MAX_PROJECTION_DIM].T / centred.std()
    return [(x[:, is_continuous].double() - mean) @ projection for x in samples]


def label_clusters(z: Tensor) -> Tensor:
    """Cluster a low-dimensional sample by merging the components of a Gaussian mixture.

    Args:
        z: One result of `project_continuous_features`, of shape (n, k).

    Returns:
        The cluster indices, from 0, of shape (n,).
    """
    subset = subsample(z, SUBSAMPLE_SIZE, create_generator(0, "clusters"))
    mixtures = (
        _fit_gaussian_mixture(subset, count)
        for count in COMPONENT_COUNTS
        if MIN_SAMPLES_PER_COMPONENT * count <= len(subset)
    )
    mixture = min(mixtures, key=lambda mixture: mixture.compute_bic(subset))
    logits = mixture.compute_logits(z).T.contiguous()
    sample_counts = logits.argmax(1).bincount(minlength=len(mixture.weights))
    is_kept = sample_counts >= MIN_COMPONENT_FRACTION * len(z)
    means, covariances = mixture.means[is_kept], mixture.covariances[is_kept]
    differences = means[:, None] - means
    pooled_covariances = (covariances[:, None] + covariances) / 2
    whitened = torch.linalg.solve(pooled_covariances, differences[..., None])[..., 0]
    is_separated = (whitened * differences).sum(2) > MIN_MAHALANOBIS_DISTANCE**2
    return label_connected_components(~is_separated)[logits[:, is_kept].argmax(1)]


def label_connected_components(adjacency: Tensor) -> Tensor:
    """Return the component index (n,) of each node of the undirected graph `adjacency` (n, n)."""
    return torch.from_numpy(connected_components(adjacency.numpy(), directed=False)[1]).long()


def _fit_gaussian_mixture(z: Tensor, component_count: int) -> GaussianMixture:
    """Fit a mixture to `z` (n, k), by a few EM iterations from k-means."""
    centres = fit_k_means(z, component_count, create_generator(0, "mixture"))
    return GaussianMixture.fit(z, assign_to_centres(z, centres), EM_ITERATION_COUNT)
