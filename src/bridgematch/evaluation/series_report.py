"""The metrics of a time-series model on observed series, for `train` and `evaluate`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from torch import Tensor

from bridgematch.bridges.series import SeriesModel
from bridgematch.errors import InputError
from bridgematch.evaluation.diagnostics.series import format_comparisons
from bridgematch.evaluation.metrics.series import (
    Comparison,
    SeriesSample,
    backtest_value_at_risk,
    compare_statistics,
    sample_comparable_paths,
)
from bridgematch.evaluation.plots.series import plot_series
from bridgematch.runtime.randomness import CPU

SERIES_OBJECTIVE = "statistic_error"
MIN_LENGTH = 2
VAR_TEMPLATE = (
    "\nThe one-step 1% value-at-risk was exceeded at a rate of {var_exceedance_rate:.2%} "
    "(median Kupiec p-value {var_p_value:.2g})."
)


class SeriesReport(NamedTuple):
    """The compared paths, the `Comparison` of each statistic, and the result of any backtest."""

    sample: SeriesSample
    comparisons: Mapping[str, Comparison]
    backtest: Mapping[str, float]

    def get_metrics(self) -> dict[str, Any]:
        """Return the entries of metrics.json. Each `NAME_real` is the observed series's `NAME`."""
        metrics: dict[str, Any] = {}
        for name, comparison in self.comparisons.items():
            metrics |= {name: comparison.generated, f"{name}_real": comparison.real}
        errors = [comparison.error for comparison in self.comparisons.values()]
        return metrics | {SERIES_OBJECTIVE: sum(errors) / max(len(errors), 1), **self.backtest}

    def format_text(self, data_name: str) -> str:
        """Return the table of statistics, in which the observed series are called `data_name`."""
        backtest = VAR_TEMPLATE.format(**self.backtest) if self.backtest else ""
        return format_comparisons(self.comparisons, data_name) + backtest

    def plot_paths(self, model: SeriesModel, show_real_paths: bool = True) -> Figure:
        """Return the figure of paths, autocorrelations and tails."""
        columns, transform = model.series_format.layout.columns, model.process.transform.to(CPU)
        name, sample = columns[0] if columns else "channel 1", self.sample
        if transform.persistence[0] == 1:  # Random walks are comparable only by their changes.
            real, generated = (
                (z := transform.compute_levels(paths)) - z[:, :1]
                for paths in (sample.real_paths, sample.generated_paths)
            )
            sample = sample._replace(real_paths=real, generated_paths=generated)
            name = f"change in {'log ' * bool(transform.is_logarithmic[0])}{name}"
        return plot_series(sample, name, show_real_paths)


def evaluate_series(model: SeriesModel, series: Tensor, first_step: int, seed: int) -> SeriesReport:
    """Compare a model with observed series.

    Args:
        model: The model.
        series: The observed series, (n, length, d).
        first_step: The index of the first value to evaluate on. Earlier ones are only history.
        seed: The seed of the generated paths and of the forecasts.

    Returns:
        The report.
    """
    if series.shape[1] - first_step < MIN_LENGTH:
        raise InputError(
            f"The series have {series.shape[1] - first_step} values, but an evaluation needs at "
            f"least {MIN_LENGTH}."
        )
    sample = sample_comparable_paths(model, series[:, first_step:], seed)
    backtest = backtest_value_at_risk(model, series, max(first_step, 1), seed)
    return SeriesReport(sample, compare_statistics(sample), backtest)
