"""The stylised facts of time series: volatility clustering, leverage, tails and dependence.

Each statistic is computed for each channel on its returns r, pooled over paths. Returns are scaled
by the mean and the standard deviation of the real ones, so tails are in real standard deviations.
"""

import math
from typing import NamedTuple

import torch
from scipy.special import xlogy
from scipy.stats import chi2
from torch import Tensor

from bridgematch.bridges.series import SeriesModel
from bridgematch.data.series import cut_windows
from bridgematch.runtime.randomness import create_generator, subsample

AUTOCORRELATION_LAGS = (1, 10, 40)
SHORTFALL_LEVEL, QUANTILE_LEVEL, DEPENDENCE_LEVEL = 0.01, 0.001, 0.05
RELATIVE_STATISTICS = ("std", "expected_shortfall", "tail_quantile")
GROUP_COUNT = 10  # of paths, whose scatter gives the standard errors
MAX_VALUE_COUNT, MIN_GENERATED_VALUE_COUNT = 2**20, 2**18
VAR_LEVEL, FORECAST_DRAW_COUNT = 0.01, 99
MAX_BACKTEST_STEP_COUNT, MAX_SOLVER_BACKTEST_STEP_COUNT = 2**13, 2**10


class Comparison(NamedTuple):
    """One statistic of real and generated returns, averaged over the channels.

    Attributes:
        real: Its value on the real returns.
        generated: Its value on the generated returns.
        error: The mean absolute difference, which is relative for `RELATIVE_STATISTICS`.
        standard_error: The standard error of that difference, from sampling noise alone.
    """

    real: float
    generated: float
    error: float
    standard_error: float


class SeriesSample(NamedTuple):
    """Real and generated paths of one length, (n, length, d) and (m, length, d), and their returns.

    The returns are standardised, and omit any channel whose real returns are constant.
    """

    real_paths: Tensor
    generated_paths: Tensor
    real_returns: Tensor
    generated_returns: Tensor


