"""The Bass martingale, β = 0. Between lognormal marginals it is geometric Brownian motion."""

import math

import numpy as np
import pandas as pd
import pytest
from helpers import compute_relative_energy_distance
from lattice_cases import BIMODAL_QUANTILES, NORMAL_QUANTILES, sample_normal
from scipy.stats import norm

import bridgematch as bm
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.potentials.line_bridge import LineBridge

VOLATILITY, RATE, MATURITIES = 0.2, 0.05, (0.25, 0.5, 1.0)
STRIKE_GRID = np.arange(20, 300, 0.5)
SPOTS = np.array([[85.0], [100.0], [120.0]])


def price_calls(strikes, maturity, rate=0.0):
    """Return undiscounted Black–Scholes prices for a spot of 100."""
    forward, std = 100 * math.exp(rate * maturity), VOLATILITY * math.sqrt(maturity)
    d = np.log(forward / strikes) / std + std / 2
    return forward * norm.cdf(d) - strikes * norm.cdf(d - std)


def fit_strike_grid(rate=0.0, **settings):
    padded = np.r_[STRIKE_GRID[0] - 0.5, STRIKE_GRID, STRIKE_GRID[-1] + 0.5]
    weights = [np.diff(price_calls(padded, t, rate), 2).clip(0) for t in MATURITIES]
    prices = {0: [[100.0]]} | dict.fromkeys(MATURITIES, STRIKE_GRID[:, None])
    return bm.fit_course(prices, weights=[None, *weights], beta=0, kinds="real", **settings)


@pytest.fixture(scope="module")
def grid_model():
    return fit_strike_grid()


@pytest.fixture(scope="module")
def forward_model():
    return fit_strike_grid(RATE, forward={0: 100, 1: 100 * math.exp(RATE)})


def test_weighted_strike_grid_is_repriced_within_three_basis_points(grid_model):
    paths = grid_model.trajectory(np.full((1_000_000, 1), 100.0), MATURITIES, seed=0)
    scores = np.linspace(-2, 2, 5)
    for maturity, prices in zip(MATURITIES, paths, strict=True):
        strikes = 100 * np.exp(VOLATILITY * math.sqrt(maturity) * scores)
        payoffs = np.where(strikes < 100, strikes - prices, prices - strikes).clip(0)
        expected = price_calls(strikes, maturity) - (100 - strikes).clip(0)
        vega = 100 * math.sqrt(maturity) * norm.pdf(scores - VOLATILITY * math.sqrt(maturity) / 2)
        noise = 3 * payoffs.std(0) / math.sqrt(len(payoffs))
        np.testing.assert_array_less(abs(payoffs.mean(0) - expected), 3e-4 * vega + noise)


@pytest.mark.parametrize("t", [0.1, 0.25, 0.4, 0.5, 1.0])
def test_volatility_is_in_calendar_time(grid_model, t):
    np.testing.assert_allclose(grid_model.volatility(SPOTS, t)[:, 0], VOLATILITY * SPOTS, rtol=0.02)


def test_paths_start_between_maturities(forward_model):
    prices = forward_model.transport(np.full((100_000, 1), 90.0), start=0.4, seed=0)
    assert prices.mean() == pytest.approx(90 * math.exp(0.6 * RATE), rel=2e-3)
    assert np.log(prices).std() == pytest.approx(VOLATILITY * math.sqrt(0.6), rel=0.01)


def test_reverse_start_between_maturities_is_rejected(grid_model):
    with pytest.raises(UnsupportedError, match="reverse=True"):
        grid_model.transport(SPOTS, start=0.4, reverse=True)


def test_forward_curve_sets_the_drift_and_keeps_the_volatility(forward_model):
    np.testing.assert_allclose(forward_model.drift(SPOTS, 0.7), RATE * SPOTS, rtol=1e-6)
    np.testing.assert_allclose(forward_model.volatility(SPOTS, 0.7)[:, 0], 0.2 * SPOTS, rtol=0.02)


def test_forward_curve_is_saved(forward_model, tmp_path):
    forward_model.save(tmp_path)
    expected = forward_model.transport(SPOTS, start=0.5, seed=0)
    np.testing.assert_array_equal(bm.load(tmp_path).transport(SPOTS, start=0.5, seed=0), expected)


def test_transition_density_follows_the_forward_curve(forward_model):
    log_density = forward_model.part(start=0.5).log_prob(SPOTS, given=[[100.0]])
    mean, std = math.log(100) + (RATE - VOLATILITY**2 / 2) / 2, VOLATILITY * math.sqrt(0.5)
    expected = norm.logpdf(np.log(SPOTS), mean, std) - np.log(SPOTS)
    np.testing.assert_allclose(log_density, expected[:, 0], atol=0.03)


