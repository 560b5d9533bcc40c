"""Group conditions whose distributions have one shape, once their means and scales are removed.

The conditions are split in two recursively, along the direction in which their samples' mean
features differ most. Half of the samples propose each split, and the other half must confirm it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bridgematch.maths.clustering import fit_k_means
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices, subsample

# The features are quadratic in principal components, periodic in columns, and k-means indicators.
MAX_COMPONENT_COUNT, MAX_COLUMN_COUNT, CENTRE_COUNT = 20, 100, 16
FEATURE_SAMPLE_COUNT, PCA_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 3000, 1000, 200_000
MIN_Z_SCORE = 4.5  # of a split
MIN_EFFECT_SIZE = 0.15  # of a split, in standard deviations of one sample's features
MIN_GROUP_SIZE = 100  # samples, for a shape to get its own bridge


class _Split(NamedTuple):
    z_score: float
    moved_bins: Tensor


class _FeatureStatistics(NamedTuple):
    sums: Tensor  # (2, M, F): the standardised features, summed over each half of each bin
    sizes: Tensor  # (2, M)
    covariance: Tensor  # (F, F)


def group_by_shape(z: Tensor, bins: Tensor, bin_count: int, max_group_count: int) -> Tensor:
    """Assign each bin to a group of bins with one distribution shape.

    Args:
        z: samples with their conditions' effects removed, (n, d).
        bins: each sample's bin, (n,).
        bin_count: the number of bins.
        max_group_count: the largest number of groups.

    Returns:
        Group indices, (bin_count,).
    """
    groups = torch.zeros(bin_count, dtype=torch.long)
    if len(z) < 2 * MIN_GROUP_SIZE or bin_count < 2:
        return groups
    statistics = _compute_feature_statistics(z, bins, bin_count)

    def propose_split(group: int) -> _Split:
        return _find_best_split((groups == group).nonzero()[:, 0], statistics)

    splits = [propose_split(0)]
    while len(splits) < max_group_count and max(s.z_score for s in splits) > MIN_Z_SCORE:
        parent = max(range(len(splits)), key=lambda group: splits[group].z_score)
        groups[splits[parent].moved_bins] = len(splits)
        splits[parent] = propose_split(parent)
        splits.append(propose_split(len(splits)))
    return groups


def _compute_feature_statistics(z: Tensor, bins: Tensor, bin_count: int) -> _FeatureStatistics:
    sample = subsample(z, FEATURE_SAMPLE_COUNT, create_generator(0, "shapes")).double()
    mean, std = sample.mean(0), sample.std(0).clamp_min(1e-300)
    pca_sample = (sample - mean)[:PCA_SAMPLE_COUNT]
    _, singular, axes = torch.linalg.svd(pca_sample, full_matrices=False)
    components = (singular > 1e-6 * singular[0]).nonzero()[:MAX_COMPONENT_COUNT, 0]
    axes, component_std = axes[components].T, singular[components] / len(pca_sample) ** 0.5
    centres = fit_k_means((sample - mean) @ axes, CENTRE_COUNT, create_generator(0, "patches"))
    i, j = torch.triu_indices(len(components), len(components))

    def compute_features(x: Tensor) -> Tensor:
        scores, columns = (x - mean) @ axes, ((x - mean) / std)[:, :MAX_COLUMN_COUNT].float()
        nearest = torch.cdist(scores, centres).argmin(1, keepdim=True)
        scores = (scores / component_std).clamp(-3, 3).float()
        periodic = (2 * columns).sin(), (2 * columns).cos()
        indicators = nearest == torch.arange(len(centres))
        return torch.cat([scores[:, i] * scores[:, j], *periodic, indicators], 1)

    features = compute_features(sample)
    feature_mean, feature_std = features.mean(0), features.std(0).clamp_min(0.05)
    sums = features.new_zeros(2 * bin_count, len(feature_std))
    sizes = features.new_zeros(2 * bin_count)
    order = sample_balanced_indices(z, min(len(z), MAX_SAMPLE_COUNT), create_generator(0, "halves"))
    order = order[bins[order].argsort(stable=True)]
    halves = bins[order] + bin_count * (torch.arange(len(order)) % 2)
    for indices, half in zip(order.split(8192), halves.split(8192), strict=True):
        standardised = (compute_features(z[indices].double()) - feature_mean) / feature_std
        sums.index_add_(0, half, standardised)
        sizes.index_add_(0, half, sizes.new_ones(len(indices)))
    covariance = ((features - feature_mean) / feature_std).T.cov()
    return _FeatureStatistics(sums.view(2, bin_count, -1), sizes.view(2, bin_count), covariance)


def _find_best_split(bins: Tensor, statistics: _FeatureStatistics) -> _Split:
    sums, sizes = statistics.sums[:, bins], statistics.sizes[:, bins]
    no_split = _Split(0.0, bins[:0])
    if len(bins) < 2 or sizes.sum() < 2 * MIN_GROUP_SIZE or not sizes[1].any():
        return no_split
    sums = sums - sizes[..., None] * sums.sum((0, 1)) / sizes.sum()
    between = sums[0] / sizes[0, :, None].clamp_min(1).sqrt()
    direction = torch.linalg.eigh(between.T @ between)[1][:, -1]
    variance = direction @ statistics.covariance @ direction
    projections = sums @ direction / variance.clamp_min(1e-12).sqrt()
    is_above = _threshold_bins(projections[0], sizes[0], MIN_GROUP_SIZE / 2)
    above_count, below_count = sizes[1, is_above].sum(), sizes[1, ~is_above].sum()
    if min(above_count, below_count) == 0:
        return no_split
    held_out = projections[1]
    gap = held_out[is_above].sum() / above_count - held_out[~is_above].sum() / below_count
    is_above = _threshold_bins(projections.sum(0), sizes.sum(0), MIN_GROUP_SIZE)
    if gap < MIN_EFFECT_SIZE or not is_above.any():
        return no_split
    return _Split(float(gap / (1 / above_count + 1 / below_count).sqrt()), bins[is_above])


def _threshold_bins(sums: Tensor, sizes: Tensor, min_size: float) -> Tensor:
    """Return the bins above Otsu's threshold on their means, with `min_size` samples per side."""
    order = (sums / sizes.clamp_min(1)).argsort()
    below_sum, below_count = sums[order].cumsum(0), sizes[order].cumsum(0)
    above_sum, above_count = below_sum[-1] - below_sum, below_count[-1] - below_count
    gains = below_sum.square() / below_count + above_sum.square() / above_count
    gains = gains.where(below_count.minimum(above_count) >= min_size, -1)
    return (order.argsort() > gains.argmax()) & (gains.max() >= 0)
