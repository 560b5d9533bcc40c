"""Fitting the quantile transform: the smoothest curve Q that each column's samples support.

For a normal column that curve is the line mean + std · u. Normal scores would hide two kinds of
joint structure from the model, so the fit preserves them. A column with gaps between a few clusters
gets a linear Q, and samples with joint heavy tails get Student-t scores.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from bridgematch.maths.anonymity import compute_sample_counts, microaggregate
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.trimming import trim_outliers
from bridgematch.runtime.randomness import create_generator, subsample
from bridgematch.transforms.column_types import ColumnType
from bridgematch.transforms.dependence import (
    convert_to_normal_scores,
    estimate_tail_degrees,
    find_gaps,
)
from bridgematch.transforms.moments import sort_columns
from bridgematch.transforms.quantile import (
    KNOT_SCORES,
    MAX_SCORE,
    QuantileTransform,
    evaluate_curve,
    invert_curve,
)

SMOOTHING_BANDWIDTHS = (0.01, 0.04, 0.08, 0.16, 0.32)  # in normal scores
# Critical values of the Kolmogorov distance times √n. A normal sample fails the second 1% of times.
MAX_CURVE_DISTANCE, MAX_LINE_DISTANCE = 0.5, 1.1
STUDENT_RANGE_FACTOR = 3.0  # The knots cover this multiple of the range of normal scores.
MIN_STUDENT_COMPONENTS = 6  # A Gaussian mixture needs this many components for Student-t tails.
MIN_CLUSTER_SIZE = 50
MAX_SAMPLE_COUNT = 100_000
MIN_SAMPLE_COUNT = 10  # A smaller endpoint uses the standard deviation of the other endpoint.


@dataclass(frozen=True)
class QuantileFitOptions:
    """How much joint structure the quantile transform preserves.

    Attributes:
        max_components: The Gaussian components that the model can use for clusters and tails.
            With 0, every column gets normal scores.
        max_column_weight: The weight of a binary column, and the upper limit of the others.
        cluster_distance: The minimum distance between clusters in a linear column.
        separates_one_sided_gaps: Whether that distance also applies where the column is linear at
            only one endpoint.
    """

    max_components: int
    max_column_weight: float
    cluster_distance: float
    separates_one_sided_gaps: bool


def fit_quantile_transform(
    pairs: Pairs, column_types: Sequence[ColumnType], options: QuantileFitOptions
) -> QuantileTransform:
    """Fit the quantile transform of both endpoints.

    Args:
        pairs: Dequantised samples (n, d) of both endpoints.
        column_types: The type of each of the d columns.
        options: The limits on clusters, tails and weights.

    Returns:
        The fitted transform.
    """
    endpoints = [
        subsample(x, MAX_SAMPLE_COUNT, create_generator(0)).double() for x in (pairs.x_0, pairs.x_1)
    ]
    sorted_endpoints = [_sort_and_microaggregate(x) for x in endpoints]
    gaps = [[find_gaps(column) for column in x.T] for x in sorted_endpoints]
    # These masks have shape (d,), or (2, d) where they differ between the endpoints.
    is_binary = torch.tensor([column.is_binary for column in column_types])
    has_point_mass = torch.tensor([column.has_point_mass for column in column_types])
    has_gaps = torch.tensor([[len(midpoints) > 0 for midpoints in columns] for columns in gaps])
    is_linear = has_gaps & ~has_point_mass
    for endpoint, x in enumerate(endpoints):
        cuts = {int(column): gaps[endpoint][column] for column in is_linear[endpoint].nonzero()}
        max_cluster_count = min(options.max_components, len(x) // MIN_CLUSTER_SIZE)
        is_linear[endpoint] &= _count_clusters(x, cuts) <= max_cluster_count
    degrees = [math.inf, math.inf]
    if options.max_components >= MIN_STUDENT_COMPONENTS and not is_linear.any():
        degrees = [estimate_tail_degrees(x[:, ~is_binary]) for x in endpoints]

    skips_smoothing = has_gaps | torch.tensor(degrees).isfinite()[:, None]
    stds = _compute_positive_stds(endpoints)
    knots = torch.stack(list(map(_fit_knots, sorted_endpoints, stds, skips_smoothing)))
    weights = torch.maximum(*map(_compute_roughness, knots)).clamp(1, options.max_column_weight)
    weights = weights.where(~is_binary, options.max_column_weight).where(~is_linear.any(0), 1)
    for endpoint, column in is_linear.nonzero().tolist():
        is_separated = options.separates_one_sided_gaps or bool(is_linear[:, column].all())
        knots[endpoint, :, column] = _fit_linear_knots(
            endpoints[endpoint][:, column],
            gaps[endpoint][column],
            options.cluster_distance * is_separated,
        )
    if min(degrees) < math.inf:
        student_knots = torch.stack(list(map(_convert_to_student_knots, knots, degrees)))
        knots = knots.where(is_binary, student_knots)
        weights = weights.where(is_binary, STUDENT_RANGE_FACTOR * weights)
    return QuantileTransform(knots, weights)


def _compute_positive_stds(endpoints: Sequence[Tensor]) -> Tensor:
    """Return standard deviations (2, d), with a substitute where a column's own is unusable."""
    stds = torch.stack([(x - x[0]).std(0, correction=0) for x in endpoints])
    substitute = _select_positive(stds.amax(0), (endpoints[1][0] - endpoints[0][0]).abs())
    has_enough_samples = torch.tensor([[len(x) >= MIN_SAMPLE_COUNT] for x in endpoints])
    return _select_positive(stds * has_enough_samples, substitute)


