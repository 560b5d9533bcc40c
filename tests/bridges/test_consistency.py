"""A nonlinear mixture's samples, SDE, density and gradients all describe one process."""

from functools import cache

import numpy as np
import pytest
import torch
from helpers import compute_relative_energy_distance

import bridgematch as bm


@cache
def fit_bimodal_bridge(dim):
    """Return a Bass bridge with several full components, and its training data."""
    rng = np.random.default_rng(0)
    target = rng.normal(size=(3000, dim)) @ (0.3 * rng.normal(size=(dim, dim)) + np.eye(dim)) / 2
    target[:, 0] += rng.choice([-1.5, 1.5], 3000)
    source = rng.normal(size=(3000, dim))
    settings = {"eps": 0.7, "beta": 5.0, "components": 4, "covariance": "full", "steps": 80}
    return bm.fit(source, target, check=False, **settings), source, target


@pytest.fixture(scope="module")
def forward_pairs():
    bridge, source, _ = fit_bimodal_bridge(2)
    return np.hstack([source, bridge.transport(source, seed=0)])


def test_reverse_samples_have_forward_joint_distribution(forward_pairs):
    bridge, _, target = fit_bimodal_bridge(2)
    x_0 = bridge.transport(target, reverse=True, seed=0)
    assert compute_relative_energy_distance(np.hstack([x_0, target]), forward_pairs) < 0.002


def test_reverse_sde_has_forward_joint_distribution(forward_pairs):
    bridge, _, target = fit_bimodal_bridge(2)
    x, rng, step_count = target, np.random.default_rng(1), 60
    for t in 1 - (np.arange(step_count) + 0.5) / step_count:
        noise = np.einsum("nij,nj->ni", bridge.volatility(x, t), rng.normal(size=x.shape))
        x = x + bridge.drift(x, t, reverse=True) / step_count + noise / step_count**0.5
    assert compute_relative_energy_distance(np.hstack([x, target]), forward_pairs) < 0.002


def test_transition_density_has_moments_of_samples():
    bridge, x_0 = fit_bimodal_bridge(2)[0], np.array([[0.2, -0.4]])
    axis = np.linspace(-6, 6, 161)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    mass = np.exp(bridge.log_prob(grid, given=x_0)) * (axis[1] - axis[0]) ** 2
    samples = bridge.transport(np.tile(x_0, (100_000, 1)), seed=0)
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(mass @ grid, bridge.transport(x_0, mean=True)[0], atol=2e-3)
    np.testing.assert_allclose(mass @ grid**2, (samples**2).mean(0), rtol=0.02)


DIFFERENTIABLE_CALLS = {
    "sample": lambda bridge, x, y: bridge.transport(x, seed=0),
    "mean": lambda bridge, x, y: bridge.transport(x, mean=True),
    "reverse": lambda bridge, x, y: bridge.transport(y, reverse=True, seed=0),
    "log_prob": lambda bridge, x, y: bridge.log_prob(y, given=x),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE_CALLS)
@pytest.mark.parametrize("dim", [2, 9])
def test_gradient_matches_finite_differences(dim, name):
    bridge, *samples = fit_bimodal_bridge(dim)
    inputs = [torch.tensor(x[:2], requires_grad=True) for x in samples]
    tolerances = {"eps": 1e-3, "atol": 0.01, "rtol": 0.02}
    assert torch.autograd.gradcheck(
        lambda x, y: DIFFERENTIABLE_CALLS[name](bridge, x, y), inputs, fast_mode=True, **tolerances
    )


def test_high_dimensional_reverse_model_survives_saving(tmp_path):
    bridge, _, target = fit_bimodal_bridge(9)
    bridge.save(tmp_path)
    output = bm.load(tmp_path).transport(target, reverse=True, seed=0)
    np.testing.assert_allclose(output, bridge.transport(target, reverse=True, seed=0))


def test_mixture_drift_takes_per_sample_times():
    bridge, source, _ = fit_bimodal_bridge(2)
    times = [0.7, 0.1, 0.7, 0.4]
    expected = [bridge.drift(source[[index]], t)[0] for index, t in enumerate(times)]
    np.testing.assert_allclose(bridge.drift(source[:4], times), expected, atol=1e-4)
