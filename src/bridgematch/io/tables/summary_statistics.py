"""Find the rows whose values equal a statistic of a whole table, or of each of its groups.

A cell that equals a statistic of its column, to within its rounding, is evidence of a summary:

    log-odds = −log P(a sample's cell would match as closely).

These are summed over the columns, and a label unlike those of the other rows adds more. A match
alone drops no row; `summary_rows` decides that. Arrays named `columns` have shape (d, n).
"""

import math
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bridgematch.io.tables.summary_rows import MAX_SUMMARY_ROW_COUNT, RowMask, get_label_patterns

type FloatArray = NDArray[np.float64]

MIN_SAMPLE_COUNT = 3  # For a statistic to be computed
LOG_ODDS_THRESHOLD = 6.0
MISMATCH_LOG_ODDS = -3.0  # For a cell that differs from a statistic
UNLABELLED_LOG_ODDS = -2.3  # The prior for each row whose label is like those of the samples
MAX_GROUP_SIZE = 2**16  # Between two subtotals
MAX_COINCIDENCE_PROBABILITY = 0.1


def match_statistics(numbers: pd.DataFrame, labels: pd.Series, selection: RowMask) -> RowMask:
    """Find subtotals throughout a table, and statistics at its top and bottom.

    Args:
        numbers: The numeric columns of a table of n rows.
        labels: The label of each row, of shape (n,).
        selection: The mask of the m rows to consider, of shape (n,).

    Returns:
        The mask of the selected rows that match a statistic, of shape (m,).
    """
    row_count = int(selection.sum())
    # Between 3 and 16 columns are enough evidence, and keep a large table fast.
    stride = math.ceil(numbers.shape[1] / np.clip(200_000 // row_count, 3, 16))
    columns = numbers.iloc[:, ::stride].to_numpy(float, na_value=np.nan)[selection].T.copy()
    is_unique = ~get_label_patterns(labels[selection]).duplicated(keep=False).to_numpy()
    label_log_odds = math.log(min(row_count / max(is_unique.sum(), 1), 300))
    has_unusual_label = is_unique & (2 * is_unique.sum() <= row_count)

    matches = np.zeros(row_count, bool)
    for direction, is_mean in product((1, -1), (False, True)):
        if not matches.any():
            matches[::direction][find_subtotals(columns[:, ::direction], is_mean)] = True
    remaining = np.flatnonzero(~matches)
    for indices in (remaining, remaining[::-1]):
        count = _count_trailing_summaries(
            columns[:, indices], has_unusual_label[indices], label_log_odds
        )
        matches[indices[len(indices) - count :]] = True
    return matches


@np.errstate(all="ignore")
def find_subtotals(columns: FloatArray, is_mean: bool) -> list[int]:
    """Find rows that each summarise the rows since the previous one, down to the table's end.

    Args:
        columns: The table, of shape (d, n).
        is_mean: Whether to look for means instead of sums.

    Returns:
        The indices of those rows, or an empty list if the matches could be a coincidence.
    """
    row_count = columns.shape[1]
    resolution = _compute_resolution(np.nan_to_num(columns[:, :: row_count // 200 + 1]))
    resolution = resolution.min(1, keepdims=True)
    probability = _compute_match_probability(columns[:, :MAX_GROUP_SIZE], resolution)
    if 3 * probability > MAX_COINCIDENCE_PROBABILITY:
        return []
    subtotals, match_counts = _scan_subtotals(columns, resolution, is_mean)
    if len(subtotals) < 2:
        return []
    covered_count = subtotals[-1] + 1
    if row_count - covered_count > min(MAX_SUMMARY_ROW_COUNT, covered_count // len(subtotals)):
        return []
    distinct_count = np.unique(np.nan_to_num(columns[:, subtotals]), axis=1).shape[1]
    if 2 * distinct_count <= len(subtotals):  # These are the centre points of a factorial design.
        return []
    is_evidence = 2 * match_counts >= len(subtotals)  # The columns that usually match
    samples = np.delete(columns[is_evidence], subtotals, 1)
    group_size = covered_count / len(subtotals)
    probability = group_size * _compute_match_probability(samples, resolution[is_evidence])
    threshold = min(MAX_COINCIDENCE_PROBABILITY, math.exp(-2 * LOG_ODDS_THRESHOLD / len(subtotals)))
    return subtotals if probability < threshold else []


def _scan_subtotals(
    columns: FloatArray, resolution: FloatArray, is_mean: bool
) -> tuple[list[int], NDArray[np.int_]]:
    """Return the candidate subtotals in order, and how many of them each column matches."""
    row_count = columns.shape[1]
    cumulative_sums, cumulative_counts = (
        np.pad(values.cumsum(1), ((0, 0), (1, 0)))
        for values in (np.nan_to_num(columns), np.isfinite(columns))
    )
    subtotals: list[int] = []
    match_counts = np.zeros(len(columns), int)
    start, window_size = 0, 64
    while start + 2 < row_count and window_size <= MAX_GROUP_SIZE:
        indices = np.arange(start + 2, min(start + window_size, row_count))
        cells = columns[:, indices]
        counts = np.maximum(cumulative_counts[:, indices] - cumulative_counts[:, [start]], 1)
        sums = cumulative_sums[:, indices] - cumulative_sums[:, [start]]
        if is_mean:
            is_match = abs(cells - sums / counts) <= resolution
        else:  # The rounding errors of fractions accumulate in a sum.
            is_match = abs(cells - sums) <= resolution * (0.5 + (resolution < 1) * counts**0.5)
        is_match &= cells != columns[:, indices - 1]  # A constant equals its own mean.
        # Two thirds of the columns suffice, since one such as the group's number has no subtotal.
        is_subtotal = is_match.any(0) & (3 * is_match.sum(0) >= 2 * np.isfinite(cells).sum(0))
        if is_subtotal.any():
            offset = is_subtotal.argmax()
            subtotals.append(int(indices[offset]))
            match_counts += is_match[:, offset]
            start, window_size = subtotals[-1] + 1, 64
        elif start + window_size >= row_count:
            break
        else:
            window_size *= 4
    return subtotals, match_counts


def _compute_match_probability(columns: FloatArray, resolution: FloatArray) -> float:
    """Estimate the probability that a row equals a given one, to within `resolution` (d, 1)."""
    std = np.ma.masked_invalid(columns).std(1).filled(0)
    return float(np.fmin(resolution[:, 0] / std, 1).prod())


def _count_trailing_summaries(
    columns: FloatArray, has_unusual_label: RowMask, label_log_odds: float
) -> int:
    """Return the most probable number of summary rows at the end of the table."""
    log_odds_by_count = [LOG_ODDS_THRESHOLD]
    max_count = min(MAX_SUMMARY_ROW_COUNT, len(has_unusual_label) - MIN_SAMPLE_COUNT)
    for count in range(1, max_count + 1):
        is_labelled = has_unusual_label[-count:]
        log_odds = np.zeros((count, 1)) + sum(
            _compute_log_odds(column[:-count], column[-count:, None], is_labelled[:, None])
            for column in columns
        )
        # Each statistic supports only its best row, or a run of equal samples would add up.
        is_best_row = np.arange(count)[:, None] == log_odds.argmax(0)
        row_log_odds = np.where(is_best_row, log_odds, log_odds.clip(max=0)).max(1)
        # A labelled row that matches no known statistic, such as a range, joins its neighbours.
        if_labelled = np.where(row_log_odds > 0, row_log_odds + label_log_odds, 0.01)
        if_unlabelled = row_log_odds.clip(2 * MISMATCH_LOG_ODDS) + UNLABELLED_LOG_ODDS
        log_odds_by_count.append(np.where(is_labelled, if_labelled, if_unlabelled).sum())
    return int(np.argmax(log_odds_by_count))


@np.errstate(all="ignore")
def _compute_log_odds(
    samples: FloatArray, cells: FloatArray, is_labelled: RowMask
) -> FloatArray | float:
    """Return the log-odds (k, s) that each of `cells` (k, 1) is each statistic of `samples`."""
    values = np.sort(samples[np.isfinite(samples)])
    if (n := len(values)) < MIN_SAMPLE_COUNT:
        return 0.0
    mean, std = values.mean(), values.std(ddof=1)
    moments = [n * mean, mean, std, std * np.sqrt(1 - 1 / n), std**2, std / np.sqrt(n)]
    quartiles = np.interp(np.linspace(0, n - 1, 5), np.arange(n, dtype=float), values)
    statistics = np.array([*moments, *quartiles, n])

    # The samples may have been rounded too, after the statistics were computed.
    resolution = _compute_resolution(values[:: n // 200 + 1]).min()
    cell_resolution = _compute_resolution(cells)
    rounding_error = (resolution < 1) * resolution * np.r_[n, np.ones(len(statistics) - 1)] / n**0.5
    tolerance = cell_resolution / 2 + np.minimum(rounding_error, std) + 1e-5 * abs(cells)

    tie_counts = values.searchsorted(cells + tolerance, "right")
    tie_counts -= values.searchsorted(cells - tolerance)
    probability = np.fmax(tie_counts / n, 2 * tolerance / (2.5 * std + abs(cells - mean)))
    # A sample is unlikely to have more decimal places than the others, such as 3.07 among integers.
    probability /= np.where(cell_resolution < resolution, min(n, 100), 1)
    # Samples often equal a quartile or the count, and in a sorted table they equal the last row.
    is_attainable = np.arange(len(statistics)) >= len(moments)
    tie_counts = tie_counts + 2 * is_attainable * (abs(cells - samples[-1]) <= tolerance)
    is_common = ~is_labelled & (tie_counts > np.where(is_attainable, 2, max(2, n / 20)))
    probability = np.where(is_common, 1, probability.clip(np.where(is_attainable, 0.01, 1e-9), 1))
    is_match = abs(cells - statistics) <= tolerance
    log_odds = np.where(is_match, -np.log(probability), MISMATCH_LOG_ODDS)
    return np.where(np.isfinite(cells), log_odds, 0)


def _compute_resolution(values: FloatArray) -> FloatArray:
    """Return the unit of each value's last decimal place, such as 0.01 for 2.75."""
    units = 10.0 ** -np.arange(16)
    scaled = values[..., None] / units
    return units[(abs(scaled - scaled.round()) > 1e-9 * abs(scaled)).sum(-1).clip(max=15)]
