"""An input outside the training range is reported, and never clipped at the start."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bridgematch as bm


def create_patients(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"age": rng.integers(20, 66, 1000), "bmi": rng.normal(26, 4, 1000)})


def create_lognormal_grid(volatility, count=1000):
    scores = stats.norm.ppf((np.arange(count) + 0.5) / count)
    return 100 * np.exp(volatility * scores - volatility**2 / 2)[:, None]


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    bm.fit(
        create_patients(0), create_patients(1), "light_sb", components=1, steps=60, check=False
    ).save(directory)
    return bm.load(directory)


def test_path_is_continuous_from_out_of_range_input(bridge):
    x = create_patients(2).head(1).assign(age=90)
    ages = bridge.trajectory(x, np.linspace(1e-6, 1, 51), seed=0, check_range=False)[:, 0, 0]
    assert ages[0] == 90 and ages[-1] <= 65 and abs(np.diff(ages)).max() <= 5


@pytest.mark.parametrize(("column", "value"), [("age", 90), ("bmi", -999)])
def test_warning_names_row_and_column(bridge, column, value):
    x = create_patients(2)
    x.loc[6, column] = value
    with pytest.warns(bm.RangeWarning, match=f"row 7, column '{column}' is {value}, which"):
        bridge.transport(x)


@pytest.mark.filterwarnings("error")
def test_new_rows_get_no_warning(bridge):
    assert len(bridge.transport(pd.concat(map(create_patients, range(2, 12))))) == 10_000


@pytest.fixture(scope="module")
def martingale():
    rng = np.random.default_rng(0)
    return bm.fit(rng.uniform(90, 110, (2000, 1)), rng.uniform(80, 120, (2000, 1)), beta=0)


@pytest.mark.parametrize("start", [70, 100, 115, 140])
def test_martingale_keeps_its_mean_from_any_start(martingale, start):
    output = martingale.transport(np.full((20_000, 1), float(start)), seed=0, check_range=False)
    assert output.mean() == pytest.approx(start, abs=0.25)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (create_lognormal_grid(0.19), "lower call price"),
        (1.01 * create_lognormal_grid(0.25), "mean of column 1 moves"),
    ],
)
def test_quantile_grids_near_convex_order_are_rejected(target, reason):
    with pytest.raises(bm.InputError, match=f"not in convex order.*{reason}"):
        bm.fit(create_lognormal_grid(0.2), target, beta=0)


def test_quantile_grids_in_convex_order_reprice_calls():
    source, target = create_lognormal_grid(0.2, 300), create_lognormal_grid(0.25)
    output = bm.fit(source, target, beta=0).transport(np.tile(source, (300, 1)), seed=0)
    assert (output - 100).clip(0).mean() == pytest.approx((target - 100).clip(0).mean(), rel=0.02)
