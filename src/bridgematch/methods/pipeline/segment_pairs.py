"""The third stage of a fit: the samples of each segment, with their weights and growth applied."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.training_pairs import build_pairs
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.weights import apply_growth
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.pipeline.conditions import split_into_groups
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.methods.populations import apply_log_growth
from bridgematch.runtime.randomness import create_generator
from bridgematch.singlecell.growth import GrowthModel


class SegmentEndpoints(NamedTuple):
    """The two snapshots of one segment, as latents without the effects of their conditions.

    Attributes:
        source: The snapshot at the start of the interval.
        target: The snapshot at its end.
        interval: The index of the interval.
        duration: The length of the interval, in the caller's time.
        source_weight: The weights (n,) of `source` times its known growth, or None.
    """

    source: Snapshot
    target: Snapshot
    interval: int
    duration: float
    source_weight: Tensor | None


def split_into_segments(
    marginals: Marginals, latents: Sequence[Tensor], conditions: Conditions | None, split_name: str
) -> list[SegmentEndpoints]:
    """Split the snapshots by condition group and by interval.

    Args:
        marginals: The snapshots.
        latents: The latents (n, ...) of each snapshot.
        conditions: The fitted conditions.
        split_name: How error messages refer to these snapshots.

    Returns:
        The endpoints of each segment, by group and then by interval.
    """
    segments = []
    for snapshots in split_into_groups(conditions, marginals, latents, split_name):
        for interval, (source, target) in enumerate(pairwise(snapshots)):
            duration = marginals.times[interval + 1] - marginals.times[interval]
            weight = apply_growth(source.weight, source.growth, duration)
            segments.append(SegmentEndpoints(source, target, interval, duration, weight))
    return segments


def fit_growth_models(
    segments: Sequence[SegmentEndpoints],
    times: Sequence[float],
    fit_config: FitConfig,
    uses_quantiles: bool,
) -> list[GrowthModel]:
    """Learn the growth of each segment, if the fit is unbalanced.

    Args:
        segments: The training endpoints of each segment.
        times: The observed times.
        fit_config: The configuration of the fit.
        uses_quantiles: Whether the columns have separate units.

    Returns:
        One model for each segment, or none for a balanced fit.
    """
    population, eps = fit_config.population, fit_config.method.eps
    if not population.unbalanced:
        return []
    growth_models = []
    for index, (source, target, interval, duration, weight) in enumerate(segments):
        generator = create_generator(fit_config.seed, "weights", index)
        pairs = build_pairs(None, source, target, False, (weight, target.weight), generator)
        growth_model = population.fit_growth(pairs, uses_quantiles, eps and eps * duration)
        size_ratio = population.compute_size_ratio(times, interval, source, target)
        growth_models.append(growth_model.scale_population(size_ratio))
    return growth_models


def build_segment_pairs(
    segments: Sequence[SegmentEndpoints],
    growth_models: Sequence[GrowthModel],
    conditions: Conditions | None,
    paired: bool,
    seed: int,
    keep_weights: bool = False,
) -> list[Pairs]:
    """Turn each segment's endpoints into the samples that a balanced bridge is fitted to.

    Args:
        segments: The endpoints of each segment.
        growth_models: The learned growth of each segment, or none.
        conditions: The fitted conditions.
        paired: Whether sample i of the source corresponds to sample i of the target.
        seed: The seed of the resampling.
        keep_weights: Whether to attach the weights. By default, samples are repeated by weight.

    Returns:
        The samples of each segment, with the network's condition if it takes one.
    """
    segment_pairs = []
    for index, (source, target, _, _, weight) in enumerate(segments):
        if growth_models:
            weight = apply_log_growth(weight, growth_models[index].compute_log_growth(source.x))
        generator = create_generator(seed, "weights", index)
        weights = weight, target.weight
        pairs = build_pairs(conditions, source, target, paired, weights, generator, keep_weights)
        segment_pairs.append(pairs)
    return segment_pairs
