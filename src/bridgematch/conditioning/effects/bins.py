"""Samples in bins of one condition each, and regressions of the bins' means and log deviations."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bridgematch.conditioning.effects.doses import merge_dose_clusters
from bridgematch.conditioning.effects.kernel import (
    CLASS,
    EMBEDDING,
    NUMBER,
    ConditionSpace,
    find_unique_rows,
)
from bridgematch.conditioning.effects.regression import Regression
from bridgematch.conditioning.levels import compute_anonymous_bounds
from bridgematch.maths.anonymity import merge_small_groups
from bridgematch.maths.clustering import find_nearest_centres, fit_k_means
from bridgematch.runtime.randomness import create_generator, subsample

# For covariates whose values hardly repeat.
MAX_BINS_PER_SCALAR, MAX_TOTAL_BINS, MIN_BIN_SIZE = 64, 600, 8
K_MEANS_SAMPLE_COUNT = 5000
PRIOR_SAMPLE_COUNT = 4  # the weight of the pooled variance in each bin's own estimate


@dataclass(frozen=True)
class BinnedSamples:
    """Weighted samples, each in the bin of its condition.

    Attributes:
        space: the factors of the conditions.
        bin_points: each bin's condition, (M, C).
        points: each sample's exact condition, (n, C).
        bins: each sample's bin, (n,).
        x: the samples at about unit variance, (n, d).
        weight: their weights, (n,).
    """

    space: ConditionSpace
    bin_points: Tensor
    points: Tensor
    bins: Tensor
    x: Tensor
    weight: Tensor

    def select_samples(self, mask: Tensor) -> "BinnedSamples":
        """Return the samples where `mask` (n,) is true, with the same bins."""
        parts = self.points, self.bins, self.x, self.weight
        return BinnedSamples(self.space, self.bin_points, *(part[mask] for part in parts))

    def subtract_prediction(self, model: Regression) -> "BinnedSamples":
        """Return the residuals of `model`, which is evaluated at each sample's exact condition."""
        unique_points, inverse = find_unique_rows(self.points)
        predictions = model.predict(self.space, self.bin_points, unique_points)
        return replace(self, x=self.x - predictions[inverse])

    def fit_constant(self) -> Regression:
        """Return the weighted mean of all samples, as a regression."""
        mean = self.weight @ self.x / self.weight.sum().clamp_min(1e-300)
        return Regression.from_constant(self.space, mean)

    def fit_mean(self) -> Regression:
        """Regress the bins' means on their conditions."""
        sizes, dof = self._compute_effective_sizes()
        means, _, scatter = self._compute_scatter()
        has_repeats = dof.sum() > len(sizes) / 5
        pooled_variance = float(scatter.mean(1).sum() / dof.sum()) if has_repeats else 1
        prior_scatter = PRIOR_SAMPLE_COUNT * max(pooled_variance, 1e-8)
        variance = (scatter.mean(1) + prior_scatter) / (dof + PRIOR_SAMPLE_COUNT)
        return Regression.fit(self.space, self.bin_points, means, sizes / variance)

    def fit_log_scale(self) -> Regression:
        """Regress the bins' log standard deviations on their conditions."""
        sizes, dof = self._compute_effective_sizes()
        if (has_variance := dof >= 0.5).sum() < 2:
            return Regression.from_constant(self.space, self.x.new_zeros(self.x.shape[1]))
        (_, squares, scatter), half_dof = self._compute_scatter(), dof.clamp_min(0.5)[:, None] / 2
        median_variance = (scatter / 2 / half_dof)[has_variance].median(0).values.clamp_min(1e-8)
        # The digamma and trigamma functions give the mean and variance of log χ².
        log_std = ((scatter + 0.02 * median_variance).log() - half_dof.digamma()) / 2
        precision = has_variance * 4 / half_dof[:, 0].polygamma(1)
        # Heavy tails make a standard deviation less certain than it is for a normal distribution.
        prior_scatter = PRIOR_SAMPLE_COUNT * median_variance
        variances = (scatter + prior_scatter) / (sizes[:, None] + PRIOR_SAMPLE_COUNT)
        inflation = ((squares / variances[self.bins]).var(0, correction=0) / 2).clamp_min(1).sqrt()
        model = Regression.fit(self.space, self.bin_points, log_std / inflation, precision)
        coefficients = model.coefficients * inflation
        return replace(model, mean=model.mean * inflation, coefficients=coefficients)

    def _compute_effective_sizes(self) -> tuple[Tensor, Tensor]:
        """Return each bin's effective sample size, and its degrees of freedom."""
        total, squares = (self.bins.bincount(self.weight**p, len(self.bin_points)) for p in (1, 2))
        sizes = total**2 / squares.clamp_min(1e-300)
        return sizes, (sizes - 1).clamp_min(0)

    def _compute_scatter(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bins' means, each sample's squared deviation, and each bin's sum of those."""
        means = compute_group_means(self.x, self.bins, len(self.bin_points), self.weight)
        squares = (self.x - means[self.bins]).square()
        variances = compute_group_means(squares, self.bins, len(means), self.weight)
        return means, squares, variances * self._compute_effective_sizes()[0][:, None]


def compute_group_means(
    x: Tensor, groups: Tensor, count: int, weight: Tensor | None = None
) -> Tensor:
    """Average samples within groups.

    Args:
        x: samples, (n, d).
        groups: each sample's group, (n,).
        count: the number of groups.
        weight: sample weights, (n,).

    Returns:
        Means, (count, d). That of an empty group is 0.
    """
    weight = x.new_ones(len(x)) if weight is None else weight
    sums = x.new_zeros(count, x.shape[1]).index_add_(0, groups, x * weight[:, None])
    return sums / groups.bincount(weight, count).clamp_min(1e-300)[:, None]


def compute_within_group_std(x: Tensor, groups: Tensor, weight: Tensor) -> Tensor:
    """Return each column's pooled standard deviation (d,), or its total one. It is never 0."""
    count, variance = int(groups.max()) + 1, x.var(0, correction=0)
    if len(x) > 1.2 * count:
        scatter = weight @ (x - compute_group_means(x, groups, count, weight)[groups]).square()
        variance = (scatter / (len(x) - count)).maximum(1e-8 * variance)
    return variance.sqrt().where(variance > 0, 1)


def assign_bins(space: ConditionSpace, points: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Group samples by their conditions. Covariates that hardly repeat are quantised by k-means.

    Args:
        space: the factors of the conditions.
        points: each sample's condition, (n, C).
        x: the samples, (n, d).

    Returns:
        Each bin's condition (M, C), and each sample's bin (n,).
    """
    points = points.where(space.factors >= 0, 0)
    for factor_type, columns in space.factor_columns:
        if factor_type == NUMBER:
            points[:, int(columns)] = merge_dose_clusters(points[:, int(columns)], x)
    continuous = [
        factor
        for factor, keys in zip(space.factor_columns, space.hash_factors(points).T, strict=True)
        if factor[0] != CLASS and len(keys.unique()) > max(MAX_BINS_PER_SCALAR, len(keys) / 2)
    ]
    max_count = round(MAX_TOTAL_BINS ** (1 / max(len(continuous), 1)))
    max_count = min(max_count, len(points) // MIN_BIN_SIZE + 2)
    for factor_type, columns in continuous:
        values = points[:, columns]
        features = (values - space.statistics[2, columns]) / space.statistics[3, columns]
        if factor_type == NUMBER:  # Ranks resolve log-spaced doses, and values keep their gaps.
            features = torch.cat([features, 3 * values.argsort(0).argsort(0) / len(values)], 1)
        count = max_count if factor_type == EMBEDDING else min(max_count, MAX_BINS_PER_SCALAR)
        sample = subsample(features, K_MEANS_SAMPLE_COUNT, create_generator(0, "bins"))
        centres = fit_k_means(sample, count, create_generator(0, "bins"))
        bins = find_nearest_centres(features, centres)
        points[:, columns] = compute_group_means(values, bins, len(centres))[bins]
    for factor_type, columns in space.factor_columns:
        if factor_type != CLASS:
            points[:, columns] = _pool_rare_values(points[:, columns])
    return find_unique_rows(points)


def anonymise_ranges(space: ConditionSpace, points: Tensor) -> ConditionSpace:
    """Return `space` with bounds on each covariate that reveal no rare value of `points` (n, C)."""
    statistics = space.statistics.clone()
    for factor_type, columns in space.factor_columns:
        for column in columns.tolist() if factor_type != CLASS else ():
            statistics[:2, column] = compute_anonymous_bounds(points[:, column])
    return replace(space, statistics=statistics)


def _pool_rare_values(x: Tensor) -> Tensor:
    """Replace each row of x (n, d) that too few others share by the mean of a merged group."""
    groups = find_unique_rows(x)[1]
    merged = merge_small_groups(x, groups, x.new_ones(len(x)))
    is_pooled = groups.bincount()[groups] != merged.bincount()[merged]
    means = compute_group_means(x, merged, int(merged.max()) + 1)
    return means[merged].where(is_pooled[:, None], x)
