"""Warn when a mass-conserving bridge must transport mass between well-separated clusters.

With the lineages' fractions p at the start of an interval and q at its end, that mass is at least
the total variation ½ Σ |q_k − p_k|.
"""

import warnings
from collections.abc import Sequence
from itertools import cycle, pairwise

import torch
from torch import Tensor

from bridgematch.data.snapshots import Marginals
from bridgematch.errors import FitWarning
from bridgematch.maths.common_scale import compute_common_scale
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import create_generator, subsample
from bridgematch.singlecell.lineages import find_lineages

SUBSAMPLE_SIZE = 4000
MAX_SEGMENT_COUNT = 12  # Only the last segments are checked, to bound the time.
MIN_TOTAL_VARIATION = 0.03
MIN_Z_SCORE = 3.0


def check_cross_cluster_transport(
    marginals: Marginals,
    segment_pairs: Sequence[Pairs],
    is_standardised: bool,
    categorical_indices: Sequence[int] | Tensor,
) -> None:
    """Issue a `FitWarning` if the clusters' fractions change significantly in some segment.

    Args:
        marginals: The data of a fit that learned no growth.
        segment_pairs: The training samples of each segment, by condition group and then interval.
        is_standardised: Whether to compare the features at unit variance.
        categorical_indices: The one-hot features. They are ignored, since a category may change.
    """
    if marginals.paired or marginals.noise_source or len(marginals.layout.shape) != 1:
        return
    is_numeric = torch.ones(segment_pairs[0].x_0.shape[1:], dtype=torch.bool)
    is_numeric[torch.as_tensor(categorical_indices, dtype=torch.long)] = False
    intervals = cycle([*pairwise(marginals.times)][::-1])
    for pairs, (start, end) in zip(
        segment_pairs[-MAX_SEGMENT_COUNT:][::-1], intervals, strict=False
    ):
        x_0, x_1 = (
            subsample(x, SUBSAMPLE_SIZE, create_generator(0, "jumps")) * is_numeric
            for x in (pairs.x_0, pairs.x_1)
        )
        if mass := _estimate_cross_cluster_mass(x_0, x_1, is_standardised):
            warnings.warn(
                f"From time {start:g} to {end:g}, the bridge transports {mass:.0%} of the mass "
                "between well-separated clusters, whose fractions differ. If samples divide or die "
                "instead, set unbalanced=True.",
                FitWarning,
                stacklevel=2,
            )
            return


def _estimate_cross_cluster_mass(x_0: Tensor, x_1: Tensor, is_standardised: bool) -> float:
    """Return the total variation between the lineages' fractions, or 0 if it is insignificant."""
    scale = compute_common_scale(x_0, x_1, is_standardised)
    if (lineages := find_lineages(x_0 / scale, x_1 / scale)) is None:
        return 0.0
    source_fractions, target_fractions = lineages.compute_fractions()
    changes = (target_fractions - source_fractions).abs()
    if (total_variation := float(changes.sum()) / 2) <= MIN_TOTAL_VARIATION:
        return 0.0
    # Weighting repeats samples, so only the distinct ones are independent.
    inverse_count = sum(1 / len(x.unique(dim=0)) for x in (x_0, x_1))
    fractions = (source_fractions + target_fractions) / 2
    standard_errors = (fractions * (1 - fractions) * inverse_count).sqrt()
    return total_variation if (changes > MIN_Z_SCORE * standard_errors).any() else 0.0