def _sort_and_microaggregate(x: Tensor) -> Tensor:
    """Return each column of `x` (n, d) sorted and microaggregated, so no knot reveals a sample."""
    counts = compute_sample_counts(x)
    if (counts == 1).all():  # No row repeats, so the sorting order is not needed.
        return torch.stack([microaggregate(values, counts) for values in sort_columns(x)], 1)
    columns = (column.sort() for column in x.T)
    return torch.stack([microaggregate(values, counts[order]) for values, order in columns], 1)


def _count_clusters(x: Tensor, gaps: Mapping[int, Tensor]) -> int:
    """Return the number of occupied cells when each column of `x` is cut at its `gaps`."""
    labels = torch.zeros(len(x), dtype=torch.long)
    for column, midpoints in gaps.items():
        intervals = torch.bucketize(x[:, column].contiguous(), midpoints)
        labels = (labels * (len(midpoints) + 1) + intervals).unique(return_inverse=True)[1]
    return int(labels.max()) + 1


def _fit_linear_knots(x: Tensor, gaps: Tensor, cluster_distance: float) -> Tensor:
    """Return knots that standardise `x` (n,), with clusters at least `cluster_distance` apart."""
    labels = torch.bucketize(x.contiguous(), gaps).unique(return_inverse=True)[1]
    distances = (labels.bincount(x) / labels.bincount()).diff()
    scale = torch.cat([trim_outliers(x[:, None]).std(0), distances / cluster_distance]).min()
    return x.mean() + _select_positive(scale, x.std()) * KNOT_SCORES


def _convert_to_student_knots(knots: Tensor, degrees: float) -> Tensor:
    """Resample `knots` (KNOT_COUNT, d) at Student-t scores, over a wider range."""
    scores = STUDENT_RANGE_FACTOR * KNOT_SCORES
    if degrees < math.inf:
        scores = convert_to_normal_scores(scores, degrees)
    return evaluate_curve(knots, scores[:, None].expand_as(knots))


