"""The default reference variance ε: a fixed fraction of the data's variance, per unit of time."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from bridgematch.data.snapshots import Marginals
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.pipeline.preprocessing import Preprocessor, has_nonlinear_codec
from bridgematch.singlecell.lineages import compute_lineage_distance
from bridgematch.transforms.scaling import Scaling


def compute_default_eps(
    marginals: Marginals,
    segment_pairs: Sequence[Pairs],
    preprocessor: Preprocessor,
    keeps_clusters: bool,
) -> float | None:
    """Choose one ε for all segments.

    Args:
        marginals: The training snapshots.
        segment_pairs: The latents of each segment, by group and then by interval.
        preprocessor: The fitted preprocessing, with the configuration of the fit.
        keeps_clusters: Whether ε must be small enough for samples to stay in their clusters.

    Returns:
        The variance per unit of the caller's time. It is None if the method has no ε, or if the
        data's variance is not finite, which the method then reports.
    """
    method, heuristics = preprocessor.fit_config.method, preprocessor.fit_config.heuristics
    if not method.needs_eps:
        return None
    durations = np.diff(marginals.times).tolist()
    total_duration = marginals.times[-1] - marginals.times[0]
    if preprocessor.uses_quantiles:
        return heuristics.quantile_eps / total_duration
    variance = math.fsum(Scaling.fit(pairs.x_0, pairs.x_1).scale ** 2 for pairs in segment_pairs)
    group_count = len(segment_pairs) / len(durations)
    eps = heuristics.eps_variance_fraction * variance / group_count / total_duration
    if not 0 < eps < math.inf:
        return None
    if has_nonlinear_codec(preprocessor.codecs):
        return eps / heuristics.codec_eps_divisor
    if len(shape := segment_pairs[0].x_0.shape[1:]) != 1:
        return eps
    if method.family == "mixture" and shape[0] > heuristics.max_low_dim and len(durations) == 1:
        eps *= heuristics.high_dim_eps_factor
    if method.is_martingale and shape == (1,):  # Its solution does not depend on ε.
        return eps
    if keeps_clusters and not marginals.noise_source:
        for pairs, duration in zip(segment_pairs, cycle(durations)):
            distance = compute_lineage_distance(pairs.x_0, pairs.x_1)
            eps = min(eps, distance**2 / heuristics.min_cluster_separation / duration)
    return eps
