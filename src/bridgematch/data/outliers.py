"""Detect isolated outliers, such as a sentinel for a missing value, and apply `keep_wild_rows`.

With d₁ ≥ d₂ ≥ … the samples' distances from a trimmed mean, the k farthest are outliers if

    d_k > GAP_RATIO · d_(k+1).

A group of `MIN_GROUP_SIZE` samples is a cluster, and is fitted like any other. A smaller group
cannot be modelled without storing it, and may dominate a loss that squares distances.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridgematch.data.condition_values import (
    find_unique_labels,
    is_covariate,
    split_condition_values,
)
from bridgematch.data.snapshots import Marginals, Snapshot, describe_times
from bridgematch.errors import InputError, RowWarning
from bridgematch.maths.anonymity import MIN_GROUP_SIZE

GAP_RATIO = 8
MIN_SAMPLE_COUNT = 10
SUBSAMPLE_SIZE = 256  # For the trimmed mean and variance
ELEMENTS_PER_BLOCK = 2**19


class OutlierGroup(NamedTuple):
    """Samples that a gap separates from all others.

    Attributes:
        indices: Their indices, of shape (k,), with the farthest first.
        column_index: The feature in which the farthest sample deviates most.
        variance_fraction: The fraction of the total variance that they account for.
    """

    indices: Tensor
    column_index: int
    variance_fraction: float

    def describe(self, x: Tensor, column_names: Sequence[str] | None) -> str:
        """Return two sentences that give the farthest sample's row, column and value in `x`."""
        index, other_count = int(self.indices[0]), len(self.indices) - 1
        column = column_names[self.column_index] if column_names else self.column_index + 1
        others = f", and {other_count} more like it" if other_count else ""
        return (
            f"row {index + 1}{others}. Its value {x[index].flatten()[self.column_index]:g} in "
            f"column {column!r} is far outside the range of the other rows."
        )


def apply_outlier_policy(marginals: Marginals, keep_wild_rows: bool | None = None) -> Marginals:
    """Keep, remove or reject the outliers of each snapshot. Images are never tested.

    Args:
        marginals: The training data.
        keep_wild_rows: True keeps every sample. False removes outliers, with a `RowWarning`. None
            keeps every sample, but raises `InputError` if a few outliers would dominate the fit.

    Returns:
        The data to train on.
    """
    if keep_wild_rows or marginals.layout.is_image:
        return marginals
    names = describe_times(marginals.times, is_pair=len(marginals.times) == 2)
    if keep_wild_rows is False:
        return _remove_outliers(marginals, names)
    named_snapshots = list(zip(names, marginals.snapshots, strict=True))
    for name, snapshot in named_snapshots[marginals.first_observed_index :]:
        for group in find_dominant_outliers(snapshot.x, snapshot.weight):
            if not _is_union_of_classes(snapshot, group.indices):
                raise InputError(
                    f"An outlier would dominate the fit to {name}: "
                    f"{group.describe(snapshot.x, marginals.layout.columns)} Correct or remove it; "
                    "or set keep_wild_rows=true to train on it."
                )
    return marginals


def find_outliers(x: Tensor, max_count: int) -> list[OutlierGroup]:
    """Search for outliers by Euclidean distance, and again with standardised features.

    Args:
        x: The samples, of shape (n, ...).
        max_count: The largest number of samples in a group of outliers.

    Returns:
        At most one group for each of the two distances.
    """
    if len(x) < MIN_SAMPLE_COUNT:
        return []
    subsample = x[:: len(x) // SUBSAMPLE_SIZE + 1].flatten(1).double()
    trimmed_count = min(max_count, len(subsample) // 10)
    trimmed = subsample.sort(0).values[trimmed_count:-trimmed_count]
    centre, variance = trimmed.mean(0), trimmed.var(0)
    precision = variance.reciprocal().where(variance > 0, 0)
    feature_weights = torch.stack([torch.ones_like(variance), precision], 1)
    # The clamp keeps an overflow times a weight of 0 from giving NaN.
    max_value = torch.finfo(torch.float64).max
    blocks = x.flatten(1).split(max(1, ELEMENTS_PER_BLOCK // len(centre)))
    squared_distances = torch.cat(
        [(block - centre).square_().clamp_max_(max_value) @ feature_weights for block in blocks]
    )
    groups = []
    for distances, weights in zip(squared_distances.T, feature_weights.T, strict=True):
        largest, indices = distances.topk(max_count + 1)
        is_gap = (largest[:-1] > GAP_RATIO**2 * largest[1:]) & (largest[1:] > 0)
        if is_gap.any():
            indices = indices[: int(is_gap.nonzero().max()) + 1]
            deviations = (x[indices[0]].flatten() - centre).abs() * weights.sqrt()
            fraction = float(distances[indices].sum() / distances.sum())
            fraction = 1.0 if math.isnan(fraction) else fraction
            groups.append(OutlierGroup(indices, int(deviations.argmax()), fraction))
    return groups


def find_dominant_outliers(x: Tensor, weight: Tensor | None = None) -> list[OutlierGroup]:
    """Search for groups that are too small to fit, yet hold most of the variance.

    Args:
        x: The samples, of shape (n, ...).
        weight: Their weights, of shape (n,). A sample counts as its weight over the mean weight.

    Returns:
        Those groups.
    """
    multiplicity = torch.ones(len(x)) if weight is None else weight / weight.mean()
    support = multiplicity.nonzero()[:, 0]
    max_count = min(MIN_GROUP_SIZE - 1, max(1, len(support) // 30))
    groups = find_outliers(x if len(support) == len(x) else x[support], max_count)
    groups = [group._replace(indices=support[group.indices]) for group in groups]
    return [
        group
        for group in groups
        if group.variance_fraction > 0.5 and multiplicity[group.indices].sum() < MIN_GROUP_SIZE
    ]


def _is_union_of_classes(snapshot: Snapshot, indices: Tensor) -> bool:
    """Return whether these samples share no class with others, whose fit they cannot affect."""
    if snapshot.condition is None or is_covariate(snapshot.condition):
        return False
    class_indices = find_unique_labels(split_condition_values(snapshot.condition)[0])[1]
    return bool(np.isin(class_indices, class_indices[indices.numpy()]).sum() == len(indices))


def _remove_outliers(marginals: Marginals, names: Sequence[str]) -> Marginals:
    """Remove up to 3 samples of each snapshot, or 1 in 500. Paired samples are removed together."""
    masks = [torch.ones(len(snapshot), dtype=torch.bool) for snapshot in marginals.snapshots]
    for name, snapshot, is_kept in zip(names, marginals.snapshots, masks, strict=True):
        max_count = max(1, min(3, len(snapshot) // 30), len(snapshot) // 500)
        for group in find_outliers(snapshot.x, max_count):
            if is_kept[group.indices].any():
                description = group.describe(snapshot.x, marginals.layout.columns)
                warnings.warn(f"Dropped from {name}: {description}", RowWarning, stacklevel=2)
            is_kept[group.indices] = False
    if marginals.paired:
        masks = [torch.stack(masks).all(0)] * len(masks)
    snapshots = [
        snapshot if is_kept.all() else snapshot.select_samples(is_kept.nonzero()[:, 0])
        for snapshot, is_kept in zip(marginals.snapshots, masks, strict=True)
    ]
    return replace(marginals, snapshots=snapshots)
