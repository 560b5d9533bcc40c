"""The number of steps that a solver needs for a fitted model.

An ODE's error falls as a power of the step count, so two coarse solves determine it. An SDE's paths
cannot be compared between grids. Its distribution is accurate once the last step is short relative
to the drift's fastest rate, which is about ε over the smallest local variance of the target.
"""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from bridgematch.maths.fields import Fields
from bridgematch.maths.guidance import bind_condition
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.solvers import MULTISTEP_SOLVER
from bridgematch.runtime.randomness import sample_balanced_indices, sample_normal_like

MIN_PROBE_COUNT, MAX_PROBE_COUNT, MAX_PROBE_NUMEL = 4, 1024, 2**15
FINITE_DIFFERENCE_STEP, POWER_ITERATION_COUNT, RATE_QUANTILE = 0.02, 3, 0.9
# In so few steps, the multistep solver does not reach its asymptotic order of 3 on a trained drift.
MULTISTEP_ORDER, ONE_STEP_ORDER = 2.5, 2


@dataclass(frozen=True)
class StepCalibration:
    """The accuracy that the calibrated step count must reach.

    Attributes:
        tolerance: an ODE's root-mean-square error, for data of unit variance.
        low_dim_tolerance: the same in at most `max_low_dim` dimensions, where a network learns
            finer detail.
        max_low_dim: the largest dimension to which `low_dim_tolerance` applies.
        min_ode_steps: the smallest step count for an ODE, and that of the coarser trial solve.
        steps_per_rate: an SDE's steps for each unit of its drift's fastest rate.
        min_sde_steps: the smallest step count for an SDE.
    """

    tolerance: float = 0.03
    low_dim_tolerance: float = 0.005
    max_low_dim: int = 6
    min_ode_steps: int = 10
    steps_per_rate: float = 2.0
    min_sde_steps: int = 10


@torch.no_grad()
def calibrate_solver_steps(
    fields: Fields,
    pairs: Pairs,
    reverse: bool,
    generator: Generator,
    calibration: StepCalibration | None = None,
) -> int:
    """Estimate the smallest sufficient number of solver steps, from a subsample.

    Args:
        fields: the fitted model.
        pairs: its normalised training samples.
        reverse: the direction to calibrate.
        generator: the source of the subsample and of the probe directions.
        calibration: the required accuracy.

    Returns:
        The number of steps, which is at most `fields.solver_steps`.
    """
    calibration, dim = calibration or StepCalibration(), pairs.x_0[0].numel()
    is_stochastic = fields.sampler == "sde"
    samples = pairs.get_destination(reverse) if is_stochastic else pairs.origin(reverse)
    count = min(MAX_PROBE_COUNT, max(MIN_PROBE_COUNT, MAX_PROBE_NUMEL // dim))
    indices = sample_balanced_indices(samples, count, generator)
    fields, x = bind_condition(fields, pairs.get_condition(indices)), samples[indices]
    if is_stochastic:
        rate = _estimate_terminal_rate(fields, x, reverse, generator)
        steps = max(calibration.steps_per_rate * rate, calibration.min_sde_steps)
    else:
        coarse_steps = calibration.min_ode_steps
        coarse, fine = (
            fields.sample(x, [float(not reverse)], reverse, None, None, fields.solver, trial_steps)
            for trial_steps in (coarse_steps, 2 * coarse_steps)
        )
        order = MULTISTEP_ORDER if fields.solver == MULTISTEP_SOLVER else ONE_STEP_ORDER
        # Richardson extrapolation
        error = float((coarse - fine).square().mean().sqrt()) / (1 - 0.5**order)
        is_low_dim = dim <= calibration.max_low_dim
        tolerance = calibration.low_dim_tolerance if is_low_dim else calibration.tolerance
        steps = coarse_steps * max((error / tolerance) ** (1 / order), 1)
    return math.ceil(steps) if steps < fields.solver_steps else fields.solver_steps


def _estimate_terminal_rate(
    fields: Fields, x: Tensor, reverse: bool, generator: Generator
) -> float:
    """Return the upper decile, over terminal states `x`, of the norm of the drift's Jacobian."""
    t, difference = float(not reverse), sample_normal_like(x, generator)
    drift = fields.drift(t, x, reverse)
    for _ in range(POWER_ITERATION_COUNT):
        direction = torch.nn.functional.normalize(difference.flatten(1)).view_as(x)
        difference = fields.drift(t, x + FINITE_DIFFERENCE_STEP * direction, reverse) - drift
    norms = difference.flatten(1).norm(dim=1)
    return float(norms.quantile(RATE_QUANTILE)) / FINITE_DIFFERENCE_STEP
