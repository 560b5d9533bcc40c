"""The calibrated number of solver steps, on linear drifts with closed-form solutions."""

import numpy as np
import pytest
import torch
from torch import nn

from bridgematch.maths.fields import Fields
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.step_calibration import StepCalibration, calibrate_solver_steps
from bridgematch.runtime.randomness import create_generator

X = torch.randn(20_000, 2, generator=create_generator(0))


class LinearDrift(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = torch.tensor(matrix)

    def forward(self, x, t):
        return x @ self.matrix


@pytest.mark.parametrize("solver", ["midpoint", "adams"])
@pytest.mark.parametrize("angle, tolerance", [(2.0, 0.005), (2.5, 0.005), (2.5, 0.02)])
def test_ode_step_count_just_meets_the_tolerance(angle, tolerance, solver):
    network = LinearDrift([[0, angle], [-angle, 0]])
    fields = Fields(network, "flow", solver=solver, solver_steps=99)
    calibration, exact = (
        StepCalibration(low_dim_tolerance=tolerance),
        X @ network.matrix.matrix_exp(),
    )
    steps = calibrate_solver_steps(fields, Pairs(X, X), False, create_generator(1), calibration)
    error, coarser_error = (
        (fields.sample(X, [1.0], solver_steps=count)[0] - exact).square().mean().sqrt()
        for count in (steps, 2 * steps // 3)
    )
    assert error < 1.2 * tolerance < coarser_error


@pytest.mark.parametrize("rate, max_steps", [(1.0, 10), (12.0, 25)])
def test_sde_step_count_resolves_the_smallest_variance(rate, max_steps):
    fields = Fields(LinearDrift([[-rate, 0], [0, -0.1]]), "two_way", eps=1.0)
    steps = calibrate_solver_steps(fields, Pairs(X, X), False, create_generator(1))
    end = fields.sample(0 * X, [1.0], generator=create_generator(2), solver_steps=steps)[0]
    assert steps <= max_steps
    assert float(end[:, 0].var()) == pytest.approx(-np.expm1(-2 * rate) / (2 * rate), rel=0.06)
