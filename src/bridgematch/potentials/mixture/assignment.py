"""Divide n samples among K components with given masses m, by semi-discrete entropic transport.

    w_ki = softmax_k((v_ki + a_k)/ε),     with offsets a such that  mean_i w_ki = m_k.

Sinkhorn's algorithm finds a quickly where the components overlap, but moves mass between
well-separated clusters only slowly. Newton's method does not have that weakness. Its Hessian in
a/ε is diag(mean w) − w wᵀ/n.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bridgematch.maths.sinkhorn import DEFAULT_SCALING_STEPS, iterate_sinkhorn

MIN_LOG_WEIGHT = -40  # Smaller weights would produce subnormal numbers, which are slow.
WARM_SCALING_STEPS = 6  # per Sinkhorn round, when a previous assignment gives the initial offsets
# On the sum of the absolute errors in the components' masses
MASS_TOLERANCE, SINKHORN_TOLERANCE, MAX_MASS_ERROR = 2e-3, 5e-3, 0.02
MASS_NEWTON_STEPS, MAX_LOGIT_STEP, MASS_RIDGE = 6, 3.0, 1e-3


class Assignment(NamedTuple):
    """A division of the samples among the components."""

    offset: Tensor  # a, (K,)
    weights: Tensor  # w, (K, n)
    maxima: Tensor  # each sample's largest v + a, (n,)


def balance_masses(
    values: Tensor, masses: Tensor, eps: float, previous: Assignment | None = None
) -> Assignment:
    """Find offsets a under which softmax_k((values + a)/ε) gives the components their `masses`.

    Args:
        values: each component's value at each sample, (K, n).
        masses: the required masses (K,), which sum to 1.
        eps: ε.
        previous: an assignment for similar values, from which the initial offsets are estimated.

    Returns:
        The assignment after one Sinkhorn round at ε.
    """
    if previous is None:
        temperature = (values - values.mean(1, keepdim=True)).std(0, correction=0).mean()
        guess, step_count = None, DEFAULT_SCALING_STEPS
    else:
        weights, gaps = previous.weights, previous.maxima - values
        guess = (weights * gaps).sum(1) / weights.sum(1)
        temperature = gaps.sub_(guess[:, None]).abs_().mul_(weights).sum(0).mean() / 2
        step_count = WARM_SCALING_STEPS
    rounds = iterate_sinkhorn(
        values.T.contiguous(),
        masses,
        eps,
        float(temperature),
        guess,
        step_count,
        SINKHORN_TOLERANCE,
    )
    return _assign_samples(values, next(rounds)[1], eps)


def refine_masses(values: Tensor, masses: Tensor, eps: float, assignment: Assignment) -> Assignment:
    """Improve the offsets of `balance_masses` by Newton's method in a trust region.

    Args:
        values: each component's value at each sample, (K, n).
        masses: the required masses (K,).
        eps: ε.
        assignment: the assignment to improve.

    Returns:
        An assignment whose error in the masses is no larger.
    """
    assignment, error = _take_newton_steps(values, masses, eps, assignment)
    if error < MAX_MASS_ERROR:
        return assignment
    # At small ε the offsets can be outside Newton's basin, and only annealing finds them.
    annealed, annealed_error = _take_newton_steps(
        values, masses, eps, balance_masses(values, masses, eps)
    )
    return annealed if annealed_error < error else assignment


def _take_newton_steps(
    values: Tensor, masses: Tensor, eps: float, assignment: Assignment
) -> tuple[Assignment, float]:
    """Return the improved assignment, and the sum of the absolute errors in its masses."""

    def compute_error(weights: Tensor) -> float:
        return float((masses - weights.mean(1)).abs().sum())

    radius, error = MAX_LOGIT_STEP, compute_error(assignment.weights)
    for _ in range(MASS_NEWTON_STEPS):
        if error < MASS_TOLERANCE:
            break
        weights, current = assignment.weights, assignment.weights.mean(1)
        overlaps = weights @ weights.T / weights.shape[1]
        hessian = (current + MASS_RIDGE * masses).diag() - overlaps
        step = torch.linalg.solve_ex(hessian, masses - current)[0]
        step = step * (radius / step.abs().max()).clamp_max(1)
        trial = _assign_samples(values, assignment.offset + eps * step, eps)
        if (trial_error := compute_error(trial.weights)) < error:
            assignment, error = trial, trial_error
        else:
            radius = float(step.abs().max()) / 3
    return assignment, error


def _assign_samples(values: Tensor, offset: Tensor, eps: float) -> Assignment:
    """Return the assignment with the weights softmax_k((values + offset)/ε)."""
    values = values + offset[:, None]
    maxima = values.amax(0)
    powers = values.sub_(maxima).div_(eps).clamp_min_(MIN_LOG_WEIGHT).exp_()
    return Assignment(offset, powers.div_(powers.sum(0)), maxima)
