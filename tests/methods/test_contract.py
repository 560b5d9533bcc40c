"""The behaviour that every method guarantees, on a problem that no default was tuned to."""

import warnings
from functools import cache

import numpy as np
import ot
import pytest
import torch
from helpers import IMAGE_METHODS, compute_relative_energy_distance

import bridgematch as bm
from bridgematch.conf_files import compose_option, list_options

METHODS = [name for name in list_options("method") if name not in {*IMAGE_METHODS, "series"}]
CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="No CUDA device."),
]
CASES = [pytest.param((method, "cpu"), id=method) for method in METHODS]
CASES += [pytest.param((method, "cuda"), id=f"{method}-cuda", marks=CUDA) for method in METHODS]

pytestmark = pytest.mark.slow


def sample_problem(count, seed):
    """Return standard normal samples, and samples of a curved, tilted sheet in three dimensions."""
    rng = np.random.default_rng(seed)
    u, v, w = rng.uniform(-1, 1, (3, count))
    return rng.normal(size=(count, 3)), np.stack([2 * u + 3, 2 * u**2 + v, v - u + 0.3 * w], 1)


SOURCE, TARGET = sample_problem(3000, 1)  # held out
TIMES = np.linspace(0, 1, 41)


def get_short_fit_settings(method):
    defaults = compose_option("method", method)
    if defaults["family"] == "mixture":
        if "iterations" in defaults:
            return {"iterations": 8, "steps": 80}
        return {"steps": 1000} if defaults["loss"] == "matching" else {}
    if defaults["family"] == "map":
        return {"steps": 200}
    settings = {"batch_size": 256, "solver_steps": 8}
    if "iterations" in defaults:
        iterations = min(defaults["iterations"] or 8, 8) // 2 + 1
        return settings | {"steps": 160, "iterations": iterations, "pairs": 3000}
    return settings | {"steps": 350} | ({"blocks": 8, "block": 384} if "blocks" in defaults else {})


def fit_bridge(method, device, **settings):
    source, target = sample_problem(5000, 0)
    settings = get_short_fit_settings(method) | settings
    return bm.fit(source, target[:4000], method, device=device, **settings)


def compute_out_of_support_fraction(y):
    u = (y[:, 0] - 3) / 2
    v = y[:, 1] - 2 * u**2
    return (np.abs([u, v, (y[:, 2] - v + u) / 0.3]) > 1).any(0).mean()


@cache
def compute_conditional_variance(eps):
    """Return the variance of X_1 given X_0, summed over columns, from POT's Sinkhorn solver."""
    x, y = sample_problem(1000, 2)
    plan = 1000 * ot.sinkhorn([], [], ot.dist(x, y - y.mean(0)) / 2, eps, stopThr=1e-5)
    return (plan @ y**2 - (plan @ y) ** 2).sum(1).mean()


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def bridge(case):
    return fit_bridge(*case)


@pytest.fixture(scope="module")
def outputs(bridge):
    return bridge.transport(SOURCE, seed=1)


@pytest.fixture(scope="module")
def trajectory(bridge):
    return bridge.trajectory(SOURCE[:1000], TIMES, seed=1)


def test_training_improves_on_the_initialisation(case, bridge):
    minimal = {
        "steps": 1,
        "lr": 1e-6,
        "iterations": 1,
        "blocks": 1,
        "backward": False,
        "pairs": 256,
    }
    defaults = compose_option("method", case[0])
    minimal = {key: value for key, value in minimal.items() if key in defaults}
    with warnings.catch_warnings(action="ignore", category=bm.FitWarning):
        untrained = fit_bridge(*case, check=False, **minimal)
    # A mixture's initialisation is already close, so the difference needs more samples.
    x = sample_problem(20_000 if defaults["family"] == "mixture" else 3000, 3)[0]
    before, after = (
        compute_out_of_support_fraction(model.transport(x, seed=0)) for model in (untrained, bridge)
    )
    assert after < 0.9 * before


def test_outputs_have_the_target_distribution(outputs):
    assert compute_relative_energy_distance(outputs, TARGET) < 0.005


def test_outputs_depend_on_their_inputs_in_order(outputs):
    assert np.square(outputs - SOURCE).mean() < 0.9 * np.square(outputs[::-1] - SOURCE).mean()


def test_outputs_have_the_type_and_device_of_the_inputs(case, bridge, outputs):
    assert isinstance(outputs, np.ndarray) and outputs.dtype == SOURCE.dtype
    tensor = bridge.transport(
        torch.tensor(SOURCE[:10], dtype=torch.float32, device=case[1]), seed=1
    )
    assert tensor.dtype == torch.float32 and tensor.device.type == case[1]


def test_conditional_variance_is_that_of_the_entropic_plan(bridge, outputs):
    variance = np.square(outputs - bridge.transport(SOURCE, seed=2)).sum(1).mean() / 2
    if bridge.volatility(SOURCE[:1], 0.5).any():
        expected = compute_conditional_variance(round(bridge.settings["eps"], 2))
        assert variance == pytest.approx(expected, rel=0.25)
    else:
        assert variance == 0


def test_trajectories_are_continuous_from_their_inputs(trajectory):
    assert trajectory.shape == (41, 1000, 3)
    np.testing.assert_array_equal(trajectory[0], SOURCE[:1000])
    displacement = np.abs(trajectory[-1] - trajectory[0]).mean()
    assert np.abs(np.diff(trajectory, axis=0)).mean() < 0.2 * displacement


def test_trajectories_have_the_intermediate_marginal(bridge, trajectory):
    assert (
        compute_relative_energy_distance(
            trajectory[20], bridge.transport(SOURCE[1000:], t=0.5, seed=3)
        )
        < 0.004
    )


def test_order_of_times_does_not_change_a_trajectory(bridge, trajectory):
    actual = bridge.trajectory(SOURCE[:1000], TIMES[::-1], seed=1)
    np.testing.assert_array_equal(actual, trajectory[::-1])


def test_reverse_outputs_have_the_source_distribution(bridge):
    assert (
        compute_relative_energy_distance(bridge.transport(TARGET, reverse=True, seed=0), SOURCE)
        < 0.01
    )


def test_loaded_model_reproduces_the_seeded_outputs(case, bridge, outputs, tmp_path):
    bridge.save(tmp_path / "model.safetensors")
    loaded = bm.load(tmp_path / "model.safetensors", device=case[1])
    np.testing.assert_array_equal(loaded.transport(SOURCE, seed=1), outputs)
    assert loaded.settings == bridge.settings
