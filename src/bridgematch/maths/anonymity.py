"""k-anonymous summaries: every stored point or value aggregates at least `MIN_GROUP_SIZE` samples.

A model file is shared and uploaded, so code that stores a centre, a quantile or a bound derives it
with these functions.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from bridgematch.runtime.randomness import create_generator

MIN_GROUP_SIZE = 5
MAX_COPY_COUNT = 25  # Rows that repeat more often are discrete values, not copies made by weights.


def hash_rows(x: Tensor) -> Tensor:
    """Return a float64 projection (n,) of `x` (n, ...) that is equal only for equal rows."""
    direction = torch.randn(
        x[0].numel(), generator=create_generator(0), dtype=torch.float64, device="cpu"
    )
    blocks = x.flatten(1).split(max(1, 2**19 // len(direction)))
    return torch.cat([(block.double() * direction.to(x.device)).sum(1) for block in blocks])


def count_distinct_samples(x: Tensor) -> int:
    """Return the number of rows of `x` (n, ...), counting the copies that weights made once."""
    count = len(hash_rows(x).unique())
    return count if MAX_COPY_COUNT * count >= len(x) else len(x)


def compute_sample_counts(x: Tensor) -> Tensor:
    """Return how many independent samples (n,) each row of `x` (n, ...) counts as.

    Weights are applied by repeating rows, so the copies of a row add up to one sample, or to one
    for every `MAX_COPY_COUNT` copies. In discrete data, every row counts as one.
    """
    _, inverse, counts = hash_rows(x).unique(return_inverse=True, return_counts=True)
    is_discrete = MAX_COPY_COUNT * len(counts) < len(x) or len(counts) < 2 * MIN_GROUP_SIZE
    return counts.double().reciprocal().clamp_min(1 if is_discrete else 1 / MAX_COPY_COUNT)[inverse]


def merge_small_groups(x: Tensor, labels: Tensor, counts: Tensor | None = None) -> Tensor:
    """Merge each group of fewer than `MIN_GROUP_SIZE` samples into the group with the nearest mean.

    Args:
        x: rows (n, d).
        labels: the group index (n,) of each row.
        counts: the samples (n,) that each row counts as; by default, `compute_sample_counts`.

    Returns:
        Group indices (n,), consecutive from 0.
    """
    labels = labels.unique(return_inverse=True)[1]
    counts = compute_sample_counts(x) if counts is None else counts
    sizes, row_counts = labels.bincount(counts), labels.bincount().double()
    means = row_counts.new_zeros(len(sizes), x.shape[1]).index_add_(0, labels, x.double())
    means /= row_counts[:, None]
    parents = torch.arange(len(sizes), device=x.device)
    for _ in range(len(sizes) - 1):
        if sizes[small := int(sizes.argmin())] > MIN_GROUP_SIZE - 1e-6:
            break
        size, sizes[small] = float(sizes[small]), math.inf
        distances = (means - means[small]).square().sum(1).clamp_max(torch.finfo(means.dtype).max)
        nearest = int(distances.where(sizes.isfinite(), math.inf).argmin())
        sizes[nearest] += size
        row_counts[nearest] += row_counts[small]
        means[nearest].lerp_(means[small], row_counts[small] / row_counts[nearest])
        parents[parents == small] = nearest
    return parents.unique(return_inverse=True)[1][labels]


def widen_small_groups(x: Tensor, weights: Tensor) -> Tensor:
    """Reassign the weight of each group whose mean is dominated by one row.

    Args:
        x: rows (n, d).
        weights: each row's weight in each group, (K, n).

    Returns:
        Weights (K, n), in which a dominated group's mass is divided among the `MIN_GROUP_SIZE`
        samples nearest to its mean.
    """
    counts, masses = compute_sample_counts(x).to(weights), weights.sum(1)
    is_dominated = MIN_GROUP_SIZE * (weights / counts).amax(1) > masses
    weights = weights.clone()
    for group in is_dominated.nonzero()[:, 0].tolist():
        order = (x - weights[group] @ x / masses[group]).square().sum(1).argsort()
        rows = order[counts[order].cumsum(0) - counts[order] < MIN_GROUP_SIZE - 1e-3]
        weights[group] = 0
        weights[group, rows] = masses[group] * counts[rows] / counts[rows].sum()
    return weights


def microaggregate(ordered: Tensor, counts: Tensor | None = None) -> Tensor:
    """Replace sorted values by a function of the means of runs of `MIN_GROUP_SIZE` or more samples.

    Runs end at the widest gaps. Within a run, values are linear in rank, with the smaller of the
    slopes to the two adjacent runs. So the mean, the order and the gaps are preserved.

    Args:
        ordered: float64 values (n,), in increasing order.
        counts: their `compute_sample_counts`; by default, 1 each.

    Returns:
        Values (n,), in increasing order.
    """
    counts = torch.ones_like(ordered) if counts is None else counts
    # A unit is one sample with its copies. No run boundary falls inside one.
    units = (counts.cumsum(0) - counts / 2).long().unique_consecutive(return_inverse=True)[1]
    unit_means = units.bincount(ordered - ordered[0]) / units.bincount()
    runs = _partition_at_gaps(unit_means)[units]
    sizes = runs.bincount()
    first, last = ordered[sizes.cumsum(0) - sizes], ordered[sizes.cumsum(0) - 1]
    means = first + runs.bincount(ordered - first[runs]) / sizes
    if len(sizes) == 1:
        return means[runs]
    centres = sizes.cumsum(0) - (sizes.double() + 1) / 2
    slopes = means.diff() / centres.diff()
    slopes = torch.cat([slopes[:1], slopes]).minimum(torch.cat([slopes, slopes[-1:]]))
    # An outer run has one neighbour, which may lie across a gap, so its own variance limits it too.
    offsets = torch.arange(len(ordered), device=ordered.device) - centres[runs]
    fitted = runs.bincount(offsets * (ordered - means[runs])) / runs.bincount(offsets.square())
    return means[runs] + (slopes.minimum(fitted) * (first < last))[runs] * offsets


def _partition_at_gaps(ordered: Tensor) -> Tensor:
    """Return the run index (n,) of each sorted value."""
    count, radius = len(ordered), MIN_GROUP_SIZE - 1
    if count < 2 * MIN_GROUP_SIZE:
        return torch.zeros(count, dtype=torch.long, device=ordered.device)
    gaps = ordered.diff()[radius:-radius]
    maxima = max_pool1d(pad(gaps, (radius, radius))[None], radius, 1)[0]
    is_cut = (gaps > maxima[: len(gaps)]) & (gaps >= maxima[radius + 1 :])
    segments = pad(is_cut.long(), (MIN_GROUP_SIZE, radius)).cumsum(0)
    sizes = segments.bincount()
    starts, run_counts = sizes.cumsum(0) - sizes, sizes // MIN_GROUP_SIZE
    ranks = torch.arange(count, device=ordered.device) - starts[segments]
    return (run_counts.cumsum(0) - run_counts)[segments] + (
        ranks * run_counts[segments] // sizes[segments]
    )


def compute_lower_bound(ordered: Tensor) -> float:
    """Compute a lower bound that reveals no value shared by fewer than `MIN_GROUP_SIZE` rows.

    Args:
        ordered: values (n,), in increasing order.

    Returns:
        The minimum, if enough rows share it. Otherwise a smaller value, derived from the mean and
        standard deviation of the smallest distinct values.
    """
    values, counts = ordered.double().unique_consecutive(return_counts=True)
    if counts[0] >= MIN_GROUP_SIZE or len(values) == 1:
        return float(values[0])
    smallest = values[:MIN_GROUP_SIZE]
    # By Samuelson's inequality, no value of k lies beyond √(k − 1) standard deviations.
    return float(smallest.mean() - math.sqrt(len(smallest)) * smallest.std(correction=0))
