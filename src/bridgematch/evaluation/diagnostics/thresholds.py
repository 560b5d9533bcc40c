"""The thresholds of the post-fit checks. conf/diagnostics/default.yaml defines each of them."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from bridgematch.conf_files import compose_option
from bridgematch.schema import Settings


class CheckThresholds(Settings):
    """The sample sizes of the checks, and the values beyond which they warn."""

    convergence_sample_count: PositiveInt
    max_energy_distance: NonNegativeFloat
    max_distance_in_ranges: PositiveFloat
    max_paired_error: NonNegativeFloat
    quality_sample_count: PositiveInt
    resolution: PositiveFloat
    tree_count: PositiveInt
    max_auc: NonNegativeFloat
    max_ks_distance: NonNegativeFloat
    max_out_of_range_fraction: NonNegativeFloat
    max_negative_fraction: NonNegativeFloat
    max_noise_ratio: NonNegativeFloat
    min_rank_correlation: float


def load_check_thresholds(overrides: Mapping[str, Any] | None = None) -> CheckThresholds:
    """Read the default thresholds.

    Args:
        overrides: values that replace some of the defaults.

    Returns:
        The validated thresholds.
    """
    values = compose_option("diagnostics", "default") | dict(overrides or {})
    return CheckThresholds.from_values(values, "check_thresholds.")
