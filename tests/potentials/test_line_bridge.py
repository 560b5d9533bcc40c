"""The reference grid solver, against closed forms and another solver's values."""

import numpy as np
import pytest
from lattice_cases import BIMODAL_QUANTILES, NORMAL_QUANTILES

from bridgematch.potentials.line_bridge import LineBridge


@pytest.mark.parametrize(
    "std, beta, covariance, cost",
    [(2, 0.5, 1.177498, 0.0912), (0.5, 2, 0.343334, 0.4302), (2, 0, 1, (3**0.5 - 1) ** 2 / 2)],
)
def test_matches_gaussian_closed_form(std, beta, covariance, cost):
    solution = LineBridge.solve(NORMAL_QUANTILES, std * NORMAL_QUANTILES, 1.0, beta)
    assert (solution.covariance, solution.cost) == pytest.approx((covariance, cost), abs=1e-3)


@pytest.mark.parametrize(
    "beta, covariance, cost, means",
    [
        (0.5, 1.110, 0.253, [0.30, 1.18, 2.15]),
        (1, 1.194, 0.434, [0.35, 1.33, 2.21]),
        (3, 1.354, 0.814, [0.49, 1.67, 2.22]),
    ],
)
def test_matches_independent_solver_on_bimodal_target(beta, covariance, cost, means):
    solution = LineBridge.solve(NORMAL_QUANTILES, BIMODAL_QUANTILES, 1.0, beta)
    assert (solution.covariance, solution.cost) == pytest.approx((covariance, cost), abs=2e-3)
    assert solution.compute_mean(np.array([0.25, 1, 2])) == pytest.approx(means, abs=0.01)