def sample_comparable_paths(model: SeriesModel, series: Tensor, seed: int) -> SeriesSample:
    """Cut real `series` (n, length, d) into windows, and generate paths of the same length."""
    length, channel_count = min(model.window, series.shape[1]), series.shape[2]
    real = cut_windows(series, length, length)
    max_count = max(MAX_VALUE_COUNT // (length * channel_count), GROUP_COUNT)
    if len(real) > max_count:
        real = subsample(real, max_count, create_generator(seed, "real paths"))
    count = min(
        max(2 * len(real), MIN_GENERATED_VALUE_COUNT // (length * channel_count)), max_count
    )
    process, no_history = model.process, real.new_empty(1, 0, channel_count)
    levels = process.sample_paths(no_history.to(process.device), count, range(1, length + 1), seed)
    transform = process.transform.to(real.device)
    generated = transform.restore_values(levels.cpu())
    real_returns, generated_returns = map(transform.compute_returns, (real, generated))
    std, mean = torch.std_mean(real_returns, (0, 1))
    is_random = transform.step_moments[1] > 0
    returns = (
        ((r - mean) / std)[..., is_random & (std > 0)] for r in (real_returns, generated_returns)
    )
    return SeriesSample(real, generated, *returns)


def compute_autocorrelation(x: Tensor, lag: int, later: Tensor | None = None) -> Tensor:
    """Return the correlation (d,) of `x` (n, length, d) with itself, or `later`, `lag` steps on."""
    first, second = (
        (y - y.mean((0, 1))) / y.std((0, 1), correction=0)
        for y in (x[:, :-lag], (x if later is None else later)[:, lag:])
    )
    return (first * second).mean((0, 1))


def compute_statistics(returns: Tensor) -> dict[str, Tensor]:
    """Compute the statistics of each channel.

    Args:
        returns: The returns, (n, length, d).

    Returns:
        A tensor (d,) for each name. A lag or a tail for which there are too few returns is
        omitted, and so are `correlation` and `tail_dependence` if there is one channel.
    """
    magnitudes, pooled = returns.abs(), returns.flatten(0, 1)
    (_, length, channel_count), count = returns.shape, len(pooled)
    lowest = pooled.topk(math.ceil(DEPENDENCE_LEVEL * count), 0, largest=False).values
    statistics = {"std": pooled.std(0, correction=0)}
    if length > 1:
        statistics["autocorrelation_1"] = compute_autocorrelation(returns, 1)
        for lag in (lag for lag in AUTOCORRELATION_LAGS if lag < length):
            statistics[f"abs_autocorrelation_{lag}"] = compute_autocorrelation(magnitudes, lag)
        statistics["leverage"] = compute_autocorrelation(returns, 1, magnitudes)
    if SHORTFALL_LEVEL * count >= 1:
        statistics["expected_shortfall"] = lowest[: math.ceil(SHORTFALL_LEVEL * count)].mean(0)
    if QUANTILE_LEVEL * count >= 1:
        statistics["tail_quantile"] = lowest[int(QUANTILE_LEVEL * count)]
    if channel_count > 1:
        is_low = (pooled <= lowest[-1]).double()
        joint = is_low.T @ is_low
        matrices = {"correlation": pooled.T.corrcoef(), "tail_dependence": joint / joint.diag()}
        for name, matrix in matrices.items():
            statistics[name] = (matrix.sum(0) - 1) / (channel_count - 1)
    return statistics


def compare_statistics(sample: SeriesSample) -> dict[str, Comparison]:
    """Return the `Comparison` of each statistic of `compute_statistics`."""
    if not sample.real_returns.numel():
        return {}
    real, real_variances = _estimate_statistics(sample.real_returns)
    generated, generated_variances = _estimate_statistics(sample.generated_returns)
    comparisons = {}
    for name, value in ((k, v) for k, v in real.items() if k in generated):
        unit = value.abs() if name in RELATIVE_STATISTICS else 1
        variance = real_variances.get(name, math.inf) + generated_variances.get(name, math.inf)
        errors = (generated[name] - value).abs() / unit, (0 * value + variance).sqrt() / unit
        comparisons[name] = Comparison(
            *(float(x.nanmean()) for x in (value, generated[name], *errors))
        )
    return comparisons


def backtest_value_at_risk(
    model: SeriesModel, series: Tensor, first_step: int, seed: int
) -> dict[str, float]:
    """Count the values that fall below their 1% quantile, as forecast one step earlier.

    Args:
        model: The model.
        series: Observed series, (n, length, d).
        first_step: The index of the first value to test, at least 1. Earlier ones are history.
        seed: The seed of the forecasts.

    Returns:
        `var_exceedance_rate` over all channels, which should be 0.01; and `var_p_value`, the median
        over the channels of the p-value of Kupiec's coverage test.
    """
    process, history_length = model.process, min(first_step, 4 * model.window)
    has_solver = process.innovation_bridge is not None
    max_count = MAX_SOLVER_BACKTEST_STEP_COUNT if has_solver else MAX_BACKTEST_STEP_COUNT
    series = series[:, first_step - history_length : first_step + max_count]
    series = series[: max_count // (series.shape[1] - history_length)]
    levels = process.transform.compute_levels(series.to(process.device))
    draws = process.sample_next(levels[:, :-1], FORECAST_DRAW_COUNT, seed, history_length - 1)
    # A further draw falls below the smallest of m draws with probability 1 / (m + 1).
    is_exceeded = (levels[:, history_length:] < draws.amin(0)).flatten(0, 1)
    is_exceeded = is_exceeded[:, process.transform.step_moments[1] > 0].cpu()
    p_values = compute_kupiec_p_values(is_exceeded, VAR_LEVEL)
    return {
        "var_exceedance_rate": float(is_exceeded.double().mean()),
        "var_p_value": float(p_values.median()),
    }


def compute_kupiec_p_values(is_exceeded: Tensor, level: float) -> Tensor:
    """Return the p-value (d,) of the hypothesis that `is_exceeded` (n, d) has the rate `level`."""
    rate = is_exceeded.double().mean(0).numpy()
    divergence = xlogy(rate, rate / level) + xlogy(1 - rate, (1 - rate) / (1 - level))
    return torch.from_numpy(chi2.sf(2 * len(is_exceeded) * divergence, 1))


def _estimate_statistics(returns: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the statistics, and their sampling variances if there are several paths."""
    groups = list(map(compute_statistics, returns.tensor_split(min(GROUP_COUNT, len(returns)))))
    names = groups[-1] if len(groups) > 1 else ()
    variances = {
        name: torch.stack([g[name] for g in groups]).var(0) / len(groups) for name in names
    }
    return compute_statistics(returns), variances
