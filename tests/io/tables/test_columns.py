"""Each column is a measurement, a label, or ambiguous until `features` names it."""

import numpy as np
import pandas as pd
import pytest
from table_files import read_columns

import bridgematch as bm
from bridgematch.data.layout import Layout

rng = np.random.default_rng(0)
FRACTIONS = rng.normal(size=240).round(2)
DAYS = pd.Timestamp("2025-11-01") + pd.to_timedelta(rng.integers(0, 200, 240), "D")
AMBIGUOUS_COLUMNS = {
    "running": np.arange(240) + 1,
    "stepped": 100_000 + 37 * np.arange(240),
    "gaps": np.sort(rng.choice(400, 240, replace=False)),
    "shuffled": rng.permutation(300)[:240] + 401,
    "repeated": rng.permutation(np.repeat(np.arange(20), 12)),
    "visits": np.sort(np.r_[1:31, rng.integers(1, 31, 210)]),
    "postcodes": rng.integers(10_000, 99_999, 240),
    "few postcodes": rng.choice([8001, 3012, 1204, 4051], 240),
    "serial dates": rng.integers(45_000, 46_000, 240),
    "yyyymmdd": DAYS.strftime("%Y%m%d").astype(int),
}
MEASUREMENT_COLUMNS = {
    "counts": rng.poisson(3, 240),
    "large counts": rng.negative_binomial(3, 0.001, 240),
    "ages": rng.integers(18, 90, 240),
    "sorted ages": np.sort(rng.integers(18, 90, 240)),
    "scores": rng.integers(0, 101, 240),
    "likert": np.tile([1, 2, 3, 4, 5], 48),
    "binary": np.repeat([0, 1], 120),
    "pixels": rng.integers(0, 256, 240),
    "years": rng.integers(1950, 2020, 240),
    "incomes": rng.normal(50_000, 9000, 240).round(),
    "sorted": np.sort(FRACTIONS),
}
LABEL_COLUMNS = {
    "id": np.arange(240),
    "index": np.arange(240),
    "cell_id": rng.integers(0, 9, 240),
    "cellID": np.arange(240),
    "code": [f"{i:04}" for i in range(240)],
    "well": [f"{'ABC'[i % 3]}{i}" for i in range(240)],
    "name": [f"Sample {i}" for i in range(240)],
    "stage": rng.choice(["E9.5", "E12.5"], 240),
    "after": rng.choice(["24h", "48h"], 240),
    "address": [f"{i} {'ABCDEFGHIJ'[i % 10]} Street" for i in range(240)],
    **{
        date_format: DAYS.strftime(date_format)
        for date_format in ("%F", "%d.%m.%Y", "%d %b %Y", "%b %d, %Y", "%D %R")
    },
}


@pytest.mark.parametrize("name", AMBIGUOUS_COLUMNS)
def test_possible_identifier_is_rejected(tmp_path, name):
    columns = {"v": AMBIGUOUS_COLUMNS[name], "x": FRACTIONS}
    with pytest.raises(bm.InputError, match=r"column 'v' looks like .* features=\[x\]"):
        read_columns(tmp_path, columns)
    with pytest.raises(bm.InputError, match="column 'v' looks like"):
        bm.fit(pd.DataFrame(columns), pd.DataFrame(columns))


@pytest.mark.parametrize("name", AMBIGUOUS_COLUMNS)
def test_possible_identifier_is_accepted_with_an_explicit_role(tmp_path, name):
    columns = {"v": AMBIGUOUS_COLUMNS[name], "x": FRACTIONS}
    assert read_columns(tmp_path, columns, features=["v"]) == {"v": list(columns["v"])}
    assert Layout.infer([("table", pd.DataFrame(columns))], excluded=["V"]).columns == ("x",)


def test_measurements_and_labels_are_distinguished_without_settings(tmp_path):
    columns = LABEL_COLUMNS | MEASUREMENT_COLUMNS
    expected = {name: values.tolist() for name, values in MEASUREMENT_COLUMNS.items()}
    assert read_columns(tmp_path, columns) == expected
    assert Layout.infer([("table", pd.DataFrame(columns))]).columns == tuple(expected)


def test_3000_random_columns_give_no_false_identifier():
    pixels = pd.DataFrame(np.random.default_rng(0).integers(0, 256, (100, 3000))).add_prefix("p")
    assert Layout.infer([("table", pixels)]).shape == (3000,)