def _fit_knots(sorted_x: Tensor, std: Tensor, skips_smoothing: Tensor) -> Tensor:
    """Return the smoothest knots (KNOT_COUNT, d) that pass a Kolmogorov test on `sorted_x` (n, d).

    Smoothing biases a gap or a heavy tail, so the columns in `skips_smoothing` (d,) get the least.
    """
    sample_count = len(sorted_x)
    mean = sorted_x[0] + (sorted_x - sorted_x[0]).mean(0)
    line = std * KNOT_SCORES[:, None]
    if sample_count < MIN_SAMPLE_COUNT:
        return mean + line
    centred = sorted_x - mean
    max_score = float(ndtri(torch.tensor(1 - 0.5 / sample_count)))
    padded_scores = torch.cat(
        [KNOT_SCORES[:-1] - 2 * MAX_SCORE, KNOT_SCORES, KNOT_SCORES[1:] + 2 * MAX_SCORE]
    )
    quantiles = _extrapolate_quantiles(centred, std, padded_scores, max_score)

    test_scores = KNOT_SCORES[KNOT_SCORES.abs() < max_score]
    test_values = _interpolate_quantiles(centred, test_scores)
    probabilities = ndtr(test_scores)[:, None]
    # The sampling error of the empirical distribution function is smaller in the tails.
    sampling_error = (4 * probabilities * (1 - probabilities)) ** 0.25 / math.sqrt(sample_count)

    def compute_kolmogorov_distance(knots: Tensor) -> Tensor:
        fitted = ndtr(invert_curve(knots, test_values))
        return ((fitted - probabilities).abs() / sampling_error).amax(0)

    best, *smoother = (
        (-(((KNOT_SCORES[:, None] - padded_scores) / bandwidth) ** 2) / 2).softmax(1) @ quantiles
        for bandwidth in SMOOTHING_BANDWIDTHS
    )
    candidates = [*((knots, MAX_CURVE_DISTANCE) for knots in smoother), (line, MAX_LINE_DISTANCE)]
    for knots, max_distance in candidates:
        is_accepted = (compute_kolmogorov_distance(knots) < max_distance) & ~skips_smoothing
        best = knots.where(is_accepted, best)
    return mean + best.where(centred[0] < centred[-1], line)


def _interpolate_quantiles(sorted_x: Tensor, scores: Tensor) -> Tensor:
    """Return the empirical quantiles (k, d) of `sorted_x` (n, d) at normal `scores` (k,)."""
    rank = (ndtr(scores) * len(sorted_x) - 0.5).clamp(0, len(sorted_x) - 1)
    return sorted_x[rank.long()].lerp(sorted_x[rank.ceil().long()], rank.frac()[:, None])


def _extrapolate_quantiles(
    sorted_x: Tensor, std: Tensor, scores: Tensor, max_score: float
) -> Tensor:
    """Return strictly increasing quantiles (k, d), which are linear beyond ±`max_score`."""
    anchors = sorted_x.new_tensor([-max_score, 1 - max_score, -1, 1, max_score - 1, max_score])
    lower_slope, central_span, upper_slope = (
        _interpolate_quantiles(sorted_x, anchors).unflatten(0, (3, 2)).diff(dim=1)[:, 0]
    )
    central_slope = _select_positive(central_span / 2, std)
    excess = (scores - scores.clamp(-max_score, max_score))[:, None]
    # A tail flatter than the centre would give a slightly more extreme input a huge score.
    tails = excess * torch.where(excess < 0, lower_slope, upper_slope).maximum(central_slope)
    tie_breaker = 1e-6 * central_slope * scores[:, None]
    return _interpolate_quantiles(sorted_x, scores) + tails + tie_breaker


def _compute_roughness(knots: Tensor) -> Tensor:
    """Return each column's sensitivity (d,) to noise in its score, relative to a normal column."""

    def compute_relative_increment(curve: Tensor) -> Tensor:
        central = curve[KNOT_SCORES.abs() <= 1.5]  # This includes gaps, and excludes long tails.
        return (central[12:] - central[:-12]).square().mean(0) / central.var(0)

    ratio = compute_relative_increment(knots) / compute_relative_increment(KNOT_SCORES)
    return ratio.nan_to_num(1)


def _select_positive(preferred: Tensor, substitute: Tensor) -> Tensor:
    """Return `preferred` where it is positive, or else `substitute`, or else 1."""
    return preferred.where(preferred > 0, substitute.where(substitute > 0, 1))
