"""The tuned values behind a fit's automatic choices. conf/heuristics/default.yaml explains each."""

from collections.abc import Mapping
from typing import Any

from bridgematch.conf_files import compose_option
from bridgematch.schema import Count, Positive, Settings


class Heuristics(Settings):
    """The keys of the `heuristics` config group."""

    eps_variance_fraction: Positive
    high_dim_eps_factor: Positive
    codec_eps_divisor: Positive
    quantile_eps: Positive
    min_cluster_separation: Positive
    max_low_dim: Count
    table_std_ratio: Positive
    max_column_weight: Positive
    max_cluster_count: Count
    high_dim_cluster_distance: Positive
    min_noise_sample_count: Count
    max_cpu_dim: Count
    max_cpu_width: Count
    max_cpu_batch_size: Count


def load_heuristics(overrides: Mapping[str, Any] | None = None) -> Heuristics:
    """Return the default heuristics, with the caller's `overrides` by key."""
    values = compose_option("heuristics", "default") | dict(overrides or {})
    return Heuristics.from_values(values, "heuristics.")
