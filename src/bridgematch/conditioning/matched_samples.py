"""Draw source samples whose conditions match those of target samples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.effects.kernel import find_unique_rows
from bridgematch.data.condition_values import (
    ConditionValues,
    assign_strata,
    build_condition_records,
    parse_numbers,
    split_condition_values,
)
from bridgematch.data.snapshots import Snapshot
from bridgematch.errors import InputError
from bridgematch.maths.clustering import find_nearest_centres, fit_k_means
from bridgematch.runtime.randomness import sample_balanced_indices

type Indices = NDArray[np.intp]

EVALUATION_BIN_COUNT = 8  # quantile bins of a covariate that both snapshots have
MIN_COVERED_FRACTION = 0.9  # of the reference samples, for those bins to be used
MAX_COMPARED_COLUMNS = 20
CANDIDATES_PER_SAMPLE, MAX_CANDIDATE_COUNT = 4, 20_000  # among which weights choose
TRAINING_BIN_SIZE, MAX_TRAINING_BIN_COUNT = 32, 256


def match_training_samples(
    source: ConditionValues, target: ConditionValues, class_column_count: int, generator: Generator
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give each target sample a source sample with the same condition, or from the control.

    Covariates that vary in the source are matched exactly if their values repeat, and otherwise
    within k-means bins of about 32 source samples. Samples without any match are left out.

    Args:
        source: the source's condition records, (n,).
        target: the target's condition records, (m,).
        class_column_count: the number of class columns.
        generator: the source of randomness.

    Returns:
        Source indices, target indices and the stratum of each pair, all of one length. The strata
        are None if there is only one. Targets are repeated if the source has more samples.
    """
    source_strata, target_strata, _ = assign_strata(source, target, class_column_count)
    source_covariates, target_covariates = (split_condition_values(v)[1] for v in (source, target))
    if (is_varying := _find_varying_columns(source_covariates)).any():
        source_points, target_points = (
            torch.from_numpy(c[:, is_varying]) for c in (source_covariates, target_covariates)
        )
        source_strata, target_strata = _refine_strata(
            source_strata, target_strata, source_points, target_points, generator
        )
    j = np.flatnonzero(np.isin(target_strata, source_strata))
    j = np.tile(j, -(-len(source) // len(target)))
    i = _draw_from_strata(source_strata, target_strata[j], generator)
    strata = torch.from_numpy(target_strata[j])
    return torch.from_numpy(i), torch.from_numpy(j), strata if len(strata.unique()) > 1 else None


def sample_with_matching_conditions(
    conditions: Conditions,
    origin: Snapshot,
    reference: Snapshot,
    weights: Callable[[Snapshot], Tensor | None],
    generator: Generator,
) -> Snapshot:
    """Draw samples of `origin` with the conditions of `reference`, so that the two are comparable.

    Args:
        conditions: the bridge's conditions.
        origin: the samples to draw from. A control takes the reference's conditions.
        reference: the samples whose distribution of conditions is matched.
        weights: returns the weights of drawn samples, or None.
        generator: the source of randomness.

    Returns:
        `len(reference)` unweighted samples.
    """
    assert origin.condition is not None and reference.condition is not None
    source, target = (
        conditions.canonicalise(values, warn=False)
        for values in (origin.condition, reference.condition)
    )
    source_strata, target_strata, _ = assign_strata(source, target, conditions.class_column_count)
    source_covariates, target_covariates = (
        _get_covariates(conditions, v) for v in (source, target)
    )
    if (is_varying := _find_varying_columns(source_covariates)).any():
        columns = np.flatnonzero(is_varying)[:MAX_COMPARED_COLUMNS]
        column = max(columns, key=lambda c: len(np.unique(source_covariates[:, c])))
        quantiles = np.arange(1, EVALUATION_BIN_COUNT) / EVALUATION_BIN_COUNT
        edges = np.quantile(source_covariates[:, column], quantiles)
        source_bins, target_bins = (
            strata * EVALUATION_BIN_COUNT + edges.searchsorted(covariates[:, column])
            for strata, covariates in (
                (source_strata, source_covariates),
                (target_strata, target_covariates),
            )
        )
        if np.isin(target_bins, source_bins).mean() > MIN_COVERED_FRACTION:
            source_strata, target_strata = source_bins, target_bins
    is_known = (conditions.assign_groups(target, strict=False) >= 0).numpy()
    matched = torch.from_numpy(np.flatnonzero(np.isin(target_strata, source_strata) & is_known))
    if not len(matched):
        raise InputError("The two samples have no condition in common that the bridge knows.")
    target_labels = split_condition_values(target)[0]

    def draw_samples(count: int) -> tuple[Snapshot, Indices]:
        j = matched[sample_balanced_indices(matched, count, generator)].numpy()
        i = _draw_from_strata(source_strata, target_strata[j], generator)
        values = target[j] if conditions.class_column_count else source[i]
        if source.dtype.names:
            covariates = np.where(is_varying, source_covariates[i], target_covariates[j])
            covariates = covariates.reshape(count, *target["covariates"].shape[1:])
            values = build_condition_records(target_labels[j], covariates)
        return replace(origin.select_samples(torch.from_numpy(i)), condition=values), j

    unweighted, _ = draw_samples(len(reference))
    if weights(unweighted.select_samples(torch.arange(1))) is None:
        return unweighted
    min_count = min(CANDIDATES_PER_SAMPLE * len(origin), MAX_CANDIDATE_COUNT)
    candidates, j = draw_samples(max(CANDIDATES_PER_SAMPLE * len(reference), min_count))
    weight = weights(candidates)
    assert weight is not None
    # Weights are normalised within each class, which keeps the reference's class frequencies.
    classes = torch.from_numpy(np.unique(target_labels[j], return_inverse=True)[1])
    classes = classes * bool(conditions.class_column_count)
    mean_weight = (classes.bincount(weight) / classes.bincount()).clamp_min(1e-300)
    return candidates.draw_samples(len(reference), generator, weight / mean_weight[classes])


def _get_covariates(conditions: Conditions, values: ConditionValues) -> NDArray[np.floating]:
    if conditions.class_column_count or values.dtype.names:
        return split_condition_values(values)[1]
    return parse_numbers(values, "The covariate").numpy()[:, None]


def _find_varying_columns(covariates: NDArray[np.floating]) -> NDArray[np.bool_]:
    """A source is the control for the other columns, which are constant or missing."""
    return np.logical_and((covariates != covariates[:1]).any(0), ~np.isnan(covariates[0]))


def _refine_strata(
    source_strata: Indices,
    target_strata: Indices,
    source_covariates: Tensor,
    target_covariates: Tensor,
    generator: Generator,
) -> tuple[Indices, Indices]:
    """Split each stratum by its source samples' covariates. A target takes the nearest part."""
    std, mean = torch.std_mean(source_covariates.double(), 0)
    source, target = (source_covariates - mean) / std, (target_covariates - mean) / std
    source_bins, target_bins = np.full_like(source_strata, -1), np.full_like(target_strata, -2)
    bin_count = 0
    for stratum in np.intersect1d(source_strata, target_strata):
        i, j = np.flatnonzero(source_strata == stratum), np.flatnonzero(target_strata == stratum)
        source_points, target_points = source[torch.from_numpy(i)], target[torch.from_numpy(j)]
        centres = find_unique_rows(source_points)[0]
        if 2 * len(centres) > len(i):
            count = min(-(-len(i) // TRAINING_BIN_SIZE), MAX_TRAINING_BIN_COUNT)
            centres = fit_k_means(source_points, count, generator)
        occupied, bins = find_nearest_centres(source_points, centres).unique(return_inverse=True)
        source_bins[i] = bin_count + bins.numpy()
        target_bins[j] = bin_count + find_nearest_centres(target_points, centres[occupied]).numpy()
        bin_count += len(occupied)
    return source_bins, target_bins


def _draw_from_strata(strata: Indices, requested: Indices, generator: Generator) -> Indices:
    """Return an index into `strata` for each requested stratum, with as few repeats as possible."""
    shuffled = sample_balanced_indices(strata, len(strata), generator).numpy()
    members = shuffled[strata[shuffled].argsort(kind="stable")]
    start, end = (strata[members].searchsorted(requested, side) for side in ("left", "right"))
    order = requested.argsort(kind="stable")
    rank_in_stratum = order.argsort() - requested[order].searchsorted(requested)
    return members[start + rank_in_stratum % (end - start)]
