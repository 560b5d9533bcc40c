"""The Bass map x = y + ∇u(y)/β, and its inverse.

The inverse minimises the strictly convex objective u(y)/β + |x − y|²/2, whose gradient is the
residual r = y + ∇u(y)/β − x. The initial guess blends the components' closed-form inverses, and is
exact wherever one component dominates. Damped Newton steps refine it. Their linear systems are
solved by conjugate gradients, so no d × d matrix is factorised. Where the map is close to the
identity, the first steps are the cheaper fixed-point steps y ← y − r.

Points are columns, of shape (d, n), and a scalar for each point is a row, (1, n). `solve` also
takes the leading dimensions of a potential at several times.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bridgematch.errors import NumericalError
from bridgematch.potentials.mixture.quadratics import LinearOperator, Quadratics

MAX_ITERATIONS = 500
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-6}  # on |r| / (1 + |x|)
UNCHECKED_CG_ITERATIONS = 3  # where a convergence test would need a host synchronisation
CG_TOLERANCE = 0.03  # on the relative residual of a Newton system
# The exact inverse of a component with a smaller Jacobian would give a distant initial guess.
MIN_GUESS_JACOBIAN = 0.5
FIXED_POINT_ITERATIONS = 2
MAX_CONTRACTION = 0.2  # Fixed-point steps are used if |H_k| / β is below this for every k.
ARMIJO_FRACTION = 0.1
RESIDUAL_REDUCTION = 0.7  # A step that reduces |r| by this factor is accepted as well.
BACKTRACKING_DIVISOR = 3


class InverseSolution(NamedTuple):
    """The result of `BassMap.solve`."""

    y: Tensor  # (..., d, n)
    weights: Tensor  # the components' weights at y, (..., K, n)
    envelope: Tensor  # u(y) + (β/2)|x − y|², (..., n)
    failure_count: int  # the points that have not converged


class _Search(NamedTuple):
    """The state of the minimisation at each point."""

    x: Tensor
    tolerance: Tensor  # on |r|
    accepted: Tensor  # the best y so far
    objective: Tensor  # at `accepted`
    error: Tensor  # the smallest |r| so far
    step: Tensor  # from `accepted` to the next y to try
    slope: Tensor  # the objective's derivative along `step`
    radius: Tensor  # the trust radius

    @property
    def is_active(self) -> Tensor:
        """Whether each point has yet to converge, (..., 1, n)."""
        return self.error > self.tolerance


class _Trial(NamedTuple):
    """The quantities that were evaluated at one trial y for each point."""

    y: Tensor
    weights: Tensor
    gradient: Tensor  # ∇u
    residual: Tensor
    is_better: Tensor  # whether y was accepted


@dataclass(frozen=True)
class BassMap:
    """The Bass map of the potential `u` at one time. At `beta` = ∞ it is the identity."""

    u: Quadratics
    beta: float

    def apply(self, y: Tensor) -> Tensor:
        """Return x, (d, n), for the points `y` (d, n)."""
        return y if math.isinf(self.beta) else y + self.u.compute_gradient(y) / self.beta

    def invert(self, x: Tensor) -> Tensor:
        """Invert the map to within `TOLERANCE`. The result is differentiable in `x`.

        Args:
            x: points (d, n).

        Returns:
            The points y, (d, n).

        Raises:
            NumericalError: if a point has not converged after `MAX_ITERATIONS` steps.
        """
        if math.isinf(self.beta):
            return x
        tolerance = TOLERANCE[x.dtype]
        limit = tolerance * (1 + _norm(x.detach()))
        y, weights, _, failure_count = self.solve(x, limit, MAX_ITERATIONS)
        if failure_count:
            raise NumericalError(
                f"The Bass map with beta={self.beta:g} could not be inverted to {tolerance:g} for "
                f"{failure_count} of {x.shape[1]} points. Check that they are in the range of the "
                "training data, or fit with a larger beta."
            )
        if not (x.requires_grad and torch.is_grad_enabled()):
            return y
        operators = self._build_operators(y, weights, self.u.mix_gradients(y, weights))

        # By the implicit function theorem, dy = J⁻¹ dx, and the Jacobian J is symmetric.
        def backpropagate(gradient: Tensor | None) -> Tensor | None:
            return None if gradient is None else _solve_cg(*operators, gradient, tolerance)

        zero = x - x.detach()
        zero.register_hook(backpropagate)
        return y + zero

    def invert_traceably(self, x: Tensor) -> Tensor:
        """Invert the map in a loop that `torch.export` traces once.

        Args:
            x: points (d, n).

        Returns:
            The points y, (d, n). A point that has not converged is NaN.
        """
        if math.isinf(self.beta):
            return x

        def is_unfinished(iteration: Tensor, *values: Tensor) -> Tensor:
            return _Search(*values).is_active.any() & (iteration < MAX_ITERATIONS)

        def iterate(iteration: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
            search = self._propose_step(*self._try_step(_Search(*values)), UNCHECKED_CG_ITERATIONS)
            return iteration + 1, *(value.clone() for value in search)  # Aliases are forbidden.

        x = x.contiguous()
        search = self._start_search(x, TOLERANCE[torch.float32] * (1 + _norm(x)))
        # The first iteration fills the cached properties, which the traced loop cannot do.
        state = iterate(torch.zeros((), dtype=torch.int64), *search)
        search = _Search(*torch.while_loop(is_unfinished, iterate, state)[1:])
        return search.accepted.masked_fill(search.is_active, math.nan)

    @torch.no_grad()
    def solve(self, x: Tensor, tolerance: Tensor | float, max_iterations: int) -> InverseSolution:
        """Invert the map without gradients, and report non-convergence instead of raising.

        Args:
            x: points (..., d, n).
            tolerance: the largest accepted |r|, for all points or for each, (1, n).
            max_iterations: the largest number of evaluations of r.

        Returns:
            The points y, with the quantities that were evaluated at them.
        """
        if math.isinf(self.beta):
            return InverseSolution(x, *self.u.compute_weights_and_value(x), 0)
        search, indices = (
            self._start_search(x, tolerance),
            torch.arange(x.shape[-1], device=x.device),
        )
        for iteration in range(max_iterations):
            search, trial = self._try_step(search)
            if iteration == 0:
                y, weights, objectives = search.accepted.clone(), trial.weights, search.objective
            else:
                y[..., indices], objectives[..., indices] = search.accepted, search.objective
                weights[..., indices] = trial.weights.where(trial.is_better, weights[..., indices])
            if not (is_active := search.is_active).any():
                break
            # On a GPU, removing the converged points costs more than iterating on them.
            if x.is_cpu and len(active := _find_active_columns(is_active)) < len(indices):
                indices = indices[active]
                search = _Search(*(value.index_select(-1, active) for value in search))
                trial = _Trial(*(value.index_select(-1, active) for value in trial))
            cg_count = None if x.is_cpu else UNCHECKED_CG_ITERATIONS
            if x.is_cpu and iteration < FIXED_POINT_ITERATIONS and self._is_contraction:
                cg_count = 0
            search = self._propose_step(search, trial, cg_count)
        return InverseSolution(y, weights, self.beta * objectives.squeeze(-2), int(is_active.sum()))

    def _start_search(self, x: Tensor, tolerance: Tensor | float) -> _Search:
        """Return the search at the initial guess, which has not been evaluated yet."""
        guess = x.sub(self._envelopes.compute_gradient(x), alpha=1 / self.beta)
        zeros = torch.zeros_like(x[..., :1, :])
        inf = torch.full_like(zeros, math.inf)
        return _Search(x, zeros + tolerance, guess, inf, inf, torch.zeros_like(x), zeros, inf)

    def _try_step(self, search: _Search) -> tuple[_Search, _Trial]:
        """Evaluate `search.step`, and accept it at the points where it makes progress."""
        y = search.accepted + search.step
        weights, value = self.u.compute_weights_and_value(y)
        gradient, displacement = self.u.mix_gradients(y, weights), y - search.x
        residual = displacement.add(gradient, alpha=1 / self.beta)
        error, squared_distance = _norm(residual), _dot(displacement, displacement)
        objective = squared_distance.add_(value.unsqueeze(-2), alpha=2 / self.beta) / 2
        # Near the solution, rounding hides the objective's descent, but not the residual's.
        is_better = (objective <= search.objective.add(search.slope, alpha=ARMIJO_FRACTION)) | (
            error <= search.tolerance.maximum(RESIDUAL_REDUCTION * search.error)
        )
        search = search._replace(
            accepted=y.where(is_better, search.accepted),
            objective=objective.where(is_better, search.objective),
            error=error.fmin(search.error),
        )
        return search, _Trial(y, weights, gradient, residual, is_better)

    def _propose_step(self, search: _Search, trial: _Trial, cg_count: int | None) -> _Search:
        """Set a new step where `trial` was accepted, and shorten the step elsewhere.

        `cg_count` is as in `_solve_cg`, and 0 gives a fixed-point step.
        """
        direction, is_better = -trial.residual, trial.is_better
        if cg_count != 0:
            weights = self.u.prune_weights(trial.weights)
            operators = self._build_operators(trial.y, weights, trial.gradient)
            direction = _solve_cg(*operators, direction, CG_TOLERANCE, cg_count)
        # Each point has a trust radius, because Newton's step is huge where the map is flat.
        shortened = search.step / BACKTRACKING_DIVISOR
        radius = torch.where(is_better, 2 * search.radius, _norm(shortened))
        direction = direction * (radius / _norm(direction)).clamp_max(1)
        slope = _dot(trial.residual, direction).where(
            is_better, search.slope / BACKTRACKING_DIVISOR
        )
        return search._replace(
            step=direction.where(is_better, shortened), slope=slope, radius=radius
        )

    @cached_property
    def _envelopes(self) -> Quadratics:
        """The components' Moreau envelopes, whose gradient gives the initial guess."""
        return self.u.build_envelopes(self.beta, MIN_GUESS_JACOBIAN)

    @cached_property
    def _inverse_jacobians(self) -> Tensor:
        """The matrices (I + H_k/β)⁻¹, which precondition the Newton systems."""
        return self.u.build_matrices(1 / self.u.compute_jacobian_eigenvalues(self.beta))

    @cached_property
    def _is_contraction(self) -> bool:
        """Whether fixed-point steps converge quickly wherever one component dominates."""
        return bool(self.u.curvature.abs().max() < MAX_CONTRACTION * self.beta)

    def _build_operators(
        self, y: Tensor, weights: Tensor, gradient: Tensor
    ) -> tuple[LinearOperator, LinearOperator]:
        """Return the Jacobian I + ∇²u(y)/β and its preconditioner."""
        apply_hessian = self.u.build_hessian_operator(y, weights, gradient)
        precondition = self.u.build_mixed_operator(self._inverse_jacobians, weights)
        return (lambda v: v + apply_hessian(v) / self.beta), precondition


