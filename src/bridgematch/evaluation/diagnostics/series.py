"""The check that follows a time-series fit, and the table of its statistics."""

import warnings
from collections.abc import Mapping

from pydantic import NonNegativeFloat

from bridgematch.conf_files import compose_option
from bridgematch.errors import FitWarning
from bridgematch.evaluation.metrics.series import RELATIVE_STATISTICS, Comparison
from bridgematch.schema import Settings


class SeriesThresholds(Settings):
    """The keys of conf/diagnostics/series.yaml."""

    max_correlation_error: NonNegativeFloat
    max_relative_error: NonNegativeFloat
    standard_errors: NonNegativeFloat


def find_misses(comparisons: Mapping[str, Comparison]) -> list[str]:
    """Return the names of the statistics whose error exceeds its tolerance and sampling noise."""
    thresholds = SeriesThresholds.from_values(compose_option("diagnostics", "series"))
    misses = []
    for name, comparison in comparisons.items():
        is_relative = name in RELATIVE_STATISTICS
        tolerance = (
            thresholds.max_relative_error if is_relative else thresholds.max_correlation_error
        )
        if comparison.error > tolerance + thresholds.standard_errors * comparison.standard_error:
            misses.append(name)
    return misses


def check_series_statistics(comparisons: Mapping[str, Comparison], data_name: str) -> None:
    """Issue a `FitWarning` if the generated paths miss a statistic of the paths `data_name`."""
    if misses := find_misses(comparisons):
        details = "; ".join(
            f"{name} is {comparisons[name].generated:.3g} instead of {comparisons[name].real:.3g}"
            for name in misses
        )
        warnings.warn(
            f"The generated paths differ from the {data_name} paths: {details}. Try more steps, "
            "components or lags, or a longer window.",
            FitWarning,
            stacklevel=2,
        )


def format_comparisons(comparisons: Mapping[str, Comparison], data_name: str) -> str:
    """Return a table of the statistics, whose column of real values is titled `data_name`."""
    misses = find_misses(comparisons)
    lines = [f"{'Statistic of the returns':<26}{data_name:>10}{'generated':>11}"]
    for name, (real, generated, *_) in comparisons.items():
        lines.append(f"{name:<26}{real:>10.3f}{generated:>11.3f}" + "  miss" * (name in misses))
    return "\n".join(lines)
