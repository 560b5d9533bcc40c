"""Conditional paths and their regression targets, against Gaussian closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import bridgematch as bm
from bridgematch.maths import paths
from bridgematch.maths.parts import describe_part
from bridgematch.maths.reference_process import ReferenceProcess
from bridgematch.runtime.randomness import create_generator

EPS, THETA = 0.5, 1.5
TIMES = torch.tensor([0.2, 0.5, 0.9], dtype=torch.float64)
X_0, X_1, NOISE = torch.randn(3, 3, 2, generator=create_generator(0), dtype=torch.float64)
each_path = pytest.mark.parametrize(
    "path", [paths.create_path(name, EPS, 0.1) for name in paths.PATHS], ids=list(paths.PATHS)
)


def compute_transition_variance(t):
    """Return the variance of an Ornstein–Uhlenbeck transition of duration t."""
    return EPS * (1 - torch.exp(-2 * THETA * t)) / (2 * THETA)


@pytest.mark.parametrize("shape", [(3,), (3, 3), (3, 2), (3, 1, 3, 3)])
@each_path
def test_vector_of_times_applies_to_the_batch_axis(path, shape):
    x_0, x_1, noise = torch.randn(3, *shape, generator=create_generator(0), dtype=torch.float64)
    sample = path.sample(x_0, x_1, TIMES, noise)
    for index, t in enumerate(TIMES):
        expected = path.sample(x_0, x_1, t, noise)
        torch.testing.assert_close(sample.x_t[index], expected.x_t[index])
        torch.testing.assert_close(sample.velocity[index], expected.velocity[index])


def test_wrong_number_of_times_is_rejected():
    x = torch.zeros(5, 3)
    with pytest.raises(bm.InputError, match=r"t has shape \(3,\).*shape \(5,\)"):
        paths.LinearPath().sample(x, x, TIMES, x)


@each_path
def test_velocity_is_the_time_derivative(path):
    before, after = (path.sample(X_0, X_1, TIMES + dt, NOISE).x_t for dt in (-1e-6, 1e-6))
    velocity = path.sample(X_0, X_1, TIMES, NOISE).velocity
    torch.testing.assert_close(velocity, (after - before) / 2e-6, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "name, expected_variance",
    [
        ("linear", 0.7**2 + 4 * 0.3**2),
        ("gaussian_source", 0.7**2 + 4 * 0.3**2),
        ("brownian", 0.7**2 + 4 * 0.3**2 + EPS * 0.21),
        ("cosine", 1 + 3 * math.sin(0.15 * math.pi) ** 2),
        ("variance_preserving", 1 + 3 * math.exp(-0.1 * 0.7 - 19.9 * 0.7**2 / 2)),
    ],
)
def test_marginal_between_independent_gaussians_has_its_variance(name, expected_variance):
    x_0, x_1, noise = torch.eye(3, dtype=torch.float64)  # x_t then lists its coefficients.
    x_t = paths.create_path(name, EPS).sample(x_0, 2 * x_1, 0.3, noise).x_t
    assert float(x_t.square().sum()) == pytest.approx(expected_variance)


def test_ornstein_uhlenbeck_path_is_the_process_conditioned_on_its_endpoints():
    t = TIMES[:, None]
    covariance = compute_transition_variance(t) * torch.exp(-THETA * (1 - t))  # of X_t and X_1
    gain = covariance / compute_transition_variance(torch.tensor(1.0, dtype=t.dtype))
    mean = torch.exp(-THETA * t) * X_0 + gain * (X_1 - math.exp(-THETA) * X_0)
    std = (compute_transition_variance(t) - gain * covariance).sqrt()
    sample = paths.OrnsteinUhlenbeckBridgePath(EPS, THETA).sample(X_0, X_1, TIMES, NOISE)
    torch.testing.assert_close(sample.x_t, mean + std * NOISE)


@pytest.mark.parametrize("reverse", [False, True])
def test_ornstein_uhlenbeck_drift_target_is_the_doob_transform(reverse):
    sample = paths.OrnsteinUhlenbeckBridgePath(EPS, THETA).sample(X_0, X_1, TIMES, NOISE)
    endpoint, remaining = (X_0, sample.t) if reverse else (X_1, 1 - sample.t)
    decay = torch.exp(-THETA * remaining)
    score = decay * (endpoint - decay * sample.x_t) / compute_transition_variance(remaining)
    expected = -THETA * sample.x_t + EPS * score
    torch.testing.assert_close(paths.compute_drift_target(sample, EPS, reverse), expected)


def test_ornstein_uhlenbeck_coupling_eps_is_that_of_the_transition_density():
    expected = float(compute_transition_variance(torch.tensor(1.0))) / math.exp(-THETA)
    path = paths.OrnsteinUhlenbeckBridgePath(EPS, THETA)
    assert paths.get_coupling_eps(path) == pytest.approx(expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_reference_process_has_the_ornstein_uhlenbeck_transition(reverse):
    process, x = ReferenceProcess(EPS, 2, THETA), torch.ones(100_000, 1)
    end = process.sample(x, [1.0 - reverse], reverse, create_generator(0))
    expected = math.exp(-THETA), compute_transition_variance(torch.tensor(1.0))
    np.testing.assert_allclose([end.mean(), end.var()], expected, rtol=0.02)


@pytest.mark.parametrize("reverse", [False, True])
def test_general_drift_target_reduces_to_the_brownian_one(reverse):
    sample = paths.BrownianBridgePath(EPS).sample(X_0, X_1, TIMES, NOISE)
    t = sample.t
    expected = (X_0 - sample.x_t) / t if reverse else (X_1 - sample.x_t) / (1 - t)
    for variant in (sample, replace(sample, std=(EPS * t * (1 - t)).sqrt())):
        torch.testing.assert_close(paths.compute_drift_target(variant, EPS, reverse), expected)


@each_path
def test_description_recreates_the_path(path):
    assert paths.create_path(describe_part(path, paths.PATHS)) == path


@pytest.mark.parametrize(
    "specification, message",
    [
        ("cosin", "Did you mean cosine"),
        ({"theta": 1.0}, "Unknown path None"),
        ({"name": "ornstein_uhlenbeck", "teta": 1.0}, "Did you mean theta"),
        ({"name": "ornstein_uhlenbeck", "theta": -1}, "above 0 and below 20, not -1"),
        ({"name": "variance_preserving", "beta_max": "high"}, "path.beta_max must be a finite"),
        ({"name": "cosine", "theta": 1.0}, "has no parameters"),
        (3, "an object with `eps` and `sample`"),
    ],
)
def test_invalid_specification_is_rejected(specification, message):
    with pytest.raises(bm.InputError, match=message):
        paths.create_path(specification, EPS)
