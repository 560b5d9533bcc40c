"""Sampling from a fitted neural model through `Bridge`, against Gaussian closed forms."""

import math

import numpy as np
import pytest
import torch
from helpers import Affine, sample_gaussians

import bridgematch as bm

MEAN, COVARIANCE = np.array([3.0, -1.0]), np.array([[1.0, 1.2], [1.2, 2.25]])
NOISE, WHITE = sample_gaussians(1, 1, 4000, 2)
SOURCE, TARGET = NOISE + 20, MEAN + WHITE @ np.linalg.cholesky(COVARIANCE).T
SOURCE_1D, TARGET_1D = sample_gaussians(1, 2, 200)
SETTINGS = {"steps": 300, "width": 32, "batch_size": 512, "check": False}
AFFINE_SETTINGS = {"steps": 60, "batch_size": 128, "check": False}


def count_evaluations(bridge, x, **options):
    calls = []
    networks = bridge.first_segment.model.network.networks
    hooks = [network.register_forward_hook(lambda *_: calls.append(None)) for network in networks]
    bridge.transport(x, **options)
    for hook in hooks:
        hook.remove()
    return len(calls)


@pytest.fixture(scope="module")
def cosine_flow(tmp_path_factory):
    """A flow whose mean follows a curve, which the model adds outside its network."""
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    bm.fit(SOURCE, TARGET, "icfm", path="cosine", **SETTINGS).save(path)
    return bm.load(path)


@pytest.fixture(scope="module")
def diffusion():
    return bm.fit("noise", TARGET, "sf2m", coupling="independent", **SETTINGS)


def test_recorded_nfe_and_solver_steps_are_those_used(cosine_flow):
    steps = cosine_flow.settings["solver_steps"]
    assert cosine_flow.settings["nfe"] == count_evaluations(cosine_flow, SOURCE[:8]) == steps + 1
    assert steps < 32
    expected = cosine_flow.transport(SOURCE[:8])
    np.testing.assert_array_equal(cosine_flow.transport(SOURCE[:8], solver_steps=steps), expected)


def test_other_solver_does_not_use_the_calibrated_step_count(cosine_flow):
    assert count_evaluations(cosine_flow, SOURCE[:8], solver="euler") == 32


def test_default_solver_is_midpoint_outside_its_calibration(cosine_flow):
    for options in ({"solver_steps": 4}, {"time_grid": "uniform"}):
        expected = cosine_flow.transport(SOURCE[:8], solver="midpoint", **options)
        np.testing.assert_array_equal(cosine_flow.transport(SOURCE[:8], **options), expected)


def test_export_uses_the_calibrated_step_count(cosine_flow):
    x = torch.tensor(SOURCE[:50]).float()
    actual = cosine_flow.export().module()(x)
    torch.testing.assert_close(actual, cosine_flow.transport(x), atol=1e-4, rtol=0)


def test_recorded_nfe_of_an_adaptive_solver_is_measured():
    bridge = bm.fit(
        SOURCE_1D, TARGET_1D, "icfm", network=Affine(), solver="dopri5", **AFFINE_SETTINGS
    )
    assert bridge.settings["nfe"] == pytest.approx(count_evaluations(bridge, SOURCE_1D[:16]), abs=6)


def test_uniform_grid_equals_the_list_of_its_times(cosine_flow):
    x, options = SOURCE[:8], {"solver": "euler", "time_grid": np.linspace(0, 1, 5)}
    expected = cosine_flow.transport(x, solver="euler", time_grid="uniform", solver_steps=4)
    np.testing.assert_array_equal(cosine_flow.transport(x, **options), expected)
    assert count_evaluations(cosine_flow, x, **options) == 4


def test_custom_step_equals_the_built_in_solver(diffusion):
    def take_euler_step(drift, x, t, dt, noise):
        return x + dt * drift(x, t) + noise

    custom, built_in = (
        diffusion.transport(TARGET[:50], reverse=True, solver=solver, seed=0)
        for solver in (take_euler_step, "euler")
    )
    np.testing.assert_allclose(custom, built_in, atol=1e-4)


def test_curved_path_has_its_marginal_in_the_data_units(cosine_flow):
    states = cosine_flow.transport(SOURCE, t=0.5)
    np.testing.assert_allclose(states.mean(0), (20 + MEAN) / math.sqrt(2), atol=0.05)
    np.testing.assert_allclose(np.cov(states.T), (np.eye(2) + COVARIANCE) / 2, atol=0.08)


@pytest.mark.parametrize("reverse", [False, True])
def test_solve_resumes_from_an_intermediate_time(cosine_flow, reverse):
    options = {"reverse": reverse, "solver": "rk4"}
    x = TARGET[:50] if reverse else SOURCE[:50]
    intermediate, expected = cosine_flow.trajectory(x, [0.3, 1 - reverse], **options)
    actual = cosine_flow.transport(intermediate, start=0.3, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_drift_at_per_sample_times_is_the_slope_of_the_trajectory(cosine_flow):
    times, indices = np.array([0.2, 0.5, 0.7]), np.arange(3)
    before, states, after = (
        cosine_flow.trajectory(SOURCE[:3], times + dt, solver="rk4")[indices, indices]
        for dt in (-0.005, 0, 0.005)
    )
    np.testing.assert_allclose(cosine_flow.drift(states, times), (after - before) / 0.01, atol=0.02)


@pytest.mark.parametrize("reverse", [False, True])
def test_guidance_function_is_added_to_the_drift_in_the_data_units(cosine_flow, reverse):
    def replace_drift(x_t, t):  # The total drift is then the constant 2.
        return 2 - cosine_flow.drift(x_t.detach(), t, reverse=reverse)

    x = TARGET[:20] if reverse else SOURCE[:20]
    actual = cosine_flow.transport(x, reverse=reverse, guidance_fn=replace_drift)
    np.testing.assert_allclose(actual, x + 2, atol=0.02)


def test_sde_inpainting_has_the_conditional_mean_and_deviation(diffusion):
    observed, mask = np.array([MEAN[0] + 1.5, np.nan]), np.array([True, False])
    samples = diffusion.generate(2000, observed=observed, mask=mask, seed=0)
    assert (samples[:, 0] == observed[0]).all()
    assert float(samples[:, 1].mean()) - MEAN[1] == pytest.approx(1.2 * 1.5, rel=0.1)
    assert float(samples[:, 1].std()) == pytest.approx(math.sqrt(2.25 - 1.2**2), rel=0.1)


def test_loaded_flow_from_noise_inpaints_like_the_original(tmp_path):
    bridge = bm.fit("noise", 2 * WHITE, "fm", network=Affine(), **AFFINE_SETTINGS)
    bridge.save(tmp_path / "model")
    loaded = bm.load(tmp_path / "model", network=Affine())
    options = {"observed": TARGET[:4], "mask": np.array([True, False]), "seed": 0}
    torch.testing.assert_close(loaded.generate(4, **options), bridge.generate(4, **options))


def test_inpainting_without_a_score_is_rejected(cosine_flow):
    with pytest.raises(bm.UnsupportedError, match="Fit icfm or fm from 'noise'"):
        cosine_flow.transport(SOURCE[:4], observed=TARGET[:4], mask=np.array([True, False]))


def test_option_of_log_prob_is_rejected_in_sampling(cosine_flow):
    with pytest.raises(bm.InputError, match="estimator is an option of log_prob"):
        cosine_flow.transport(SOURCE[:2], estimator="hutchinson")
