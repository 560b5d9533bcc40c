"""The log-density of a linear flow, against that of the Gaussian that it produces."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from bridgematch.maths.likelihood import compute_log_density
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.runtime.randomness import create_generator

MATRIX = torch.tensor([[0.3, 1.0], [-0.4, 0.2]], dtype=torch.float64)
FLOW = torch.matrix_exp(MATRIX)
SOURCE = MultivariateNormal(0 * MATRIX[0], torch.eye(2).double())
TARGET = MultivariateNormal(0 * MATRIX[0], FLOW @ FLOW.T)
X = torch.randn(2000, 2, generator=create_generator(0), dtype=torch.float64)


def compute_flow_log_density(x, solver="rk4", **options):
    options = SolverOptions(solver=solver, **options)
    return compute_log_density(
        lambda z, t: z @ MATRIX.T, x, SOURCE.log_prob, options, create_generator(1)
    )


@pytest.mark.parametrize("options", [{}, {"solver": "dopri5", "atol": 1e-8, "rtol": 1e-8}])
def test_exact_divergence_gives_the_gaussian_density(options):
    actual = compute_flow_log_density(X[:6], **options)
    torch.testing.assert_close(actual, TARGET.log_prob(X[:6]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("probe_count", [1, 9])
def test_hutchinson_estimator_is_unbiased_with_the_expected_variance(probe_count):
    estimates = compute_flow_log_density(X, estimator="hutchinson", probe_count=probe_count)
    errors, expected_std = estimates - TARGET.log_prob(X), 0.6 / probe_count**0.5
    assert abs(errors.mean()) < 3 * expected_std / len(X) ** 0.5
    assert float(errors.std()) == pytest.approx(expected_std, rel=0.05)


@pytest.mark.parametrize("estimator", ["exact", "hutchinson"])
def test_gradient_is_the_gaussian_score(estimator):
    x = X[:6].clone().requires_grad_()
    (score,) = torch.autograd.grad(compute_flow_log_density(x, estimator=estimator).sum(), x)
    torch.testing.assert_close(score, -X[:6] @ TARGET.precision_matrix, atol=1e-4, rtol=0)
