"""Inpainting: sampling the unknown entries u of x_1, given that its other entries o equal y.

Overwriting the known entries after each solver step is biased, because the unknown entries follow
only part of that change. Both samplers here converge to the conditional of a Gaussian.

**A flow from noise** uses moment matching (Rozet et al. 2024). By Tweedie's formula, the Jacobian J
of x̂ = E[x_1 | x_t] is proportional to Cov[x_1 | x_t], so

    E[x_1 | x_t, y] ≈ x̂ + J_{·o} J_{oo}⁻¹ (y − x̂^o).

That gives the conditional velocity v and score s. The SDE dx = (v + g s) dt + √(2g) dW, with
g = κ σ_t², has the same marginals as v's ODE, and contracts the errors of early steps.

**An SDE model's** source is coupled to y, so it must be conditioned as well. The known entries
follow the conditional path to y, and each step is followed by underdamped Langevin dynamics on the
others (Leimkuhler and Matthews' BAOAB scheme), whose stationary distribution is p_t(x^u | x^o):

    p′ = p + h ∇_u log p_t(x),      p ← c p′ + √(1 − c²) z,      x^u ← x^u + (h/2)(p′ + p)

The curvature of −log p_t is at most 1/σ_t², so any h below 2 σ_t is stable.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from bridgematch.errors import UnsupportedError
from bridgematch.maths.fields import Fields
from bridgematch.maths.paths import TIME_MARGIN, AffinePath, GaussianSourcePath
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.maths.solvers import DEFAULT_SOLVER, Step, create_step, solve, validate_solver
from bridgematch.runtime.randomness import sample_normal_like

DEFAULT_KRYLOV_STEPS, DEFAULT_LANGEVIN_STEPS = 3, 8
JACOBIAN_DAMPING = 0.1  # Smaller singular values of J are mostly the network's error.
CONTRACTION_RATE = 8.0  # κ
MOMENTUM_RETENTION = 0.5  # c
RELATIVE_STEP_SIZE = math.sqrt(2)  # h/σ_t


def inpaint(
    fields: Fields,
    x_0: Tensor,
    times: Sequence[float],
    generator: Generator | None,
    options: SolverOptions,
) -> Tensor:
    """Integrate a model forward, conditioned on known entries of its terminal samples.

    Args:
        fields: an SDE, or a flow from noise.
        x_0: the source samples, (n, ...).
        times: the output times, in increasing order.
        generator: the source of the noise.
        options: the known entries, as `observed` and `mask` (n, ...), and the solver.

    Returns:
        The states at `times`, (len(times), n, ...).
    """
    path, observed, mask = fields.path, options.observed, options.mask
    assert observed is not None and mask is not None
    if path is None or fields.roles == "paired" or not (fields.eps or fields.has_noise_source):
        raise UnsupportedError(
            "observed and mask need the score, which this model does not give. Fit icfm or fm from "
            "'noise', or an unpaired sf2m or dsbm_imf, with a built-in path."
        )
    if fields.has_noise_source:
        options = replace(options, solver=options.solver or DEFAULT_SOLVER)
    options = fields.resolve_options(options)
    eps = 1.0 if fields.has_noise_source else fields.eps * (options.sampler == "sde")
    validate_solver(options, eps > 0)
    problem = _InpaintingProblem(fields, path, observed.where(mask, 0), mask, options)
    if fields.has_noise_source:
        inner_step = problem.create_moment_matching_step()
    else:
        inner_step = problem.create_langevin_step(x_0, generator)

    def step(x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
        x = inner_step(x, t, dt, noise)
        return torch.where(mask, observed, x) if t + dt == 1 else x

    drift = fields.create_drift(False, options)
    return solve(drift, x_0, times, False, options, eps, generator, step)


@dataclass(frozen=True)
class _InpaintingProblem:
    fields: Fields
    path: AffinePath
    observed: Tensor
    mask: Tensor
    options: SolverOptions

    def create_moment_matching_step(self) -> Step:
        """Return a flow's step. Its noise must have unit variance per unit time."""
        normalisation, guidance_fn = self.fields.normalisation, self.options.guidance_fn
        assert normalisation is not None
        # `GaussianSourcePath` draws its own source, which is centred.
        is_centred = isinstance(self.path, GaussianSourcePath)
        source_mean = 0 if is_centred else normalisation.means[0].to(self.observed)
        known_count = int(self.mask.flatten(1).sum(1).max())
        iteration_count = min(self.options.corrector_steps or DEFAULT_KRYLOV_STEPS, known_count)

        def compute_drift(rate: float, x: Tensor, t: float) -> Tensor:
            t = min(t, 1 - TIME_MARGIN)
            alpha, beta, alpha_derivative, beta_derivative = self._get_coefficients(t)
            wronskian = alpha * beta_derivative - alpha_derivative * beta
            with torch.enable_grad():
                point = x.detach().requires_grad_()
                velocity = self.fields.velocity(t, point)
                endpoint = (alpha * velocity - alpha_derivative * point) / wronskian
            endpoint = self._condition_endpoint(endpoint, point, iteration_count)
            source = (x - beta * endpoint) / alpha
            drift = alpha_derivative * source + beta_derivative * endpoint
            drift = drift - rate * alpha * (source - source_mean)
            return drift if guidance_fn is None else drift + guidance_fn(x, t)

        def step(x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
            rate = min(CONTRACTION_RATE, 1 / dt)  # A higher rate would make a long step unstable.
            noise_std = self._get_coefficients(t + dt / 2)[0] / normalisation.scale
            solver_step = create_step(self.options.solver, partial(compute_drift, rate))
            return solver_step(x, t, dt, math.sqrt(2 * rate) * noise_std * noise)

        return step

    def _condition_endpoint(self, endpoint: Tensor, point: Tensor, iteration_count: int) -> Tensor:
        """Return E[x_1 | x_t, y], by damped conjugate residuals with one backward pass each."""

        def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
            return (a * b * self.mask).flatten(1).sum(1).view(-1, *[1] * (a.ndim - 1))

        result, basis = endpoint.detach(), list[tuple[Tensor, Tensor, Tensor]]()
        for _ in range(iteration_count):
            direction = residual = (self.observed - result) * self.mask
            (product,) = torch.autograd.grad(endpoint, point, direction, retain_graph=True)
            for earlier_direction, earlier_product, earlier_norm in basis:
                overlap = compute_inner_product(product, earlier_product) / earlier_norm
                direction = direction - overlap * earlier_direction
                product = product - overlap * earlier_product
            damping = JACOBIAN_DAMPING**2 * compute_inner_product(direction, direction)
            squared_norm = (compute_inner_product(product, product) + damping).clamp_min(1e-20)
            result = result + compute_inner_product(product, residual) / squared_norm * product
            basis.append((direction, product, squared_norm))
        return torch.where(self.mask, self.observed, result)

    def create_langevin_step(self, x_0: Tensor, generator: Generator | None) -> Step:
        """Return an SDE model's predictor–corrector step, for paths that start at `x_0`."""
        predict_states = self.fields.create_step(x_0, False, self.options)
        step_count = self.options.corrector_steps or DEFAULT_LANGEVIN_STEPS
        path_noise = sample_normal_like(x_0, generator)

        def step(x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
            x, t = predict_states(x, t, dt, noise), t + dt
            if t == 1:
                return x
            alpha, beta, _, _ = self._get_coefficients(t)
            std = float(self.path.compute_std(_create_host_scalar(t)))
            x = torch.where(self.mask, alpha * x_0 + beta * self.observed + std * path_noise, x)
            compute_score = partial(self.fields.compute_score, t)
            step_size = RELATIVE_STEP_SIZE * std
            return _run_langevin(compute_score, x, self.mask, step_size, step_count, generator)

        return step

    def _get_coefficients(self, t: float) -> list[float]:
        """Return α_t, β_t, α′_t and β′_t, without involving the device."""
        return [float(value) for value in self.path.compute_coefficients(_create_host_scalar(t))]


def _create_host_scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def _run_langevin(
    compute_score: Callable[[Tensor], Tensor],
    x: Tensor,
    mask: Tensor,
    step_size: float,
    step_count: int,
    generator: Generator | None,
) -> Tensor:
    """Return `x` after `step_count` Langevin steps on the entries where `mask` is False."""
    momentum, noise_scale = sample_normal_like(x, generator), math.sqrt(1 - MOMENTUM_RETENTION**2)
    for _ in range(step_count):
        accelerated = momentum.add(compute_score(x), alpha=step_size)
        momentum = MOMENTUM_RETENTION * accelerated + noise_scale * sample_normal_like(x, generator)
        x = torch.where(mask, x, x.add(accelerated + momentum, alpha=step_size / 2))
    return x
