"""The log-density of a continuous normalising flow dx = v(x, t) dt.

    log p_1(x_1) = log p_0(x_0) − ∫₀¹ div v(x_t, t) dt

The exact divergence takes one backward pass for each dimension. Hutchinson's estimator,
div v = E[uᵀ (∂v/∂x) u] for random signs u, takes one for each probe u and is unbiased.
"""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from bridgematch.maths.adaptive_solvers import Drift
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.maths.solvers import solve


def compute_log_density(
    velocity: Drift,
    x: Tensor,
    source_log_prob: Callable[[Tensor], Tensor],
    options: SolverOptions,
    generator: Generator | None = None,
) -> Tensor:
    """Integrate the flow and its divergence from t = 1 back to t = 0.

    Args:
        velocity: the function (x, t) → dx/dt.
        x: the samples at t = 1, (n, ...). If they require gradients, so does the result.
        source_log_prob: the log-density at t = 0, from (n, ...) to (n,).
        options: the solver, which must be set, and the divergence's estimator.
        generator: the source of Hutchinson's probes, which stay fixed along each trajectory.

    Returns:
        log p_1(x), (n,).
    """
    flat_x, is_differentiable = x.reshape(len(x), -1), x.requires_grad
    probes = None
    if options.estimator == "hutchinson":
        probes = x.new_empty(options.probe_count or 1, *flat_x.shape)
        probes = probes.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)

    def compute_augmented_velocity(state: Tensor, t: float) -> Tensor:
        with torch.enable_grad():
            point = state[:, :-1] if is_differentiable else state[:, :-1].detach().requires_grad_()
            output = velocity(point.reshape(x.shape), t).reshape(point.shape)
            divergence = _compute_divergence(output, point, probes, is_differentiable)
        return torch.cat([output if is_differentiable else output.detach(), divergence[:, None]], 1)

    initial_state = torch.cat([flat_x, x.new_zeros(len(x), 1)], 1)
    (final_state,) = solve(compute_augmented_velocity, initial_state, [0.0], True, options)
    return source_log_prob(final_state[:, :-1].reshape(x.shape)) + final_state[:, -1]


def _compute_divergence(
    output: Tensor, point: Tensor, probes: Tensor | None, is_differentiable: bool
) -> Tensor:
    """Return the trace (n,) of ∂output/∂point for each sample: exact, or averaged over `probes`."""

    def compute_gradient(scalar: Tensor) -> Tensor:
        return torch.autograd.grad(
            scalar, point, retain_graph=True, create_graph=is_differentiable
        )[0]

    if probes is None:
        terms = [compute_gradient(total)[:, i].clone() for i, total in enumerate(output.sum(0))]
        return torch.stack(terms).sum(0)
    terms = [(compute_gradient((output * probe).sum()) * probe).sum(1) for probe in probes]
    return torch.stack(terms).mean(0)