@pytest.mark.parametrize("forward", [True, lambda t: math.exp(RATE * t)])
def test_forward_curve_can_be_the_means_or_a_function(forward):
    model = fit_strike_grid(RATE, forward=forward, check=False)
    np.testing.assert_allclose(model.drift(SPOTS, 0.3), RATE * SPOTS, rtol=1e-3)


@pytest.mark.parametrize(
    "forward, message",
    [(None, "Give `forward`"), ({0: 100, 0.5: 102.53}, "forward covers the times 0 to 0.5")],
)
def test_missing_forward_is_reported(forward, message):
    with pytest.raises(InputError, match=message):
        fit_strike_grid(RATE, forward=forward)


def test_forward_needs_beta_zero():
    with pytest.raises(InputError, match="forward needs beta=0"):
        bm.fit(sample_normal(100), sample_normal(100), beta=1.0, forward=True)


def test_martingale_between_lognormal_tables_is_geometric_brownian_motion():
    prices = {
        t: pd.DataFrame({"price": np.exp(0.4 * t**0.5 * NORMAL_QUANTILES - 0.08 * t)})
        for t in (1, 2, 3)
    }
    bridge = bm.fit_course(prices, beta=0)
    for start in (0.6, 1.0, 2.0):
        path = bridge.trajectory(pd.DataFrame({"price": [start] * 50_000}), [2, 3], seed=0)
        assert abs(path.mean(1) / start - 1).max() < 0.01
        low, high = np.quantile(np.log(path[..., 0]), norm.cdf([-1, 1]), axis=1)
        assert (high - low) / 2 == pytest.approx([0.4, 0.4 * math.sqrt(2)], rel=0.02)
    np.testing.assert_allclose(bridge.drift(prices[1][::999], 1.5), 0, atol=1e-9)


def test_cost_across_a_gap_matches_grid_solver():
    source, target = NORMAL_QUANTILES[::10], BIMODAL_QUANTILES[::10]
    bridge = bm.fit(source[:, None] / 2, target[:, None], eps=1.0, beta=0)
    reference = LineBridge.solve(source / 2, target, 1.0, 0.0, 5e-3)
    assert bridge.optimality["cost"] == pytest.approx(reference.cost, rel=0.02)


def test_vanishing_beta_tends_to_the_martingale():
    source, target = NORMAL_QUANTILES[::10, None] / 2, BIMODAL_QUANTILES[::20, None]
    bridges = (bm.fit(source, target, eps=1.0, beta=beta, check=False) for beta in (1e-6, 0))
    near, limit = (bridge.volatility(source[100:-100:100], 0.3) for bridge in bridges)
    np.testing.assert_allclose(near, limit, rtol=0.02)


def test_close_marginals_are_joined():
    source, target = (np.exp(s * NORMAL_QUANTILES - s**2 / 2)[:, None] for s in (0.2, 0.202))
    bridge = bm.fit(source, target, beta=0)
    spots = SPOTS / 100
    expected = math.sqrt(0.202**2 - 0.2**2) * spots
    np.testing.assert_allclose(bridge.volatility(spots, 0.5)[:, 0], expected, rtol=0.03)


def test_martingale_in_the_plane_keeps_its_mean():
    target = bm.sample_toy("8gaussians", 2000)
    bridge = bm.fit(sample_normal(2000, 2), target, beta=0, steps=20, check=False)
    outputs = bridge.transport(np.tile([1.0, -0.5], (50_000, 1)), seed=0)
    assert outputs.mean(0) == pytest.approx([1, -0.5], abs=0.05)
    assert (
        compute_relative_energy_distance(
            bridge.transport(sample_normal(2000, 2, 1), seed=0), target
        )
        < 0.003
    )


WIDER = 2 * sample_normal(4000, 1, 1)


@pytest.mark.parametrize(
    "target, settings, message",
    [
        (WIDER + 0.5, {}, "convex order: the mean of column 1 moves"),
        (0.4 * WIDER, {}, "convex order: the later one has a lower call price"),
        (1.05 * np.sign(NORMAL_QUANTILES[:, None]), {}, "convex order"),  # It has more variance.
        (WIDER, {"standardise": "quantiles"}, "would not preserve"),
        (WIDER, {"condition": (NORMAL_QUANTILES[::5], NORMAL_QUANTILES[::5])}, "cannot preserve"),
        (WIDER, {"components": 3}, "beta=0 cannot be combined with components"),
        (WIDER, {"method": "light_sbb_m"}, "Use method=light_sbb"),
    ],
)
def test_impossible_martingale_is_rejected(target, settings, message):
    with pytest.raises(InputError, match=message):
        bm.fit(sample_normal(4000), target, beta=0, **settings)


def test_martingale_needs_small_blocks():
    target = sample_normal(4000, 4, 1) * np.random.default_rng(2).choice([1, 5], (4000, 1))
    with pytest.raises(UnsupportedError, match="blocks of at most 3"):
        bm.fit(0.5 * sample_normal(4000, 4), target, beta=0)
