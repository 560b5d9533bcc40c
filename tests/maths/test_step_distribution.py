"""The distribution of a step and its bridge, against quadrature and the mixture potential."""

import math

import pytest
import torch
from scipy.optimize import brentq

from bridgematch.maths.step_distribution import Regime, StepDistribution
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.runtime.randomness import create_generator, fork_global_rng


def build_distribution(count):
    def repeat(values):
        x = torch.tensor(values)
        return x.expand(count, *x.shape)

    return StepDistribution(
        drift=repeat([0.3, -0.2]),
        log_scale=repeat([0.2, -0.3]),
        whitening=torch.tensor([[1.1, -0.4], [-0.2, 0.9]]),
        factors=torch.tensor([[0.6], [0.8]]),
        log_stretch=repeat([0.3]),
        log_weights=repeat([0.3, 0.7]).log(),
        means=repeat([[-1.0, 0.5], [0.4, 0.0]]),
        log_stds=repeat([[0.0, -0.5], [-0.3, -0.1]]),
        degrees_of_freedom=torch.tensor([8.0, 20.0]),
    )


def test_density_sampler_and_std_agree():
    axis = torch.linspace(-15, 15, 301)
    grid = torch.cartesian_prod(axis, axis)
    distribution = build_distribution(len(grid))
    mass = distribution.log_prob(grid).exp() * 0.1**2
    with fork_global_rng(0):
        regime = distribution.sample_regime()
        innovations = regime.mean + regime.std * torch.randn_like(regime.std)
    steps = distribution.drift + distribution.apply_volatility(innovations)

    assert mass.sum() == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(steps.mean(0), mass @ grid, atol=0.02, rtol=0)
    covariance = grid.T.cov(aweights=mass, correction=0)
    torch.testing.assert_close(steps.T.cov(), covariance, atol=0, rtol=0.03)
    torch.testing.assert_close(
        distribution.compute_std()[0] ** 2, covariance.diag(), atol=0.01, rtol=0
    )


def sample_gaussian_bridge(std, eps, beta, times, count=50_000):
    zero, one, generator = torch.zeros(count, 1), torch.ones(count, 1), create_generator(0)
    distribution = StepDistribution(
        *(
            zero,
            zero,
            one[:1],
            one[:1, :0],
            one[:, :0],
            zero,
            zero[..., None],
            zero[..., None],
            one[0],
        )
    )
    ends = std * torch.randn(count, 1, generator=generator)
    path = distribution.sample_bridge(Regime(zero, std * one), ends, times, eps, beta, generator)
    return torch.cat([path, ends[None]])[..., 0]


@pytest.mark.parametrize("std, beta", [(2.0, 0.5), (0.4, 3.0), (2.0, math.inf)])
def test_bridge_has_the_covariances_of_the_mixture_potential(std, beta):
    eps, origin = 0.7, torch.zeros(1, 1)
    s = brentq(
        lambda s: (1 + (1 - 1 / s) / beta) * (eps * s) ** 0.5 - std, 1 / (1 + beta) + 1e-9, 99
    )
    excess = origin + s - 1 / (1 + beta)
    potential = MixturePotential(origin, origin, excess, origin[0], None, eps, beta)
    expected = potential.sample_x_path(
        origin.expand(50_000, 1), [0.3, 0.7, 1.0], create_generator(1)
    )
    path = sample_gaussian_bridge(std, eps, beta, [0.3, 0.7])
    torch.testing.assert_close(path.cov(), expected[..., 0].cov(), atol=0, rtol=0.05)


def test_bridge_at_beta_zero_is_a_scaled_brownian_motion():
    times = torch.tensor([0.3, 0.7, 1.0])
    path = sample_gaussian_bridge(2.0, 0.7, 0.0, [0.3, 0.7])
    torch.testing.assert_close(path.cov(), 4 * times.minimum(times[:, None]), atol=0, rtol=0.04)
