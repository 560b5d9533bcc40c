"""The mixture methods, against exact bridges and their own stochastic differential equation."""

import numpy as np
import pytest
from helpers import (
    compute_paired_covariance,
    compute_relative_energy_distance,
    compute_schrodinger_covariance,
    sample_gaussians,
    simulate_sde,
)
from mixture_potentials import GAUSSIAN_CASES
from scipy.linalg import sqrtm

import bridgematch as bm

FORWARD_ONLY = {"backward": False, "check": False}


@pytest.fixture(scope="module", params=GAUSSIAN_CASES)
def gaussian_fit(request):
    case = request.param
    source, target = sample_gaussians(case.source_std, case.target_std)
    return case, source, bm.fit(source, target, eps=case.eps, beta=case.beta, **FORWARD_ONLY)


def compute_cross_covariance(bridge, source):
    x = np.tile(source, (20, 1))
    return compute_paired_covariance(x, bridge.transport(x, seed=0))


def test_dual_fit_has_exact_gaussian_covariance(gaussian_fit):
    case, source, bridge = gaussian_fit
    assert compute_cross_covariance(bridge, source) == pytest.approx(case.covariance, rel=0.01)


def test_sde_has_exact_gaussian_marginal_covariance_and_cost(gaussian_fit):
    case, source, bridge = gaussian_fit
    terminal, cost = simulate_sde(bridge, source, 100, case.eps, case.beta)
    assert terminal.std() == pytest.approx(case.target_std, rel=0.02)
    assert compute_paired_covariance(source, terminal) == pytest.approx(case.covariance, rel=0.03)
    assert cost == pytest.approx(case.cost, rel=0.03)


@pytest.mark.parametrize("case", GAUSSIAN_CASES[::3])
def test_matching_fit_has_exact_gaussian_covariance(case):
    source, target = sample_gaussians(case.source_std, case.target_std)
    settings = {"eps": case.eps, "beta": case.beta, "iterations": 6, "steps": 50}
    bridge = bm.fit(source, target, "light_sbb_m", **settings | FORWARD_ONLY)
    assert compute_cross_covariance(bridge, source) == pytest.approx(case.covariance, rel=0.01)


@pytest.mark.parametrize("covariance_type", ["full", "principal"])
def test_sde_agrees_with_direct_sampler_on_mixture(covariance_type):
    source = bm.sample_toy("normal", 4000) @ [[1, 0.5], [0, 1]]
    target = bm.sample_toy("runner_8gaussians", 4000, 1) * [0.6, 0.4] + [3, -1]
    settings = {"components": 12, "covariance": covariance_type, "steps": 50, "batch_size": 256}
    bridge = bm.fit(source, target, eps=1.0, beta=4.0, **settings | FORWARD_ONLY)
    simulated, direct = (
        simulate_sde(bridge, source, 100, 1.0, 4.0)[0],
        bridge.transport(source, seed=0),
    )
    assert (
        compute_relative_energy_distance(
            np.hstack([source, simulated]), np.hstack([source, direct])
        )
        < 5e-4
    )


def test_x_is_bass_map_of_y_in_data_units():
    source, target = 3 * bm.sample_toy("normal", 2000), bm.sample_toy("moons", 2000) + 40
    bridge, times = bm.fit(source, target, beta=20.0, steps=50, **FORWARD_ONLY), [0, 0.3, 1]
    x_path = bridge.trajectory(source[:50], times, seed=1)
    y_path = bridge.trajectory(source[:50], times, seed=1, underlying=True)
    for t, x, y in zip(times, x_path, y_path, strict=True):
        np.testing.assert_allclose(x, y + bridge.drift(x, t) / 20, atol=1e-4)


@pytest.mark.parametrize(
    "method, steps, tolerance", [("light_sb", 100, 0.01), ("light_sb_m", 700, 0.02)]
)
def test_paths_have_gaussian_bridge_covariance_over_time(method, steps, tolerance):
    source, target = sample_gaussians(1, 2, 50_000)
    s, t, cross = 0.25, 0.75, compute_schrodinger_covariance(1, 2, 1)
    bridge = bm.fit(source, target, method, eps=1.0, steps=steps, **FORWARD_ONLY)
    path = bridge.trajectory(source, [s, t, 1], seed=0)
    assert compute_paired_covariance(source, path[2]) == pytest.approx(cross, rel=tolerance)
    expected = (1 - s) * (1 - t) + s * t * 4 + (s * (1 - t) + t * (1 - s)) * cross + s * (1 - t)
    assert compute_paired_covariance(path[0], path[1]) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("dim", [3, 20])
def test_correlated_gaussians_have_exact_cross_covariance_matrix(dim):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, dim, dim)) / dim**0.5 + np.eye(dim)
    x, y = sample_gaussians(1, 1, 30_000, dim)
    source, target = x @ a, y @ b
    outputs = bm.fit(source, target, "light_sb", eps=0.5, **FORWARD_ONLY).transport(source, seed=0)
    # This is the formula of Janati et al. (2020), whose 2σ² is ε.
    root = sqrtm(a.T @ a)
    inner = sqrtm(4 * root @ b.T @ b @ root + 0.25 * np.eye(dim))
    expected = (root @ inner @ np.linalg.inv(root) - 0.5 * np.eye(dim)) / 2
    error = source.T @ outputs / len(source) - expected
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(expected)
