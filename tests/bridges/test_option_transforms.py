"""Sampling options are given in the caller's units and times, whatever the preprocessing is."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import bridgematch as bm

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
RNG = np.random.default_rng(0)
UNITS = np.array([3.0, 50.0])
SOURCE = 100 + UNITS * RNG.normal(size=(1000, 2))
TARGET = 130 + UNITS * RNG.normal(0, 2, size=(1000, 2))
X = SOURCE[:20]
SMALL = {"width": 16, "depth": 2, "steps": 60, "batch_size": 128, "check": False}
MEAN, COVARIANCE = np.array([40.0, -7.0]), np.array([[100.0, 16.0], [16.0, 4.0]])


@pytest.fixture(scope="module", params=[False, True, "quantiles"])
def flow(request):
    return bm.fit(SOURCE, TARGET, "icfm", standardise=request.param, kinds="real", **SMALL)


@pytest.fixture(scope="module")
def time_course_bridge():
    return bm.fit_course({10: SOURCE, 12: TARGET, 16: 2 * SOURCE}, method="icfm", **SMALL)


@pytest.fixture(scope="module")
def generator():
    """A generative model of a table with correlated Gaussian columns."""
    target = np.random.default_rng(1).multivariate_normal(MEAN, COVARIANCE, 4000)
    settings = SMALL | {"width": 32, "steps": 400, "batch_size": 256}
    return bm.fit("noise", pd.DataFrame(target, columns=["a", "b"]), "icfm", **settings)


def test_start_continues_a_path(flow):
    midpoint, endpoint = flow.trajectory(X, [0.4, 1], solver="rk4", solver_steps=16)
    output = flow.transport(midpoint, start=0.4, solver="rk4", solver_steps=16)
    np.testing.assert_allclose(output / UNITS, endpoint / UNITS, atol=0.01)


@pytest.mark.parametrize(("reverse", "end"), [(False, 16), (True, 10)])
@pytest.mark.parametrize("start", [11, 13])
def test_start_uses_times_of_course(time_course_bridge, start, reverse, end):
    options = {"solver": "rk4", "solver_steps": 16}
    midpoint, expected = time_course_bridge.trajectory(X, [start, end], **options)
    output = time_course_bridge.transport(midpoint, start=start, reverse=reverse, **options)
    np.testing.assert_allclose(output / UNITS, expected / UNITS, atol=0.02)


def test_time_grid_uses_times_of_course(time_course_bridge):
    grid, expected = [10, 10.5, 12, 15, 16], X
    for t, step in zip(grid, np.diff(grid), strict=False):
        expected = expected + step * time_course_bridge.drift(expected, t)
    output = time_course_bridge.transport(X, time_grid=grid, solver="euler")
    np.testing.assert_allclose(output, expected, atol=1e-2)


def test_volatility_of_course_is_per_unit_of_its_time():
    settings = {"eps": 200.0, "components": 1, "steps": 2, "backward": False, "check": False}
    bridge = bm.fit_course({10: SOURCE, 12: TARGET, 16: SOURCE}, method="light_sb", **settings)
    for t in (11, 15):
        np.testing.assert_allclose(bridge.volatility(X, t)[0], 200**0.5 * np.eye(2), atol=1e-4)


def test_tolerances_reach_adaptive_solver(flow):
    expected = flow.transport(X, solver="rk4", solver_steps=64)
    errors = [
        abs(flow.transport(X, solver="dopri5", atol=tolerance, rtol=tolerance) - expected).max()
        for tolerance in (1e-1, 1e-6)
    ]
    assert errors[1] < errors[0] / 5


def test_custom_solver_replaces_built_in_step(flow):
    def take_euler_step(drift, x, t, dt, noise):
        return x + dt * drift(x, t) + noise

    output = flow.transport(X, solver=take_euler_step, solver_steps=4)
    np.testing.assert_allclose(output, flow.transport(X, solver="euler", solver_steps=4), rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_guidance_fn_is_added_to_drift_in_data_units(flow, reverse):
    def replace_drift_by_constant(x_t, t):
        return torch.tensor(UNITS) - flow.drift(x_t, t, reverse=reverse)

    output = flow.transport(X, guidance_fn=replace_drift_by_constant, reverse=reverse, solver="rk4")
    np.testing.assert_allclose((output - X) / UNITS, 1, atol=0.02)


def test_guidance_fn_uses_times_of_course(time_course_bridge):
    times = []

    def replace_drift_by_time(x_t, t):
        times.append(t)
        return t - time_course_bridge.drift(x_t, t)

    output = time_course_bridge.transport(X, guidance_fn=replace_drift_by_time, solver="midpoint")
    assert 10 <= min(times) < max(times) <= 16
    np.testing.assert_allclose(output - X, (16**2 - 10**2) / 2, atol=0.05)


def test_guidance_fn_gets_whole_batch_and_may_use_autograd(time_course_bridge):
    x = torch.tensor(np.tile(SOURCE, (5, 1)))  # more than one chunk
    goals = x.flip(0)

    def compute_attraction(x_t, t):
        x_t.requires_grad_()
        return torch.autograd.grad(-10 * (x_t - goals).square().sum(), x_t)[0]

    output = time_course_bridge.transport(
        x, 12, guidance_fn=compute_attraction, solver="euler", solver_steps=64
    )
    assert (output - goals).abs().mean() < 0.1 * (x - goals).abs().mean()


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_drift_takes_per_sample_times(flow, convert):
    times = [0.0, 0.25, 0.5, 1.0]
    expected = [flow.drift(X[[index]], t)[0] for index, t in enumerate(times)]
    np.testing.assert_allclose(flow.drift(X[:4], convert(times)), expected, rtol=1e-3, atol=1e-3)


def test_per_sample_times_select_interval_of_course(time_course_bridge):
    times = [15, 10, 12, 11.5, 16]
    expected = [time_course_bridge.drift(X[[index]], t)[0] for index, t in enumerate(times)]
    np.testing.assert_allclose(
        time_course_bridge.drift(X[:5], times), expected, rtol=1e-3, atol=1e-3
    )


def compute_source_log_prob(x):
    return torch.distributions.Normal(100.0, torch.tensor(UNITS)).log_prob(x).sum(1)


def test_log_prob_follows_change_of_variables_in_data_units(flow):
    x, options = torch.tensor(X[:3]), {"solver": "rk4", "solver_steps": 16}
    jacobian = torch.autograd.functional.jacobian(lambda x: flow.transport(x, **options).sum(0), x)
    expected = compute_source_log_prob(x) - jacobian.transpose(0, 1).slogdet()[1]
    log_density = flow.log_prob(flow.transport(x, **options), compute_source_log_prob, **options)
    np.testing.assert_allclose(log_density, expected, atol=0.03)


def test_log_prob_rejects_pca():
    bridge = bm.fit(SOURCE, TARGET, "icfm", pca=1, **SMALL | {"steps": 2})
    with pytest.raises(bm.UnsupportedError, match="log_prob is undefined with pca"):
        bridge.log_prob(X, compute_source_log_prob)


def test_log_prob_of_noise_source_defaults_to_standard_normal(generator):
    y = np.random.default_rng(2).multivariate_normal(MEAN, COVARIANCE, 200)
    expected = stats.multivariate_normal(MEAN, COVARIANCE).logpdf(y)
    assert np.median(abs(generator.log_prob(y) - expected)) < 0.1


def test_hutchinson_estimate_is_seeded_and_unbiased(generator):
    y = np.tile(MEAN, (1000, 1))
    first, second = (generator.log_prob(y, estimator="hutchinson", seed=0) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert first.std() > 0.05
    assert first.mean() == pytest.approx(generator.log_prob(y[:1])[0], abs=0.06)


def test_inpainting_gives_conditional_distribution_in_data_units(generator):
    output = generator.generate(1000, observed=[50, np.nan], mask=[True, False], seed=0)
    assert (output.a == 50).all()
    assert output.b.mean() - MEAN[1] == pytest.approx(10 * 16 / 100, rel=0.1)
    assert output.b.std() == pytest.approx(math.sqrt(4 - 16**2 / 100), rel=0.1)


def test_observed_and_mask_are_matched_by_column_name(generator):
    arrays = {"observed": [[50.0, np.nan]], "mask": [[True, False]]}
    frames = {key: pd.DataFrame(x, columns=["a", "b"])[["b", "a"]] for key, x in arrays.items()}
    outputs = (generator.generate(5, seed=0, **options) for options in (arrays, frames))
    pd.testing.assert_frame_equal(*outputs)


def test_noise_source_bridge_transports_from_intermediate_time(generator):
    midpoint, expected = (generator.generate(20, t=t, seed=0, solver_steps=32) for t in (0.5, 1))
    output = generator.transport(midpoint, start=0.5, solver_steps=32)
    np.testing.assert_allclose(output, expected, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": [1, 2, 3], "mask": [True, False]}, r"observed has shape \(3,\)"),
        ({"observed": [1, 2], "mask": [0.5, 1]}, "mask must hold only True and False"),
        ({"observed": [np.nan, 2], "mask": [True, False]}, "NaN or inf where mask is True"),
        ({"observed": "text", "mask": [True, False]}, "observed must be an array"),
        ({"guidance_fn": lambda x, t: None}, "result of guidance_fn must be an array"),
        ({"guidance_fn": lambda x, t: torch.ones(3)}, r"guidance_fn has shape \(3,\)"),
        ({"time_grid": [0, 2]}, "time_grid must be a number from 0 to 1"),
        ({"shape": (3,)}, "differs from the training shape"),
        ({"solver_step": 3}, "Did you mean solver_steps"),
    ],
)
def test_invalid_option_is_reported(generator, options, message):
    with pytest.raises(bm.InputError, match=message):
        generator.generate(4, **options)
