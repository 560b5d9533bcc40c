"""The diffusion bridges, against Gaussian closed forms and against Light SB.

The two coordinates are independent, so the Schrödinger bridge is the product of two bridges: one
between Gaussians, and one from a uniform distribution to two modes.
"""

import numpy as np
import pytest
from helpers import (
    compute_paired_covariance,
    compute_relative_energy_distance,
    compute_schrodinger_covariance,
    sample_gaussians,
)
from small_fits import allow_unconverged_fits

import bridgematch as bm
from bridgematch.maths.paths import BrownianBridgePath

EPS, SAMPLE_COUNT = 1.5, 10_000
NETWORK = {"width": 24, "depth": 2, "check": False}
ITERATIVE = NETWORK | {"steps": 200, "pairs": SAMPLE_COUNT, "solver_steps": 8, "iterations": 3}
ITERATIVE |= {"guard": False, "lr": 0.02}
COUPLED = NETWORK | {"steps": 400, "blocks": 40, "block": 512, "solver_steps": 12}
SETTINGS = {
    "dsbm_imf": ITERATIVE | {"steps": 120, "batch_size": 1024},
    "dsbm_ipf": ITERATIVE,
    "dsb": ITERATIVE | {"steps": 250, "batch_size": 1024, "solver_steps": 16},
    "alpha_dsbm": ITERATIVE | {"steps": 300, "pairs": SAMPLE_COUNT},
    "sf2m": COUPLED | {"batch_size": 1024},
}


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    source, target = sample_gaussians(1, 1.5, SAMPLE_COUNT)
    modes = rng.choice([-1.5, 2.0], SAMPLE_COUNT, p=[0.4, 0.6]) + rng.normal(0, 0.5, SAMPLE_COUNT)
    return np.c_[source, rng.uniform(-2, 2, SAMPLE_COUNT)], np.c_[target + 1, modes]


@pytest.fixture(scope="module")
def light_sb_pairs(samples):
    source, target = (x[:, 1:] for x in samples)
    bridge = bm.fit(source, target, "light_sb", eps=EPS, backward=False, check=False)
    return np.hstack([source, bridge.transport(source, seed=1)])


@pytest.fixture(scope="module", params=SETTINGS)
def bridge(request, samples):
    return bm.fit(*samples, request.param, eps=EPS, **SETTINGS[request.param])


@pytest.fixture(scope="module")
def output(bridge, samples):
    return bridge.transport(samples[0], seed=0)


def test_forward_coupling_matches_the_gaussian_bridge(samples, output):
    expected = compute_schrodinger_covariance(
        1, 1.5, EPS
    )  # 0.927; one phase on independent pairs: 0.87
    assert compute_paired_covariance(samples[0][:, 0], output[:, 0]) == pytest.approx(
        expected, rel=0.035
    )


def test_backward_coupling_matches_the_gaussian_bridge(bridge, samples):
    backward = bridge.transport(samples[1], reverse=True, seed=0)
    expected = compute_schrodinger_covariance(1, 1.5, EPS)
    assert compute_paired_covariance(backward[:, 0], samples[1][:, 0]) == pytest.approx(
        expected, rel=0.035
    )


def test_output_has_the_target_moments(output):
    assert (output[:, 0].mean(), output[:, 0].std()) == pytest.approx((1, 1.5), abs=0.05)


def test_probability_flow_is_the_monotone_map(bridge, samples):
    x = samples[0][:2000]
    assert np.abs(bridge.transport(x, sampler="ode") - (1.5 * x + 1))[:, 0].mean() < 0.06


def test_bimodal_coupling_matches_light_sb(samples, output, light_sb_pairs):
    pairs = np.c_[samples[0][:, 1], output[:, 1]]
    assert compute_relative_energy_distance(pairs, light_sb_pairs) < 1e-3
    assert compute_paired_covariance(*pairs.T) == pytest.approx(
        compute_paired_covariance(*light_sb_pairs.T), rel=0.04
    )


def test_sbcfm_has_the_marginals_of_the_bridge():
    (source, target), t = sample_gaussians(1, 2), np.array([0.25, 0.5, 0.75, 1])
    states = bm.fit(source, target, "sbcfm", eps=4.0, **COUPLED).trajectory(source, t)
    expected = (
        (1 - t) ** 2 + 4 * t**2 + t * (1 - t) * (2 * compute_schrodinger_covariance(1, 2, 4) + 4)
    )
    np.testing.assert_allclose(states.var((1, 2)), expected, rtol=0.03)


@pytest.mark.parametrize("method", ["dsbm_imf", "dsbm_ipf", "sf2m"])
def test_ornstein_uhlenbeck_reference_gives_its_gaussian_bridge(method):
    eps, theta, (source, target) = 1.0, 2.0, sample_gaussians(1, 1.5, SAMPLE_COUNT)
    settings = SETTINGS[method] | {"width": 8, "depth": 1, "solver_steps": 16, "batch_size": 1024}
    settings |= {"steps": 300} if method == "sf2m" else {"steps": 150, "iterations": 2}
    path = {"name": "ornstein_uhlenbeck", "theta": theta}
    bridge = bm.fit(source + 2, target + 4, method, eps=eps, path=path, **settings)
    middle, output = bridge.trajectory(source + 2, [0.5, 1], seed=0)
    # 0.846; with a Brownian reference it is 1.08.
    expected = compute_schrodinger_covariance(1, 1.5, eps * np.sinh(theta) / theta)
    assert compute_paired_covariance(source, output) == pytest.approx(expected, rel=0.05)
    assert (output.mean(), output.std()) == pytest.approx((4, 1.5), abs=0.06)
    assert middle.mean() == pytest.approx(6 * np.sinh(theta / 2) / np.sinh(theta), abs=0.05)


@pytest.mark.parametrize("path", [BrownianBridgePath(0.1), {"name": "brownian", "eps": 0.1}])
@allow_unconverged_fits
def test_path_sets_eps(path):
    source, target = sample_gaussians(1, 2, 200)
    bridge = bm.fit(source, target, "sf2m", path=path, **COUPLED | {"steps": 2, "blocks": 1})
    assert bridge.settings["eps"] == 0.1
    assert bridge.volatility(source[:1], 0.5)[0, 0, 0] ** 2 == pytest.approx(0.1)
