"""A row that could be a summary or a sample is never dropped by default."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import yaml

import bridgematch as bm
from bridgematch.conf_files import CONF
from bridgematch.io.tables.files import read_samples
from bridgematch.io.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::bridgematch.RowWarning")
DESIGN = pd.DataFrame(
    [*product([15.25, 17.75], [1.5, 2.75], [0.25, 4.5]), (16.5, 2.125, 2.375)], columns=list("abc")
)
MEASUREMENTS = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=list("abc"))


def write_frame(path, frame):
    (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return path


@pytest.mark.parametrize("name, row", [("t.csv", "line 10"), ("t.parquet", "row 9")])
@pytest.mark.parametrize("labels", [{}, {"run": [*(f"run {i}" for i in range(8)), "centre"]}])
def test_centre_point_is_ambiguous_until_keep_summaries_is_set(tmp_path, name, row, labels):
    path = write_frame(tmp_path / name, DESIGN.assign(**labels))
    with pytest.raises(bm.InputError, match=f"{row} .*keep_summaries=true"):
        read_samples(path)
    np.testing.assert_array_equal(
        read_samples(path, ReadOptions(keep_summaries=True))[[*"abc"]], DESIGN
    )
    with pytest.warns(bm.RowWarning, match=row):
        assert len(read_samples(path, ReadOptions(keep_summaries=False))) == 8


@pytest.mark.parametrize("rate", [3, 20, 500])
def test_sorted_count_tables_lose_no_row(tmp_path, rate):
    for seed in range(10):
        counts = np.sort(np.random.default_rng(seed).poisson(rate, (50, 5)), axis=0)
        path = write_frame(tmp_path / "t.csv", pd.DataFrame(counts).add_prefix("c"))
        try:
            np.testing.assert_array_equal(read_samples(path), counts)
        except bm.InputError as error:
            assert "keep_summaries=true" in str(error)


def test_total_that_matches_no_statistic_is_ambiguous(tmp_path):
    frame = MEASUREMENTS.assign(label=[*(f"s{i}" for i in range(29)), "Total"])
    with pytest.raises(bm.InputError, match=r"line 31 .*keep_summaries"):
        read_samples(write_frame(tmp_path / "t.csv", frame))


def test_class_named_like_a_statistic_is_used(tmp_path):
    frame = MEASUREMENTS.assign(rating=["Good", "Poor", "Average"] * 10)
    assert len(read_samples(write_frame(tmp_path / "t.csv", frame))) == 30


def test_sample_called_max_is_not_dropped(tmp_path):
    frame = pd.concat([MEASUREMENTS, MEASUREMENTS.agg(["max"])])
    names = ["".join(letters) for letters in product("BDFGHK", "aeiou")]
    with pytest.raises(bm.InputError, match="line 32"):
        read_samples(write_frame(tmp_path / "t.csv", frame.assign(name=[*names, "Max"])))


@pytest.mark.parametrize("name", ["data/base/tables", "transport", "evaluate"])
def test_commands_reject_an_ambiguous_row_by_default(name):
    assert yaml.safe_load((CONF / f"{name}.yaml").read_text("utf-8"))["keep_summaries"] is None
