"""The convex conjugate f*(y) = max_x ⟨x, y⟩ − f(x), whose maximiser solves ∇f(x) = y.

Each sample takes Barzilai–Borwein ascent steps, of size ⟨Δx, Δ∇f⟩ / |Δ∇f|². A step that lowers the
objective is rejected, so the result is never worse than the start, even where f is not convex.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# For an f whose curvature is about 1
INITIAL_STEP_SIZE, MAX_STEP_SIZE = 0.3, 10.0


def compute_inner_products(x: Tensor, y: Tensor) -> Tensor:
    """Return ⟨x_i, y_i⟩, of shape (n, 1), for `x` and `y` of shape (n, d)."""
    return (x * y).sum(1, keepdim=True)


@torch.no_grad()
def solve_conjugate(
    f: Callable[[Tensor], tuple[Tensor, Tensor]], y: Tensor, x: Tensor, steps: int
) -> Tensor:
    """Maximise ⟨x, y⟩ − f(x) over x, separately for each sample.

    Args:
        f: maps points (n, d) to their values (n, 1) and gradients (n, d).
        y: the points at which the conjugate is evaluated, (n, d).
        x: the initial estimates, (n, d).
        steps: the number of ascent steps.

    Returns:
        The approximate maximisers, (n, d).
    """

    def evaluate_objective(x: Tensor) -> tuple[Tensor, Tensor]:
        f_value, f_gradient = f(x)
        return compute_inner_products(x, y) - f_value, y - f_gradient

    value, gradient = evaluate_objective(x)
    step_size = torch.full_like(value, INITIAL_STEP_SIZE)
    for _ in range(steps):
        step = step_size * gradient
        trial_value, trial_gradient = evaluate_objective(trial := x + step)
        is_accepted, change = trial_value > value, gradient - trial_gradient
        secant = compute_inner_products(step, change) / compute_inner_products(change, change)
        max_size = torch.where(is_accepted, MAX_STEP_SIZE, step_size / 2)
        # Without the lower bound, a large overshoot would reduce the step size to zero.
        step_size = torch.where(secant > 0, secant.clamp(step_size / 10, max_size), max_size)
        x = torch.where(is_accepted, trial, x)
        value = torch.where(is_accepted, trial_value, value)
        gradient = torch.where(is_accepted, trial_gradient, gradient)
    return x
