"""Rows that hold statistics of the other rows are found, and ordinary rows are not."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from table_files import (
    HEADER_LINE,
    SAMPLE_LINES,
    SAMPLE_VALUES,
    STATISTICS,
    UNROUNDED_VALUES,
    format_statistic,
    read_lines,
    read_text,
)

import bridgematch as bm
from bridgematch.io.tables.summary_statistics import find_subtotals

SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape).round(2),
    "sorted": lambda rng, shape: np.sort(rng.normal(50, 9, shape).round(1), axis=0),
    "likert": lambda rng, shape: np.r_[rng.integers(1, 6, shape), np.full((1, shape[1]), 3)],
    "binary": lambda rng, shape: rng.integers(0, 2, shape),
    "counts": lambda rng, shape: np.r_[rng.poisson(2, shape), np.zeros((1, shape[1]))],
}


def insert_summaries(summary_lines, is_on_top):
    body = summary_lines + SAMPLE_LINES if is_on_top else SAMPLE_LINES + summary_lines
    return [HEADER_LINE, *body]


def assert_no_row_is_dropped(directory, values):
    result = read_text(directory, pd.DataFrame(values).add_prefix("c").to_csv(index=False))
    np.testing.assert_array_equal(result.frame, values)
    assert not result.warning_text


@pytest.mark.parametrize("is_on_top", [False, True])
@pytest.mark.parametrize(
    "summary_lines",
    [
        *([format_statistic(name)] for name in STATISTICS),
        [format_statistic(name, 2) for name in STATISTICS],
        [format_statistic("平均", 1), format_statistic("écart type", 1), "CV %,19.3,12.9"],
        ["", format_statistic("平均"), ""],
        [f"Total,{SAMPLE_VALUES[:, 0].sum():.3f},"],
        [f"Total,{SAMPLE_VALUES[:, 0].sum():.3f},{SAMPLE_VALUES[:, 1].mean():.3f}"],
    ],
)
def test_labelled_summaries_are_dropped_with_a_warning(tmp_path, summary_lines, is_on_top):
    result = read_lines(tmp_path, insert_summaries(summary_lines, is_on_top))
    np.testing.assert_array_equal(result.features, SAMPLE_VALUES)
    assert result.warning_text.count("line ") == sum(map(bool, summary_lines))
    assert "keep_summaries=true" in result.warning_text


@pytest.mark.parametrize(
    ("summary_line", "keep_summaries"),
    [
        (f"Total,{SAMPLE_VALUES[:, 1].sum():.2f}", None),
        (format_statistic("平均").partition(",")[2], False),
    ],
)
def test_summary_is_found_without_a_label_column(tmp_path, summary_line, keep_summaries):
    lines = ["x,y", *(f"{x},{y}" for x, y in SAMPLE_VALUES), summary_line]
    result = read_lines(tmp_path, lines, keep_summaries=keep_summaries)
    np.testing.assert_array_equal(result.features, SAMPLE_VALUES)


@pytest.mark.parametrize("names", [["平均"], list(STATISTICS)])
@pytest.mark.parametrize("is_on_top", [False, True])
def test_unlabelled_summaries_are_dropped_only_on_request(tmp_path, names, is_on_top):
    lines = insert_summaries([format_statistic(name, label="") for name in names], is_on_top)
    with pytest.raises(bm.InputError, match=f"line {2 if is_on_top else 62} .*summaries=false"):
        read_lines(tmp_path, lines)
    result = read_lines(tmp_path, lines, keep_summaries=False)
    np.testing.assert_array_equal(result.features, SAMPLE_VALUES)
    assert result.warning_text.count("line ") == len(names)


def test_summaries_of_integer_ratings_are_found_by_their_labels(tmp_path):
    ratings = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (40, 3)), columns=list("abc"))
    table = pd.concat([ratings.rename(index="r{}".format), ratings.agg(["median", "min", "max"])])
    np.testing.assert_array_equal(read_text(tmp_path, table.to_csv()).features, ratings)


@pytest.mark.parametrize("distribution", SAMPLERS)
@pytest.mark.parametrize("shape", [(12, 2), (60, 1), (60, 4), (500, 20)])
def test_random_samples_are_all_kept(tmp_path, distribution, shape):
    assert_no_row_is_dropped(tmp_path, SAMPLERS[distribution](np.random.default_rng(1), shape))


def test_regular_grid_is_all_kept(tmp_path):
    assert_no_row_is_dropped(tmp_path, np.mgrid[:9, :9, :9].reshape(3, -1).T + 0.125)


@pytest.mark.parametrize("statistic", [np.sum, np.mean])
@pytest.mark.parametrize("is_on_top", [False, True])
def test_subtotals_are_dropped(tmp_path, statistic, is_on_top):
    lines = [HEADER_LINE]
    for group in np.split(np.arange(60), [7, 30, 41]):
        cells = (f"{value:.3f}" for value in statistic(UNROUNDED_VALUES[group], 0))
        subtotal, samples = [",".join(["Zwischensumme", *cells])], [SAMPLE_LINES[i] for i in group]
        lines += subtotal + samples if is_on_top else samples + subtotal
    result = read_lines(tmp_path, lines if is_on_top else [*lines, format_statistic("Summe")])
    np.testing.assert_array_equal(result.features, SAMPLE_VALUES)
    assert "keep_summaries" in result.warning_text


@pytest.mark.parametrize("is_mean", [False, True])
def test_poisson_counts_have_no_subtotals(is_mean):
    rng = np.random.default_rng(0)
    cases = product((8, 20, 200), (1, 2, 5), (0.1, 1, 20, 1000), range(10))
    for row_count, column_count, rate, _ in cases:
        columns = rng.poisson(rate, (column_count, row_count)).astype(float)
        assert not find_subtotals(columns, is_mean)
