"""`fit_series` and `SeriesModel`, on processes whose conditional distributions are known."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import bridgematch as bm
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.evaluation.metrics.series import backtest_value_at_risk, compute_statistics

QUICK = {"steps": 20, "batch_size": 64, "width": 8, "check": False}


def simulate_garch(count, length, seed):
    """Return GJR-GARCH returns in two assets, and the true standard deviation of each next one."""
    rng, variance, returns, stds = np.random.default_rng(seed), np.ones((count, 2)), [], []
    for _ in range(length + 100):
        shocks = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], count)
        r = np.sqrt(variance * 6 / rng.chisquare(8, (count, 1))) * shocks
        variance = 0.04 + (0.03 + 0.1 * (r < 0)) * r**2 + 0.88 * variance
        returns.append(r)
        stds.append(np.sqrt(variance))
    return np.stack(returns[100:], 1), np.stack(stds[100:], 1)


def simulate_prices(length=600, seed=0):
    steps = np.random.default_rng(seed).normal(0, [0.01, 0.03], (length, 2))
    prices = pd.DataFrame([50, 2000] * np.exp(steps.cumsum(0)), columns=["a", "b"])
    return prices.assign(date=pd.bdate_range("2020-01-01", periods=length))


@pytest.fixture(scope="module")
def garch_paths():
    return simulate_garch(2000, 48, 0)[0]


@pytest.fixture(scope="module")
def garch_model(garch_paths):
    with warnings.catch_warnings(action="error", category=bm.FitWarning):
        return bm.fit_series(garch_paths, steps=400, width=16)


@pytest.fixture(scope="module")
def price_model():
    return bm.fit_series(simulate_prices(), window=32, **QUICK)


@pytest.mark.parametrize(
    "name", ["abs_autocorrelation_1", "abs_autocorrelation_10", "leverage", "tail_dependence"]
)
def test_generated_paths_have_the_training_dependence(garch_model, name):
    statistic = garch_model.statistics[name]
    assert statistic["generated"] == pytest.approx(statistic["real"], abs=0.02)


@pytest.mark.parametrize("name", ["std", "expected_shortfall", "tail_quantile"])
def test_generated_paths_have_the_training_tails(garch_model, name):
    statistic = garch_model.statistics[name]
    assert statistic["generated"] == pytest.approx(statistic["real"], rel=0.05)


def test_volatility_tracks_the_true_one(garch_model):
    paths, stds = simulate_garch(200, 48, 1)
    assert np.corrcoef(garch_model.volatility(paths).ravel(), stds.ravel())[0, 1] > 0.95


def test_value_at_risk_has_its_coverage(garch_model):
    paths = torch.tensor(simulate_garch(100, 48, 2)[0])
    backtest = backtest_value_at_risk(garch_model, paths, 1, 0)
    assert backtest["var_exceedance_rate"] == pytest.approx(0.01, abs=0.003)


def test_paths_of_ten_times_the_training_length_are_stable(garch_model, garch_paths):
    paths = garch_model.generate(200, length=480, seed=0)
    assert paths[:, 240:].std() == pytest.approx(garch_paths.std(), rel=0.15)


def test_generated_paths_are_no_closer_to_training_paths_than_new_data(garch_model, garch_paths):
    distances = [
        torch.cdist(torch.tensor(x).flatten(1), torch.tensor(garch_paths).flatten(1)).amin(1)
        for x in (garch_model.generate(300, seed=0), simulate_garch(300, 48, 3)[0])
    ]
    assert distances[0].min() > 0.8 * distances[1].min()


def test_each_history_sets_the_volatility_of_its_continuation(garch_model):
    history = simulate_garch(1, 30, 4)[0] * np.array([0.5, 2]).repeat(4000)[:, None, None]
    steps = garch_model.generate(8000, length=1, history=history, seed=0).reshape(2, 4000, 2)
    expected = garch_model.volatility(history[[0, -1]])[:, -1]
    np.testing.assert_allclose(steps.std(1), expected, rtol=0.06)
    assert (expected[1] > 1.5 * expected[0]).all()


def test_volatility_is_causal(garch_model, garch_paths):
    paths = np.tile(garch_paths[:2], (1, 3, 1))  # longer than one block of the encoder
    whole, prefix = (garch_model.volatility(x) for x in (paths, paths[:, :70]))
    np.testing.assert_allclose(whole[:, :70], prefix, rtol=1e-4)


def test_trajectory_passes_through_the_generated_values(price_model):
    history = simulate_prices()[["a", "b"]].to_numpy()[-40:]
    states = price_model.trajectory(5, [2, 0.5, 0, 1], history=history, seed=0)
    expected = price_model.generate(5, length=2, history=history, seed=0)
    np.testing.assert_allclose(states[:, [3, 0]], expected)
    np.testing.assert_allclose(states[:, 2], np.tile(history[-1], (5, 1)))


@pytest.mark.parametrize("beta, ratio", [(math.inf, 1), (0, 4)])
def test_beta_sets_whether_the_volatility_within_a_step_follows_the_past(beta, ratio):
    rng = np.random.default_rng(0)
    paths = (rng.choice([1, 2], (300, 1, 1)) * rng.normal(size=(300, 40, 1))).cumsum(1)
    model = bm.fit_series(paths, beta=beta, **QUICK | {"steps": 150, "lr": 0.03})
    variations = []
    for scale in (1, 2):
        history = scale * np.resize([0, 1.0, 1.6, 0.1], 39)[:, None]
        states = model.trajectory(500, np.linspace(0, 1, 51), history=history, seed=0)
        variations.append(np.square(np.diff(states, axis=1)).sum(1).mean())
    assert variations[1] / variations[0] == pytest.approx(ratio, rel=0.3)


def test_table_is_continued_in_its_columns_and_units(price_model):
    prices = simulate_prices()
    paths = price_model.generate(2000, length=3, history=prices.iloc[::-1], seed=0)
    assert list(paths.columns) == ["a", "b"] and paths.index.names == ["path", "step"]
    returns = np.log(paths.xs(1, level="step") / prices[["a", "b"]].iloc[-1])
    np.testing.assert_allclose(returns.std(), [0.01, 0.03], rtol=0.3)
    np.testing.assert_allclose(returns.mean(), 0, atol=0.01)


def test_generated_table_can_be_fitted_again(price_model):
    table = price_model.generate(20, length=12, seed=0)
    assert bm.fit_series(table, **QUICK).generate(3).shape == (36, 2)


def test_tensor_gives_a_tensor(garch_paths):
    paths = bm.fit_series(torch.tensor(garch_paths[:20]), **QUICK).generate(3, length=5)
    assert isinstance(paths, torch.Tensor) and paths.shape == (3, 5, 2)


def test_seasonal_autoregression_is_reproduced():
    noise = np.random.default_rng(0).normal(size=6000)
    series = lfilter([1], np.r_[1, -0.3, np.zeros(10), -0.6], noise)
    model = bm.fit_series(series, window=96, steps=200, width=8, check=False)
    paths = model.generate(200, length=200, seed=0)[:, 100:, 0]
    expected = np.corrcoef(series[12:], series[:-12])[0, 1]
    correlation = np.corrcoef(paths[:, 12:].ravel(), paths[:, :-12].ravel())[0, 1]
    assert correlation == pytest.approx(expected, abs=0.1)


def test_constant_channel_and_constant_start_are_preserved():
    walks = np.random.default_rng(0).normal(size=(30, 20)).cumsum(1)
    paths = np.stack([walks - walks[:, :1], np.full((30, 20), 7.0)], 2)
    generated = bm.fit_series(paths, **QUICK).generate(10, seed=0)
    np.testing.assert_allclose(generated[:, :, 1], 7)
    np.testing.assert_allclose(generated[:, 0, 0], 0)


def test_undertrained_model_warns_of_its_statistics(garch_paths):
    with pytest.warns(bm.FitWarning, match="abs_autocorrelation_1 is"):
        bm.fit_series(garch_paths[:1000, :24], steps=1, lr=1e-6, width=8)


@pytest.mark.parametrize(
    "method, settings",
    [("icfm", {"steps": 150, "width": 32, "solver_steps": 4}), ("light_sbb", {"beta": 0})],
)
def test_another_method_can_be_the_step(garch_paths, method, settings, tmp_path):
    paths, encoder = garch_paths[:400, :, :1], {"steps": 100, "width": 8, "batch_size": 256}
    bm.fit_series(paths, method, encoder=encoder, check=False, **settings).save(tmp_path)
    model = bm.load(tmp_path)
    generated = torch.tensor(model.generate(400, length=24, seed=0))
    assert model.settings["name"] == method
    assert generated.std() == pytest.approx(paths.std(), rel=0.15)
    assert compute_statistics(generated)["abs_autocorrelation_1"] > 0.05
    assert np.isfinite(model.trajectory(3, [1, 1.5, 2])).all()


def test_saved_model_generates_the_same_paths(price_model, tmp_path):
    price_model.save(tmp_path)
    expected = price_model.generate(4, seed=1)
    pd.testing.assert_frame_equal(bm.load(tmp_path).generate(4, seed=1), expected)


def test_model_file_holds_no_training_value(price_model):
    prices = simulate_prices()[["a", "b"]].to_numpy().ravel()
    stored = torch.cat([x.double().flatten() for x in price_model.state()[1].values()]).numpy()
    assert not np.isin(stored, np.r_[prices, np.log(prices)]).any()


def test_fit_and_generate_leave_the_global_generator_unchanged(garch_paths):
    state = torch.get_rng_state()
    bm.fit_series(garch_paths[:20], **QUICK).generate(2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "data, settings, message",
    [
        (np.ones((2, 3, 4, 5)), {}, r"Give paths \(n, length, channels\)"),
        (np.arange(10.0), {}, "too few"),
        (np.r_[np.arange(99.0), np.nan], {}, "NaN"),
        (np.arange(100.0), {"window": 100}, "window=100 is too long"),
        (np.arange(100.0), {"logarithm": True}, "logarithm=False"),
        (np.arange(100.0), {"pca": 2}, "pca does not apply"),
        (np.arange(100.0), {"method": "neural_ot"}, "cannot be the step"),
        (simulate_prices(), {"time": "day"}, "day"),
        (pd.concat([simulate_prices()] * 2), {}, "the same time in rows 1 and 601"),
    ],
)
def test_invalid_fit_is_rejected(data, settings, message):
    with pytest.raises(InputError, match=message):
        bm.fit_series(data, **settings)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.generate(2, length=0), "length must be an integer"),
        (lambda model: model.generate(2, history=np.ones((3, 5, 2))), "history has 3 series"),
        (lambda model: model.generate(2, history=np.ones((5, 3))), "2 feature column"),
        (lambda model: model.generate(2, history=-np.ones((5, 2))), "positive values"),
        (lambda model: model.trajectory(2, [0.5]), "need a history"),
    ],
)
def test_invalid_request_is_rejected(price_model, call, message):
    with pytest.raises(InputError, match=message):
        call(price_model)


def test_fit_points_to_fit_series():
    with pytest.raises(UnsupportedError, match="Use fit_series"):
        bm.fit(bm.sample_toy("normal", 50), bm.sample_toy("moons", 50), "series")
