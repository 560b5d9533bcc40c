"""A per-column correction for marginals that a Gaussian mixture cannot reproduce.

Bounded or saturating columns need very many Gaussian components, and a classifier easily detects
the remaining error. For each endpoint and column, let F be the data's distribution function and G
that of a small Gaussian mixture fitted to the data. The bridge is then fitted to

    z = G⁻¹(F(x)),

whose columns a mixture does reproduce. The map is close to the identity, so unlike normal scores,
z keeps the data's units, its clusters and approximately its transport cost.
"""

import math

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor
from torch.special import ndtr, ndtri

from bridgematch.maths.anonymity import count_distinct_samples
from bridgematch.maths.clustering import assign_anonymous_groups, compute_group_means, fit_k_means
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import create_generator, subsample
from bridgematch.transforms.quantile import KNOT_SCORES, QuantileTransform

MIN_DIM, MAX_DIM = 7, 128  # In fewer dimensions, a mixture can afford enough components.
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 1000, 20_000
TEST_SAMPLE_COUNT = 4000  # that k-means and the test of the fit use
CLUSTER_COUNT = 24
# The median column's Kolmogorov–Smirnov distance must exceed this. Sampling noise gives about 0.01.
MAX_MISFIT = 0.02
MAX_TIED_FRACTION = 0.01  # A column with more ties has no continuous distribution function.
ANCHOR_SPACING = 0.2  # in normal scores
MIN_ANCHOR_SIZE = 10  # Each anchor is the mean of at least this many samples, and reveals none.


def fit_marginal_calibration(pairs: Pairs, force: bool = False) -> QuantileTransform | None:
    """Fit the correction of both endpoints.

    Args:
        pairs: source and target samples (n, d).
        force: whether to correct the columns even where a mixture fits them, or d is out of range.

    Returns:
        The transform, or None if neither endpoint needs it or has enough distinct samples.
    """
    if not (force or MIN_DIM <= pairs.x_0.shape[1] <= MAX_DIM):
        return None
    samples = [
        subsample(x, MAX_SAMPLE_COUNT, create_generator(0, "calibration")).cpu().double()
        for x in (pairs.x_0, pairs.x_1)
    ]
    centres = [_find_misfitting_centres(x, force) for x in samples]
    if all(endpoint_centres is None for endpoint_centres in centres):
        return None
    std = torch.stack([x.std(0, correction=0) for x in samples]).amax(0)
    std = std.where(std > 0, std.max())
    knots = [
        _fit_knots(x, endpoint_centres, std)
        for x, endpoint_centres in zip(samples, centres, strict=True)
    ]
    return QuantileTransform(torch.stack(knots), std)


def _find_misfitting_centres(x: Tensor, force: bool) -> Tensor | None:
    """Return k-means centres (K, d) of `x` (n, d), unless their mixture fits its columns."""
    x = x[:TEST_SAMPLE_COUNT]
    if count_distinct_samples(x) < MIN_SAMPLE_COUNT:
        return None
    mean = x.mean(0)
    centres = mean + fit_k_means(x - mean, CLUSTER_COUNT, create_generator(0, "calibration"))
    if force:
        return centres
    columns, reference = x.T.contiguous().sort().values, _sort_mixture_sample(x, centres)
    ranks = torch.searchsorted(reference, columns) - torch.arange(len(x))
    distances = (ranks.abs().amax(1) / len(x)).where(_is_continuous(columns), 0)
    threshold = MAX_MISFIT * math.sqrt(TEST_SAMPLE_COUNT / len(x))
    return centres if distances.median() > threshold else None


def _sort_mixture_sample(x: Tensor, centres: Tensor) -> Tensor:
    """Return sorted columns (d, n) of a stratified sample from the clusters' Gaussian mixture."""
    mean = x.mean(0)
    weights = assign_anonymous_groups(x := x - mean, centres - mean)
    means = compute_group_means(x, weights)
    stds = (compute_group_means(x.square(), weights) - means.square()).clamp_min(0).sqrt()
    sizes = weights.sum(1).round().long()
    scores = torch.cat([ndtri((torch.arange(size) + 0.5) / size) for size in sizes.tolist()])
    labels = torch.repeat_interleave(sizes)
    return (mean + means[labels] + stds[labels] * scores[:, None]).T.contiguous().sort().values


def _is_continuous(columns: Tensor) -> Tensor:
    """Return whether each sorted column (d, n) has no value that many samples share."""
    lag = max(MIN_ANCHOR_SIZE, int(MAX_TIED_FRACTION * columns.shape[1]))
    return (columns[:, lag:] > columns[:, :-lag]).all(1)


def _fit_knots(x: Tensor, centres: Tensor | None, std: Tensor) -> Tensor:
    """Return F⁻¹(G(z)), (knots, d), at z = mean + `std` × score. Without `centres`, return z."""
    knots = x.mean(0) + std * KNOT_SCORES[:, None]
    if centres is None:
        return knots
    columns = x.T.contiguous().sort().values
    inputs, outputs = map(_average_quantile_bins, (_sort_mixture_sample(x, centres), columns))
    is_increasing = (inputs.diff() > 0).all(1) & (outputs.diff() > 0).all(1)
    for column in (is_increasing & _is_continuous(columns)).nonzero()[:, 0].tolist():
        z, anchors = knots[:, column].numpy(), inputs[column].numpy()
        # Beyond the outermost anchors, the correction is a constant shift.
        inside = np.clip(z, anchors[0], anchors[-1])
        z += PchipInterpolator(anchors, outputs[column].numpy())(inside) - inside
    return knots


def _average_quantile_bins(columns: Tensor) -> Tensor:
    """Return the means (d, bins) of sorted columns (d, n), in bins of equal normal score."""
    count = columns.shape[1]
    edges = (count * ndtr(torch.arange(-4, 4, ANCHOR_SPACING))).round().long()
    is_kept = (edges.diff(prepend=edges[:1]) >= MIN_ANCHOR_SIZE) & (
        edges.diff(append=edges[-1:]) >= MIN_ANCHOR_SIZE
    )
    return torch.stack([part.mean(1) for part in columns.tensor_split(edges[is_kept], 1)], 1)