def _solve_cg(
    apply_matrix: LinearOperator,
    precondition: LinearOperator,
    b: Tensor,
    tolerance: float,
    iteration_count: int | None = None,
) -> Tensor:
    """Solve A v = b for each column of `b` (d, n), by preconditioned conjugate gradients.

    It stops at a residual of `tolerance` × |b|. Given `iteration_count`, it takes that many steps
    and never reads a tensor's value.
    """
    dim, tiny, limit = b.shape[-2], torch.finfo(b.dtype).tiny, tolerance * _norm(b)
    solution, residual = torch.zeros_like(b), b
    direction = precondition(residual)
    energy = _dot(residual, direction)
    for remaining in reversed(range(min(dim, iteration_count or dim))):
        product = apply_matrix(direction)
        curvature = _dot(direction, product)
        step_size = torch.where(curvature > tiny, energy / curvature, 0)
        solution = solution.addcmul(step_size, direction)
        if not remaining:
            break
        residual = residual.addcmul(step_size, product, value=-1)
        if iteration_count is None and not (_norm(residual) > limit).any():
            break
        preconditioned = precondition(residual)
        previous_energy, energy = energy, _dot(residual, preconditioned)
        direction = preconditioned.addcmul(energy / previous_energy.clamp_min(tiny), direction)
    return solution


def _find_active_columns(is_active: Tensor) -> Tensor:
    """Return the indices of the columns of `is_active` (..., 1, n) that are True at any time."""
    return is_active.flatten(0, -2).any(0).nonzero()[:, 0]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner product (..., 1, n) of each pair of columns of `a` and `b` (..., d, n)."""
    return (a * b).sum(-2, keepdim=True)


def _norm(v: Tensor) -> Tensor:
    """Return the norm (..., 1, n) of each column of `v`, faster than `Tensor.norm` does."""
    return _dot(v, v).sqrt()
