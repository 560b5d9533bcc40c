"""The mixture potential, against autograd, its own PDE, and quadrature."""

import pytest
import torch
from mixture_potentials import create_random_potential
from scipy.optimize import minimize
from scipy.stats import multivariate_normal


@pytest.mark.parametrize("is_full", [True, False])
def test_potential_solves_hamilton_jacobi_bellman_equation(is_full):
    potential, y = create_random_potential(is_full=is_full)
    t = torch.tensor(0.4, dtype=torch.float64)

    def evaluate_potential(t, point):
        return potential.build_quadratics(t)(point[:, None])[0]

    for point in y[:5]:
        time_derivative, gradient = torch.func.grad(evaluate_potential, (0, 1))(t, point)
        hessian = torch.autograd.functional.hessian(lambda p: evaluate_potential(t, p), point)
        residual = time_derivative + gradient @ gradient / 2 + potential.eps * hessian.trace() / 2
        assert abs(residual) < 1e-8


@pytest.mark.parametrize("is_full", [True, False])
def test_drift_is_gradient_of_potential(is_full):
    potential, x = create_random_potential(dim=3, is_full=is_full)
    y = potential.invert_bass_map(0.6, x).requires_grad_()
    (expected,) = torch.autograd.grad(potential.build_quadratics(0.6)(y.T).sum(), y)
    torch.testing.assert_close(potential.compute_drift(0.6, x), expected)


@pytest.mark.parametrize("is_full", [True, False])
def test_volatility_follows_from_hessian_of_potential(is_full):
    potential, x = create_random_potential(dim=3, is_full=is_full, point_count=5)
    u = potential.build_quadratics(0.6)
    volatilities = potential.compute_volatility(0.6, x)
    for y, volatility in zip(potential.invert_bass_map(0.6, x), volatilities, strict=True):
        hessian = torch.autograd.functional.hessian(lambda point: u(point[:, None])[0], y)
        expected = potential.eps**0.5 * (torch.eye(3) + hessian / potential.beta)
        assert torch.allclose(volatility, expected, atol=1e-6)


def test_endpoints_follow_brownian_motion_tilted_by_potential():
    potential, _ = create_random_potential()
    y_0 = torch.tensor([0.3, -0.5], dtype=torch.float64)
    grid = torch.cartesian_prod(*[torch.linspace(-14, 14, 500, dtype=torch.float64)] * 2)
    log_prior = torch.tensor(multivariate_normal(y_0.numpy(), potential.eps).logpdf(grid.numpy()))
    weights = (log_prior + potential.build_quadratics(1.0)(grid.T) / potential.eps).softmax(0)
    draws = potential.sample_endpoint(y_0.expand(200_000, 2), torch.Generator().manual_seed(0))
    assert torch.allclose(draws.mean(0), weights @ grid, atol=0.02)
    assert torch.allclose(draws.T.cov(), grid.T.cov(aweights=weights, correction=0), atol=0.05)


def test_envelope_equals_scipy_minimum():
    potential, x = create_random_potential(beta=0.8, point_count=4)
    u = potential.build_quadratics(1.0)

    def compute_objective(y, point):
        y = torch.tensor(y)
        return float(u(y[:, None])[0] + 0.4 * (point - y).square().sum())

    for point, envelope in zip(x, potential.compute_envelope(1.0, x), strict=True):
        result = minimize(compute_objective, point.numpy(), (point,), "Nelder-Mead", tol=1e-10)
        assert envelope == pytest.approx(result.fun, abs=1e-6)


def test_gradients_work_after_sampling_in_inference_mode():
    potential, x = create_random_potential()
    with torch.inference_mode():
        potential.sample_x_path(x, [1.0])
    x.requires_grad_()
    potential.sample_x_path(x, [1.0]).sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()
