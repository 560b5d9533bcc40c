"""Means, densities, gradients and the reverse process of a mixture, against closed forms."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import sample_gaussians
from scipy.stats import norm

import bridgematch as bm

SOURCE_STD, TARGET_STD, TARGET_MEAN = 1, 2, 5.0
X = np.array([[-1.5], [0.0], [0.7]])
# Cov(X_0, X_1) at ε = 1, by β. The finite one is from a direct solve of the control problem.
COVARIANCES = {2: 1.399729, math.inf: (math.sqrt(17) - 1) / 2}


class GaussianFit(NamedTuple):
    bridge: bm.Bridge
    covariance: float


@pytest.fixture(scope="module", params=COVARIANCES, ids=["bass", "schrodinger"])
def fit(request):
    source, target = sample_gaussians(SOURCE_STD, TARGET_STD, 50_000)
    settings = {"eps": 1, "beta": request.param, "components": 1, "check": False}
    return GaussianFit(bm.fit(source, target + TARGET_MEAN, **settings), COVARIANCES[request.param])


@pytest.mark.parametrize("t", [0.5, 1])
def test_conditional_mean(fit, t):
    expected = (1 - t) * X + t * (TARGET_MEAN + fit.covariance * X)
    np.testing.assert_allclose(fit.bridge.transport(X, t, mean=True), expected, atol=0.03)


def test_transition_density(fit):
    mean, std = TARGET_MEAN + fit.covariance * X, math.sqrt(TARGET_STD**2 - fit.covariance**2)
    y = mean + np.array([[1.0], [-2.0], [0.3]])
    expected = norm.logpdf(y, mean, std)[:, 0]
    np.testing.assert_allclose(fit.bridge.log_prob(y, given=X), expected, atol=0.03)


@pytest.mark.parametrize("mean", [True, False])
def test_gradient_is_regression_slope(fit, mean):
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(fit.bridge.transport(x, mean=mean).sum(), x)
    np.testing.assert_allclose(slope, fit.covariance, rtol=0.02)


def test_reverse_samples_have_posterior_moments(fit):
    output = fit.bridge.transport(np.full((40_000, 1), TARGET_MEAN + 2), reverse=True, seed=0)
    assert output.mean() == pytest.approx(2 * fit.covariance / TARGET_STD**2, abs=0.025)
    assert output.var() == pytest.approx(1 - fit.covariance**2 / TARGET_STD**2, rel=0.04)


def test_reverse_mean(fit):
    mean = fit.bridge.transport([[TARGET_MEAN + 2]], reverse=True, mean=True, seed=0)
    assert mean.item() == pytest.approx(2 * fit.covariance / TARGET_STD**2, abs=0.025)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bridge: bridge.log_prob(X), "either source_log_prob, or given"),
        (lambda bridge: bridge.log_prob(X, given=X[:2]), "given has 2 rows"),
        (lambda bridge: bridge.log_prob(X, given=X, solver="euler"), "takes no options"),
        (lambda bridge: bridge.log_prob(X, lambda x: x.sum(1)), "otcfm"),
        (lambda bridge: bridge.transport(X, mean=-1), "mean must be"),
        (lambda bridge: bridge.transport(X, t=1.5), "t must be a number from 0 to 1"),
        (lambda bridge: bridge.transport(X, start=-1), "start must be a number from 0 to 1"),
        (lambda bridge: bridge.transport(X, seed=0.5), "seed must be an integer"),
        (lambda bridge: bridge.transport(np.ones((4, 3))), "3 feature column"),
        (lambda bridge: bridge.trajectory(X, []), "times is empty"),
        (lambda bridge: bridge.drift(X, [0.1, 0.2]), "t has 2 values"),
        (lambda bridge: bridge.drift(X, [0.1, 0.2, np.nan]), "t must be a number"),
        (lambda bridge: bridge.generate(3), "Use transport"),
    ],
)
def test_invalid_call_is_reported(fit, call, message):
    with pytest.raises(bm.InputError, match=message):
        call(fit.bridge)


def test_reverse_needs_backward_model():
    bridge = bm.fit(*sample_gaussians(1, 2, 500), backward=False, check=False)
    with pytest.raises(bm.UnsupportedError, match="backward=true"):
        bridge.transport(X, reverse=True)
