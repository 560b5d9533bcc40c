"""Invert the gradient of a convex function ψ of a few variables, by minimising ψ(y) − x·y."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_ITERATIONS = 80
MIN_RIDGE = 1e-9


class Derivatives(NamedTuple):
    """A function's value (n,), gradient (n, d) and Hessian (n, d, d) at n points."""

    value: Tensor
    gradient: Tensor
    hessian: Tensor

    def add_quadratic(self, y: Tensor, curvature: Tensor | float) -> "Derivatives":
        """Return the derivatives after adding (`curvature` / 2) |y|², at the points `y` (n, d)."""
        identity = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
        return Derivatives(
            self.value + curvature / 2 * y.square().sum(1),
            self.gradient + curvature * y,
            self.hessian + curvature * identity,
        )


@torch.no_grad()
def invert_gradient(
    psi: Callable[[Tensor], Derivatives],
    x: Tensor,
    initial_y: Tensor,
    box: Tensor,
    initial_radius: float,
    tolerance: float,
) -> Tensor:
    """Solve ∇ψ(y) = x within a box, by a projected trust-region Newton method.

    Args:
        psi: The convex function.
        x: The gradients to reach, (n, d).
        initial_y: The initial guesses, (n, d).
        box: The lower and upper corner of the feasible region, (2, d).
        initial_radius: The longest first step. Each point's radius then adapts to its progress.
        tolerance: The residual norm at which a point has converged.

    Returns:
        The minimisers (n, d) of ψ(y) − x·y within `box`.
    """
    solution = initial_y.clamp(box[0], box[1])
    y, indices, step = solution.clone(), torch.arange(len(x), device=x.device), torch.zeros_like(x)
    min_objective = min_error = x.new_full((len(x),), torch.inf)
    radius = torch.full_like(min_error, initial_radius / 2)
    for _ in range(MAX_ITERATIONS):
        trial = (y + step).clamp(box[0], box[1])
        value, gradient, hessian = psi(trial)
        residual, objective = gradient - x, value - (x * trial).sum(1)
        is_free = ~((trial <= box[0]) & (residual > 0) | (trial >= box[1]) & (residual < 0))
        residual = residual * is_free
        error = residual.norm(dim=1)
        # Near the solution, rounding hides the objective's decrease, but not the residual's.
        is_accepted = (objective < min_objective) | (error < min_error / 2)
        y = trial.where(is_accepted[:, None], y)
        min_objective = objective.where(is_accepted, min_objective)
        min_error = error.minimum(min_error).where(is_accepted, min_error)
        solution[indices] = y
        radius = (2 * radius).where(is_accepted, step.norm(dim=1) / 3)
        free_hessian = hessian * (is_free[:, :, None] & is_free[:, None, :])
        newton_step = -solve_newton_system(free_hessian, residual, error / radius)
        step = newton_step.where(is_accepted[:, None], step / 3)
        is_active = (error > tolerance) | ~is_accepted
        is_active &= radius > 1e-4 * tolerance * initial_radius
        if not len(active := is_active.nonzero()[:, 0]):
            break
        x, y, indices, step, min_objective, min_error, radius = (
            tensor[active] for tensor in (x, y, indices, step, min_objective, min_error, radius)
        )
    return solution


def solve_newton_system(hessian: Tensor, vector: Tensor, ridge: Tensor | float = 0.0) -> Tensor:
    """Solve (H + ridge I) z = v for each point.

    A spline may leave H slightly indefinite. In one or two dimensions, that is corrected too.

    Args:
        hessian: H, (n, d, d).
        vector: v, (n, d).
        ridge: A non-negative number, or one for each point, (n,).

    Returns:
        z, (n, d).
    """
    a, c, dim = hessian[:, 0, 0], hessian[:, -1, -1], vector.shape[1]
    if dim == 1:
        return vector / (a.abs() + ridge + MIN_RIDGE)[:, None]
    if dim > 2:
        identity = torch.eye(dim, dtype=vector.dtype, device=vector.device)
        ridges = (torch.zeros_like(a) + ridge + MIN_RIDGE)[:, None, None] * identity
        return torch.linalg.solve_ex(hessian + ridges, vector)[0]
    b, (v_0, v_1) = hessian[:, 0, 1], vector.unbind(1)
    min_eigenvalue = (a + c - torch.hypot(a - c, 2 * b)) / 2
    shift = ridge + MIN_RIDGE * (1 + a + c).abs() - 2 * min_eigenvalue.clamp_max(0)
    a, c = a + shift, c + shift
    return torch.stack([c * v_0 - b * v_1, a * v_1 - b * v_0], 1) / (a * c - b * b)[:, None]
